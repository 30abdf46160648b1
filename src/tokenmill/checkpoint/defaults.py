"""The end tokens and sampling defaults that a model ships with."""

from dataclasses import dataclass
from typing import Any

from tokenmill.checkpoint.base import Checkpoint
from tokenmill.errors import InvalidRequestError
from tokenmill.params import SamplingParams

_NEUTRAL = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}


@dataclass(frozen=True)
class Defaults:
    end_tokens: frozenset[int]
    sampling: dict[str, Any]
    max_tokens: int | None


def read_defaults(checkpoint: Checkpoint, known_ends: set[int], vocabulary: int) -> Defaults:
    generation = checkpoint.document("generation_config.json", required=False)
    # The tokenizer and either file may name an end token that the others lack.
    end_tokens = set(known_ends)
    for config in (checkpoint.config, generation):
        listed = config.values.get("eos_token_id")
        for token in [] if listed is None else listed if isinstance(listed, list) else [listed]:
            if type(token) is not int or not 0 <= token < vocabulary:
                raise config.fault("eos_token_id", f"holds {token!r}, which is not one of {vocabulary:,} tokens")
            end_tokens.add(token)

    sampling = {name: generation.values[name] if name in generation else plain for name, plain in _NEUTRAL.items()}
    if not generation.flag("do_sample", True):
        sampling["temperature"] = 0.0
    try:
        SamplingParams(**sampling)
    except InvalidRequestError as error:
        raise generation.fault(str(error.param), f"is invalid: {error.reason}") from None
    max_tokens = generation.count("max_new_tokens") if "max_new_tokens" in generation else None
    return Defaults(frozenset(end_tokens), sampling, max_tokens)
