"""What `KVCacheManager` asks of each cache group."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, NamedTuple

from tokenmill.kv.block_pool import BlockPool
from tokenmill.kv.block_tables import NULL_BLOCK
from tokenmill.kv.layout import CacheConfig, CacheGroup, StateBlocks
from tokenmill.kv.offload import OffloadTier
from tokenmill.kv.request_cache import RequestCache
from tokenmill.kv.spec import BLOCK_SIZE

HasKey = Callable[[bytes], bool]


class Hit(NamedTuple):
    num_blocks: int
    """The request can start after this many blocks of tokens."""
    num_matched_blocks: int
    """What the groups whose hits may end anywhere have. Those blocks are shared, even if computed again."""

    @property
    def num_tokens(self) -> int:
        return self.num_blocks * BLOCK_SIZE


class Entry(NamedTuple):
    """A place in a list of blocks, and the key of what belongs there."""

    key: bytes
    blocks: list[int]
    position: int


class GroupContext(NamedTuple):
    config: CacheConfig
    pool: BlockPool
    offload_tier: OffloadTier | None
    max_step_tokens: int


class GroupManager(ABC):
    """An `index` counts blocks of tokens from a request's start. The defaults suit a group with block tables."""

    hits_end_anywhere: ClassVar[bool] = False
    """Whether each prefix of a hit is also a hit."""
    resumes_from_snapshots: ClassVar[bool] = False
    """Whether a hit takes blocks beside the request's own, and skipping needs a goal."""

    def __init__(self, group: CacheGroup, context: GroupContext) -> None:
        self._tables = context.config.tables_of(group)
        self._pool = context.pool

    # Hits and admission

    @abstractmethod
    def longest_hit(self, request: RequestCache, first: int, limit: int, has: HasKey) -> int:
        """The most blocks, up to `limit`, after which a request that already has `first` could go on."""

    @abstractmethod
    def hit_keys(self, request: RequestCache, num_blocks: int) -> list[tuple[int, bytes]]:
        """All that a hit of this length needs, each with its index."""

    def hit_blocks(self, request: RequestCache, hit: Hit) -> list[int]:
        """The cached blocks that `admit` would share."""
        found = (self._pool.find(key) for _, key in self.hit_keys(request, hit.num_blocks))
        return [block for block in found if block is not None]

    @abstractmethod
    def num_blocks_needed(self, request: RequestCache, hit: Hit) -> int:
        """To be admitted, shared blocks included."""

    @abstractmethod
    def admit(self, request: RequestCache, hit: Hit) -> None:
        """Shares the hit's blocks. It must allocate none, since that could evict another group's part of the hit."""

    @abstractmethod
    def allocate(self, request: RequestCache, num_tokens: int) -> bool:
        """Returns whether the free blocks were enough."""

    @abstractmethod
    def num_slots(self, request: RequestCache) -> int:
        """The tokens that it has blocks for."""

    # Skipping tokens that were computed elsewhere

    def share_progress_with(self, request: RequestCache) -> None:
        """Publishes whatever running requests have kept to themselves, if this one could skip to it."""
        return

    def reserve_goal(self, request: RequestCache, num_blocks: int) -> bool:
        """Returns whether the request may start to skip towards a hit of this length."""
        return True

    def entries_to_skip(self, request: RequestCache, index: int) -> list[Entry] | None:
        """What must be filled to skip a block of tokens. None if it cannot be skipped."""
        return [Entry(request.key(index, table), request.block_tables[table], index) for table in self._tables]

    def skipped(self, request: RequestCache, index: int) -> None:
        return

    def can_compute(self, request: RequestCache) -> bool:
        """False midway to a goal, when the group lacks what the next token would read."""
        return True

    def awaits_step(self, request: RequestCache) -> bool:
        """Whether the step being scheduled makes something that the request can use only in the next."""
        return False

    # Steps

    def begin_step(self) -> None:
        """All earlier steps have been submitted."""
        return

    def publish(self, request: RequestCache, indices: range) -> None:
        """These blocks are full, or will be by the step being scheduled."""
        for index in indices:
            for table in self._tables:
                block = request.block_tables[table][index]
                if block != NULL_BLOCK:
                    self._pool.publish(block, request.key(index, table))

    def state_blocks(self, request: RequestCache, start: int, end: int) -> StateBlocks | None:
        return None

    def abandon(self, request: RequestCache, start: int) -> bool:
        """Its chunk from `start` may have been stored in part. Returns whether it can be computed again."""
        return True

    # Leaving

    def held_blocks(self, request: RequestCache) -> list[int]:
        return [block for _, block in self._table_blocks(request)]

    def finish(self, request: RequestCache) -> None:
        """It is about to be offloaded and freed."""
        return

    def computed_blocks(self, request: RequestCache) -> list[tuple[int, bytes, int]]:
        """For an offload tier: indices, keys and blocks."""
        return [
            (index, request.key(index, table), block)
            for table in self._tables
            for index, block in enumerate(request.block_tables[table][: request.num_known_tokens // BLOCK_SIZE])
            if block != NULL_BLOCK
        ]

    def free(self, request: RequestCache) -> list[tuple[int, int]]:
        """Returns the indices and blocks that are left for the caller to release, with the other groups' by index."""
        return self._table_blocks(request)

    def _table_blocks(self, request: RequestCache) -> list[tuple[int, int]]:
        return [
            (index, block)
            for table in self._tables
            for index, block in enumerate(request.block_tables[table])
            if block != NULL_BLOCK
        ]

    def _share(self, request: RequestCache, indices: range) -> None:
        """Starts the block tables with cached blocks."""
        for table in self._tables:
            found = (self._pool.find(request.key(index, table)) for index in indices)
            blocks = [block for block in found if block is not None]
            assert len(blocks) == len(indices)
            self._pool.share(blocks)
            request.block_tables[table] = [NULL_BLOCK] * indices.start + blocks

    def _extend(self, request: RequestCache, num_blocks: int) -> bool:
        """Lengthens the block tables to `num_blocks`, or as far as the free blocks go."""
        tables = request.block_tables[self._tables.start : self._tables.stop]
        num_wanted = num_blocks - len(tables[0])
        if num_wanted <= 0:
            return True
        num_new = min(num_wanted, self._pool.free // len(tables))
        request.note_change(len(tables[0]))
        blocks = self._pool.allocate(num_new * len(tables))
        for number, table in enumerate(tables):
            table += blocks[number :: len(tables)]
        return num_new == num_wanted
