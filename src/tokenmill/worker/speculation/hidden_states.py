"""The base of drafters that read the target's hidden states or KV."""

import time
from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.step import SampledToken
from tokenmill.scheduler.speculation import Proposal, SpeculationBudget
from tokenmill.worker.slots import Slot
from tokenmill.worker.speculation.drafter import Drafter, Guess
from tokenmill.worker.speculation.loaded import LoadedDrafter


class DraftQuery(NamedTuple):
    """Asks for the token after a request's known tokens and these drafts."""

    request_id: int
    drafts: Sequence[int]
    mask: bytes | None


class HiddenStateDrafter(Drafter):
    """A subclass sees only plain data, so it can also run in a pipeline's last stage, away from the scheduler."""

    def __init__(self, loaded: LoadedDrafter) -> None:
        self.name = loaded.spec.name
        self.loaded = loaded

    @abstractmethod
    def observe(self, step: list[Slot], sampled: list[SampledToken], rows: NDArray[np.float32] | None) -> None:
        """After every step of the target, drafted or not, and before that step's blocks can be shared or offloaded.

        `rows` are what the network's `read_target` returned: one for each token, or unless the spec `needs_every_row`,
        for each logit row. Padding may follow. They are valid only during this call.
        """

    @abstractmethod
    def can_answer(self, request_id: int, depth: int) -> bool:
        """Whether it could guess the token after so many drafts."""

    @abstractmethod
    def seconds_for(self, request_ids: list[int]) -> float:
        """What `answer` is predicted to take."""

    @abstractmethod
    def answer(self, queries: list[DraftQuery]) -> list[Guess | None]: ...

    def can_guess(self, proposal: Proposal, budget: SpeculationBudget) -> bool:
        return self.can_answer(proposal.request_id, len(proposal.draft_token_ids))

    def seconds(self, proposals: list[Proposal]) -> float:
        return self.seconds_for([proposal.request_id for proposal in proposals])

    def guess(self, proposals: list[Proposal], budget: SpeculationBudget) -> list[Guess | None]:
        started_at = time.monotonic()
        queries = [DraftQuery(each.request_id, each.draft_token_ids, each.next_mask()) for each in proposals]
        guesses = self.answer(queries)
        budget.spend(time.monotonic() - started_at, is_prefill=False)
        return guesses


def num_accepted_drafts(slot: Slot, sampled: list[SampledToken]) -> int:
    """`sampled` are the chunk's own. The scheduler may keep fewer, as at a stop token, but never more."""
    drafts = slot.tokens[len(slot.tokens) - slot.drafted :]
    samples = sampled[len(sampled) - slot.drafted - 1 :]
    for depth, (draft, (token_id, _, _)) in enumerate(zip(drafts, samples, strict=False)):
        if draft != token_id:
            return depth
    return slot.drafted
