"""A rank's part of the model, and a pipeline's stage on the native kernels."""

import queue
import time
from typing import Protocol

import numpy as np

from tokenmill.backends.ops import BlockMemory
from tokenmill.backends.step import Step
from tokenmill.ipc.link import Link
from tokenmill.ipc.messages import RankUse
from tokenmill.models.decoder import num_passed_tensors
from tokenmill.sizing.limits import Limits
from tokenmill.sizing.parallel import Part
from tokenmill.worker.platforms.cpu_loading import CpuModel
from tokenmill.worker.ranks.drafts import describe_drafter
from tokenmill.worker.ranks.messages import Done, Loaded
from tokenmill.worker.slots import Slot
from tokenmill.worker.speculation.hidden_states import HiddenStateDrafter
from tokenmill.worker.speculation.registry import create_drafter

Passed = queue.SimpleQueue[bytearray]
"""Activations from the stage before, one entry for each step."""


class Stage(Protocol):
    loaded: Loaded
    drafter: HiddenStateDrafter | None

    def forward(self, step: Step) -> None:
        """Starts the step. Its grammar masks may still be on their way."""

    def finish(self, step: Step) -> Done:
        """Samples, if this is the last stage, and waits for the step."""

    def memory(self) -> BlockMemory:
        """For another thread."""


class CpuStage:
    """Floats pass between stages whole, so the bits are those of one engine."""

    def __init__(self, model: CpuModel, limits: Limits, part: Part, before: Passed, after: Link | None) -> None:
        self._program = model.program
        self._is_first = part.is_first
        self._floats_per_token = num_passed_tensors(model.model_spec, part) * model.model_spec.hidden_size
        self._before = before
        self._after = after
        self._activations = np.empty(0, np.float32)
        self.drafter = create_drafter(model.drafter) if model.drafter else None
        self.loaded = Loaded(
            weight_bytes=model.weight_bytes,
            blocks=limits.blocks,
            block_bytes=self._program.cache.block_bytes,
            device=None,
            notices=[f"Placement of rank {part.rank}: {model.placement}"] if model.placement else [],
            drafter=describe_drafter(self.drafter) if self.drafter else None,
        )

    def forward(self, step: Step) -> None:
        """Only takes the step's input: the kernels run the forward pass and sampling in one call."""
        num_floats = self._floats_per_token * sum(chunk.end - chunk.start for chunk in step)
        received = np.empty(0, np.float32) if self._is_first else np.frombuffer(self._before.get(), np.float32)
        self._activations = received
        if len(received) < num_floats:
            self._activations = np.empty(num_floats, np.float32)
            self._activations[: len(received)] = received

    def finish(self, step: Step) -> Done:
        started_at = time.monotonic()
        sampled = self._program.run(step, self._activations)
        # A probe's chunks are no request's.
        slots = [chunk for chunk in step if isinstance(chunk, Slot)]
        if self.drafter and slots:
            self.drafter.observe(slots, sampled, self._program.sent())
        seconds = time.monotonic() - started_at
        if self._after:
            self._after.send(self._activations.nbytes, self._activations)
        return Done(sampled=sampled, use=RankUse(seconds=seconds))

    def memory(self) -> BlockMemory:
        return self._program.cache
