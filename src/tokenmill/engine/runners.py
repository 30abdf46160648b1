"""Chooses the runner for a spec. Each is imported only when it is used, since their libraries are large."""

from pathlib import Path

from tokenmill.engine.messages import Spec
from tokenmill.engine.runner import ModelRunner, Runner
from tokenmill.telemetry.progress import Progress


def load_runner(spec: Spec, on_progress: Progress) -> Runner:
    if spec.simulation:
        from tokenmill.engine.simulated import SimulatedRunner

        return SimulatedRunner(spec.simulation, Path(spec.model.path), spec.limits)
    if spec.parallel:
        from tokenmill.engine.parallel.runner import ParallelRunner

        return ParallelRunner(spec, on_progress)
    if spec.torch:
        from tokenmill.engine.torch_runner import TorchRunner

        return TorchRunner(spec, on_progress)
    return ModelRunner(spec, on_progress)
