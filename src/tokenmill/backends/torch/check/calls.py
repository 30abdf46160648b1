"""Finds the distinct kernel calls of a forward pass, without computing it."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from tokenmill.backends.ops import UNCHANGED, AttentionLayer, Forward, MoEWeights, Update
from tokenmill.backends.torch.check.cases import Cases
from tokenmill.backends.torch.weights import Matrix, Norm
from tokenmill.backends.tracing import Call, trace

Comparison = tuple[str, Callable[[], None]]
"""Its name holds all that a kernel is compiled for, so layers that are alike share one."""


def distinct_calls(forward: Forward, cases: Cases) -> dict[str, Callable[[], None]]:
    calls = trace(forward)
    found: dict[str, Callable[[], None]] = {}
    for call in calls:
        for name, compare in _comparisons(call, cases):
            found.setdefault(name, compare)
    if any(call.op == "select_logit_rows" for call in calls):
        found["sampling"] = partial(cases.sampling, _vocab_size(calls[-1]))
    return found


def _comparisons(call: Call, cases: Cases) -> Iterator[Comparison]:
    """The ops that are not here use no Triton kernel."""
    match call.op:
        case "add_norm":
            if call.arguments[2] is not None:
                yield _add_norm(cases, *call.arguments[2:])
        case "linear":
            yield from _linear(cases, call.arguments[1])
        case "experts":
            yield _experts(cases, call.arguments[1])
        case "dispatch":
            # Rows arrive already routed, each to one of this rank's experts.
            yield _experts(cases, replace(call.arguments[1], active=1, normalized=True, expert_scales=()))
        case "rope_and_store":
            yield _rope_and_store(cases, *call.arguments[1:])
        case "attend":
            yield _attend(cases, call.arguments[1])


def _add_norm(cases: Cases, norm: Norm, update: Update[Norm] = UNCHANGED) -> Comparison:
    name = f"RMS norm of width {len(norm.weight)}"
    if update.norm:
        name += ", after an output norm"
    if update.scale != 1:
        name += f", with scale {update.scale:g}"
    if update.sum_scale != 1:
        name += ", with the sum scaled"
    return name, partial(cases.add_norm, norm, update)


def _linear(cases: Cases, weights: Matrix) -> Iterator[Comparison]:
    # PyTorch computes a dense product under either set of kernels.
    if weights.form != "dense":
        yield f"matmul with {_describe(weights)}", partial(cases.linear, weights)
    if weights.gated:
        yield f"activation of width {weights.outputs // 2}", partial(cases.activate, weights)


def _experts(cases: Cases, moe: MoEWeights[Matrix]) -> Comparison:
    name = f"top-{moe.active} experts with {_describe(moe.gate_up)} and {_describe(moe.down)}"
    if moe.expert_scales:
        name += ", each with a scale"
    return name, partial(cases.experts, moe)


def _rope_and_store(cases: Cases, angles: Call, layer: AttentionLayer[Norm]) -> Comparison:
    if angles.op == "select_logit_rows":
        [angles] = angles.arguments
    [rope] = angles.arguments
    rotary_size = 2 * len(rope.frequencies)
    name = f"RoPE of {rotary_size} dimensions and KV store, for {_describe_heads(layer)}"
    if not layer.stores_kv:
        name = f"RoPE of {rotary_size} dimensions, for the queries of {_describe_heads(layer)}"
    if layer.query_norm:
        name += ", with QK norm"
    if layer.stores_kv and layer.value_norm:
        name += ", with a value norm"
    if layer.stores_kv and layer.k_equals_v:
        name += ", with keys as values"
    return name, partial(cases.rope_and_store, layer, rotary_size)


def _attend(cases: Cases, layer: AttentionLayer[Norm]) -> Comparison:
    name = f"{_describe_heads(layer)} in full attention"
    if layer.window:
        name = f"{_describe_heads(layer)} in attention with a window of {layer.window}"
    if layer.sinks is not None:
        name += ", with sinks"
    if layer.bidirectional_images:
        name += ", with bidirectional images"
    return name, partial(cases.attend, layer)


def _vocab_size(logits: Call) -> int:
    while logits.op in ("softcap", "scale"):
        logits = logits.arguments[0]
    if logits.op == "all_gather":
        return int(sum(logits.arguments[1]))
    return int(logits.arguments[1].outputs)


def _describe(matrix: Matrix) -> str:
    name = f"{matrix.form} {matrix.outputs}x{matrix.columns}"
    if matrix.bias is not None:
        name += " with bias"
    return name


def _describe_heads(layer: AttentionLayer[Norm]) -> str:
    return f"{layer.num_heads}/{layer.num_kv_heads} heads of {layer.head_size}"
