"""Llama, whose biases are optional."""

from dataclasses import replace
from typing import Any

from tokenmill.models.families.base import Family
from tokenmill.models.families.gguf import EXPERT_KEYS, WINDOW_KEYS, GgufContents, GgufFormat
from tokenmill.models.spec import AttentionSpec, MLPSpec


def _from_gguf(contents: GgufContents) -> dict[str, Any]:
    """llama.cpp files Mistral and Mixtral under Llama."""
    if contents.config["num_local_experts"]:
        return {"model_type": "mixtral"}
    if contents.config["sliding_window"]:
        return {"model_type": "mistral"}
    return {}


class Llama(Family):
    model_type = "llama"
    unused_config_keys = {
        "is_llama_config",
        "perceiver_config",
        "pixel_shuffle_factor",
        "qk_layer_norms",
        "rope_interleaved",
        "use_resampler",
    }
    reads_layer_types = False
    gguf = GgufFormat(
        architecture="llama",
        keys=EXPERT_KEYS | WINDOW_KEYS,
        complete_config=_from_gguf,
        interleaves_rope=True,
    )

    def attention(self, index: int) -> AttentionSpec:
        bias = self.config.flag("attention_bias")
        return replace(super().attention(index), qkv_bias=bias, output_bias=bias)

    def mlp(self, size_key: str = "intermediate_size") -> MLPSpec:
        return replace(super().mlp(size_key), bias=self.config.flag("mlp_bias"))
