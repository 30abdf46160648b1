"""The interface of a source of draft tokens."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from tokenmill.scheduler.speculation import Proposal, SpeculationBudget
from tokenmill.worker.slots import Slot

PROBABILITY_PRIORS = (0.3, 0.45, 0.6, 0.75, 0.9)
"""For a model, whose guesses fall into buckets by its own probability for them."""


class Guess(NamedTuple):
    token_id: int
    bucket: int
    """An index into its drafter's `priors`. The guesses of one bucket are about equally likely to be right."""

    @classmethod
    def of_model(cls, token_id: int, probability: float) -> "Guess":
        num_buckets = len(PROBABILITY_PRIORS)
        return cls(token_id=token_id, bucket=min(int(probability * num_buckets), num_buckets - 1))


class Drafter(Protocol):
    """It only guesses. The `Chooser` measures how often it is right, and decides when to ask it and what to verify.

    In a step that may have drafts, the chooser calls `follow` for each request. Then, depth by depth, it calls
    `can_guess`, `seconds` and perhaps `guess`. A proposal's drafts so far may have come from any drafter.
    """

    name: str
    """Its `source` in the metrics."""
    priors: Sequence[float] = PROBABILITY_PRIORS
    """Each bucket's acceptance rate, until that has been measured."""
    tokens_per_pass: int = 1
    """How many depths one payment of `seconds` covers, for a drafter that guesses a block at once."""
    guesses_in_prefill: bool = False
    """Whether it can guess a reply's first tokens, for the step that ends the prompt."""

    def follow(self, slot: Slot) -> None:
        """Takes in the request's known tokens, cheaply. Any number of steps may have passed since the last call."""
        return

    def can_guess(self, proposal: Proposal, budget: SpeculationBudget) -> bool:
        """Whether it could guess the token at `proposal.position`."""

    def seconds(self, proposals: list[Proposal]) -> float:
        """What `guess` is predicted to take. It is 0 for a lookup, and for the rest of a block that is computed."""
        return 0

    def guess(self, proposals: list[Proposal], budget: SpeculationBudget) -> list[Guess | None]:
        """For each proposal, the token after its drafts. A drafter that takes time tells `budget.spend`."""

    def release(self, slot: Slot) -> None:
        """The request has finished, or has lost its blocks. Its slot has just its known tokens.

        It may never have been followed.
        """
        return

    def reset(self) -> None:
        """All requests have ended, and no block holds anything."""
        return
