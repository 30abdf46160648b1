"""What only Anthropic's API has."""

import json

import anthropic
import pytest
from support.agents import ADD, WEATHER, for_anthropic, user
from support.servers import MESSAGES

from tokenmill.errors import UnavailableError
from tokenmill.protocol.anthropic_requests import read_message
from tokenmill.protocol.body import Body
from tokenmill.protocol.errors import describe

BILLING = "x-anthropic-billing-header: cc_version={};"
CALL = {"role": "assistant", "content": [{"type": "tool_use", "id": "toolu_1", "name": "add", "input": {}}]}


def send(server, messages, path=MESSAGES, **fields):
    return server.request(path, {"model": "tiny", "max_tokens": 99, "messages": messages, **fields})


def count(server, messages, **fields):
    body = {"model": "tiny", "messages": messages, **fields}
    return server.request(f"{MESSAGES}/count_tokens?beta=true", body).json["input_tokens"]


def text(words):
    return {"type": "text", "text": words}


def result(*content, **fields):
    return user([{"type": "tool_result", "tool_use_id": "toolu_1", "content": list(content), **fields}])


def translate(messages, **fields):
    return read_message(Body({"max_tokens": 1, "messages": messages, **fields}))


def test_a_system_turn_and_an_invented_field_are_accepted(server):
    turns = [user("hi"), {"role": "assistant", "content": "yes"}, {"role": "system", "content": "~" * 50}, user("go")]
    reply = send(server, turns, f"{MESSAGES}?beta=true", invented=1)
    assert (reply.status, reply.headers["X-Tokenmill-Ignored-Fields"]) == (200, "invented")
    usage = reply.json["usage"]
    assert usage["input_tokens"] + usage["cache_read_input_tokens"] == count(server, turns)
    assert count(server, turns) >= count(server, [*turns[:2], turns[3]]) + 50


def test_the_billing_line_is_dropped_only_from_the_head_of_the_system_prompt(server):
    def usage(version):
        system = [text(BILLING.format(version)), text("billing " + "~" * 2000)]
        return send(server, [user("a poem")], system=system).json["usage"]

    first, second = usage(1), usage(22)
    totals = [sum(value for key, value in each.items() if "input" in key) for each in (first, second)]
    assert totals[0] == totals[1]
    assert second["cache_read_input_tokens"] > 0.95 * totals[1] > first["cache_read_input_tokens"]
    assert count(server, [user(BILLING)]) > count(server, [user("")]) + 20
    assert count(server, [user("x")], system=f"{BILLING}\nrest") == count(server, [user("x")], system="rest")


def test_a_system_note_after_each_result_keeps_the_cache(server):
    turns, before = [user("notes")], 0
    for step in range(5):
        turns += [CALL, result(text("3")), {"role": "system", "content": f"Note {step}."}]
        usage = send(server, turns, tools=[for_anthropic(ADD)]).json["usage"]
        assert usage["cache_read_input_tokens"] >= before - 16
        before = usage["input_tokens"] + usage["cache_read_input_tokens"]


@pytest.mark.parametrize(("stops", "reason", "matched"), [([], "end_turn", None), (["are"], "stop_sequence", "are")])
def test_a_stream_has_its_events_in_order_and_says_what_stopped_it(server, stops, reason, matched):
    reply = send(server, [user("a poem")], stream=True, stop_sequences=stops)
    kinds = list(dict.fromkeys(event["type"] for event in reply.events))
    assert kinds == [
        "message_start",
        *(f"content_block_{w}" for w in ("start", "delta", "stop")),
        "message_delta",
        "message_stop",
    ]
    assert [line[7:] for line in reply.text.split("\n") if line.startswith("event")] == [
        e["type"] for e in reply.events
    ]
    assert reply.events[-2]["delta"] == {"stop_reason": reason, "stop_sequence": matched}
    assert reply.events[-2]["delta"].items() <= send(server, [user("a poem")], stop_sequences=stops).json.items()


@pytest.mark.parametrize("stream", [False, True])
def test_an_omitted_thought_is_not_shown_and_is_still_replayed(server, stream):
    with server.anthropic() as client:
        options = {"model": "tiny", "max_tokens": 99, "messages": [user("ponder")]}
        options["thinking"] = {"type": "adaptive", "display": "omitted"}
        if stream:
            with client.messages.stream(**options) as events:
                thought, _ = events.get_final_message().content
        else:
            thought, _ = client.messages.create(**options).content
    assert thought.thinking == ""
    [conversation] = translate([user("x"), {"role": "assistant", "content": [thought.to_dict()]}, user("y")]).prompts
    assert conversation.messages[1]["reasoning_content"] == "Next: add"


def test_a_last_assistant_turn_is_continued(server):
    started = [user("a poem"), {"role": "assistant", "content": "~~~"}]
    empty = [user("a poem"), {"role": "assistant", "content": ""}]
    closed = server.request("/tokenize", {"messages": started, "add_generation_prompt": False}).json["count"]
    assert count(server, started) == count(server, empty) + 3 < closed


def test_a_deferred_tool_is_described_where_it_is_found(server):
    tools = [for_anthropic(WEATHER), for_anthropic(ADD) | {"defer_loading": True}]
    assert count(server, [user("x")], tools=tools) == count(server, [user("x")], tools=tools[:1])
    found = [user("one sum"), CALL, result({"type": "tool_reference", "tool_name": "add"})]
    assert json.dumps(ADD) in translate(found, tools=tools).prompts[0].messages[-1]["content"]
    assert send(server, found, tools=tools).json["stop_reason"] == "tool_use"


def test_tools_can_be_added_and_removed_along_the_way():
    added = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": for_anthropic(ADD)}}
    removed = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "weather"}}
    request = translate([user("x"), {"role": "system", "content": [added, removed]}], tools=[for_anthropic(WEATHER)])
    use = request.prompts[0].tool_use
    assert (list(use.allowed), [tool.name for tool in use.tools if tool.listed]) == (["add"], ["weather"])


def test_an_image_from_a_tool_is_reported_and_does_not_end_the_conversation():
    request = translate([user("x"), CALL, result(text("a"), {"type": "image", "source": {}}, is_error=True)])
    assert request.prompts[0].messages[-1]["content"].startswith("Error: a\n[The tool returned an image")
    assert request.ignored == ["messages[2].content[0].content[1].source"]


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"messages": []}, "messages"),
        ({"messages": [{"content": "x"}]}, "messages[0].role"),
        ({"messages": [user(5)]}, "messages[0].content"),
        ({"messages": [user([{"type": "image"}])]}, "messages[0].content[0].type"),
        ({"messages": [user([{"type": "tool_result"}])]}, "messages[0].content[0].tool_use_id"),
        ({"system": [{"type": "text"}]}, "system[0].text"),
        ({"stop_sequences": [""]}, "stop_sequences[0]"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0].type"),
        ({"tool_choice": {"type": "tool", "name": "add"}}, "tool_choice"),
        ({"thinking": {"type": "enabled", "budget_tokens": "9"}}, "thinking.budget_tokens"),
        (
            {"output_config": {"format": {"type": "json_schema", "schema": {"not": {}}}}},
            "output_config.format.schema.not",
        ),
        ({"n": 2}, "n"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_field_is_named_in_anthropics_error(server, fields, field):
    reply = send(server, **{"messages": [user("x")]} | fields)
    body = reply.json
    assert (reply.status, body["type"], body["error"]["type"]) == (400, "error", "invalid_request_error")
    assert (body["error"]["message"].split(": ")[0], body["request_id"]) == (field, reply.headers["request-id"])


def test_either_header_carries_the_key_and_errors_have_anthropics_types(server):
    ask = {"model": "tiny", "max_tokens": 1, "messages": [user("x")]}
    for credentials in ({}, {"api_key": None, "auth_token": "secret"}):
        with server.anthropic(**credentials) as client:
            assert client.messages.create(**ask).role == "assistant"
            assert [model.display_name for model in client.models.list()] == ["tiny"]
    with (
        server.anthropic(api_key="wrong") as client,
        pytest.raises(anthropic.AuthenticationError, match="authentication_e"),
    ):
        client.messages.create(**ask)
    with server.anthropic() as client, pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        client.messages.create(**ask | {"model": "other"})
    assert server.request(MESSAGES, ask, {"Authorization": "Bearer stale", "X-Api-Key": "secret"}).status == 200
    status, body = describe(UnavailableError("busy", "overloaded")).anthropic("id")
    assert (status, body["error"]["type"]) == (529, "overloaded_error")


def test_a_reply_that_would_not_fit_is_worded_for_claude_code(server):
    tokens = count(server, [user("x")])
    context = server.request("/v1/models").json["data"][0]["max_model_len"]
    message = send(server, [user("x")], max_tokens=context, min_tokens=context).json["error"]["message"]
    assert message == f"input length and `max_tokens` exceed context limit: {tokens} + {context} > {context}"


@pytest.mark.parametrize(("words", "role"), [("<system-reminder>Mind.</system-reminder>", "system"), ("Stop!", "user")])
def test_only_the_users_own_words_beside_a_result_start_a_new_turn(words, role):
    request = translate([user("x"), CALL, user([*result(text("3"))["content"], text(words)])])
    assert request.prompts[0].messages[-1] == {"role": role, "content": words}
