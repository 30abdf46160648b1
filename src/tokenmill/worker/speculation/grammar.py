"""Drafts the text that a request's grammar forces."""

from tokenmill.scheduler.speculation import FORCED, Proposal, SpeculationBudget
from tokenmill.worker.slots import Slot
from tokenmill.worker.speculation.drafter import Drafter, Guess


class GrammarDrafter(Drafter):
    """A grammar forces text, which the model may still cut into tokens as it likes. So these drafts are verified too,
    and the output stays the same.
    """

    name = FORCED
    # By the doubt that `forced_token` gives.
    priors = (1, 0.95, 0.6)
    guesses_in_prefill = True

    def can_guess(self, proposal: Proposal, budget: SpeculationBudget) -> bool:
        return proposal.grammar is not None

    def guess(self, proposals: list[Proposal], budget: SpeculationBudget) -> list[Guess | None]:
        guesses: list[Guess | None] = []
        for proposal in proposals:
            mask = proposal.next_mask()
            forced = proposal.grammar.forced_token(mask) if proposal.grammar and mask else None
            guesses.append(Guess(*forced) if forced else None)
        return guesses

    def follow(self, slot: Slot) -> None:
        """The scheduler keeps each request's grammar up to date, so this drafter has no state."""

    def release(self, slot: Slot) -> None:
        pass

    def reset(self) -> None:
        pass
