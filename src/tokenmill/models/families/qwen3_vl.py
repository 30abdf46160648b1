"""Qwen3-VL's language models: Qwen3 with M-RoPE and no window, whose first layers take more of each image."""

from dataclasses import replace
from typing import Any

from tokenmill.models.families.base import FULL_ATTENTION
from tokenmill.models.families.gguf import EXPERT_KEYS, MROPE_KEYS, GgufContents, GgufFormat, mrope_scaling
from tokenmill.models.families.qwen2 import is_sparse_layer
from tokenmill.models.families.qwen3 import Qwen3
from tokenmill.models.spec import FeedForwardSpec, ModelSpec

_GGUF_KEYS = MROPE_KEYS | {"n_deepstack_layers": "num_deepstack_layers"}


def _from_gguf(contents: GgufContents) -> dict[str, Any]:
    return {"rope_scaling": mrope_scaling(contents)}


class Qwen3Vl(Qwen3):
    model_type = "qwen3_vl"
    config_keys = {"num_deepstack_layers"}
    unused_config_keys = {"use_qk_norm"}
    defaults = {"num_key_value_heads": 32, "head_dim": 128, "rope_theta": 500_000}
    reads_layer_types = False
    mrope_section = (24, 20, 20)
    gguf = GgufFormat(architecture="qwen3vl", keys=_GGUF_KEYS, complete_config=_from_gguf)

    def spec(self) -> ModelSpec:
        # The tower's config gives it, and a layer that the model lacks takes nothing.
        num_deepstack_layers = self.config.count("num_deepstack_layers", 0, least=0)
        return replace(super().spec(), num_deepstack_layers=min(num_deepstack_layers, self.num_layers))

    @property
    def has_sliding_window(self) -> bool:
        return False

    def default_layer_type(self, index: int) -> str:
        return FULL_ATTENTION


class Qwen3VlMoe(Qwen3Vl):
    model_type = "qwen3_vl_moe"
    defaults = {"num_key_value_heads": 16, "rope_theta": 500_000, "tie_word_embeddings": True}
    gguf = GgufFormat(
        architecture="qwen3vlmoe",
        keys=_GGUF_KEYS | EXPERT_KEYS | {"expert_feed_forward_length": "moe_intermediate_size"},
        complete_config=_from_gguf,
    )

    def feed_forward(self, index: int) -> FeedForwardSpec:
        if not is_sparse_layer(self.config, index):
            return self.mlp()
        return self.moe(self.mlp("moe_intermediate_size"))
