"""Nested YAML documents that people write, checked with errors that name the file, the line and the cause."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Generic, TypeVar

import yaml
from pydantic import AfterValidator, BeforeValidator, JsonValue, ValidationError, model_validator

from tokenmill.errors import SettingsError, first_fault
from tokenmill.settings.files import first_version, line_of, read_yaml
from tokenmill.settings.values import Section, Whole, did_you_mean, plain_key
from tokenmill.settings.yaml_dialect import BareWord

KeyPath = tuple[str | int, ...]
Document = TypeVar("Document", bound="YamlSection")


class KeyFault(ValueError):
    """A fault that a section finds in one of its keys, so that the error can name that key's line."""

    def __init__(self, reason: str, *path: str | int) -> None:
        super().__init__(reason)
        self.path = path


def refuse_bare_words(value: Any, *path: str | int) -> Any:
    if isinstance(value, BareWord):
        raise KeyFault(f"{value} could be text or not. Put it in quotes, or write true, false or plain digits", *path)
    if isinstance(value, dict):
        return {str(key): refuse_bare_words(item, *path, str(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [refuse_bare_words(item, *path, index) for index, item in enumerate(value)]
    return value


# Passed on as it is, so nothing else can tell what a bare word in it means.
JsonObject = Annotated[dict[str, JsonValue], BeforeValidator(lambda value: refuse_bare_words(value))]
Version = Annotated[Whole, AfterValidator(first_version)]
OneOrMore = BeforeValidator(lambda value: value if isinstance(value, list) else [value])
# Left out of a file or left empty, a section has its defaults.
MayBeEmpty = BeforeValidator(lambda value: {} if value is None else value)


class YamlSection(Section):
    """A mapping whose keys may be in any case, with dashes or spaces."""

    @classmethod
    def expand(cls, value: object) -> object:
        """Turns a short spelling into the mapping that it stands for."""
        return value

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, value: object) -> object:
        value = cls.expand(value)
        if isinstance(value, cls):
            return value
        if not isinstance(value, Mapping):
            raise ValueError(f"should hold `name: value` lines, such as `{next(iter(cls.model_fields))}: ...`")
        values: dict[str, Any] = {}
        for key, item in value.items():
            name = plain_key(key)
            if name not in cls.model_fields:
                hint = did_you_mean(name, cls.model_fields) or f" The names here are {', '.join(cls.model_fields)}."
                raise KeyFault(f"there is no such name.{hint}", name)
            if name in values:
                raise KeyFault("is set twice", name)
            if item is None and MayBeEmpty not in cls.model_fields[name].metadata:
                raise KeyFault("has no value; give one or remove the line", name)
            values[name] = item
        return values


class _VersionOnly(YamlSection):
    version: Version = 1


class Draft(Generic[Document]):
    """A document as it was written, which flags may change before it is checked."""

    def __init__(self, kind: type[Document], path: Path | None, label: str | None = None) -> None:
        """With no `path`, all its values come from flags."""
        self._kind = kind
        self._label = label or str(path)
        self._folder = path.parent if path else Path()
        self.values: Any = {}
        self._root: yaml.Node | None = None
        if path:
            self.values, self._root = read_yaml(path, kind)
        self._flags: dict[KeyPath, str] = {}
        if not isinstance(self.values, dict):
            raise SettingsError(f"{path} should hold `name: value` lines.")

    def _parent(self, path: tuple[str, ...]) -> tuple[dict[Any, Any], Any]:
        """The mapping that holds `path`, and the key as it is spelt there."""

        def spelt(mapping: dict[Any, Any], name: str) -> Any:
            return next((key for key in mapping if plain_key(key) == plain_key(name)), name)

        parent = self.values
        for name in path[:-1]:
            key = spelt(parent, name)
            # A copy, since YAML's aliases let two places share one mapping.
            if isinstance(parent.get(key), dict):
                parent[key] = dict(parent[key])
            else:
                parent[key] = {}
            parent = parent[key]
        return parent, spelt(parent, path[-1])

    def set(self, path: tuple[str, ...], value: object, flag: str) -> None:
        parent, key = self._parent(path)
        parent[key] = value
        self._flags[tuple(map(plain_key, path))] = flag

    def remove(self, *path: str) -> None:
        if path[0] in map(plain_key, self.values):
            parent, key = self._parent(path)
            parent.pop(key, None)

    def remove_from_each(self, path: tuple[str, ...], name: str) -> None:
        """Removes a key from every mapping in the list at `path`."""
        parent, key = self._parent(path)
        if isinstance(parent.get(key), list):
            for item in parent[key]:
                if isinstance(item, dict):
                    for spelt in [each for each in item if plain_key(each) == name]:
                        del item[spelt]

    def place(self, *path: str | int) -> str:
        name = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).lstrip(".")
        for changed, flag in self._flags.items():
            if path[: len(changed)] == changed or (path and changed[: len(path)] == path and "=" in flag):
                return flag
        place = f"{self._label}, line {line_of(self._root, path)}"
        if name:
            place += f": {name}"
        return place

    def check(self) -> Document:
        try:
            # First, since whatever else is wrong with a newer file follows from that.
            if "version" in self._kind.model_fields:
                _VersionOnly.model_validate(
                    {key: item for key, item in self.values.items() if plain_key(key) == "version"}
                )
            return self._kind.model_validate(self.values, context={"folder": self._folder})
        except ValidationError as error:
            fault = error.errors()[0]
            cause = fault.get("ctx", {}).get("error")
            path = fault["loc"]
            if isinstance(cause, KeyFault):
                path += cause.path
            if fault["type"] == "missing":
                reason = "is missing"
            else:
                reason = first_fault(error)[1]
            raise SettingsError(f"{self.place(*(part for part in path if part != '[key]'))}: {reason}") from None
