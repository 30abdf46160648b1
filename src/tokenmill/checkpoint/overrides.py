"""`--hf-overrides`: changes to a model's config."""

from collections.abc import Mapping
from typing import Any

_TEXT_CONFIG = "text_config"
_WHOLE_MODEL_KEYS = ("architectures", "model_type", "quantization_config")
# These have an entry for each layer.
_LAYER_LISTS = ("layer_types", "mlp_layer_types", "no_rope_layers")
_LAYER_INDICES = ("full_attn_idxs", "mlp_only_layers")


def overridden(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Objects are merged key by key, and null removes a key. A key is also looked for inside a text_config."""
    text_config = config.get(_TEXT_CONFIG)
    if not isinstance(text_config, dict) or not isinstance(overrides.get(_TEXT_CONFIG, {}), dict):
        return _with_layers(config, overrides)
    own = {}
    for_text = {}
    for key, value in overrides.items():
        is_own = key in config or key in _WHOLE_MODEL_KEYS
        if is_own:
            own[key] = value
        if not is_own or (key in text_config and key not in _WHOLE_MODEL_KEYS):
            for_text[key] = value
    for_text |= own.pop(_TEXT_CONFIG, {})
    return _merged(config, own) | {_TEXT_CONFIG: _with_layers(text_config, for_text)}


def _merged(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(config)
    for key, value in overrides.items():
        if isinstance(value, dict) and isinstance(config.get(key), dict):
            value = _merged(config[key], value)
        merged[key] = value
        if value is None:
            del merged[key]
    return merged


def _with_layers(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Fewer layers are the first ones, so whatever else describes layers is cut to match, unless it is given too."""
    num_layers = overrides.get("num_hidden_layers")
    num_original = config.get("num_hidden_layers")
    if not (type(num_layers) is int and type(num_original) is int and 0 < num_layers < num_original):
        return _merged(config, overrides)

    cut = dict(config)
    for key, value in config.items():
        if key in _LAYER_LISTS and isinstance(value, list):
            cut[key] = value[:num_layers]
        elif key in _LAYER_INDICES and isinstance(value, list):
            cut[key] = [index for index in value if type(index) is not int or index < num_layers]
        elif key == "per_layer_config" and isinstance(value, dict):
            cut[key] = {index: each for index, each in value.items() if not _is_beyond(index, num_layers)}
        elif key == "num_kv_shared_layers" and type(value) is int:
            cut[key] = max(0, value - (num_original - num_layers))
    return _merged(cut, overrides)


def _is_beyond(index: object, num_layers: int) -> bool:
    return str(index).isdecimal() and int(str(index)) >= num_layers
