"""`Ops` on PyTorch tensors."""

from collections.abc import Sequence
from dataclasses import replace
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from tokenmill.backends.ops import (
    UNCHANGED,
    AttentionLayer,
    ConvLayer,
    DeltaRuleLayer,
    MoEWeights,
    Ops,
    UngatedActivation,
    Update,
)
from tokenmill.backends.torch import plain
from tokenmill.backends.torch.batch import Batch
from tokenmill.backends.torch.cache import KvCache
from tokenmill.backends.torch.conv import Convolution
from tokenmill.backends.torch.delta_rule import DeltaRule
from tokenmill.backends.torch.weights import Matrix, Norm
from tokenmill.models.rope import Rope


class TorchOps(Ops[Tensor, Matrix, Norm]):
    """Keeps on the device whatever a layer would otherwise send again in each step."""

    batch: Batch
    sent: Tensor | None = None
    """What the pass gave for the host to read."""

    def __init__(
        self, kernels: ModuleType, cache: KvCache, last_sampled: Tensor, dtype: torch.dtype, head: Matrix | None
    ) -> None:
        """`dtype` is that of all activations but a residual and the product with `head`, which are float32."""
        self._head = head
        self._dtype = dtype
        self._kernels = kernels
        self._last_sampled = last_sampled
        self._frequencies: dict[Rope, Tensor] = {}
        self._rope_axes: dict[Rope, Tensor] = {}
        self._expert_scales: dict[tuple[float, ...], Tensor] = {}
        self._attentions = {layer: cache.attention(layer) for layer in cache.map.kv_places}
        self._delta_rules = {layer: DeltaRule(layer, cache) for layer in cache.map.delta_rule_places}
        own_convs = cache.map.conv_places.keys() - {layer.conv for layer in self._delta_rules}
        self._convolutions = {layer: Convolution(layer, cache) for layer in own_convs}

    def embed(self, table: Matrix) -> Tensor:
        return self._with_given(self.lookup(table))

    def lookup(self, table: Matrix) -> Tensor:
        pending_rows = self.batch.pending_rows
        tokens = torch.where(pending_rows >= 0, self._last_sampled[pending_rows], self.batch.tokens)
        return torch.nn.functional.embedding(tokens, table.values[0])

    def image_features(self, first_column: int, width: int) -> Tensor:
        zeros = self.batch.tokens.new_zeros(len(self.batch.tokens), width, dtype=self._dtype)
        return self._with_given(zeros, first_column)

    def _with_given(self, x: Tensor, first_column: int = 0) -> Tensor:
        width = x.shape[1]
        for row, data, given_width in self.batch.embeddings:
            rows = np.frombuffer(data, np.float32).reshape(-1, given_width or width)
            if first_column + width > rows.shape[1]:
                raise ValueError("an image's embeddings are narrower than the model reads")
            given = torch.from_numpy(rows[:, first_column : first_column + width].copy())
            x[row : row + len(given)].copy_(given, non_blocking=True)
        return x

    def zeros(self, width: int) -> Tensor:
        return self.batch.tokens.new_zeros(len(self.batch.tokens), width, dtype=torch.float32)

    def rope_angles(self, rope: Rope) -> Tensor:
        if rope not in self._frequencies:
            self._frequencies[rope] = torch.tensor(rope.frequencies, device=self._last_sampled.device)
            self._rope_axes[rope] = torch.tensor(rope.axes, dtype=torch.int64, device=self._last_sampled.device)
        positions = self.batch.positions[:, None]
        if rope.axes:
            assert self.batch.rope_positions is not None
            positions = self.batch.rope_positions.index_select(1, self._rope_axes[rope])
        angles = positions * self._frequencies[rope]
        return torch.cat([angles.cos(), angles.sin()], 1) * rope.scale

    def select_logit_rows(self, x: Tensor) -> Tensor:
        if self.batch.is_decode:
            return x
        return x.index_select(0, self.batch.logit_rows)

    def send(self, slot: int, x: Tensor) -> None:
        self.sent = x

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return a + b

    def multiply(self, a: Tensor, b: Tensor) -> Tensor:
        return a * b

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x * factor

    def softcap(self, x: Tensor, cap: float) -> Tensor:
        # In place where it can be, since logits are large.
        return x.to(torch.float32, copy=True).div_(cap).tanh_().mul_(cap).to(x.dtype)

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        return (x * gate.float().sigmoid()).to(x.dtype)

    def split(self, x: Tensor, widths: Sequence[int]) -> Sequence[Tensor]:
        # Copies, since the Triton kernels take no strides.
        return [piece.clone(memory_format=torch.contiguous_format) for piece in torch.split(x, list(widths), 1)]

    def concat(self, a: Tensor, b: Tensor) -> Tensor:
        return torch.cat([a, b], 1)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return plain.norm(x, norm).to(self._dtype)

    def activate(self, x: Tensor, activation: UngatedActivation) -> Tensor:
        return plain.activate_ungated(x, activation)

    def add_norm(self, x: Tensor, residual: Tensor, norm: Norm | None, update: Update[Norm] = UNCHANGED) -> Tensor:
        if norm is None:
            plain.add_to_residual(x, residual, update)
            return residual.to(x.dtype, copy=True)
        out: Tensor = self._kernels.add_norm(x, residual, norm, update)
        return out

    def linear(self, x: Tensor, weights: Matrix) -> Tensor:
        out: Tensor = self._kernels.linear(x, weights)
        if weights.gated:
            out = self._kernels.activate(out, weights.activation)
        if weights is self._head:
            return out
        return out.to(self._dtype)

    def experts(self, x: Tensor, moe: MoEWeights[Matrix], router_input: Tensor | None = None) -> Tensor:
        scores = plain.linear(x if router_input is None else router_input, moe.router).float()
        out: Tensor = self._kernels.experts(x, moe, scores, self._scales_of(moe))
        return out

    def _scales_of(self, moe: MoEWeights[Matrix]) -> Tensor | None:
        scales = moe.expert_scales
        if scales and scales not in self._expert_scales:
            self._expert_scales[scales] = torch.tensor(scales, dtype=torch.float32, device=self._last_sampled.device)
        return self._expert_scales.get(scales)

    def rope_and_store(self, qkv: Tensor, angles: Tensor, layer: AttentionLayer[Norm]) -> Tensor:
        queries: Tensor = self._kernels.rope_and_store(qkv, angles, self._attentions[layer], self._batch_of(layer))
        return queries

    def attend(self, queries: Tensor, layer: AttentionLayer[Norm]) -> Tensor:
        out: Tensor = self._kernels.attend(queries, self._attentions[layer], self._batch_of(layer))
        return out

    def _batch_of(self, layer: AttentionLayer[Norm]) -> Batch:
        batch = self.batch
        if layer.logit_rows_only:
            batch = batch.of_logit_rows()
        if not layer.causal:
            batch = replace(batch, visible_ends=batch.chunk_ends)
        return batch

    def causal_conv(self, x: Tensor, layer: ConvLayer) -> Tensor:
        assert self.batch.states is not None
        return self._convolutions[layer](x, self.batch.states)

    def delta_rule(self, qkvz: Tensor, ba: Tensor, layer: DeltaRuleLayer[Norm]) -> Tensor:
        assert self.batch.states is not None
        return self._delta_rules[layer](qkvz, ba, self.batch.states)
