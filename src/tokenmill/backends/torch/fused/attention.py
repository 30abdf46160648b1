"""Paged attention. All the query heads of a KV head, and a tile of a prompt's tokens, share one pass over the cache."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.backends.torch.batch import Batch
from tokenmill.backends.torch.cache import PagedAttention
from tokenmill.kv.spec import BLOCK_SIZE

_LOG2_E = tl.constexpr(math.log2(math.e))
# Finite, so that a row which has seen nothing yet subtracts no infinities.
_LOWEST = tl.constexpr(-1e30)
# About twice the multiprocessors of a large GPU.
_ENOUGH_PROGRAMS = 256
# Even a full step is split a little, so that one long context among short ones does not hold it up.
_FEWEST_SPLITS = 4
_MOST_SPLITS = 64


@triton.jit
def _share(sums: tl.tensor, tops: tl.tensor, sinks: tl.tensor, head: tl.tensor) -> tl.tensor:
    """What the weighted values are to be divided by."""
    if sinks is not None:
        sums += tl.exp2(tl.minimum(tl.load(sinks + head) * _LOG2_E - tops, 100.0))
    return sums


@triton.jit(do_not_specialize=["table", "window", "shortest"])
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    sinks: tl.tensor,
    visible_ends: tl.tensor,
    items: tl.tensor,
    blocks: tl.tensor,
    out: tl.tensor,
    totals: tl.tensor,
    table: tl.tensor,
    window: tl.tensor,
    shortest: tl.tensor,
    scale: float,
    TABLES: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """With `totals`, items are single tokens, and `out` gets each split's own result to be merged.

    Otherwise a split is as many of an item's tokens as there are rows for.
    """
    item = tl.program_id(0)
    kv_head = tl.program_id(1)
    split = tl.program_id(2)
    first_row = tl.load(items + 4 * item)
    count = tl.load(items + 4 * item + 1)
    first_position = tl.load(items + 4 * item + 2)
    if totals is None:
        skipped = split * (ROWS // GROUP)
        first_row += skipped
        first_position += skipped
        count = tl.minimum(count - skipped, ROWS // GROUP)
    own_blocks = blocks + tl.load(items + 4 * item + 3) + table
    token = tl.arange(0, ROWS) // GROUP
    head = kv_head * GROUP + tl.arange(0, ROWS) % GROUP
    d = tl.arange(0, PADDED)[None, :]
    position = (first_position + token)[:, None]
    inside = (token < count)[:, None] & (d < SIZE)
    place = ((first_row + token).to(tl.int64) * KV_HEADS * GROUP + head)[:, None] * SIZE + d

    start = tl.maximum(first_position + 1 - window, 0)
    end = tl.where(count > 0, first_position + count, 0)
    own_end = position + 1
    if visible_ends is not None:
        ends = tl.load(visible_ends + first_row + token, token < count, 0)
        end = tl.max(ends)
        own_end = ends[:, None]
    if totals is not None:
        length = tl.maximum(shortest, tl.cdiv(tl.cdiv(end - start, tl.num_programs(2)), COLUMNS) * COLUMNS)
        start += split * length
        end = tl.minimum(end, start + length)
    query = tl.load(queries + place, inside, 0)
    tops = tl.full([ROWS], _LOWEST, tl.float32)
    sums = tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, PADDED], tl.float32)
    for first in range(start, end, COLUMNS):
        seen = first + tl.arange(0, COLUMNS)
        # Past the end, the last token is read again and masked.
        held = tl.minimum(seen, end - 1)
        block = tl.load(own_blocks + held // BLOCK * TABLES).to(tl.int64)
        at = (block * BLOCK_STRIDE + (kv_head * BLOCK + held % BLOCK) * SIZE)[:, None] + d
        if SIZE == PADDED:
            key = tl.load(keys + at)
            value = tl.load(values + at)
        else:
            key = tl.load(keys + at, d < SIZE, 0.0)
            value = tl.load(values + at, d < SIZE, 0.0)
        scores = tl.dot(query, tl.trans(key.to(query.dtype)), input_precision="ieee") * (scale * _LOG2_E)
        visible = (seen[None, :] < own_end) & (seen[None, :] > position - window)
        scores = tl.where(visible, scores, -float("inf"))
        highest = tl.maximum(tops, tl.max(scores, 1))
        weights = tl.exp2(scores - highest[:, None])
        kept = tl.exp2(tops - highest)
        tops = highest
        sums = sums * kept + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(query.dtype), value.to(query.dtype), mixed * kept[:, None], input_precision="ieee")

    # Unlike maximum, this lets a NaN through to where it is reported.
    sums = tl.where(sums < 1e-30, 1e-30, sums)
    if totals is None:
        tl.store(out + place, mixed / _share(sums, tops, sinks, head)[:, None], inside)
    else:
        part = (item.to(tl.int64) * KV_HEADS * GROUP + head) * tl.num_programs(2) + split
        tl.store(totals + part, tops + tl.log2(sums), token < count)
        tl.store(out + part[:, None] * SIZE + d, mixed / sums[:, None], inside & (start + token < end)[:, None])


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts: tl.tensor,
    totals: tl.tensor,
    sinks: tl.tensor,
    items: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    item = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    heads = tl.num_programs(1)
    part = (item * heads + head) * splits + tl.arange(0, SPLITS)
    d = tl.arange(0, PADDED)
    total = tl.load(totals + part, tl.arange(0, SPLITS) < splits, _LOWEST)
    top = tl.max(total)
    weights = tl.exp2(total - top)
    mixed = tl.load(parts + part[:, None] * SIZE + d[None, :], (weights > 0)[:, None] & (d < SIZE)[None, :], 0)
    merged = tl.sum(mixed * weights[:, None], 0) / _share(tl.sum(weights), top, sinks, head)
    tl.store(out + (tl.load(items + 4 * item).to(tl.int64) * heads + head) * SIZE + d, merged, d < SIZE)


def _tile(group: int, head_size: int, dtype: torch.dtype) -> tuple[int, int]:
    """Rows of queries and columns of keys, within the 99 KiB of shared memory that smaller GPUs have."""
    row_bytes = triton.next_power_of_2(head_size) * dtype.itemsize
    rows = max(triton.next_power_of_2(group), min(128, 32_768 // row_bytes), 16)
    columns = max(16, min(64, 16_384 // row_bytes))
    return rows, columns


def tile_tokens(group: int, head_size: int, dtype: torch.dtype) -> int:
    return _tile(group, head_size, dtype)[0] // group


def attend(queries: Tensor, layer: PagedAttention, batch: Batch) -> Tensor:
    _, heads, size = queries.shape
    kv_heads = layer.keys.shape[1]
    out = torch.empty_like(queries)
    group = heads // kv_heads
    padded = triton.next_power_of_2(size)
    rows, columns = _tile(group, size, queries.dtype)
    inputs = queries, layer.keys, layer.values, layer.sinks, batch.visible_ends if layer.bidirectional_images else None
    sizes = float(layer.scale), layer.tables, kv_heads, group, size, padded, BLOCK_SIZE, layer.keys.stride(0)
    count = len(batch.tiles)
    if count:
        rest = batch.tiles, batch.blocks, out, None, layer.table, layer.window, 0
        splits = triton.cdiv(batch.tile_tokens, rows // group)
        _attend[count, kv_heads, splits](
            *inputs, *rest, *sizes, rows, columns, num_warps=8 if rows > 64 else 4, num_stages=2
        )
    count = len(batch.singles)
    if count:
        wanted = triton.cdiv(_ENOUGH_PROGRAMS, count * kv_heads)
        splits = min(max(wanted, _FEWEST_SPLITS), _MOST_SPLITS)
        shortest = columns if wanted > 1 else 1024
        totals = queries.new_empty(count, heads, splits, dtype=torch.float32)
        parts = totals.new_empty(count, heads, splits, size)
        split = batch.singles, batch.blocks, parts, totals, layer.table, layer.window, shortest
        _attend[count, kv_heads, splits](*inputs, *split, *sizes, max(16, triton.next_power_of_2(group)), columns)
        # The merge is compiled for two sizes only.
        most = _MOST_SPLITS
        warps = 4
        if splits == _FEWEST_SPLITS:
            most = _FEWEST_SPLITS
            warps = 1
        _merge[count, heads](
            parts, totals, layer.sinks, batch.singles, out, splits, size, padded, most, num_warps=warps
        )
    return out.flatten(1)
