"""Splits a reply into thought, text and tool calls, as it arrives."""

import enum
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from tokenmill.params import Tool
from tokenmill.text import harmony
from tokenmill.text.scanner import BLANKS, Malformed, Reading, Scanner
from tokenmill.text.tools.formats import HARMONY, CallFormat

_PLAIN = re.compile(rf"[^{BLANKS}<\[{{`~]*")
_ANYTHING = re.compile("(?s:.*)")
_NEWLINES = re.compile("\n*")
_QUOTES = {"`": re.compile("`*"), "~": re.compile("~*")}


class Part(enum.Enum):
    THOUGHT = enum.auto()
    TEXT = enum.auto()
    CALL = enum.auto()
    """Its text is the tool's name."""
    ARGUMENTS = enum.auto()
    FINISHED = enum.auto()
    """Its text is the last of the arguments."""
    CUT = enum.auto()
    MALFORMED = enum.auto()


Event = tuple[Part, str]


class Tags(NamedTuple):
    opener: str
    closer: str


@dataclass(frozen=True)
class ReplyShape:
    """What a reply may hold besides text."""

    thought: Tags | None = None
    in_thought: bool = False
    """Whether the prompt has opened the thought."""
    format: CallFormat | None = None
    tools: Mapping[str, Tool] = field(default_factory=dict)
    constrained: bool = False
    """Whether a grammar makes the answer either calls or text, so that markup elsewhere means nothing."""

    @property
    def in_harmony(self) -> bool:
        return self.thought == harmony.THOUGHT or self.format is HARMONY


class _Calls:
    """Turns a reader's findings into events."""

    def __init__(self, scan: Scanner, tools: Mapping[str, Tool], emit: Callable[[Part, str], None]) -> None:
        self.is_open = False
        self.settled = scan.at
        """Where the text that belongs to no finished call starts."""
        self._scan = scan
        self._tools = tools
        self._emit = emit

    def tool(self, name: object) -> Tool:
        if not isinstance(name, str) or name not in self._tools:
            raise Malformed
        return self._tools[name]

    def begin(self, tool: Tool) -> None:
        self.is_open = True
        self._emit(Part.CALL, tool.name)

    def write(self, arguments: str) -> None:
        self._emit(Part.ARGUMENTS, arguments)

    def finish(self, arguments: str) -> None:
        self.is_open, self.settled = False, self._scan.at
        self._emit(Part.FINISHED, arguments)


class _Quotes:
    """Follows Markdown's code fences and spans."""

    def __init__(self) -> None:
        self.open = ""

    def mark(self, run: str, starts_line: bool) -> None:
        if not self.open:
            self.open = run if run[0] == "`" or (len(run) >= 3 and starts_line) else ""
        elif run == self.open or (len(self.open) >= 3 and run.startswith(self.open)):
            self.open = ""

    def end_line(self) -> None:
        if len(self.open) < 3:
            self.open = ""


class ReplyParser:
    """A call in plain text is passed on as it comes. One in a thought, in quotes or in the remains of a failed call
    may be only an example, so it is held back, and counts if the reply ends with it.
    """

    def __init__(self, shape: ReplyShape) -> None:
        self.thinking = shape.in_thought
        self.unparsed = 0
        """Calls that were begun and could not be read."""
        self._shape = shape
        self._scan = Scanner()
        self._events: list[Event] = []
        self._cut = False
        self._tried = 0
        """Where calls that were held back in vain ended. Trying each of them again would take quadratic time."""
        self._reader = self._messages() if shape.in_harmony else self._reply()

    def feed(self, text: str) -> list[Event]:
        self._scan.text += text
        next(self._reader, None)
        events, self._events = self._events, []
        return events

    def finish(self, cut: bool) -> list[Event]:
        """`cut` is whether something other than the model ended the reply."""
        self._scan.ended, self._cut = True, cut
        return self.feed("")

    def _emit(self, part: Part, text: str) -> None:
        if part in (Part.THOUGHT, Part.TEXT, Part.ARGUMENTS):
            if self._events and self._events[-1][0] is part:
                text = self._events.pop()[1] + text
            if not text:
                return
        self._events.append((part, text))

    def _reply(self) -> Reading[None]:
        scan, shape = self._scan, self._shape
        if shape.thought and not shape.in_thought:
            yield from scan.space()
            self.thinking = bool((yield from scan.take(shape.thought.opener)))
            if not self.thinking:
                scan.at = 0
        if shape.thought and self.thinking:
            yield from scan.run(_NEWLINES)
            yield from self._prose(Part.THOUGHT, shape.thought.closer)
            self.thinking = False
            # A grammar's answer may itself start with a newline, and then always comes after two.
            yield from scan.take("\n\n", "\n") if shape.constrained else scan.run(_NEWLINES)
        if shape.format:
            yield from self._prose(Part.TEXT)
        while text := (yield from scan.some(_ANYTHING)):
            self._emit(Part.TEXT, text)

    def _messages(self) -> Reading[None]:
        """In Harmony, calls and thoughts are messages of their own, so nothing in a text is an example of one."""
        scan, shape = self._scan, self._shape
        # Without tags, the prompt has opened the answer.
        header = harmony.THOUGHT[0] if shape.in_thought else None if shape.thought else ""
        while (yield from scan.peek()):
            header = (yield from harmony.read_header(scan)) if header is None else header
            if header and harmony.recipient(header):
                yield from self._message_to_tool(header)
            elif header and harmony.CHANNEL + "analysis" in header:
                self.thinking = True
                yield from harmony.read_until(scan, partial(self._emit, Part.THOUGHT), harmony.END)
                self.thinking = False
            else:
                ends = () if shape.constrained else (harmony.END,)
                yield from harmony.read_until(scan, partial(self._emit, Part.TEXT), *ends)
            header = None

    def _message_to_tool(self, header: str) -> Reading[None]:
        scan, start = self._scan, self._scan.at
        calls = _Calls(scan, self._shape.tools, self._emit)
        try:
            yield from harmony.read_arguments(scan, calls, header, lambda: not self._cut)
            yield from harmony.read_until(scan, lambda _: None, harmony.END)
        except Malformed:
            if calls.is_open:
                self._emit(Part.CUT if self._cut and not (yield from scan.peek()) else Part.MALFORMED, "")
            self.unparsed, scan.at = self.unparsed + 1, start
            self._emit(Part.TEXT, f"to={harmony.recipient(header)} ")
            yield from harmony.read_until(scan, partial(self._emit, Part.TEXT), harmony.END)

    def _prose(self, part: Part, closer: str = "") -> Reading[None]:
        scan, shape, quotes = self._scan, self._shape, _Quotes()
        openers = shape.format.openers if shape.format and not (shape.constrained and closer) else ()
        spoken = called = False
        while True:
            # Space before a call or a thought's end is the format's own, so it waits for what follows.
            space = yield from scan.space()
            if not (yield from scan.peek()) or (closer and (yield from scan.take(closer))):
                self._emit(part, "" if called else space.rstrip("\n") if closer else space)
                return
            if "\n" in space:
                quotes.end_line()
            starts_line, before = "\n" in space or called or not spoken, "" if called and not spoken else space
            opener = yield from scan.ahead(*openers)
            if (opener == "{" and not starts_line) or scan.at < self._tried:
                opener = ""
            if opener and (closer or quotes.open or self.unparsed or (opener == "{" and spoken and not called)):
                if (yield from self._last_calls(closer)):
                    return
            elif opener:
                if called := (yield from self._calls(opener, before)):
                    continue
                if shape.constrained:
                    return
                spoken = True
                continue
            self._emit(part, before)
            if shape.constrained and not closer:
                return
            spoken, called = True, False
            if (character := scan.text[scan.at]) in _QUOTES:
                quotes.mark(text := (yield from scan.run(_QUOTES[character])), starts_line)
            else:
                text = (yield from scan.some(_PLAIN)) or (yield from scan.next())
            self._emit(part, text)

    def _calls(self, opener: str, space: str) -> Reading[bool]:
        """Reads a group of calls. What cannot be read becomes text."""
        scan, start = self._scan, self._scan.at
        assert self._shape.format is not None
        calls = _Calls(scan, self._shape.tools, self._emit)
        try:
            yield from self._shape.format.read(scan, calls)
        except Malformed:
            text, cut = scan.text[calls.settled : scan.at], self._cut and not (yield from scan.peek())
            if calls.settled > start and not calls.is_open and not text.strip():
                return True
            if calls.is_open:
                self._emit(Part.CUT if cut else Part.MALFORMED, "")
            # A marker with no call after it was only mentioned, and a bare object may be an answer.
            self.unparsed += calls.is_open or (opener != "{" and text.strip() != opener)
            self._emit(Part.TEXT, text if calls.settled > start else space + text)
            return False
        return True

    def _last_calls(self, closer: str) -> Reading[bool]:
        """Reads calls that end the reply, or else nothing."""
        scan, start = self._scan, self._scan.at
        held: list[Event] = []
        searched = start
        try:
            # An example may leave a string open, which must not swallow the thought's end and the answer.
            for _ in self._read_all(held):
                if closer and closer in scan.text[max(start, searched - len(closer)) : scan.at]:
                    raise Malformed
                searched = scan.at
                yield
            if closer and closer in scan.text[start : scan.at]:
                raise Malformed
            yield from scan.take(closer)
            yield from scan.space()
            if not (yield from scan.peek()) and not self._cut:
                for event in held:
                    self._emit(*event)
                return True
        except Malformed:
            pass
        inside = scan.text.find(closer, start, scan.at) if closer else -1
        self._tried, scan.at = scan.at if inside < 0 else inside, start
        return False

    def _read_all(self, held: list[Event]) -> Reading[None]:
        scan, form = self._scan, self._shape.format
        assert form is not None
        while (yield from scan.ahead(*form.openers)):
            yield from form.read(scan, _Calls(scan, self._shape.tools, lambda *event: held.append(event)))
            yield from scan.space()
