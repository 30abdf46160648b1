"""The seam between the step loop and whatever computes a step."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from tokenmill.backends.cpu import CpuBackend
from tokenmill.backends.cpu.program import CpuProgram
from tokenmill.backends.step import Chunk, Draw, Sampling, Step
from tokenmill.checkpoint.weights import Weights
from tokenmill.engine.disk import DiskTier
from tokenmill.engine.disk_folder import identity
from tokenmill.engine.messages import Spec
from tokenmill.engine.probes import time_probes
from tokenmill.engine.speculation.drafts import Drafter
from tokenmill.engine.speculation.model import DraftModel, ModelDrafter
from tokenmill.errors import CheckpointError
from tokenmill.models.decoder import Architecture, Decoder
from tokenmill.models.families import read_architecture
from tokenmill.scheduler.cache import ColdTier
from tokenmill.sizing.cost_fit import Sample
from tokenmill.sizing.limits import BLOCK_SIZE, Limits

Progress = Callable[[float], None]


class Runner(Protocol):
    probes: list[Sample]
    """Timed steps, from which the cost model starts."""
    identity: str
    """What the fingerprint leaves unsaid about the KV that it computes. Needed only by blocks that outlive it."""
    cold: ColdTier | None

    def submit(self, step: Step) -> None: ...

    def collect(self) -> list[Draw]:
        """Waits for the submitted step, and returns a draw for each of its logit rows."""

    def drafter(self) -> Drafter | None:
        """A fresh drafter over weights that this runner holds, if it holds any."""

    def close(self) -> None: ...


class ModelRunner:
    def __init__(self, spec: Spec, on_progress: Progress) -> None:
        backend = CpuBackend(spec.quantization, spec.threads, spec.instruction_set, spec.kv_dtype)
        architecture, self.program = _load(backend, Path(spec.folder), spec.limits, on_progress)
        self.probes = time_probes(self.program.run, spec.limits)
        self._vocabulary = architecture.shape.vocabulary
        self._step: Step = []

        self._draft = None
        if spec.draft_folder:
            small, program = _load(backend, Path(spec.draft_folder), spec.limits, on_progress)
            limits = replace(spec.limits, max_model_len=small.context)
            self._draft = DraftModel(program.run, time_probes(program.run, limits), limits, small.shape.vocabulary)

        self.identity, self._disk = "", None
        if spec.disk_folder:
            self.identity = identity(Path(spec.folder), spec.instruction_set)
            self._disk = DiskTier(Path(spec.disk_folder), spec.disk_bytes, self.program.cache)
        self.cold: ColdTier | None = self._disk

    def submit(self, step: Step) -> None:
        self._step = step

    def collect(self) -> list[Draw]:
        return self.program.run(self._step)

    def drafter(self) -> Drafter | None:
        return ModelDrafter(self._draft, self._vocabulary) if self._draft else None

    def close(self) -> None:
        if self._disk:
            self._disk.close()


def _load(backend: CpuBackend, folder: Path, limits: Limits, on_progress: Progress) -> tuple[Architecture, CpuProgram]:
    architecture = read_architecture(folder)
    program = backend.compile(Decoder(architecture, Weights(folder, on_progress), backend), architecture.shape, limits)
    # The warm-up starts the threads, touches every weight and shows that the model computes.
    count = min(BLOCK_SIZE, limits.max_step_tokens, architecture.shape.vocabulary)
    [(token, _, _)] = program.run([Chunk(0, list(range(count)), count, 0, count, 1, [0], Sampling())])
    if token < 0:
        raise CheckpointError(f"The model in {folder} gives logits that are not finite numbers.")
    return architecture, program


def load_runner(spec: Spec, on_progress: Progress) -> Runner:
    if spec.simulation is None:
        return ModelRunner(spec, on_progress)
    # Imported here because it needs a tokenizer, which a real engine's process has no use for.
    from tokenmill.engine.simulated import SimulatedRunner

    return SimulatedRunner(spec.simulation, Path(spec.folder), spec.limits)
