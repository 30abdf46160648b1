"""Each vision family's image processor. None needs torch or Pillow, since the server reads them."""

import contextlib

from tokenmill.checkpoint.folder import Folder
from tokenmill.checkpoint.source import Source
from tokenmill.checkpoint.towers import FolderTower, TowerFiles
from tokenmill.errors import CheckpointError
from tokenmill.json_config import Config
from tokenmill.models.vision.base import ImageProcessor
from tokenmill.models.vision.gemma import Gemma3Processor, Gemma4Processor, Gemma4UnifiedProcessor
from tokenmill.models.vision.qwen import QwenProcessor
from tokenmill.models.vision.smolvlm import SmolVlmProcessor
from tokenmill.settings.media import MediaSettings

__all__ = ["PROCESSORS", "ImageProcessor", "planned_tower_bytes", "processor_class_of", "read_processor"]

PROCESSORS: dict[str, type[ImageProcessor]] = {
    "gemma3": Gemma3Processor,
    "gemma4": Gemma4Processor,
    "gemma4_unified": Gemma4UnifiedProcessor,
    "idefics3": SmolVlmProcessor,
    "qwen3_5": QwenProcessor,
    "qwen3_5_moe": QwenProcessor,
    "qwen3_vl": QwenProcessor,
    "qwen3_vl_moe": QwenProcessor,
    "smolvlm": SmolVlmProcessor,
}


def processor_class_of(config: Config) -> type[ImageProcessor] | None:
    """Also for such a family's language model alone, as in a GGUF file."""
    return PROCESSORS.get(str(config.values.get("model_type")).removesuffix("_text"))


def read_processor(tower: TowerFiles) -> ImageProcessor:
    return PROCESSORS[tower.config.text("model_type")].read(tower.config, tower.image_settings)


def planned_tower_bytes(source: Source, settings: MediaSettings) -> int:
    """For a server on another machine, which is taken to have the media extra. 0 if it would serve text alone."""
    checkpoint = source.checkpoint
    if settings.language_model_only or not processor_class_of(checkpoint.config):
        return 0
    towers: list[TowerFiles] = []
    if isinstance(checkpoint, Folder):
        tower = FolderTower(checkpoint)
        if tower.is_configured and tower.has_image_settings:
            towers.append(tower)
    else:
        for path in [source.named_mmproj(settings.mmproj)] if settings.mmproj else source.mmproj_paths():
            with contextlib.suppress(CheckpointError):
                mmproj = source.open_mmproj(path)
                if checkpoint.config.text("model_type").removesuffix("_text") in mmproj.language_models:
                    towers.append(mmproj)
    return max((read_processor(tower).with_settings(settings).tower_bytes for tower in towers), default=0)
