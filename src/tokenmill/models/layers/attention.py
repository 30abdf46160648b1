"""Softmax attention. Ranks share it by heads."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tokenmill.backends.ops import AttentionLayer, Linear, Ops, Tensor
from tokenmill.models.layers.linear import ColumnParallelLinear, RowParallelLinear
from tokenmill.models.loader import Loader
from tokenmill.models.rope import Rope
from tokenmill.models.spec import AttentionSpec

_KV_MODULES = ("k_proj", "v_proj", "k_norm")


class Attention:
    def __init__(self, load: Loader, spec: AttentionSpec, layer: str, cache_index: int, input_size: int = 0) -> None:
        """`input_size` is for an input that is not one hidden state."""
        prefix = f"{layer}.self_attn"
        heads = load.part.share(spec.num_heads)
        kv_heads = load.part.kv_heads(spec.num_kv_heads)
        q_range = range(heads.start * spec.head_size, heads.stop * spec.head_size)
        kv_range = range(kv_heads.start * spec.head_size, kv_heads.stop * spec.head_size)

        stores_kv = spec.kv_source_layer is None
        qkv = _read_qkv(load, replace(spec, hidden_size=input_size or spec.hidden_size), prefix)
        ranges = [q_range] + [kv_range] * (len(qkv.parts) - 1)
        if spec.output_gate:
            qkv = _with_gate_first(qkv, spec)
            ranges.insert(0, q_range)
        self.qkv_proj = ColumnParallelLinear(load, qkv, ranges, name="qkv")
        output = load.linear(prefix, {"o_proj": spec.hidden_size}, spec.q_size, spec.output_bias)
        self.o_proj = RowParallelLinear(load, output, q_range, name="output")

        query_norm = key_norm = value_norm = sinks = None
        if spec.qk_norm:
            query_norm = load.norm(f"{prefix}.q_norm", spec.head_size)
        if spec.qk_norm and stores_kv:
            key_norm = load.norm(f"{prefix}.k_norm", spec.head_size)
        if spec.value_norm and stores_kv:
            value_norm = load.backend.norm(np.ones(spec.head_size, np.float32), load.model.norm_epsilon)
        if spec.sinks:
            sinks = load.weights.numbers(f"{prefix}.sinks", spec.num_heads)[heads.start : heads.stop]
        self.rope = spec.rope
        self.has_output_gate = spec.output_gate
        self.layer = AttentionLayer(
            cache_index=cache_index,
            stores_kv=stores_kv,
            num_heads=len(heads),
            num_kv_heads=len(kv_heads),
            head_size=spec.head_size,
            scale=spec.scale,
            window=spec.sliding_window,
            query_norm=query_norm,
            key_norm=key_norm,
            value_norm=value_norm,
            k_equals_v=spec.k_equals_v and stores_kv,
            bidirectional_images=spec.bidirectional_images,
            sinks=sinks,
        )

    def take_logit_rows_only(self) -> None:
        """For a layer that reads another's KV, if no later layer needs the other tokens' rows."""
        self.layer = replace(self.layer, logit_rows_only=True)

    def __call__(self, ops: Ops, x: Tensor, angles_of: Callable[[Rope], Tensor]) -> Tensor:
        queries, gate = self.store_kv(ops, x, angles_of)
        x = ops.attend(queries, self.layer)
        if gate is not None:
            x = ops.sigmoid_gate(x, gate)
        return self.o_proj(ops, x)

    def store_kv(self, ops: Ops, x: Tensor, angles_of: Callable[[Rope], Tensor]) -> tuple[Tensor, Tensor | None]:
        """Returns the queries, and the output's gate if it has one."""
        qkv = self.qkv_proj(ops, x)
        gate = None
        if self.has_output_gate:
            gate, qkv = ops.split(qkv, [self.layer.query_width, self.layer.qkv_width])
        return ops.rope_and_store(qkv, angles_of(self.rope), self.layer), gate


def _read_qkv(load: Loader, spec: AttentionSpec, prefix: str) -> Linear:
    """The query projection, and those of the key and value projections that the layer runs."""
    kv_size = spec.num_kv_heads * spec.head_size
    sizes = {"q_proj": spec.q_size, "k_proj": kv_size, "v_proj": kv_size}
    if spec.output_gate:
        sizes["q_proj"] *= 2
    if spec.k_equals_v:
        del sizes["v_proj"]
    if spec.kv_source_layer is None:
        return load.linear(prefix, sizes, spec.hidden_size, spec.qkv_bias, fused="qkv_proj")

    # A checkpoint may hold the keys' and values' weights even for a layer that reads another's KV.
    for module in _KV_MODULES:
        load.weights.skip(f"{prefix}.{module}")
    if not load.weights.has_matrix(f"{prefix}.qkv_proj"):
        sizes = {"q_proj": sizes["q_proj"]}
    qkv = load.linear(prefix, sizes, spec.hidden_size, spec.qkv_bias, fused="qkv_proj")
    return Linear(qkv.parts[:1], qkv.biases[:1])


def _with_gate_first(qkv: Linear, spec: AttentionSpec) -> Linear:
    """Parts the query projection, which has each head's queries and then that head's gate."""
    rows = np.arange(2 * spec.q_size).reshape(spec.num_heads, 2, spec.head_size)
    query_rows = rows[:, 0].ravel()
    gate_rows = rows[:, 1].ravel()
    packed, *kv = qkv.parts
    parts = [packed.select(gate_rows), packed.select(query_rows), *kv]
    if not qkv.biases:
        return Linear(parts)
    packed_bias, *kv_biases = qkv.biases
    return Linear(parts, [packed_bias[gate_rows], packed_bias[query_rows], *kv_biases])
