"""OpenAI's requests for images and video, with diffusers' names for what those lack."""

import re
import secrets
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from tokenmill.errors import InvalidRequestError
from tokenmill.protocol.body import Body
from tokenmill.protocol.fields.media import IMAGES, VIDEOS

MAX_IMAGES = 10
MAX_STEPS = 200
_MAX_PROMPT_LENGTH = 32_000
_DEFAULT_FPS = 8
# As in WebP.
_MAX_SIDE_PIXELS = 16_383


@dataclass(frozen=True)
class ImageRequest:
    options: dict[str, Any]
    count: int
    form: str
    quality: int


@dataclass(frozen=True)
class VideoRequest:
    options: dict[str, Any]
    rate: int


def read_images(body: Body, taken: Collection[str], max_pixels: int) -> ImageRequest:
    """`taken` has the options that the pipeline takes."""
    body.screen(IMAGES)
    count = body.number("n", 1, MAX_IMAGES, whole=True)
    form = body.choice("output_format", ("png", "jpeg", "webp"))
    quality = body.number("output_compression", 0, 100, whole=True)
    return ImageRequest(
        options=_options(body, taken, max_pixels),
        count=count or 1,
        form=form or "png",
        quality=100 if quality is None else quality,
    )


def read_video(body: Body, taken: Collection[str], max_pixels: int, max_frames: int) -> VideoRequest:
    body.screen(VIDEOS)
    rate = body.number("fps", 1, 120, whole=True) or _DEFAULT_FPS
    seconds = body.number("seconds", 0.01, 3600)
    frames = body.number("num_frames", 1, 1 << 20, whole=True)
    if frames and seconds:
        raise InvalidRequestError("cannot be combined with seconds", "num_frames")
    if seconds:
        frames = max(1, round(seconds * rate))
    if frames and frames > max_frames:
        reason = f"asks for {frames:,} frames, but the limit is {max_frames:,} (--max-output-frames)"
        raise InvalidRequestError(reason, "seconds" if seconds else "num_frames", "media_too_large")
    return VideoRequest(_options(body, taken, max_pixels) | {"num_frames": frames}, rate)


def _options(body: Body, taken: Collection[str], max_pixels: int) -> dict[str, Any]:
    body.optional("user", str)
    options = {
        "prompt": body.required("prompt", str),
        "negative_prompt": body.optional("negative_prompt", str),
        "num_inference_steps": body.number("num_inference_steps", 1, MAX_STEPS, whole=True),
        "guidance_scale": body.number("guidance_scale", 0, 100),
        **_size(body.optional("size", str) or "auto", max_pixels),
    }
    for name, value in options.items():
        if value is not None and name not in taken:
            field = "size" if name in ("width", "height") else name
            raise InvalidRequestError("is not supported by this model", field, "unsupported_parameter")
        if isinstance(value, str) and len(value) > _MAX_PROMPT_LENGTH:
            raise InvalidRequestError(f"has more than {_MAX_PROMPT_LENGTH:,} characters", name)
    if not options["prompt"].strip():
        raise InvalidRequestError("is empty", "prompt")
    if options["negative_prompt"] and options["guidance_scale"] is not None and options["guidance_scale"] <= 1:
        raise InvalidRequestError("has no effect unless guidance_scale is over 1", "negative_prompt")
    seed = body.number("seed", 0, 2**62, whole=True)
    return options | {"seed": secrets.randbits(32) if seed is None else seed}


def _size(text: str, max_pixels: int) -> dict[str, Any]:
    if text == "auto":
        return {}
    match = re.fullmatch(r"([1-9][0-9]{0,5})x([1-9][0-9]{0,5})", text)
    if not match:
        raise InvalidRequestError("should be auto, or a width and a height such as 512x512", "size")
    width, height = map(int, match.groups())
    if width * height > max_pixels:
        reason = f"has {width * height:,} pixels, but the limit is {max_pixels:,} (--max-output-pixels)"
        raise InvalidRequestError(reason, "size", "media_too_large")
    if max(width, height) > _MAX_SIDE_PIXELS:
        raise InvalidRequestError(f"has a side of over {_MAX_SIDE_PIXELS:,} pixels", "size", "media_too_large")
    return {"width": width, "height": height}
