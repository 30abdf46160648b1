"""Derives a command's flags from its settings."""

import inspect
import typing
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import typer
from pydantic.fields import FieldInfo

from tokenmill.errors import SettingsError
from tokenmill.settings.files import read_config
from tokenmill.settings.values import Section

Settings = TypeVar("Settings", bound=Section)
Key = TypeVar("Key")
Command = Callable[..., None]

NO_MODEL = "Give a MODEL: a Hugging Face Hub id, a folder or a GGUF file."
SHORT_FLAGS = {"tensor_parallel_size": ("-tp",), "pipeline_parallel_size": ("-pp",), "output": ("-o",)}


def option_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def flag_of(name: str) -> str:
    if name == "model":
        return "MODEL"
    return option_of(name)


def default_of(field: FieldInfo) -> str:
    """The default as a user would write it; empty if there is none."""
    if isinstance(field.default, bool):
        if field.default:
            return "on"
        return "off"
    if field.is_required() or field.default in (None, [], {}) or isinstance(field.default, Section):
        return ""
    if isinstance(field.default, list):
        return ", ".join(map(str, field.default))
    return str(field.default)


def choices_of(field: FieldInfo) -> tuple[str, ...]:
    kinds = (field.annotation, *typing.get_args(field.annotation))
    return next((typing.get_args(kind) for kind in kinds if typing.get_origin(kind) is Literal), ())


def _parameter(name: str, field: FieldInfo, model_is_option: bool) -> inspect.Parameter:
    """Values arrive as text, or None if absent, so that flags and files are checked by the same rules."""
    flag = flag_of(name)
    default = default_of(field)
    text = field.description
    if default:
        text = f"{text} Default: {default}."
    origin = typing.get_origin(field.annotation)
    metavar = "|".join(choices_of(field)) or "VALUE"
    annotation: Any
    if name == "model" and model_is_option:
        annotation = Annotated[str | None, typer.Option("--model", metavar=flag, help=text)]
    elif name == "model":
        annotation = Annotated[str | None, typer.Argument(metavar=flag, help=text)]
    elif field.annotation is bool:
        annotation = Annotated[bool | None, typer.Option(f"{flag}/--no-{flag[2:]}", help=text, show_default=False)]
    elif origin is list:
        annotation = Annotated[list[str] | None, typer.Option(flag, metavar=metavar, help=text)]
    else:
        annotation = Annotated[str | None, typer.Option(flag, *SHORT_FLAGS.get(name, ()), metavar=metavar, help=text)]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _adding(added: list[inspect.Parameter]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        own = [p for p in inspect.signature(command).parameters.values() if p.kind is not p.VAR_KEYWORD]
        command.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in [*own, *added]}
        return command

    return decorate


def with_flags(settings: type[Section], model_is_option: bool = False) -> Callable[[Command], Command]:
    """Gives a command that takes `**flags` one flag for each setting, and --config."""
    config = Annotated[
        Path | None, typer.Option(metavar="FILE", help="A YAML file of these settings. Flags win over it.")
    ]
    return _adding(
        [
            inspect.Parameter("config", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=config),
            *(_parameter(name, field, model_is_option) for name, field in settings.model_fields.items()),
        ]
    )


def with_options(*sections: type[Section]) -> Callable[[Command], Command]:
    """The same for a command that has no config file, and no MODEL argument."""
    return _adding([_parameter(name, field, True) for each in sections for name, field in each.model_fields.items()])


def given_flags(flags: Mapping[str, Any], keys: Mapping[str, Key]) -> dict[Key, tuple[Any, str]]:
    """The value and the spelling of each of those flags that was given, under its key."""
    return {key: (flags[name], option_of(name)) for name, key in keys.items() if flags[name] not in (None, [])}


def parse_flags(settings: type[Settings], flags: Mapping[str, Any]) -> Settings:
    given = given_flags(flags, {name: name for name in settings.model_fields})
    return settings.parse(
        {name: value for name, (value, _) in given.items()}, {name: option_of(name) for name in given}
    )


def with_json_file(arguments: list[str]) -> list[str]:
    """Rewrites a `--json` that names no file as `--json -`. A URL is no file."""
    following = [*arguments[1:], "--"]
    return [
        "--json=-" if own == "--json" and after != "-" and (after.startswith("-") or "://" in after) else own
        for own, after in zip(arguments, following, strict=False)
    ]


def read_settings(
    settings: type[Settings],
    flags: Mapping[str, Any],
    fallbacks: Mapping[str, Any] = {},
    no_model: str = NO_MODEL,
) -> Settings:
    if flags["config"]:
        values, places = read_config(flags["config"], settings)
    else:
        values = {}
        places = {}
    given = {name: value for name, value in flags.items() if name != "config" and value not in (None, [])}
    values = {**fallbacks, **values, **given}
    if "model" not in values:
        raise SettingsError(no_model)
    return settings.parse(values, places | {name: flag_of(name) for name in given})
