"""Rotary position frequencies, from either layout of the config."""

import math

import numpy as np

from tokenmill.arrays import Array
from tokenmill.backends.ops import Rope
from tokenmill.sizing.config import Config


def read_rope(config: Config, head_size: int) -> tuple[Rope, int]:
    """The rotation, and the longest context that the model supports with it."""
    # Older configs have rope_scaling beside a top-level rope_theta; newer ones have rope_parameters.
    rope = config.section("rope_scaling" if config.values.get("rope_scaling") else "rope_parameters")
    for key, value in rope.values.items():
        if isinstance(value, dict):
            raise rope.fault(key, "gives settings by layer type, which is not supported")
    for source in (config, rope):
        if source.number("partial_rotary_factor", 1) != 1:
            raise source.fault("partial_rotary_factor", "is not supported")
    theta = rope.number("rope_theta", config.number("rope_theta", 10_000))
    context = config.count("max_position_embeddings")
    original = config.count(key := "original_max_position_embeddings", rope.count(key, context))
    frequencies = 1 / np.float32(theta) ** (np.arange(0, head_size, 2, dtype=np.float32) / head_size)
    scale = 1.0

    type_key = "type" if "type" in rope and "rope_type" not in rope else "rope_type"
    match rope.text(type_key, "default"):
        case "default":
            pass
        case "linear":
            frequencies = frequencies / rope.number("factor")
        case "llama3":
            low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
            turns = original * frequencies / (2 * math.pi)
            frequencies = _blend(frequencies, rope.number("factor"), 1 - _ramp(turns, low, high))
        case "yarn":
            factor = rope.number("factor", context / original)
            frequencies = _blend(frequencies, factor, _yarn_ramp(rope, head_size, theta, original))
            scale = _yarn_scale(rope, factor)
            # Qwen's instructions add YaRN to a config and leave max_position_embeddings alone.
            context = max(context, int(original * factor))
        case other:
            raise rope.fault(type_key, f"is {other!r}; default, linear, llama3 and yarn are supported")
    return Rope(frequencies.astype(np.float32), scale), context


def _ramp(values: Array, low: float, high: float) -> Array:
    return np.clip((values - low) / ((high - low) or 0.001), 0, 1)


def _blend(frequencies: Array, factor: float, slowed: Array) -> Array:
    """Slows each frequency by `factor`, to the degree given in `slowed`."""
    return np.asarray(frequencies / factor * slowed + frequencies * (1 - slowed))


def _yarn_ramp(rope: Config, head_size: int, theta: float, original: int) -> Array:
    def pair_that_turns(times: float) -> float:
        return head_size * math.log(original / (times * 2 * math.pi)) / (2 * math.log(theta))

    low, high = pair_that_turns(rope.number("beta_fast", 32)), pair_that_turns(rope.number("beta_slow", 1))
    if rope.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    return _ramp(np.arange(head_size // 2, dtype=np.float32), max(low, 0), min(high, head_size - 1))


def _yarn_scale(rope: Config, factor: float) -> float:
    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    if rope.values.get("mscale") and rope.values.get("mscale_all_dim"):
        default = magnitude(rope.number("mscale")) / magnitude(rope.number("mscale_all_dim"))
    else:
        default = magnitude(1)
    return rope.number("attention_factor", default)
