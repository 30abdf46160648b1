"""What every family's image processor gives: an image's size, its tokens and their spelling."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Self

from tokenmill.errors import SettingsError
from tokenmill.json_config import Config
from tokenmill.settings.media import MediaSettings

Size = tuple[int, int]
"""Width and height, in pixels."""
Channels = tuple[float, ...]

# Pillow's numbers for its filters.
LANCZOS = 1
BILINEAR = 2
BICUBIC = 3
_LAST_FILTER = 5


@dataclass(frozen=True, kw_only=True)
class ImageLayout:
    """How one image is shown to the model. A tile is what the tower encodes at once: most families have only one."""

    sizes: list[Size]
    """The image is scaled to each in turn. The last is whole tiles."""
    tile_size: Size
    tile_tokens: int
    grid_width: int = 0
    """A tile's tokens form a grid of this width, for M-RoPE. With 0, they have the positions of text."""
    text: str
    """What replaces the template's placeholder, with a run of the image token for each tile."""


@dataclass(frozen=True, kw_only=True)
class PixelFormat:
    """The tower's input is (byte / 255 - mean) / std."""

    resample: int
    mean: Channels = (0.5, 0.5, 0.5)
    std: Channels = (0.5, 0.5, 0.5)


@dataclass(frozen=True, kw_only=True)
class TowerSize:
    num_parameters: int
    floats_per_token: int = 0
    """Its activations at their peak, for each token that it gives. 0 where tiles are small."""


@dataclass(frozen=True, kw_only=True)
class ImageProcessor(ABC):
    placeholder: ClassVar[str]
    """What a chat template writes for an image."""
    inline_placeholder: ClassVar[str] = ""
    """What stands in a message's text, if the template drops image parts there. With none, it must take parts."""
    markers: ClassVar[tuple[str, ...]]
    """The tokens that users' text may not spell."""
    takes_video: ClassVar[bool] = False

    image_token: str
    """Embeddings replace this token's."""
    padding_id: int | None = None
    """If set, the engine gets this id in place of the image token's, for tables that embeddings do not replace."""
    pixels: PixelFormat
    tower: TowerSize

    @classmethod
    @abstractmethod
    def read(cls, config: Config, processor: Config) -> Self:
        """From config.json and the image processor's settings, with transformers' defaults."""

    @abstractmethod
    def layout(self, width: int, height: int, is_coarse: bool) -> ImageLayout:
        """`is_coarse` is a request's low detail."""

    @property
    @abstractmethod
    def max_tile_tokens(self) -> int: ...

    def with_settings(self, settings: MediaSettings) -> Self:
        """Refuses a limit on images' size that this family cannot follow."""
        if settings.max_image_edge or settings.max_image_tokens:
            flag = "--max-image-edge" if settings.max_image_edge else "--max-image-tokens"
            raise SettingsError(f"{flag} has no effect on this model, which scales every image to one size.")
        return self

    @property
    def tower_bytes(self) -> int:
        """Weights and activations, in float32."""
        return 4 * (self.tower.num_parameters + self.tower.floats_per_token * self.max_tile_tokens)


def read_pixel_format(processor: Config, defaults: PixelFormat, normalizes: bool = True) -> PixelFormat:
    """`normalizes` is the family's default for do_normalize. A family that normalizes may not turn that off."""
    required = ("do_resize", "do_rescale", "do_normalize") if normalizes else ("do_resize", "do_rescale")
    for key in required:
        if not processor.flag(key, True):
            raise processor.unsupported(key, "is false; supported: true")
    rescale_factor = processor.number("rescale_factor", 1 / 255)
    if not math.isclose(rescale_factor, 1 / 255, rel_tol=1e-4):
        raise processor.unsupported("rescale_factor", f"is {rescale_factor}; supported: 1/255")

    resample = processor.count("resample", defaults.resample, least=0)
    if resample > _LAST_FILTER:
        raise processor.fault("resample", f"is {resample}, which is not one of Pillow's filters")
    if not processor.flag("do_normalize", normalizes):
        return PixelFormat(resample=resample, mean=(0, 0, 0), std=(1, 1, 1))
    std = _channels(processor, "image_std", defaults.std)
    if not all(std):
        raise processor.fault("image_std", "has a zero")
    return PixelFormat(resample=resample, mean=_channels(processor, "image_mean", defaults.mean), std=std)


def check_same(processor: Config, key: str, default: int, wanted: int) -> None:
    """For a size that the processor and the tower each state."""
    if processor.count(key, default) != wanted:
        raise processor.fault(key, f"should be {wanted}, as in config.json")


def refuse_edge_limit(settings: MediaSettings) -> None:
    if settings.max_image_edge:
        raise SettingsError("--max-image-edge has no effect on this model. Use --max-image-tokens.")


def _channels(processor: Config, key: str, default: Channels) -> Channels:
    if key not in processor:
        return default
    given = processor.values[key]
    values = given if isinstance(given, list) else [given] * 3
    if len(values) != 3 or not all(type(value) in (int, float) and abs(value) < 1e30 for value in values):
        raise processor.fault(key, "should be three numbers")
    return tuple(values)
