"""Prompt lookup: drafts the tokens that followed the last time that the text ended this way."""

from array import array

from tokenmill.scheduler.speculation import Proposal, SpeculationBudget
from tokenmill.worker.slots import Slot
from tokenmill.worker.speculation.drafter import Drafter, Guess

_MIN_MATCH_TOKENS = 2
_MAX_MATCH_TOKENS = 32
# Matches fall into buckets by length, and the longer ones are likelier to go on.
_BUCKET_EDGES = (3, 4, 6, 10, 18, _MAX_MATCH_TOKENS)
_BUCKET_OF_LENGTH = [sum(length >= edge for edge in _BUCKET_EDGES) for length in range(_MAX_MATCH_TOKENS + 1)]
_PRIORS = (0.2, 0.35, 0.5, 0.65, 0.8, 0.88, 0.93)
_TOKEN_BYTES = array("I").itemsize


class LongestMatch:
    """The longest earlier stretch that equals the end of a request."""

    def __init__(self) -> None:
        self.length = 0
        self.source = 0
        """The position of the token that followed the stretch."""
        self._token_ids: list[int] = []
        self._packed = bytearray()
        """The tokens as bytes, which can be searched at C speed."""

    def follow(self, token_ids: list[int]) -> None:
        self._token_ids = token_ids
        new_token_ids = token_ids[len(self._packed) // _TOKEN_BYTES :]
        self._packed += array("I", new_token_ids)
        for token_id in new_token_ids:
            if not self.length:
                break
            if token_ids[self.source] == token_id:
                self.length = min(self.length + 1, _MAX_MATCH_TOKENS)
                self.source += 1
            else:
                self.length = 0
        if not self.length and len(token_ids) > _MIN_MATCH_TOKENS:
            self._search(token_ids)

    def goes_on_with(self, drafts: list[int]) -> bool:
        return self.length > 0 and all(draft == self.guess(depth).token_id for depth, draft in enumerate(drafts))

    def guess(self, depth: int) -> Guess:
        """The token that follows `depth` drafts."""
        # A stretch that runs into the end of the text repeats.
        token_id = self._token_ids[self.source + depth % (len(self._token_ids) - self.source)]
        return Guess(token_id=token_id, bucket=_BUCKET_OF_LENGTH[min(self.length + depth, _MAX_MATCH_TOKENS)])

    def _search(self, token_ids: list[int]) -> None:
        """An edit resumes soon after the place where it left off, so the search starts there and wraps round."""
        packed = self._packed
        start = self.source * _TOKEN_BYTES
        length = _MIN_MATCH_TOKENS
        while length <= _MAX_MATCH_TOKENS:
            ending = packed[-length * _TOKEN_BYTES :]
            found = packed.find(ending, start, -_TOKEN_BYTES)
            if found < 0:
                found = packed.rfind(ending, 0, min(start + len(ending), len(packed) - _TOKEN_BYTES))
            # Bytes can match astride two tokens, which is too rare to search on for.
            if found < 0 or found % _TOKEN_BYTES:
                return
            source = found // _TOKEN_BYTES + length
            while length < min(source, _MAX_MATCH_TOKENS) and token_ids[source - length - 1] == token_ids[-length - 1]:
                length += 1
            self.source = source
            self.length = length
            length += 1


class NgramDrafter(Drafter):
    name = "ngram"
    priors = _PRIORS

    def __init__(self) -> None:
        self._matches: dict[int, LongestMatch] = {}

    def follow(self, slot: Slot) -> None:
        if slot.request_id not in self._matches:
            self._matches[slot.request_id] = LongestMatch()
        self._matches[slot.request_id].follow(slot.tokens)

    def can_guess(self, proposal: Proposal, budget: SpeculationBudget) -> bool:
        return self._matches[proposal.request_id].goes_on_with(proposal.draft_token_ids)

    def guess(self, proposals: list[Proposal], budget: SpeculationBudget) -> list[Guess | None]:
        return [self._matches[proposal.request_id].guess(len(proposal.draft_token_ids)) for proposal in proposals]

    def release(self, slot: Slot) -> None:
        self._matches.pop(slot.request_id, None)

    def reset(self) -> None:
        self._matches.clear()
