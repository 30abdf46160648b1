"""KV blocks: who holds them, and which prefix each free one still caches."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable


def root_key(fingerprint: str, salt: str | None) -> bytes:
    """Where a chain of keys starts, so that no other engine or salt can match it."""
    return hashlib.sha256(repr((fingerprint, salt)).encode()).digest()


def child_key(parent: bytes, tokens: list[int]) -> bytes:
    """A full block's key, which stands for its tokens and everything before them."""
    return hashlib.sha256(parent + array("I", tokens).tobytes()).digest()


class BlockPool:
    """Counts references. A freed block keeps its key, and can be found again, until it is reused."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._holders: dict[int, int] = {}
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        # Free blocks, in the order of use: those that cache nothing, then untouched memory, then the stalest.
        self._blank: list[int] = []
        self._next_untouched = 0
        self._evictable: OrderedDict[int, None] = OrderedDict()

    @property
    def used(self) -> int:
        return len(self._holders)

    @property
    def free(self) -> int:
        return len(self._blank) + self.size - self._next_untouched + len(self._evictable)

    def find(self, key: bytes) -> int | None:
        return self._block_of.get(key)

    def holders(self, block: int) -> int:
        return self._holders.get(block, 0)

    def share(self, block: int) -> None:
        self._evictable.pop(block, None)
        self._holders[block] = self.holders(block) + 1

    def allocate(self) -> int:
        if self._blank:
            block = self._blank.pop()
        elif self._next_untouched < self.size:
            block = self._next_untouched
            self._next_untouched += 1
        else:
            block, _ = self._evictable.popitem(last=False)
            del self._block_of[self._key_of.pop(block)]
        self._holders[block] = 1
        return block

    def publish(self, block: int, key: bytes) -> None:
        """Makes a full block findable. A second copy of the same prefix stays private."""
        if self._block_of.setdefault(key, block) == block:
            self._key_of[block] = key

    def release(self, blocks: Iterable[int]) -> None:
        """Blocks released first are evicted first, so give a sequence's from its tail."""
        for block in blocks:
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            del self._holders[block]
            if block in self._key_of:
                self._evictable[block] = None
            else:
                self._blank.append(block)
