"""gpt-oss's replies: a run of messages, each with a header that names its channel and perhaps a tool."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tokenmill.text.scanner import UNMARKED, Malformed, Parsing, Scanner
from tokenmill.text.tools.calls import Calls, spell_json, squeezed
from tokenmill.text.tools.json_calls import read_lone_arguments

START = "<|start|>"
CHANNEL = "<|channel|>"
MESSAGE = "<|message|>"
END = "<|end|>"
CONSTRAIN = "<|constrain|>"
MARKERS = (START, CHANNEL, MESSAGE, END, CONSTRAIN)
LAST_TOKENS = ("<|return|>", "<|call|>")
THOUGHT = (f"{CHANNEL}analysis{MESSAGE}", f"{END}{START}assistant")
EFFORTS = ("low", "medium", "high")
ANSWER = f"{CHANNEL}final{MESSAGE}"

COMMENTARY = f"{CHANNEL}commentary"
# Models leave out any of a message's markers, so the start of the next message also ends one.
MESSAGE_ENDS = (END, START, CHANNEL)

_RECIPIENT = re.compile(r"to=([^\s<{]*)")
_BARE_RECIPIENT = re.compile(r"functions\.[^\s<{]+")
_NO_TOOLS = ("", "assistant", "user", "all")
_CHANNEL_NAME = re.compile("analysis|commentary|final")
_HEADER_STARTS = (
    *MARKERS,
    "to=",
    *(word + marker for word in ("assistant", "analysis", "final") for marker in MARKERS),
)
_IN_HEADER = re.compile("[^<{]*")
# What is surely header, in one that runs into its text with no marker between them.
_HEADER_WORDS = re.compile(
    rf"""(?:
        \s*to=[^\s<{{]*
        | \s*{re.escape(CHANNEL)}\s*(?:analysis|commentary|final)?
        | \s*{re.escape(CONSTRAIN)}\s*(?:json)?
        | \A\s*assistant(?:analysis|commentary|final)?
    )*\s*""",
    re.VERBOSE,
)

# A noncharacter, which stands for a < that is only text while the reply is parsed.
_INERT = "\ufdd0"


@dataclass(frozen=True)
class HarmonyHeader:
    text: str
    is_whole: bool
    """Whether the message marker ended it."""
    spilled: str = ""
    """The message's text, if that marker is missing."""

    @property
    def recipient(self) -> str | None:
        """The tool that the message is for."""
        names = [name for name in _RECIPIENT.findall(self.text) if name not in _NO_TOOLS]
        if not names and self.is_whole:
            names = _BARE_RECIPIENT.findall(self.text.partition(CHANNEL)[2])
        if not names:
            return None
        return str(names[0])

    @property
    def channel(self) -> str | None:
        """The last that it names. None if that is unknown, or if the model is writing another author's turn."""
        words = _RECIPIENT.sub("", self.text).lower().strip()
        if words.startswith(("user", "system", "developer", "functions.")):
            return None
        names = _CHANNEL_NAME.findall(words)
        if names:
            return str(names[-1])
        if self.is_whole and words in ("", "assistant"):
            return "final"
        return None


THOUGHT_HEADER = HarmonyHeader(text=f"{CHANNEL}analysis", is_whole=True)
ANSWER_HEADER = HarmonyHeader(text=f"{CHANNEL}final", is_whole=True)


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
    channels = ("", f"{CHANNEL}commentary", f"{CHANNEL}analysis")
    kinds = ("", "json", "code", f"{CONSTRAIN}json")
    return [f"to=functions.{name}{channel}{kind}{MESSAGE}" for channel in channels for kind in kinds]


def read_first_header(scan: Scanner) -> Parsing[HarmonyHeader]:
    """A reply that starts with no header is an answer."""
    start = scan.at
    yield from scan.space()
    if (yield from scan.ahead(*_HEADER_STARTS)) or scan.skip_stump(START, CHANNEL):
        return (yield from read_header(scan))
    scan.at = start
    return ANSWER_HEADER


def read_header(scan: Scanner) -> Parsing[HarmonyHeader]:
    """Never reads past the end of the message, however broken it is."""
    yield from scan.space()
    yield from scan.take(START)
    start = scan.at
    while (yield from scan.peek()) and not (yield from scan.ahead(MESSAGE, END, START)):
        # A call's arguments may follow its header with no marker.
        if scan.text[scan.at] == "{" and scan.text.find("to=functions.", start, scan.at) >= 0:
            return HarmonyHeader(text=scan.text[start : scan.at], is_whole=False)
        if not (yield from scan.run(_IN_HEADER)):
            yield from scan.next()
    text = scan.text[start : scan.at]
    if (yield from scan.take(MESSAGE)):
        return HarmonyHeader(text=text, is_whole=True)
    words = _HEADER_WORDS.match(text)
    assert words is not None
    return HarmonyHeader(text=words[0], is_whole=False, spilled=_without_markers(text[words.end() :]))


def _without_markers(text: str) -> str:
    for marker in MARKERS:
        text = text.replace(marker, "")
    return text


def read_body(scan: Scanner, write: Callable[[str], None], ends: tuple[str, ...] = MESSAGE_ENDS) -> Parsing[None]:
    """Stops before any of `ends`, and drops other markers."""
    while (yield from scan.peek()):
        text = yield from scan.some(UNMARKED)
        if text:
            write(text)
        elif (yield from scan.ahead(*ends)):
            return
        elif not (yield from scan.take(*MARKERS)):
            write((yield from scan.next()))


def read_arguments(
    scan: Scanner, calls: Calls, header: HarmonyHeader, may_be_empty: Callable[[], bool] = bool
) -> Parsing[None]:
    tool = calls.tool((header.recipient or "").removeprefix("functions."))
    guided = header.is_whole and squeezed(header.text + MESSAGE).endswith(tuple(heads(tool.name)))
    yield from scan.space()
    if not (yield from scan.peek()) and not tool.strict and may_be_empty():
        calls.begin(tool)
        return calls.finish("{}")
    if tool.strict and not guided:
        raise Malformed
    yield from read_lone_arguments(scan, calls, tool)


def read_call(scan: Scanner, calls: Calls) -> Parsing[None]:
    yield from read_arguments(scan, calls, (yield from read_header(scan)))
