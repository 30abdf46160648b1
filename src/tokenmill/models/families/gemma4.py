"""Gemma 4: wider heads in its full layers and, by size, experts, per-layer embeddings and layers that share KV."""

from dataclasses import replace
from functools import cached_property
from typing import Any

from tokenmill.json_config import Config
from tokenmill.models.families.base import FULL_ATTENTION, SLIDING_ATTENTION, read_num_kv_heads
from tokenmill.models.families.gemma import Gemma2
from tokenmill.models.families.gemma4_gguf import GEMMA4_GGUF
from tokenmill.models.rope import Rope, read_rope
from tokenmill.models.spec import AttentionSpec, FeedForwardSpec, ModelSpec, MoEBesideMLPSpec

_PER_LAYER_KEYS = ("head_dim", "num_key_value_heads")
_ROPE_TYPES = ("default", "linear", "proportional")


class Gemma4(Gemma2):
    model_type = "gemma4"
    config_keys = {
        "attention_k_eq_v",
        "enable_moe_block",
        "global_head_dim",
        "hidden_size_per_layer_input",
        "num_global_key_value_heads",
        "num_kv_shared_layers",
        "top_k_experts",
        "use_double_wide_mlp",
        "vocab_size_per_layer_input",
    }
    unused_config_keys = {"expert_intermediate_size"}
    is_served = True
    defaults = Gemma2.defaults | {
        "vocab_size": 262_144,
        "num_attention_heads": 8,
        "max_position_embeddings": 131_072,
        "sliding_window": 512,
        "global_head_dim": 512,
        "hidden_size_per_layer_input": 256,
        "vocab_size_per_layer_input": 262_144,
        "rope_parameters": {
            SLIDING_ATTENTION: {"rope_type": "default", "rope_theta": 1e4},
            FULL_ATTENTION: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        },
    }
    own_keys = (
        "per_layer_config",
        "use_bidirectional_attention",
        "num_kv_shared_layers",
        "hidden_size_per_layer_input",
    )
    tensor_names = {"mlp.gate": "router.proj", "mlp.experts": "experts"}
    gguf = GEMMA4_GGUF

    def __init__(self, config: Config, sizing_only: bool = False) -> None:
        super().__init__(config, sizing_only)
        self._ropes: dict[tuple[str, int], Rope] = {}

    def spec(self) -> ModelSpec:
        logit_softcap = None
        if "final_logit_softcapping" in self.config:
            logit_softcap = self.config.number("final_logit_softcapping")
        return replace(
            super().spec(),
            norm_offset=0,
            layer_scalars=True,
            per_layer_embedding_size=self.per_layer_embedding_size,
            logit_softcap=logit_softcap,
            overflows_float16=True,
        )

    def check(self) -> None:
        config = self.config
        if config.values.get("use_bidirectional_attention") not in (None, "vision"):
            raise config.unsupported("use_bidirectional_attention", "lets text look ahead; supported: vision")
        for index in range(self.num_layers):
            for key in self.layer_overrides(index):
                if key not in _PER_LAYER_KEYS:
                    reason = f"sets {key} for a layer; supported: {', '.join(_PER_LAYER_KEYS)}"
                    raise config.unsupported("per_layer_config", reason)
        if self.per_layer_embedding_size and config.count("vocab_size_per_layer_input") != config.count("vocab_size"):
            raise config.unsupported("vocab_size_per_layer_input", "differs from vocab_size")
        if config.values.get("rope_scaling") or config.number("partial_rotary_factor", 1) != 1:
            key = "rope_scaling" if config.values.get("rope_scaling") else "partial_rotary_factor"
            raise config.fault(key, "is set, but Gemma 4 has a RoPE for each type of layer. Move it to rope_parameters")
        super().check()
        if SLIDING_ATTENTION in self.layer_types and not self.has_sliding_window:
            raise config.fault("sliding_window", "is missing")

    @property
    def per_layer_embedding_size(self) -> int:
        return self.config.count("hidden_size_per_layer_input", least=0)

    @property
    def has_experts(self) -> bool:
        return self.config.flag("enable_moe_block")

    @cached_property
    def layer_types(self) -> list[str]:
        """transformers makes the last layer a full one, whatever the config says."""
        return [*super().layer_types[:-1], FULL_ATTENTION]

    def default_layer_type(self, index: int) -> str:
        if (index + 1) % 6:
            return SLIDING_ATTENTION
        return FULL_ATTENTION

    def layer_overrides(self, index: int) -> dict[str, Any]:
        """Configs from before per_layer_config have keys of their own for the full layers."""
        config = self.config
        if "per_layer_config" in config.values or self.layer_types[index] != FULL_ATTENTION:
            return super().layer_overrides(index)
        overrides = {"head_dim": config.count("global_head_dim")}
        if config.flag("attention_k_eq_v") and "num_global_key_value_heads" in config:
            overrides["num_key_value_heads"] = read_num_kv_heads(config, "num_global_key_value_heads")
        return overrides

    def attention(self, index: int) -> AttentionSpec:
        config = self.config
        is_sliding = self.layer_types[index] == SLIDING_ATTENTION
        return replace(
            super().attention(index),
            scale=1,
            qkv_bias=config.flag("attention_bias"),
            output_bias=config.flag("attention_bias"),
            qk_norm=True,
            value_norm=True,
            k_equals_v=config.flag("attention_k_eq_v") and not is_sliding,
            bidirectional_images=is_sliding and config.values.get("use_bidirectional_attention") == "vision",
            kv_source_layer=self._kv_source_layer(index),
        )

    def rope(self, index: int) -> Rope:
        layer_type = self.layer_types[index]
        head_size = self.layer_config(index).count("head_dim")
        if (layer_type, head_size) not in self._ropes:
            rope = self.config.section("rope_parameters").section(layer_type)
            if rope.text("rope_type") not in _ROPE_TYPES:
                reason = f"is {rope.text('rope_type')!r}; supported for Gemma 4: {', '.join(_ROPE_TYPES)}"
                raise rope.unsupported("rope_type", reason)
            config = self.config.under({"rope_parameters": rope.values, "rope_theta": rope.number("rope_theta")})
            self._ropes[layer_type, head_size] = read_rope(config, head_size).rope
        return self._ropes[layer_type, head_size]

    def rope_config(self) -> Config:
        """Only for the context's length, which none of the supported types changes."""
        return self.config.under({"rope_parameters": None})

    def feed_forward(self, index: int) -> FeedForwardSpec:
        mlp = self.mlp()
        if self.config.flag("use_double_wide_mlp") and index >= self._first_shared_layer:
            mlp = replace(mlp, intermediate_size=2 * mlp.intermediate_size)
        if not self.has_experts:
            return mlp
        moe = self.moe(self.mlp("moe_intermediate_size"), count_key="num_experts", active_key="top_k_experts")
        return MoEBesideMLPSpec(
            expert=moe.expert,
            num_experts=moe.num_experts,
            num_experts_per_token=moe.num_experts_per_token,
            shared_expert=mlp,
        )

    @property
    def _first_shared_layer(self) -> int:
        return self.num_layers - self.config.count("num_kv_shared_layers", 0, least=0)

    def _kv_source_layer(self, index: int) -> int | None:
        """A shared layer reads the last layer of its type that has KV of its own."""
        if index < self._first_shared_layer:
            return None
        layer_type = self.layer_types[index]
        for source in reversed(range(self._first_shared_layer)):
            if self.layer_types[source] == layer_type:
                return source
        raise self.config.fault("num_kv_shared_layers", f"leaves no {layer_type} layer with KV for layer {index}")


class Gemma4Unified(Gemma4):
    """The 12B, which has no towers. transformers gives it neither experts nor per-layer embeddings."""

    model_type = "gemma4_unified"
    defaults = Gemma4.defaults | {
        "max_position_embeddings": 262_144,
        "sliding_window": 1024,
        "use_bidirectional_attention": "vision",
    }

    @property
    def per_layer_embedding_size(self) -> int:
        return 0

    @property
    def has_experts(self) -> bool:
        return False
