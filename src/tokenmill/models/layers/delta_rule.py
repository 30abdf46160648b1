"""Gated DeltaNet. Ranks share it by key heads, each with the value heads that use it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tokenmill.backends.ops import ConvLayer, DeltaRuleLayer, Linear, Ops, Tensor
from tokenmill.errors import CheckpointError
from tokenmill.models.layers.linear import ColumnParallelLinear, RowParallelLinear, Runs, indices_of
from tokenmill.models.loader import Loader
from tokenmill.models.rope import Rope
from tokenmill.models.spec import DeltaRuleSpec
from tokenmill.stored import Stored

# Beyond this, exp(A_log) is not a float32.
_MAX_LOG_RATE = 88


class DeltaRule:
    def __init__(self, load: Loader, spec: DeltaRuleSpec, layer: str, cache_index: int) -> None:
        prefix = f"{layer}.linear_attn"
        heads = _own_heads(load, spec)
        key_rows = _widened([heads.keys], spec.key_head_size)
        value_rows = _widened(heads.values, spec.value_head_size)

        qkvz = Linear(_read_qkvz(load, spec, prefix))
        own_rows = [key_rows, key_rows, value_rows, value_rows]
        self.in_proj_qkvz = ColumnParallelLinear(load, qkvz, own_rows, name="delta rule's qkvz")
        # An error in a decay compounds with every token, and these few rows cost little at any precision.
        ba = Linear(_read_ba(load, spec, prefix))
        self.in_proj_ba = ColumnParallelLinear(load, ba, [heads.values] * 2, name="delta rule's ba", sensitive=True)
        output = load.linear(prefix, {"out_proj": spec.hidden_size}, spec.inner_size, bias=False)
        self.out_proj = RowParallelLinear(load, output, value_rows, name="delta rule's output")

        numbers = load.weights.numbers
        taps = numbers(f"{prefix}.conv1d.weight", spec.conv_channels, 1, spec.kernel_size)
        keys = indices_of(key_rows)
        channels = np.concatenate([keys, spec.key_size + keys, 2 * spec.key_size + indices_of(value_rows)])
        log_rates = numbers(f"{prefix}.A_log", spec.num_heads)
        if log_rates.max() > _MAX_LOG_RATE:
            raise CheckpointError(f"Tensor {prefix}.A_log is damaged: a value is above {_MAX_LOG_RATE}.")
        self.layer = DeltaRuleLayer(
            num_key_heads=len(heads.keys),
            key_head_size=spec.key_head_size,
            value_head_size=spec.value_head_size,
            key_heads=heads.key_of_value,
            conv=ConvLayer(taps=np.ascontiguousarray(taps[channels, 0].T), bias=np.zeros(len(channels), np.float32)),
            decay_rates=-np.exp(log_rates[indices_of(heads.values)]),
            decay_biases=numbers(f"{prefix}.dt_bias", spec.num_heads)[indices_of(heads.values)],
            # Unlike the model's other norms, this one adds nothing to its weight.
            norm=load.backend.norm(numbers(f"{prefix}.norm.weight", spec.value_head_size), load.model.norm_epsilon),
        )

    def __call__(self, ops: Ops, x: Tensor, angles_of: Callable[[Rope], Tensor]) -> Tensor:
        qkvz = self.in_proj_qkvz(ops, x)
        ba = self.in_proj_ba(ops, x)
        return self.out_proj(ops, ops.delta_rule(qkvz, ba, self.layer))


@dataclass(frozen=True, kw_only=True)
class _Heads:
    """Those of one rank, as the checkpoint numbers them."""

    keys: range
    values: Runs
    key_of_value: tuple[int, ...]
    """For each of `values`, its place among `keys`."""


def _own_heads(load: Loader, spec: DeltaRuleSpec) -> _Heads:
    """Value heads stay in the checkpoint's order, since they are quantized columns of the output projection."""
    keys = load.part.share(spec.num_key_heads)
    num_values = len(keys) * spec.values_per_key
    if load.weights.tiles_value_heads:
        starts = range(0, spec.num_heads, spec.num_key_heads)
        return _Heads(
            keys=keys,
            values=[range(start + keys.start, start + keys.stop) for start in starts],
            key_of_value=tuple(head % len(keys) for head in range(num_values)),
        )
    return _Heads(
        keys=keys,
        values=_widened([keys], spec.values_per_key),
        key_of_value=tuple(head // spec.values_per_key for head in range(num_values)),
    )


def _widened(runs: Runs, size: int) -> Runs:
    return [range(run.start * size, run.stop * size) for run in runs]


def _read_qkvz(load: Loader, spec: DeltaRuleSpec, prefix: str) -> list[Stored]:
    sizes = [spec.key_size, spec.key_size, spec.inner_size, spec.inner_size]
    if spec.interleaved_projections and not load.weights.has_matrix(f"{prefix}.in_proj_qkv"):
        return _read_interleaved(load, spec, f"{prefix}.in_proj_qkvz", sizes)
    modules = {"in_proj_qkv": spec.conv_channels, "in_proj_z": spec.inner_size}
    qkv, z = load.linear(prefix, modules, spec.hidden_size, bias=False, fused="in_proj_qkv_z").parts
    return [*qkv.split(*sizes[:3]), z]


def _read_ba(load: Loader, spec: DeltaRuleSpec, prefix: str) -> Sequence[Stored]:
    if spec.interleaved_projections:
        return _read_interleaved(load, spec, f"{prefix}.in_proj_ba", [spec.num_heads] * 2)
    modules = {"in_proj_b": spec.num_heads, "in_proj_a": spec.num_heads}
    return load.linear(prefix, modules, spec.hidden_size, bias=False, fused="in_proj_b_a").parts


def _read_interleaved(load: Loader, spec: DeltaRuleSpec, module: str, sizes: list[int]) -> list[Stored]:
    """The parts of a matrix that has the first key head's rows of every part, then the second's, and so on."""
    [whole] = load.fused_linear(module, [sum(sizes)], spec.hidden_size, bias=False).parts
    rows_by_key_head = np.arange(whole.rows).reshape(spec.num_key_heads, -1)
    ends = np.cumsum(sizes)[:-1] // spec.num_key_heads
    return [whole.select(rows.ravel()) for rows in np.split(rows_by_key_head, ends, axis=1)]
