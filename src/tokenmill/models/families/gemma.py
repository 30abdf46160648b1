"""Gemma 2 and 3: norms around each block, GELU, and mostly windowed layers, with their own RoPE in Gemma 3."""

from dataclasses import replace
from functools import cached_property
from typing import Any

from tokenmill.json_config import Config
from tokenmill.models.families.base import FULL_ATTENTION, SLIDING_ATTENTION, Family
from tokenmill.models.families.gguf import WINDOW_PATTERN_KEYS, GgufContents, GgufFormat, window_layer_types
from tokenmill.models.rope import Rope, read_rope
from tokenmill.models.spec import GELU_TANH, AttentionSpec, MLPSpec, ModelSpec

_GEMMA3_27B_LAYERS = 62


def _gemma3_from_gguf(contents: GgufContents) -> dict[str, Any]:
    config = contents.config
    # The file does not hold this, and the largest model is the only one in which it is not the head size.
    scalar = config["head_dim"]
    if config["num_hidden_layers"] == _GEMMA3_27B_LAYERS:
        scalar = config["hidden_size"] // config["num_attention_heads"]
    return {"model_type": "gemma3_text", "query_pre_attn_scalar": scalar} | window_layer_types(contents)


class Gemma2(Family):
    model_type = "gemma2"
    config_keys = {
        "hidden_activation",
        "query_pre_attn_scalar",
        "attn_logit_softcapping",
        "final_logit_softcapping",
    }
    is_served = False
    defaults = {
        "num_key_value_heads": 4,
        "head_dim": 256,
        "sliding_window": 4096,
        "sliding_window_pattern": 2,
        "tie_word_embeddings": True,
    }

    def spec(self) -> ModelSpec:
        return replace(super().spec(), embedding_scale=self.hidden_size**0.5, norm_offset=1, output_norms=True)

    def check_activation(self) -> None:
        activation = self.config.text("hidden_activation", "gelu_pytorch_tanh")
        if activation != "gelu_pytorch_tanh":
            raise self.config.unsupported("hidden_activation", f"is {activation!r}; supported: gelu_pytorch_tanh")

    def default_layer_type(self, index: int) -> str:
        interval = self.config.count("sliding_window_pattern")
        if (index + 1) % interval:
            return SLIDING_ATTENTION
        return FULL_ATTENTION

    def mlp(self, size_key: str = "intermediate_size") -> MLPSpec:
        return replace(super().mlp(size_key), activation=GELU_TANH)


class Gemma3(Gemma2):
    model_type = "gemma3"
    config_keys = {"rope_local_base_freq", "sliding_window_pattern"}
    is_served = True
    defaults = Gemma2.defaults | {
        "vocab_size": 262_208,
        "num_attention_heads": 8,
        "max_position_embeddings": 131_072,
        "sliding_window_pattern": 6,
        "rope_theta": 1e6,
    }
    gguf = GgufFormat(
        architecture="gemma3",
        keys=WINDOW_PATTERN_KEYS | {"rope.freq_base_swa": "rope_local_base_freq"},
        complete_config=_gemma3_from_gguf,
        tensor_names={
            "post_attention_layernorm": "post_attention_norm",
            "pre_feedforward_layernorm": "ffn_norm",
            "post_feedforward_layernorm": "post_ffw_norm",
        },
        norm_offset=1,
    )

    def spec(self) -> ModelSpec:
        return replace(super().spec(), overflows_float16=True)

    def check(self) -> None:
        super().check()
        for key in ("final_logit_softcapping", "attn_logit_softcapping"):
            if self.config.values.get(key):
                raise self.config.unsupported(key, "is set, which Gemma 3's own chat models do not do")

    def attention(self, index: int) -> AttentionSpec:
        bias = self.config.flag("attention_bias")
        return replace(
            super().attention(index),
            scale=self.config.number("query_pre_attn_scalar", 256) ** -0.5,
            qkv_bias=bias,
            output_bias=bias,
            qk_norm=True,
            bidirectional_images=True,
        )

    def rope(self, index: int) -> Rope:
        if self.sliding_window(index):
            return self._local_rope
        return super().rope(index)

    def rope_config(self) -> Config:
        scaling = self.config.section("rope_scaling")
        if "type" in scaling and "rope_type" not in scaling:
            raise scaling.fault("type", "is not read for Gemma 3 by transformers. Rename it to rope_type")
        parameters = self.config.section("rope_parameters").section(FULL_ATTENTION)
        return self._with_rope(parameters.values | scaling.values)

    @cached_property
    def _local_rope(self) -> Rope:
        base = {"rope_theta": self.config.number("rope_local_base_freq", 1e4)}
        parameters = self.config.section("rope_parameters").section(SLIDING_ATTENTION)
        return read_rope(self._with_rope(base | parameters.values), self.head_size).rope

    def _with_rope(self, parameters: dict[str, Any]) -> Config:
        """The config as one type of layer sees it."""
        config = self.config.under(
            {"rope_scaling": None, "rope_parameters": parameters, "original_max_position_embeddings": None}
        )
        rope = config.section("rope_parameters")
        if "long_factor" in rope:
            raise rope.unsupported("long_factor", "is set, and LongRoPE is not supported for Gemma 3")
        if not rope.flag("truncate", True):
            raise rope.unsupported("truncate", "is false, which transformers does not read for Gemma 3")
        return config
