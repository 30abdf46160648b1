"""What a flag is, and the ways in which it becomes settings."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from tokenmill.settings.generation import json_object

# A `toggle` is a switch that may be followed by a word such as on or off. `json` may also come in dotted form.
Arity = Literal["switch", "toggle", "value", "values", "json"]


@dataclass
class Translation:
    """The settings that a command line has given so far."""

    given: dict[str, Any] = field(default_factory=dict)
    """Every flag's value under its first name, for flags that depend on each other."""
    place: str = ""
    """How the flag at hand was spelled, or its line in a file."""
    values: dict[str, Any] = field(default_factory=dict)
    places: dict[str, str] = field(default_factory=dict)
    optional: set[str] = field(default_factory=set)
    """Settings to leave out, with a notice, if the model has no use for them."""
    deferred: dict[str, tuple[Any, str]] = field(default_factory=dict)
    """Values whose meaning depends on the model, each with its place."""
    environment: dict[str, str] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)

    def set(self, name: str, value: object, is_optional: bool = False) -> None:
        self.values[name] = value
        self.places[name] = self.place
        if is_optional:
            self.optional.add(name)

    def unset(self, name: str) -> None:
        self.values.pop(name, None)

    def merge(self, name: str, changes: Mapping[str, Any]) -> None:
        self.set(name, {**self.values.get(name, {}), **changes})

    def defer(self, name: str, value: object) -> None:
        self.deferred[name] = (value, self.place)

    def note(self, text: str, place: str | None = None) -> None:
        self.notices.append(f"{place or self.place}: {text}")

    def ignore(self, reason: str, place: str | None = None) -> None:
        self.note(f"ignored. {reason}", place)


Handler = Callable[[Any, Translation], None]
"""Raises ValueError to refuse the value."""


@dataclass(frozen=True)
class Flag:
    names: tuple[str, ...]
    arity: Arity
    kind: Literal["honoured", "ignored", "refused"]
    meaning: str
    """For the manual, in Markdown."""
    apply: Handler


def plain(markdown: str) -> str:
    return markdown.replace("`", "")


def honoured(names: str, arity: Arity, meaning: str) -> Callable[[Handler], Flag]:
    """Decorates a handler. `names` are one flag's spellings."""
    return lambda apply: Flag(names=tuple(names.split()), arity=arity, kind="honoured", meaning=meaning, apply=apply)


def renamed(names: str, setting: str, arity: Arity = "value", remark: str = "") -> Flag:
    def apply(value: object, translation: Translation) -> None:
        translation.set(setting, value, is_optional=True)

    meaning = f"`--{setting.replace('_', '-')}`{remark}"
    return honoured(names, arity, meaning)(apply)


def exported(names: str, variable: str) -> Flag:
    def apply(value: object, translation: Translation) -> None:
        translation.environment[variable] = str(value)

    return honoured(names, "value", f"Sets `{variable}`")(apply)


def _group(kind: Literal["ignored", "refused"], reason: str, apply: Handler, names: Mapping[Arity, str]) -> list[Flag]:
    """Flags are separated by spaces, and one flag's spellings by slashes."""
    return [
        Flag(names=tuple(spellings.split("/")), arity=arity, kind=kind, meaning=reason, apply=apply)
        for arity, text in names.items()
        for spellings in text.split()
    ]


def ignored(
    reason: str, switches: str = "", values: str = "", lists: str = "", objects: str = "", toggles: str = ""
) -> list[Flag]:
    """For flags that cannot change a result."""

    def apply(value: object, translation: Translation) -> None:
        translation.ignore(plain(reason))

    names: dict[Arity, str] = {"switch": switches, "toggle": toggles, "value": values, "values": lists, "json": objects}
    return _group("ignored", reason, apply, names)


def refused(reason: str, switches: str = "", values: str = "", lists: str = "", objects: str = "") -> list[Flag]:
    def apply(value: object, translation: Translation) -> None:
        if value is not False:
            raise ValueError(f"is not supported. {plain(reason)}")

    return _group("refused", reason, apply, {"switch": switches, "value": values, "values": lists, "json": objects})


def only(names: str, harmless: str, reason: str) -> Flag:
    """A flag that is ignored at the values in `harmless`, which ask for what happens anyway, and otherwise refused."""
    allowed = harmless.split()

    def apply(value: object, translation: Translation) -> None:
        if not any(_is_same(value, each) for each in allowed):
            raise ValueError(f"{value} is not supported. {plain(reason)}")
        translation.ignore(f"{value} changes nothing here.")

    meaning = f"Only {' or '.join(f'`{each}`' for each in allowed)}. {reason}"
    return Flag(names=tuple(names.split()), arity="value", kind="refused", meaning=meaning, apply=apply)


def _is_same(value: object, word: str) -> bool:
    try:
        return float(str(value)) == float(word)
    except ValueError:
        return str(value) == word


def as_int(value: object) -> int:
    try:
        return int(str(value))
    except ValueError:
        raise ValueError(f"{value!r} is not a whole number") from None


def as_float(value: object) -> float:
    try:
        return float(str(value))
    except ValueError:
        raise ValueError(f"{value!r} is not a number") from None


def as_object(value: object) -> dict[str, Any]:
    return json_object(value, '{"name": 1}')
