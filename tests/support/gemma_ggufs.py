"""What a GGUF file of Gemma 4 holds. scripts/check_gguf.py tries the real converter."""

import numpy as np

from support import gemma_checkpoints

ARCHITECTURES = dict.fromkeys(gemma_checkpoints.MODEL_TYPES, "gemma4")


def describe(out, model):
    config = model.config.get_text_config()
    layers = model.get_decoder().layers
    window_head_size = config.per_layer_config["sliding_attention"].head_dim
    full_head_size = config.per_layer_config["full_attention"].head_dim
    out.add_block_count(config.num_hidden_layers)
    out.add_context_length(config.max_position_embeddings)
    out.add_embedding_length(config.hidden_size)
    out.add_feed_forward_length([layer.mlp.intermediate_size for layer in layers])
    out.add_head_count(config.num_attention_heads)
    out.add_head_count_kv([config.per_layer_config[index].num_key_value_heads for index in range(len(layers))])
    out.add_key_length(full_head_size)
    out.add_value_length(full_head_size)
    out.add_rope_dimension_count(full_head_size)
    out.add_key_length_swa(window_head_size)
    out.add_value_length_swa(window_head_size)
    out.add_rope_dimension_count_swa(window_head_size)
    out.add_layer_norm_rms_eps(config.rms_norm_eps)
    out.add_sliding_window(config.sliding_window)
    out.add_sliding_window_pattern([layer_type == "sliding_attention" for layer_type in config.layer_types])
    out.add_shared_kv_layers(config.num_kv_shared_layers)
    out.add_embedding_length_per_layer_input(getattr(config, "hidden_size_per_layer_input", 0))
    out.add_final_logit_softcapping(config.final_logit_softcapping)
    if getattr(config, "enable_moe_block", False):
        out.add_expert_count(config.num_experts)
        out.add_expert_used_count(config.top_k_experts)
        out.add_expert_feed_forward_length(config.moe_intermediate_size)

    full_rope = config.rope_parameters["full_attention"]
    out.add_rope_freq_base(full_rope["rope_theta"])
    out.add_rope_freq_base_swa(config.rope_parameters["sliding_attention"]["rope_theta"])
    factors = np.full(full_head_size // 2, 1e30, np.float32)
    factors[: int(len(factors) * full_rope["partial_rotary_factor"])] = 1
    out.add_tensor("rope_freqs.weight", factors)


def tensors(model):
    """Under names that the gguf package maps to its own."""
    for name, tensor in model.get_decoder().state_dict().items():
        if name.endswith(("layer_scalar", "experts.gate_up_proj", "experts.down_proj")):
            name += ".weight"
        name = name.replace("router.scale", "router.proj.scale")
        name = name.replace("router.per_expert_scale", "experts.down_proj.scale")
        yield f"model.{name}", tensor.float().numpy()
