"""LFM2: short convolutions in most layers, and attention with normed queries and keys in the rest."""

from dataclasses import replace
from typing import Any

from tokenmill.models.families.base import FULL_ATTENTION, Family
from tokenmill.models.families.gguf import GgufContents, GgufFormat
from tokenmill.models.spec import FeedForwardSpec, MixerSpec, MLPSpec, ModelSpec, ShortConvSpec

_CONV = "conv"


def _from_gguf(contents: GgufContents) -> dict[str, Any]:
    """The file has a count of KV heads for each layer, which is 0 for a convolution."""
    metadata = contents.metadata
    key = "attention.head_count_kv"
    counts = metadata.items(key)
    if len(counts) != contents.config["num_hidden_layers"]:
        raise metadata.fault(key, f"has {len(counts)} entries, but block_count differs")
    if len(set(counts) - {0}) != 1:
        raise metadata.unsupported(key, "should be the same in every attention layer, of which there must be one")
    return {
        "num_key_value_heads": next(count for count in counts if count),
        "layer_types": [FULL_ATTENTION if count else _CONV for count in counts],
        "conv_L_cache": metadata.count("shortconv.l_cache"),
        "conv_bias": any(name.endswith(".shortconv.in_proj.bias") for name in contents.tensor_names),
        # The converter has applied the rule already.
        "block_auto_adjust_ff_dim": False,
    }


class Lfm2(Family):
    model_type = "lfm2"
    config_keys = {
        "block_auto_adjust_ff_dim",
        "block_ff_dim",
        "block_ffn_dim_multiplier",
        "block_multiple_of",
        "conv_L_cache",
        "conv_bias",
        "full_attn_idxs",
        "norm_eps",
        "tie_embedding",
    }
    unused_config_keys = {
        "block_dim",
        "block_norm_eps",
        "block_use_swiglu",
        "conv_dim",
        "conv_dim_out",
        "num_heads",
        "theta",
        "use_pos_enc",
    }
    defaults = {"num_key_value_heads": 8, "tie_word_embeddings": True, "rope_theta": 1e6}
    known_layer_types = (FULL_ATTENTION, _CONV)
    tensor_names = {
        "model.norm": "model.embedding_norm",
        "input_layernorm": "operator_norm",
        "post_attention_layernorm": "ffn_norm",
        "self_attn.o_proj": "self_attn.out_proj",
        "self_attn.q_norm": "self_attn.q_layernorm",
        "self_attn.k_norm": "self_attn.k_layernorm",
        "mlp.gate_proj": "feed_forward.w1",
        "mlp.up_proj": "feed_forward.w3",
        "mlp.down_proj": "feed_forward.w2",
    }
    gguf = GgufFormat(
        architecture="lfm2",
        keys={
            "attention.head_count_kv": None,
            "attention.layer_norm_rms_epsilon": "norm_eps",
            "shortconv.l_cache": None,
        },
        complete_config=_from_gguf,
        tensor_names={
            "model.norm": "token_embd_norm",
            "conv.in_proj": "shortconv.in_proj",
            "conv.conv": "shortconv.conv",
            "conv.out_proj": "shortconv.out_proj",
        },
    )

    def spec(self) -> ModelSpec:
        config = self.config
        return replace(
            super().spec(),
            norm_epsilon=config.number("norm_eps", 1e-5),
            tie_word_embeddings=config.flag("tie_embedding", config.flag("tie_word_embeddings")),
        )

    def check(self) -> None:
        super().check()
        if FULL_ATTENTION not in self.layer_types:
            key = self.config.either("layer_types", "full_attn_idxs")
            raise self.config.unsupported(key, "leaves no attention layer, and there must be one")
        if self.config.count("conv_L_cache", 3) < 2:
            raise self.config.unsupported("conv_L_cache", "is 1, so the convolutions would have no state")

    def default_layer_type(self, index: int) -> str:
        if "full_attn_idxs" in self.config and index not in self.config.items("full_attn_idxs"):
            return _CONV
        return FULL_ATTENTION

    def mixer(self, index: int) -> MixerSpec:
        if self.layer_types[index] == FULL_ATTENTION:
            return replace(self.attention(index), qk_norm=True)
        return ShortConvSpec(
            hidden_size=self.hidden_size,
            num_channels=self.hidden_size,
            kernel_size=self.config.count("conv_L_cache", 3),
            bias=self.config.flag("conv_bias"),
        )

    def feed_forward(self, index: int) -> FeedForwardSpec:
        config = self.config
        size = config.count(config.either("block_ff_dim", "intermediate_size"))
        if config.flag("block_auto_adjust_ff_dim", True):
            # The config gives the width of an MLP with two matrices, and this one has three.
            size = int(config.number("block_ffn_dim_multiplier", 1) * (2 * size // 3))
            multiple = config.count("block_multiple_of", 256)
            size = -(-size // multiple) * multiple
            if not 0 < size < 2**31:
                raise config.fault("block_ffn_dim_multiplier", f"gives an MLP that is {size} wide")
        return MLPSpec(hidden_size=self.hidden_size, intermediate_size=size)
