"""Qwen3.5 and Qwen3-Next: Gated DeltaNet, with gated attention in every fourth layer."""

from dataclasses import replace
from typing import Any, ClassVar

from tokenmill.models.families.base import FULL_ATTENTION, Family
from tokenmill.models.families.gguf import MROPE_KEYS, GgufContents, GgufFormat, mrope_scaling
from tokenmill.models.families.mtp import MtpNames
from tokenmill.models.families.qwen2 import is_sparse_layer
from tokenmill.models.spec import AttentionSpec, DeltaRuleSpec, FeedForwardSpec, MixerSpec, ModelSpec, MoESpec

_LINEAR_ATTENTION = "linear_attention"
_MAX_LINEAR_HEAD_SIZE = 256

_GGUF_KEYS = {
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
    "ssm.inner_size": None,
    "full_attention_interval": "full_attention_interval",
    "attention.recurrent_layers": None,
    "nextn_predict_layers": "mtp_num_hidden_layers",
    "rope.dimension_count": None,
}
_GGUF_MOE_KEYS = {
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    # Every layer has experts, so a file need not have it.
    "feed_forward_length": None,
}
_GGUF_TENSOR_NAMES = {
    "post_attention_layernorm": "post_attention_norm",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_qkv_z": "attn_qkv_gate",
    "linear_attn.in_proj_qkvz": "ssm_in",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b_a": "ssm_beta_alpha",
    "linear_attn.in_proj_ba": "ssm_ba",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "mlp.shared_expert.gate_proj": "ffn_gate_shexp",
    "mlp.shared_expert.up_proj": "ffn_up_shexp",
    "mlp.shared_expert.down_proj": "ffn_down_shexp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
}


def _from_gguf(contents: GgufContents) -> dict[str, Any]:
    metadata = contents.metadata
    num_heads = metadata.count("ssm.time_step_rank")
    inner_size = metadata.count("ssm.inner_size")
    if inner_size % num_heads:
        raise metadata.fault("ssm.inner_size", f"is {inner_size}, which {num_heads} heads do not divide")

    # The file counts the blocks of the multi-token prediction head, which come last, as layers.
    num_blocks = metadata.count("block_count")
    num_layers = num_blocks - metadata.count("nextn_predict_layers", 0, least=0)
    is_recurrent = metadata.items("attention.recurrent_layers")
    if is_recurrent and len(is_recurrent) != num_blocks:
        raise metadata.fault("attention.recurrent_layers", f"has {len(is_recurrent)} entries for {num_blocks} blocks")
    return {
        "num_hidden_layers": num_layers,
        "layer_types": [_LINEAR_ATTENTION if each else FULL_ATTENTION for each in is_recurrent[:num_layers]],
        "linear_value_head_dim": inner_size // num_heads,
        "rope_scaling": mrope_scaling(contents),
    }


_GGUF = GgufFormat(
    architecture="qwen35",
    keys=_GGUF_KEYS | MROPE_KEYS,
    complete_config=_from_gguf,
    tensor_names=_GGUF_TENSOR_NAMES,
    norm_offset=1,
    tiles_value_heads=True,
)


class Qwen35(Family):
    model_type = "qwen3_5"
    config_keys = {
        "attn_output_gate",
        "full_attention_interval",
        "linear_conv_kernel_dim",
        "linear_key_head_dim",
        "linear_num_key_heads",
        "linear_num_value_heads",
        "linear_value_head_dim",
        "output_gate_type",
        "shared_expert_intermediate_size",
    }
    unused_config_keys = {"mamba_ssm_dtype", "mtp_num_hidden_layers", "mtp_use_dedicated_embeddings"}
    defaults = {
        "num_key_value_heads": 4,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
    }
    known_layer_types = (FULL_ATTENTION, _LINEAR_ATTENTION)
    allows_partial_rope = True
    mrope_section: ClassVar[tuple[int, ...]] = (11, 11, 10)
    gguf = _GGUF
    mtp_names = MtpNames(
        embedding_norm="model.mtp.pre_fc_norm_embedding",
        hidden_norm="model.mtp.pre_fc_norm_hidden",
        projection="model.mtp.fc",
        layer="model.mtp.layers.0",
        final_norm="model.mtp.norm",
    )

    def spec(self) -> ModelSpec:
        return replace(super().spec(), norm_offset=1)

    def check(self) -> None:
        super().check()
        config = self.config
        # transformers reads neither of these, and other engines do.
        if not config.flag("attn_output_gate", True):
            raise config.unsupported("attn_output_gate", "is false, but this family's attention always has a gate")
        gate = config.text("output_gate_type", "silu")
        if gate not in ("silu", "swish"):
            raise config.unsupported("output_gate_type", f"is {gate!r}; supported: silu")
        if config.count("linear_conv_kernel_dim") < 2:
            raise config.unsupported("linear_conv_kernel_dim", "is 1, so the convolutions would have no state")
        for key in ("linear_key_head_dim", "linear_value_head_dim"):
            size = config.count(key)
            if size % 16 or size > _MAX_LINEAR_HEAD_SIZE:
                raise config.unsupported(key, f"is {size}; it must be a multiple of 16, up to {_MAX_LINEAR_HEAD_SIZE}")

    def default_layer_type(self, index: int) -> str:
        interval = self.config.count("full_attention_interval", 4)
        if (index + 1) % interval:
            return _LINEAR_ATTENTION
        return FULL_ATTENTION

    def mixer(self, index: int) -> MixerSpec:
        if self.layer_types[index] == FULL_ATTENTION:
            return self.attention(index)
        return self.delta_rule()

    def attention(self, index: int) -> AttentionSpec:
        bias = self.config.flag("attention_bias")
        has_gate = self.config.flag("attn_output_gate", True)
        return replace(super().attention(index), qkv_bias=bias, output_bias=bias, qk_norm=True, output_gate=has_gate)

    def delta_rule(self) -> DeltaRuleSpec:
        config = self.config
        num_heads = config.count("linear_num_value_heads")
        num_key_heads = config.count("linear_num_key_heads")
        if num_heads % num_key_heads:
            reason = f"is {num_key_heads}, which does not divide {num_heads} value heads"
            raise config.fault("linear_num_key_heads", reason)
        return DeltaRuleSpec(
            hidden_size=self.hidden_size,
            num_heads=num_heads,
            num_key_heads=num_key_heads,
            key_head_size=config.count("linear_key_head_dim"),
            value_head_size=config.count("linear_value_head_dim"),
            kernel_size=config.count("linear_conv_kernel_dim"),
        )


class Qwen35Moe(Qwen35):
    model_type = "qwen3_5_moe"
    defaults = Qwen35.defaults | {"num_key_value_heads": 2, "shared_expert_intermediate_size": 512}
    gguf = replace(_GGUF, architecture="qwen35moe", keys=_GGUF_KEYS | MROPE_KEYS | _GGUF_MOE_KEYS)

    def feed_forward(self, index: int) -> FeedForwardSpec:
        return self.moe_with_shared_expert()

    def moe_with_shared_expert(self) -> MoESpec:
        moe = self.moe(self.mlp("moe_intermediate_size"), count_key="num_experts")
        return replace(moe, shared_expert=self.mlp("shared_expert_intermediate_size"))


class Qwen3Next(Qwen35Moe):
    model_type = "qwen3_next"
    mrope_section = ()
    gguf = replace(_GGUF, architecture="qwen3next", keys=_GGUF_KEYS | _GGUF_MOE_KEYS, tiles_value_heads=False)

    def delta_rule(self) -> DeltaRuleSpec:
        return replace(super().delta_rule(), interleaved_projections=True)

    def feed_forward(self, index: int) -> FeedForwardSpec:
        if not (self.config.count("num_experts", least=0) and is_sparse_layer(self.config, index)):
            return self.mlp()
        return replace(self.moe_with_shared_expert(), renormalize=self.config.flag("norm_topk_prob", True))
