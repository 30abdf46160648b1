"""Applies the table to a request, so that its parser sees only what is honoured, under our own names."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from tokenmill.errors import InvalidRequestError
from tokenmill.protocol.fields.rules import Fate, Rule, Shape

_DROPPED = object()
# Stands in a list for an object that was left out, so that errors still give the others' places.
GAP: Mapping[str, Any] = MappingProxyType({})


class Screening:
    """Of one request. The caller's objects are never changed."""

    def __init__(self) -> None:
        self.left_out: list[str] = []
        self.spellings: dict[str, str] = {}
        """By our path for a field, the request's, where they differ."""

    def fields(self, given: Mapping[str, Any], shape: Shape, prefix: str) -> dict[str, Any]:
        kept: dict[str, Any] = {}
        respelled: dict[str, str] = {}
        for name, value in given.items():
            if value is None:
                continue
            rule = shape.rows.get(name)
            if rule is None and shape.keeps_others:
                kept[name] = value
            elif rule is None:
                self.left_out.append(prefix + name)
            elif value in rule.neutral:
                continue
            elif rule.read_as:
                respelled[name] = rule.read_as
            elif self._is_kept(rule, prefix + name):
                value = self._value(value, rule, prefix + name)
                if value is not _DROPPED:
                    kept[name] = value

        for theirs, ours in respelled.items():
            value = self._value(given[theirs], shape.rows[ours], prefix + theirs)
            if value is _DROPPED:
                continue
            if ours not in kept:
                kept[ours] = value
                self.spellings[prefix + ours] = prefix + theirs
            elif kept[ours] != value:
                other = self.spellings.get(prefix + ours, prefix + ours)
                raise InvalidRequestError(f"means the same as {other}, but the two differ", prefix + theirs)
        return kept

    def _is_kept(self, rule: Rule, path: str, word: str | None = None) -> bool:
        if rule.fate is Fate.REFUSED:
            subject = "" if word is None else f"{word:.50} "
            raise InvalidRequestError(f"{subject}is not supported: {rule.note}", path, "unsupported_parameter")
        if rule.fate is Fate.LEFT_OUT:
            self.left_out.append(path)
        return rule.fate is Fate.HONOURED

    def _value(self, value: Any, rule: Rule, path: str) -> Any:
        if not (rule.values or rule.inner):
            return value
        if not isinstance(value, list):
            return self._item(value, rule, path)
        items = [self._item(item, rule, f"{path}[{index}]") for index, item in enumerate(value)]
        if rule.inner:
            return [GAP if item is _DROPPED else item for item in items]
        return [item for item in items if item is not _DROPPED]

    def _item(self, item: Any, rule: Rule, path: str) -> Any:
        """What has the wrong type is passed on, for the parser to refuse."""
        if isinstance(item, str):
            word_rule = rule.values.get(item, rule.otherwise)
            if word_rule is None:
                return item
            if not self._is_kept(word_rule, path, item):
                return _DROPPED
            return word_rule.read_as or item
        shape = rule.shape
        if isinstance(item, dict) and shape:
            return self._object(item, shape, path)
        return item

    def _object(self, given: dict[str, Any], shape: Shape, path: str) -> Any:
        kind = given.get("type")
        kinds = shape.rows.get("type")
        if kinds and kinds.values and isinstance(kind, str):
            rule = kinds.values.get(kind, kinds.otherwise)
            if rule is None:
                return given
            if not self._is_kept(rule, f"{path}.type" if rule.fate is Fate.REFUSED else path, kind):
                return _DROPPED
            if rule.is_whole and not rule.read_as:
                return given
        return self.fields(given, shape, f"{path}.")
