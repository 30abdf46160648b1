"""One request in no API's words, and all that was seen of its reply."""

import io
from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from tokenmill.escaping import printable

Outcome = Literal["ok", "refused", "error", "cut", "timeout", "unreachable", "client", "cancelled", "interrupted"]
_THINK = "<think>"
_THOUGHT_END = "</think>"


@dataclass(slots=True)
class GenerationRequest:
    """Messages and tools are in the form of OpenAI's chat."""

    messages: list[dict[str, Any]]
    max_tokens: int
    fields: dict[str, Any] = field(default_factory=dict)
    # Sent unless the endpoint has refused them by name.
    wishes: dict[str, Any] = field(default_factory=dict)
    tools: list[dict[str, Any]] | None = None
    must_call: bool = False
    schema: dict[str, Any] | None = None
    user: str | None = None
    key: str | None = None
    read_rate: float | None = None
    cancel_after: int | None = None


@dataclass(slots=True)
class ObservedToolCall:
    name: str = ""
    arguments: str = ""


@dataclass(slots=True)
class Reply:
    """Times are on `time.perf_counter`'s clock."""

    outcome: Outcome = "interrupted"
    status: int | None = None
    error: str | None = None
    request_id: str | None = None
    sent: float = 0
    connecting: float = 0
    # When each event that held tokens came. Long lists here would make each pause of the collector long.
    times: "array[float]" = field(default_factory=lambda: array("d"))
    first_visible: float | None = None
    ended: float = 0
    finish_reason: str | None = None
    done: bool = False
    _text: io.StringIO = field(default_factory=io.StringIO)
    calls: dict[int, ObservedToolCall] = field(default_factory=dict)
    logprobs: list[dict[str, Any]] = field(default_factory=list)
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None
    # The model or a filter declined to answer.
    declined: bool = False
    simulated: bool = False
    random_weights: bool = False
    audio_seconds: float | None = None
    stages_ms: dict[str, float] = field(default_factory=dict)
    first_event_tokens: int | None = None
    """If the server sent its count with that event."""
    _saw_thought: bool = False
    _unsettled: str = ""
    _characters: int = 0
    _first_characters: int = 0

    @property
    def text(self) -> str:
        return self._text.getvalue()

    @property
    def failure(self) -> str:
        if self.status in (None, 200):
            return f"{self.outcome}: {self.error}"
        return f"{self.outcome} {self.status}: {self.error}"

    def began(self, status: int, headers: Mapping[bytes, bytes]) -> None:
        self.status = status
        self.request_id = printable(headers.get(b"x-request-id", b"").decode("latin-1"))[:128] or None

    def add_text(self, now: float, text: str) -> None:
        self._text.write(text)
        if self.first_visible is None:
            self.stamp(now, len(text), self._shows(text))
        else:
            self.times.append(now)
            self._characters += len(text)

    def add_reasoning(self, now: float, text: str) -> None:
        self._saw_thought = True
        self.stamp(now, len(text), is_visible=False)

    def _shows(self, text: str) -> bool:
        """A server with no reasoning parser sends a thought as text, between tags."""
        start = (self._unsettled + text).lstrip()
        if start.startswith(_THINK):
            self._saw_thought = True
            _, ended, after = start.partition(_THOUGHT_END)
            if ended:
                start = after.lstrip()
            else:
                start = _THINK + start[len(_THINK) :][-len(_THOUGHT_END) :]
        self._unsettled = start
        return not (_THINK.startswith(start) or start.startswith(_THINK))

    @property
    def answer(self) -> str:
        text = self.text
        if text.lstrip().startswith(_THINK):
            return text.partition(_THOUGHT_END)[2]
        return text

    def stamp(self, now: float, num_characters: int, is_visible: bool) -> None:
        """An event with tokens has come."""
        if not self.times:
            self._first_characters = num_characters
        if is_visible and self.first_visible is None:
            self.first_visible = now
        self.times.append(now)
        self._characters += num_characters

    @property
    def tokens(self) -> int:
        """With no usage from the server, each event counts as one."""
        if self.finish_reason and self.output_tokens:
            return self.output_tokens
        return max(self.output_tokens or 0, len(self.times))

    @property
    def tpot(self) -> float | None:
        """An event may hold several tokens, and those of the first took none of the time between events."""
        if len(self.times) < 2:
            return None
        num_tokens = self.tokens
        num_first = self.first_event_tokens
        if not num_first:
            if not self._saw_thought:
                # Reasoning that was never streamed came before the first event.
                num_tokens -= min(self.reasoning_tokens or 0, max(0, num_tokens - len(self.times)))
            num_first = 1
            is_bundled = num_tokens > 1.5 * len(self.times)
            if is_bundled:
                num_first = max(1, round(num_tokens * self._first_characters / max(1, self._characters)))
        return (self.times[-1] - self.times[0]) / max(num_tokens - num_first, 1)


class StreamError(Exception):
    """The stream said that it failed, or cannot be read."""
