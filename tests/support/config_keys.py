"""Lists the keys of a config from transformers' own code, so that a key with no test case is noticed."""

import dataclasses
import importlib
import inspect
import json
import re

import torch
import transformers
from transformers import masking_utils

# Tiny models gain nothing from threads, which spin when cores are shared.
torch.set_num_threads(1)

_READ = re.compile(r"\bconfig\.([a-z]\w*)\b(?!\()|attr\((?:self\.)?config, \"(\w+)\"")
_LEGACY = re.compile(r"kwargs\.(?:get|pop)\(\s*\"(\w+)\"")

# These cannot change a forward pass at inference, or only name things.
WITHOUT_EFFECT = re.compile(
    r".*(dropout|pdrop).*|(bos|eos)_token_id|output_.*|router_(aux_loss_coef|jitter_noise)|initializer_range"
    r"|use_cache|return_dict|(torch_)?dtype|transformers_version|chunk_size_feed_forward|pretraining_tp|label2id"
    r"|_commit_hash|name_or_path|(attn|experts)_implementation"
)


def keys_of(family):
    """The config class's fields, the older keys that it converts, and all that the model and its masks read."""
    config_class = transformers.CONFIG_MAPPING[family]
    modeling = importlib.import_module(config_class.__module__.replace(".configuration_", ".modeling_"))
    masks = (masking_utils.create_causal_mask, masking_utils.create_sliding_window_causal_mask)
    keys = {field.name for field in dataclasses.fields(config_class)} | config_class.attribute_map.keys()
    for source in map(inspect.getsource, (modeling, *masks)):
        keys |= {plain or quoted for plain, quoted in _READ.findall(source)}
    converters = [config_class.__post_init__, transformers.PreTrainedConfig.__post_init__]
    if "rope_parameters" in keys:
        converters.append(config_class.convert_rope_params_to_dict)
    for source in map(inspect.getsource, converters):
        keys |= set(_LEGACY.findall(source))
    return {key for key in keys if not WITHOUT_EFFECT.fullmatch(key)}


def write_model(folder, values, auto_class):
    """Random weights for a config.json of exactly `values`. Returns the model that transformers reads from them."""

    def write_config():
        (folder / "config.json").write_text(json.dumps(values))

    folder.mkdir(exist_ok=True)
    write_config()
    torch.manual_seed(0)
    model = auto_class.from_config(transformers.AutoConfig.from_pretrained(folder), dtype=torch.float32)
    for name, parameter in model.named_parameters():
        is_scale = "norm" in name.lower() and name.endswith("weight") and not _adds_one(values["model_type"], name)
        # Large enough that attention is sharp, and that a lost bias or norm weight shows.
        torch.nn.init.normal_(parameter, mean=float(is_scale), std=0.15)
    model.save_pretrained(folder)
    write_config()
    return model.eval()


def _adds_one(model_type, norm_name):
    if model_type.startswith(("qwen3_5", "qwen3_next")):
        return "linear_attn" not in norm_name
    return "gemma" in model_type


def comparable(architecture):
    """Rotations compare by identity, so they become lists here."""

    def plain(value):
        if dataclasses.is_dataclass(value):
            return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
        if isinstance(value, tuple):
            return [plain(each) for each in value]
        return value.tolist() if hasattr(value, "tolist") else value

    return plain(architecture)
