"""Splits a reply into thought, text and tool calls, as it arrives."""

import enum
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from tokenmill.params import Tool
from tokenmill.text import gemma, harmony
from tokenmill.text.scanner import BLANKS, UNMARKED, Malformed, Parsing, Scanner
from tokenmill.text.tools.calls import find_tool
from tokenmill.text.tools.formats import GEMMA4, HARMONY, CallFormat
from tokenmill.text.tools.unmarked_calls import read_unmarked, unmarked_openers

_PLAIN = re.compile(rf"[^{BLANKS}<\[{{`~]*")
_ANYTHING = re.compile("(?s:.*)")
_NEWLINES = re.compile("\n*")
_QUOTES = {"`": re.compile("`*"), "~": re.compile("~*")}
_NEXT_MESSAGE = (harmony.END + harmony.START, harmony.END + harmony.CHANNEL, harmony.START, harmony.CHANNEL)
# Each failed call may have read to the reply's end, so reading on after every one would take quadratic time.
_MAX_REREADS = 4


class ReplyPart(enum.Enum):
    THOUGHT = enum.auto()
    TEXT = enum.auto()
    CALL = enum.auto()
    """Its text is the tool's name."""
    ARGUMENTS = enum.auto()
    FINISHED = enum.auto()
    """Its text is the last of the arguments."""
    CUT = enum.auto()
    MALFORMED = enum.auto()


Event = tuple[ReplyPart, str]


class Tags(NamedTuple):
    opener: str
    closer: str

    @property
    def markers(self) -> tuple[str, str]:
        """The tags as tokens. Gemma 4's opener is a token and then a word."""
        if self == gemma.THOUGHT:
            return (gemma.CHANNEL_START, gemma.CHANNEL_END)
        return (self.opener, self.closer)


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
    follows_text: bool = False
    """Whether the prompt has begun the answer."""

    @property
    def in_harmony(self) -> bool:
        return self.thought == harmony.THOUGHT or self.format is HARMONY

    @property
    def in_gemma(self) -> bool:
        return self.thought == gemma.THOUGHT or self.format is GEMMA4


class _Calls:
    """Turns a reader's findings into events."""

    def __init__(self, scan: Scanner, tools: Mapping[str, Tool], emit: Callable[[ReplyPart, str], None]) -> None:
        self.is_open = False
        self.settled = scan.at
        """Where the text that belongs to no finished call starts."""
        self._scan = scan
        self._tools = tools
        self._emit = emit

    def tool(self, name: object) -> Tool:
        return find_tool(self._tools, name)

    def begin(self, tool: Tool) -> None:
        self.is_open = True
        self._emit(ReplyPart.CALL, tool.name)

    def write(self, arguments: str) -> None:
        self._emit(ReplyPart.ARGUMENTS, arguments)

    def finish(self, arguments: str) -> None:
        self.is_open = False
        self.settled = self._scan.at
        self._emit(ReplyPart.FINISHED, arguments)


class _Quotes:
    """Follows Markdown's code fences and spans."""

    def __init__(self) -> None:
        self.open = ""

    def mark(self, run: str, starts_line: bool) -> None:
        if not self.open:
            if run[0] == "`" or (len(run) >= 3 and starts_line):
                self.open = run
        elif run == self.open or (len(self.open) >= 3 and run.startswith(self.open)):
            self.open = ""

    def end_line(self) -> None:
        if len(self.open) < 3:
            self.open = ""


class _FailedCallRemains:
    """Is true within what is left of a failed call, whose arguments may hold whole calls as examples."""

    def __init__(self) -> None:
        self._depth = 0

    def __bool__(self) -> bool:
        return self._depth > 0

    def begin(self) -> None:
        self._depth = 1

    def mark(self, opens: bool) -> None:
        self._depth += 1 if opens else -1

    def end(self) -> None:
        self._depth = 0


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
        self._remains = _FailedCallRemains()
        self._tried_until = 0
        """Where calls that were held back in vain ended. Trying each of them again would take quadratic time."""
        self._unmarked_tried_until = 0
        self._reader = self._messages() if shape.in_harmony else self._reply()

    def feed(self, text: str) -> list[Event]:
        self._scan.text += text
        next(self._reader, None)
        events = self._events
        self._events = []
        return events

    def finish(self, cut: bool) -> list[Event]:
        """`cut` is whether something other than the model ended the reply."""
        self._scan.ended = True
        self._scan.is_cut = cut
        return self.feed("")

    def _emit(self, part: ReplyPart, text: str) -> None:
        if part in (ReplyPart.THOUGHT, ReplyPart.TEXT, ReplyPart.ARGUMENTS):
            if self._events and self._events[-1][0] is part:
                text = self._events.pop()[1] + text
            if not text:
                return
        self._events.append((part, text))

    def _reply(self) -> Parsing[None]:
        shape = self._shape
        if shape.thought and (shape.in_thought or (yield from self._opens_thought(shape.thought))):
            yield from self._thoughts(shape.thought)
        if shape.format or shape.in_gemma:
            yield from self._prose(ReplyPart.TEXT)
        yield from self._rest()

    def _opens_thought(self, tags: Tags) -> Parsing[bool]:
        if (yield from self._takes_tag(tags.opener)):
            return True
        return tags == gemma.THOUGHT and not self._shape.constrained and (yield from self._takes_bare_label())

    def _takes_bare_label(self) -> Parsing[bool]:
        """Gemma 4 may leave out a thought's marker. The word is an answer's own, unless a thought's end follows."""
        scan = self._scan
        start = scan.at
        if not (yield from scan.ahead(f"{gemma.THOUGHT_LABEL}\n", gemma.THOUGHT_LABEL + gemma.CHANNEL_END)):
            return False
        self.thinking = True
        while (yield from scan.peek()) and not (yield from scan.ahead(gemma.CHANNEL_END, gemma.CALL_START)):
            if not (yield from scan.run(UNMARKED)):
                yield from scan.next()
        self.thinking = bool((yield from scan.peek())) or self._scan.is_cut
        scan.at = start + len(gemma.THOUGHT_LABEL) if self.thinking else start
        return self.thinking

    def _rest(self) -> Parsing[None]:
        while text := (yield from self._scan.some(_ANYTHING)):
            self._emit(ReplyPart.TEXT, text)

    def _takes_tag(self, tag: str) -> Parsing[bool]:
        """Takes the tag and the space before it, or else nothing."""
        scan = self._scan
        start = scan.at
        yield from scan.space()
        if (yield from scan.take(tag)):
            return True
        scan.at = start
        return False

    def _thoughts(self, tags: Tags) -> Parsing[None]:
        """Reads an open thought, and any that follow it at once. Models also repeat either tag."""
        scan = self._scan
        while True:
            self.thinking = True
            yield from self._takes_tag(tags.opener)
            yield from scan.run(_NEWLINES)
            yield from self._prose(ReplyPart.THOUGHT, tags.closer)
            self.thinking = False
            if self._shape.constrained:
                # A grammar's answer may itself start with a newline, and then always comes after two.
                yield from scan.take("\n\n", "\n")
                return
            yield from scan.run(_NEWLINES)
            while (yield from self._takes_tag(tags.closer)):
                yield from scan.run(_NEWLINES)
            if not (yield from self._takes_tag(tags.opener)):
                return

    def _messages(self) -> Parsing[None]:
        """In Harmony, calls and thoughts are messages of their own, so nothing in a text is an example of one."""
        scan = self._scan
        shape = self._shape
        if shape.in_thought:
            header = harmony.THOUGHT_HEADER
        elif shape.thought:
            header = yield from harmony.read_first_header(scan)
        else:
            # The prompt has opened the answer.
            header = harmony.ANSWER_HEADER
        while True:
            yield from self._message(header)
            yield from scan.take(harmony.END)
            if not (yield from scan.peek()):
                return
            header = yield from harmony.read_header(scan)

    def _message(self, header: harmony.HarmonyHeader) -> Parsing[None]:
        scan = self._scan
        constrained = self._shape.constrained
        if header.recipient:
            yield from self._message_to_tool(header)
        elif header.channel == "analysis":
            self.thinking = True
            self._emit(ReplyPart.THOUGHT, header.spilled)
            # The grammar takes over only after a proper end, so all before that is thought.
            ends = harmony.THOUGHT[1:] if constrained else harmony.MESSAGE_ENDS
            yield from harmony.read_body(scan, partial(self._emit, ReplyPart.THOUGHT), ends)
            self.thinking = False
        elif header.channel == "final" or (header.channel and header.is_whole):
            self._emit(ReplyPart.TEXT, header.spilled)
            if constrained:
                yield from self._rest()
            else:
                yield from harmony.read_body(scan, partial(self._emit, ReplyPart.TEXT))
        elif header.is_whole or not self._scan.is_cut or (yield from scan.peek()):
            yield from self._doubtful_message(header.spilled)

    def _doubtful_message(self, spilled: str, label: str = "") -> Parsing[None]:
        """A message that may be private is the answer only if the model ends its reply with it."""
        pieces = [spilled]
        yield from harmony.read_body(self._scan, pieces.append)
        yield from self._scan.take(harmony.END)
        is_last = not (yield from self._scan.peek()) and not self._scan.is_cut
        if is_last:
            self._emit(ReplyPart.TEXT, label + "".join(pieces))
        else:
            self._emit(ReplyPart.THOUGHT, "".join(pieces))

    def _message_to_tool(self, header: harmony.HarmonyHeader) -> Parsing[None]:
        scan = self._scan
        start = self._scan.at
        calls = _Calls(scan, self._shape.tools, self._emit)
        name = (header.recipient or "").removeprefix("functions.")
        tool = self._shape.tools.get(name)
        # A string that is left open must not swallow later messages. Under a grammar none is left open.
        guided = self._shape.constrained or (tool is not None and tool.strict)
        ends = () if guided else _NEXT_MESSAGE

        def may_be_empty() -> bool:
            return scan.ended and scan.at == len(scan.text) and not self._scan.is_cut and not header.spilled

        try:
            yield from scan.bounded(lambda body: harmony.read_arguments(body, calls, header, may_be_empty), *ends)
        except Malformed:
            at_end = not (yield from scan.peek())
            if calls.is_open:
                self._emit(ReplyPart.CUT if self._scan.is_cut and at_end else ReplyPart.MALFORMED, "")
        else:
            yield from harmony.read_body(scan, lambda _: None)
            return

        self.unparsed += 1
        scan.at = start
        label = f"to={header.recipient} "
        names_a_function = tool is not None or name != header.recipient
        if not header.is_whole and self._scan.is_cut and not (yield from scan.peek()):
            return
        if names_a_function and (header.is_whole or (yield from scan.ahead("{"))):
            self._emit(ReplyPart.TEXT, label)
            yield from harmony.read_body(scan, partial(self._emit, ReplyPart.TEXT))
        else:
            yield from self._doubtful_message(header.spilled, label)

    def _prose(self, part: ReplyPart, closer: str = "") -> Parsing[None]:
        scan = self._scan
        shape = self._shape
        quotes = _Quotes()
        if shape.format and not (shape.constrained and closer):
            openers = shape.format.openers
        else:
            openers = ()
        bare_opener = shape.format.bare_opener if shape.format else None
        call_tags = shape.format.tags if shape.format else ()
        # Gemma 4 opens thoughts anywhere in an answer, and leaves stray tags there.
        has_loose_tags = shape.thought == gemma.THOUGHT and not closer and not shape.constrained
        unmarked = (
            unmarked_openers(shape.format, shape.tools) if openers and not closer and not shape.constrained else ()
        )
        has_text = False
        just_called = False
        has_tried_a_call = False
        thought_end = -1
        while True:
            # Space before a call or a thought's end is the format's own, so it waits for what follows.
            space = yield from scan.space()
            if not (yield from scan.peek()) or (closer and (yield from scan.take(closer))):
                if just_called:
                    space = ""
                elif closer:
                    space = space.rstrip("\n")
                self._emit(part, space)
                return
            if "\n" in space:
                quotes.end_line()
            starts_line = "\n" in space or just_called or not has_text or scan.at == thought_end
            before = "" if just_called and not has_text else space
            if shape.thought and has_loose_tags and not quotes.open:
                tag = yield from scan.take(shape.thought.opener, *shape.thought.markers)
                if tag:
                    self._emit(part, before if has_text and not just_called else "")
                    if tag == shape.thought.opener:
                        yield from self._thoughts(shape.thought)
                        self._remains.end()
                    thought_end = scan.at
                    continue
            # A model may think again after a call. Elsewhere in an answer, the tag is only mentioned.
            if shape.thought and has_tried_a_call and not quotes.open and not shape.constrained:
                stands_alone = starts_line or scan.text[scan.at - 1] in ">}"
                if stands_alone and (yield from scan.take(shape.thought.opener)):
                    yield from self._thoughts(shape.thought)
                    self._remains.end()
                    thought_end = scan.at
                    continue
            opener = yield from scan.ahead(*openers)
            may_be_unmarked = starts_line and not opener and not quotes.open and not self._remains
            if may_be_unmarked and (yield from scan.ahead(*unmarked)) and (yield from self._unmarked_calls(has_text)):
                return
            is_bare = opener == bare_opener
            if (is_bare and not starts_line) or scan.at < self._tried_until:
                opener = ""
            if opener and (closer or quotes.open or self._remains or (is_bare and has_text and not just_called)):
                if (yield from self._last_calls(closer)):
                    return
            elif opener:
                # Gemma's template puts no space before a call, so the text keeps it, and is replayed as it was written.
                if shape.format is GEMMA4 and has_text and not just_called:
                    self._emit(part, before)
                    before = ""
                just_called = yield from self._calls(opener, before)
                has_tried_a_call = has_tried_a_call or just_called or bool(self.unparsed)
                if just_called:
                    continue
                if shape.constrained:
                    return
                has_text = True
                continue
            self._emit(part, before)
            if shape.constrained and not closer:
                return
            has_text = True
            just_called = False
            character = scan.text[scan.at]
            if character in _QUOTES:
                text = yield from scan.run(_QUOTES[character])
                quotes.mark(text, starts_line)
            elif self._remains and (yield from scan.ahead(*call_tags)):
                text = yield from scan.take(*call_tags)
                self._remains.mark(opens=text in call_tags[:1])
            else:
                text = (yield from scan.some(_PLAIN)) or (yield from scan.next())
            self._emit(part, text)

    def _calls(self, opener: str, space: str) -> Parsing[bool]:
        """Reads a group of calls. What cannot be read becomes text."""
        scan = self._scan
        start = self._scan.at
        form = self._shape.format
        assert form is not None
        calls = _Calls(scan, self._shape.tools, self._emit)
        try:
            yield from form.read(scan, calls)
        except Malformed:
            text = scan.text[calls.settled : scan.at]
            cut = self._scan.is_cut and not (yield from scan.peek())
            if calls.settled > start and not calls.is_open and not text.strip():
                return True
            if calls.is_open:
                self._emit(ReplyPart.CUT if cut else ReplyPart.MALFORMED, "")
            # A marker with no call after it was only mentioned, and a bare object may be an answer.
            if calls.is_open or (opener != form.bare_opener and text.strip() != opener):
                self.unparsed += 1
                self._remains.begin()
            if calls.is_open and not cut and self.unparsed <= _MAX_REREADS:
                text = self._give_back_overrun(text, calls.settled, form)
            self._emit(ReplyPart.TEXT, text if calls.settled > start else space + text)
            return False
        return True

    def _give_back_overrun(self, text: str, start: int, form: CallFormat) -> str:
        """A value that is left open swallows what follows its call. Returns the call's own text."""
        boundaries = [form.tags[1], form.openers[0]]
        if self._shape.thought:
            boundaries.append(self._shape.thought.opener)
        if "{" in form.openers:
            boundaries.append('\n{"name"')
        found = [text.find(word, 1) for word in boundaries if word in text[1:]]
        end = len(text)
        if found:
            end = len(text[: min(found)].rstrip(BLANKS))
        self._scan.at = start + end
        return text[:end]

    def _last_calls(self, closer: str) -> Parsing[bool]:
        """Reads calls that end the reply, or else nothing."""
        scan = self._scan
        start = self._scan.at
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
            if not (yield from scan.peek()) and not self._scan.is_cut:
                for event in held:
                    self._emit(*event)
                return True
        except Malformed:
            pass
        inside = scan.text.find(closer, start, scan.at) if closer else -1
        self._tried_until = scan.at if inside < 0 else inside
        scan.at = start
        return False

    def _unmarked_calls(self, follows_text: bool) -> Parsing[bool]:
        """Reads calls that lack their marker and end the reply, or else nothing."""
        scan = self._scan
        start = scan.at
        form = self._shape.format
        assert form is not None
        if start < self._unmarked_tried_until:
            return False
        held: list[Event] = []
        calls = _Calls(scan, self._shape.tools, lambda *event: held.append(event))
        try:
            yield from read_unmarked(scan, calls, form, follows_text or self._shape.follows_text)
        except Malformed:
            self._unmarked_tried_until = scan.at
            scan.at = start
            return False
        for event in held:
            self._emit(*event)
        return True

    def _read_all(self, held: list[Event]) -> Parsing[None]:
        scan = self._scan
        form = self._shape.format
        assert form is not None
        while (yield from scan.ahead(*form.openers)):
            yield from form.read(scan, _Calls(scan, self._shape.tools, lambda *event: held.append(event)))
            yield from scan.space()
