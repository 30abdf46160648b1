"""A mixture of experts. Ranks share each expert as they do an MLP, or with expert parallelism hold whole ones."""

from collections.abc import Sequence
from typing import cast

from tokenmill.backends.ops import MoEWeights, Ops, ParallelOps, Tensor
from tokenmill.models.experts import read_experts
from tokenmill.models.layers.linear import (
    ColumnParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
    all_reduce,
    shard_inputs,
    shard_outputs,
)
from tokenmill.models.loader import Loader, blaming
from tokenmill.models.spec import MLPSpec, MoESpec
from tokenmill.sizing.parallel import GROUP


class RoutedExperts:
    """The router and the experts that it chooses among."""

    def __init__(self, load: Loader, spec: MoESpec, layer: str, expert_scales: Sequence[float] | None = None) -> None:
        self._part = load.part
        router, gate_ups, downs = read_experts(load, spec, layer)
        if load.part.split.by_expert:
            experts = load.part.share(spec.num_experts)
            gate_ups = [gate_ups[expert] for expert in experts]
            downs = [downs[expert] for expert in experts]
        else:
            channels = load.part.share(spec.expert.intermediate_size, GROUP)
            gate_ups = [shard_outputs(each, [channels] * 2) for each in gate_ups]
            downs = [shard_inputs(each, channels, load.part) for each in downs]
        with blaming([*gate_ups, *downs, router]):
            matrices = load.backend.expert_matrices(router, gate_ups, downs, spec.expert.activation)
        self.weights = MoEWeights(
            *matrices,
            active=spec.num_experts_per_token,
            normalized=spec.renormalize,
            expert_scales=() if expert_scales is None else tuple(map(float, expert_scales)),
        )

    def __call__(self, ops: Ops, x: Tensor, router_input: Tensor | None = None) -> Tensor:
        if self._part.split.by_expert:
            return cast(ParallelOps, ops).dispatch(x, self.weights, router_input)
        return all_reduce(ops, ops.experts(x, self.weights, router_input), self._part)


class SharedExpert:
    """Qwen's MLP for every token, times the sigmoid of one score. Ranks share it by its inner channels."""

    def __init__(self, load: Loader, spec: MLPSpec, layer: str) -> None:
        prefix = f"{layer}.mlp.shared_expert"
        channels = load.part.share(spec.intermediate_size, GROUP)
        sizes = {"gate_proj": spec.intermediate_size, "up_proj": spec.intermediate_size}
        gate_up = load.linear(prefix, sizes, spec.hidden_size, spec.bias)
        self.gate_up_proj = ColumnParallelLinear(
            load, gate_up, [channels] * 2, name="shared expert's gate and up", gate=spec.activation
        )
        down = load.linear(prefix, {"down_proj": spec.hidden_size}, spec.intermediate_size, spec.bias)
        self.down_proj = RowParallelLinear(load, down, channels, name="shared expert's down")
        score = load.linear(f"{layer}.mlp", {"shared_expert_gate": 1}, spec.hidden_size, bias=False)
        self.score = ReplicatedLinear(load, score, name="shared expert's score", sensitive=True)

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        score = self.score(ops, x)
        return ops.sigmoid_gate(self.down_proj(ops, self.gate_up_proj(ops, x)), score)


class MoE:
    def __init__(self, load: Loader, spec: MoESpec, layer: str) -> None:
        self.experts = RoutedExperts(load, spec, layer)
        self.shared_expert = None
        if spec.shared_expert:
            self.shared_expert = SharedExpert(load, spec.shared_expert, layer)

    def __call__(self, ops: Ops, x: Tensor, residual: Tensor | None = None) -> Tensor:
        routed = self.experts(ops, x)
        if not self.shared_expert:
            return routed
        return ops.add(routed, self.shared_expert(ops, x))
