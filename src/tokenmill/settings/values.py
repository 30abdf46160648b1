"""The kinds of value that settings take, as people write them."""

import difflib
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from tokenmill.errors import SettingsError, first_fault
from tokenmill.settings.yaml_dialect import as_boolean


def _not_boolean(value: object) -> object:
    # True would pass for 1.
    if as_boolean(value) is not None:
        raise ValueError("should be a number, not true or false")
    return value


def _scaled(value: object, kind: str = "a whole number; write it like 40 or 4k") -> object:
    """Reads vLLM's suffixes, where 1k is 1000 and 1K is 1024, and also 1kB and 1KiB."""
    if isinstance(value, float) and value.is_integer() and 0 < value < 1000:
        raise ValueError(f"has a point, so it could be {value:.0f} or {value:.0f}000; write digits only")
    if isinstance(value, int | str) and len(str(value)) > 40:
        raise ValueError("is too long for a number")
    _not_boolean(value)
    if not isinstance(value, str):
        return value
    if re.fullmatch(r"\s*[1-9]\d{0,2}([,_ ]\d{3})+\s*", value):
        return int(re.sub(r"\D", "", value))
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?) ?([kmgtKMGT]?)(iB|i|B|)\s*", value)
    if not match or (not match[2] and ("." in match[1] or "i" in match[3])):
        raise ValueError(f"{value!r} is not {kind}")
    number, prefix, unit = match.groups()
    if "i" in unit or (prefix.isupper() and not unit):
        base = 1024
    else:
        base = 1000
    return int(float(number) * base ** " kmgt".index(prefix.lower() or " "))


def _text(value: object) -> object:
    # A name or key of digits alone is still text, though YAML reads it as a number.
    if isinstance(value, int | float):
        raise ValueError("should be text; put it in quotes")
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value


def _located(path: Path) -> Path:
    if str(path) == "-":
        raise ValueError("is a file or a folder, so it cannot be standard output or input")
    return path.expanduser()


Number = Annotated[float, BeforeValidator(_not_boolean)]
Whole = Annotated[int, BeforeValidator(_not_boolean)]
Count = Annotated[int, Field(gt=0), BeforeValidator(_scaled)]
Bytes = Annotated[int, Field(gt=0), BeforeValidator(lambda value: _scaled(value, "a size; write it like 4096 or 2GiB"))]
Amount = Annotated[int, Field(ge=0), BeforeValidator(_scaled)]
Tokens = Annotated[int, Field(gt=1), BeforeValidator(_scaled)]
Words = Annotated[str, BeforeValidator(_text)]
Text = Annotated[Words, Field(min_length=1)]
Names = Annotated[list[Text], BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])]
Location = Annotated[Path, AfterValidator(_located)]


def plain_key(key: object) -> str:
    """A key without the differences that people do not mean: case, dashes and spaces."""
    return re.sub(r"[-\s]+", "_", str(key).strip().lower())


def closest(name: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    return next(iter(difflib.get_close_matches(name, list(known), n=1, cutoff=cutoff)), None)


def did_you_mean(name: str, known: Iterable[str]) -> str:
    close = closest(name, known)
    if not close:
        return ""
    return f" Did you mean {close}?"


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @classmethod
    def parse(cls, values: Mapping[str, Any], places: Mapping[str, str] | None = None) -> Self:
        """Checks `values`. An error names a setting by its entry in `places`, such as a flag or a line."""
        places = places or {}
        for name in values:
            if name not in cls.model_fields:
                hint = did_you_mean(name, cls.model_fields)
                raise SettingsError(f"{places.get(name, name)}: there is no such setting.{hint}")
        if values.get("max_model_len") in ("auto", "-1", -1):
            values = {**values, "max_model_len": None}
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            path, reason = first_fault(error)
            name = re.split(r"[.\[]", path)[0]
            raise SettingsError(f"{places.get(name, name)}: {reason}" if name else reason) from None
