"""Tells from a config.json what kind of drafter it describes."""

import re
from collections.abc import Callable

from tokenmill.checkpoint import Checkpoint
from tokenmill.errors import DrafterMismatchError
from tokenmill.json_config import Config
from tokenmill.models.drafters.base import LoadableDrafterSpec
from tokenmill.models.drafters.dflash import read_dflash
from tokenmill.models.drafters.eagle3 import read_eagle3
from tokenmill.models.drafters.gemma4_assistant import read_gemma4_assistant
from tokenmill.models.spec import ModelSpec

_READERS: dict[str, Callable[[Config, ModelSpec], LoadableDrafterSpec]] = {
    "EAGLE-3": read_eagle3,
    "DFlash": read_dflash,
    "Gemma 4 assistant": read_gemma4_assistant,
}
# The first match counts, since a variant's name often contains its parent's.
_KINDS = {
    "DSpark": "dspark",
    "DSpine": "dspine",
    "XPress": "xpress",
    "LiLiCorr": "lilicorr",
    "DFlash2": "dflash2",
    "Laguna DFlash": "dflashlaguna",
    "DFlash": "dflash|museglimmerassistant",
    "P-EAGLE": "peagle",
    "latent-attention EAGLE-3": "eagle3deepseek",
    "EAGLE-3": "eagle3",
    "EAGLE-1 or EAGLE-2": r"\beagle(?!\d)",
    "Medusa": "medusa",
    "MLP speculator": "mlpspeculator",
    "Gemma 4 assistant": "gemma4(unified)?assistant",
}


def _kind_of_drafter(config: Config) -> str | None:
    """Its name in prose, whether or not the engine can run it. None for a model that stands alone."""
    names = [
        config.text("speculators_model_type", ""),
        config.text("model_type", ""),
        config.section("dflash_config").text("projector_type", ""),
        *map(str, config.items("architectures")),
    ]
    spelled = " ".join(names).lower().replace("_", "")
    for kind, pattern in _KINDS.items():
        if re.search(pattern, spelled):
            return kind
    if "speculators_model_type" in config:
        return f"{config.text('speculators_model_type'):.40}"
    if "dflash_config" in config:
        return "DFlash"
    # The first EAGLE-3 heads call themselves plain Llamas.
    if "draft_vocab_size" in config:
        return "EAGLE-3"
    return None


def supported_kind(config: Config) -> str | None:
    """None for a model that stands alone. Refuses a drafter of a kind that the engine cannot run."""
    kind = _kind_of_drafter(config)
    if kind is not None and kind not in _READERS:
        key = config.either("speculators_model_type", config.either("architectures", "model_type"))
        raise config.fault(key, f"names a drafter of the kind {kind}; supported: {', '.join(_READERS)}")
    return kind


def read_separate_drafter(checkpoint: Checkpoint, target: ModelSpec) -> LoadableDrafterSpec | None:
    """None for a model that stands alone. Refuses a drafter of another kind, or one made for another target."""
    config = checkpoint.config
    kind = supported_kind(config)
    if kind is None:
        return None
    try:
        spec = _READERS[kind](config, target)
    except DrafterMismatchError as error:
        raise DrafterMismatchError(f"The {kind} drafter in {checkpoint.path} is another model's: {error}") from None
    checkpoint.check_format()
    return spec
