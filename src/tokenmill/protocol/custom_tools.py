"""OpenAI's custom tools take free text. Models can only pass arguments, so each is shown as a function of one."""

import json
from typing import Any

from tokenmill.params import ToolUse
from tokenmill.protocol.body import Body
from tokenmill.protocol.request import renaming
from tokenmill.text.tools.definitions import read_tool_use

TEXT_INPUT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


def custom_input(arguments: str) -> str:
    """The one text that a model passed, whatever it called it. Anything else goes to the tool to be judged."""
    match list(json.loads(arguments).values()):
        case [str(text)]:
            return text
    return arguments


def describe_grammar(grammar: Body) -> str:
    syntax = grammar.required("syntax", str)
    return f"The input must follow this {syntax} grammar:\n{grammar.required('definition', str)}"


def custom_tool_names(body: Body) -> frozenset[str]:
    """Of a chat request whose tools have yet to be read."""
    definitions = body.peek("tools")
    names = set()
    for definition in definitions if isinstance(definitions, list) else ():
        match definition:
            case {"type": "custom", "custom": {"name": str(name)}}:
                names.add(name)
    return frozenset(names)


def read_chat_tools(body: Body) -> ToolUse:
    definitions = list(body.optional("tools", list) or ())
    field_names = {}
    for index, definition in enumerate(definitions):
        if isinstance(definition, dict) and definition.get("type") == "custom":
            tool = Body(definition, f"tools[{index}].").section("custom")
            definitions[index] = _as_function(tool, body)
            field_names[f"tools[{index}].function"] = tool.field
    choice = _as_function_choice(body.take("tool_choice"))
    with renaming(field_names):
        return read_tool_use(definitions, choice, body.flag("parallel_tool_calls", True))


def with_function_calls(message: Any) -> Any:
    """A chat message, with its past calls as the model made them."""
    match message:
        case {"tool_calls": list(calls)}:
            return message | {"tool_calls": [_as_function_call(call) for call in calls]}
    return message


def _as_function(tool: Body, request: Body) -> dict[str, Any]:
    texts = [tool.optional("description", str)]
    form = tool.section("format")
    if form.choice("type", ("text", "grammar")) == "grammar":
        texts.append(describe_grammar(form.section("grammar")))
        request.leave_out(form.field)
    description = "\n".join(filter(None, texts)) or None
    function = {"name": tool.required("name", str), "description": description, "parameters": TEXT_INPUT}
    return {"type": "function", "function": function}


def _as_function_choice(choice: Any) -> Any:
    match choice:
        case {"type": "custom", "custom": named}:
            return {"type": "function", "function": named}
        case {"allowed_tools": {"mode": mode, "tools": list(listed)}}:
            tools = [_as_function_choice(entry) for entry in listed]
            return choice | {"allowed_tools": {"mode": mode, "tools": tools}}
    return choice


def _as_function_call(call: Any) -> Any:
    match call:
        case {"custom": {"name": name, "input": text}, **rest}:
            return {"id": rest.get("id"), "function": {"name": name, "arguments": {"input": text}}}
    return call
