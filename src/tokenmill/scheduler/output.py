"""What the scheduler gives out: a step to run, and then what each request got from it."""

from typing import Literal

import msgspec

from tokenmill.backends.step import SampledToken
from tokenmill.scheduler.budget import StepBudget
from tokenmill.scheduler.delta import StepDelta


class SchedulerEvents(msgspec.Struct):
    """Each list names requests by id."""

    admitted: list[int] = []
    preempted: list[int] = []
    reused: list[tuple[int, int, int]] = []
    """With the prompt tokens that came from memory, and from the offload tier."""
    matched: list[tuple[int, int]] = []
    """With the tokens whose KV was cached in any tier, if memory had no snapshot of recurrent state that far."""
    shed: list[tuple[int, float]] = []
    """With the seconds after which to retry. These have left the scheduler."""


class SchedulerOutput(StepDelta, kw_only=True):
    """One step: its delta for the runner, and what only the engine needs."""

    scheduled_at: float
    budget: StepBudget
    is_decode_only: bool = False
    """Whether no prefill is running or waiting, so that spare time may go to drafts."""
    has_pending_inputs: bool = False
    """Whether it computes a token that the step before is still sampling."""
    num_draft_tokens: int = 0
    drafting_seconds: float = 0
    prefill_share: float = 0
    """Of the step's predicted time."""
    events: SchedulerEvents | None = None
    """None in most steps."""

    def record(self) -> SchedulerEvents:
        if self.events is None:
            self.events = SchedulerEvents()
        return self.events


class EngineOutput(msgspec.Struct, array_like=True):
    """What one request got from one step."""

    request_id: int
    sampled: list[SampledToken]
    """Scores of prompt tokens, if they were asked for, and then generated tokens."""
    num_draft_tokens: int = 0
    """Drafts that the step checked. If any, all but the last of `sampled` are accepted ones."""
    finish_reason: Literal["stop", "length", "error"] | None = None
    grammar_error: str = ""
    """With an error, why the request's grammar could not be followed, if that was the cause."""
    draft_sources: list[str] = []
    """The name of each checked draft's drafter."""
