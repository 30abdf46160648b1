"""Suffix drafts: what followed the text's ending before, in this request or in the same caller's earlier ones."""

import bisect
import math
from array import array

from tokenmill.scheduler.speculation import Proposal, SpeculationBudget
from tokenmill.worker.slots import Slot
from tokenmill.worker.speculation.drafter import Drafter, Guess
from tokenmill.worker.speculation.history import Histories, History
from tokenmill.worker.speculation.matches import MAX_MATCH_TOKENS, Matches
from tokenmill.worker.speculation.ngram import LongestMatch
from tokenmill.worker.speculation.votes import Vote, count_votes

# Guesses fall into buckets by their share of the votes.
_BUCKET_EDGES = (0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.88, 0.94, 0.97)
_PRIORS = (0.15, 0.2, 0.26, 0.38, 0.53, 0.6, 0.77, 0.88, 0.95, 0.98, 0.99)
# A search could hardly change a vote as clear as this.
_CLEAR_SHARE = 0.94
# While searches find nothing that is worth verifying, they are spaced out to take at most this share of the time.
# One takes about this long, with the caches cold from a forward pass.
_MAX_IDLE_SHARE = 0.004
_SEARCH_SECONDS = 100e-6
_MAX_IDLE_STEPS = 16
# About the length of a prompt's last message.
_RECENT_TOKENS = 64


class _Text:
    """One request's tokens, and then the drafts of its current step."""

    def __init__(self, recent_token_ids: list[int]) -> None:
        self.history: History | None = None
        self.num_idle_steps = 0
        """Since its last search."""
        self.last_share = 1.0
        """Of the votes, for the first guess of its last search."""
        self._token_ids = array("I")
        self._num_known_tokens = 0
        self._seen: set[int] = set()
        self._recent = frozenset(recent_token_ids)
        self._matches = [Matches()]
        """After the known tokens, and after each draft."""
        self._longest = LongestMatch()

    def follow(self, token_ids: list[int]) -> None:
        new_token_ids = token_ids[self._num_known_tokens :]
        self._seen.update(new_token_ids)
        if len(new_token_ids) > MAX_MATCH_TOKENS:
            self._token_ids[self._num_known_tokens :] = array("I", new_token_ids)
            self._matches = [Matches()]
        else:
            self._matches = [self._after(new_token_ids)]
        self._num_known_tokens = len(token_ids)

        # `Matches` searches only the request's latest tokens, and an edit copies from far back.
        self._longest.follow(token_ids)
        if self._longest.length:
            self._matches[0].add_own(self._token_ids, self._longest.source)

    def vote(self, drafts: list[int], may_search: bool) -> Vote | None:
        matches = self._after(drafts)
        vote = count_votes(matches.live.values(), self._seen, self._recent)
        if may_search and (vote is None or vote.share < _CLEAR_SHARE):
            matches.search(self._token_ids, self.history.segments if self.history else [])
            vote = count_votes(matches.live.values(), self._seen, self._recent)
        return vote

    def _after(self, token_ids: list[int]) -> Matches:
        """Makes these the tokens that follow the known ones, and keeps the work on those that did already."""
        start = self._num_known_tokens
        num_kept = 0
        for old, new in zip(self._token_ids[start:], token_ids, strict=False):
            if old != new:
                break
            num_kept += 1
        del self._token_ids[start + num_kept :]
        del self._matches[num_kept + 1 :]
        for token_id in token_ids[num_kept:]:
            self._token_ids.append(token_id)
            self._matches.append(self._matches[-1].after(token_id))
        return self._matches[-1]


class SuffixDrafter(Drafter):
    """Every place that matches the text's ending votes for its next token, the more the longer the match."""

    name = "suffix"
    priors = _PRIORS
    guesses_in_prefill = True

    def __init__(self, max_history_bytes: int) -> None:
        self.histories = Histories(max_history_bytes)
        self._texts: dict[int, _Text] = {}

    def follow(self, slot: Slot) -> None:
        if slot.request_id not in self._texts:
            recent_token_ids = slot.tokens[max(0, slot.prompt_length - _RECENT_TOKENS) : slot.prompt_length]
            self._texts[slot.request_id] = _Text(recent_token_ids)
        text = self._texts[slot.request_id]
        text.follow(slot.tokens)
        key = slot.request.history_key
        text.history = self.histories.get(key) if key else None
        if text.history:
            text.history.index_some()

    def can_guess(self, proposal: Proposal, budget: SpeculationBudget) -> bool:
        return True

    def guess(self, proposals: list[Proposal], budget: SpeculationBudget) -> list[Guess | None]:
        min_chance = budget.min_chance(proposals[0].position)
        search_share = _SEARCH_SECONDS * len(budget.chunks) / budget.step_seconds
        search_period = min(_MAX_IDLE_STEPS, math.ceil(search_share / _MAX_IDLE_SHARE))
        return [self._guess(proposal, min_chance, search_period) for proposal in proposals]

    def release(self, slot: Slot) -> None:
        self._texts.pop(slot.request_id, None)
        request = slot.request
        # A prompt that got no reply may never have been computed, and storing it would cost its sender nothing.
        if request.history_key and len(slot.tokens) > slot.prompt_length:
            self.histories.add(request.history_key, request.caller, slot.tokens, slot.prompt_length)

    def reset(self) -> None:
        self._texts.clear()
        self.histories.clear()

    def _guess(self, proposal: Proposal, min_chance: float, search_period: int) -> Guess | None:
        text = self._texts[proposal.request_id]
        drafts = proposal.draft_token_ids
        if drafts:
            vote = text.vote(drafts, may_search=True)
        else:
            text.num_idle_steps += 1
            may_search = text.last_share >= min_chance or text.num_idle_steps >= search_period
            vote = text.vote(drafts, may_search)
            text.last_share = vote.share if vote else 0
            if may_search:
                text.num_idle_steps = 0
        if vote is None:
            return None
        return Guess(token_id=vote.token_id, bucket=bisect.bisect(_BUCKET_EDGES, vote.share))
