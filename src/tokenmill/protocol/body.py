"""Reads a JSON request body, field by field."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import msgspec

from tokenmill.errors import InvalidRequestError
from tokenmill.protocol.fields.rules import Shape
from tokenmill.protocol.fields.screening import GAP, Screening
from tokenmill.protocol.json_limits import SMALL_BYTES, check_value_count, raw_fields

MAX_NESTING = 64
_MAX_EXACT_FLOAT = 2**53

_KINDS = {bool: "true or false", str: "text", int: "a whole number", list: "a list", dict: "an object", bytes: "a file"}
Value = TypeVar("Value")


class Body:
    """Notes which fields were read, so that the rest can be reported. Null counts as absent."""

    def __init__(self, fields: Mapping[str, Any], prefix: str = "") -> None:
        self._unread = {name: value for name, value in fields.items() if value is not None}
        self._prefix = prefix
        self._left_out: list[str] = []
        self.spellings: dict[str, str] = {}
        """By our path for a field, the request's, where they differ."""

    @classmethod
    def parse(cls, data: bytes, what: str = "body") -> "Body":
        # Decoded, a value can take 30 times its text, so they are counted first.
        for _ in check_value_count(data, what):
            pass
        if len(data) >= SMALL_BYTES:
            # Only to count them. Any other fault is found below.
            with contextlib.suppress(msgspec.DecodeError, UnicodeError, RecursionError):
                raw_fields(data, what)
        try:
            fields = msgspec.json.decode(data)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise InvalidRequestError(f"The {what} is not valid JSON: {error}.", code="invalid_json") from None
        except RecursionError:
            raise _too_deep(None) from None
        if not isinstance(fields, dict):
            raise InvalidRequestError(f"The {what} should be a JSON object.", code="invalid_json")
        if data.count(b"[") + data.count(b"{") > MAX_NESTING:
            for name, value in fields.items():
                _check_nesting(name, value)
        return cls(fields)

    def __contains__(self, name: str) -> bool:
        return name in self._unread

    @property
    def field(self) -> str:
        """Where this object is in the request."""
        return self._prefix.removesuffix(".")

    def path(self, name: str) -> str:
        path = self._prefix + name
        return self.spellings.get(path, path)

    def screen(self, shape: Shape) -> None:
        """Applies the table of fields, at every depth. What it leaves out is reported by `unread`."""
        screening = Screening()
        self._unread = screening.fields(self._unread, shape, self._prefix)
        self._left_out += screening.left_out
        self.spellings |= screening.spellings

    def peek(self, name: str) -> Any:
        return self._unread.get(name)

    def take(self, name: str) -> Any:
        return self._unread.pop(name, None)

    def optional(self, name: str, kind: type[Value]) -> Value | None:
        value: Value | None = self.take(name)
        if kind is int:
            value = whole_if_exact(value)
        if value is not None and type(value) is not kind:
            raise InvalidRequestError(f"should be {_KINDS[kind]}", self.path(name))
        return value

    def required(self, name: str, kind: type[Value]) -> Value:
        value = self.optional(name, kind)
        if value is None:
            raise InvalidRequestError("is required", self._prefix + name)
        return value

    def number(self, name: str, minimum: float, maximum: float, whole: bool = False) -> Any:
        """None if it is absent. A form's numbers are text."""
        value = self.take(name)
        if value is None:
            return None
        if isinstance(value, str):
            with contextlib.suppress(ValueError):
                value = int(value) if whole else float(value)
        if whole:
            value = whole_if_exact(value)
        if type(value) not in ((int,) if whole else (int, float)) or not minimum <= value <= maximum:
            raise InvalidRequestError(
                f"should be a {'whole ' * whole}number from {minimum:,} to {maximum:,}", self.path(name)
            )
        return value

    def flag(self, name: str, default: bool = False) -> bool:
        value = self.optional(name, bool)
        if value is None:
            return default
        return value

    def choice(self, name: str, options: Sequence[str]) -> str | None:
        value: str | None = self.take(name)
        if value is not None and value not in options:
            raise InvalidRequestError(f"should be one of {', '.join(options)}", self.path(name))
        return value

    def objects(self, name: str) -> list["Body"]:
        found = []
        for index, item in enumerate(self.optional(name, list) or ()):
            if item is GAP:
                continue
            if not isinstance(item, dict):
                raise InvalidRequestError("should be an object", f"{self.path(name)}[{index}]")
            found.append(Body(item, f"{self.path(name)}[{index}]."))
        return found

    def parts(self, name: str, kind: str) -> list["Body"]:
        """A list of typed parts, for which plain text stands as one of this `kind`."""
        if isinstance(self.peek(name), str):
            return [Body({"type": kind, "text": self.take(name)}, f"{self.path(name)}.")]
        if not isinstance(self.peek(name), list | None):
            raise InvalidRequestError("should be text or a list", self.path(name))
        return self.objects(name)

    def section(self, name: str) -> "Body":
        section = Body(self.optional(name, dict) or {}, f"{self._prefix}{name}.")
        section.spellings = self.spellings
        return section

    def refuse(self, harmless_values: Mapping[str, tuple[object, ...]]) -> None:
        """Refuses each of these fields, unless its value is one that asks for nothing."""
        for name in [name for name in self._unread if name in harmless_values]:
            if self.take(name) not in harmless_values[name]:
                raise InvalidRequestError("is not supported", self._prefix + name, "unsupported_parameter")

    def leave_out(self, path: str) -> None:
        """For what the table cannot judge alone. It is reported by `unread`."""
        self._left_out.append(path)

    def remaining(self) -> dict[str, Any]:
        """The fields that have not been read."""
        return dict(self._unread)

    def unread(self) -> list[str]:
        return [*self._left_out, *map(self.path, self._unread)]


def whole_if_exact(value: Any) -> Any:
    """JSON has one type of number, and some writers give every number a point."""
    if type(value) is float and value.is_integer() and abs(value) <= _MAX_EXACT_FLOAT:
        return int(value)
    return value


def _too_deep(field: str | None) -> InvalidRequestError:
    return InvalidRequestError(f"JSON may be nested at most {MAX_NESTING} levels deep.", field, "too_deep")


def _check_nesting(field: str, value: object) -> None:
    level = [value]
    for _ in range(MAX_NESTING):
        containers = [item for item in level if isinstance(item, list | dict)]
        if not containers:
            return
        level = [item for parent in containers for item in (parent.values() if isinstance(parent, dict) else parent)]
    raise _too_deep(field[:64])
