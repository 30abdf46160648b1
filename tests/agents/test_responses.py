"""What only OpenAI's Responses API has."""

import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from support.agents import ADD, for_responses, function, user
from support.servers import RESPONSES

from tokenmill.protocol.body import Body
from tokenmill.protocol.responses_requests import read_response

GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin"'}
CODEX_TOOLS = [
    {"type": "namespace", "name": "mcp__files", "description": "Files.", "tools": [for_responses(function("read"))]},
    {"type": "custom", "name": "apply_patch", "format": GRAMMAR},
    {"type": "web_search"},
]


def output(server, stream, **body):
    reply = server.request(RESPONSES, body | {"stream": stream})
    done = [event["item"] for event in reply.events if event["type"] == "response.output_item.done"]
    assert not stream or done == reply.events[-1]["response"]["output"]
    return reply, done if stream else reply.json["output"]


@pytest.mark.parametrize("stream", [False, True])
def test_codexs_tools_come_back_as_they_were_declared(server, stream):
    reply, [call] = output(server, stream, input="namespaced", tools=CODEX_TOOLS)
    assert (call["type"], call["namespace"], call["name"]) == ("function_call", "mcp__files", "read")
    assert reply.headers["X-Tokenmill-Ignored-Fields"] == "tools[1].format, tools[2].web_search"
    assert (reply.events[-1]["response"] if stream else reply.json)["tools"] == CODEX_TOOLS[:2]
    _, [patch] = output(server, stream, input="patch it", tools=CODEX_TOOLS)
    assert (patch["type"], patch["name"], patch["input"]) == ("custom_tool_call", "apply_patch", '*** Begin\n+ "é"\n')

    results = [{"type": f"{item['type']}_output", "call_id": item["call_id"], "output": "x"} for item in (call, patch)]
    [conversation] = read_response(Body({"input": [user("x"), call, patch, *results]})).prompts
    assert [each["function"] for each in conversation.messages[1]["tool_calls"]] == [
        {"name": "mcp__files__read", "arguments": '{"path": "a"}'},
        {"name": "apply_patch", "arguments": {"input": patch["input"]}},
    ]


@pytest.mark.parametrize(
    ("choice", "name"),
    [
        ({"type": "custom", "name": "apply_patch"}, "apply_patch"),
        ({"type": "allowed_tools", "mode": "required", "tools": [{"type": "namespace", "name": "mcp__files"}]}, "read"),
    ],
)
def test_any_kind_of_tool_can_be_forced(server, choice, name):
    _, [call] = output(server, False, input="a poem", tools=CODEX_TOOLS, tool_choice=choice)
    assert call["name"] == name


@pytest.mark.parametrize("limit", [None, 9])
@pytest.mark.parametrize("prompt", ["two sums", "patch it"])
def test_replies_and_events_fit_the_sdks_own_types(server, prompt, limit):
    body = {"input": prompt, "tools": [for_responses(ADD), *CODEX_TOOLS], "max_output_tokens": limit}
    assert Response.model_validate(server.request(RESPONSES, body).json).status == (
        "incomplete" if limit else "completed"
    )
    events = server.request(RESPONSES, body | {"stream": True}).events
    parsed = pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert [event.sequence_number for event in parsed] == list(range(len(events)))
    assert (parsed[0].type, parsed[-1].type) == (
        "response.created",
        "response.incomplete" if limit else "response.completed",
    )


def test_instructions_and_a_developer_item_make_one_system_turn(server):
    items = [{"role": "developer", "content": [{"type": "input_text", "text": "two"}]}, user("a poem")]
    usage = server.request(RESPONSES, {"instructions": "one", "input": items}).json["usage"]
    same = server.request("/tokenize", {"messages": [{"role": "system", "content": "one\n\ntwo"}, user("a poem")]})
    assert usage["input_tokens"] == same.json["count"]


def test_nothing_is_stored_and_the_reply_says_so(server):
    reply = server.request(RESPONSES, {"input": "a poem", "store": True})
    assert (reply.json["store"], reply.headers["X-Tokenmill-Ignored-Fields"]) == (False, "store")


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": None}, "input"),
        ({"input": [{"type": "item_reference", "id": "x"}]}, "input[0].type"),
        ({"input": [user([{"type": "input_image"}])]}, "input[0].content[0].type"),
        ({"input": [{"type": "function_call", "name": "a"}]}, "input[0].call_id"),
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"background": True}, "background"),
        ({"max_output_tokens": 10**6}, "max_output_tokens"),
        ({"tools": [{"type": "function"}]}, "tools[0].name"),
        ({"tools": CODEX_TOOLS, "tool_choice": {"type": "web_search"}}, "tool_choice.type"),
        ({"text": {"format": {"type": "json_schema", "schema": {"not": {}}}}}, "text.format.schema.not"),
        ({"reasoning": {"effort": 3}}, "reasoning.effort"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_field_is_named(server, fields, param):
    reply = server.request(RESPONSES, {"input": "x"} | fields)
    assert (reply.status, reply.json["error"]["param"]) == (400, param)
