"""What only OpenAI's Responses API has."""

import re
import typing

import pytest
from openai.types.responses import Response, ResponseInputItemParam, ResponseOutputMessage, ResponseStreamEvent
from openai.types.responses.response_create_params import ResponseCreateParamsBase
from openresponses_types import types as open_responses
from support.agents import ADD, for_responses, function, user
from support.sdk_fields import missing
from support.sdk_replies import check
from support.servers import RESPONSES

from tokenmill.errors import InvalidRequestError
from tokenmill.protocol.body import Body
from tokenmill.protocol.fields.responses import RESPONSES as TABLE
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
    assert reply.headers["X-Tokenmill-Ignored-Fields"] == "tools[1].format, tools[2]"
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
    assert check(Response, server.request(RESPONSES, body).json).status == ("incomplete" if limit else "completed")
    events = server.request(RESPONSES, body | {"stream": True}).events
    parsed = check(list[ResponseStreamEvent], events)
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


def read(**fields):
    return read_response(Body(fields))


# What Open Responses requires of every response, beyond the SDK's types.
NEVER_NULL = """id object created_at status model output tools tool_choice truncation parallel_tool_calls text top_p
    presence_penalty frequency_penalty top_logprobs temperature store background service_tier metadata"""
PRESENT = """completed_at incomplete_details previous_response_id instructions error reasoning usage max_output_tokens
    max_tool_calls safety_identifier prompt_cache_key"""


def test_every_response_has_every_field(server):
    body = {"input": "two sums", "tools": [{"type": "function", "name": "add"}], "stream": True}
    responses = [event["response"] for event in server.request(RESPONSES, body).events if "response" in event]
    assert [response["completed_at"] is None for response in responses] == [True, True, False]
    for response in responses:
        assert all(response[name] is not None for name in NEVER_NULL.split())
        assert response.keys() >= set(PRESENT.split())
        assert response["tools"][0].keys() >= {"description", "parameters", "strict"}


@pytest.mark.parametrize("limit", [None, 9])
def test_replies_and_events_fit_the_open_responses_schema(server, limit):
    event_types = {
        kind.value: model
        for name, model in vars(open_responses).items()
        if name.endswith("StreamingEvent")
        for kind in model.model_fields["type"].annotation
    }
    body = {"input": "two sums", "tools": [for_responses(ADD)], "max_output_tokens": limit}
    response = check(open_responses.ResponseResource, server.request(RESPONSES, body).json)
    assert response.status == ("incomplete" if limit else "completed")
    events = server.request(RESPONSES, body | {"stream": True}).events
    assert events[-1]["type"] == f"response.{response.status}"
    for event in events:
        check(event_types[event["type"]], event)


def test_a_response_repeats_the_settings_that_were_used(server):
    form = {"type": "json_schema", "name": "s", "schema": {"type": "object"}}
    body = {"input": "RESULT-B", "temperature": 0.25, "text": {"format": form}, "truncation": "auto"}
    reply = server.request(RESPONSES, body | {"service_tier": "flex", "metadata": {"a": "b"}})
    response = check(Response, reply.json)
    assert (response.temperature, response.service_tier, response.metadata) == (0.25, "flex", {"a": "b"})
    assert reply.json["text"]["format"] == form | {"description": None, "strict": False}
    assert (response.truncation, reply.headers["X-Tokenmill-Ignored-Fields"]) == ("disabled", "truncation")


@pytest.mark.parametrize(("summary", "kind"), [(None, "reasoning_summary_text"), ("none", "reasoning_text")])
def test_a_thought_is_streamed_once_as_a_summary_or_as_content(server, summary, kind):
    reply, [thought, _] = output(server, True, input="ponder", reasoning={"summary": summary})
    deltas = [event for event in reply.events if re.fullmatch(r"response.reasoning.*delta", event["type"])]
    assert {event["type"] for event in deltas} == {f"response.{kind}.delta"}
    assert "".join(event["delta"] for event in deltas) == thought["content"][0]["text"] == "Next: add"
    assert [part["text"] for part in thought["summary"]] == ([] if summary else ["Next: add"])


@pytest.mark.parametrize("stream", [False, True])
def test_log_probabilities_spell_the_visible_text(server, stream):
    reply, [message] = output(server, stream, input="a poem", include=["message.output_text.logprobs"])
    [part] = check(ResponseOutputMessage, message).content
    assert bytes(byte for entry in part.logprobs for byte in entry.bytes).decode() == part.text == "Roses are red."
    check(list[ResponseStreamEvent], reply.events)
    streamed = [entry for event in reply.events if event["type"].endswith(".delta") for entry in event["logprobs"]]
    assert streamed == (message["content"][0]["logprobs"] if stream else [])


def test_tools_that_come_as_an_item_can_be_called(server):
    items = [{"type": "additional_tools", "role": "developer", "tools": CODEX_TOOLS}, user("namespaced")]
    reply, [call] = output(server, True, input=items)
    assert (call["namespace"], call["name"]) == ("mcp__files", "read")
    at_the_top, _ = output(server, False, input="namespaced", tools=CODEX_TOOLS)
    assert reply.events[-1]["response"]["usage"]["input_tokens"] == at_the_top.json["usage"]["input_tokens"]


def test_a_client_searches_for_tools_and_what_it_finds_can_be_called(server):
    schema = {"type": "object", "properties": {"query": {"const": "files"}}, "required": ["query"]}
    tools = [{"type": "tool_search", "execution": "client", "parameters": schema}]
    reply, [search] = output(server, True, input="a poem", tools=tools, tool_choice="required")
    check(list[ResponseStreamEvent], reply.events)
    assert (search["type"], search["arguments"]["query"]) == ("tool_search_call", "files")

    found = {"type": "tool_search_output", "call_id": search["call_id"], "tools": CODEX_TOOLS[:1]}
    history = [user("x"), search, found, user("namespaced")]
    [conversation] = read(input=history, tools=tools).prompts
    assert "mcp__files__read" in conversation.messages[2]["content"]
    assert [tool.name for tool in conversation.tool_use.tools if tool.listed] == ["tool_search"]
    _, [call] = output(server, False, input=history, tools=tools)
    assert (call["namespace"], call["name"]) == ("mcp__files", "read")


def sdk_item_types():
    hints = [typing.get_type_hints(member)["type"] for member in typing.get_args(ResponseInputItemParam)]
    return set(re.findall(r"'(\w+)'", str(hints)))


def test_any_replayed_item_is_read_unless_it_stands_for_lost_context():
    fields = {"id": "i", "call_id": "c", "name": "n", "input": "", "output": "", "current_time": "noon"}
    refused = set()
    for kind in sdk_item_types() - {"message"}:
        try:
            read(input=[user("x"), fields | {"type": kind}])
        except InvalidRequestError:
            refused.add(kind)
    assert refused == {"compaction", "compaction_trigger", "item_reference"}


def test_the_table_has_every_field_of_the_sdk():
    assert missing(ResponseCreateParamsBase, TABLE) == set()


def test_what_a_built_in_tool_gave_reaches_the_prompt(server):
    items = [
        user("x"),
        {"type": "web_search_call", "id": "w", "status": "completed", "action": {"type": "search", "query": "q"}},
        {"type": "shell_call", "call_id": "s", "action": {"commands": ["ls"]}},
        {"type": "shell_call_output", "call_id": "s", "output": [{"stdout": "a.txt"}]},
        {"type": "mcp_call", "id": "m", "name": "f", "server_label": "l", "arguments": "{}", "output": "a poem"},
    ]
    messages = read(input=items).prompts[0].messages
    assert messages[1]["tool_calls"][0]["function"] == {"name": "shell", "arguments": {"action": {"commands": ["ls"]}}}
    assert [each["content"] for each in messages if each["role"] == "tool"] == ['[{"stdout": "a.txt"}]', "a poem"]
    reply = server.request(RESPONSES, {"input": items})
    assert (reply.status, reply.headers["X-Tokenmill-Ignored-Fields"]) == (200, "input[1]")


def test_an_item_updates_the_configuration():
    change = {"remove": [{"type": "function", "name": "add"}], "add": [{"definition": for_responses(function("new"))}]}
    update = {"type": "configuration_update", "reasoning": {"effort": "low"}, "tools": change}
    update["text"] = {"format": {"type": "json_schema", "name": "s", "schema": {"type": "object"}}}
    request = read(input=[user("x"), update], tools=[for_responses(ADD)], reasoning={"effort": "high"})
    [conversation] = request.prompts
    assert (conversation.reasoning_effort, list(conversation.tool_use.allowed)) == ("low", ["new"])
    assert request.params.structured_outputs == {"json": {"type": "object"}}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": None}, "input"),
        ({"input": [{"type": "item_reference", "id": 3}]}, "input[0].id"),
        ({"input": [{"type": "item_reference"}]}, "input[0].id"),
        ({"input": [{"type": "compaction", "encrypted_content": "x"}]}, "input[0].type"),
        ({"store": "yes"}, "store"),
        ({"input": [user([{"type": "input_image"}])]}, "input[0].content[0].type"),
        ({"input": [{"type": "function_call", "name": "a"}]}, "input[0].call_id"),
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"background": True}, "background"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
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
