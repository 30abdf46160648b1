"""Earlier prompts and replies, in bounded memory, for suffix drafts."""

from array import array
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import xxhash

from tokenmill.scheduler.request import Caller
from tokenmill.worker.speculation.segment import BYTES_PER_TOKEN, MAX_SEGMENT_TOKENS, Segment

# Most histories are small, so segments start small and double.
_MIN_SEGMENT_TOKENS = 1 << 11
# A lookup visits every segment of its history.
_MAX_SEGMENTS = 8
# A segment takes at most this share of all memory, so that an eviction loses little.
_MAX_SEGMENT_SHARE = 1 / 8
# A prompt's start is skipped, in blocks of this many tokens, if it is stored already.
_BLOCK_TOKENS = 32
# A reply keeps at least this much of its prompt's end, which leads to its first tokens.
_LEAD_IN_TOKENS = 8
# Python's objects: for a block's hash in a set, and for a segment with its history and account.
_BYTES_PER_BLOCK = 128
_BYTES_PER_SEGMENT = 6 << 10
# In one step, for each request.
MAX_INDEXED_TOKENS = 2048


def _segment_bytes(capacity: int) -> int:
    return _BYTES_PER_SEGMENT + capacity * BYTES_PER_TOKEN + capacity // _BLOCK_TOKENS * _BYTES_PER_BLOCK


@dataclass(eq=False)
class History:
    """The texts that one API key, salt and gateway caller may draft from."""

    key: bytes
    caller: Caller
    """Whose share of memory it counts against."""
    segments: list[Segment] = field(default_factory=list)
    """The newest first."""
    prefix_hashes: list[set[int]] = field(default_factory=list)
    """For each segment, the prefixes whose last block it holds."""

    def index_some(self) -> None:
        """The newest text is likeliest to be wanted, so its segment goes first."""
        tokens_left = MAX_INDEXED_TOKENS
        for segment in self.segments:
            tokens_left -= segment.index(tokens_left)


@dataclass
class _Account:
    """One tenant's memory."""

    num_bytes: int = 0
    bytes_by_user: Counter[str] = field(default_factory=Counter)
    histories_by_user: dict[str, dict[bytes, History]] = field(default_factory=dict)
    """The least recently written first."""


class Histories:
    """When memory is full, the tenant that holds most gives way, and within it the user that holds most.

    So a caller that floods it, with however many salts, pushes out no one who holds less.
    """

    def __init__(self, max_bytes: int) -> None:
        self.num_bytes = 0
        self._max_bytes = max_bytes
        self._max_segment_tokens = MAX_SEGMENT_TOKENS
        while self._max_segment_tokens > _MIN_SEGMENT_TOKENS:
            if _segment_bytes(self._max_segment_tokens) <= _MAX_SEGMENT_SHARE * max_bytes:
                break
            self._max_segment_tokens //= 2
        self._histories: dict[bytes, History] = {}
        self._accounts: dict[str, _Account] = {}

    def get(self, key: bytes) -> History | None:
        return self._histories.get(key)

    def clear(self) -> None:
        self.num_bytes = 0
        self._histories.clear()
        self._accounts.clear()

    def add(self, key: bytes, caller: Caller, token_ids: list[int], num_prompt_tokens: int) -> None:
        """Stores a prompt and its reply, less the start that an earlier text had too. They are indexed later."""
        if _segment_bytes(_MIN_SEGMENT_TOKENS) > self._max_bytes:
            return
        history = self._histories.get(key) or History(key=key, caller=caller)
        text = np.frombuffer(array("I", token_ids), np.uint32)
        hashes = _prefix_hashes(text)
        num_blocks = min(len(hashes), max(0, num_prompt_tokens - _LEAD_IN_TOKENS) // _BLOCK_TOKENS)
        known = set[int]().union(*(stored.intersection(hashes) for stored in history.prefix_hashes))
        while num_blocks and hashes[num_blocks - 1] not in known:
            num_blocks -= 1

        start = num_blocks * _BLOCK_TOKENS
        while start < len(text):
            # A short text is not cut in two for the sake of a segment's last few places.
            wanted = min(len(text) - start, _MIN_SEGMENT_TOKENS // 8)
            if not history.segments or history.segments[0].room < wanted:
                self._add_segment(history, len(text) - start)
            end = min(len(text), start + history.segments[0].room)
            history.segments[0].store(text[start:end], num_prompt_tokens - start)
            history.prefix_hashes[0].update(hashes[start // _BLOCK_TOKENS : end // _BLOCK_TOKENS])
            start = end
        if history.segments:
            self._list(history)

    def _add_segment(self, history: History, num_tokens: int) -> None:
        capacity = 2 * history.segments[0].capacity if history.segments else _MIN_SEGMENT_TOKENS
        capacity = min(max(capacity, 1 << num_tokens.bit_length()), self._max_segment_tokens)
        if len(history.segments) == _MAX_SEGMENTS:
            self._drop_oldest_segment(history)
        while self.num_bytes + _segment_bytes(capacity) > self._max_bytes:
            self._drop_oldest_segment(self._next_to_shrink())
        history.segments.insert(0, Segment(capacity))
        history.prefix_hashes.insert(0, set())
        self._list(history)
        self._charge(history.caller, _segment_bytes(capacity))

    def _next_to_shrink(self) -> History:
        account = max(self._accounts.values(), key=lambda each: each.num_bytes)
        [(user, _)] = account.bytes_by_user.most_common(1)
        return next(iter(account.histories_by_user[user].values()))

    def _drop_oldest_segment(self, history: History) -> None:
        history.prefix_hashes.pop()
        self._charge(history.caller, -_segment_bytes(history.segments.pop().capacity))
        if not history.segments:
            self._unlist(history)

    def _charge(self, caller: Caller, num_bytes: int) -> None:
        tenant, user = caller
        self.num_bytes += num_bytes
        self._accounts[tenant].num_bytes += num_bytes
        self._accounts[tenant].bytes_by_user[user] += num_bytes

    def _list(self, history: History) -> None:
        """As its user's most recently written."""
        tenant, user = history.caller
        self._histories[history.key] = history
        own = self._accounts.setdefault(tenant, _Account()).histories_by_user.setdefault(user, {})
        own.pop(history.key, None)
        own[history.key] = history

    def _unlist(self, history: History) -> None:
        tenant, user = history.caller
        account = self._accounts[tenant]
        del self._histories[history.key]
        del account.histories_by_user[user][history.key]
        if not account.histories_by_user[user]:
            del account.histories_by_user[user]
            del account.bytes_by_user[user]
        if not account.histories_by_user:
            del self._accounts[tenant]


def _prefix_hashes(text: np.ndarray) -> list[int]:
    """Of the text up to the end of each whole block."""
    view = text.data
    hashes = []
    chained = 0
    for end in range(_BLOCK_TOKENS, len(text) + 1, _BLOCK_TOKENS):
        chained = xxhash.xxh3_64_intdigest(view[end - _BLOCK_TOKENS : end], chained)
        hashes.append(chained)
    return hashes
