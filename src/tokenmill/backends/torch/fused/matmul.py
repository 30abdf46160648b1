"""Products with four-bit weights, and with experts in any form. PyTorch does the plain ones."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.backends.ops import MoEWeights
from tokenmill.backends.torch import plain
from tokenmill.backends.torch.forms import SPAN
from tokenmill.backends.torch.fused.rows import activate, to_fp8
from tokenmill.backends.torch.weights import Matrix

_GROUP = tl.constexpr(SPAN // 2)
_ENOUGH_PROGRAMS = 512
_MOST_SPLITS = 8


@triton.jit
def _levels(codes: tl.tensor, zeros: tl.tensor, at: tl.tensor) -> tl.tensor:
    if zeros is not None:
        levels = codes.to(tl.int32) - tl.load(zeros + at).to(tl.int32)[None, :]
    else:
        # Four-bit floats, doubled: 0, 1, 2, 3, 4, 6, 8 and 12.
        size = codes.to(tl.int32) & 7
        size = tl.where(size < 4, size, (2 + (size & 1)) << tl.maximum((size >> 1) - 1, 0))
        levels = tl.where(codes > 7, -size, size)
    return levels.to(tl.float32)


@triton.jit(do_not_specialize=["rows", "capacity"])
def _multiply(
    xs: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    counts: tl.tensor,
    lists: tl.tensor,
    shares: tl.tensor,
    rows: tl.tensor,
    capacity: tl.tensor,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    FOUR_BITS: tl.constexpr,
    EXPERTS: tl.constexpr,
    SHARERS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """With `counts`, each expert multiplies the rows in its list, and `SHARERS` rows of `out` have one row of `xs`.

    The grid's third dimension splits the columns, and `out` has a layer for each split.
    """
    tile = tl.program_id(0)
    copy = tl.zeros([], tl.int64)
    if counts is None:
        row = tile * HEIGHT + tl.arange(0, HEIGHT)
        real = row < rows
        row = tl.where(real, row, 0)
    else:
        held = tl.load(counts + tl.arange(0, EXPERTS))
        tiles = tl.cdiv(held, HEIGHT)
        before = tl.cumsum(tiles, 0) <= tile
        if tile >= tl.sum(tiles):
            return
        copy = tl.sum(before.to(tl.int64))
        slot = (tile - tl.sum(tl.where(before, tiles, 0))) * HEIGHT + tl.arange(0, HEIGHT)
        real = slot < tl.load(counts + copy)
        row = tl.load(lists + copy * capacity + slot, real, 0)
    output = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    split = tl.program_id(2)
    # Past the end, the last output is computed again and not stored.
    own = output if OUTPUTS % WIDTH == 0 else tl.minimum(output, OUTPUTS - 1)
    inputs = xs + (row // SHARERS).to(tl.int64)[:, None] * COLUMNS
    SPANS: tl.constexpr = (COLUMNS + 2 * _GROUP - 1) // (2 * _GROUP)
    length = tl.cdiv(SPANS, tl.num_programs(2))
    sums = tl.zeros([HEIGHT, WIDTH], tl.float32)
    for span in range(split * length, tl.minimum(SPANS, (split + 1) * length)):
        if FOUR_BITS:
            first = copy * SPANS + span
            packed = tl.load(values + (first * _GROUP + tl.arange(0, _GROUP))[:, None] * OUTPUTS + own[None, :])
            for half in tl.static_range(2):
                column = (tl.arange(0, _GROUP) + (2 * span + half) * _GROUP)[None, :]
                x = tl.load(inputs + column, column < COLUMNS, 0)
                at = (2 * first + half) * OUTPUTS + own
                weights = _levels(packed >> 4 * half & 15, zeros, at) * tl.load(scales + at).to(tl.float32)[None, :]
                sums = tl.dot(x, weights.to(x.dtype), sums, input_precision="ieee")
        else:
            column = (tl.arange(0, 2 * _GROUP) + span * 2 * _GROUP)[None, :]
            x = tl.load(inputs + column, column < COLUMNS, 0)
            weights = tl.load(values + (copy * OUTPUTS + own)[:, None] * COLUMNS + column, column < COLUMNS, 0.0)
            sums = tl.dot(x, tl.trans(weights.to(x.dtype)), sums, input_precision="ieee")
    if not FOUR_BITS and scales is not None:
        sums *= tl.load(scales + copy * OUTPUTS + own)[None, :]
    if bias is not None:
        sums += tl.where(split == 0, tl.load(bias + copy * OUTPUTS + own).to(tl.float32), 0.0)[None, :]
    if shares is not None:
        sums *= tl.load(shares + row)[:, None]
    place = (split * rows + row).to(tl.int64)[:, None] * OUTPUTS + output[None, :]
    tl.store(out + place, sums, real[:, None] & (output < OUTPUTS)[None, :])


def _tile(rows: int, dtype: torch.dtype) -> tuple[int, int]:
    """Its height and width."""
    if rows <= 32 or dtype == torch.float32:
        return 16, 64
    return 64, 128


def linear(x: Tensor, matrix: Matrix) -> Tensor:
    if matrix.scales is None:
        return plain.linear(x, matrix)
    if matrix.form == "fp8":
        narrow, scales = to_fp8(x)
        out = torch._scaled_mm(narrow, matrix.values[0].T, scales, matrix.scales, out_dtype=torch.bfloat16).to(x.dtype)
        if matrix.bias is not None:
            out = out + matrix.bias
        return out
    height, width = _tile(len(x), x.dtype)
    grid = triton.cdiv(len(x), height), triton.cdiv(matrix.outputs, width)
    splits = max(1, min(_MOST_SPLITS, _ENOUGH_PROGRAMS // (grid[0] * grid[1])))
    out = x.new_empty(splits, len(x), matrix.outputs, dtype=torch.float32 if splits > 1 else x.dtype)
    tensors = x, matrix.values, matrix.scales, matrix.zeros, matrix.bias, out, None, None, None
    _multiply[(*grid, splits)](*tensors, len(x), 0, matrix.outputs, matrix.columns, True, 1, 1, height, width)
    if splits == 1:
        return out[0]
    return out.sum(0).to(x.dtype)


@triton.jit(do_not_specialize=["capacity"])
def _route(
    all_scores: tl.tensor,
    scales: tl.tensor,
    counts: tl.tensor,
    lists: tl.tensor,
    shares: tl.tensor,
    capacity: tl.tensor,
    EXPERTS: tl.constexpr,
    PADDED: tl.constexpr,
    ACTIVE: tl.constexpr,
    NORMALIZED: tl.constexpr,
) -> None:
    """Lists fill in any order, which changes no row's result."""
    token = tl.program_id(0)
    expert = tl.arange(0, PADDED)
    scores = tl.load(all_scores + token * EXPERTS + expert, expert < EXPERTS, -float("inf")).to(tl.float32)
    weights = tl.exp(scores - tl.max(scores))
    # Even scores that are not numbers must choose distinct experts, or a list would overflow.
    left = tl.where(expert < EXPERTS, tl.where(scores > -1e38, scores, -1e38), -float("inf"))
    rank = tl.full([PADDED], ACTIVE, tl.int32)
    for place in tl.static_range(ACTIVE):
        best = expert == tl.argmax(left, 0)
        rank = tl.where(best, place, rank)
        left = tl.where(best, -float("inf"), left)
    chosen = rank < ACTIVE
    row = token * ACTIVE + rank
    weights /= tl.sum(tl.where(chosen, weights, 0.0) if NORMALIZED else weights)
    if scales is not None:
        weights *= tl.load(scales + expert, chosen, 0)
    tl.store(shares + row, weights, chosen)
    tl.store(lists + expert * capacity + tl.atomic_add(counts + expert, 1, chosen), row, chosen)


def experts(x: Tensor, moe: MoEWeights[Matrix], scores: Tensor | None = None, scales: Tensor | None = None) -> Tensor:
    if scores is None:
        scores = plain.linear(x, moe.router)
    active = moe.active
    tokens, count = scores.shape
    rows = tokens * active
    padded = triton.next_power_of_2(count)
    counts = x.new_zeros(padded, dtype=torch.int32)
    lists = x.new_empty(padded, tokens, dtype=torch.int32)
    shares = x.new_empty(rows, dtype=torch.float32)
    _route[(tokens,)](scores, scales, counts, lists, shares, tokens, count, padded, active, moe.normalized, num_warps=1)
    height, width = _tile(rows // count, x.dtype)

    def multiply(inputs: Tensor, matrix: Matrix, sharers: int, weights: Tensor | None) -> Tensor:
        out = inputs.new_empty(rows, matrix.outputs)
        tensors = inputs, matrix.values, matrix.scales, matrix.zeros, matrix.bias, out, counts, lists, weights
        sizes = matrix.outputs, matrix.columns, matrix.form in ("int4", "mxfp4"), padded, sharers, height, width
        # However the rows fall, each expert has at most one tile that is not full.
        grid = min(rows, rows // height + count), triton.cdiv(matrix.outputs, width), 1
        _multiply[grid](*tensors, rows, tokens, *sizes)
        return out

    inner = activate(multiply(x, moe.gate_up, active, None), moe.gate_up.activation)
    return multiply(inner, moe.down, 1, shares).view(tokens, active, -1).sum(1)
