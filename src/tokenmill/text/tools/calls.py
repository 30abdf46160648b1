"""What a format's reader tells the parser."""

import json
from typing import Any, Protocol

import msgspec

from tokenmill.params import Tool
from tokenmill.text.scanner import BLANKS, Malformed

_NO_BLANKS = str.maketrans("", "", BLANKS)


class Calls(Protocol):
    def tool(self, name: object) -> Tool:
        """Raises `Malformed` unless the reply may call it."""

    def begin(self, tool: Tool) -> None: ...

    def write(self, arguments: str) -> None: ...

    def finish(self, arguments: str) -> None:
        """The last brace comes only here, so that an unfinished call is never valid JSON."""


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
