"""Kernels on each token's row alone."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.backends.ops import Update
from tokenmill.backends.torch.batch import Batch
from tokenmill.backends.torch.cache import PagedAttention
from tokenmill.backends.torch.weights import FP8, FP8_MAX, Norm
from tokenmill.kv.spec import BLOCK_SIZE
from tokenmill.models.spec import Activation

_HEADS = 8
_COLUMNS = 1024


@triton.jit
def _add_norm(
    xs: tl.tensor,
    residuals: tl.tensor,
    first: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    scale: float,
    sum_scale: float,
    first_epsilon: float,
    epsilon: float,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    column = tl.arange(0, PADDED)
    inside = column < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + column
    x = tl.load(xs + at, inside, 0).to(tl.float32)
    gains = tl.load(weight + column, inside, 0)
    if first is not None:
        x *= tl.rsqrt(tl.sum(x * x) / WIDTH + first_epsilon) * tl.load(first + column, inside, 0)
    x = (tl.load(residuals + at, inside, 0) + x * scale) * sum_scale
    tl.store(out + at, x * tl.rsqrt(tl.sum(x * x) / WIDTH + epsilon) * gains, inside)
    # After the sum, by when every warp has read the old residual.
    tl.store(residuals + at, x, inside)


def _unpacked(norm: Norm | None) -> tuple[Tensor | None, float]:
    if norm is None:
        return None, 0.0
    return norm.weight, norm.epsilon


def add_norm(x: Tensor, residual: Tensor, norm: Norm, update: Update[Norm]) -> Tensor:
    out = torch.empty_like(x)
    first_gains, first_epsilon = _unpacked(update.norm)
    padded = triton.next_power_of_2(x.shape[1])
    tensors = x, residual, first_gains, norm.weight, out
    numbers = float(update.scale), float(update.sum_scale), first_epsilon, norm.epsilon
    _add_norm[(len(x),)](*tensors, *numbers, x.shape[1], padded, num_warps=min(16, max(4, padded // 512)))
    return out


@triton.jit
def _activate(
    both: tl.tensor,
    out: tl.tensor,
    slope: float,
    cubic: float,
    limit: float,
    shift: float,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = column < WIDTH
    gate = tl.load(both + 2 * row * WIDTH + column, inside, 0).to(tl.float32)
    up = tl.load(both + (2 * row + 1) * WIDTH + column, inside, 0).to(tl.float32)
    # Unlike minimum and maximum, these let a NaN through to where it is reported.
    gate = tl.where(gate > limit, limit, gate)
    up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    opening = 1 / (1 + tl.exp(tl.minimum(-gate * (slope + cubic * gate * gate), 80.0)))
    tl.store(out + row * WIDTH + column, gate * opening * (up + shift), inside)


def activate(both: Tensor, form: Activation) -> Tensor:
    width = both.shape[1] // 2
    out = both.new_empty(len(both), width)
    numbers = map(float, (form.slope, form.cubic, min(form.limit, 1e38), form.shift))
    _activate[len(both), triton.cdiv(width, _COLUMNS)](both, out, *numbers, width, _COLUMNS)
    return out


@triton.jit
def _to_fp8(
    xs: tl.tensor, out: tl.tensor, scales: tl.tensor, LIMIT: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr
) -> None:
    column = tl.arange(0, PADDED)
    inside = column < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + column
    x = tl.load(xs + at, inside, 0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(x)), 1e-20) / LIMIT
    tl.store(scales + tl.program_id(0), scale)
    tl.store(out + at, x / scale, inside)


def to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    out = torch.empty_like(x, dtype=FP8)
    scales = x.new_empty(len(x), 1, dtype=torch.float32)
    padded = triton.next_power_of_2(x.shape[1])
    _to_fp8[(len(x),)](x, out, scales, FP8_MAX, x.shape[1], padded, num_warps=min(16, max(4, padded // 512)))
    return out, scales


@triton.jit(do_not_specialize=["table"])
def _rope_and_store(
    qkv: tl.tensor,
    angles: tl.tensor,
    norms: tl.tensor,
    value_norm: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    stores: tl.tensor,
    blocks: tl.tensor,
    table: tl.tensor,
    epsilon: float,
    value_epsilon: float,
    QUERY_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    VALUES_AFTER: tl.constexpr,
    SIZE: tl.constexpr,
    HALF: tl.constexpr,
    LIMIT: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """In `qkv`, a value lies `VALUES_AFTER` heads after its key: `KV_HEADS`, or 0 if the two are one."""
    row = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None]
    d = tl.arange(0, PADDED)[None, :]
    is_query = head < QUERY_HEADS
    is_value = head >= QUERY_HEADS + KV_HEADS
    inside = (head < QUERY_HEADS + 2 * KV_HEADS) & (d < SIZE)
    source = tl.where(is_value, head - KV_HEADS + VALUES_AFTER, head)
    start = qkv + (row * (QUERY_HEADS + KV_HEADS + VALUES_AFTER) + source) * SIZE
    partner = tl.where(d < HALF, d + HALF, d - HALF)
    given = tl.load(start + d, inside, 0).to(tl.float32)
    x = given
    other = tl.load(start + partner, inside, 0).to(tl.float32)
    if norms is not None:
        inverse = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / SIZE + epsilon)
        gains = norms + tl.where(is_query, 0, SIZE)
        x *= inverse * tl.load(gains + d, inside, 0)
        other *= inverse * tl.load(gains + partner, inside, 0)
    if HALF > 0:
        pair = angles + row * 2 * HALF + tl.where(d < HALF, d, d - HALF)
        cos = tl.load(pair, d < 2 * HALF, 1)
        sin = tl.load(pair + HALF, d < 2 * HALF, 0)
        x = x * cos + other * tl.where(d < HALF, -sin, sin)
    tl.store(queries + (row * QUERY_HEADS + head) * SIZE + d, x, inside & is_query)

    entry = tl.load(stores + row)
    if entry >= 0:
        block = tl.load(blocks + entry + table).to(tl.int64)
        own = head - QUERY_HEADS - tl.where(is_value, KV_HEADS, 0)
        at = block * BLOCK_STRIDE + (own * BLOCK + tl.load(positions + row) % BLOCK) * SIZE + d
        is_key = inside & ~is_query & ~is_value
        if value_norm is not None:
            given *= tl.rsqrt(tl.sum(given * given, 1, keep_dims=True) / SIZE + value_epsilon)
            given *= tl.load(value_norm + d, d < SIZE, 0)
        x = tl.where(is_value, given, x)
        # An overflow is stored as a NaN key and a finite value. `plain.rope_and_store` says why.
        own_value = tl.load(start + VALUES_AFTER * SIZE + d, is_key, 0).to(tl.float32)
        is_finite = (tl.abs(x) < float("inf")) & (tl.abs(own_value) < float("inf"))
        x = tl.minimum(tl.maximum(x, -LIMIT), LIMIT)
        tl.store(keys + at, tl.where(is_finite, x, float("nan")), is_key)
        tl.store(values + at, tl.where(is_finite, x, 0.0), inside & is_value)


def rope_and_store(qkv: Tensor, angles: Tensor, layer: PagedAttention, batch: Batch) -> Tensor:
    _, kv_heads, _, size = layer.keys.shape
    half = angles.shape[1] // 2
    gains, epsilon = _unpacked(layer.norms)
    value_gains, value_epsilon = _unpacked(layer.value_norm)
    if not layer.stores_kv:
        kv_heads = 0
    queries = qkv.new_empty(len(qkv), layer.query_heads, size)
    tensors = qkv, angles if half else None, gains, value_gains, queries, layer.keys, layer.values
    places = batch.positions, batch.stores, batch.blocks, layer.table
    sizes = (
        layer.query_heads,
        kv_heads,
        0 if layer.k_equals_v else kv_heads,
        size,
        half,
        torch.finfo(layer.keys.dtype).max,
        BLOCK_SIZE,
        layer.keys.stride(0),
        _HEADS,
    )
    grid = len(qkv), triton.cdiv(layer.query_heads + 2 * kv_heads, _HEADS)
    _rope_and_store[grid](*tensors, *places, epsilon, value_epsilon, *sizes, triton.next_power_of_2(size))
    return queries
