"""Rotary position frequencies, from either layout of the config."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from tokenmill.arrays import Array
from tokenmill.json_config import Config


@dataclass(frozen=True, eq=False)
class Rope:
    frequencies: NDArray[np.float32]
    """One for each pair that turns. With fewer than half a head, the rest of it stays as it is."""
    scale: float = 1
    axes: tuple[int, ...] = ()
    """For M-RoPE: the part of a position that each frequency takes. 0 is the time, 1 the row and 2 the column."""


NO_ROPE = Rope(np.zeros(0, np.float32))


@dataclass(frozen=True)
class LongRope:
    """The rotation of a sequence that is longer than `original_context`, up to `context`."""

    rope: Rope
    original_context: int
    context: int


@dataclass(frozen=True)
class Positions:
    rope: Rope
    context: int
    """The longest that the model supports with this rotation."""
    long_rope: LongRope | None = None


def rope_key(config: Config) -> str:
    """Older configs have rope_scaling beside a top-level rope_theta; newer ones have rope_parameters."""
    if config.values.get("rope_scaling"):
        return "rope_scaling"
    return "rope_parameters"


def read_rope(
    config: Config, head_size: int, allows_partial: bool = False, mrope_section: Sequence[int] = ()
) -> Positions:
    """`mrope_section` is the family's default, if it has M-RoPE."""
    positions = _read_frequencies(config, head_size, allows_partial)
    if not mrope_section:
        return positions
    rope = config.section(rope_key(config))
    if positions.long_rope:
        raise rope.unsupported("long_factor", "is set, and LongRoPE is not supported with M-RoPE")
    axes = _mrope_axes(rope, mrope_section, len(positions.rope.frequencies))
    return replace(positions, rope=replace(positions.rope, axes=axes))


def _mrope_axes(rope: Config, default_section: Sequence[int], num_frequencies: int) -> tuple[int, ...]:
    """Frequencies take the time, the row and the column in turn. Once a section is used up, the time stands in."""
    if not rope.flag("mrope_interleaved", True):
        raise rope.unsupported("mrope_interleaved", "is false, but transformers interleaves this family's sections")
    section = rope.items("mrope_section") or default_section
    if len(section) != 3 or not all(type(size) is int and size >= 0 for size in section):
        raise rope.fault("mrope_section", "should be three whole numbers, for the time, the row and the column")
    axes = []
    for frequency in range(num_frequencies):
        turn, axis = divmod(frequency, 3)
        axes.append(axis if turn < section[axis] else 0)
    return tuple(axes)


def _read_frequencies(config: Config, head_size: int, allows_partial: bool) -> Positions:
    rope = config.section(rope_key(config))
    for key, value in rope.values.items():
        if isinstance(value, dict):
            raise rope.unsupported(key, "gives settings by layer type, which this family does not have")
    type_key = "rope_type"
    if "type" in rope and "rope_type" not in rope:
        type_key = "type"
    rope_type = rope.text(type_key, "default")
    if rope_type == "proportional":
        rotary_dim = head_size
    else:
        rotary_dim = _rotary_dim(config, rope, head_size, allows_partial)
    theta = _theta(config, rope)
    context = config.count("max_position_embeddings")
    original_key = "original_max_position_embeddings"
    original = config.count(original_key, rope.count(original_key, context))
    exponents = np.arange(0, rotary_dim, 2, dtype=np.float32) / rotary_dim
    # NumPy's float32 powers differ in their last bit from one processor to another.
    frequencies = 1 / np.power(np.float32(theta), exponents, dtype=np.float64).astype(np.float32)
    scale = 1.0

    match rope_type:
        case "default":
            pass
        case "linear":
            frequencies = frequencies / rope.number("factor")
        case "proportional":
            frequencies = frequencies / rope.number("factor", 1)
            frequencies[_num_proportional_pairs(config, rope, head_size) :] = 0
        case "llama3":
            turns = original * frequencies / (2 * math.pi)
            kept = _ramp(turns, rope.number("low_freq_factor"), rope.number("high_freq_factor"))
            frequencies = _blend(frequencies, rope.number("factor"), 1 - kept)
        case "yarn":
            factor = rope.number("factor", context / original)
            frequencies = _blend(frequencies, factor, _yarn_ramp(rope, rotary_dim, theta, original))
            scale = _yarn_scale(rope, factor)
            # Qwen's instructions add YaRN to a config and leave max_position_embeddings alone.
            context = max(context, int(original * factor))
        case "longrope" | "su":
            return _long_rope(rope, frequencies, original, context)
        case "factors":
            frequencies = frequencies / _factors(rope, "factors", len(frequencies))
        case other:
            supported = "default, linear, proportional, llama3, yarn, longrope"
            raise rope.unsupported(type_key, f"is {other!r}; supported: {supported}")
    return Positions(rope=Rope(frequencies.astype(np.float32), scale), context=context)


def _rotary_dim(config: Config, rope: Config, head_size: int, allows_partial: bool) -> int:
    key = "partial_rotary_factor"
    share = rope.number(key, config.number(key, 1))
    # For other families, transformers rotates the whole head or fails, and other engines rotate a part.
    if share != 1 and not allows_partial:
        raise config.unsupported(key, f"is {share}, but this family rotates the whole of each head")
    # Rounding must not lose a dimension, as with 0.3 x 160.
    rotary_dim = int(head_size * share + 1e-6)
    if not 0 < rotary_dim <= head_size or rotary_dim % 2:
        raise config.fault(key, f"is {share}, which does not turn whole pairs of a head of {head_size}")
    return rotary_dim


def _num_proportional_pairs(config: Config, rope: Config, head_size: int) -> int:
    """Unlike partial RoPE, it pairs channels and spaces frequencies over the whole head, and turns the first pairs."""
    key = "partial_rotary_factor"
    share = rope.number(key, config.number(key, 1))
    if share > 1:
        raise rope.fault(key, f"is {share}, which is more than the whole head")
    return int(share * head_size + 1e-6) // 2


def _theta(config: Config, rope: Config) -> float:
    theta = rope.number("rope_theta", config.number("rope_theta", 10_000))
    if config.section("rope_parameters").number("rope_theta", theta) != theta:
        raise config.fault("rope_scaling", "hides rope_parameters and its rope_theta. Move it into rope_parameters")
    if theta <= 1:
        raise config.fault("rope_theta", f"should be above 1, not {theta}")
    return theta


def _long_rope(rope: Config, frequencies: Array, original: int, context: int) -> Positions:
    factor = rope.number("factor", context / original)
    default_scale = math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(original, 2)))
    scale = rope.number("attention_factor", default_scale)
    long_frequencies = frequencies / _factors(rope, "long_factor", len(frequencies))
    short_frequencies = frequencies / _factors(rope, "short_factor", len(frequencies))
    short = Rope(short_frequencies.astype(np.float32), scale)
    if context <= original or np.array_equal(short_frequencies, long_frequencies):
        return Positions(rope=short, context=context)
    long = LongRope(rope=Rope(long_frequencies.astype(np.float32), scale), original_context=original, context=context)
    return Positions(rope=short, context=original, long_rope=long)


def _factors(rope: Config, key: str, count: int) -> Array:
    values = rope.items(key)
    if len(values) != count or not all(type(value) in (int, float) and 1e-30 < value < 1e30 for value in values):
        raise rope.fault(key, f"should be {count} numbers between 1e-30 and 1e30")
    return np.array(values, np.float32)


def _ramp(values: Array, low: float, high: float) -> Array:
    return np.clip((values - low) / ((high - low) or 0.001), 0, 1)


def _blend(frequencies: Array, factor: float, slowed: Array) -> Array:
    """Slows each frequency by `factor`, to the degree given in `slowed`."""
    return np.asarray(frequencies / factor * slowed + frequencies * (1 - slowed))


def _yarn_ramp(rope: Config, head_size: int, theta: float, original: int) -> Array:
    def pair_that_turns(times: float) -> float:
        return head_size * math.log(original / (times * 2 * math.pi)) / (2 * math.log(theta))

    low = pair_that_turns(rope.number("beta_fast", 32))
    high = pair_that_turns(rope.number("beta_slow", 1))
    if rope.flag("truncate", True):
        low = math.floor(low)
        high = math.ceil(high)
    return _ramp(np.arange(head_size // 2, dtype=np.float32), max(low, 0), min(high, head_size - 1))


def _yarn_scale(rope: Config, factor: float) -> float:
    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    if rope.values.get("mscale") and rope.values.get("mscale_all_dim"):
        default = magnitude(rope.number("mscale")) / magnitude(rope.number("mscale_all_dim"))
    else:
        default = magnitude(1)
    return rope.number("attention_factor", default)
