"""The end tokens and sampling defaults that a model ships with."""

from dataclasses import dataclass
from typing import Any

from tokenmill.checkpoint.base import Checkpoint
from tokenmill.errors import InvalidRequestError
from tokenmill.json_config import Config
from tokenmill.params import SamplingParams

_NEUTRAL = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}


@dataclass(frozen=True)
class Defaults:
    end_tokens: frozenset[int]
    sampling: dict[str, Any]
    max_tokens: int | None
    suppressed_tokens: tuple[int, ...] = ()
    """Those that the model must not generate, such as Gemma 4's marks for the end of an image."""


def read_defaults(checkpoint: Checkpoint, known_ends: set[int], vocabulary: int) -> Defaults:
    generation = checkpoint.document("generation_config.json", required=False)
    # The tokenizer and either file may name an end token that the others lack.
    end_tokens = set(known_ends)
    for config in (checkpoint.config, generation):
        end_tokens.update(_token_ids(config, "eos_token_id", vocabulary))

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
    return Defaults(
        end_tokens=frozenset(end_tokens),
        sampling=sampling,
        max_tokens=max_tokens,
        suppressed_tokens=tuple(_token_ids(generation, "suppress_tokens", vocabulary)),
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
