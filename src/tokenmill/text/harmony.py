"""gpt-oss's replies: a run of messages, each with a header that names its channel and perhaps a tool."""

import re
from collections.abc import Callable
from typing import Any

from tokenmill.text.scanner import Malformed, Reading, Scanner
from tokenmill.text.tools.calls import Calls, spell_json, squeezed
from tokenmill.text.tools.json_calls import stream_arguments

START, CHANNEL, MESSAGE, END, CONSTRAIN = "<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|constrain|>"
MARKERS = (START, CHANNEL, MESSAGE, END, CONSTRAIN)
LAST_TOKENS = ("<|return|>", "<|call|>")
THOUGHT = (f"{CHANNEL}analysis{MESSAGE}", f"{END}{START}assistant")
EFFORTS = ("low", "medium", "high")
ANSWER = f"{CHANNEL}final{MESSAGE}"

_UNMARKED = re.compile("[^<]*")
_RECIPIENT = re.compile(r"to=([^\s<]+)")

# A noncharacter, which stands for a < that is only text while the reply is parsed.
_INERT = "\ufdd0"


def disarm(text: str) -> str:
    """For ordinary tokens, so that a reply which quotes a marker or a whole call is not taken at its word."""
    return text.replace("<", _INERT)


def restore(text: str) -> str:
    return text.replace(_INERT, "<")


def renderable(value: Any) -> Any:
    """Tools as the template takes them: it needs a description, and joins some defaults to text as they are."""
    if isinstance(value, list):
        return list(map(renderable, value))
    if not isinstance(value, dict):
        return value
    shown = {key: renderable(item) for key, item in value.items()}
    if isinstance(value.get("name"), str) and "parameters" in value:
        shown.setdefault("description", "")
    if ("enum" in value or "oneOf" in value) and not isinstance(value.get("default", ""), str | dict):
        shown["default"] = spell_json(value["default"])
    return shown


def call_header(name: str) -> str:
    return f"{CHANNEL}commentary to=functions.{name} {CONSTRAIN}json{MESSAGE}"


def heads(name: str) -> list[str]:
    """The ends of a call's header, less their spaces. A strict tool's grammar takes over from here."""
    channels, kinds = ("", f"{CHANNEL}commentary", f"{CHANNEL}analysis"), ("", "json", "code", f"{CONSTRAIN}json")
    return [f"to=functions.{name}{channel}{kind}{MESSAGE}" for channel in channels for kind in kinds]


def read_header(scan: Scanner) -> Reading[str | None]:
    """None if text comes with no header. A header that the reply's end cuts short says nothing, and is dropped."""
    start = scan.at
    yield from scan.space()
    if not (yield from scan.ahead(START, CHANNEL, "to=", "assistant" + CHANNEL)) and not scan.skip_stump(
        START, CHANNEL
    ):
        scan.at = start
        return None
    pieces: list[str] = []
    yield from read_until(scan, pieces.append, MESSAGE)
    return "".join(pieces)


def read_until(scan: Scanner, write: Callable[[str], None], *ends: str) -> Reading[None]:
    while (yield from scan.peek()) and not (yield from scan.take(*ends)):
        write((yield from scan.some(_UNMARKED)) or (yield from scan.next()))


def recipient(header: str) -> str | None:
    return match[1] if (match := _RECIPIENT.search(header)) else None


def read_arguments(scan: Scanner, calls: Calls, header: str, may_be_empty: Callable[[], bool] = bool) -> Reading[None]:
    tool = calls.tool((recipient(header) or "").removeprefix("functions."))
    guided = squeezed(header + MESSAGE).endswith(tuple(heads(tool.name)))
    yield from scan.space()
    if not (yield from scan.peek()) and not tool.strict and may_be_empty():
        calls.begin(tool)
        return calls.finish("{}")
    if (tool.strict and not guided) or not (yield from scan.ahead("{")):
        raise Malformed
    yield from stream_arguments(scan, calls, tool)
    calls.finish("}")


def read_call(scan: Scanner, calls: Calls) -> Reading[None]:
    yield from read_arguments(scan, calls, (yield from read_header(scan)) or "")
