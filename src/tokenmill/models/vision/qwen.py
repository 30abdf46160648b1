"""Qwen3-VL and Qwen3.5 keep an image near its own size, with a token for each 32 x 32 pixels."""

import math
from dataclasses import dataclass, replace
from typing import Self

from tokenmill.errors import InvalidRequestError
from tokenmill.json_config import Config
from tokenmill.models.vision.base import (
    BICUBIC,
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

_START = "<|vision_start|>"
_IMAGE = "<|image_pad|>"
_END = "<|vision_end|>"
# The releases allow 16,384, but the tower's attention is quadratic in them. This is also llama.cpp's limit.
_DEFAULT_MAX_TOKENS = 4096
# 512 x 512 pixels, as OpenAI's low detail.
_COARSE_TOKENS = 256
_MAX_ASPECT_RATIO = 200
# transformers' defaults, which are Qwen2-VL's.
_DEFAULT_MIN_PIXELS = 56 * 56
_DEFAULT_MAX_PIXELS = 28 * 28 * 1280
_DEFAULT_PIXELS = PixelFormat(
    resample=BICUBIC, mean=(0.48145466, 0.4578275, 0.40821073), std=(0.26862954, 0.26130258, 0.27577711)
)


@dataclass(frozen=True, kw_only=True)
class QwenProcessor(ImageProcessor):
    placeholder = _IMAGE
    inline_placeholder = _START + _IMAGE + _END
    markers = (_START, _IMAGE, _END, "<|video_pad|>")

    token_edge: int
    """In pixels."""
    min_pixels: int
    max_pixels: int
    max_tokens: int = _DEFAULT_MAX_TOKENS

    @classmethod
    def read(cls, config: Config, processor: Config) -> Self:
        tower = config.section("vision_config")
        patch_size = tower.count("patch_size", 16)
        merge_size = tower.count("spatial_merge_size", 2)
        check_same(processor, "patch_size", 14, patch_size)
        check_same(processor, "merge_size", 2, merge_size)
        check_same(processor, "temporal_patch_size", 2, tower.count("temporal_patch_size", 2))
        size = processor.section("size")
        return cls(
            image_token=_IMAGE,
            pixels=read_pixel_format(processor, _DEFAULT_PIXELS),
            tower=_tower_size(tower, patch_size, merge_size),
            token_edge=patch_size * merge_size,
            min_pixels=processor.count("min_pixels", size.count("shortest_edge", _DEFAULT_MIN_PIXELS)),
            max_pixels=processor.count("max_pixels", size.count("longest_edge", _DEFAULT_MAX_PIXELS)),
        )

    def layout(self, width: int, height: int, is_coarse: bool) -> ImageLayout:
        if max(width, height) > _MAX_ASPECT_RATIO * min(width, height):
            reason = f"is {width:,} x {height:,} pixels, but this model's aspect ratios end at {_MAX_ASPECT_RATIO} to 1"
            raise InvalidRequestError(reason, code="invalid_media")
        max_tokens = min(self.max_tokens, _COARSE_TOKENS) if is_coarse else self.max_tokens
        columns, rows = self._grid(width, height, max_tokens)
        size = (columns * self.token_edge, rows * self.token_edge)
        return ImageLayout(
            sizes=[size], tile_size=size, tile_tokens=columns * rows, grid_width=columns, text=_IMAGE * (columns * rows)
        )

    @property
    def max_tile_tokens(self) -> int:
        return max(1, min(self.max_tokens, self.max_pixels // self.token_edge**2))

    def with_settings(self, settings: MediaSettings) -> Self:
        refuse_edge_limit(settings)
        if not settings.max_image_tokens:
            return self
        max_pixels = settings.max_image_tokens * self.token_edge**2
        return replace(self, max_tokens=settings.max_image_tokens, max_pixels=max_pixels)

    def _grid(self, width: int, height: int, max_tokens: int) -> Size:
        """Columns and rows of tokens: the nearest to the image's size, unless that has too many pixels or too few."""
        edge = self.token_edge
        max_pixels = min(self.max_pixels, max_tokens * edge**2)
        min_pixels = min(self.min_pixels, max_pixels)
        columns = round(width / edge)
        rows = round(height / edge)
        if columns * rows * edge**2 > max_pixels:
            shrink = math.sqrt(height * width / max_pixels)
            columns = max(1, math.floor(width / shrink / edge))
            rows = max(1, math.floor(height / shrink / edge))
        elif columns * rows * edge**2 < min_pixels:
            grow = math.sqrt(min_pixels / (height * width))
            columns = math.ceil(width * grow / edge)
            rows = math.ceil(height * grow / edge)

        # Rounding a side up can pass a small limit.
        if columns >= rows:
            rows = min(rows, max_tokens)
            return min(columns, max_tokens // rows), rows
        columns = min(columns, max_tokens)
        return columns, min(rows, max_tokens // columns)


def _tower_size(tower: Config, patch_size: int, merge_size: int) -> TowerSize:
    width = tower.count("hidden_size", 1152)
    mlp_width = tower.count("intermediate_size", 4304)
    merged_width = width * merge_size**2
    output_width = tower.count("out_hidden_size", 3584)
    num_mergers = 1 + len(tower.items("deepstack_visual_indexes"))
    inputs = 3 * tower.count("temporal_patch_size", 2) * patch_size**2
    num_parameters = width * (inputs + tower.count("num_position_embeddings", 2304))
    num_parameters += tower.count("depth", 27) * width * (4 * width + 2 * mlp_width)
    num_parameters += num_mergers * merged_width * (merged_width + output_width)
    # The result is copied twice on its way out.
    floats_per_token = merge_size**2 * (2 * inputs + 2 * mlp_width + 10 * width) + 3 * num_mergers * output_width
    return TowerSize(num_parameters=num_parameters, floats_per_token=floats_per_token)
