"""Gemma 4's feed-forward block: routed experts beside a dense MLP, each with its own norms."""

from tokenmill.backends.ops import Ops, Tensor
from tokenmill.checkpoint.gguf.blocks import SCALED_TYPES
from tokenmill.models.layers.mlp import MLP
from tokenmill.models.layers.moe import RoutedExperts
from tokenmill.models.loader import Loader
from tokenmill.models.spec import MoEBesideMLPSpec


class MoEBesideMLP:
    def __init__(self, load: Loader, spec: MoEBesideMLPSpec, layer: str) -> None:
        hidden_size = spec.expert.hidden_size
        self.mlp = MLP(load, spec.shared_expert, layer)
        self.post_mlp_norm = load.norm(f"{layer}.post_feedforward_layernorm_1", hidden_size)

        router_scale = load.weights.numbers(f"{layer}.router.scale", hidden_size)
        self.router_norm = load.backend.norm(router_scale * hidden_size**-0.5, load.model.norm_epsilon)
        self.pre_experts_norm = load.norm(f"{layer}.pre_feedforward_layernorm_2", hidden_size)
        self.experts = RoutedExperts(load, spec, layer, _expert_scales(load, spec, layer))
        self.post_experts_norm = load.norm(f"{layer}.post_feedforward_layernorm_2", hidden_size)

    def __call__(self, ops: Ops, x: Tensor, residual: Tensor) -> Tensor:
        dense = ops.norm(self.mlp(ops, x, residual), self.post_mlp_norm)
        router_input = ops.norm(residual, self.router_norm)
        routed = self.experts(ops, ops.norm(residual, self.pre_experts_norm), router_input)
        return ops.add(dense, ops.norm(routed, self.post_experts_norm))


def _expert_scales(load: Loader, spec: MoEBesideMLPSpec, layer: str) -> list[float] | None:
    """None if llama.cpp's converter has merged them with the down matrices' own scales."""
    weights = load.weights
    name = f"{layer}.router.per_expert_scale"
    downs = f"{layer}.mlp.experts.down_proj.weight"
    if name not in weights and downs in weights and weights.peek(downs).kind in SCALED_TYPES:
        return None
    return list(weights.numbers(name, spec.num_experts).tolist())
