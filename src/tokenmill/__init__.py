"""Tokenmill's Python API. Everything that is not exported here is internal."""

from typing import TYPE_CHECKING

from tokenmill.errors import (
    CheckpointError,
    EngineError,
    InvalidRequestError,
    SettingsError,
    TokenmillError,
)
from tokenmill.params import SamplingParams
from tokenmill.results import Choice, Completion, Delta, Timings, TokenLogprob, ToolCall, ToolCallDelta, Usage

if TYPE_CHECKING:
    from tokenmill.engine.llm import LLM
else:
    # Loaded on first use, so that a process which runs no model imports none.
    def __getattr__(name: str) -> object:
        if name != "LLM":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from tokenmill.engine.llm import LLM

        return LLM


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
    "Timings",
    "TokenLogprob",
    "TokenmillError",
    "ToolCall",
    "ToolCallDelta",
    "Usage",
]
