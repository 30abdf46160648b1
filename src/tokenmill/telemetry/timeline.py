"""When things happened to one sequence, on the monotonic clock."""

from dataclasses import dataclass


@dataclass(slots=True)
class Timeline:
    arrived: float
    prompt_tokens: int
    max_tokens: int
    cached_tokens: int = 0
    output_tokens: int = 0
    preemptions: int = 0
    scheduled: float | None = None
    first_token: float | None = None
    last_token: float | None = None
    longest_gap: float = 0
    ended: float | None = None
    outcome: str | None = None
    """stop, length, abort or error."""

    def add_tokens(self, count: int, now: float) -> None:
        if self.last_token is None:
            self.first_token = now
        else:
            self.longest_gap = max(self.longest_gap, now - self.last_token)
        self.last_token = now
        self.output_tokens += count


class Observer:
    """Hears of each sequence's progress. This base ignores it."""

    def scheduled(self, timeline: Timeline) -> None:
        pass

    def generated(self, timeline: Timeline, count: int, now: float) -> None:
        """Called before the tokens are added to the timeline."""

    def ended(self, timeline: Timeline) -> None:
        pass
