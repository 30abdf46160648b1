"""The blocks that all cache groups draw on: who holds them, and what each free one still caches."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import IntEnum


class EvictionPriority(IntEnum):
    """How likely a block is to be wanted again."""

    BATCH = 0
    ONE_OFF = 1
    OPENING = 2
    """The first turn of a conversation."""
    CONTINUING = 3

    @property
    def lowered(self) -> "EvictionPriority":
        return EvictionPriority(max(EvictionPriority.BATCH, self - 1))


@dataclass(eq=False, slots=True)
class Loan:
    """Blocks that change hands together, in constant time. They count as free, since the pool can take them back."""

    blocks: list[int]
    """Empty once the loan has ended."""


# For each priority, how many times the whole pool may turn over before a free block counts as stale. It is
# finite, so that conversations which did end give way.
_GRACE_TURNOVERS = (0, 1, 3, 8)


class BlockPool:
    """Counts references. A freed block keeps its key, and can be found again, until it is reused."""

    def __init__(self, size: int, on_allocate: Callable[[int], None] | None = None) -> None:
        self.size = size
        self._on_allocate = on_allocate
        self._ref_counts: dict[int, int] = {}
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._priority_of: dict[int, EvictionPriority] = {}
        # Free blocks, in the order of use: those that cache nothing, untouched memory, the stalest, and those on loan.
        self._blank: list[int] = []
        self._returned: list[list[int]] = []
        self._next_untouched = 0
        self._stale_at: list[OrderedDict[int, int]] = [OrderedDict() for _ in EvictionPriority]
        self._loans: dict[Loan, None] = {}
        self._num_lent = 0
        # The clock by which blocks go stale.
        self._num_allocations = 0

    @property
    def used(self) -> int:
        return len(self._ref_counts)

    @property
    def free(self) -> int:
        return self.size - len(self._ref_counts)

    @property
    def num_spare(self) -> int:
        """The free blocks that are not on loan, and cache nothing of the highest priority."""
        return self.free - self._num_lent - len(self._stale_at[EvictionPriority.CONTINUING])

    def __contains__(self, key: bytes) -> bool:
        return key in self._block_of

    def find(self, key: bytes) -> int | None:
        return self._block_of.get(key)

    def ref_count(self, block: int) -> int:
        return self._ref_counts.get(block, 0)

    def share(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._stale_at[self._priority_of[block]].pop(block, None)
            self._ref_counts[block] = self._ref_counts.get(block, 0) + 1

    def allocate(self, count: int) -> list[int]:
        """The caller has checked that so many are free."""
        blocks = [self._take_free_block() for _ in range(count)]
        for block in blocks:
            self._ref_counts[block] = 1
            self._priority_of[block] = EvictionPriority.BATCH
            if self._on_allocate:
                self._on_allocate(block)
        return blocks

    def hold(self, keys: list[bytes]) -> list[int] | None:
        """A block for each key: the cached one, or else a new one to fill. None if too few are free."""
        found = [self.find(key) for key in keys]
        cached = [block for block in found if block is not None]
        num_held = sum(block in self._ref_counts for block in cached)
        if len(keys) - num_held > self.free:
            return None
        self.share(cached)
        new = iter(self.allocate(len(keys) - len(cached)))
        return [next(new) if block is None else block for block in found]

    def borrow(self, count: int) -> Loan | None:
        """None if that would take another loan's blocks."""
        if self._returned and len(self._returned[-1]) == count:
            blocks = self._returned.pop()
        elif self.free - self._num_lent >= count:
            blocks = self.allocate(count)
            for block in blocks:
                del self._ref_counts[block]
        else:
            return None
        loan = Loan(blocks)
        self._loans[loan] = None
        self._num_lent += count
        return loan

    def give_back(self, loan: Loan) -> None:
        if loan.blocks:
            self._returned.append(self._end_loan(loan))

    def keep(self, loan: Loan) -> list[int]:
        """Holds a loan's blocks, as if they had been allocated. There are none if they were taken back."""
        if not loan.blocks:
            return []
        blocks = self._end_loan(loan)
        self._ref_counts.update(dict.fromkeys(blocks, 1))
        return blocks

    def publish(self, block: int, key: bytes) -> None:
        """Makes a full block findable. A second copy of the same prefix stays private."""
        if self._block_of.setdefault(key, block) == block:
            self._key_of[block] = key

    def forget(self, block: int) -> None:
        """Undoes `publish`, for a block that is held."""
        key = self._key_of.pop(block, None)
        if key is not None:
            del self._block_of[key]

    def discard(self, blocks: list[int]) -> None:
        """Releases blocks whose content no one will want, so that they are reused first."""
        for block in blocks:
            self.forget(block)
        self.release(blocks, EvictionPriority.BATCH)

    def release(self, blocks: Iterable[int], priority: EvictionPriority) -> None:
        """Give a request's blocks from its tail. A block keeps its best priority, so it outlasts its children."""
        for block in blocks:
            best = max(priority, self._priority_of[block])
            self._priority_of[block] = best
            self._ref_counts[block] -= 1
            if self._ref_counts[block]:
                continue
            del self._ref_counts[block]
            if block in self._key_of:
                self._stale_at[best][block] = self._num_allocations + _GRACE_TURNOVERS[best] * self.size
            else:
                self._blank.append(block)

    def demote(self, blocks: Iterable[int], priority: EvictionPriority) -> None:
        """Lowers the priority of cached blocks, held or not, that have turned out to be worth less."""
        for block in blocks:
            if self._priority_of[block] <= priority:
                continue
            self.share([block])
            self._priority_of[block] = priority
            self.release([block], priority)

    def _end_loan(self, loan: Loan) -> list[int]:
        blocks = loan.blocks
        loan.blocks = []
        del self._loans[loan]
        self._num_lent -= len(blocks)
        return blocks

    def _take_free_block(self) -> int:
        self._num_allocations += 1
        if self._returned and not self._blank:
            self._blank += self._returned.pop()
        if self._blank:
            return self._blank.pop()
        if self._next_untouched < self.size:
            self._next_untouched += 1
            return self._next_untouched - 1
        if not any(self._stale_at):
            self._blank += self._end_loan(next(iter(self._loans)))
            return self._blank.pop()
        stalest = min(filter(None, self._stale_at), key=lambda queue: next(iter(queue.values())))
        block, _ = stalest.popitem(last=False)
        del self._block_of[self._key_of.pop(block)]
        return block
