"""Every reply, whole, streamed or an error, fits the official SDK's type."""

import anthropic.types
import openai.types
import pytest
from pydantic import ValidationError
from support.agents import ADD, for_anthropic, user
from support.gateways import Gateway
from support.sdk_replies import check, check_error, check_generated
from support.servers import CHAT, COMPLETIONS, MESSAGES

from tokenmill.protocol.errors import Fault

TOOLS = {"tools": [for_anthropic(ADD)]}
REQUESTS = [
    (CHAT, "a poem", {"n": 2, "logprobs": True, "top_logprobs": 2, "return_token_ids": True}),
    (CHAT, "a poem", {"max_tokens": 2, "include_timeline": True}),
    (CHAT, "two sums", {"tools": [ADD], "stream_options": {"include_usage": True, "continuous_usage_stats": True}}),
    (CHAT, "half a call", {"tools": [ADD]}),
    (CHAT, "one sum", {"functions": [ADD["function"]]}),
    (CHAT, "a poem", {"temperature": -1}),
    (COMPLETIONS, "a poem", {"logprobs": 2, "echo": True, "stream_options": {"include_usage": True}}),
    (COMPLETIONS, "a poem", {"max_tokens": 0}),
    (COMPLETIONS, "a poem", {"model": "other"}),
    (MESSAGES, "two sums", TOOLS),
    (MESSAGES, "two sums", TOOLS | {"max_tokens": 30}),
    (MESSAGES, "half a call", TOOLS),
    (MESSAGES, "ponder", {"thinking": {"type": "adaptive", "display": "omitted"}, "stop_sequences": ["Next"]}),
    (MESSAGES, "a poem", {"max_tokens": 0}),
    (MESSAGES, "a poem", {"temperature": -1}),
    (MESSAGES, "a poem", {"model": "other"}),
]


@pytest.fixture(
    scope="module", params=["server", *(pytest.param(api, marks=pytest.mark.slow) for api in ("chat", "messages"))]
)
def target(request, server, tmp_path_factory):
    """The server, or a gateway that translates the other API into this one."""
    if request.param == "server":
        yield server
        return
    main = {"api_key": {"env": "KEY"}, "apis": request.param}
    with Gateway(tmp_path_factory.mktemp("gateway"), server, main=main, env={"KEY": "secret"}) as running:
        yield running


@pytest.mark.parametrize("stream", [False, True])
def test_generated_replies(target, stream):
    statuses = set()
    for path, text, fields in REQUESTS:
        prompt = {"prompt": text} if path == COMPLETIONS else {"messages": [user(text)]}
        reply = target.request(path, {"max_tokens": 500, "stream": stream} | prompt | fields)
        check_generated(path, reply)
        statuses.add((path, reply.status))
    assert statuses >= {(path, status) for path in (CHAT, MESSAGES) for status in (200, 400)}


def test_models_and_counts(target):
    [card] = target.request("/v1/models").json["data"]
    for each in (card, target.request("/v1/models/tiny").json):
        check(openai.types.Model, each)
        check(anthropic.types.ModelInfo, each)
    check(
        anthropic.types.MessageTokensCount, target.request(f"{MESSAGES}/count_tokens", {"messages": [user("x")]}).json
    )


@pytest.mark.parametrize("status", [400, 401, 403, 404, 405, 408, 409, 413, 429, 500, 502, 503, 504])
def test_an_error_of_any_status(status):
    fault = Fault(status=status, code="code", message="message")
    check_error(CHAT, fault.openai())
    check_error(MESSAGES, fault.anthropic("id")[1])


@pytest.mark.parametrize("change", [{"created": "1"}, {"created": None}, {"object": "list"}])
def test_the_check_is_strict(change):
    card = {"id": "a", "created": 1, "object": "model", "owned_by": "b"}
    check(openai.types.Model, card)
    with pytest.raises(ValidationError):
        check(openai.types.Model, card | change)


@pytest.mark.parametrize("stream", [False, True])
def test_a_loop_with_functions_has_the_prompts_of_one_with_tools(server, stream):
    options = {"model": "tiny", "messages": [user("one sum")], "functions": [ADD["function"]]}
    chat = server.sdk().chat.completions
    if stream:
        with chat.stream(**options) as events:
            [choice] = events.get_final_completion().choices
    else:
        [choice] = chat.create(**options).choices
    call = choice.message.function_call
    assert (choice.finish_reason, call.name, call.arguments) == ("function_call", "add", '{"a": 1, "b": 2}')

    def tokens(*turns, **tools):
        return server.request("/tokenize", {"messages": [user("one sum"), *turns], **tools}).json["tokens"]

    function = call.to_dict()
    older = {"role": "assistant", "function_call": function}, {"role": "function", "name": "add", "content": "3"}
    newer = {"role": "assistant", "tool_calls": [{"function": function}]}, {"role": "tool", "content": "3"}
    assert tokens(*older, functions=[ADD["function"]]) == tokens(*newer, tools=[ADD])
