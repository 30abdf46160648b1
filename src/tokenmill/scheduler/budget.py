"""How much more a step may take, in tokens and in seconds."""

import math

import msgspec

from tokenmill.scheduler.request import Request
from tokenmill.sizing.cost import StepCost, Work
from tokenmill.sizing.limits import Limits


class StepBudget(msgspec.Struct):
    limits: Limits
    cost: StepCost
    work: Work
    """What the step has so far."""
    max_seconds: float = math.inf
    overhead_seconds: float = 0
    """Spent outside the model, on loading blocks or drafting."""

    @property
    def seconds(self) -> float:
        """Predicted, for what the step has so far."""
        return self.cost.step(self.work) + self.overhead_seconds

    @property
    def has_time(self) -> bool:
        return self.seconds < self.max_seconds

    @property
    def has_rows(self) -> bool:
        return self.work.tokens < self.limits.max_step_tokens and self.work.logit_rows < self.limits.max_logit_rows

    def num_affordable_tokens(self, request: Request, must_advance: bool = False) -> int:
        """How many of its uncomputed tokens the step can still take.

        With `must_advance` it gets the smallest possible chunk whatever the time, if the step has rows for that.
        """
        start = request.num_computed_tokens
        end = min(
            request.num_tokens,
            request.kv.num_slots,
            start + self.limits.max_step_tokens - self.work.tokens,
            request.next_logit_position + self.limits.max_logit_rows - self.work.logit_rows,
        )
        seconds_left = self.max_seconds - self.seconds
        num_tokens = self.cost.affordable(self.work, start, end, request.next_logit_position, seconds_left)
        num_tokens = max(num_tokens, int(must_advance))

        # A chunk may start inside a bidirectional image, after a prefix hit, but its rows need all the later ones.
        for tile in request.tiles:
            tile_end = tile.start + tile.count
            if tile.is_bidirectional and tile.start < start + num_tokens < tile_end:
                if tile.start > start:
                    return tile.start - start
                return tile_end - start if must_advance and tile_end <= end else 0
        return num_tokens
