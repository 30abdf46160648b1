"""What other engines and hosted APIs are sent, and how their ways are read."""
# ruff: noqa: E501

import json

import pytest
from aiohttp import web
from support.agents import ADD, for_anthropic
from support.endpoints import DONE, event, refusal
from support.gateways import whole
from support.servers import CHAT, COMPLETIONS, HELLO, MESSAGES, RESPONSES, eventually

from tokenmill.gateway.relay.faults import from_backend


def call(index, arguments, name=None, **more):
    function = {"arguments": arguments} | ({"name": name} if name else {})
    return event({"tool_calls": [{"function": function, **({} if index is None else {"index": index}), **more}]})


@pytest.mark.parametrize(
    "pieces",
    [
        [call(0, "", "add", id="a"), call(0, '{"a": 1}'), event({"content": "\n"}), call(1, '{"a": 2}', "add", id="b")],
        [call(0, '{"a"', "add", id="a"), call(1, '{"a"', "add", id="b"), call(0, ": 1}"), call(1, ": 2}")],
        [call(0, '{"a": 1}', "add", id="a"), call(0, '{"a": 2}', "add", id="b")],
        [call(None, '{"a": ', "add"), call(None, "1}"), call(None, {"a": 2}, "add")],
        [call(0, '{"a"', "add", id="a"), call(0, ": 1}", "add", id="a"), call(1, '{"a": 2}', "add", id="b")],
    ],
    ids=["in turn", "interleaved", "numbered alike", "unnumbered", "named again"],
)
def test_calls_are_read_however_a_backend_streams_them(gateway, backend, pieces):
    front = gateway(backend(lambda *_: [*pieces, event(finish="stop"), DONE]))
    options = {"model": "mock", "messages": HELLO, "max_tokens": 9, "tools": [for_anthropic(ADD)]}
    with front.anthropic() as client, client.messages.stream(**options) as events:
        reply = events.get_final_message()
    assert ([block.input for block in reply.content], reply.stop_reason) == ([{"a": 1}, {"a": 2}], "tool_use")
    assert len({block.id for block in reply.content}) == front.total("tool_calls_total", result="parseable") == 2


def test_a_call_that_does_not_parse_is_counted_against_the_target(gateway, backend):
    calls = [{"id": "a", "type": "function", "function": {"name": "unheard_of", "arguments": '{"a": 1,'}}]
    front = gateway(backend(lambda *_: whole(None, tool_calls=calls)))
    assert front.chat("x").json["choices"][0]["message"]["tool_calls"] == calls
    assert [item["type"] for item in front.request(RESPONSES, {"input": "x"}).json["output"]] == ["message"]
    assert front.total("tool_calls_total", result="unparseable") == 2
    assert front.total("slo_events_total", objective="answered", result="bad") == 2


def test_a_hosted_anthropic_api_serves_chat(gateway, backend):
    content = [{"type": "text", "text": "Adding."}, {"type": "tool_use", "id": "t", "name": "add", "input": {"a": 1}}]
    answer = {
        "content": content,
        "stop_reason": "tool_use",
        "usage": {"input_tokens": 3, "cache_read_input_tokens": 4, "output_tokens": 5},
    }
    one = backend(
        lambda *_: web.json_response(answer),
        apis=["messages"],
        routes={"/v1/models": {"data": [{"id": "claude", "type": "model"}]}},
    )
    front = gateway(one, main={"api_key": {"env": "KEY"}}, env={"KEY": "hosted-secret"})
    front.lock()
    turns = [
        {"role": "system", "content": "Be brief."},
        *HELLO,
        {"role": "assistant", "content": "Hi", "reasoning": "hm"},
        *HELLO,
    ]
    reply = front.request(CHAT, {"messages": turns, "tools": [ADD], "stop": "x", "seed": 1})
    assert reply.json["choices"][0]["message"]["tool_calls"][0]["function"] == {"name": "add", "arguments": '{"a": 1}'}
    assert (reply.json["usage"]["prompt_tokens"], reply.headers["X-Tokenmill-Ignored-Fields"]) == (7, "reasoning, seed")
    sent, headers = one.seen[0].body, one.seen[0].headers
    assert (sent["system"], sent["stop_sequences"], sent["tools"]) == ("Be brief.", ["x"], [for_anthropic(ADD)])
    assert (headers["X-Api-Key"], "Authorization" in headers, "cache_salt" in sent) == ("hosted-secret", False, False)

    for field, value in (("n", 2), ("logit_bias", {"1": 1}), ("response_format", {"type": "json_object"})):
        assert front.chat("x", **{field: value}).json["error"]["param"].startswith(field)
    assert (front.request(COMPLETIONS, {"prompt": "x"}).status, len(one.seen)) == (404, 1)


def test_a_404_that_is_not_about_the_api_is_passed_on(gateway, backend):
    one = backend(lambda *_: refusal(404, "no such adapter"), apis=["chat/completions", "messages"])
    reply = gateway(one).request(MESSAGES, {"messages": HELLO, "max_tokens": 1})
    assert (reply.status, reply.json["error"]["message"]) == (404, "no such adapter")


@pytest.mark.parametrize("owner", ["sglang", "llamacpp"])
def test_a_thought_gets_the_name_that_the_engine_reads(gateway, backend, owner):
    front = gateway(one := backend(owner=owner))
    front.request(CHAT, {"messages": [{"role": "assistant", "content": "a", "reasoning": "hm"}, *HELLO]})
    assert one.seen[0].body["messages"][0]["reasoning_content"] == "hm"


@pytest.mark.parametrize(
    ("error", "words"),
    [
        ("This model's maximum context length is 4096 tokens. However, your request has 5000 input tokens.", "5000 tokens > 4096"),
        ("maximum context length is 4096 tokens. However, you requested 32100 tokens (100 in the messages, 32000 in the completion)", "100 + 32000 > 4096"),
        ("'max_tokens' is too large: 32000. This model's maximum context length is 4096 tokens and your request has 100 input tokens", "100 + 32000 > 4096"),
        ("The input (5000 tokens) is longer than the model's context length (4096 tokens).", "5000 tokens > 4096"),
        ("exceeds the model's maximum context length of 4096 tokens. You requested a total of 32100 tokens: 100 tokens from the input messages and 32000 tokens for the completion.", "100 + 32000 > 4096"),
        ({"message": "too long", "n_prompt_tokens": 5000, "n_ctx": 4096}, "5000 tokens > 4096"),
    ],
)  # fmt: skip
def test_other_engines_words_for_a_long_prompt_become_those_that_agents_know(error, words):
    fault = from_backend("b", 400, json.dumps({"error": error}).encode()).fault
    assert (fault.code, words in fault.anthropic(None)[1]["error"]["message"]) == ("context_length_exceeded", True)


def test_a_schema_stays_strict_and_a_note_stays_out_of_a_tools_result_for_a_hosted_api(gateway, backend):
    front = gateway(one := backend(owner="openai"), main={"apis": "chat"})
    form = {"type": "json_schema", "schema": {"type": "object"}}
    items = [
        {"type": "function_call_output", "call_id": "c", "output": "42"},
        {"role": "developer", "content": "Be brief"},
    ]
    front.request(RESPONSES, {"input": items, "text": {"format": form | {"name": "n", "strict": False}}})
    front.request(MESSAGES, {"messages": HELLO, "max_tokens": 1, "output_config": {"format": form}})
    schemas = [each.body["response_format"]["json_schema"] for each in one.seen]
    assert [(each["name"], each["strict"]) for each in schemas] == [("n", False), ("reply", True)]
    assert [each["content"] for each in one.seen[0].body["messages"]] == ["42", "Be brief"]


def test_an_api_is_found_by_trying_and_is_not_given_up_for_good(gateway, backend):
    answer = {"content": [{"type": "text", "text": "fine"}], "stop_reason": "end_turn"}
    one = backend(lambda body, _: whole() if "n" in body else web.json_response(answer), apis=["messages"])
    front = gateway(one)
    assert front.request(RESPONSES, {"input": "x"}).json["output"][0]["content"][0]["text"] == "fine"
    said = [*HELLO, {"role": "assistant", "content": "Hi"}]
    assert "ends with the assistant's turn" in front.request(CHAT, {"messages": said}).json["error"]["message"]
    one.apis.append("/v1/chat/completions")
    eventually(lambda: front.chat("x", n=1, logprobs=True).status == 200)
