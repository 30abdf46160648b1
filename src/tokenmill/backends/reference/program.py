"""Every op in NumPy, one token at a time wherever that is plainer."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tokenmill.arrays import Array
from tokenmill.backends.cache_map import FLOAT32_BYTES, CacheMap, Ring
from tokenmill.backends.ops import (
    UNCHANGED,
    UNIT_EPSILON,
    AttentionLayer,
    ConvLayer,
    DeltaRuleLayer,
    EncoderOps,
    Forward,
    MoEWeights,
    UngatedActivation,
    Update,
)
from tokenmill.backends.reference.sampling import draw
from tokenmill.backends.step import Chunk, SampledToken, Step
from tokenmill.kv.spec import BLOCK_SIZE
from tokenmill.models.rope import Rope
from tokenmill.models.spec import Activation

_FLOAT16_BYTES = 2


@dataclass(frozen=True)
class ReferenceMatrix:
    weights: list[Array]
    """One, or one for each expert. So are the biases, if there are any."""
    biases: list[Array]
    activation: Activation | UngatedActivation | None = None

    def __call__(self, x: Array, copy: int = 0) -> Array:
        out: Array = x @ self.weights[copy].T
        if self.biases:
            out += self.biases[copy]
        if isinstance(self.activation, Activation):
            return _gated(out, self.activation)
        if self.activation:
            return _ungated(out, self.activation)
        return out


@dataclass(frozen=True)
class ReferenceNorm:
    """RMS norm, or with a bias LayerNorm."""

    weight: Array
    epsilon: float
    bias: Array | None = None

    def __call__(self, x: Array) -> Array:
        if self.bias is not None:
            x = x - x.mean(-1, keepdims=True)
        x = x / np.sqrt((x * x).mean(-1, keepdims=True) + self.epsilon) * self.weight
        if self.bias is not None:
            x = x + self.bias
        return np.asarray(x)


class ReferenceProgram(EncoderOps[Array, ReferenceMatrix, ReferenceNorm]):
    """Both the program and its `Ops`: each step simply calls the model."""

    def __init__(self, forward: Forward, cache_map: CacheMap, blocks: NDArray[np.uint8]) -> None:
        self._forward = forward
        self._cache_map = cache_map
        self._blocks = blocks
        self._step: Step = []
        self._passed = np.zeros(0, np.float32)
        self._logits = np.zeros((0, 0), np.float32)
        self._sent: Array | None = None

    def run(self, step: Step, passed: NDArray[np.float32] | None = None) -> list[SampledToken]:
        for chunk in step:
            self._cache_map.check_state(chunk)
            self._cache_map.check_images(chunk)
        self._step = step
        if passed is not None:
            self._passed = passed
        logits = self._forward(self)
        if logits is None:
            return []
        self._logits = logits
        rows = [(chunk, position) for chunk in step for position in chunk.positions]
        return [draw(row_logits, *row) for row_logits, row in zip(logits, rows, strict=True)]

    def logits(self) -> NDArray[np.float32]:
        return self._logits

    def sent(self) -> NDArray[np.float32] | None:
        return self._sent

    def embed(self, table: ReferenceMatrix) -> Array:
        return self._with_given(self.lookup(table), first_column=0)

    def lookup(self, table: ReferenceMatrix) -> Array:
        return table.weights[0][[chunk.tokens[position] for chunk, position in self._rows()]]

    def image_features(self, first_column: int, width: int) -> Array:
        return self._with_given(self.zeros(width), first_column)

    def _with_given(self, x: Array, first_column: int) -> Array:
        width = x.shape[1]
        for chunk, piece in zip(self._step, self._by_chunk(x), strict=True):
            for position, data in chunk.embeddings:
                given = np.frombuffer(data, np.float32).reshape(-1, chunk.embedding_width or width)
                if first_column + width > given.shape[1]:
                    raise ValueError("an image's embeddings are narrower than the model reads")
                piece[position - chunk.start :][: len(given)] = given[:, first_column : first_column + width]
        return x

    def zeros(self, width: int) -> Array:
        return np.zeros((len(self._rows()), width), np.float32)

    def rope_angles(self, rope: Rope) -> Array:
        if rope.axes:
            parts = np.array([chunk.rope_position(position) for chunk, position in self._rows()], np.float32)
            positions = parts[:, rope.axes]
        else:
            positions = np.array([[position] for _, position in self._rows()], np.float32)
        angles = positions * rope.frequencies
        return np.asarray(np.concatenate([np.cos(angles), np.sin(angles)], axis=1) * rope.scale)

    def select_logit_rows(self, x: Array) -> Array:
        return x[[position >= chunk.end - chunk.logit_rows for chunk, position in self._rows()]]

    def receive(self, slot: int, width: int) -> Array:
        return np.array(self._passed[slot])

    def send(self, slot: int, x: Array) -> None:
        if slot == 0:
            self._sent = x.copy()
        if self._passed.size:
            self._passed[slot] = x

    def add(self, a: Array, b: Array) -> Array:
        return np.asarray(a + b)

    def multiply(self, a: Array, b: Array) -> Array:
        return np.asarray(a * b)

    def scale(self, x: Array, factor: float) -> Array:
        return np.asarray(x * np.float32(factor))

    def softcap(self, x: Array, cap: float) -> Array:
        return np.asarray(np.tanh(x / np.float32(cap)) * np.float32(cap))

    def sigmoid_gate(self, x: Array, gate: Array) -> Array:
        return np.asarray(x * _sigmoid(gate))

    def split(self, x: Array, widths: Sequence[int]) -> list[Array]:
        return np.split(x.copy(), np.cumsum(widths)[:-1], axis=1)

    def concat(self, a: Array, b: Array) -> Array:
        return np.concatenate([a, b], axis=1)

    def norm(self, x: Array, norm: ReferenceNorm) -> Array:
        return norm(x.reshape(-1, len(norm.weight))).reshape(x.shape)

    def activate(self, x: Array, activation: UngatedActivation) -> Array:
        return _ungated(x, activation)

    def add_norm(
        self, x: Array, residual: Array, norm: ReferenceNorm | None, update: Update[ReferenceNorm] = UNCHANGED
    ) -> Array:
        if update.norm:
            x = update.norm(x)
        residual += x * update.scale
        residual *= update.sum_scale
        if norm is None:
            return residual.copy()
        return norm(residual)

    def post_norm(self, x: Array, residual: Array, norm: ReferenceNorm) -> Array:
        residual[:] = norm(residual + x)
        return residual.copy()

    def linear(self, x: Array, weights: ReferenceMatrix) -> Array:
        return weights(x)

    def experts(self, x: Array, moe: MoEWeights[ReferenceMatrix], router_input: Array | None = None) -> Array:
        out = np.zeros_like(x)
        for row, scores in enumerate(moe.router(x if router_input is None else router_input)):
            chosen = np.argsort(-scores, kind="stable")[: moe.active]
            weights = np.exp(scores - scores.max())
            weights /= weights[chosen].sum() if moe.normalized else weights.sum()
            if moe.expert_scales:
                weights *= moe.expert_scales
            for expert in chosen:
                out[row] += weights[expert] * moe.down(moe.gate_up(x[row], expert), expert)
        return out

    def rope_and_store(self, qkv: Array, angles: Array, layer: AttentionLayer[ReferenceNorm]) -> Array:
        heads = qkv.reshape(len(qkv), layer.qkv_width // layer.head_size, layer.head_size)
        queries, keys, values = np.split(heads, [layer.num_heads, layer.num_heads + layer.num_kv_heads], axis=1)
        if layer.stores_kv:
            cached_keys, cached_values = self._kv(layer)
            if layer.k_equals_v:
                values = keys
            if layer.value_norm:
                values = layer.value_norm(values)
            keys = _rotate(keys, angles, layer.key_norm)
            for row, (chunk, position) in enumerate(self._rows()):
                slot = self._slots(chunk, layer, np.array(position))
                cached_keys[slot] = keys[row]
                cached_values[slot] = values[row]
        return _rotate(queries, angles, layer.query_norm)

    def attend(self, queries: Array, layer: AttentionLayer[ReferenceNorm]) -> Array:
        keys, values = self._kv(layer)
        rows = self._rows()
        if layer.logit_rows_only:
            rows = [(chunk, position - 1) for chunk in self._step for position in chunk.positions]
        out = np.zeros((len(rows), layer.query_width), np.float32)
        for row, (query, (chunk, position)) in enumerate(zip(queries, rows, strict=True)):
            first = max(0, position + 1 - layer.window) if layer.window else 0
            end = position + 1 if layer.causal else chunk.end
            if layer.bidirectional_images:
                end = chunk.visible_end(position)
            context = self._slots(chunk, layer, np.arange(first, end))
            grouped = query.reshape(layer.num_kv_heads, -1, layer.head_size)
            scores = np.einsum("hgd,thd->hgt", grouped, keys[context]) * layer.scale
            total = np.logaddexp.reduce(scores.astype(np.float64), -1, keepdims=True)
            if layer.sinks is not None:
                total = np.logaddexp(total, layer.sinks.reshape(total.shape))
            weights = np.exp(scores - total).astype(np.float32)
            out[row] = np.einsum("hgt,thd->hgd", weights, values[context]).ravel()
        return out

    def causal_conv(self, x: Array, layer: ConvLayer) -> Array:
        pieces = zip(self._step, self._by_chunk(x), strict=True)
        return np.concatenate([self._convolve(chunk, piece, layer) for chunk, piece in pieces])

    def _convolve(self, chunk: Chunk, x: Array, layer: ConvLayer, num_replayed: int = 0) -> Array:
        """The output starts `num_replayed` tokens before the chunk."""
        place = self._cache_map.conv_places[layer]
        state = chunk.state
        history = layer.kernel_size - 1
        first = chunk.start - num_replayed
        inputs = {position: np.zeros(layer.width, np.float32) for position in range(first - history, chunk.start)}
        if state and state.read:
            source = place.own if state.read == state.write else place.snapshot
            for position in range(max(0, first - history), chunk.start):
                inputs[position] = self._blocks[self._ring_row(state.read, source, position, layer)].view(np.float32)
        inputs.update(enumerate(x.astype(np.float32), chunk.start))

        def save(blocks: list[int], ring: Ring, end: int) -> None:
            for position in range(max(chunk.start - history, end - ring.rows), end):
                self._blocks[self._ring_row(blocks, ring, position, layer)] = inputs[position].view(np.uint8)

        if state:
            save(state.write, place.own, chunk.end)
            for end, blocks in state.snapshots:
                save(blocks, place.snapshot, end)
        out = [
            layer.bias + sum(tap * inputs[position - history + index] for index, tap in enumerate(layer.taps))
            for position in range(first, chunk.end)
        ]
        return np.stack(out)

    def delta_rule(self, qkvz: Array, ba: Array, layer: DeltaRuleLayer[ReferenceNorm]) -> Array:
        qkv, z = np.split(qkvz, [layer.conv.width], axis=1)
        pieces = zip(self._step, self._by_chunk(qkv), self._by_chunk(ba), strict=True)
        out = np.concatenate([self._recur(*each, layer) for each in pieces])
        return np.asarray(layer.norm(out).reshape(z.shape) * z * _sigmoid(z))

    def _recur(self, chunk: Chunk, qkv: Array, ba: Array, layer: DeltaRuleLayer[ReferenceNorm]) -> Array:
        """[token, head, value], before the norm."""
        place = self._cache_map.delta_rule_places[layer]
        state = chunk.state
        matrices = np.zeros((layer.num_heads, layer.key_head_size, layer.value_head_size), np.float32)
        gates = dict(enumerate(ba.astype(np.float32), chunk.start))

        def gate_row(blocks: list[int], position: int) -> tuple[Array, Array]:
            offset = place.gates.offset + position % place.gates.rows * place.gate_row_bytes
            return self._state_bytes(blocks, offset, 2 * layer.num_heads * FLOAT32_BYTES)

        def save(blocks: list[int], offset: int) -> None:
            self._blocks[self._state_bytes(blocks, offset, matrices.nbytes)] = matrices.ravel().view(np.uint8)

        first = chunk.start
        if state and state.read:
            offset = place.own_offset if state.read == state.write else place.snapshot_offset
            stored = self._blocks[self._state_bytes(state.read, offset, matrices.nbytes)]
            matrices = stored.view(np.float32).reshape(matrices.shape)
            first -= chunk.num_replayed
            for position in range(first, chunk.start):
                gates[position] = self._blocks[gate_row(state.read, position)].view(np.float32)

        convolved = self._convolve(chunk, qkv, layer.conv, num_replayed=chunk.start - first)
        first_draft = chunk.end - chunk.drafted
        out = []
        for position, row in enumerate(convolved, first):
            if state and position == first_draft:
                save(state.write, place.own_offset)
            out.append(_delta_rule_token(matrices, row, gates[position], layer))
            if state and position >= first_draft:
                self._blocks[gate_row(state.write, position)] = gates[position].view(np.uint8)
            for end, blocks in state.snapshots if state else ():
                if end == position + 1:
                    save(blocks, place.snapshot_offset)
        if state and not chunk.drafted:
            save(state.write, place.own_offset)
        return np.stack(out[chunk.start - first :])

    def _by_chunk(self, x: Array) -> list[Array]:
        """Views of each chunk's rows."""
        ends = np.cumsum([chunk.end - chunk.start for chunk in self._step])
        return np.split(x, ends[:-1])

    def _rows(self) -> list[tuple[Chunk, int]]:
        """Each token's chunk and position."""
        return [(chunk, position) for chunk in self._step for position in range(chunk.start, chunk.end)]

    def _kv(self, layer: AttentionLayer[ReferenceNorm]) -> tuple[Array, Array]:
        """Views of the keys and of the values, as [block, token, head, dimension]."""
        offset = self._cache_map.kv_places[layer].offset_bytes
        size = 2 * BLOCK_SIZE * layer.kv_width * _FLOAT16_BYTES
        halves = self._blocks[:, offset : offset + size].view(np.float16)
        both = halves.reshape(-1, 2, BLOCK_SIZE, layer.num_kv_heads, layer.head_size)
        return both[:, 0], both[:, 1]

    def _slots(self, chunk: Chunk, layer: AttentionLayer[ReferenceNorm], positions: Array) -> tuple[Array, Array]:
        """Each position's block, and its token in that block."""
        block_table = np.array(chunk.blocks[self._cache_map.kv_places[layer].table :: self._cache_map.num_tables])
        return block_table[positions // BLOCK_SIZE], positions % BLOCK_SIZE

    def _ring_row(self, blocks: list[int], ring: Ring, position: int, layer: ConvLayer) -> tuple[Array, Array]:
        row_bytes = layer.width * FLOAT32_BYTES
        return self._state_bytes(blocks, ring.offset + position % ring.rows * row_bytes, row_bytes)

    def _state_bytes(self, blocks: list[int], offset: int, num_bytes: int) -> tuple[Array, Array]:
        """For each byte of a part of a state, its block and its offset in that block."""
        offsets = offset + np.arange(num_bytes)
        return np.array(blocks)[offsets // self._cache_map.block_bytes], offsets % self._cache_map.block_bytes


def _sigmoid(x: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -x)))


def _delta_rule_token(matrices: Array, convolved: Array, ba: Array, layer: DeltaRuleLayer[ReferenceNorm]) -> Array:
    """Updates `matrices` in place, and returns [head, value]."""

    def unit_heads(x: Array) -> Array:
        heads = x.reshape(layer.num_key_heads, -1)[list(layer.key_heads)]
        return np.asarray(heads / np.sqrt((heads * heads).sum(1, keepdims=True) + UNIT_EPSILON))

    q, k, v = np.split(convolved * _sigmoid(convolved), [layer.key_width, 2 * layer.key_width])
    q = unit_heads(q) * layer.key_head_size**-0.5
    k = unit_heads(k)
    b, a = np.split(ba, 2)
    matrices *= np.exp(layer.decay_rates * np.logaddexp(0, a + layer.decay_biases))[:, None, None]
    update = _sigmoid(b)[:, None] * (v.reshape(layer.num_heads, -1) - np.einsum("hk,hkv->hv", k, matrices))
    matrices += k[:, :, None] * update[:, None]
    return np.asarray(np.einsum("hk,hkv->hv", q, matrices))


def _gated(both: Array, activation: Activation) -> Array:
    gate, up = np.split(both, 2, axis=-1)
    gate = np.minimum(gate, activation.limit)
    up = np.clip(up, -activation.limit, activation.limit)
    opening = _sigmoid(activation.slope * gate + activation.cubic * gate**3)
    return np.asarray(gate * opening * (up + activation.shift))


def _ungated(x: Array, activation: UngatedActivation) -> Array:
    square = np.minimum(x * x, 49)
    return np.asarray(x * _sigmoid(x * (activation.slope + activation.cubic * square + activation.quintic * square**2)))


def _rotate(heads: Array, angles: Array, norm: ReferenceNorm | None) -> Array:
    if norm:
        heads = norm(heads)
    cos, sin = np.split(angles[:, None], 2, axis=-1)
    a, b, rest = np.split(heads, [cos.shape[-1], 2 * cos.shape[-1]], axis=-1)
    return np.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=-1)
