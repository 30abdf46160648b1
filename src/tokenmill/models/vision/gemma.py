"""Gemma 3 scales every image to one square. Gemma 4 keeps its aspect ratio, and fills a budget of tokens."""

import math
from dataclasses import dataclass, replace
from typing import Self

from tokenmill.errors import SettingsError
from tokenmill.json_config import Config
from tokenmill.models.vision.base import (
    BICUBIC,
    BILINEAR,
    ImageLayout,
    ImageProcessor,
    PixelFormat,
    Size,
    TowerSize,
    check_same,
    read_pixel_format,
    refuse_edge_limit,
)
from tokenmill.settings.media import MediaSettings

_GEMMA3_START = "<start_of_image>"
_GEMMA3_IMAGE = "<image_soft_token>"
_GEMMA3_END = "<end_of_image>"
_GEMMA4_START = "<|image>"
_GEMMA4_IMAGE = "<|image|>"
_GEMMA4_END = "<image|>"
# Gemma 4 was trained on these.
_TOKEN_BUDGETS = (70, 140, 280, 560, 1120)
_BUDGETS_IN_WORDS = "70, 140, 280, 560 or 1120"


@dataclass(frozen=True, kw_only=True)
class Gemma3Processor(ImageProcessor):
    placeholder = _GEMMA3_START
    inline_placeholder = _GEMMA3_START
    markers = (_GEMMA3_START, _GEMMA3_IMAGE, _GEMMA3_END)

    edge: int
    num_tokens: int

    @classmethod
    def read(cls, config: Config, processor: Config) -> Self:
        tower = config.section("vision_config")
        edge = tower.count("image_size", 224)
        for side in ("height", "width"):
            check_same(processor.section("size"), side, 224, edge)
        if processor.flag("do_pan_and_scan"):
            raise processor.unsupported("do_pan_and_scan", "is true; supported: false")

        num_tokens = config.count("mm_tokens_per_image", 256)
        patch_size = tower.count("patch_size", 16)
        num_patches = (edge // patch_size) ** 2
        width = tower.count("hidden_size", 768)
        mlp_width = tower.count("intermediate_size", 3072)
        num_parameters = width * (3 * patch_size**2 + num_patches + _text_width(config))
        num_parameters += tower.count("num_hidden_layers", 12) * width * (4 * width + 2 * mlp_width)
        floats_per_token = num_patches // num_tokens * (2 * mlp_width + 10 * width)
        return cls(
            image_token=_GEMMA3_IMAGE,
            pixels=read_pixel_format(processor, PixelFormat(resample=BILINEAR)),
            tower=TowerSize(num_parameters=num_parameters, floats_per_token=floats_per_token),
            edge=edge,
            num_tokens=num_tokens,
        )

    def layout(self, width: int, height: int, is_coarse: bool) -> ImageLayout:
        size = (self.edge, self.edge)
        text = f"\n\n{_GEMMA3_START}{self.image_token * self.num_tokens}{_GEMMA3_END}\n\n"
        return ImageLayout(sizes=[size], tile_size=size, tile_tokens=self.num_tokens, text=text)

    @property
    def max_tile_tokens(self) -> int:
        return self.num_tokens


@dataclass(frozen=True, kw_only=True)
class Gemma4Processor(ImageProcessor):
    placeholder = _GEMMA4_IMAGE
    inline_placeholder = _GEMMA4_IMAGE
    markers = (_GEMMA4_START, _GEMMA4_IMAGE, _GEMMA4_END, "<|video|>", "<|audio|>", "<|audio>", "<audio|>")

    token_edge: int
    """In pixels."""
    max_tokens: int

    @classmethod
    def read(cls, config: Config, processor: Config) -> Self:
        tower = config.section("vision_config")
        patch_size = tower.count("patch_size", 16)
        pooling_size = tower.count("pooling_kernel_size", 3)
        check_same(processor, "patch_size", 16, patch_size)
        check_same(processor, "pooling_kernel_size", 3, pooling_size)
        max_tokens = processor.count("max_soft_tokens", 280)
        if max_tokens not in _TOKEN_BUDGETS:
            raise processor.fault("max_soft_tokens", f"should be {_BUDGETS_IN_WORDS}")
        defaults = PixelFormat(resample=BICUBIC, mean=(0, 0, 0), std=(1, 1, 1))
        return cls(
            image_token=_GEMMA4_IMAGE,
            padding_id=config.section("text_config").count("pad_token_id", 0, least=0),
            pixels=read_pixel_format(processor, defaults, normalizes=False),
            tower=cls._tower_size(tower, patch_size, pooling_size, _text_width(config)),
            token_edge=patch_size * pooling_size,
            max_tokens=max_tokens,
        )

    def layout(self, width: int, height: int, is_coarse: bool) -> ImageLayout:
        columns, rows = self._grid(width, height, _TOKEN_BUDGETS[0] if is_coarse else self.max_tokens)
        size = (columns * self.token_edge, rows * self.token_edge)
        text = f"{_GEMMA4_START}{self.image_token * (columns * rows)}{_GEMMA4_END}"
        return ImageLayout(sizes=[size], tile_size=size, tile_tokens=columns * rows, text=text)

    @property
    def max_tile_tokens(self) -> int:
        return self.max_tokens

    def with_settings(self, settings: MediaSettings) -> Self:
        refuse_edge_limit(settings)
        max_tokens = settings.max_image_tokens or self.max_tokens
        if max_tokens not in _TOKEN_BUDGETS:
            raise SettingsError(f"--max-image-tokens should be {_BUDGETS_IN_WORDS} for this model.")
        return replace(self, max_tokens=max_tokens)

    def _grid(self, width: int, height: int, max_tokens: int) -> Size:
        """Columns and rows of tokens: the most that keep the aspect ratio, and at least one of each."""
        scale = math.sqrt(max_tokens * self.token_edge**2 / (height * width))
        columns = math.floor(scale * width / self.token_edge)
        rows = math.floor(scale * height / self.token_edge)
        if not rows:
            return min(width // height, max_tokens), 1
        if not columns:
            return 1, min(height // width, max_tokens)
        return columns, rows

    @staticmethod
    def _tower_size(tower: Config, patch_size: int, pooling_size: int, text_width: int) -> TowerSize:
        width = tower.count("hidden_size", 768)
        mlp_width = tower.count("intermediate_size", 3072)
        num_heads = tower.count("num_attention_heads", 12) + tower.count("num_key_value_heads", 12)
        layer_parameters = width * (2 * num_heads * tower.count("head_dim", 64) + 3 * mlp_width)
        num_parameters = width * (3 * patch_size**2 + 2 * tower.count("position_embedding_size", 10240) + text_width)
        num_parameters += tower.count("num_hidden_layers", 16) * layer_parameters
        floats_per_token = pooling_size**2 * (3 * mlp_width + 10 * width)
        return TowerSize(num_parameters=num_parameters, floats_per_token=floats_per_token)


@dataclass(frozen=True, kw_only=True)
class Gemma4UnifiedProcessor(Gemma4Processor):
    """Its tower has no layers: each token's pixels are projected straight into the language model."""

    @staticmethod
    def _tower_size(tower: Config, patch_size: int, pooling_size: int, text_width: int) -> TowerSize:
        width = tower.count("mm_embed_dim", 3840)
        inputs = 3 * (patch_size * pooling_size) ** 2
        num_parameters = width * (inputs + 2 * tower.count("mm_posemb_size", 1120) + text_width)
        return TowerSize(num_parameters=num_parameters, floats_per_token=3 * inputs + 6 * width)


def _text_width(config: Config) -> int:
    return config.section("text_config").count("hidden_size", 2304)
