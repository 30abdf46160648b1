"""Qwen2: biases on queries, keys and values, and an optional window in the later layers."""

from dataclasses import replace

from tokenmill.json_config import Config
from tokenmill.models.families.base import FULL_ATTENTION, SLIDING_ATTENTION, Family
from tokenmill.models.families.gguf import GgufFormat
from tokenmill.models.spec import AttentionSpec, FeedForwardSpec


class Qwen2(Family):
    model_type = "qwen2"
    unused_config_keys = {"dual_chunk_attention_config", "use_mrope"}
    defaults = {"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}
    gguf = GgufFormat(architecture="qwen2")

    @property
    def has_sliding_window(self) -> bool:
        return self.config.flag("use_sliding_window") and super().has_sliding_window

    def default_layer_type(self, index: int) -> str:
        if index >= self.config.count("max_window_layers", least=0):
            return SLIDING_ATTENTION
        return FULL_ATTENTION

    def attention(self, index: int) -> AttentionSpec:
        return replace(super().attention(index), qkv_bias=True)


class Qwen2Moe(Qwen2):
    model_type = "qwen2_moe"
    is_served = False
    defaults = Qwen2.defaults | {"num_key_value_heads": 16}

    def feed_forward(self, index: int) -> FeedForwardSpec:
        if not is_sparse_layer(self.config, index):
            return self.mlp()
        moe = self.moe(self.mlp("moe_intermediate_size"))
        if not self.config.values.get("shared_expert_intermediate_size"):
            return moe
        return replace(moe, shared_expert=self.mlp("shared_expert_intermediate_size"))


def is_sparse_layer(config: Config, index: int) -> bool:
    step = config.count("decoder_sparse_step", 1)
    return index not in config.items("mlp_only_layers") and (index + 1) % step == 0
