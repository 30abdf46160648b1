"""What only OpenAI's chat and completion APIs have."""

import shutil

import pytest
from support.agents import ADD, WEATHER, dress, function, hermes, past_call, user
from support.servers import CHAT, INSTANT, refusal


def allowed(mode, *names):
    tools = [{"type": "function", "function": {"name": name}} for name in names]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


def test_allowed_tools_narrow_the_calls_and_leave_the_prompt_alone(server):
    def ask(choice):
        body = server.chat("one sum", tools=[ADD, WEATHER], tool_choice=choice).json
        calls = body["choices"][0]["message"].get("tool_calls", [])
        return [call["function"]["name"] for call in calls], body["usage"]["prompt_tokens"]

    names, sizes = zip(
        *map(ask, [allowed("auto", "add"), allowed("auto", "weather"), allowed("required", "weather"), "none"]),
        strict=True,
    )
    assert (names, len(set(sizes))) == ((["add"], [], ["weather"], []), 1)


def test_each_choice_has_its_own_calls(server):
    with server.sdk() as client:
        options = {"model": "tiny", "messages": [user("two sums")], "n": 2, "extra_body": {"tools": [ADD]}}
        with client.chat.completions.stream(**options) as stream:
            choices = stream.get_final_completion().choices
    assert [[call.function.arguments for call in choice.message.tool_calls] for choice in choices] == [
        ['{"a": 1, "b": 2}', '{"a": 3, "b": 4}']
    ] * 2


def test_reasoning_can_be_left_out_and_is_still_counted(server):
    body = server.chat("ponder", include_reasoning=False).json
    assert body["choices"][0]["message"] == {"role": "assistant", "content": "4 Next: x", "refusal": None}
    assert body["usage"]["completion_tokens_details"]["reasoning_tokens"] > 0


def test_tokenize_counts_tools_as_a_request_does(server):
    body = {"messages": [user("a poem")], "tools": [ADD]}
    assert server.request("/tokenize", body).json["count"] == server.request(CHAT, body).json["usage"]["prompt_tokens"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": {}}, "tools"),
        ({"tools": [ADD, ADD]}, "tools"),
        ({"tools": [function("a b")]}, "tools[0].function.name"),
        ({"tools": [{"type": "custom", "custom": {"name": "a b"}}]}, "tools[0].custom.name"),
        (
            {"tools": [{"type": "function", "function": {"name": "a", "parameters": []}}]},
            "tools[0].function.parameters",
        ),
        ({"tools": [ADD], "tool_choice": "some"}, "tool_choice"),
        ({"tools": [ADD], "tool_choice": {"type": "function", "function": {"name": "sub"}}}, "tool_choice"),
        ({"tools": [ADD], "tool_choice": allowed("required")}, "tool_choice"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "messages[0].tool_calls[0]"),
        ({"messages": [user("x") | {"tool_calls": [past_call()]}]}, "messages[0].tool_calls"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema.schema"),
        ({"response_format": {"type": "json_object"}, "structured_outputs": {"regex": "a"}}, "response_format.type"),
        ({"structured_outputs": {"regex": 1}}, "structured_outputs"),
        ({"reasoning_effort": "some"}, "reasoning_effort"),
        ({"thinking_token_budget": -2}, "thinking_token_budget"),
        ({"suffix": "x"}, "suffix"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_field_is_named(server, fields, param):
    reply = server.request(CHAT, {"messages": [user("x")]} | fields)
    assert (reply.status, reply.json["error"]["param"]) == (400, param)


def test_a_renamed_model_with_no_flags_says_its_format_and_parses_a_call(serve, qwen, tmp_path):
    server = serve(*INSTANT, model=shutil.copytree(qwen, tmp_path / "llama"), script=[{"text": hermes("add")}])
    assert "Tool calls: hermes, found in the template" in server.stderr
    assert server.chat("x", tools=[ADD]).json["choices"][0]["finish_reason"] == "tool_calls"
    assert "qwen3_coder" in refusal(qwen, "--tool-call-parser", "pythonic")


def test_a_suffix_is_filled_in_up_to_the_gaps_own_end_token(serve, tiny, tmp_path, server):
    words = ["<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<fim_pad>"]
    script = [{"match": "<fim_prefix>def f(<fim_suffix>):<fim_middle>", "text": " a, b<fim_pad>junk"}]
    coder = serve(*INSTANT, model=dress(tiny, tmp_path, "smollm2", tokens=(words, [])), script=script)
    assert [coder.complete("def f(", suffix="):", stream=stream).content for stream in (False, True)] == [" a, b"] * 2
    refused = [
        coder.complete("a", suffix="b", echo=True),
        coder.complete([5], suffix="b"),
        server.complete("a", suffix="b"),
    ]
    assert [reply.json["error"]["param"] for reply in refused] == ["echo", "suffix", "suffix"]
