"""What a format's reader tells the parser."""

import json
import re
from collections.abc import Mapping
from typing import Any, Protocol

import msgspec

from tokenmill.params import Tool
from tokenmill.text.scanner import BLANKS, Malformed

CALL_TAGS = ("<tool_call>", "</tool_call>")

_NO_BLANKS = str.maketrans("", "", BLANKS)
# Any other prefix, as in browser.search, may name another tool.
_NAMESPACE = re.compile(r"\A(?:(?:functions?|tools?|default_api)[.:/])+")


class Calls(Protocol):
    def tool(self, name: object) -> Tool:
        """Raises `Malformed` unless the reply may call it."""

    def begin(self, tool: Tool) -> None: ...

    def write(self, arguments: str) -> None: ...

    def finish(self, arguments: str) -> None:
        """The last brace comes only here, so that an unfinished call is never valid JSON."""


class Unguided:
    """For a call in another format's spelling, which no grammar has watched. It cannot be to a strict tool."""

    def __init__(self, calls: Calls) -> None:
        self._calls = calls

    def tool(self, name: object) -> Tool:
        tool = self._calls.tool(name)
        if tool.strict:
            raise Malformed
        return tool

    def begin(self, tool: Tool) -> None:
        self._calls.begin(tool)

    def write(self, arguments: str) -> None:
        self._calls.write(arguments)

    def finish(self, arguments: str) -> None:
        self._calls.finish(arguments)


class Rehearsal:
    """Passes nothing on, to find out whether a call can be read."""

    def __init__(self, calls: Calls) -> None:
        self._calls = calls

    def tool(self, name: object) -> Tool:
        return self._calls.tool(name)

    def begin(self, tool: Tool) -> None:
        pass

    def write(self, arguments: str) -> None:
        pass

    def finish(self, arguments: str) -> None:
        pass


def find_tool(tools: Mapping[str, Tool], name: object) -> Tool:
    """Also by a name that fits only one tool but for a namespace, case or hyphens. No grammar watches for those."""
    if not isinstance(name, str):
        raise Malformed
    if name in tools:
        return tools[name]
    wanted = _folded(_NAMESPACE.sub("", name.strip(BLANKS)))
    found = [tool for tool in tools.values() if _folded(tool.name) == wanted]
    if len(found) != 1 or found[0].strict:
        raise Malformed
    return found[0]


def _folded(name: str) -> str:
    return name.lower().replace("-", "_")


def declared_keys(tool: Tool) -> list[str]:
    properties = tool.schema.get("properties")
    return list(properties) if isinstance(properties, dict) else []


def squeezed(text: str) -> str:
    return text.translate(_NO_BLANKS)


def spell_json(value: object) -> str:
    """As templates do, with no text escaped that need not be."""
    return json.dumps(value, ensure_ascii=False)


def parse_json(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise Malformed from None
