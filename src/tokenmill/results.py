"""What comes back: a stream of deltas, or the same deltas folded into a completion."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length", "tool_calls", "timeout"]


@dataclass(frozen=True, slots=True)
class TokenLogprob:
    """A token's log probability under the model, before penalties and temperature."""

    token_id: int
    logprob: float | None
    """None for the first token of an echoed prompt, which nothing predicts."""
    top: Sequence[tuple[int, float]]
    """The likeliest (token id, log probability) pairs at this position, best first."""
    offset: int
    """Where the token starts in the choice's text, in characters."""


@dataclass(frozen=True, slots=True)
class PromptDetails:
    """For a request that sets `prompt_logprobs` or `return_token_ids`."""

    token_ids: Sequence[int]
    logprobs: Sequence[TokenLogprob] | None
    """One for each token, if `prompt_logprobs` is set. Their offsets are 0."""


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str
    """A JSON object."""


@dataclass(slots=True)
class ToolCallDelta:
    """The next piece of a call's arguments. They are valid JSON only once the call is finished."""

    index: int
    id: str
    name: str
    arguments: str
    state: Literal["open", "finished", "cut", "malformed"] = "open"
    """A call that is cut short or malformed must not be run. What the model wrote follows as text."""


@dataclass(slots=True)
class Delta:
    """The next piece of choice `index`: text, reasoning or a tool call. Its last delta has a finish reason."""

    index: int
    text: str
    token_ids: list[int]
    """Generated tokens only; an echoed prompt shows in `text` and `logprobs`."""
    logprobs: list[TokenLogprob]
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    """The caller's stop string or stop token, if one ended the choice."""
    reasoning: str = ""
    tool_call: ToolCallDelta | None = None
    fills_context: bool = False
    """Whether the finish reason `length` is the context's end, which came before `max_tokens`."""
    prompt: PromptDetails | None = None
    """Only in a choice's first delta."""


@dataclass(frozen=True, slots=True)
class Choice:
    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprob]
    finish_reason: FinishReason | None
    stop_reason: str | int | None
    reasoning: str
    tool_calls: list[ToolCall]
    fills_context: bool = False
    prompt: PromptDetails | None = None


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int
    """The part of the prompt that came from the prefix cache."""
    completion_tokens: int
    reasoning_tokens: int
    """The part of the completion that was thought."""


@dataclass(frozen=True, slots=True)
class Timings:
    """Where a request's time went. A phase that it never finished is None."""

    queue_ms: float | None
    prefill_ms: float | None
    first_token_ms: float | None
    first_visible_ms: float | None
    """Arrival to the first text or tool call, which thoughts put off."""
    decode_ms: float | None
    longest_gap_ms: float
    preemptions: int
    preempted_ms: float
    """The part of prefill and decode that was spent preempted."""
    cached_tokens: int
    disk_tokens: int
    """The part of `cached_tokens` that came from disk."""
    draft_tokens: int
    accepted_tokens: int


@dataclass(frozen=True, slots=True)
class Completion:
    prompt_token_ids: list[int]
    choices: list[Choice]
    usage: Usage
    timeline: Timings = field(compare=False)
    is_truncated: bool = False
    """Whether `truncate_prompt_tokens` cut the prompt."""

    @property
    def text(self) -> str:
        """The first choice's text."""
        return self.choices[0].text


def fold(deltas: Iterable[Delta]) -> list[Choice]:
    """Joins a whole stream into its choices, in order of index."""
    streams: dict[int, list[Delta]] = {}
    for delta in deltas:
        streams.setdefault(delta.index, []).append(delta)
    return [
        Choice(
            text="".join(delta.text for delta in stream),
            token_ids=[token for delta in stream for token in delta.token_ids],
            logprobs=[logprob for delta in stream for logprob in delta.logprobs],
            finish_reason=stream[-1].finish_reason,
            stop_reason=stream[-1].stop_reason,
            reasoning="".join(delta.reasoning for delta in stream),
            tool_calls=_finished_calls(delta.tool_call for delta in stream if delta.tool_call),
            fills_context=stream[-1].fills_context,
            prompt=stream[0].prompt,
        )
        for _, stream in sorted(streams.items())
    ]


def _finished_calls(pieces: Iterable[ToolCallDelta]) -> list[ToolCall]:
    calls = []
    arguments = []
    for piece in pieces:
        arguments.append(piece.arguments)
        if piece.state == "finished":
            calls.append(ToolCall(id=piece.id, name=piece.name, arguments="".join(arguments)))
        if piece.state != "open":
            arguments.clear()
    return calls
