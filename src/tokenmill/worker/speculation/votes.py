"""Which token a request's matches point to, and how surely."""

from collections.abc import Container, Iterable
from typing import NamedTuple

from tokenmill.worker.speculation.matches import MAX_MATCH_TOKENS, VOTES, Match
from tokenmill.worker.speculation.segment import END

# Like `VOTES`, these are fitted to the tuning set of benchmarks/agent_conversations.py.
# The votes for a token that no match has, by the longest match's length. Short matches so count only without long ones.
_UNMATCHED_VOTES = [length**1.43 for length in range(MAX_MATCH_TOKENS + 1)]
# A match of the greatest length is mostly far longer, as in an edit.
_UNMATCHED_VOTES[-1] /= 4
# Replies take their names and numbers from the last message.
_RECENT_FACTOR = 1.7
# Where earlier texts differ, each had its own name or number, which is wrong here unless this request has it too.
_FOREIGN_FACTOR = 0.04
_UNANIMOUS_SHARE = 0.99


class Vote(NamedTuple):
    token_id: int
    share: float
    """Of all votes."""


def count_votes(matches: Iterable[Match], seen: Container[int], recent: Container[int]) -> Vote | None:
    """`seen` has the request's own tokens, and `recent` those near the end of its prompt."""
    votes: dict[int, float] = {}
    longest = 0
    for length, position, origin, text in matches:
        token_id = text[position]
        if token_id != END:
            votes[token_id] = votes.get(token_id, 0) + VOTES[origin][length]
            longest = max(longest, length)
    if not votes:
        return None

    unanimous_votes = _UNANIMOUS_SHARE * sum(votes.values())
    for token_id in votes:
        if token_id in recent:
            votes[token_id] *= _RECENT_FACTOR
        elif token_id not in seen and votes[token_id] < unanimous_votes:
            votes[token_id] *= _FOREIGN_FACTOR
    winner = max(votes, key=votes.__getitem__)
    return Vote(token_id=winner, share=votes[winner] / (sum(votes.values()) + _UNMATCHED_VOTES[longest]))
