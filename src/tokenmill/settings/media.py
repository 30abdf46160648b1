"""A server's settings for work other than text in and text out."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from tokenmill.settings.addresses import is_host
from tokenmill.settings.units import Milliseconds, PlainSeconds
from tokenmill.settings.values import Amount, Bytes, Count, Names, Section, Text


def _hosts(names: list[str]) -> list[str]:
    for name in names:
        if not is_host(name):
            raise ValueError(f"{name!r} should be a host name or an IP address, with no scheme or port")
    return names


class MediaSettings(Section):
    convert: Literal["auto", "embed"] = Field(
        default="auto", description="embed serves any language model as an embedder. auto detects the model's task."
    )
    max_batch_wait_ms: Milliseconds = Field(
        default=2, ge=0, le=10_000, description="The longest time that an input waits for its batch to fill."
    )
    max_inputs: Count = Field(default=2048, description="The most texts in one embed, rerank or classify request.")
    truncate_inputs: bool = Field(
        default=False,
        description="Cut a text that is too long to embed, rerank or classify, instead of refusing it. "
        "The reply reports each cut.",
    )
    allow_token_ids: bool = Field(
        default=False,
        description="Embed or classify token ids even if they are not wrapped in the model's special tokens.",
    )
    max_images: Count = Field(default=32, description="The most images in a prompt. Each video frame counts as one.")
    max_videos: Amount | None = Field(default=None, description="The most videos in a prompt. Unset: no limit.")
    max_image_pixels: Count = Field(default=64_000_000, description="The most pixels in an input image or video frame.")
    max_image_edge: Count | None = Field(
        default=None,
        description="The longest side in pixels to which an image is scaled, on SmolVLM. Smaller is faster. "
        "Unset: the model's.",
    )
    max_image_tokens: Count | None = Field(
        default=None,
        le=65536,
        description="The most tokens for one image, on Qwen and Gemma 4. Smaller is faster. "
        "Unset: the model's, up to 4,096.",
    )
    mmproj: Text | None = Field(
        default=None,
        description="A GGUF model's vision tower: a path, or a file's name in its Hub repository. "
        "Unset: the one beside the model.",
    )
    language_model_only: bool = Field(
        default=False, description="Serve a vision model's text alone, and spend no memory on its vision tower."
    )
    image_cache_bytes: Bytes = Field(
        default=256 << 20, description="The size of the encoder cache, which holds encoded images."
    )
    video_frames: Count = Field(default=8, description="The number of frames sampled from an input video.")
    max_media_seconds: PlainSeconds = Field(
        default=3600, gt=0, description="The longest input audio or video, in seconds."
    )
    allowed_media_domains: Annotated[Names, AfterValidator(_hosts)] = Field(
        default=[], description="A host from which images and video may be fetched; repeat for several."
    )
    max_output_pixels: Count = Field(
        default=2048 * 2048, description="The most pixels in a generated image or video frame."
    )
    max_output_frames: Count = Field(default=161, description="The most frames in a generated video.")
