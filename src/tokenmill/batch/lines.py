"""Reads a batch's input, in which a bad line spoils only itself."""

import codecs
import hashlib
import mmap
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import msgspec

from tokenmill.errors import InvalidRequestError, SettingsError
from tokenmill.protocol.body import Body
from tokenmill.protocol.openai_requests import read_chat, read_completion
from tokenmill.protocol.request import ApiRequest
from tokenmill.protocol.responses_requests import read_response

MAX_LINE_BYTES = 16 << 20
# Small enough for the allocator to reuse. Larger pieces get fresh pages, which cost more than the reading.
_PIECE = 1 << 16

_READERS: dict[str, Callable[[Body], ApiRequest]] = {
    "/v1/chat/completions": read_chat,
    "/v1/completions": read_completion,
    "/v1/responses": read_response,
}


@dataclass
class Line:
    number: int
    id: str
    """Follows from what the line asks, so that a result is known as its own after lines have moved."""
    older_id: str | None = None
    """The id that results with no `engine` have, which is blind to the order of a schema's properties."""
    custom_id: str | None = None
    ignored: list[str] = field(default_factory=list)
    """Fields beside `body` that mean nothing."""
    request: ApiRequest | None = None
    error: InvalidRequestError | None = None


def read_lines(path: Path) -> Iterator[Line]:
    first_use: dict[str, int] = {}
    for number, data in _numbered(path):
        line = Line(number, f"batch_req_line_{number}")
        try:
            _parse(line, data, first_use)
        except InvalidRequestError as error:
            line.error = error
        yield line


def _numbered(path: Path) -> Iterator[tuple[int, bytes]]:
    try:
        if path.exists() and not path.is_file():
            raise SettingsError(f"{path} should be a plain file, since it is read more than once.")
        with path.open("rb", buffering=_PIECE) as file:
            start = file.read(len(codecs.BOM_UTF8) + 1)
            if b"\0" in start:
                raise SettingsError(f"{path} is not UTF-8 text. If it is UTF-16 or compressed, convert it.")
            offset = len(codecs.BOM_UTF8) if start.startswith(codecs.BOM_UTF8) else 0
            items = _array_items(path, file, offset)
            if items is not None:
                yield from enumerate(map(bytes, items), 1)
                return
            file.seek(offset)
            for number, data in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES + 1), b""), 1):
                rest = data
                while rest and not rest.endswith(b"\n"):
                    rest = file.readline(_PIECE)
                if data.strip() or len(data) > MAX_LINE_BYTES:
                    yield number, data
    except OSError as error:
        raise SettingsError(f"Cannot read {path}: {error.strerror}.") from None


def _array_items(path: Path, file: BinaryIO, offset: int) -> list[msgspec.Raw] | None:
    """None unless the file is one JSON array. Other JSON that spans lines is refused, as each line would fail."""
    file.seek(offset)
    start = file.read(_PIECE).lstrip()
    first_line = start.partition(b"\n")[0].rstrip()
    if first_line == b"{":
        raise SettingsError(f"{path} has a request over several lines. Put each on one line, as `jq -c .` does.")
    if not start.startswith(b"["):
        return None
    # The items are views of the mapping, so the file is never held in memory.
    view = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))[offset:]
    try:
        return msgspec.json.decode(view, type=list[msgspec.Raw])
    except (msgspec.DecodeError, RecursionError) as error:
        # Otherwise it is a bad first line.
        if first_line in (b"[", b"[{"):
            raise SettingsError(f"{path} begins a JSON array, but is not valid JSON: {error}.") from None
        return None


def _digest(parts: list[object]) -> str:
    return "batch_req_" + hashlib.sha256(msgspec.json.encode(parts, order="sorted")).hexdigest()[:32]


def _property_orders(value: object) -> Iterator[list[str]]:
    """A model writes a schema's properties in their order, which is the only order of keys that changes a request."""
    if isinstance(value, list):
        for item in value:
            yield from _property_orders(item)
    elif isinstance(value, dict):
        if isinstance(value.get("properties"), dict):
            yield list(value["properties"])
        for key in sorted(value):
            yield from _property_orders(value[key])


def _parse(line: Line, data: bytes, first_use: dict[str, int]) -> None:
    if len(data) > MAX_LINE_BYTES:
        raise InvalidRequestError(f"The line has over {MAX_LINE_BYTES:,} bytes.", code="body_too_large")
    fields = Body.parse(data, "line")
    custom_id = fields.required("custom_id", str)
    line.custom_id = custom_id
    first = first_use.setdefault(custom_id, line.number)
    if first != line.number:
        raise InvalidRequestError(f"is already used on line {first}", "custom_id", "duplicate_custom_id")
    if fields.optional("method", str) not in ("POST", None):
        raise InvalidRequestError("should be POST", "method")
    url = fields.required("url", str)
    if url not in _READERS:
        raise InvalidRequestError(f"should be one of {', '.join(_READERS)}", "url", "invalid_url")
    body = fields.required("body", dict)
    line.ignored = fields.unread()
    line.older_id = _digest([custom_id, url, body])
    orders = list(_property_orders(body)) if b'"properties"' in data else []
    line.id = _digest([custom_id, url, body, orders]) if orders else line.older_id
    request = Body(body)
    request.refuse({"stream": (False,), "timeout": ()})
    line.request = _READERS[url](request)
