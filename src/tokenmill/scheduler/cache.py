"""Gives sequences their blocks, from the prefix cache where it can."""

import itertools
from typing import Protocol

from tokenmill.scheduler.blocks import BlockPool, Outlook
from tokenmill.scheduler.sequence import Rank, Sequence
from tokenmill.sizing.limits import BLOCK_SIZE, blocks_for


class ColdTier(Protocol):
    """Somewhere slower than memory that keeps full blocks. It may lose any of them."""

    @property
    def seconds_per_block(self) -> float: ...

    def __contains__(self, key: bytes) -> bool: ...

    def expect(self, keys: list[bytes]) -> None:
        """These will be loaded soon, in this order."""

    def load(self, key: bytes, block: int) -> bool:
        """Fills the block, or else leaves it untouched and forgets the key."""

    def keep(self, chain: list[tuple[bytes, int]]) -> None:
        """Offers the keys and computed blocks of one prefix, in order."""

    def overwritten(self, block: int) -> None:
        """The block is about to hold something else."""


class PrefixCache:
    def __init__(self, blocks: int, cold: ColdTier | None) -> None:
        self.pool = BlockPool(blocks)
        self.cold = cold
        self._promised: dict[bytes, Sequence] = {}

    def expect(self, sequence: Sequence) -> None:
        """Notes how much of a new prompt is cached, or about to be."""
        count, known = _reusable(sequence), 0
        while known < count and self._has(sequence.key(known)):
            known += 1
        sequence.expected = known * BLOCK_SIZE
        # An interactive prompt must not count on batch work, nor the other way round.
        if sequence.rank is Rank.BATCH:
            return
        shared, leader = known, None
        while shared < count and (other := self._promised.get(sequence.key(shared))):
            shared, leader = shared + 1, other
        if leader and 2 * (shared - known) >= count - known:
            sequence.leader = leader, shared * BLOCK_SIZE
        for index in range(shared, count):
            self._promised[sequence.key(index)] = sequence

    def end_prompt(self, sequence: Sequence) -> None:
        """Withdraws what `expect` promised, at the first token or on leaving before it."""
        sequence.leader = None
        for index in range(len(sequence.tokens) // BLOCK_SIZE if sequence.root_key else 0):
            if self._promised.get(key := sequence.key(index)) is sequence:
                del self._promised[key]

    def lookup(self, sequence: Sequence) -> list[int]:
        blocks: list[int] = []
        for index in range(_reusable(sequence)):
            block = self.pool.find(sequence.key(index))
            if block is None:
                break
            blocks.append(block)
        return blocks

    def fits(self, sequence: Sequence, cached: list[int]) -> bool:
        shared = sum(self.pool.holders(block) > 0 for block in cached)
        return blocks_for(len(sequence.tokens)) - shared <= self.pool.free

    def admit(self, sequence: Sequence, cached: list[int]) -> None:
        """Takes blocks for all known tokens at once, so a prompt is never started only to be dropped."""
        for block in cached:
            self.pool.share(block)
        if self.cold:
            keys = map(sequence.key, range(len(cached), _reusable(sequence)))
            self.cold.expect(list(itertools.takewhile(self.cold.__contains__, keys)))
        sequence.blocks, sequence.computed = cached, len(cached) * BLOCK_SIZE
        self.grow(sequence, len(sequence.tokens))

    def grow(self, sequence: Sequence, tokens: int) -> bool:
        """Returns whether the free blocks were enough to make room for this many tokens."""
        while len(sequence.blocks) * BLOCK_SIZE < tokens:
            if not self.pool.free:
                return False
            sequence.blocks.append(self.pool.allocate())
            if self.cold:
                self.cold.overwritten(sequence.blocks[-1])
        return True

    def next_key(self, sequence: Sequence) -> bytes | None:
        """The key of the block in progress, if a cached copy could stand in for it."""
        index = sequence.computed // BLOCK_SIZE
        return sequence.key(index) if index < _reusable(sequence) else None

    def adopt(self, sequence: Sequence, key: bytes) -> bool:
        """Skips a block that another sequence has computed meanwhile, so that two prompts never both do."""
        index, block = sequence.computed // BLOCK_SIZE, self.pool.find(key)
        if block is None:
            return False
        self.pool.share(block)
        self.pool.release([sequence.blocks[index]], Outlook.BATCH)
        sequence.blocks[index], sequence.computed = block, (index + 1) * BLOCK_SIZE
        return True

    def restore(self, sequence: Sequence, key: bytes) -> bool:
        index = sequence.computed // BLOCK_SIZE
        if self.cold is None or not self.cold.load(key, sequence.blocks[index]):
            return False
        self.advance(sequence, (index + 1) * BLOCK_SIZE)
        return True

    def advance(self, sequence: Sequence, end: int) -> None:
        """Blocks are published before they are computed: a step stores all its KV before it attends, so a
        sequence admitted later in this very step can share them.
        """
        start, sequence.computed = sequence.computed, end
        if end // BLOCK_SIZE > start // BLOCK_SIZE and sequence.root_key is not None:
            for index in range(start // BLOCK_SIZE, end // BLOCK_SIZE):
                self.pool.publish(sequence.blocks[index], sequence.key(index))

    def back_up(self, sequence: Sequence) -> None:
        """Only between steps, when all that counts as computed really is."""
        if self.cold and sequence.root_key is not None and sequence.rank is not Rank.BATCH:
            self.cold.keep([(sequence.key(i), sequence.blocks[i]) for i in range(sequence.computed // BLOCK_SIZE)])

    def release(self, sequence: Sequence) -> None:
        self.back_up(sequence)
        blocks, outlook = sequence.blocks, sequence.outlook
        # What has been reused once probably will be again, and so will a prompt that mostly extends it.
        reused = Outlook.ONE_OFF if outlook is Outlook.BATCH else Outlook.CONTINUING
        split = len(blocks) if 2 * sequence.expected >= sequence.computed else sequence.expected // BLOCK_SIZE
        self.pool.release(reversed(blocks[split:]), outlook)
        self.pool.release(reversed(blocks[:split]), reused)
        sequence.blocks = []

    def _has(self, key: bytes) -> bool:
        return self.pool.find(key) is not None or (self.cold is not None and key in self.cold)


def _reusable(sequence: Sequence) -> int:
    # Stop short of any position whose logits are wanted: it must run to produce them.
    return 0 if sequence.root_key is None else sequence.next_logits // BLOCK_SIZE
