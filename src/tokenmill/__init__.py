"""Tokenmill's Python API. Everything that is not exported here is internal."""

from tokenmill.engine.llm import LLM
from tokenmill.errors import (
    CheckpointError,
    EngineError,
    InvalidRequestError,
    SettingsError,
    TokenmillError,
)
from tokenmill.params import SamplingParams
from tokenmill.results import Choice, Completion, Delta, TokenLogprob, Usage

__all__ = [
    "LLM",
    "CheckpointError",
    "Choice",
    "Completion",
    "Delta",
    "EngineError",
    "InvalidRequestError",
    "SamplingParams",
    "SettingsError",
    "TokenLogprob",
    "TokenmillError",
    "Usage",
]
