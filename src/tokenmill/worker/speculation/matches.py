"""The places, in a request and in its history, whose text leads up to them as the request's leads up to its end."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import islice
from typing import NamedTuple

from tokenmill.worker.speculation.segment import END, ORDERS, Segment, ending_hashes


class Origin(IntEnum):
    NEAR = 0
    """The request's own last few messages, from which names and numbers are copied."""
    FAR = 1
    EARLIER_PROMPT = 2
    EARLIER_REPLY = 3


MAX_MATCH_TOKENS = 32
_NEAR_TOKENS = 128
# The request's own text is searched this far back for its last token.
_SEARCHED_TOKENS = 1024
_TOKEN_BYTES = array("I").itemsize
# For each search, and in all.
_MAX_FOUND = 8
_MAX_MATCHES = 24

# A repeated text often differs in a name or a number, and then goes on. So a match of this length that breaks is
# looked for again, within a few tokens of where it broke, and then counts as somewhat longer than it is.
_MIN_BROKEN_TOKENS = 4
_MAX_GAP_TOKENS = 10
_MAX_BROKEN = 6
_RESUMED_TOKENS = 3

# A match has `scale * length ** power` votes for its next token.
# The power, and each origin's scale, are fitted to the tuning set of benchmarks/agent_conversations.py.
_SCALES = (0.68, 0.43, 0.44, 0.82)
_POWER = 2.1
VOTES = [[scale * length**_POWER for length in range(MAX_MATCH_TOKENS + 1)] for scale in _SCALES]


class Match(NamedTuple):
    length: int
    position: int
    """Of the token that followed it."""
    origin: Origin
    text: Sequence[int]


@dataclass(slots=True)
class Matches:
    """For one position of a request."""

    live: dict[tuple[int, int], Match] = field(default_factory=dict)
    """By the identity of its text, and its position."""
    broken: list[tuple[Match, int]] = field(default_factory=list)
    """Each with the tokens since it broke."""

    def after(self, token_id: int) -> "Matches":
        """For the next position. It finds no new ones."""
        following = Matches()
        newly_broken = []
        for match in self.live.values():
            length, position, origin, text = match
            if text[position] == token_id:
                length = min(length + 1, MAX_MATCH_TOKENS)
                following.live[id(text), position + 1] = Match(length, position + 1, origin, text)
            elif length >= _MIN_BROKEN_TOKENS:
                newly_broken.append((match, 0))

        broken = sorted(newly_broken + self.broken, key=lambda each: each[0].length, reverse=True)
        for match, num_tokens in broken[:_MAX_BROKEN]:
            if not following._resume(match, token_id) and num_tokens < _MAX_GAP_TOKENS:
                following.broken.append((match, num_tokens + 1))
        return following

    def add_own(self, text: "array[int]", position: int) -> None:
        self._add(text, text, position, Origin.NEAR if len(text) - position <= _NEAR_TOKENS else Origin.FAR, 1)

    def search(self, text: "array[int]", segments: list[Segment]) -> None:
        """Adds the latest places that match the end of the request's `text`."""
        start = max(0, len(text) - _SEARCHED_TOKENS)
        recent = text[start:].tobytes()
        last = recent[-_TOKEN_BYTES:]
        found = len(recent) - _TOKEN_BYTES
        for _ in range(_MAX_FOUND):
            found = recent.rfind(last, 0, found + _TOKEN_BYTES - 1)
            if found < 0:
                break
            # Bytes can match astride two tokens.
            if found % _TOKEN_BYTES == 0:
                self.add_own(text, start + found // _TOKEN_BYTES + 1)

        if segments:
            self._search_history(text, segments)
        if len(self.live) > _MAX_MATCHES:
            ranked = sorted(self.live.items(), key=lambda item: VOTES[item[1].origin][item[1].length], reverse=True)
            self.live = dict(ranked[:_MAX_MATCHES])

    def _search_history(self, text: "array[int]", segments: list[Segment]) -> None:
        for order_index, ngram_hash in enumerate(ending_hashes(text)):
            num_found = 0
            for segment in segments:
                for position in islice(segment.followers(order_index, ngram_hash), _MAX_FOUND):
                    origin = Origin.EARLIER_REPLY if segment.is_reply[position] else Origin.EARLIER_PROMPT
                    num_found += self._add(text, segment.token_ids, position, origin, ORDERS[order_index])
                if num_found >= _MAX_FOUND:
                    break
            # A longer n-gram contains this one.
            if not num_found:
                return

    def _add(self, own: Sequence[int], text: Sequence[int], position: int, origin: Origin, min_length: int) -> bool:
        """Returns whether `text` matches there."""
        if (id(text), position) in self.live:
            return True
        length = 0
        max_length = min(position, len(own), MAX_MATCH_TOKENS)
        while length < max_length and text[position - 1 - length] == own[-1 - length]:
            length += 1
        if length >= min_length:
            self.live[id(text), position] = Match(length, position, origin, text)
        return length >= min_length

    def _resume(self, broken: Match, token_id: int) -> bool:
        _, start, origin, text = broken
        for position in range(start, min(start + _MAX_GAP_TOKENS, len(text) - 1)):
            if text[position] == END:
                break
            if text[position] == token_id:
                self.live.setdefault((id(text), position + 1), Match(1 + _RESUMED_TOKENS, position + 1, origin, text))
                return True
        return False
