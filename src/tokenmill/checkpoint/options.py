"""The settings that change what is read from a checkpoint."""

import copy
import json
from typing import Self

import msgspec

from tokenmill.checkpoint.base import Checkpoint
from tokenmill.checkpoint.dummy import Dummy
from tokenmill.settings import EngineSettings


class LoadOptions(msgspec.Struct, frozen=True):
    is_dummy: bool = False
    hf_overrides: str | None = None
    """A JSON object."""

    @classmethod
    def of(cls, settings: EngineSettings) -> Self:
        return cls(is_dummy=settings.has_random_weights, hf_overrides=settings.hf_overrides)

    def apply(self, checkpoint: Checkpoint) -> Checkpoint:
        if self.hf_overrides:
            checkpoint = copy.copy(checkpoint)
            checkpoint.overrides = json.loads(self.hf_overrides)
        if self.is_dummy and not isinstance(checkpoint, Dummy):
            return Dummy(checkpoint)
        return checkpoint
