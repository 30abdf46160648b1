"""Turns a command line and its config file into settings, and finds all their problems at once."""

import contextlib
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, get_origin

from tokenmill.cli.compat.flag import Arity, Flag, Translation, as_object, honoured
from tokenmill.cli.compat.llama_cpp import LLAMA_CPP
from tokenmill.cli.compat.vllm import SHARED, VLLM
from tokenmill.cli.compat.words import Given, Words, find, name_of, split_words, stray_word_after
from tokenmill.cli.flags import NO_MODEL, SHORT_FLAGS, option_of
from tokenmill.errors import SettingsError
from tokenmill.net.loopback import is_loopback
from tokenmill.server.start import check_exposure
from tokenmill.settings import ServeSettings
from tokenmill.settings.files import read_config
from tokenmill.settings.values import did_you_mean
from tokenmill.settings.yaml_dialect import as_boolean

_OBJECTS = ("hf_overrides", "override_generation_config", "default_chat_template_kwargs")
_KEY_VARIABLES = {"api_key": "TOKENMILL_API_KEY", "kv_transfer_key": "TOKENMILL_KV_TRANSFER_KEY"}
_OTHERS_KEY_VARIABLES = ("VLLM_API_KEY", "LLAMA_API_KEY")


class CommandLineError(SettingsError):
    def __init__(self, problems: list[str], is_malformed: bool) -> None:
        super().__init__("\n".join(problems))
        self.problems = problems
        self.is_malformed = is_malformed


def _own_flag(name: str) -> Flag:
    annotation = ServeSettings.model_fields[name].annotation
    arity: Arity = "value"
    if annotation is bool:
        arity = "switch"
    elif get_origin(annotation) is list:
        arity = "values"
    elif name in _OBJECTS:
        arity = "json"

    def apply(value: object, translation: Translation) -> None:
        if arity == "json":
            translation.merge(name, as_object(value))
        else:
            translation.set(name, value)

    return honoured(" ".join([option_of(name), *SHORT_FLAGS.get(name, ())]), arity, "")(apply)


def _table(*groups: Sequence[Flag]) -> dict[str, Flag]:
    """A later group wins a name."""
    return {name: flag for group in groups for flag in group for name in flag.names}


_CONFIG = honoured("--config", "value", "")(lambda value, translation: None)
_OWN = [_CONFIG, *map(_own_flag, ServeSettings.model_fields)]
_AS_VLLM = _table(_OWN, SHARED, VLLM)
FLAGS = _table(LLAMA_CPP) | _AS_VLLM
_AS_LLAMA_CPP = _table(_OWN, SHARED, VLLM, LLAMA_CPP)


def _table_for(arguments: Sequence[str]) -> dict[str, Flag]:
    """A few names, such as -n, mean one thing to each engine. The other flags tell whose command this is."""
    for word in arguments:
        name = name_of(word)
        if find(name, _AS_LLAMA_CPP)[0] and not find(name, _AS_VLLM)[0]:
            return _AS_LLAMA_CPP
    return FLAGS


def _read_file(path: Path) -> Words:
    """A file takes our flags and vLLM's, by their long names."""
    words = Words()
    values, places = read_config(path, ServeSettings)
    for key, value in values.items():
        place = places.get(key, key)
        flag, is_negated = find(name_of(f"--{key}"), _AS_VLLM)
        if flag is None or flag is _CONFIG:
            hint = did_you_mean(key, ServeSettings.model_fields)
            words.problems.append(f"{place}: there is no such setting.{hint}")
            continue
        truth = as_boolean(value)
        try:
            if flag.arity == "switch" and truth is not None:
                value = truth != is_negated
            elif is_negated:
                raise ValueError("should be true or false")
            words.add(flag, place, value, key.split(".")[1:])
        except ValueError as error:
            words.problems.append(f"{place}: {error}.")
    return words


def _all_flags(words: Words, problems: list[str]) -> dict[str, Given]:
    """The file's, and then the command line's, which win."""
    flags = {}
    if "--config" in words.flags:
        try:
            from_file = _read_file(Path(words.flags["--config"].value))
        except SettingsError as error:
            raise CommandLineError([*problems, str(error)], is_malformed=bool(words.problems)) from None
        problems += from_file.problems
        flags = {name: given for name, given in from_file.flags.items() if name not in words.flags}
    if "-hf" in words.flags:
        flags.pop("--model", None)
    return flags | words.flags


def _drop_what_one_rank_ignores(translation: Translation) -> None:
    """As vLLM does."""
    values = translation.values
    has_tensor_ranks = str(values.get("tensor_parallel_size", 1)) != "1"
    has_stages = str(values.get("pipeline_parallel_size", 1)) != "1"
    if values.get("enable_expert_parallel") is True and not has_tensor_ranks:
        translation.unset("enable_expert_parallel")
        translation.ignore("It needs a --tensor-parallel-size over 1.", translation.places["enable_expert_parallel"])
    if values.get("distributed_executor_backend") == "ray" and not has_tensor_ranks and not has_stages:
        translation.unset("distributed_executor_backend")
        translation.ignore("There is one rank.", translation.places["distributed_executor_backend"])


def _add_keys(translation: Translation, environment: Mapping[str, str]) -> None:
    values = translation.values
    for name, variable in _KEY_VARIABLES.items():
        if environment.get(variable):
            values.setdefault(name, environment[variable])
    # These may be meant for a client, so they count only where the server could not start without a key.
    variables = [variable for variable in _OTHERS_KEY_VARIABLES if environment.get(variable)]
    if not variables or "api_key" in values:
        return
    # A bad host is reported with the other problems.
    with contextlib.suppress(SettingsError):
        if "host" in values and not values.get("allow_unauthenticated") and not is_loopback(str(values["host"])):
            values["api_key"] = environment[variables[0]]
            translation.note("clients must present this key.", variables[0])
        else:
            reason = "Clients need no key. To require one, set TOKENMILL_API_KEY or add --api-key."
            translation.ignore(reason, variables[0])


def _check(values: Mapping[str, Any], places: Mapping[str, str], problems: list[str]) -> ServeSettings | None:
    """Sets each bad value aside, to find the next."""
    values = dict(values)
    set_aside: set[str] = set()
    # A fault in one value then begins with that setting's name.
    labels = {name: f"<{name}>" for name in values}
    while True:
        try:
            settings = ServeSettings.parse(values, labels)
            if "api_key" not in set_aside:
                check_exposure(settings)
            return settings
        except SettingsError as error:
            message = str(error)
        single = re.match(r"<(\w+)>(.*)", message, re.DOTALL)
        if single:
            culprits = [single[1]]
            problems.append(places.get(single[1], single[1]) + single[2])
        else:
            named = [flag.replace("-", "_") for flag in re.findall(r"--([\w-]+)", message)]
            culprits = [name for name in named if name in values]
            # It may follow from a value that was set aside.
            if set_aside.isdisjoint(named):
                problems.append(message)
        if not culprits or culprits[0] == "model":
            return None
        set_aside.add(culprits[0])
        del values[culprits[0]]


def _add_model(words: Words, flag: Flag, word: str) -> None:
    secret_flag = words.after_secrets.get(word)
    earlier = words.flags.get("--model")
    if earlier and earlier.value != word:
        secret_flag = secret_flag or words.after_secrets.get(earlier.value)
        if secret_flag:
            words.problems.append(stray_word_after(secret_flag))
        else:
            words.problems.append(f"{word}: is neither a flag nor its value, and the model is {earlier.value}.")
    # The file may name the model, and a second key must not be looked for on the Hub.
    elif secret_flag and "--config" in words.flags and "/" not in word and not os.path.lexists(word):
        words.problems.append(stray_word_after(secret_flag))
    else:
        words.add(flag, "MODEL", word)


def read_command_line(arguments: Sequence[str], environment: Mapping[str, str]) -> tuple[ServeSettings, Translation]:
    """The settings may still change for the model and the machine: see `adapt`."""
    table = _table_for(arguments)
    words = split_words(arguments, table)
    for word in words.positionals:
        _add_model(words, table["--model"], word)
    problems = list(dict.fromkeys(words.problems))
    flags = _all_flags(words, problems)

    translation = Translation(given={name: given.value for name, given in flags.items()})
    # Our own lists come first, since llama-server's flags add to them.
    for given in sorted(flags.values(), key=lambda each: each.flag.arity != "values"):
        translation.place = given.place
        try:
            given.flag.apply(given.value, translation)
        except ValueError as error:
            problems.append(f"{given.place}: {error}")
    _drop_what_one_rank_ignores(translation)
    _add_keys(translation, environment)

    # An unknown flag may have taken the model for its value.
    if "model" not in translation.values and not words.problems:
        problems.append(NO_MODEL)
    settings = _check({"model": "unknown"} | translation.values, translation.places, problems)
    if problems or settings is None:
        raise CommandLineError(problems, is_malformed=bool(words.problems))
    return settings, translation
