"""Idefics3 and SmolVLM cut an image into square tiles, and show the whole image after those."""

from dataclasses import dataclass, replace
from typing import Self

from tokenmill.errors import SettingsError
from tokenmill.json_config import Config
from tokenmill.models.vision.base import (
    LANCZOS,
    ImageLayout,
    ImageProcessor,
    PixelFormat,
    Size,
    TowerSize,
    read_pixel_format,
)
from tokenmill.settings.media import MediaSettings

_IMAGE = "<image>"
_AROUND = "<fake_token_around_image>"
_WHOLE = "<global-img>"
# The model has tokens for so many rows and columns.
_MAX_TILES_PER_SIDE = 6
_PLACES = [
    f"<row_{row + 1}_col_{column + 1}>" for row in range(_MAX_TILES_PER_SIDE) for column in range(_MAX_TILES_PER_SIDE)
]
# transformers' default, whatever the size of a tile.
_DEFAULT_LONGEST_EDGE = 4 * 364


@dataclass(frozen=True, kw_only=True)
class SmolVlmProcessor(ImageProcessor):
    placeholder = _IMAGE
    markers = (_IMAGE, _AROUND, _WHOLE, *_PLACES)
    takes_video = True

    tile_edge: int
    longest_edge: int
    tile_tokens: int
    splits: bool

    @classmethod
    def read(cls, config: Config, processor: Config) -> Self:
        tower = config.section("vision_config")
        tile_edge = tower.count("image_size", 224)
        if processor.section("max_image_size").count("longest_edge", tile_edge) != tile_edge:
            raise processor.fault("max_image_size", f"should be {tile_edge}, as in config.json")
        width = tower.count("hidden_size", 1152)
        layer_parameters = 4 * width * width + 2 * width * tower.count("intermediate_size", 3072)
        return cls(
            image_token=_IMAGE,
            pixels=read_pixel_format(processor, PixelFormat(resample=LANCZOS)),
            tower=TowerSize(num_parameters=layer_parameters * tower.count("num_hidden_layers", 12)),
            tile_edge=tile_edge,
            longest_edge=processor.section("size").count("longest_edge", _DEFAULT_LONGEST_EDGE),
            tile_tokens=(tile_edge // tower.count("patch_size", 32)) ** 2 // config.count("scale_factor", 2) ** 2,
            splits=processor.flag("do_image_splitting", True),
        )

    def layout(self, width: int, height: int, is_coarse: bool) -> ImageLayout:
        sizes = self._sizes(width, height, self.splits and not is_coarse)
        return ImageLayout(
            sizes=sizes,
            tile_size=(self.tile_edge, self.tile_edge),
            tile_tokens=self.tile_tokens,
            text=self._spell(sizes[-1]),
        )

    @property
    def max_tile_tokens(self) -> int:
        return self.tile_tokens

    def with_settings(self, settings: MediaSettings) -> Self:
        if settings.max_image_tokens:
            raise SettingsError("--max-image-tokens has no effect on this model. Use --max-image-edge.")
        longest_edge = settings.max_image_edge or self.longest_edge
        max_edge = _MAX_TILES_PER_SIDE * self.tile_edge
        if settings.max_image_edge and not self.tile_edge <= longest_edge <= max_edge:
            raise SettingsError(f"--max-image-edge should be from {self.tile_edge} to {max_edge} for this model.")
        return replace(self, longest_edge=longest_edge)

    def _sizes(self, width: int, height: int, splits: bool) -> list[Size]:
        is_wide = width >= height

        def oriented(long: int, short: int) -> Size:
            return (long, short) if is_wide else (short, long)

        def short_edge(long: int, size: Size) -> int:
            ratio = size[0] / size[1]
            return int(long / ratio) if is_wide else int(long * ratio)

        short = short_edge(self.longest_edge, (width, height))
        first = oriented(self.longest_edge, max(1, short + short % 2))
        if not splits:
            return [first, (self.tile_edge, self.tile_edge)]
        long = self._whole_tiles(self.longest_edge)
        return [first, oriented(long, self._whole_tiles(short_edge(long, first)))]

    def _spell(self, size: Size) -> str:
        """The tiles row by row, if there are several, and then the whole image in one."""
        columns = size[0] // self.tile_edge
        rows = size[1] // self.tile_edge
        tile = _IMAGE * self.tile_tokens
        lines = (
            "".join(f"{_AROUND}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns)) + "\n"
            for row in range(rows)
        )
        return ("".join(lines) + "\n") * (rows * columns > 1) + f"{_AROUND}{_WHOLE}{tile}{_AROUND}"

    def _whole_tiles(self, pixels: int) -> int:
        return max(1, -(-pixels // self.tile_edge)) * self.tile_edge
