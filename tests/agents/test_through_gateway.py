"""Each API through a gateway, passed on or translated, must give what the server itself gives."""

import itertools
import json
import re

import anthropic
import openai
import pytest
from support.agents import ADD, WEATHER, for_anthropic, for_responses, hermes
from support.gateways import Cutter, Gateway
from support.servers import CHAT, MESSAGES, RESPONSES

KEY = {"api_key": {"env": "BACKEND_KEY"}}
ENV = {"BACKEND_KEY": "secret"}


@pytest.fixture(scope="module", params=[None, "chat", "messages"], ids=lambda api: f"backend-{api or 'all'}")
def front(request, server, tmp_path_factory):
    main = KEY | ({"apis": request.param} if request.param else {})
    with Gateway(tmp_path_factory.mktemp("gateway"), server, main=main, env=ENV) as running:
        running.lock()
        yield running


def test_a_tool_loop_is_the_same(talk, front):
    direct, through = talk(ADD, WEATHER), talk(ADD, WEATHER, on=front)
    first, second = direct.say("two sums"), through.say("two sums")
    assert (second, second.prompt_tokens, len(second.calls)) == (first, first.prompt_tokens, 2)
    first, second = direct.answer(first, "3", "RESULT-A"), through.answer(second, "3", "RESULT-A")
    assert (second, second.prompt_tokens, second.reasoning_tokens) == (
        first,
        first.prompt_tokens,
        first.reasoning_tokens,
    )
    assert second.cached_tokens > 0
    assert second.calls == [("weather", {"city": "São Tomé"})]


@pytest.mark.parametrize(
    ("prompt", "options"),
    [
        ("a poem", {"limit": 5}),
        ("a poem", {"choice": "weather"}),
        ("one sum", {"choice": "none"}),
        ("two sums", {"parallel": False}),
        ("RESULT-B", {"schema": {"type": "object", "properties": {"ok": {"type": "boolean"}}}}),
    ],
)
def test_choices_and_limits_carry_over(talk, front, prompt, options):
    assert talk(ADD, WEATHER, on=front).say(prompt, **options) == talk(ADD, WEATHER).say(prompt, **options)


def test_a_prompt_that_is_too_long_is_refused_in_each_apis_own_words(talk, front):
    with pytest.raises((openai.BadRequestError, anthropic.BadRequestError)) as caught:
        talk(on=front).say("word " * 60_000, limit=5)
    assert re.search(r"context_length_exceeded", str(caught.value.body))
    assert isinstance(caught.value, openai.BadRequestError) or "prompt is too long: " in str(caught.value)


def test_a_replayed_thought_reaches_the_prompt_under_any_name(front, server):
    call = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1, "b": 2}'}}

    def prompt_of(path, body):
        reply = front.request(path, body | {"max_tokens": 1})
        assert reply.status == 200, reply.text
        line = server.log_line(reply.headers["X-Request-Id"])
        return line["prompt_tokens"], line["prefix_hashes"]

    def chat(**thought):
        turns = [
            {"role": "assistant", "tool_calls": [call], **thought},
            {"role": "tool", "tool_call_id": "c1", "content": "3"},
        ]
        return prompt_of(CHAT, {"messages": [{"role": "user", "content": "sum"}, *turns], "tools": [ADD]})

    thought = "I should add. " * 10
    use = {"type": "tool_use", "id": "c1", "name": "add", "input": {"a": 1, "b": 2}}
    messages = [
        {"role": "user", "content": "sum"},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": thought, "signature": "x"}, use]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "3"}]},
    ]
    as_block = prompt_of(MESSAGES, {"messages": messages, "tools": [for_anthropic(ADD)]})
    assert chat(reasoning=thought) == chat(reasoning_content=thought) == as_block
    assert as_block[0] > chat()[0] + 100


BODIES = {
    CHAT: {"messages": [{"role": "user", "content": "two sums"}], "tools": [ADD], "n": 2},
    MESSAGES: {"messages": [{"role": "user", "content": "two sums"}], "tools": [for_anthropic(ADD)], "max_tokens": 500},
    RESPONSES: {"input": "two sums", "tools": [for_responses(ADD)]},
}


def add_up(whole, piece):
    """As a client does, so that it does not matter how a slow moment joined the deltas."""
    for name, value in piece.items():
        if name == "tool_calls":
            for call in value:
                add_up(whole.setdefault(call["index"], {}), call | call.pop("function"))
        elif isinstance(value, str) and value and name != "type":
            whole[name] = whole.get(name, "") + value


def comparable(reply):
    """Less what differs between any two requests. An id or a time that changed midway would show in their counts."""
    ids, times = (
        set(re.findall(r"(?:call|toolu)_[0-9a-f]{24}", reply.text)),
        set(re.findall(r'"created\w*":\d+', reply.text)),
    )
    text = re.sub(
        r'cut-\d+(\.[0-9a-f]{16})?|(call|toolu)_[0-9a-f]{24}|"(created|completed|cache|input_tokens)\w*":\d+,',
        "",
        reply.text,
    )
    choices, steps = {}, []
    for number, event in enumerate(json.loads(line[6:]) for line in text.split("\n") if line.startswith("data: {")):
        assert event.pop("sequence_number", number) == number
        event.get("message", {}).pop("usage", None)
        if "choices" in event:
            for choice in event["choices"]:
                add_up(choices.setdefault(choice["index"], {}), choice["delta"] | {"end": choice["finish_reason"]})
        elif event["type"].endswith((".delta", "block_delta")):
            add_up(steps[-1], event["delta"] if isinstance(event["delta"], dict) else {"delta": event["delta"]})
        else:
            steps.append(event)
    return choices, steps, len(ids), len(times)


@pytest.mark.parametrize(("path", "apis"), [*itertools.product(BODIES, [{}]), (RESPONSES, {"apis": "chat"})])
def test_a_stream_that_is_cut_anywhere_goes_on_as_if_it_were_not(serve, qwen, gateway, path, apis):
    said = f"<think>\nTwo sums.\n</think>\n\nAdding é.\n{hermes('add', a=1, b=2)}\n{hermes('add', a=3, b=4)}"
    server = serve("--simulate", "--simulate-step-ms", 1, "--simulate-token-ms", 0, model=qwen, script=[{"text": said}])
    with Cutter(server.port) as cutter:
        front = gateway(cutter, main=apis, settings={"retry_budget": "100%"})
        body = BODIES[path] | {"stream": True}
        unbroken = front.request(path, body, {"X-Request-Id": "cut-99999999"})
        assert (": tm" in unbroken.text, comparable(unbroken)[2]) == (False, 2 * body.get("n", 1))
        size = len(server.request(*((CHAT, BODIES[CHAT] | {"stream": True, "n": 1}) if apis else (path, body))).text)
        for at in range(0, size, size // 25):
            assert comparable(front.request(path, body, {"X-Request-Id": f"cut-{at}"})) == comparable(unbroken), at
        assert front.total("retries_total", kind="resumed") >= 10
