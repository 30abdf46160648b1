"""Tools that are not plain functions: chat's custom tools, and Anthropic's built-in ones."""

from typing import get_args

import pytest
from anthropic.types.beta import BetaMemoryTool20250818Command
from openai.types.chat import ChatCompletion
from support.agents import ADD, for_anthropic, hermes, past_call, user
from support.sdk_replies import check
from support.servers import HELLO, INSTANT, MESSAGES, Server

from tokenmill.errors import InvalidRequestError
from tokenmill.protocol.anthropic_built_in_tools import CLIENT_TOOLS
from tokenmill.protocol.anthropic_requests import read_message
from tokenmill.protocol.body import Body
from tokenmill.protocol.openai_requests import read_chat

GRAMMAR = {"type": "grammar", "grammar": {"syntax": "lark", "definition": 'start: "*** Begin"'}}
PATCH = {"type": "custom", "custom": {"name": "patch", "description": "Edits.", "format": GRAMMAR}}
NAMED = {"type": "custom", "custom": {"name": "patch"}}
TEXT = '*** Begin\n+ "é"\n'
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
IGNORED = "X-Tokenmill-Ignored-Fields"
BROKEN = '<tool_call>\n{"name": "patch", "arguments": {"input": oops}}\n</tool_call>'
SCRIPT = {
    "both": f"{hermes('patch', input=TEXT)}\n{hermes('add', a=1, b=2)}",
    "broken": f"{BROKEN}\n{hermes('add', a=1, b=2)}",
    "shell": hermes("bash", command="ls"),
}


@pytest.fixture(scope="module")
def caller(qwen, tmp_path_factory):
    script = [{"match": f"^{match}", "text": text} for match, text in SCRIPT.items()]
    with Server(qwen, tmp_path_factory.mktemp("caller"), *INSTANT, script=script) as running:
        yield running


def streamed_calls(reply):
    return [call for event in reply.events for call in event["choices"][0]["delta"].get("tool_calls", ())]


@pytest.mark.slow
def test_a_custom_tool_is_called_with_free_text(caller):
    whole = caller.chat("^both", tools=[PATCH, ADD])
    custom, function = check(ChatCompletion, whole.json).choices[0].message.tool_calls
    assert (custom.type, custom.custom.name, custom.custom.input) == ("custom", "patch", TEXT)
    assert (function.type, whole.headers[IGNORED]) == ("function", "tools[0].custom.format")

    first, second, *_ = streamed_calls(caller.chat("^both", tools=[PATCH, ADD], stream=True))
    assert (first["index"], first["type"], first["custom"]) == (0, "custom", {"name": "patch", "input": TEXT})
    assert (second["index"], second["function"]["name"]) == (1, "add")


@pytest.mark.slow
def test_a_stream_never_has_a_part_of_a_custom_call(caller):
    length = len(hermes("patch", input=TEXT).encode()) - len("<tool_call></tool_call>")
    cut = caller.chat("^both", tools=[PATCH, ADD], stream=True, max_tokens=length - 10)
    assert (streamed_calls(cut), cut.events[-1]["choices"][0]["finish_reason"]) == ([], "length")
    after_a_broken_one = streamed_calls(caller.chat("^broken", tools=[PATCH, ADD], stream=True))
    assert {(call["index"], "custom" in call) for call in after_a_broken_one} == {(0, False)}


@pytest.mark.parametrize(
    "choice", [NAMED, {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [NAMED]}}]
)
def test_a_custom_tool_can_be_chosen_and_its_calls_replayed(choice):
    call = {"id": "call_1", "type": "custom", "custom": {"name": "patch", "input": TEXT}}
    messages = [*HELLO, {"role": "assistant", "tool_calls": [call, past_call()]}]
    [conversation] = read_chat(Body({"messages": messages, "tools": [ADD, PATCH], "tool_choice": choice})).prompts
    tool_use = conversation.tool_use
    assert (list(tool_use.allowed), tool_use.required) == (["patch"], True)
    assert GRAMMAR["grammar"]["definition"] in tool_use.allowed["patch"].definition["function"]["description"]
    replayed = {"id": "call_1", "function": {"name": "patch", "arguments": {"input": TEXT}}}
    assert conversation.messages[1]["tool_calls"] == [replayed, past_call()]


def read_with(*tools, **fields):
    return read_message(Body({"messages": HELLO, "max_tokens": 9, "tools": list(tools), **fields}))


@pytest.mark.slow
def test_a_built_in_tool_that_the_client_runs_is_called(caller):
    tools = [{"type": "bash_20250124", "name": "bash"}, SEARCH]
    reply = caller.request(MESSAGES, {"messages": [user("^shell")], "max_tokens": 200, "tools": tools})
    [block] = reply.json["content"]
    assert (block["name"], block["input"], reply.headers[IGNORED]) == ("bash", {"command": "ls"}, "tools[1]")


@pytest.mark.parametrize("kind", CLIENT_TOOLS)
def test_each_built_in_tool_of_the_client_gets_a_schema(kind):
    request = read_with({"type": kind, "name": "mine"})
    [tool] = request.prompts[0].tool_use.tools
    assert (tool.name, "command" in tool.schema["properties"], request.ignored) == ("mine", True, [])


def test_the_memory_tool_has_the_sdks_commands_and_arguments():
    commands = get_args(get_args(BetaMemoryTool20250818Command)[0])
    properties = CLIENT_TOOLS["memory_20250818"]["input_schema"]["properties"]
    assert set(properties) == {name for command in commands for name in command.model_fields}
    words = {word for command in commands for word in get_args(command.model_fields["command"].annotation)}
    assert set(properties["command"]["enum"]) == words


def test_with_a_tool_search_left_out_the_deferred_tools_are_listed():
    search = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    request = read_with(search, for_anthropic(ADD) | {"defer_loading": True})
    [tool] = request.prompts[0].tool_use.tools
    assert (tool.name, tool.listed, request.ignored) == ("add", True, ["tools[0]"])


@pytest.mark.parametrize(
    ("tools", "fields", "param"),
    [
        ([SEARCH], {}, "tools[0].type"),
        ([SEARCH, for_anthropic(ADD)], {"tool_choice": {"type": "tool", "name": "web_search"}}, "tool_choice"),
        ([for_anthropic(ADD), {"type": "computer_20250124", "name": "computer"}], {}, "tools[1].type"),
    ],
)
def test_a_request_that_depends_on_a_tool_that_is_not_served_is_refused(tools, fields, param):
    with pytest.raises(InvalidRequestError) as caught:
        read_with(*tools, **fields)
    assert caught.value.param == param
