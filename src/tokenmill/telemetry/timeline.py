"""When things happened to one sequence, on the monotonic clock."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from tokenmill.results import Timings


@dataclass(slots=True)
class ReplyFlags:
    """What a reply turned out to hold."""

    visible: bool = False
    """Whether there is any text or tool call."""
    reasoning_tokens: int = 0
    tool_calls: int = 0
    unparsed_calls: int = 0


Outcome = Literal["pulled", "evicted", "slow", "failed", "mismatched", "cancelled"]


@dataclass(slots=True)
class Transfer:
    """How a prompt's KV came from a prefill engine. What was not `pulled` is computed here."""

    sequence: int
    outcome: Outcome
    reason: str = ""
    tokens: int = 0
    size: int = 0
    seconds: float = 0


@dataclass(slots=True)
class Timeline:
    arrived: float
    prompt_tokens: int
    max_tokens: int
    ahead: int = 0
    """Sequences that were open at its arrival."""
    cached_tokens: int = 0
    disk_tokens: int = 0
    """The part of the cached tokens that came from disk."""
    matched_tokens: int = 0
    """Tokens whose KV was cached, if memory had no snapshot of recurrent state that far."""
    output_tokens: int = 0
    first_step_tokens: int = 0
    """Output tokens that it had by the time of its first: accepted drafts, and those of a stream that was resumed."""
    draft_tokens: int = 0
    accepted_tokens: int = 0
    preemptions: int = 0
    preempted_at: float | None = None
    preempted_in_prefill: float = 0
    preempted_in_decode: float = 0
    scheduled: float | None = None
    first_token: float | None = None
    first_visible: float | None = None
    last_token: float | None = None
    longest_gap: float = 0
    engine_tokens: int = 0
    """Tokens computed for anyone between its first step and its first token."""
    behind_prompts: float = 0
    """Seconds that steps spent on prompts between its first token and its end."""
    ended: float | None = None
    outcome: str | None = None
    """stop, tool_calls, length, abort or error."""
    hands_off: bool = False
    """Whether another engine will go on from its first token."""
    was_handed: bool = False
    """Whether its first token, and its count of cached tokens, are another engine's."""
    transfer: Transfer | None = None
    looking: float = 0
    """Seconds that its images took, before it joined the queue."""
    quality: ReplyFlags = field(default_factory=ReplyFlags)

    def add_tokens(self, count: int, now: float) -> None:
        if self.last_token is None:
            self.first_token = now
            self.first_step_tokens = self.output_tokens + count
        else:
            self.longest_gap = max(self.longest_gap, now - self.last_token)
        self.last_token = now
        self.output_tokens += count

    def resume(self, now: float) -> None:
        if self.preempted_at is not None and self.first_token is None:
            self.preempted_in_prefill += now - self.preempted_at
        elif self.preempted_at is not None:
            self.preempted_in_decode += now - self.preempted_at
        self.preempted_at = None


def milliseconds(seconds: float) -> float:
    return round(seconds * 1000, 1)


def summarize(timelines: Sequence[Timeline], choices: int) -> Timings:
    """One request's timings, from those of its sequences. A prompt counts once for all its `choices`."""

    def span(start: float | None, end: float | None) -> float | None:
        if start is None or end is None:
            return None
        return milliseconds(end - start)

    arrived = timelines[0].arrived
    prompts = timelines[::choices]
    scheduled = min((t.scheduled for t in timelines if t.scheduled is not None), default=None)
    first = min((t.first_token for t in timelines if t.first_token is not None), default=None)
    visible = min((t.first_visible for t in timelines if t.first_visible is not None), default=None)
    last = max((t.last_token for t in timelines if t.last_token is not None), default=None)
    return Timings(
        queue_ms=span(arrived, scheduled),
        prefill_ms=span(scheduled, first),
        first_token_ms=span(arrived, first),
        first_visible_ms=span(arrived, visible),
        decode_ms=span(first, last),
        longest_gap_ms=milliseconds(max(t.longest_gap for t in timelines)),
        preemptions=sum(t.preemptions for t in timelines),
        preempted_ms=milliseconds(max(t.preempted_in_prefill + t.preempted_in_decode for t in timelines)),
        cached_tokens=sum(t.cached_tokens for t in prompts),
        disk_tokens=sum(t.disk_tokens for t in prompts),
        draft_tokens=sum(t.draft_tokens for t in timelines),
        accepted_tokens=sum(t.accepted_tokens for t in timelines),
    )


class Observer:
    """Hears of each sequence's progress. This base ignores it."""

    def scheduled(self, timeline: Timeline) -> None:
        pass

    def reused(self, from_memory: int, from_disk: int) -> None:
        pass

    def transferred(self, transfer: Transfer) -> None:
        pass

    def drafted(self, sources: list[str], num_accepted: int) -> None:
        pass

    def generated(self, timeline: Timeline, count: int, now: float) -> None:
        """Called before the tokens are added to the timeline."""

    def ended(self, timeline: Timeline) -> None:
        pass
