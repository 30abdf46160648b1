"""Chooses among all sources of drafts, by their measured acceptance and cost."""

from statistics import fmean
from typing import NamedTuple

from tokenmill.scheduler.speculation import Proposal, SpeculationBudget
from tokenmill.worker.slots import Slot, Slots
from tokenmill.worker.speculation.acceptance import AcceptanceEstimator
from tokenmill.worker.speculation.drafter import Drafter, Guess
from tokenmill.worker.speculation.grammar import GrammarDrafter

# After a drafter's own buckets comes one with all its guesses, which says whether it is worth asking.
_ALL = -1
# What is left of that bucket's counts after each step. A drafter that was given up is so tried again: one that is
# never right, in about one step of 30.
_REQUEST_FADE = 0.99
_ENGINE_FADE = 0.998
# Looking for drafts takes time for each request. After a step of so many in which none paid, a few steps do not look.
_BUSY_REQUESTS = 8
_REST_STEPS = 3


class _Candidate(NamedTuple):
    chance: float
    token_id: int
    source: str


class _Scores:
    """How right each drafter has been about one request. Every guess counts, whether or not it was verified."""

    def __init__(self, engine: dict[str, AcceptanceEstimator]) -> None:
        self.acceptance = {name: AcceptanceEstimator(estimator) for name, estimator in engine.items()}
        self._guesses: list[tuple[int, str, Guess]] = []
        """Those of the last proposal, with their depths and sources."""
        self._proposal: Proposal | None = None

    def add(self, proposal: Proposal, source: str, guess: Guess) -> _Candidate:
        self._proposal = proposal
        self._guesses.append((len(proposal.draft_token_ids), source, guess))
        return _Candidate(chance=self.acceptance[source][guess.bucket], token_id=guess.token_id, source=source)

    def update(self, token_ids: list[int]) -> None:
        for acceptance in self.acceptance.values():
            acceptance.fade(_ALL, _REQUEST_FADE)
        if self._proposal is None:
            return
        drafts = self._proposal.draft_token_ids
        start = self._proposal.position - len(drafts)
        actual = token_ids[start : start + len(drafts) + 1]
        for depth, source, guess in self._guesses:
            # What followed a wrong draft was neither right nor wrong.
            if depth >= len(actual) or actual[:depth] != drafts[:depth]:
                break
            is_right = actual[depth] == guess.token_id
            self.acceptance[source].record(guess.bucket, is_right)
            self.acceptance[source].record(_ALL, is_right)
        self._guesses = []
        self._proposal = None


class Chooser:
    """At each depth, the likeliest guess goes to the budget.

    A drafter that takes time is asked only if it is expected to beat the guesses in hand by enough to pay for that.
    """

    def __init__(self) -> None:
        self.drafters: list[Drafter] = []
        self._acceptance: dict[str, AcceptanceEstimator] = {}
        self._scores: dict[int, _Scores] = {}
        self._rest_steps_left = 0
        self._grammar = GrammarDrafter()
        self.add(self._grammar)

    def add(self, drafter: Drafter) -> None:
        self.drafters.append(drafter)
        self._acceptance[drafter.name] = AcceptanceEstimator([*drafter.priors, fmean(drafter.priors)])

    def propose(self, slots: Slots, budget: SpeculationBudget) -> None:
        drafters = self.drafters
        is_busy = len(budget.chunks) >= _BUSY_REQUESTS
        if is_busy and self._rest_steps_left:
            self._rest_steps_left -= 1
            proposals = []
        else:
            proposals = budget.open(budget.chunks)
        may_rest = is_busy and bool(proposals)
        if not proposals:
            drafters = [self._grammar]
            proposals = budget.open_forced()
        elif budget.ends_prefill:
            drafters = [drafter for drafter in drafters if drafter.guesses_in_prefill]
        if not proposals:
            return
        for drafter in drafters:
            self._acceptance[drafter.name].fade(_ALL, _ENGINE_FADE)
        for proposal in proposals:
            slot = slots[proposal.request_id]
            slot.update_tables(proposal.chunk)
            self._follow(slot, drafters)

        # Depth by depth, so that the likeliest drafts of all requests come first.
        while proposals:
            best = self._best_guesses(drafters, proposals, budget)
            proposals = []
            for proposal, candidate in best.items():
                if budget.offer(proposal, candidate.token_id, candidate.chance, candidate.source):
                    # The draft may have come with a block, which a model drafter will write to.
                    slots[proposal.request_id].update_tables(proposal.chunk)
                    proposals.append(proposal)
        if may_rest and not any(chunk.draft_token_ids for chunk in budget.chunks):
            self._rest_steps_left = _REST_STEPS

    def release(self, slot: Slot) -> None:
        self._scores.pop(slot.request_id, None)
        for drafter in self.drafters:
            drafter.release(slot)

    def reset(self) -> None:
        self._scores.clear()
        for drafter in self.drafters:
            drafter.reset()

    def _follow(self, slot: Slot, drafters: list[Drafter]) -> None:
        if slot.request_id not in self._scores:
            self._scores[slot.request_id] = _Scores(self._acceptance)
        self._scores[slot.request_id].update(slot.tokens)
        for drafter in drafters:
            drafter.follow(slot)

    def _best_guesses(
        self, drafters: list[Drafter], proposals: list[Proposal], budget: SpeculationBudget
    ) -> dict[Proposal, _Candidate]:
        """Free guesses come first, and then those that take time, from the drafter that is most often right."""
        best: dict[Proposal, _Candidate] = {}
        costly = []
        for drafter in drafters:
            able = [proposal for proposal in proposals if proposal.has_room and drafter.can_guess(proposal, budget)]
            if able and drafter.seconds(able):
                costly.append((drafter, able))
            else:
                self._ask(drafter, able, best, budget)
        costly.sort(key=lambda each: self._acceptance[each[0].name][_ALL], reverse=True)
        for drafter, able in costly:
            self._ask(drafter, self._worth_asking(drafter, able, best, budget), best, budget)
        return best

    def _ask(
        self, drafter: Drafter, asked: list[Proposal], best: dict[Proposal, _Candidate], budget: SpeculationBudget
    ) -> None:
        """Puts its guesses in `best`, where they are the likeliest so far."""
        if not asked:
            return
        for proposal, guess in zip(asked, drafter.guess(asked, budget), strict=True):
            if guess is None:
                continue
            candidate = self._scores[proposal.request_id].add(proposal, drafter.name, guess)
            if proposal not in best or candidate.chance > best[proposal].chance:
                best[proposal] = candidate

    def _worth_asking(
        self, drafter: Drafter, proposals: list[Proposal], best: dict[Proposal, _Candidate], budget: SpeculationBudget
    ) -> list[Proposal]:
        """Those for which it would raise the expected tokens, or none if together they do not pay for its time."""
        chosen = []
        expected_gain = 0.0
        for proposal in proposals:
            rate = self._scores[proposal.request_id].acceptance[drafter.name][_ALL]
            rate_in_hand = best[proposal].chance if proposal in best else 0
            min_chance = budget.min_chance(proposal.position)
            gain = 0.0
            for depth in range(1, drafter.tokens_per_pass + 1):
                to_beat = max(min_chance, proposal.chance * rate_in_hand**depth)
                gain += max(0, proposal.chance * rate**depth - to_beat)
            if gain > 0:
                chosen.append(proposal)
                expected_gain += gain
        if not chosen:
            return []
        seconds = drafter.seconds(chosen)
        if expected_gain > budget.price(seconds) and seconds < budget.seconds_left:
            return chosen
        return []
