"""A vision tower's settings and tensors, apart from its language model's."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection
from functools import cached_property
from pathlib import Path

from tokenmill.arrays import Array, to_float32
from tokenmill.checkpoint.folder import Folder
from tokenmill.checkpoint.weights import FLOATS, Weights
from tokenmill.errors import CheckpointError
from tokenmill.json_config import Config

IMAGE_SETTINGS = "preprocessor_config.json"
PROCESSOR_SETTINGS = "processor_config.json"
TEXT_ONLY_HINT = "To serve text alone, add --language-model-only."
_TOWER_TENSOR = re.compile(
    r"(?:model\.)?"
    r"((?:connector|embed_vision|multi_modal_projector|vision_embedder|vision_model|vision_tower|visual)\..*)"
)
# Releases' names, and those of the same modules in transformers today.
_RENAMED = {"vision_tower.vision_model.": "vision_tower.", "vision_embedder.": "embed_vision."}
_UNIFIED_RENAMED = {"embed_vision.embedding_projection.": "embed_vision.multimodal_embedder.embedding_projection."}
# SigLIP's pooling head is never run, and positions follow from the config. A quantizer may calibrate a KV cache for
# every attention, although a tower keeps none.
_SPARE = re.compile(r"vision_tower\.head\..*|.*\.(position_ids|inv_freq|[qkv]_(scale|zero_point))")
_QUANTIZED_PART = re.compile(r"(qweight|qzeros|scales|g_idx|weight_\w+|(input|output)_(global_)?(scale|zero_point)\w*)")


class TowerFiles(ABC):
    """Everything is named as in transformers, whatever the format."""

    path: Path
    config: Config
    """As config.json."""

    @property
    @abstractmethod
    def image_settings(self) -> Config:
        """As preprocessor_config.json."""

    @abstractmethod
    def tensor(self, name: str, shape: tuple[int, ...]) -> Array:
        """In float32. A name is without the leading `model.`."""

    @abstractmethod
    def check_all_used(self, names: Collection[str]) -> None:
        """A tensor that the tower lacks means that we would run a different model."""


class FolderTower(TowerFiles):
    """In the language model's own safetensors files."""

    def __init__(self, folder: Folder) -> None:
        self.path = folder.path
        self.config = folder.config
        self._folder = folder

    @property
    def is_configured(self) -> bool:
        """A language model may be saved alone. Only in Gemma 4 does a missing vision_config mean no tower."""
        model_type = self.config.text("model_type")
        if model_type.startswith("gemma4"):
            return "vision_config" in self.config
        return not model_type.endswith("_text")

    @property
    def has_image_settings(self) -> bool:
        return (self.path / IMAGE_SETTINGS).exists() or bool(self._nested_settings.values)

    @property
    def has_weights(self) -> bool:
        """Some quantized copies leave the tower out, and keep its config."""
        return bool(self._file_names)

    @property
    def image_settings(self) -> Config:
        if self._nested_settings.values:
            return self._nested_settings
        return self._folder.document(IMAGE_SETTINGS)

    def tensor(self, name: str, shape: tuple[int, ...]) -> Array:
        module, _, role = name.rpartition(".")
        if role == "weight" and len(shape) == 2:
            # A tower's matrices may be quantized as the language model's are.
            for stored_role in ("weight", "weight_packed", "qweight"):
                file_name = self._file_names.get(f"{module}.{stored_role}")
                if file_name:
                    return self._weights.matrix(file_name.rpartition(".")[0], *shape).floats()
        if name not in self._file_names:
            raise CheckpointError(f"Tensor {name} is missing from the weights in {self.path}.")
        entry = self._weights.entry(self._file_names[name], FLOATS)
        if entry.shape != shape:
            raise entry.fault(f"is {entry.shape}, but the model's config implies {shape}")
        return to_float32(entry.map()).reshape(shape)

    def check_all_used(self, names: Collection[str]) -> None:
        for name, file_name in self._file_names.items():
            module, _, role = name.rpartition(".")
            is_part = self._folder.quantization and _QUANTIZED_PART.fullmatch(role) and f"{module}.weight" in names
            if name not in names and not is_part and not _SPARE.fullmatch(name):
                raise self._weights.peek(file_name).fault("has no place in the vision tower that its config describes")

    @cached_property
    def _nested_settings(self) -> Config:
        """Newer releases of transformers save them within the processor's."""
        return self._folder.document(PROCESSOR_SETTINGS, required=False).section("image_processor")

    @cached_property
    def _weights(self) -> Weights:
        return self._folder.weights()

    @cached_property
    def _file_names(self) -> dict[str, str]:
        renamed = _RENAMED
        if self.config.text("model_type") == "gemma4_unified":
            renamed = _RENAMED | _UNIFIED_RENAMED
        file_names = {}
        for file_name in self._weights.names:
            match = _TOWER_TENSOR.fullmatch(file_name)
            if not match:
                continue
            name = match[1]
            for old, new in renamed.items():
                if name.startswith(old):
                    name = new + name.removeprefix(old)
            file_names[name] = file_name
        return file_names
