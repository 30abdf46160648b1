"""A tool that the model may not call."""

from tokenmill.errors import InvalidRequestError
from tokenmill.protocol.body import Body


def refuse_indirect_tool(tool: Body) -> None:
    """Such a tool is for a hosted code sandbox, and its author has barred the model from calling it."""
    callers = tool.optional("allowed_callers", list)
    if callers is not None and "direct" not in callers:
        reason = "must include direct, since this server runs no code that could call the tool"
        raise InvalidRequestError(reason, tool.path("allowed_callers"), "unsupported_parameter")
