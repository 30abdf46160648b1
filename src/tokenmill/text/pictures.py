"""Images and videos in chat messages. While a conversation is rearranged as text, each is a mark with its number."""

import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tokenmill.errors import InvalidRequestError

KINDS = ("image_url", "video_url")

# Digits survive trimming, case changes and JSON quoting.
_SECRET = str(10**29 + secrets.randbelow(10**29))
_MARK = re.compile(f"{_SECRET}(\\d+?){_SECRET}")


class TranslatedImagePart(dict[str, Any]):
    """A part in the chat API's form, which another API's request has at `field`."""

    def __init__(self, url: str, detail: str | None, field: str) -> None:
        super().__init__(type="image_url", image_url={"url": url} | ({"detail": detail} if detail else {}))
        self.field = field


@dataclass(frozen=True)
class Picture:
    url: str
    is_video: bool
    is_coarse: bool
    field: str


def content_of(pieces: Sequence[str | TranslatedImagePart]) -> str | list[Mapping[str, Any]]:
    """For a message in the chat API's form."""
    if all(isinstance(piece, str) for piece in pieces):
        return "\n".join(map(str, pieces))
    return [{"type": "text", "text": piece} if isinstance(piece, str) else piece for piece in pieces]


def read_picture(part: Mapping[str, Any], field: str) -> Picture:
    kind = part["type"]
    given = part.get(part["type"])
    if isinstance(part, TranslatedImagePart):
        field = part.field
    else:
        field = f"{field}.{kind}"
    if isinstance(given, Mapping):
        url = given.get("url")
        detail = given.get("detail")
    else:
        url = given
        detail = None
    if not isinstance(url, str):
        raise InvalidRequestError("should be an object with a url", field)
    if detail not in (None, "auto", "low", "high", "original"):
        raise InvalidRequestError("has a detail that is not auto, low, high or original", field)
    return Picture(url=url, is_video=kind == "video_url", is_coarse=detail == "low", field=field)


def mark(number: int) -> str:
    return f"{_SECRET}{number}{_SECRET}"


def join(pieces: Iterable[str]) -> str:
    """A line's end comes between two texts, and nothing beside a picture."""
    joined: list[str] = []
    for piece in pieces:
        if joined and not _MARK.fullmatch(joined[-1]) and not _MARK.fullmatch(piece):
            joined.append("\n")
        joined.append(piece)
    return "".join(joined)


def numbers_in(content: str) -> list[int]:
    return list(map(int, _MARK.findall(content)))


def texts_in(content: str) -> list[str]:
    if _SECRET in content:
        return _MARK.split(content)[::2]
    return [content]


def pieces_of(content: str, found: Sequence[Picture]) -> list[str | Picture]:
    return [found[int(text)] if at % 2 else text for at, text in enumerate(_MARK.split(content)) if text]


def with_inline(content: str, inline_image: str) -> str:
    return inline_image.join(texts_in(content))


def as_parts(content: str) -> list[dict[str, str]]:
    """As a vision model's template takes them."""
    pieces = enumerate(_MARK.split(content))
    parts = [{"type": "image"} if at % 2 else {"type": "text", "text": text} for at, text in pieces if text]
    return parts or [{"type": "text", "text": ""}]
