"""Splits a command line into flags and their values."""

import json
import re
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tokenmill.cli.compat.flag import Flag, as_object
from tokenmill.settings.values import closest

_TRUTHS = {"true": True, "false": False}
_TOGGLE_WORDS = ("on", "off", "auto", "true", "false", "0", "1")
# A looser match would offer --max-images for --alias.
_SIMILAR = 0.8
_SECRET_FLAGS = ("--api-key", "--kv-transfer-key", "--hf-token")


@dataclass
class Given:
    flag: Flag
    place: str
    value: Any


@dataclass
class Words:
    flags: dict[str, Given] = field(default_factory=dict)
    """Under each flag's first name."""
    positionals: list[str] = field(default_factory=list)
    after_secrets: dict[str, str] = field(default_factory=dict)
    """The positionals that follow a secret, each with that secret's flag. They may be secrets too."""
    problems: list[str] = field(default_factory=list)

    def add(self, flag: Flag, place: str, value: Any, keys: Sequence[str] = ()) -> None:
        """`keys` are those after the dots. The last value wins, but lists and dotted keys add up."""
        if keys and flag.arity != "json":
            raise ValueError("does not take a JSON object, so it has no dotted keys")
        earlier = self.flags.get(flag.names[0])
        if keys:
            value = _with_key(as_object(earlier.value) if earlier else {}, keys, value)
        elif earlier and flag.arity == "values":
            value = [*earlier.value, *value]
        self.flags[flag.names[0]] = Given(flag=flag, place=place, value=value)


def _with_key(mapping: object, keys: Sequence[str], value: object) -> object:
    if not keys:
        return mapping + value if isinstance(mapping, list) and isinstance(value, list) else value
    found = dict(mapping) if isinstance(mapping, dict) else {}
    found[keys[0]] = _with_key(found.get(keys[0]), keys[1:], value)
    return found


def _is_flag(word: str) -> bool:
    return re.match(r"--?[^\d.]", word) is not None


def name_of(word: str) -> str:
    """Without its value and its dotted keys, and with hyphens."""
    name = re.split(r"[=.]", word)[0]
    if re.fullmatch(r"-O\d", name):
        return "-O"
    return name.replace("_", "-")


def find(name: str, table: Mapping[str, Flag]) -> tuple[Flag | None, bool]:
    """The flag, and whether the name is its negation."""
    if name in table:
        return table[name], False
    flag = table.get(name.replace("--no-", "--", 1))
    if flag and flag.arity in ("switch", "toggle"):
        return flag, True
    return None, False


def _dotted_value(text: str) -> object:
    if text.lower() in _TRUTHS:
        return _TRUTHS[text.lower()]
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def stray_word_after(secret_flag: str) -> str:
    return (
        f"{secret_flag}: is followed by a word that is neither a flag nor MODEL, and that is not shown "
        "since it may be a secret. For several keys, repeat the flag."
    )


class _Splitter:
    def __init__(self, arguments: Sequence[str], table: Mapping[str, Flag]) -> None:
        self._table = table
        self._rest = deque(arguments)
        self._names_model = any(name_of(word) in ("--model", "-m", "-hf", "--hf-repo") for word in arguments)
        self._words = Words()
        self._secret_flag = ""
        """The last flag, if its value is a secret."""

    def split(self) -> Words:
        while self._rest:
            word = self._rest.popleft()
            if word == "--":
                self._words.positionals += self._rest
                break
            if not _is_flag(word):
                # A backslash is what a line continuation leaves, when a blank follows it.
                if word.strip(" \\") or not word:
                    self._words.positionals.append(word)
                    if self._secret_flag:
                        self._words.after_secrets[word] = self._secret_flag
                continue
            if self._secret_flag and not word.startswith("--") and not find(name_of(word), self._table)[0]:
                self._take_values()
                self._words.problems.append(stray_word_after(self._secret_flag))
                continue
            # What follows the name may be a secret.
            name = re.split(r"[=\s]", word)[0]
            self._secret_flag = name if name_of(name) in _SECRET_FLAGS else ""
            try:
                self._read_flag(word)
            except ValueError as error:
                self._words.problems.append(f"{name}: {error}.")
        return self._words

    def _read_flag(self, word: str) -> None:
        spelling, has_value, attached = word.partition("=")
        if re.search(r"\s", spelling):
            raise ValueError("has its value in the same argument. Make them two arguments, or join them with =")
        name = name_of(word)
        if name == "-O" and spelling != name:
            has_value = "="
            attached = spelling[2:]
        place, *keys = spelling.split(".")
        flag, is_negated = find(name, self._table)
        if flag is None:
            if not has_value:
                self._take_values()
            close = closest(name, self._table, _SIMILAR)
            raise ValueError(f"there is no such flag{f'. The nearest is {close}' if close else ''}")

        value: Any
        if flag.arity == "switch" or is_negated:
            if has_value and attached.lower() not in _TRUTHS:
                raise ValueError("takes no value")
            value = _TRUTHS.get(attached.lower(), True) != is_negated
        elif has_value:
            value = attached
        elif flag.arity == "toggle":
            value = self._rest.popleft() if self._rest and self._rest[0] in _TOGGLE_WORDS else "on"
        # A key may begin with a hyphen, so only a known flag is no value.
        elif not self._rest or find(name_of(self._rest[0]), self._table)[0]:
            raise ValueError("needs a value")
        else:
            value = self._rest.popleft()

        if keys and keys[-1].endswith("+"):
            keys[-1] = keys[-1].removesuffix("+")
            value = str(value).split(",")
        elif keys:
            value = _dotted_value(str(value))
        elif flag.arity == "values":
            value = [value]
            # Until the model has come, the next word may be that.
            if not has_value and (self._words.positionals or self._names_model):
                value += self._take_values()
        self._words.add(flag, place, value, keys)

    def _take_values(self) -> list[str]:
        values = []
        while self._rest and not _is_flag(self._rest[0]):
            values.append(self._rest.popleft())
        return values


def split_words(arguments: Sequence[str], table: Mapping[str, Flag]) -> Words:
    return _Splitter(arguments, table).split()
