"""A class for each mixer and feed-forward spec that the engine can run. To add one, list it here."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

from tokenmill.backends.ops import Ops, Tensor
from tokenmill.errors import CheckpointError
from tokenmill.models.layers.attention import Attention
from tokenmill.models.layers.delta_rule import DeltaRule
from tokenmill.models.layers.mlp import MLP
from tokenmill.models.layers.moe import MoE
from tokenmill.models.layers.moe_beside_mlp import MoEBesideMLP
from tokenmill.models.layers.short_conv import ShortConv
from tokenmill.models.loader import Loader
from tokenmill.models.rope import Rope
from tokenmill.models.spec import (
    AttentionSpec,
    DeltaRuleSpec,
    LayerSpec,
    MLPSpec,
    ModelSpec,
    MoEBesideMLPSpec,
    MoESpec,
    ShortConvSpec,
)


class Mixer(Protocol):
    def __call__(self, ops: Ops, x: Tensor, angles_of: Callable[[Rope], Tensor]) -> Tensor:
        """`angles_of` computes each rotation once for all layers."""


class FeedForward(Protocol):
    def __call__(self, ops: Ops, x: Tensor, residual: Tensor) -> Tensor:
        """`x` is the residual's norm. A block with further norms reads `residual` too, and must not change it."""


# Each is made from a loader, its spec and its layer's name in the checkpoint. A mixer also gets its index in the cache.
MIXERS: dict[type, Callable[[Loader, Any, str, int], Mixer]] = {
    AttentionSpec: Attention,
    DeltaRuleSpec: DeltaRule,
    ShortConvSpec: ShortConv,
}
FEED_FORWARDS: dict[type, Callable[[Loader, Any, str], FeedForward]] = {
    MLPSpec: MLP,
    MoESpec: MoE,
    MoEBesideMLPSpec: MoEBesideMLP,
}


def check_runnable(model: ModelSpec) -> None:
    """Specs also describe models that can only be sized, and a layer must not run one while ignoring part of it."""
    for index, layer in enumerate(model.layers):
        missing = _missing_feature(layer) or _unusable_kv_source(model, index)
        if missing:
            raise CheckpointError(f"Layer {index} of {model.family} has {missing}, which the engine cannot run.")


def _missing_feature(layer: LayerSpec) -> str | None:
    if layer.mixer is None or layer.feed_forward is None:
        return "only one block"
    for block, classes in ((layer.mixer, MIXERS), (layer.feed_forward, FEED_FORWARDS)):
        if type(block) not in classes:
            return f"a block of the kind {type(block).__name__.removesuffix('Spec')}"
    match layer.feed_forward:
        case MLPSpec(gated=False) | MoESpec(expert=MLPSpec(gated=False)):
            return "an MLP with no gate"
    return None


def _unusable_kv_source(model: ModelSpec, index: int) -> str | None:
    reader = model.layers[index].mixer
    if not isinstance(reader, AttentionSpec) or reader.kv_source_layer is None:
        return None
    if reader.kv_source_layer not in range(index):
        return "KV from a layer that does not come before it"
    if model.cache_specs[reader.kv_source_layer] != replace(reader, kv_source_layer=None).cache_spec:
        return "KV from a layer that keeps none with its heads and window"
    return None
