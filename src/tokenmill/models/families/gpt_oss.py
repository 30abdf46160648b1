"""gpt-oss: experts with biases and a clipped gate, attention sinks, and a window in every other layer."""

from dataclasses import replace

from tokenmill.models.families.base import FULL_ATTENTION, SLIDING_ATTENTION
from tokenmill.models.families.gguf import EXPERT_KEYS, WINDOW_PATTERN_KEYS, GgufFormat, window_layer_types
from tokenmill.models.families.llama import Llama
from tokenmill.models.spec import Activation, AttentionSpec, FeedForwardSpec, ModelSpec


class GptOss(Llama):
    model_type = "gpt_oss"
    config_keys = {"swiglu_alpha", "swiglu_limit"}
    unused_config_keys = {"experts_per_token", "initial_context_length"}
    defaults = {
        "num_key_value_heads": 8,
        "head_dim": 64,
        "sliding_window": 128,
        "attention_bias": True,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150_000,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 32.0,
            "truncate": False,
            "original_max_position_embeddings": 4096,
        },
    }
    reads_layer_types = True
    gguf = GgufFormat(
        architecture="gpt-oss",
        keys=WINDOW_PATTERN_KEYS | EXPERT_KEYS,
        complete_config=window_layer_types,
        tensor_names={"post_attention_layernorm": "post_attention_norm"},
        truncates_yarn=False,
    )

    def spec(self) -> ModelSpec:
        return replace(super().spec(), overflows_float16=True)

    def default_layer_type(self, index: int) -> str:
        if index % 2:
            return FULL_ATTENTION
        return SLIDING_ATTENTION

    def attention(self, index: int) -> AttentionSpec:
        return replace(super().attention(index), sinks=True)

    def feed_forward(self, index: int) -> FeedForwardSpec:
        activation = Activation(
            slope=self.config.number("swiglu_alpha", 1.702),
            limit=self.config.number("swiglu_limit", 7),
            shift=1,
        )
        expert = replace(self.mlp(), activation=activation, bias=True)
        return replace(self.moe(expert), interleaved_gate_up=True)
