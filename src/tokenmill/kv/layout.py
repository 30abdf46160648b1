"""How a model's layers share one pool of equal blocks.

`CacheConfig` is what the scheduler and all ranks agree on: the groups, and how many blocks each takes.
`CacheLayout` is where one backend keeps its own layers inside those blocks.
"""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import msgspec

from tokenmill.kv.spec import (
    BLOCK_SIZE,
    MAX_DRAFT_TOKENS,
    AttentionCacheSpec,
    CacheSpec,
    RecurrentStateSpec,
    SlidingWindowSpec,
    blocks_for,
)
from tokenmill.settings import KvDtype

LayerCaches = Sequence[CacheSpec | None]
"""A spec for each layer. None where a layer keeps nothing, or reads another's KV."""

# Each block table takes some of the scheduler's time.
_MAX_TABLES = 24
# Blocks that a recurrent state sizes are a multiple of a cache line.
_ALIGNMENT_BYTES = 64


class FullGroup(msgspec.Struct, frozen=True, tag=True):
    """A block has room for only so many layers, so a group may need several block tables."""

    num_tables: int = 1

    def max_blocks(self, num_tokens: int, step_tokens: int) -> int:
        return self.num_tables * blocks_for(num_tokens)


class WindowGroup(msgspec.Struct, frozen=True, tag=True):
    num_tables: int
    window: int
    """The longest of its layers' windows."""

    def first_block(self, position: int) -> int:
        """The first entry of a block table that the token at `position` attends to."""
        return max(0, position + 1 - self.window) // BLOCK_SIZE

    def max_blocks(self, num_tokens: int, step_tokens: int) -> int:
        in_reach = blocks_for(self.window + step_tokens - 2) + 1
        return self.num_tables * min(blocks_for(num_tokens), in_reach)


class StateGroup(msgspec.Struct, frozen=True, tag=True):
    """All recurrent layers. Their blocks are not indexed by position, so they have no block table."""

    num_state_blocks: int
    """For a running request's state and log."""
    num_snapshot_blocks: int
    max_draft_tokens: int = 0
    """How many the log can take back."""

    @property
    def num_tables(self) -> int:
        return 0

    def max_blocks(self, num_tokens: int, step_tokens: int) -> int:
        return self.num_state_blocks


CacheGroup = FullGroup | WindowGroup | StateGroup


@dataclass(frozen=True)
class CacheConfig:
    groups: tuple[CacheGroup, ...] = (FullGroup(),)
    """At most one of each kind. A request's block tables are theirs, in this order."""

    @classmethod
    def of(
        cls,
        layers: LayerCaches,
        max_model_len: int,
        dtype: KvDtype = "float16",
        *,
        max_draft_tokens: int = 0,
        use_windows: bool = True,
    ) -> Self:
        """Without `use_windows`, windowed layers keep all their blocks, in one table with the full layers."""
        windows = [spec.window + spec.lag_tokens for spec in layers if isinstance(spec, SlidingWindowSpec)]
        window = max((size for size in windows if use_windows and size < max_model_len), default=0)
        num_full_tables, num_window_tables = _count_tables(*_attention_bytes(layers, dtype, window))

        groups: list[CacheGroup] = []
        if num_full_tables:
            groups.append(FullGroup(num_tables=num_full_tables))
        if num_window_tables:
            groups.append(WindowGroup(num_tables=num_window_tables, window=window))

        snapshot_bytes, state_bytes = _state_bytes(layers, max_draft_tokens)
        if state_bytes:
            _, block_bytes = _place_attention(cls(tuple(groups)), layers, dtype)
            block_bytes = block_bytes or snapshot_bytes
            state = StateGroup(
                num_state_blocks=math.ceil(state_bytes / block_bytes),
                num_snapshot_blocks=math.ceil(snapshot_bytes / block_bytes),
                max_draft_tokens=max_draft_tokens,
            )
            groups.append(state)
        return cls(tuple(groups))

    @property
    def num_tables(self) -> int:
        return sum(group.num_tables for group in self.groups)

    @property
    def full(self) -> FullGroup | None:
        return next((group for group in self.groups if isinstance(group, FullGroup)), None)

    @property
    def windowed(self) -> WindowGroup | None:
        return next((group for group in self.groups if isinstance(group, WindowGroup)), None)

    @property
    def state(self) -> StateGroup | None:
        return next((group for group in self.groups if isinstance(group, StateGroup)), None)

    @property
    def max_draft_tokens(self) -> int:
        """How many of a step's tokens the cache can take back."""
        return self.state.max_draft_tokens if self.state else MAX_DRAFT_TOKENS

    @property
    def min_blocks(self) -> int:
        """What the shortest request needs."""
        return self.max_blocks(1)

    @property
    def break_even_tokens(self) -> float:
        """The tokens whose full-attention KV takes as much memory as what a hit needs beside it."""
        num_blocks = 0
        if self.state:
            num_blocks += self.state.num_snapshot_blocks
        if self.windowed:
            num_blocks += self.windowed.num_tables * blocks_for(self.windowed.window)
        return BLOCK_SIZE * num_blocks / (self.full.num_tables if self.full else 1)

    def tables_of(self, group: CacheGroup) -> range:
        first = sum(earlier.num_tables for earlier in self.groups[: self.groups.index(group)])
        return range(first, first + group.num_tables)

    def max_blocks(self, num_tokens: int, step_tokens: int = 1) -> int:
        """The most blocks that a request needs at once. Snapshots only ever take blocks that are free."""
        return sum(group.max_blocks(num_tokens, step_tokens) for group in self.groups)

    def max_tokens(self, num_blocks: int, max_model_len: int, step_tokens: int) -> int:
        """The longest that one request can grow in so many blocks."""
        lengths = range(1, max_model_len + 1)
        return bisect.bisect_right(lengths, num_blocks, key=lambda length: self.max_blocks(length, step_tokens))


class StateBlocks(msgspec.Struct):
    """Where a chunk's recurrent state comes from and goes. A state runs on through a list of blocks."""

    read: list[int]
    """`write` to continue the request's own state; a snapshot taken at the chunk's start; or empty at position 0."""
    write: list[int]
    """The request's own. Its next chunk may start before this one's end, by as many tokens as may be drafted."""
    snapshots: Sequence[tuple[int, list[int]]] = ()
    """Positions in (start, end], each with blocks for the state after that many tokens."""


@dataclass(frozen=True)
class AttentionPlace:
    table: int
    """Which of a request's block tables has the layer's blocks."""
    index: int
    """Among the layers of that table, which lie end to end in a block."""
    offset_bytes: int


@dataclass(frozen=True)
class StatePlace:
    """Offsets run on through a list of blocks: byte `i` is in `blocks[i // block_bytes]`."""

    state_offset_bytes: int
    """Of the layer's state and then its log, in a request's own blocks."""
    snapshot_offset_bytes: int


@dataclass(frozen=True)
class CacheLayout:
    config: CacheConfig
    layers: tuple[CacheSpec | None, ...]
    block_bytes: int
    attention_places: dict[int, AttentionPlace]
    """By index into `layers`, as are the next."""
    state_places: dict[int, StatePlace]

    @classmethod
    def of(cls, config: CacheConfig, layers: LayerCaches, dtype: KvDtype = "float16") -> Self:
        """`layers` may be a rank's share of those that `config` was made for, or a draft model's."""
        attention_places, block_bytes = _place_attention(config, layers, dtype)
        state_places = {}
        for layer, spec in enumerate(layers):
            if isinstance(spec, RecurrentStateSpec):
                snapshot_offset, state_offset = _state_bytes(layers[:layer], config.max_draft_tokens)
                state_places[layer] = StatePlace(state_offset_bytes=state_offset, snapshot_offset_bytes=snapshot_offset)

        if state_places:
            # A rank may have more than its share of the recurrent layers, and then its blocks are larger.
            assert config.state is not None
            snapshot_bytes, state_bytes = _state_bytes(layers, config.max_draft_tokens)
            needed = max(state_bytes / config.state.num_state_blocks, snapshot_bytes / config.state.num_snapshot_blocks)
            if needed > block_bytes:
                block_bytes = math.ceil(needed / _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
        return cls(
            config=config,
            layers=tuple(layers),
            block_bytes=block_bytes,
            attention_places=attention_places,
            state_places=state_places,
        )


def _attention_bytes(layers: LayerCaches, dtype: KvDtype, window: int) -> tuple[dict[int, int], dict[int, int]]:
    """What each layer takes of a block: those of the full group, and those of the window group."""
    full = {}
    windowed = {}
    for layer, spec in enumerate(layers):
        if isinstance(spec, SlidingWindowSpec) and spec.window <= window:
            windowed[layer] = BLOCK_SIZE * spec.bytes_per_token(dtype)
        elif isinstance(spec, AttentionCacheSpec):
            full[layer] = BLOCK_SIZE * spec.bytes_per_token(dtype)
    return full, windowed


def _count_tables(full: dict[int, int], windowed: dict[int, int]) -> tuple[int, int]:
    """Of each group. Small blocks waste little space, and large ones need few tables."""
    if not windowed:
        return min(1, len(full)), 0
    largest = max((full | windowed).values())
    full_layers = sum(full.values()) / largest
    window_layers = sum(windowed.values()) / largest

    def tables(layers_per_block: int) -> tuple[int, int]:
        return math.ceil(full_layers / layers_per_block), math.ceil(window_layers / layers_per_block)

    def cost(layers_per_block: int) -> float:
        num_full, num_windowed = tables(layers_per_block)
        # Spare space wastes most in a full table, which grows with the context.
        memory = layers_per_block * (4 * num_full + num_windowed)
        return memory + (num_full + num_windowed) / 2

    total = math.ceil(full_layers + window_layers)
    return tables(min(range(math.ceil(total / _MAX_TABLES), total + 1), key=cost))


def _place_attention(config: CacheConfig, layers: LayerCaches, dtype: KvDtype) -> tuple[dict[int, AttentionPlace], int]:
    """Puts each layer in the emptiest table of its group. Also returns the bytes of the fullest table."""
    window = config.windowed.window if config.windowed else 0
    tables: list[list[int]] = [[] for _ in range(config.num_tables)]
    places = {}
    for group, sizes in zip((config.full, config.windowed), _attention_bytes(layers, dtype, window), strict=True):
        for layer, layer_bytes in sizes.items():
            assert group is not None
            table = min(config.tables_of(group), key=lambda table: sum(tables[table]))
            places[layer] = AttentionPlace(table=table, index=len(tables[table]), offset_bytes=sum(tables[table]))
            tables[table].append(layer_bytes)
    return places, max(map(sum, tables), default=0)


def _state_bytes(layers: LayerCaches, max_draft_tokens: int) -> tuple[int, int]:
    """Of a snapshot, and of a running request's states and logs."""
    states = [spec for spec in layers if isinstance(spec, RecurrentStateSpec)]
    return sum(spec.state_bytes for spec in states), sum(spec.running_bytes(max_draft_tokens) for spec in states)
