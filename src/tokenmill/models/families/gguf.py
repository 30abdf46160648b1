"""How a family's GGUF files differ from the usual. `checkpoint/gguf` reads what all of them share."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from tokenmill.json_config import Config

EXPERT_KEYS = {"expert_count": "num_local_experts", "expert_used_count": "num_experts_per_tok"}
MROPE_KEYS = {"rope.dimension_sections": None}
WINDOW_KEYS = {"attention.sliding_window": "sliding_window"}
WINDOW_PATTERN_KEYS = WINDOW_KEYS | {"attention.sliding_window_pattern": None}


@dataclass(frozen=True, kw_only=True)
class GgufContents:
    metadata: Config
    """The architecture's own keys, without its name in front."""
    tensor_names: Collection[str]
    config: Mapping[str, Any]
    """What has been read so far, under transformers' keys."""


@dataclass(frozen=True, kw_only=True)
class GgufFormat:
    architecture: str
    """The value of general.architecture."""
    keys: Mapping[str, str | None] = field(default_factory=dict)
    """Further metadata keys, each with its name in transformers, or None if code reads it. Any other is refused.

    A key that other architectures must have is optional once it is listed here.
    """
    complete_config: Callable[[GgufContents], dict[str, Any]] | None = None
    """Gives the keys of transformers' config that are more than a renaming."""
    tensor_names: Mapping[str, str] = field(default_factory=dict)
    """Modules, by their names in Llama, that do not have llama.cpp's usual name."""
    interleaves_rope: bool = False
    """Whether queries' and keys' rows are reordered so that neighbours rotate together, and not a head's two halves."""
    norm_offset: float = 0
    """What the converter has added to every norm's weight, but for a delta rule's."""
    tiles_value_heads: bool = False
    """Whether a delta rule's value heads are reordered, as `Weights.tiles_value_heads` describes."""
    truncates_yarn: bool = True
    """Unless the file says."""
    strips_after_special_tokens: bool = False
    ignores_merges: bool = False
    """Whether a word that is a token is taken whole, although the file's word rule does not say so."""


def mrope_scaling(contents: GgufContents) -> dict[str, Any]:
    """The config's rope_scaling, with M-RoPE's sections if the file has them. It has a fourth, which is unused."""
    scaling: dict[str, Any] = contents.config["rope_scaling"]
    sections = contents.metadata.items("rope.dimension_sections")
    if not sections:
        return scaling
    if any(sections[3:]):
        raise contents.metadata.unsupported("rope.dimension_sections", "has a fourth section, which is not supported")
    return scaling | {"mrope_section": sections[:3]}


def window_layer_types(contents: GgufContents) -> dict[str, Any]:
    """The file has a flag for each layer, or the distance between full layers, or leaves it to the family."""
    key = "attention.sliding_window_pattern"
    pattern = contents.metadata.values.get(key)
    if not pattern or not contents.config["sliding_window"]:
        return {}
    if not isinstance(pattern, list):
        interval = contents.metadata.count(key)
        num_layers = sum(name.endswith(".attn_norm.weight") for name in contents.tensor_names)
        pattern = [(index + 1) % interval for index in range(num_layers)]
    return {"layer_types": ["sliding_attention" if slides else "full_attention" for slides in pattern]}
