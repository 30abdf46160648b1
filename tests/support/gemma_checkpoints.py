"""Tiny random checkpoints of Gemma 4, with their configs and tensors as Google releases them."""

import copy
import json

import torch
import transformers
from safetensors.torch import load_file, save_file

_ATTENTION = {
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention", "full_attention"] * 3,
    "sliding_window": 24,
    "head_dim": 32,
    "global_head_dim": 64,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "use_bidirectional_attention": "vision",
    "final_logit_softcapping": 4.0,
    "tie_word_embeddings": True,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 2000.0},
    },
}
EXPERTS = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 3, "moe_intermediate_size": 128}
ON_DEVICE = {"hidden_size_per_layer_input": 32, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
# No released model has all of gemma4's features at once.
FAMILIES = {"gemma4": _ATTENTION | EXPERTS | ON_DEVICE, "gemma4_unified": _ATTENTION}
MODEL_TYPES = [*FAMILIES, "gemma4_text", "gemma4_unified_text"]
# What sets each released size apart.
SIZES = {
    "E2B": _ATTENTION
    | ON_DEVICE
    | {"attention_k_eq_v": False, "num_global_key_value_heads": None, "use_bidirectional_attention": None},
    "26B-A4B": _ATTENTION | EXPERTS | {"hidden_size_per_layer_input": 0},
    "31B": _ATTENTION | {"hidden_size_per_layer_input": 0},
}

MEDIA_TOKENS = {
    "boi_token_id": 330,
    "eoi_token_id": 331,
    "image_token_id": 332,
    "video_token_id": 333,
    "boa_token_id": 334,
    "eoa_token_index": 335,
    "audio_token_id": 336,
}
TOWERS = {
    "gemma4": {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "position_embedding_size": 256,
        "standardize": True,
    },
    "gemma4_unified": {"mm_embed_dim": 32, "output_proj_dims": 32},
}
_GLOBAL_KEYS = ("global_head_dim", "num_global_key_value_heads")


def write(folder, family, values, dtype):
    """`values` are the language model's, but for `vision_config`, `audio_config` and `MEDIA_TOKENS`.

    A model with towers is written as released. A text model is left as transformers saves it, with per_layer_config.
    """
    values = copy.deepcopy(values)
    if "unified" not in family:
        values.setdefault("vocab_size_per_layer_input", values["vocab_size"])
    config = _config(family, values)
    torch.manual_seed(0)
    model = _auto_class(config).from_config(config)
    _randomize(model)
    model.to(dtype).save_pretrained(folder)
    if family in FAMILIES:
        _spell_as_released(folder / "config.json", values)
        _add_unused_kv(folder / "model.safetensors", config.text_config)


def load(folder, **options):
    return _auto_class(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(folder, **options)


def _auto_class(config):
    if hasattr(config, "text_config"):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _config(family, values):
    if family not in FAMILIES:
        return transformers.AutoConfig.for_model(family, **values)
    outer = {key: values.pop(key, default) for key, default in MEDIA_TOKENS.items()}
    outer["vision_config"] = TOWERS[family] | values.pop("vision_config", {})
    outer["audio_config"] = values.pop("audio_config", None)
    outer["tie_word_embeddings"] = values["tie_word_embeddings"]
    return transformers.AutoConfig.for_model(family, text_config=copy.deepcopy(values), **outer)


def _randomize(model):
    """Large enough that attention is sharp, and that a lost norm weight or scale shows."""
    for name, parameter in model.named_parameters():
        if name.endswith(("q_norm.weight", "k_norm.weight")):
            # Scores are not divided by the root of the head's size, so these must be small.
            torch.nn.init.normal_(parameter, mean=0.45, std=0.1)
        elif name.endswith("router.scale"):
            torch.nn.init.normal_(parameter, mean=10, std=3)
        elif parameter.ndim == 1:
            torch.nn.init.normal_(parameter, mean=float(not name.endswith("bias")), std=0.2)
        elif parameter.ndim > 1:
            torch.nn.init.normal_(parameter, std=1.2 * parameter.shape[-1] ** -0.5)
    for name, buffer in model.named_buffers():
        if name.endswith(("layer_scalar", "std_scale")):
            buffer.uniform_(0.4, 1.2)
        elif name.endswith("std_bias"):
            buffer.normal_(std=0.2)


def _spell_as_released(path, values):
    config = json.loads(path.read_text())
    text_config = config["text_config"]
    if "per_layer_config" not in values:
        del text_config["per_layer_config"]
        text_config |= {key: values[key] for key in _GLOBAL_KEYS if key in values}
    path.write_text(json.dumps(config))


def _add_unused_kv(path, config):
    """Layers that read another's KV still have these in the released files."""
    tensors = load_file(path)
    for index in range(config.num_hidden_layers - config.num_kv_shared_layers, config.num_hidden_layers):
        source = config.layer_types.index(config.layer_types[index])
        for module in ("k_proj", "v_proj", "k_norm"):
            name = f"model.language_model.layers.{{}}.self_attn.{module}.weight"
            if name.format(source) in tensors:
                tensors[name.format(index)] = -tensors[name.format(source)]
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, path, metadata={"format": "pt"})
