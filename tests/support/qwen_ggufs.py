"""What a GGUF file of Qwen3.5, Qwen3-Next or Qwen3-VL holds. scripts/check_gguf.py tries the real converter."""

import re

import numpy as np

ARCHITECTURES = {
    "qwen3_5": "qwen35",
    "qwen3_5_moe": "qwen35moe",
    "qwen3_next": "qwen3next",
    "qwen3_vl": "qwen3vl",
    "qwen3_vl_moe": "qwen3vlmoe",
}


def describe(out, model):
    config = model.config.get_text_config()
    rope = config.rope_parameters
    out.add_block_count(config.num_hidden_layers)
    out.add_context_length(config.max_position_embeddings)
    out.add_embedding_length(config.hidden_size)
    out.add_head_count(config.num_attention_heads)
    out.add_head_count_kv(config.num_key_value_heads)
    out.add_key_length(config.head_dim)
    out.add_layer_norm_rms_eps(config.rms_norm_eps)
    out.add_rope_freq_base(rope["rope_theta"])
    if hasattr(config, "intermediate_size"):
        out.add_feed_forward_length(config.intermediate_size)
    if "mrope_section" in rope:
        out.add_rope_dimension_sections([*rope["mrope_section"], 0])
    if hasattr(config, "num_experts"):
        out.add_expert_count(config.num_experts)
        out.add_expert_used_count(config.num_experts_per_tok)
        out.add_expert_feed_forward_length(config.moe_intermediate_size)
    if hasattr(config, "shared_expert_intermediate_size"):
        out.add_expert_shared_feed_forward_length(config.shared_expert_intermediate_size)
    if not _is_hybrid(config):
        out.add_num_deepstack_layers(len(model.config.vision_config.deepstack_visual_indexes))
        return
    out.add_rope_dimension_count(int(config.head_dim * rope["partial_rotary_factor"]))
    out.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
    out.add_ssm_state_size(config.linear_key_head_dim)
    out.add_ssm_group_count(config.linear_num_key_heads)
    out.add_ssm_time_step_rank(config.linear_num_value_heads)
    out.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)
    out.add_full_attention_interval(config.layer_types.index("full_attention") + 1)


def tensors(model):
    """Under names that the gguf package maps to its own."""
    config = model.config.get_text_config()
    for name, tensor in model.state_dict().items():
        if ".visual." in name or (name == "lm_head.weight" and model.config.tie_word_embeddings):
            continue
        name = name.replace("language_model.", "")
        values = tensor.float().numpy()
        if ".linear_attn." in name:
            yield from _delta_rule_tensors(name, values, config)
        elif name.endswith("norm.weight") and _is_hybrid(config):
            yield name, values + 1
        elif name.endswith("experts.gate_up_proj"):
            for role, half in zip(("gate", "up"), np.split(values, 2, axis=1), strict=True):
                yield name.replace("gate_up_proj", f"{role}_proj.weight"), half
        elif name.endswith("experts.down_proj"):
            yield f"{name}.weight", values
        elif name.endswith("shared_expert_gate.weight"):
            yield name, values[0]
        else:
            yield name, values


def _is_hybrid(config):
    return hasattr(config, "linear_num_key_heads")


def _delta_rule_tensors(name, values, config):
    num_keys = config.linear_num_key_heads
    key_size = num_keys * config.linear_key_head_dim
    value_size = config.linear_num_value_heads * config.linear_value_head_dim

    def tiled(rows):
        """Each key head's first value head, then each one's second, and so on."""
        by_key = rows.reshape(num_keys, config.linear_num_value_heads // num_keys, -1)
        return by_key.swapaxes(0, 1).reshape(rows.shape)

    module = re.search(r"linear_attn\.(\w+)", name)[1]
    if config.model_type != "qwen3_next":
        if module in ("in_proj_qkv", "conv1d"):
            values = np.concatenate([values[: 2 * key_size], tiled(values[2 * key_size :])])
        elif module == "out_proj":
            values = tiled(values.T).T
        elif module != "norm":
            values = tiled(values)

    if module == "in_proj_qkvz":
        ends = np.cumsum([key_size, key_size, value_size]) // num_keys
        parts = np.split(values.reshape(num_keys, -1, config.hidden_size), ends, axis=1)
        *qkv, z = (part.reshape(-1, config.hidden_size) for part in parts)
        yield name.replace("qkvz", "qkv"), np.concatenate(qkv)
        yield name.replace("qkvz", "z"), z
    elif module == "A_log":
        yield name, -np.exp(values)
    elif module == "dt_bias":
        yield name.replace("dt_bias", "dt_proj.bias"), values
    elif module == "conv1d":
        yield name, values.squeeze(1)
    else:
        yield name, values
