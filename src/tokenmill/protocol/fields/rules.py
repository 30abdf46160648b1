"""The rows that the table of request fields is made of."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum


class Fate(Enum):
    HONOURED = "Honoured"
    """The parser gets it."""
    MET = "Already so"
    """It asks for what the server does anyway, so no parser needs it."""
    LEFT_OUT = "Left out"
    """It is dropped and reported, which cannot make the result wrong."""
    REFUSED = "Refused"


@dataclass(frozen=True, kw_only=True)
class Rule:
    """What becomes of a field, or of one value of a field."""

    fate: Fate
    note: str = ""
    """For the docs, and for the error if it is refused. It has no capital and no full stop."""
    neutral: tuple[object, ...] = ()
    """Values that ask for nothing. They count as absent."""
    read_as: str | None = None
    """Our name for this field or value, if it is another dialect's spelling."""
    values: Mapping[str, "Rule"] = field(default_factory=dict)
    """For a field that holds one of a set of words, or a list of them. The fate of a `type` is that of its object."""
    otherwise: "Rule | None" = None
    """For a word that `values` lacks. Without this, the parser judges it."""
    inner: "Shape | Callable[[], Shape] | None" = None
    """For a field that holds an object, or a list of them. A function allows a shape to contain itself."""
    is_whole: bool = False
    """Whether it covers every value and inner field, as for a JSON Schema or a model's name."""

    @property
    def shape(self) -> "Shape | None":
        if callable(self.inner):
            return self.inner()
        return self.inner


@dataclass(frozen=True, eq=False)
class Shape:
    """The fields of one kind of JSON object. A field with no row is left out and reported."""

    title: str
    rows: Mapping[str, Rule]
    keeps_others: bool = False
    """Whether a field with no row is passed on instead, as it is for an object that the model is shown."""

    def spellings_of(self, name: str) -> tuple[str, ...]:
        return tuple(other for other, rule in self.rows.items() if rule.read_as == name)


def honoured(
    note: str = "",
    *,
    neutral: tuple[object, ...] = (),
    values: Mapping[str, Rule] | Iterable[str] = (),
    otherwise: Rule | None = None,
    inner: Shape | Callable[[], Shape] | None = None,
    is_whole: bool = False,
) -> Rule:
    """Plain words in `values` are all honoured."""
    if not isinstance(values, Mapping):
        values = dict.fromkeys(values, Rule(fate=Fate.HONOURED))
    return Rule(
        fate=Fate.HONOURED,
        note=note,
        neutral=neutral,
        values=values,
        otherwise=otherwise,
        inner=inner,
        is_whole=is_whole,
    )


def spelling_of(name: str, note: str = "", *, neutral: tuple[object, ...] = ()) -> Rule:
    return Rule(fate=Fate.HONOURED, note=note, neutral=neutral, read_as=name, is_whole=True)


def met(note: str) -> Rule:
    return Rule(fate=Fate.MET, note=note, is_whole=True)


def left_out(note: str, *, neutral: tuple[object, ...] = ()) -> Rule:
    return Rule(fate=Fate.LEFT_OUT, note=note, neutral=neutral, is_whole=True)


def refused(note: str, *, neutral: tuple[object, ...] = ()) -> Rule:
    return Rule(fate=Fate.REFUSED, note=note, neutral=neutral, is_whole=True)


def each(names: str, rule: Rule) -> dict[str, Rule]:
    """One rule for several names, with spaces between them."""
    return dict.fromkeys(names.split(), rule)
