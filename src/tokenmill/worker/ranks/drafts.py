"""A drafter that reads hidden states runs in a pipeline's last stage, and the driver asks it for each depth."""

import time
from collections.abc import Callable, Iterable

from tokenmill.scheduler.speculation import Proposal, SpeculationBudget
from tokenmill.worker.ranks.messages import Draft, Drafted, DrafterInfo
from tokenmill.worker.slots import Slot, Slots
from tokenmill.worker.speculation.drafter import Drafter, Guess
from tokenmill.worker.speculation.hidden_states import DraftQuery, HiddenStateDrafter

# The weight of each new time in the running mean.
_SMOOTHING = 0.1


class RemoteDrafter(Drafter):
    """The driver's side. It asks only while the pipeline is empty, since an answer would wait behind other steps."""

    def __init__(
        self, info: DrafterInfo, seconds: float, ask: Callable[[Draft], Drafted], is_idle: Callable[[], bool]
    ) -> None:
        self.name = info.name
        self.tokens_per_pass = info.tokens_per_pass
        self._lookahead_tokens = info.lookahead_tokens
        self._seconds = seconds
        """Of a round trip."""
        self._ask = ask
        self._is_idle = is_idle
        self._next_depths: dict[int, int] = {}
        """For each request that the last stage has run."""

    def note_step(self, request_ids: Iterable[int]) -> None:
        self._next_depths.update(dict.fromkeys(request_ids, 0))

    def follow(self, slot: Slot) -> None:
        """The last stage follows a request when it is asked for its first draft."""

    def can_guess(self, proposal: Proposal, budget: SpeculationBudget) -> bool:
        return self._is_idle() and self._next_depths.get(proposal.request_id) == len(proposal.draft_token_ids)

    def seconds(self, proposals: list[Proposal]) -> float:
        return self._seconds if self._needs_pass(proposals) else 0

    def guess(self, proposals: list[Proposal], budget: SpeculationBudget) -> list[Guess | None]:
        started_at = time.monotonic()
        for proposal in proposals:
            if self._lookahead_tokens and not proposal.draft_token_ids:
                budget.reserve(proposal, self._lookahead_tokens)
        draft = Draft(chunks=[each.chunk for each in proposals], masks=[each.next_mask() for each in proposals])
        guesses = self._ask(draft).guesses
        seconds = time.monotonic() - started_at
        if self._needs_pass(proposals):
            self._seconds += _SMOOTHING * (seconds - self._seconds)
        budget.spend(seconds, is_prefill=False)
        for proposal in proposals:
            self._next_depths[proposal.request_id] += 1
        return guesses

    def release(self, slot: Slot) -> None:
        self._next_depths.pop(slot.request_id, None)

    def reset(self) -> None:
        self._next_depths.clear()

    def _needs_pass(self, proposals: list[Proposal]) -> bool:
        """The rest of a block that has been computed is only fetched."""
        return any(len(proposal.draft_token_ids) % self.tokens_per_pass == 0 for proposal in proposals)


def describe_drafter(drafter: HiddenStateDrafter) -> DrafterInfo:
    return DrafterInfo(
        name=drafter.name,
        tokens_per_pass=drafter.tokens_per_pass,
        lookahead_tokens=drafter.loaded.spec.lookahead_tokens,
    )


def answer_draft(drafter: HiddenStateDrafter, slots: Slots, draft: Draft) -> Drafted:
    """The last stage's side. The step's own message will bring the same tokens and blocks again."""
    queries = []
    for chunk, mask in zip(draft.chunks, draft.masks, strict=True):
        slot = slots[chunk.request_id]
        slot.tokens[slot.num_known_tokens :] = chunk.new_token_ids
        slot.update_tables(chunk)
        if not chunk.draft_token_ids:
            drafter.follow(slot)
        if drafter.can_answer(chunk.request_id, len(chunk.draft_token_ids)):
            queries.append(DraftQuery(request_id=chunk.request_id, drafts=chunk.draft_token_ids, mask=mask))
    answers = drafter.answer(queries) if queries else []
    guesses = {query.request_id: guess for query, guess in zip(queries, answers, strict=True)}
    return Drafted(guesses=[guesses.get(chunk.request_id) for chunk in draft.chunks])
