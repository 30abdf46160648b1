"""Gemma 4 in GGUF. The plain keys describe the full layers, and those that end in _swa the windowed ones."""

from typing import Any

from tokenmill.json_config import Config
from tokenmill.models.families.base import FULL_ATTENTION, SLIDING_ATTENTION
from tokenmill.models.families.gguf import WINDOW_PATTERN_KEYS, GgufContents, GgufFormat, window_layer_types

# What llama.cpp's converter divides a frequency by, so that its pair does not turn.
_UNROTATED_FACTOR = 1e29


def _complete_config(contents: GgufContents) -> dict[str, Any]:
    metadata = contents.metadata
    num_layers = contents.config["num_hidden_layers"]
    layer_types = window_layer_types(contents).get("layer_types", [])
    if len(layer_types) != num_layers or layer_types[-1] != FULL_ATTENTION:
        reason = f"should have a flag for each of {num_layers} layers, and no window in the last"
        raise metadata.fault("attention.sliding_window_pattern", reason)

    window_head_size = metadata.count("attention.key_length_swa")
    for key in ("attention.value_length_swa", "rope.dimension_count_swa"):
        if metadata.count(key, window_head_size) != window_head_size:
            raise metadata.unsupported(key, "differs from attention.key_length_swa")
    head_sizes = {SLIDING_ATTENTION: window_head_size, FULL_ATTENTION: contents.config["head_dim"]}
    kv_heads = _for_each_layer(metadata, "attention.head_count_kv", num_layers)
    per_layer_config = {
        str(index): {"head_dim": head_sizes[layer_type], "num_key_value_heads": kv_heads[index]}
        for index, layer_type in enumerate(layer_types)
    }

    full_layer = f"blk.{layer_types.index(FULL_ATTENTION)}"
    has_values = any(f"{full_layer}.{name}.weight" in contents.tensor_names for name in ("attn_v", "attn_qkv"))
    per_layer_embedding_size = metadata.count("embedding_length_per_layer_input", 0, least=0)
    return _mlp_sizes(metadata, num_layers) | {
        "model_type": "gemma4_text",
        "layer_types": layer_types,
        "head_dim": window_head_size,
        "num_key_value_heads": kv_heads[0],
        "per_layer_config": per_layer_config,
        "attention_k_eq_v": not has_values,
        "enable_moe_block": bool(contents.config["num_experts"]),
        "hidden_size_per_layer_input": per_layer_embedding_size,
        "vocab_size_per_layer_input": contents.config["vocab_size"],
        # The file does not say. Of the released models, those with per-layer embeddings are causal throughout.
        "use_bidirectional_attention": None if per_layer_embedding_size else "vision",
        "rope_scaling": None,
        "rope_parameters": {
            SLIDING_ATTENTION: {"rope_type": "default", "rope_theta": metadata.number("rope.freq_base_swa", 1e4)},
            FULL_ATTENTION: _proportional_rope(contents),
        },
    }


def _for_each_layer(metadata: Config, key: str, num_layers: int) -> list[int]:
    if not isinstance(metadata.values.get(key), list):
        return [metadata.count(key)] * num_layers
    values = metadata.items(key)
    if len(values) != num_layers:
        raise metadata.fault(key, f"has {len(values)} entries for {num_layers} layers")
    return [metadata.under({key: value}).count(key) for value in values]


def _mlp_sizes(metadata: Config, num_layers: int) -> dict[str, Any]:
    sizes = _for_each_layer(metadata, "feed_forward_length", num_layers)
    num_shared = metadata.count("attention.shared_kv_layers", 0, least=0)
    is_double_wide = len(set(sizes)) > 1
    if is_double_wide:
        for index, size in enumerate(sizes):
            factor = 2 if index >= num_layers - num_shared else 1
            if size != factor * sizes[0]:
                reason = "differs between layers, and is not just twice as wide in those that share KV"
                raise metadata.unsupported("feed_forward_length", reason)
    return {"intermediate_size": sizes[0], "use_double_wide_mlp": is_double_wide}


def _proportional_rope(contents: GgufContents) -> dict[str, Any]:
    """rope_freqs has a 1 for each pair that turns, and then a huge number for each that does not."""
    factors = contents.config["rope_scaling"].get("factors", [])
    num_rotated = factors.count(1)
    is_proportional = num_rotated and all(factor >= _UNROTATED_FACTOR for factor in factors[num_rotated:])
    if not is_proportional or 2 * len(factors) != contents.config["head_dim"]:
        raise contents.metadata.unsupported("rope_freqs", "is not a tensor that describes proportional RoPE")
    return {
        "rope_type": "proportional",
        "rope_theta": contents.config["rope_theta"],
        "partial_rotary_factor": num_rotated / len(factors),
    }


GEMMA4_GGUF = GgufFormat(
    architecture="gemma4",
    keys=WINDOW_PATTERN_KEYS
    | {
        "attention.head_count_kv": None,
        "attention.key_length_swa": None,
        "attention.shared_kv_layers": "num_kv_shared_layers",
        "attention.value_length_swa": None,
        "embedding_length_per_layer_input": None,
        "expert_count": "num_experts",
        "expert_feed_forward_length": "moe_intermediate_size",
        "expert_used_count": "top_k_experts",
        "feed_forward_length": None,
        "final_logit_softcapping": "final_logit_softcapping",
        "rope.dimension_count_swa": None,
        "rope.freq_base_swa": None,
    },
    complete_config=_complete_config,
    tensor_names={
        "model.embed_tokens_per_layer": "per_layer_token_embd",
        "model.per_layer_model_projection": "per_layer_model_proj",
        "model.per_layer_projection_norm": "per_layer_proj_norm",
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        "post_feedforward_layernorm": "post_ffw_norm",
        "post_feedforward_layernorm_1": "post_ffw_norm_1",
        "post_feedforward_layernorm_2": "post_ffw_norm_2",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
        "per_layer_input_gate": "inp_gate",
        "per_layer_projection": "proj",
        "post_per_layer_input_norm": "post_norm",
        "layer_scalar": "layer_output_scale.weight",
    },
)
