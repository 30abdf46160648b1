"""The seam between the step loop and whatever computes a step."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Protocol, runtime_checkable

from tokenmill.backends.cpu.program import CpuProgram
from tokenmill.backends.step import Draw, Step
from tokenmill.engine.disk import DiskTier
from tokenmill.engine.disk_folder import identity
from tokenmill.engine.loading import Model, load
from tokenmill.engine.messages import DeviceUse, Spec
from tokenmill.engine.probes import check_finite, time_probes
from tokenmill.engine.speculation.drafts import Drafter
from tokenmill.engine.speculation.model import DraftModel, ModelDrafter
from tokenmill.models.architecture import Architecture
from tokenmill.scheduler.cache import ColdTier
from tokenmill.sizing.cost_fit import Sample
from tokenmill.sizing.limits import Limits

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


@runtime_checkable
class DeviceRunner(Protocol):
    """A runner whose steps go on while the host does not wait. `submit` may raise `StepTooLarge`."""

    limits: Limits
    """The spec's, with the blocks that it really has."""

    seconds: float
    """What the last step to be collected took on the device."""

    def submit_ahead(self, step: Step) -> None:
        """Queues a step behind the one that has yet to be collected, from whose draws it may borrow."""

    def use(self) -> DeviceUse | None: ...


class ModelRunner:
    def __init__(self, spec: Spec, on_progress: Progress) -> None:
        architecture, self.program = _load(spec, spec.model, on_progress)
        setting = (spec.model, spec.fingerprint, spec.threads, architecture.shape) if spec.model.cached else None
        self.probes = time_probes(self.program.run, spec.limits, setting)
        self._vocabulary = architecture.shape.vocabulary
        self._step: Step = []

        self._draft = None
        if spec.draft:
            small, program = _load(spec, spec.draft, on_progress)
            limits = replace(spec.limits, max_model_len=small.context)
            self._draft = DraftModel(program.run, time_probes(program.run, limits), limits, small.shape.vocabulary)

        self.identity, self._disk = "", None
        if spec.disk_folder:
            self.identity = identity(spec)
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


def _load(spec: Spec, model: Model, on_progress: Progress) -> tuple[Architecture, CpuProgram]:
    limits = spec.limits
    architecture, program = load(model, limits, spec.threads, spec.instruction_set, spec.kv_dtype, on_progress)
    check_finite(program.run, limits, model.path)
    return architecture, program


def load_runner(spec: Spec, on_progress: Progress) -> Runner:
    if spec.torch:
        from tokenmill.engine.torch_runner import TorchRunner

        return TorchRunner(spec, on_progress)
    if spec.simulation is None:
        return ModelRunner(spec, on_progress)
    # Imported here because it needs a tokenizer, which a real engine's process has no use for.
    from tokenmill.engine.simulated import SimulatedRunner

    return SimulatedRunner(spec.simulation, Path(spec.model.path), spec.limits)
