"""Tiny random checkpoints of Qwen3.5, Qwen3-Next and Qwen3-VL, with their tensors as Qwen releases them."""

import copy
import re

import torch
import transformers
from safetensors.torch import save_file

_ROPE = {"rope_type": "default", "rope_theta": 1000.0}
_MROPE = _ROPE | {"mrope_section": [3, 3, 2], "mrope_interleaved": True}
_HYBRID = {
    "num_hidden_layers": 4,
    "full_attention_interval": 3,
    "head_dim": 32,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_conv_kernel_dim": 4,
}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 128}
_SHARED_EXPERT = {"shared_expert_intermediate_size": 160}
_QWEN35 = _HYBRID | {"rope_parameters": _MROPE | {"partial_rotary_factor": 0.5}, "mtp_num_hidden_layers": 1}
_VL = {"num_hidden_layers": 3, "rope_parameters": _MROPE}
FAMILIES = {
    "qwen3_5": _QWEN35,
    "qwen3_5_moe": _QWEN35 | _EXPERTS | _SHARED_EXPERT,
    "qwen3_next": _HYBRID | _EXPERTS | _SHARED_EXPERT | {"rope_parameters": _ROPE | {"partial_rotary_factor": 0.25}},
    "qwen3_vl": _VL,
    "qwen3_vl_moe": _VL | _EXPERTS,
}
MODEL_TYPES = [*FAMILIES, "qwen3_5_text", "qwen3_5_moe_text"]

IMAGE_TOKENS = {
    "vision_start_token_id": 330,
    "vision_end_token_id": 331,
    "image_token_id": 332,
    "video_token_id": 333,
}
TOWER = {
    "depth": 3,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_heads": 2,
    "patch_size": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "num_position_embeddings": 16,
}


def write(folder, family, values, dtype):
    """`values` are the language model's, but for `vision_config` and `IMAGE_TOKENS`, which replace the defaults.

    Unless they set `stacked_experts`, each family's experts are stored as in its BF16 release.
    `output_scale` multiplies each block's output. At 1, the model amplifies errors too much to test rounded weights.
    """
    values = copy.deepcopy(values)
    is_stacked = values.pop("stacked_experts", family != "qwen3_next")
    output_scale = values.pop("output_scale", 1)
    config = _config(family, values)
    torch.manual_seed(0)
    model = _auto_class(config).from_config(config)
    _randomize(model, is_hybrid="_vl" not in family)

    tensors = model.state_dict()
    for name, tensor in tensors.items():
        if re.search(r"\.(o|out|down)_proj", name):
            tensor *= output_scale
    if config.tie_word_embeddings:
        del tensors["lm_head.weight"]
    if not is_stacked:
        tensors = _unstacked(tensors)
    elif family == "qwen3_vl_moe":
        tensors = {name: each.mT if ".experts." in name else each for name, each in tensors.items()}
    if family in ("qwen3_5", "qwen3_5_moe", "qwen3_next"):
        tensors |= _mtp_head(tensors, config.get_text_config())

    config.architectures = [type(model).__name__]
    config.dtype = dtype
    config.save_pretrained(folder)
    model.generation_config.save_pretrained(folder)
    tensors = {name: each.to(dtype).contiguous().clone() for name, each in tensors.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def load(folder, **options):
    return _auto_class(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(folder, **options)


def _auto_class(config):
    if hasattr(config, "vision_config"):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _config(family, values):
    if family.startswith("qwen3_5_moe"):
        # Every layer has experts, so its configs have no such key.
        values.pop("intermediate_size", None)
    if family == "qwen3_next" or family.endswith("_text"):
        return transformers.AutoConfig.for_model(family, **values)
    tower = TOWER | {"out_hidden_size": values["hidden_size"]}
    if "_vl" in family:
        tower["deepstack_visual_indexes"] = [0, 1]
    tower |= values.pop("vision_config", {})
    tokens = {key: values.pop(key, default) for key, default in IMAGE_TOKENS.items()}
    return transformers.AutoConfig.for_model(
        family, text_config=values, vision_config=tower, tie_word_embeddings=values["tie_word_embeddings"], **tokens
    )


def _randomize(model, is_hybrid):
    """Large enough that attention is sharp, and that a lost bias or norm weight shows."""
    for name, parameter in model.named_parameters():
        is_norm = "norm" in name and name.endswith("weight")
        adds_one = is_hybrid and ".visual." not in name and not name.endswith("linear_attn.norm.weight")
        if name.endswith("A_log"):
            # From heads that forget in a token or two to heads that remember a hundred.
            torch.nn.init.uniform_(parameter, -5, 0.5)
        elif name.endswith(("conv1d.weight", "dt_bias")):
            torch.nn.init.normal_(parameter, std=0.5)
        elif parameter.ndim == 1:
            torch.nn.init.normal_(parameter, mean=float(is_norm and not adds_one), std=0.15)
        elif name.endswith("patch_embed.proj.weight"):
            torch.nn.init.normal_(parameter, std=parameter[0].numel() ** -0.5)
        else:
            torch.nn.init.normal_(parameter, std=1.2 * parameter.shape[-1] ** -0.5)


def _unstacked(tensors):
    found = {}
    for name, tensor in tensors.items():
        prefix, _, role = name.rpartition(".")
        if not prefix.endswith(".experts"):
            found[name] = tensor
            continue
        roles = ["gate_proj", "up_proj"] if role == "gate_up_proj" else [role]
        for expert, matrix in enumerate(tensor):
            for own_role, part in zip(roles, matrix.chunk(len(roles)), strict=True):
                found[f"{prefix}.{expert}.{own_role}.weight"] = part
    return found


def _mtp_head(tensors, config):
    """The multi-token prediction head, which transformers does not build. Its layer copies one with attention."""
    if "full_attention" not in config.layer_types:
        return {}
    head = {"mtp.fc.weight": torch.randn(config.hidden_size, 2 * config.hidden_size) / 10}
    for norm in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
        head[f"mtp.{norm}.weight"] = torch.randn(config.hidden_size) / 10
    layer = re.compile(rf".*\.layers\.{config.layer_types.index('full_attention')}\.(.*)")
    for name, tensor in tensors.items():
        match = layer.fullmatch(name)
        if match:
            head[f"mtp.layers.0.{match[1]}"] = -tensor
    return head
