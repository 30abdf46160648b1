"""Each kernel in plain PyTorch: the reference for `fused`, which has the same functions, and its fallback.

Large temporaries are computed in pieces, so that a memory plan made for the Triton kernels holds for these too.
"""

import torch
from torch import Tensor

from tokenmill.backends.ops import MoEWeights, UngatedActivation, Update
from tokenmill.backends.torch.batch import Batch
from tokenmill.backends.torch.cache import PagedAttention
from tokenmill.backends.torch.weights import FP8, FP8_MAX, GROUP, Matrix, Norm
from tokenmill.kv.spec import BLOCK_SIZE
from tokenmill.models.spec import Activation
from tokenmill.stored import MXFP4_LEVELS

# Queries and keys that are scored at once.
_QUERIES = 64
_KEYS = 4096
# Numbers that are widened to float32 at once: 64 MiB.
_WIDENED = 1 << 24
# Logits that are sorted at once. Each takes about ten temporaries of 8 bytes.
_SORTED = 1 << 21


def tile_tokens(group: int, head_size: int, dtype: torch.dtype) -> int:
    return _QUERIES


def _normed(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon) * weight


def norm(x: Tensor, norm: Norm) -> Tensor:
    heads = x.float().reshape(-1, len(norm.weight))
    return _normed(heads, norm.weight, norm.epsilon).view(x.shape).to(x.dtype)


def activate_ungated(x: Tensor, form: UngatedActivation) -> Tensor:
    wide = x.float()
    square = wide.square().clamp(max=49)
    exponent = wide * (form.slope + square * (form.cubic + square * form.quintic))
    return (wide * exponent.sigmoid()).to(x.dtype)


def add_to_residual(x: Tensor, residual: Tensor, update: Update[Norm]) -> None:
    wide = x.float()
    if update.norm:
        wide = _normed(wide, update.norm.weight, update.norm.epsilon)
    residual += wide * update.scale
    if update.sum_scale != 1:
        residual *= update.sum_scale


def add_norm(x: Tensor, residual: Tensor, norm: Norm, update: Update[Norm]) -> Tensor:
    add_to_residual(x, residual, update)
    return _normed(residual, norm.weight, norm.epsilon).to(x.dtype)


def dense(x: Tensor, weight: Tensor, bias: Tensor | None, exact: bool) -> Tensor:
    if not exact or x.dtype == torch.float32:
        return torch.nn.functional.linear(x, weight, bias)
    if x.is_cuda:
        out = torch.mm(x, weight.T, out_dtype=torch.float32)
    else:
        out = torch.mm(x, weight.T).float()
    if bias is not None:
        out += bias
    return out


def linear(x: Tensor, matrix: Matrix, copy: int = 0) -> Tensor:
    def product(outputs: slice) -> Tensor:
        weight = _widened(matrix, copy, outputs).to(x.dtype)
        bias = None if matrix.bias is None else matrix.bias[copy, outputs].to(x.dtype)
        return dense(x, weight, bias, matrix.exact)

    if matrix.values.dtype == x.dtype:
        return product(slice(None))
    return torch.cat([product(outputs) for outputs in _pieces(matrix.outputs, _WIDENED // matrix.columns)], 1)


def _pieces(count: int, most: int) -> list[slice]:
    size = max(1, most)
    return [slice(start, start + size) for start in range(0, count, size)]


def _widened(matrix: Matrix, copy: int, outputs: slice) -> Tensor:
    if matrix.scales is None:
        return matrix.values[copy, outputs]
    if matrix.form == "fp8":
        return matrix.values[copy, outputs].float() * matrix.scales[copy, outputs, None]
    spans = torch.unflatten(matrix.values[copy, :, outputs], 0, (-1, GROUP))
    codes = torch.stack([spans & 15, spans >> 4], 1).flatten(0, 1)
    if matrix.zeros is None:
        levels = torch.tensor(MXFP4_LEVELS, device=codes.device)[codes.long()]
    else:
        levels = codes.float() - matrix.zeros[copy, :, None, outputs]
    return (levels * matrix.scales[copy, :, None, outputs]).flatten(0, 1)[: matrix.columns].T


def activate(both: Tensor, form: Activation) -> Tensor:
    out = both.new_empty(len(both), both.shape[1] // 2)
    for rows in _pieces(len(both), _WIDENED // both.shape[1]):
        out[rows] = _activated(both[rows], form)
    return out


def _activated(both: Tensor, form: Activation) -> Tensor:
    gate, up = both.float().chunk(2, -1)
    gate = gate.clamp(max=form.limit)
    up = up.clamp(-form.limit, form.limit)
    return gate * torch.sigmoid(gate * (form.slope + form.cubic * gate * gate)) * (up + form.shift)


def route(scores: Tensor, moe: MoEWeights[Matrix], scales: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Each row's experts, and their weights."""
    best, chosen = scores.topk(moe.active)
    rivals = best if moe.normalized else scores
    weights = (best - rivals.logsumexp(1, keepdim=True)).exp()
    if scales is not None:
        weights *= scales[chosen]
    return chosen, weights


def experts(x: Tensor, moe: MoEWeights[Matrix], scores: Tensor | None = None, scales: Tensor | None = None) -> Tensor:
    """`scores` take the place of the router's. `scales` are `moe.expert_scales`, on the device."""
    if scores is None:
        scores = linear(x, moe.router).float()
    chosen, weights = route(scores, moe, scales)
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in chosen.unique().tolist():  # type: ignore[no-untyped-call]
        rows, ranks = torch.where(chosen == expert)
        inner = activate(linear(x[rows], moe.gate_up, expert), moe.gate_up.activation)
        out[rows] += linear(inner, moe.down, expert) * weights[rows, ranks, None]
    return out.to(x.dtype)


def rope_and_store(qkv: Tensor, angles: Tensor, layer: PagedAttention, batch: Batch) -> Tensor:
    _, kv_heads, _, size = layer.keys.shape
    queries, keys, values = (
        qkv.float().view(len(qkv), -1, size).tensor_split([layer.query_heads, layer.query_heads + kv_heads], 1)
    )
    cos, sin = angles[:, None].tensor_split(2, -1)
    half = angles.shape[1] // 2

    def rotate(x: Tensor, kind: int) -> Tensor:
        if layer.norms:
            x = _normed(x, layer.norms.weight[kind], layer.norms.epsilon)
        a, b, rest = x.tensor_split([half, 2 * half], -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1)

    queries = rotate(queries, 0).to(qkv.dtype)
    if not layer.stores_kv:
        return queries
    if layer.k_equals_v:
        values = keys
    if layer.value_norm:
        values = _normed(values, layer.value_norm.weight, layer.value_norm.epsilon)
    real = batch.stores >= 0
    blocks = batch.blocks[batch.stores[real] + layer.table]
    slots = batch.positions[real] % BLOCK_SIZE
    # An overflow must reach the logits, where it is reported, so it is stored as a NaN key: every token that attends to
    # it then gives NaN. Values stay finite, or a masked zero weight would spread NaN to the prefix, which others share.
    keys = rotate(keys, 1)
    keys = keys.where(keys.isfinite() & values.isfinite(), torch.nan)
    values = values.where(values.isfinite(), 0)
    for cache, new in ((layer.keys, keys), (layer.values, values)):
        limit = FP8_MAX if cache.dtype == FP8 else torch.finfo(cache.dtype).max
        narrow = new[real].clamp(-limit, limit).to(cache.dtype)
        # Some devices cannot index FP8.
        cache.view(torch.uint8)[blocks, :, slots] = narrow.view(torch.uint8)
    return queries


def attend(queries: Tensor, layer: PagedAttention, batch: Batch) -> Tensor:
    out = torch.empty_like(queries)
    for first, count, start, offset in torch.cat([batch.singles, batch.tiles]).tolist():
        rows = slice(first, first + count)
        ends = torch.arange(start + 1, start + 1 + count, device=queries.device)
        if layer.bidirectional_images:
            assert batch.visible_ends is not None
            ends = batch.visible_ends[rows]
        out[rows] = _attended(queries[rows].float(), start, ends, batch.blocks[offset:], layer)
    return out.flatten(1)


def _attended(queries: Tensor, start: int, ends: Tensor, block_table: Tensor, layer: PagedAttention) -> Tensor:
    """For one sequence's tokens from position `start`, whose contexts stop at `ends`.

    Each span of keys has its own softmax, and those are merged.
    """
    kv_heads = layer.keys.shape[1]
    end = int(ends[-1]) if layer.bidirectional_images else start + len(queries)
    grouped = torch.unflatten(queries, 1, (kv_heads, -1))
    positions = torch.arange(start, start + len(queries), device=queries.device)
    totals = []
    results = []
    for first in range(max(0, start + 1 - layer.window), end, _KEYS):
        seen = torch.arange(first, min(first + _KEYS, end), device=queries.device)
        blocks = block_table[seen // BLOCK_SIZE * layer.tables + layer.table]
        slots = seen % BLOCK_SIZE
        keys, values = (x.view(torch.uint8)[blocks, :, slots].view(x.dtype).float() for x in (layer.keys, layer.values))
        age = positions[:, None] - seen
        scores = torch.einsum("qhgd,thd->hgqt", grouped, keys) * layer.scale
        # Finite, so that a span which a token cannot see gets no share instead of NaN.
        scores = scores.masked_fill((seen >= ends[:, None]) | (age >= layer.window), -1e30)
        totals.append(scores.logsumexp(-1, keepdim=True))
        results.append(torch.einsum("hgqt,thd->hgqd", scores.softmax(-1), values))
    if layer.sinks is not None:
        totals.append(layer.sinks.view(kv_heads, -1, 1, 1).expand_as(totals[0]))
    shares = torch.stack(totals).softmax(0)[: len(results)]
    return (torch.stack(results) * shares).sum(0).flatten(0, 1).transpose(0, 1)


def draw(logits: Tensor, floats: Tensor, integers: Tensor, limits: Tensor) -> Tensor:
    """Each row has its temperature, top_p and min_p, and its noise's key and top_k. Gives -1 if all is banned."""
    pieces = _pieces(len(logits), _SORTED // logits.shape[1])
    return torch.cat([_drawn(logits[rows], floats[rows], integers[rows]) for rows in pieces])


def _drawn(logits: Tensor, floats: Tensor, integers: Tensor) -> Tensor:
    temperature, top_p, min_p = floats.T[..., None]
    key, top_k = integers.T[..., None]
    values, tokens = logits.sort(dim=1, descending=True, stable=True)
    scaled = (values - values[:, :1]).double() / temperature.clamp(min=1e-30)
    rank = torch.arange(logits.shape[1], device=logits.device)
    weights = scaled.exp()
    weights *= (weights >= min_p) & ((rank < top_k) | (top_k == 0)) & ((rank == 0) | (temperature > 0))
    kept = (weights > 0) & ((weights.cumsum(1) - weights < top_p * weights.sum(1, keepdim=True)) | (rank == 0))
    uniform = (_shifted(_mix(key, tokens), 12).double() + 0.5) / 2**52
    scores = (scaled - (-torch.log1p(-uniform)).log()).masked_fill(~kept, -torch.inf)
    return tokens.gather(1, scores.argmax(1, keepdim=True))[:, 0].masked_fill(~kept[:, 0], -1)


def _shifted(x: Tensor, bits: int) -> Tensor:
    """As if unsigned."""
    return x >> bits & (1 << 64 - bits) - 1


def _mix(key: Tensor, values: Tensor) -> Tensor:
    x = key + (values + 1) * (0x9E3779B97F4A7C15 - 2**64)
    x = (x ^ _shifted(x, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    x = (x ^ _shifted(x, 27)) * (0x94D049BB133111EB - 2**64)
    return x ^ _shifted(x, 31)
