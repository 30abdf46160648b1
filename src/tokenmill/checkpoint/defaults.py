"""The end tokens and sampling defaults that a model ships with, and the operator's changes to them."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenmill.checkpoint.base import Checkpoint
from tokenmill.errors import InvalidRequestError
from tokenmill.json_config import Config
from tokenmill.params import SamplingParams
from tokenmill.settings import EngineSettings
from tokenmill.settings.generation import PENALTY_KEYS

_FILE = "generation_config.json"
_NEUTRAL = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}


@dataclass(frozen=True)
class Defaults:
    end_tokens: frozenset[int]
    sampling: dict[str, Any]
    max_tokens: int | None
    suppressed_tokens: tuple[int, ...] = ()
    """Those that the model must not generate, such as Gemma 4's marks for the end of an image."""
    penalties: dict[str, float] = field(default_factory=dict)
    max_tokens_limit: int | None = None
    """The operator's ceiling on every reply."""


def read_defaults(checkpoint: Checkpoint, known_ends: set[int], vocabulary: int, settings: EngineSettings) -> Defaults:
    own = checkpoint.document(_FILE, required=False)
    # The tokenizer and either file may name an end token that the others lack.
    end_tokens = set(known_ends)
    for config in (checkpoint.config, own):
        end_tokens.update(_token_ids(config, "eos_token_id", vocabulary))

    if settings.generation_config == "auto":
        generation = own
    elif settings.generation_config == "vllm":
        generation = Config({}, "")
    else:
        generation = Config.read(Path(settings.generation_config).expanduser() / _FILE)
    values = generation.over(_NEUTRAL).values
    sampling = {name: values[name] for name in _NEUTRAL}
    if not generation.flag("do_sample", True):
        sampling["temperature"] = 0.0
    try:
        SamplingParams(**sampling)
    except InvalidRequestError as error:
        raise generation.fault(str(error.param), f"is invalid: {error.reason}") from None
    max_tokens = None
    if "max_new_tokens" in generation:
        max_tokens = generation.count("max_new_tokens")

    overrides = json.loads(settings.override_generation_config or "{}")
    return Defaults(
        end_tokens=frozenset(end_tokens),
        sampling={name: overrides.get(name, value) for name, value in sampling.items()},
        max_tokens=overrides.get("max_new_tokens", max_tokens),
        suppressed_tokens=tuple(_token_ids(own, "suppress_tokens", vocabulary)),
        penalties={name: overrides[name] for name in PENALTY_KEYS if name in overrides},
        max_tokens_limit=overrides.get("max_new_tokens"),
    )


def _token_ids(config: Config, key: str, vocab_size: int) -> list[int]:
    if key not in config:
        return []
    tokens = config.values[key]
    if not isinstance(tokens, list):
        tokens = [tokens]
    for token in tokens:
        if type(token) is not int or not 0 <= token < vocab_size:
            raise config.fault(key, f"holds {token!r}, which is not one of {vocab_size:,} tokens")
    return list(tokens)
