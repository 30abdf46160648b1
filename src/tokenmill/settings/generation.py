"""The kinds of value that set a server's defaults for requests."""

import json
import os
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator

from tokenmill.errors import InvalidRequestError
from tokenmill.params import SamplingParams
from tokenmill.settings.documents import refuse_bare_words
from tokenmill.settings.values import did_you_mean

SAMPLING_KEYS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
PENALTY_KEYS = ("presence_penalty", "frequency_penalty")
_GENERATION_KEYS = (*SAMPLING_KEYS, *PENALTY_KEYS, "max_new_tokens")
_RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt", "bos_token", "eos_token")


def json_object(value: object, example: str) -> dict[str, Any]:
    """From JSON text, or from a mapping in YAML or Python. Raises ValueError."""
    refuse_bare_words(value if isinstance(value, dict) else None)
    try:
        found = json.loads(value) if isinstance(value, str) else value
        json.dumps(found, sort_keys=True, allow_nan=False)
    except (ValueError, TypeError, RecursionError):
        found = None
    if not isinstance(found, dict):
        raise ValueError(f"should be a JSON object, such as {example}")
    return found


def _stored(values: dict[str, Any]) -> str | None:
    return json.dumps(values, sort_keys=True) if values else None


def _template_kwargs(value: object) -> str | None:
    if value is None:
        return None
    variables = json_object(value, '{"enable_thinking": false}')
    for name in _RESERVED_VARIABLES:
        if name in variables:
            raise ValueError(f"cannot set {name}")
    return _stored(variables)


def _generation_overrides(value: object) -> str | None:
    if value is None:
        return None
    overrides = json_object(value, '{"temperature": 0.6}')
    for name, number in overrides.items():
        if name not in _GENERATION_KEYS:
            hint = did_you_mean(name, _GENERATION_KEYS) or f" It takes {', '.join(_GENERATION_KEYS)}."
            raise ValueError(f"cannot set {name}.{hint}")
        if name == "max_new_tokens":
            if type(number) is not int or number < 1:
                raise ValueError("max_new_tokens should be a whole number above 0")
        elif number is None:
            raise ValueError(f"{name} should be a number")
        else:
            try:
                SamplingParams(**{name: number})
            except InvalidRequestError as error:
                raise ValueError(f"{name}: {error.reason}") from None
    return _stored(overrides)


def is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


def _template(value: object) -> object:
    if isinstance(value, str) and is_jinja(value):
        return str(value)
    if not isinstance(value, str | os.PathLike) or str(value) in ("", "-"):
        raise ValueError("should be a Jinja file, or a template's text")
    return Path(value).expanduser()


TemplateKwargs = Annotated[str | None, BeforeValidator(_template_kwargs)]
GenerationOverrides = Annotated[str | None, BeforeValidator(_generation_overrides)]
TemplateSource = Annotated[Path | str, BeforeValidator(_template)]
"""A file, or the template itself."""
