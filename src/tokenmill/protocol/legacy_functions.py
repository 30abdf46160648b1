"""Reads `functions` and `function_call`, which the chat API had before tools."""

from typing import Any

from tokenmill.errors import InvalidRequestError
from tokenmill.params import ToolUse
from tokenmill.protocol.body import Body
from tokenmill.protocol.request import renaming
from tokenmill.text.tools.definitions import choose, make_tool


def read_functions(body: Body) -> ToolUse:
    for name in ("tools", "tool_choice"):
        if name in body:
            raise InvalidRequestError(f"cannot be combined with {name}", "functions")
    tools = []
    for index, function in enumerate(body.required("functions", list)):
        if not isinstance(function, dict):
            raise InvalidRequestError("should be an object", f"functions[{index}]")
        tools.append(make_tool(function, f"functions[{index}]"))
    # The reply has a place for one call.
    with renaming({"tools": "functions", "tool_choice": "function_call"}):
        if isinstance(body.peek("function_call"), dict):
            return choose(tools, "required", [body.section("function_call").required("name", str)], parallel=False)
        return choose(tools, body.choice("function_call", ("auto", "none")) or "auto", None, parallel=False)


def as_tool_calls(messages: list[Any]) -> list[Any]:
    """Such a call has no id, and its result is the next message with the role `function`."""
    rewritten = []
    call_id = ""
    for index, message in enumerate(messages):
        match message:
            case {"function_call": function, **rest} if not rest.get("tool_calls"):
                call_id = f"call_{index}"
                rewritten.append(rest | {"tool_calls": [{"id": call_id, "function": function}]})
            case {"role": "function", **rest}:
                rewritten.append(rest | {"role": "tool", "tool_call_id": call_id})
            case _:
                rewritten.append(message)
    return rewritten
