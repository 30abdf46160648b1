"""Decides whether int4 weights are calibrated, and tokenizes the text for that."""

from importlib import resources

import msgspec

from tokenmill.models.spec import ModelSpec
from tokenmill.settings import ModelSettings
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.worker.model_config import ModelConfig

# The text has prose, chat, code, mathematics and a little of several languages. Each passage is one sequence.
_TEXT_FILE = "calibration.txt"
_SEPARATOR = "\n=====\n"
# Bounds the time and memory under a tokenizer that has a token for every byte.
_MAX_SEQUENCE_TOKENS = 384
_NUM_PASSAGES = 17
MAX_CALIBRATION_TOKENS = _NUM_PASSAGES * _MAX_SEQUENCE_TOKENS


def why_uncalibrated(settings: ModelSettings, model: ModelConfig, backend: str) -> str | None:
    if not settings.calibrate:
        return "--no-calibrate is set"
    if model.options.is_dummy:
        return "the weights are random"
    if backend != "cpu":
        return "only the cpu backend calibrates"
    return None


def describe_skipped_calibration(settings: ModelSettings, model: ModelConfig, backend: str) -> list[str]:
    reason = why_uncalibrated(settings, model, backend)
    if reason and model.asks_for_int4:
        return [f"Calibration of int4: none, as {reason}"]
    return []


def with_calibration(model: ModelConfig, model_spec: ModelSpec, tokenizer: Tokenizer) -> ModelConfig:
    """The chats are in ChatML, which is plain text to some models. A model's own template may print today's date."""
    if not model.asks_for_int4:
        return model
    text = resources.files(__package__).joinpath(_TEXT_FILE).read_text(encoding="utf-8")
    passages = [tokenizer.arm(passage) for passage in text.split(_SEPARATOR)]
    sequences = []
    for tokens in tokenizer.encode_each(passages, add_special_tokens=True):
        known = [token for token in tokens if token < model_spec.vocab_size]
        if known:
            sequences.append(tuple(known[:_MAX_SEQUENCE_TOKENS]))
    return msgspec.structs.replace(model, calibration=tuple(sequences))
