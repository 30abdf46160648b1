"""What drafts of a given acceptance and cost do to a decode step."""

from collections.abc import Callable
from dataclasses import dataclass

from tokenmill.scheduler.speculation import MIN_CHANCE, caution
from tokenmill.sizing.cost import Work


@dataclass(frozen=True)
class Drafts:
    acceptance: float
    """The chance that a draft token is right, if those before it are."""
    cost: float
    """The drafter's time for each depth, as a share of the step without drafts."""
    max_tokens: int

    def seconds_per_token(self, step_seconds: Callable[[Work], float], work: Work) -> float:
        """For a step of only decodes. Drafts go as deep as pays, by the rule of the engine's own budget."""
        num_requests = work.tokens
        plain_seconds = step_seconds(work)
        seconds = plain_seconds
        expected_tokens = 1.0
        for depth in range(1, self.max_tokens + 1):
            rows = num_requests * (1 + depth)
            deeper = Work(tokens=rows, logit_rows=rows, kv_reads=work.kv_reads, pairs=work.pairs * (1 + depth))
            deeper_seconds = step_seconds(deeper) + depth * self.cost * plain_seconds
            price = caution(num_requests) * (deeper_seconds - seconds) * expected_tokens / seconds
            chance = self.acceptance**depth
            if chance < max(MIN_CHANCE, price):
                break
            seconds = deeper_seconds
            expected_tokens += chance
        return seconds / expected_tokens
