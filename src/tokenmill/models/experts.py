"""Reads a layer's experts, from each of the ways in which checkpoints store them."""

from typing import NamedTuple

import numpy as np

from tokenmill.arrays import Array
from tokenmill.backends.ops import Linear
from tokenmill.checkpoint.quantized import mxfp4_matrices
from tokenmill.checkpoint.weights import FLOATS, Weights
from tokenmill.models.loader import Loader, known_as
from tokenmill.models.spec import MoESpec
from tokenmill.stored import Stored

_ROLES = ("gate_proj", "up_proj", "down_proj")
_ROUTERS = (
    "mlp.gate",
    "mlp.router",
    "block_sparse_moe.gate",
    "block_sparse_moe.router.layer",
    "block_sparse_moe.router",
)
# Tensors that stack all experts: the gate with the up matrix, and the down matrix.
_STACKED = (
    ("input_linear.weight", "output_linear.weight"),
    ("experts.gate_up_proj", "experts.down_proj"),
    ("experts.gate_up_proj.weight", "experts.down_proj.weight"),
)

_ByRole = list[list[Stored]]
"""Every expert's gate, every expert's up matrix, and every expert's down matrix."""


class StoredExperts(NamedTuple):
    router: Linear
    gate_ups: list[Linear]
    downs: list[Linear]


def read_experts(load: Loader, spec: MoESpec, layer: str) -> StoredExperts:
    weights = load.weights
    router_name = next((name for name in _ROUTERS if weights.has_matrix(f"{layer}.{name}")), _ROUTERS[0])
    router = load.linear(layer, {router_name: spec.num_experts}, spec.expert.hidden_size, spec.expert.bias)
    prefix = f"{layer}.{router_name.partition('.')[0]}"

    biases = []
    if spec.interleaved_gate_up and f"{prefix}.experts.gate_proj.weight" not in weights:
        matrices = _interleaved_matrices(weights, f"{prefix}.experts", spec)
        biases = _interleaved_biases(weights, f"{prefix}.experts", spec)
    else:
        matrices = _plain_matrices(weights, prefix, spec)
        if spec.expert.bias:
            for role, parts in zip(_ROLES, matrices, strict=True):
                biases.append(weights.numbers(f"{prefix}.experts.{role}.bias", spec.num_experts, parts[0].rows))

    found = StoredExperts(router=router, gate_ups=[], downs=[])
    for expert in range(spec.num_experts):
        gate, up, down = (
            known_as(parts[expert], f"{layer}.mlp.experts.{role}") for role, parts in zip(_ROLES, matrices, strict=True)
        )
        own_biases = [bias[expert] for bias in biases]
        found.gate_ups.append(Linear([gate, up], own_biases[:2]))
        found.downs.append(Linear([down], own_biases[2:]))
    return found


def _plain_matrices(weights: Weights, prefix: str, spec: MoESpec) -> _ByRole:
    count = spec.num_experts
    width = spec.expert.intermediate_size
    hidden = spec.expert.hidden_size
    for gate_up_name, down_name in _STACKED:
        if f"{prefix}.{gate_up_name}" in weights:
            return _stacked_matrices(weights, f"{prefix}.{gate_up_name}", f"{prefix}.{down_name}", spec)

    experts = f"{prefix}.experts"
    names = ("w1", "w3", "w2") if weights.has_matrix(f"{experts}.0.w1") else _ROLES
    sizes = dict(zip(names, [(width, hidden), (width, hidden), (hidden, width)], strict=True))
    if not weights.has_matrix(f"{experts}.0.{names[0]}") and f"{experts}.gate_proj.weight" in weights:
        return [weights.matrices(f"{experts}.{name}.weight", count, *size) for name, size in sizes.items()]
    return [
        [weights.matrix(f"{experts}.{expert}.{name}", *size) for expert in range(count)] for name, size in sizes.items()
    ]


def _stacked_matrices(weights: Weights, gate_up_name: str, down_name: str, spec: MoESpec) -> _ByRole:
    count = spec.num_experts
    width = spec.expert.intermediate_size
    hidden = spec.expert.hidden_size
    # Qwen3-VL's releases have each matrix transposed. At least one of the two is not square, and shows that.
    shapes = (weights.peek(gate_up_name).shape, weights.peek(down_name).shape)
    if shapes == ((count, hidden, 2 * width), (count, width, hidden)):
        gate_ups = _transposed(weights, gate_up_name, count, 2 * width, hidden)
        downs = _transposed(weights, down_name, count, hidden, width)
    else:
        gate_ups = weights.matrices(gate_up_name, count, 2 * width, hidden)
        downs = weights.matrices(down_name, count, hidden, width)
    gates, ups = zip(*(each.split(width, width) for each in gate_ups), strict=True)
    return [list(gates), list(ups), downs]


def _transposed(weights: Weights, name: str, count: int, rows: int, columns: int) -> list[Stored]:
    """From a tensor of [expert, input, output]."""
    entry = weights.entry(name, FLOATS, count, columns, rows)

    def of(expert: int) -> Stored:
        return Stored(name, rows, columns, FLOATS[entry.kind], lambda at: entry.map()[expert].T[at])

    return [of(expert) for expert in range(count)]


def _interleaved_matrices(weights: Weights, prefix: str, spec: MoESpec) -> _ByRole:
    def read(name: str, rows: int, columns: int) -> list[Stored]:
        if f"{name}_blocks" in weights:
            return mxfp4_matrices(weights, name, spec.num_experts, rows, columns)
        return _transposed(weights, name, spec.num_experts, rows, columns)

    width = spec.expert.intermediate_size
    gate_ups = read(f"{prefix}.gate_up_proj", 2 * width, spec.expert.hidden_size)
    gates = [each.select(np.arange(0, 2 * width, 2)) for each in gate_ups]
    ups = [each.select(np.arange(1, 2 * width, 2)) for each in gate_ups]
    return [gates, ups, read(f"{prefix}.down_proj", spec.expert.hidden_size, width)]


def _interleaved_biases(weights: Weights, prefix: str, spec: MoESpec) -> list[Array]:
    gate_up = weights.numbers(f"{prefix}.gate_up_proj_bias", spec.num_experts, 2 * spec.expert.intermediate_size)
    down = weights.numbers(f"{prefix}.down_proj_bias", spec.num_experts, spec.expert.hidden_size)
    return [gate_up[:, ::2], gate_up[:, 1::2], down]
