"""Each kernel in plain PyTorch, for devices that have no Triton. `fused` has the same functions."""

import torch
from torch import Tensor

from tokenmill.backends.ops import Activation, Mixture, Update
from tokenmill.backends.torch.batch import Batch
from tokenmill.backends.torch.cache import Attending
from tokenmill.backends.torch.weights import FP8, FP8_MAX, GROUP, Matrix, Norm
from tokenmill.sizing.limits import BLOCK_SIZE
from tokenmill.stored import MXFP4_LEVELS

# Queries that are scored at once, which bounds the memory for their scores.
_QUERIES = 64


def tile_tokens(group: int, head_size: int, dtype: torch.dtype) -> int:
    return _QUERIES


def _normed(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon) * weight


def add_norm(x: Tensor, residual: Tensor, norm: Norm, update: Update) -> Tensor:
    wide, first = x.float(), update.norm
    residual += (_normed(wide, first.weight, first.epsilon) if first else wide) * update.scale
    return _normed(residual, norm.weight, norm.epsilon).to(x.dtype)


def dense(x: Tensor, weight: Tensor, bias: Tensor | None, exact: bool) -> Tensor:
    if not exact or x.dtype == torch.float32:
        return torch.nn.functional.linear(x, weight, bias)
    out = torch.mm(x, weight.T, out_dtype=torch.float32) if x.is_cuda else torch.mm(x, weight.T).float()
    return out if bias is None else out + bias


def linear(x: Tensor, matrix: Matrix, copy: int = 0) -> Tensor:
    weight = _widened(matrix, copy).to(x.dtype)
    return dense(x, weight, None if matrix.bias is None else matrix.bias[copy], matrix.exact)


def _widened(matrix: Matrix, copy: int) -> Tensor:
    values = matrix.values[copy]
    if matrix.scales is None:
        return values
    if matrix.form == "fp8":
        return values.float() * matrix.scales[copy, :, None]
    spans = values.view(-1, GROUP, matrix.outputs)
    codes = torch.stack([spans & 15, spans >> 4], 1).flatten(0, 1)
    if matrix.zeros is None:
        levels = torch.tensor(MXFP4_LEVELS, device=codes.device)[codes.long()]
    else:
        levels = codes.float() - matrix.zeros[copy, :, None]
    return (levels * matrix.scales[copy, :, None]).flatten(0, 1)[: matrix.columns].T


def activate(both: Tensor, form: Activation) -> Tensor:
    gate, up = both.float().chunk(2, -1)
    gate, up = gate.clamp(max=form.limit), up.clamp(-form.limit, form.limit)
    return (gate * torch.sigmoid(gate * (form.slope + form.cubic * gate * gate)) * (up + form.shift)).to(both.dtype)


def route(scores: Tensor, mixture: Mixture) -> tuple[Tensor, Tensor]:
    """Each row's experts, and their weights."""
    best, chosen = scores.topk(mixture.active)
    return chosen, (best - (best if mixture.normalized else scores).logsumexp(1, keepdim=True)).exp()


def experts(x: Tensor, mixture: Mixture, scores: Tensor | None = None) -> Tensor:
    """`scores` take the place of the router's."""
    chosen, weights = route(linear(x, mixture.router).float() if scores is None else scores, mixture)
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in chosen.unique().tolist():  # type: ignore[no-untyped-call]
        rows, ranks = torch.where(chosen == expert)
        inner = activate(linear(x[rows], mixture.gate_up, expert), mixture.gate_up.activation)
        out[rows] += linear(inner, mixture.down, expert) * weights[rows, ranks, None]
    return out.to(x.dtype)


def rope_and_store(qkv: Tensor, angles: Tensor, layer: Attending, batch: Batch) -> Tensor:
    _, kv_heads, _, size = layer.keys.shape
    queries, keys, values = qkv.float().view(len(qkv), -1, size).tensor_split([-2 * kv_heads, -kv_heads], 1)
    (cos, sin), half = angles[:, None].tensor_split(2, -1), angles.shape[1] // 2

    def rotate(x: Tensor, kind: int) -> Tensor:
        x = _normed(x, layer.norms.weight[kind], layer.norms.epsilon) if layer.norms else x
        a, b, rest = x.tensor_split([half, 2 * half], -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1)

    real = batch.stores >= 0
    blocks, slots = batch.blocks[batch.stores[real] + layer.table], batch.positions[real] % BLOCK_SIZE
    for cache, new in ((layer.keys, rotate(keys, 1)), (layer.values, values)):
        limit = FP8_MAX if cache.dtype == FP8 else torch.finfo(cache.dtype).max
        # An infinity in the cache would turn a masked zero weight into NaN, and some devices cannot index FP8.
        narrow = new[real].nan_to_num().clamp(-limit, limit).to(cache.dtype)
        cache.view(torch.uint8)[blocks, :, slots] = narrow.view(torch.uint8)
    return rotate(queries, 0).to(qkv.dtype)


def attend(queries: Tensor, layer: Attending, batch: Batch) -> Tensor:
    out, kv_heads = torch.empty_like(queries), layer.keys.shape[1]
    for first, count, start, offset in torch.cat([batch.singles, batch.tiles]).tolist():
        seen = torch.arange(max(0, start + 1 - layer.window), start + count, device=queries.device)
        blocks, slots = batch.blocks[offset + seen // BLOCK_SIZE * layer.tables + layer.table], seen % BLOCK_SIZE
        keys, values = (x.view(torch.uint8)[blocks, :, slots].view(x.dtype).float() for x in (layer.keys, layer.values))
        grouped = torch.unflatten(queries[first : first + count].float(), 1, (kv_heads, -1))
        age = torch.arange(start, start + count, device=seen.device)[:, None] - seen
        scores = torch.einsum("qhgd,thd->hgqt", grouped, keys) * layer.scale
        scores = scores.masked_fill((age < 0) | (age >= layer.window), -torch.inf)
        total = scores.logsumexp(-1, keepdim=True)
        if layer.sinks is not None:
            total = torch.logaddexp(total, layer.sinks.view(kv_heads, -1, 1, 1))
        out[first : first + count] = torch.einsum("hgqt,thd->qhgd", (scores - total).exp(), values).flatten(1, 2)
    return out.flatten(1)


def draw(logits: Tensor, floats: Tensor, integers: Tensor, limits: Tensor) -> Tensor:
    """Each row has its temperature, top_p and min_p, and its noise's key and top_k. Gives -1 if all is banned."""
    (temperature, top_p, min_p), (key, top_k) = floats.T[..., None], integers.T[..., None]
    values, tokens = logits.sort(dim=1, descending=True, stable=True)
    scaled = (values - values[:, :1]).double() / temperature.clamp(min=1e-30)
    rank, weights = torch.arange(logits.shape[1], device=logits.device), scaled.exp()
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
