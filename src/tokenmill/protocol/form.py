"""Reads and writes a multipart form, as clients send one with a file."""

import email.message
import email.parser
import email.utils
import json
import secrets
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import quote

from tokenmill.errors import InvalidRequestError

_MOST_PARTS = 64
_LONGEST_HEAD = 8192
_LONGEST_TEXT = 1 << 16


class Part(NamedTuple):
    name: str
    is_file: bool
    content: slice
    """Where in the body it is."""


def is_form(content_type: str) -> bool:
    return content_type.lower().lstrip().startswith("multipart/form-data")


def _broken(reason: str) -> InvalidRequestError:
    return InvalidRequestError(f"The body is not a valid multipart form: {reason}.", code="invalid_form")


def _parameter(headers: email.message.Message, name: str, header: str) -> str | None:
    value = headers.get_param(name, header=header)
    return None if value is None else email.utils.collapse_rfc2231_value(value)


def _mark(content_type: str) -> bytes:
    headers = email.message.Message()
    headers["Content-Type"] = content_type.encode("ascii", "replace").decode()
    if not is_form(content_type) or not (boundary := _parameter(headers, "boundary", "content-type")):
        raise _broken("Content-Type should be multipart/form-data, with a boundary")
    return b"--" + boundary.encode(errors="replace")


def parts(data: bytes, content_type: str) -> list[Part]:
    mark, found = _mark(content_type), list[Part]()
    at = data.find(mark)
    while at >= 0 and not data.startswith(b"--", at + len(mark)):
        start = data.find(b"\r\n\r\n", at, at + _LONGEST_HEAD)
        if start < 0 or (end := data.find(b"\r\n" + mark, start + 4)) < 0:
            raise _broken("a part does not end")
        if len(found) == _MOST_PARTS:
            raise _broken(f"it has more than {_MOST_PARTS} parts")
        headers = email.parser.HeaderParser().parsestr(data[at + len(mark) : start].lstrip().decode(errors="replace"))
        if not (name := _parameter(headers, "name", "content-disposition")):
            raise _broken("a part has no name")
        if not name.endswith("[]") and any(part.name == name for part in found):
            raise InvalidRequestError("is given twice", name[:64])
        found.append(
            Part(name, _parameter(headers, "filename", "content-disposition") is not None, slice(start + 4, end))
        )
        at = end + 2
    if at < 0:
        raise _broken("its boundary is not in it")
    return found


def fields(data: bytes, content_type: str) -> dict[str, str | bytes | list[str]]:
    """Files are bytes. A name that ends in [] is a list, and an empty value counts as absent."""
    found: dict[str, str | bytes | list[str]] = {}
    for name, is_file, content in parts(data, content_type):
        if is_file or name == "file":
            found[name] = data[content]
        elif content.stop - content.start > _LONGEST_TEXT:
            raise InvalidRequestError(f"has more than {_LONGEST_TEXT:,} bytes", name[:64])
        elif text := _text(data[content], name):
            listed = found.setdefault(name.removesuffix("[]"), [] if name.endswith("[]") else text)
            if isinstance(listed, list):
                listed.append(text)
    return found


def _text(data: bytes, name: str) -> str:
    try:
        return data.decode()
    except UnicodeError:
        raise InvalidRequestError("is not valid UTF-8", name[:64]) from None


def write(values: Mapping[str, object]) -> tuple[bytes, str]:
    """The body and its type. A file is its name and its bytes."""
    boundary, pieces = secrets.token_hex(16), []
    for name, value in values.items():
        file, content = value if isinstance(value, tuple) else (None, _spelled(value).encode())
        pieces.append(_head(f"--{boundary}".encode(), name, file) + content + b"\r\n")
    return b"".join([*pieces, f"--{boundary}--\r\n".encode()]), f"multipart/form-data; boundary={boundary}"


def with_field(data: bytes, content_type: str, name: str, value: str) -> bytes:
    """The same form with that field set. It has the field at most once."""
    for part in parts(data, content_type):
        if part.name == name:
            return data[: part.content.start] + value.encode() + data[part.content.stop :]
    start = data.find(mark := _mark(content_type))
    return data[:start] + _head(mark, name, None) + value.encode() + b"\r\n" + data[start:]


def _spelled(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _head(mark: bytes, name: str, file: str | None) -> bytes:
    named = f'name="{quote(name, "[]")}"' + (f'; filename="{quote(file)}"' if file else "")
    return mark + f"\r\nContent-Disposition: form-data; {named}\r\n\r\n".encode()
