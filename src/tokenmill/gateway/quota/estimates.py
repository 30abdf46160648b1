"""Estimates a prompt's tokens from a request's body, for when no backend has counted them."""

import re
import string

import msgspec
from msgspec import Raw

from tokenmill.gateway.parsed_request import BYTES_PER_TOKEN, ParsedRequest
from tokenmill.gateway.routing.table import Route

# About what Qwen gives an image of a megapixel.
MEDIA_TOKENS = 1000
# Gemma gives every image about the same number, whatever its size.
_GEMMA = re.compile(r"(?i)gemma[-_ ]?([34])(?![\dbn])")
_GEMMA_IMAGE_TOKENS = {"3": 256, "4": 280}
_IMAGE_TYPES = frozenset({"image", "image_url", "input_image", "computer_screenshot"})
_MEDIA_TYPES = _IMAGE_TYPES | {"video_url", "input_audio", "audio_url", "file", "input_file", "document"}
# Anything shorter counts by its bytes, which come to about as much.
_MIN_MEDIA_BYTES = MEDIA_TOKENS * BYTES_PER_TOKEN
# From a list of messages down to the parts of a tool's result.
_MAX_DEPTH = 3
_SAMPLE_BYTES = 64 << 10
_TOKEN_IDS = re.compile(rb"[\[\s]{1,100}\d")
_ESCAPED_CHARACTER = re.compile(rb"\\u[0-9a-fA-F]{4}")
_LETTERS = string.ascii_letters.encode()
_DIGITS = string.digits.encode()
_PUNCTUATION = string.punctuation.encode()
_NON_ASCII = bytes(range(128, 256))
_LETTERS_ONLY = bytes(ord("a" if byte in _LETTERS else " ") for byte in range(256))
_ABSENT = Raw(b"null")


class _MediaSource(msgspec.Struct, gc=False):
    type: str | None = None


class _ContentItem(msgspec.Struct, gc=False):
    """A message or a part of one, in any API."""

    type: str | None = None
    role: str | None = None
    source: _MediaSource | None = None
    content: Raw = _ABSENT
    output: Raw = _ABSENT

    @property
    def is_media(self) -> bool:
        is_text = self.source is not None and self.source.type in ("text", "content")
        return self.type in _MEDIA_TYPES and not self.role and not is_text


def quick_estimate(parsed: ParsedRequest, route: Route) -> int:
    """From the body's size. It is what an open request reserves, so it must cost next to nothing."""
    if not parsed.has_prompt:
        return 0
    if len(parsed.data) < _MIN_MEDIA_BYTES and parsed.num_prompts == 1:
        return len(parsed.data) // BYTES_PER_TOKEN
    media = _media_in(parsed)
    size = len(parsed.data) - sum(map(len, media)) + parsed.repeated_bytes
    return size // BYTES_PER_TOKEN + _media_tokens(media, route)


def careful_estimate(parsed: ParsedRequest, route: Route) -> int:
    """From what the text is made of, since digits, marks and other scripts take far more tokens than prose."""
    if not parsed.has_prompt:
        return 0
    media = _media_in(parsed)
    size = len(parsed.data) - sum(map(len, media)) + parsed.repeated_bytes
    token_ids = _token_ids_in(parsed)
    if token_ids:
        return token_ids.count(b",") + 1 + (size - len(token_ids)) // BYTES_PER_TOKEN
    sample = _text_sample(parsed.data, media)
    sample_tokens = _estimate_text(sample)
    # A cheap start must not make the rest cheap.
    tokens_per_byte = max(sample_tokens / max(len(sample), 1), 1 / BYTES_PER_TOKEN)
    return round(sample_tokens + tokens_per_byte * (size - len(sample))) + _media_tokens(media, route)


def _media_tokens(media: list[Raw], route: Route) -> int:
    if not media:
        return 0
    num_images = sum(msgspec.json.decode(raw, type=_ContentItem).type in _IMAGE_TYPES for raw in media)
    return _image_tokens_of(route) * num_images + MEDIA_TOKENS * (len(media) - num_images)


def _image_tokens_of(route: Route) -> int:
    """The most that an image takes on any of its deployments."""
    counts = []
    for pool in route.weights:
        for replica in pool.replicas[:1]:
            gemma = _GEMMA.search(pool.model_at(replica, route.name))
            usual = _GEMMA_IMAGE_TOKENS[gemma[1]] if gemma else MEDIA_TOKENS
            counts.append(replica.settings.image_tokens or usual)
    return max(counts, default=MEDIA_TOKENS)


def _token_ids_in(parsed: ParsedRequest) -> bytes:
    """The JSON of its prompts, if they are all token ids."""
    prompts = parsed.prompts
    if not _TOKEN_IDS.match(prompts):
        return b""
    text = bytes(prompts)
    if b'"' in text:
        return b""
    return text


def _media_in(parsed: ParsedRequest) -> list[Raw]:
    found: list[Raw] = []
    if parsed.generates and parsed.may_have_media:
        _find_media(parsed.fields.get("messages") or parsed.fields.get("input") or _ABSENT, found, depth=1)
    return found


def _find_media(items: Raw, found: list[Raw], depth: int) -> None:
    """By their place and type, so that text cannot pass for an image by looking like base64."""
    if len(items) < _MIN_MEDIA_BYTES or depth > _MAX_DEPTH:
        return
    try:
        is_list = memoryview(items)[0] == ord("[")
        for raw in msgspec.json.decode(items, type=list[Raw]) if is_list else [items]:
            if len(raw) < _MIN_MEDIA_BYTES:
                continue
            item = msgspec.json.decode(raw, type=_ContentItem)
            if item.is_media:
                found.append(raw)
            else:
                _find_media(item.content, found, depth + 1)
                _find_media(item.output, found, depth + 1)
    except (ValueError, RecursionError):
        # It is text, or no backend would take it.
        return


def _text_sample(data: bytes, media: list[Raw]) -> bytes:
    """The start of the body, up to its first image or file."""
    sample = data[:_SAMPLE_BYTES]
    if media:
        return sample.partition(memoryview(media[0])[:_MIN_MEDIA_BYTES])[0]
    return sample


def _estimate_text(sample: bytes) -> float:
    """The weights are a rough fit to byte-level BPE tokenizers, over prose, code, JSON, numbers and CJK."""
    text, num_escaped = _ESCAPED_CHARACTER.subn(b"", sample)

    def count(alphabet: bytes) -> int:
        return len(text) - len(text.translate(None, alphabet))

    num_words = text.translate(_LETTERS_ONLY).count(b" a")
    tokens = max(num_words, count(_LETTERS) / 4)
    tokens += 0.6 * count(_DIGITS)
    tokens += 0.3 * count(_PUNCTUATION)
    tokens += 0.25 * count(_NON_ASCII)
    tokens += 0.6 * num_escaped
    # Runs of blanks are cheap, but not free.
    return max(tokens, len(sample) / 16)
