"""Reads a multipart form, as clients send one with a file."""

import email.message
import email.parser
import email.utils
from typing import NamedTuple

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


def parts(data: bytes, content_type: str) -> list[Part]:
    headers = email.message.Message()
    headers["Content-Type"] = content_type.encode("ascii", "replace").decode()
    if not is_form(content_type) or not (boundary := _parameter(headers, "boundary", "content-type")):
        raise _broken("Content-Type should be multipart/form-data, with a boundary")
    mark, found = b"--" + boundary.encode(errors="replace"), list[Part]()
    at = data.find(mark)
    while at >= 0 and not data.startswith(b"--", at + len(mark)):
        start = data.find(b"\r\n\r\n", at, at + _LONGEST_HEAD)
        if start < 0 or (end := data.find(b"\r\n" + mark, start + 2)) < 0:
            raise _broken("a part does not end")
        if len(found) == _MOST_PARTS:
            raise _broken(f"it has more than {_MOST_PARTS} parts")
        headers = email.parser.HeaderParser().parsestr(data[at + len(mark) : start].lstrip().decode(errors="replace"))
        if not (name := _parameter(headers, "name", "content-disposition")):
            raise _broken("a part has no name")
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
        if name in found:
            raise InvalidRequestError("is given twice", name[:64])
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
