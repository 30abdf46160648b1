"""Each family's vision tower, built from transformers' modules. The language model is never built."""

import importlib
from abc import ABC, abstractmethod
from typing import Any

import torch
import transformers

_CLASS_STEMS = {
    "gemma3": "Gemma3",
    "gemma4": "Gemma4",
    "gemma4_unified": "Gemma4Unified",
    "idefics3": "Idefics3",
    "qwen3_5": "Qwen3_5",
    "qwen3_5_moe": "Qwen3_5Moe",
    "qwen3_vl": "Qwen3VL",
    "qwen3_vl_moe": "Qwen3VLMoe",
    "smolvlm": "SmolVLM",
}


class Tower(torch.nn.Module, ABC):
    """Its modules have the names that they have in the whole model."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config

    @abstractmethod
    def patchify(self, pixels: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """From one tile's normalized pixels, [height, width, 3], to what transformers' processor would give."""

    @abstractmethod
    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        """A row for each of the tile's tokens."""

    def _class(self, name: str) -> Any:
        model_type = self.config.model_type
        family = importlib.import_module(f"transformers.models.{model_type}.modeling_{model_type}")
        return getattr(family, _CLASS_STEMS[model_type] + name)


class _SquareTower(Tower):
    def patchify(self, pixels: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return (pixels[None].permute(0, 3, 1, 2),)


class _SmolVlm(_SquareTower):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.vision_model = self._class("VisionTransformer")._from_config(config.vision_config, dtype=torch.float32)
        self.connector = self._class("Connector")(config)

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        states = self.vision_model(pixel_values=inputs[0]).last_hidden_state
        rows: torch.Tensor = self.connector(states)[0]
        return rows


class _Gemma3(_SquareTower):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        config.vision_config.vision_use_head = False
        self.vision_tower = transformers.SiglipVisionModel._from_config(config.vision_config, dtype=torch.float32)
        self.multi_modal_projector = self._class("MultiModalProjector")(config)

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        states = self.vision_tower(pixel_values=inputs[0]).last_hidden_state
        rows: torch.Tensor = self.multi_modal_projector(states)[0]
        return rows


class _Gemma4(Tower):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.vision_tower = self._class("VisionModel")._from_config(config.vision_config, dtype=torch.float32)
        self.embed_vision = self._class("MultimodalEmbedder")(config.vision_config, config.text_config)

    def patchify(self, pixels: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return _patches_and_positions(pixels, self.config.vision_config.patch_size)

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        rows: torch.Tensor = self.embed_vision(self.vision_tower(*inputs).last_hidden_state)
        return rows


class _Gemma4Unified(Tower):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.embed_vision = self._class("VisionEmbedder")(config.vision_config, config.text_config)

    def patchify(self, pixels: torch.Tensor) -> tuple[torch.Tensor, ...]:
        tower = self.config.vision_config
        return _patches_and_positions(pixels, tower.patch_size * tower.pooling_kernel_size)

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        rows: torch.Tensor = self.embed_vision(*inputs, return_dict=True).pooler_output[0]
        return rows


class _Qwen(Tower):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.visual = self._class("VisionModel")._from_config(config.vision_config, dtype=torch.float32)

    def patchify(self, pixels: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """A token's patches lie together. Each is its channels in turn, repeated as the frames of a video."""
        tower = self.config.vision_config
        edge = tower.patch_size
        merge = tower.spatial_merge_size
        rows = pixels.shape[0] // edge
        columns = pixels.shape[1] // edge
        grid = pixels.reshape(rows // merge, merge, edge, columns // merge, merge, edge, 3)
        patches = grid.permute(0, 3, 1, 4, 6, 2, 5).reshape(rows * columns, 3, 1, edge * edge)
        frames = patches.expand(-1, -1, tower.temporal_patch_size, -1)
        return frames.reshape(rows * columns, -1), torch.tensor([[1, rows, columns]])

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        """DeepStack's features follow each token's embedding."""
        output = self.visual(inputs[0], grid_thw=inputs[1], return_dict=True)
        return torch.cat([output.pooler_output, *(output.get("deepstack_features") or ())], dim=1)


def _patches_and_positions(pixels: torch.Tensor, edge: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Row by row, each with its x and y. One image needs no padding."""
    rows = pixels.shape[0] // edge
    columns = pixels.shape[1] // edge
    patches = pixels.reshape(rows, edge, columns, edge, 3).transpose(1, 2).reshape(1, rows * columns, -1)
    indices = torch.arange(rows * columns)
    return patches, torch.stack([indices % columns, indices // columns], dim=1)[None]


TOWERS: dict[str, type[Tower]] = {
    "gemma3": _Gemma3,
    "gemma4": _Gemma4,
    "gemma4_unified": _Gemma4Unified,
    "idefics3": _SmolVlm,
    "qwen3_5": _Qwen,
    "qwen3_5_moe": _Qwen,
    "qwen3_vl": _Qwen,
    "qwen3_vl_moe": _Qwen,
    "smolvlm": _SmolVlm,
}
