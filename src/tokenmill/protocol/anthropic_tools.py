"""Reads the tools of a Messages request."""

from dataclasses import replace

from tokenmill.errors import InvalidRequestError
from tokenmill.params import Tool
from tokenmill.protocol.anthropic_built_in_tools import CLIENT_TOOLS, TOOL_SEARCHES
from tokenmill.protocol.body import Body
from tokenmill.protocol.tool_callers import refuse_indirect_tool
from tokenmill.text.tools.calls import spell_json
from tokenmill.text.tools.definitions import make_tool

_KINDS = ("custom", *CLIENT_TOOLS)


def read_tools(body: Body) -> list[Tool]:
    """The table of fields has already left out those that a provider would run."""
    has_tools = bool(body.peek("tools"))
    entries = body.objects("tools")
    # Claude Code searches the web with such a request, and would take an invented answer for the results.
    if has_tools and not entries:
        reason = "the server does not run this tool. With no other beside it, the answer would seem to come from it"
        raise InvalidRequestError(reason, "tools[0].type", "unsupported_parameter")

    tools = []
    has_search = False
    for entry in entries:
        if entry.peek("type") in TOOL_SEARCHES:
            body.leave_out(entry.field)
            has_search = True
        else:
            tools.append(read_tool(entry))
    # Without the search, the model could never find a deferred tool.
    if has_search:
        return [replace(tool, listed=True) for tool in tools]
    return tools


def read_tool(tool: Body) -> Tool:
    kind = tool.choice("type", _KINDS) or "custom"
    refuse_indirect_tool(tool)
    listed = not tool.flag("defer_loading")
    fields = {name: tool.take(name) for name in ("name", "description", "input_schema", "strict")}
    fields |= CLIENT_TOOLS.get(kind, {})
    examples = tool.optional("input_examples", list)
    if examples and isinstance(fields["description"], str | None):
        fields["description"] = f"{fields['description'] or ''}\nExamples: {spell_json(examples)}"
    return make_tool(fields, tool.field, "input_schema", listed=listed)
