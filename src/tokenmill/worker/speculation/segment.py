"""A run of stored texts, with an index of where each short n-gram occurs in it."""

from collections.abc import Iterator, Sequence
from operator import mul

import numpy as np

END = 0xFFFF_FFFF
"""Stands between texts. No token equals it."""
ORDERS = (2, 4, 8)
"""The lengths of n-gram that are indexed. A common short one occurs too often to lead to a long match."""
MAX_SEGMENT_TOKENS = 1 << 16
"""So that a position takes two bytes."""
BYTES_PER_TOKEN = 4 + 1 + 4 * len(ORDERS)
"""The token, whether it is of a reply, and for each order a chain's head and a link."""

# Odd, and with well-mixed bits.
_MULTIPLIERS = [pow(0x9E37_79B1, power, 1 << 32) for power in range(1, max(ORDERS) + 1)]


def ending_hashes(token_ids: Sequence[int]) -> list[int]:
    """For each order, the 16-bit hash of the text's last n-gram."""
    ending = token_ids[: -max(ORDERS) - 1 : -1]
    return [(sum(map(mul, ending[:order], _MULTIPLIERS)) >> 16) & 0xFFFF for order in ORDERS]


class Segment:
    """The index is hash chains, as in LZ77: each position links to the one before it whose n-gram has the same hash.

    Storing is a copy. Indexing is apart from it, so that it can be spread over steps.
    """

    def __init__(self, capacity: int) -> None:
        """`capacity` is a power of two, of at most `MAX_SEGMENT_TOKENS`."""
        self.capacity = capacity
        self._token_ids = np.full(capacity, END, np.uint32)
        self._is_reply = np.zeros(capacity, np.uint8)
        # Position 0 ends a chain.
        self._heads = np.zeros((len(ORDERS), capacity), np.uint16)
        self._links = np.zeros((len(ORDERS), capacity), np.uint16)
        # A view's items are Python's own numbers, which are several times faster to read one by one.
        self.token_ids: Sequence[int] = self._token_ids.data
        self.is_reply: Sequence[int] = self._is_reply.data
        self._chains = [(heads.data, links.data) for heads, links in zip(self._heads, self._links, strict=True)]
        # Every n-gram has tokens before it, and every text has `END` on both sides.
        self._num_stored = max(ORDERS)
        self._num_indexed = max(ORDERS)

    @property
    def room(self) -> int:
        return max(0, self.capacity - self._num_stored - 1)

    def store(self, token_ids: np.ndarray, num_prompt_tokens: int) -> None:
        """One text of at most `room` tokens."""
        start = self._num_stored
        end = start + len(token_ids)
        self._token_ids[start:end] = token_ids
        self._is_reply[start + max(0, num_prompt_tokens) : end] = 1
        self._num_stored = end + 1

    def index(self, max_tokens: int) -> int:
        """Returns how many more tokens it indexed."""
        start = self._num_indexed
        end = min(self._num_stored, start + max_tokens)
        if start == end:
            return 0
        positions = np.arange(start, end, dtype=np.uint16)
        sums = np.zeros(end - start, np.uint32)
        for back, multiplier in enumerate(_MULTIPLIERS, 1):
            sums += self._token_ids[start - back : end - back] * np.uint32(multiplier)
            if back in ORDERS:
                self._link(ORDERS.index(back), (sums >> 16).astype(np.uint16) & (self.capacity - 1), positions)
        self._num_indexed = end
        return end - start

    def followers(self, order_index: int, ngram_hash: int) -> Iterator[int]:
        """The positions that follow an n-gram with this hash, the newest first. Other n-grams may share it."""
        heads, links = self._chains[order_index]
        position = heads[ngram_hash & (self.capacity - 1)]
        while position:
            yield position
            position = links[position]

    def _link(self, order_index: int, hashes: np.ndarray, positions: np.ndarray) -> None:
        heads = self._heads[order_index]
        by_hash = np.argsort(hashes, kind="stable")
        hashes = hashes[by_hash]
        positions = positions[by_hash]
        is_repeat = hashes[1:] == hashes[:-1]
        links = heads[hashes]
        links[1:][is_repeat] = positions[:-1][is_repeat]
        self._links[order_index, positions] = links
        is_newest = np.append(~is_repeat, True)
        heads[hashes[is_newest]] = positions[is_newest]
