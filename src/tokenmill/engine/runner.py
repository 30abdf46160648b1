"""The seam between the step loop and whatever computes a step."""

from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from tokenmill.backends.cpu import CpuBackend
from tokenmill.backends.step import Chunk, Draw, Sampling, Step
from tokenmill.checkpoint.weights import Weights
from tokenmill.engine.messages import Spec
from tokenmill.errors import CheckpointError
from tokenmill.models.decoder import Decoder
from tokenmill.models.families import read_architecture
from tokenmill.sizing.limits import BLOCK_SIZE

Progress = Callable[[float], None]


class Runner(Protocol):
    def submit(self, step: Step) -> None: ...

    def collect(self) -> list[Draw]:
        """Waits for the submitted step, and returns a draw for each of its logit rows."""


class ModelRunner:
    def __init__(self, spec: Spec, on_progress: Progress) -> None:
        folder = Path(spec.folder)
        architecture = read_architecture(folder)
        backend = CpuBackend(spec.quantization, spec.threads, spec.instruction_set)
        model = Decoder(architecture, Weights(folder, on_progress), backend)
        self.program = backend.compile(model, architecture.shape, spec.limits)
        self._step: Step = []

        # The warm-up starts the threads, touches every weight and shows that the model computes.
        count = min(BLOCK_SIZE, spec.limits.max_step_tokens, architecture.shape.vocabulary)
        [(token, _, _)] = self.program.run([Chunk(0, list(range(count)), count, 0, count, 1, [0], Sampling())])
        if token < 0:
            raise CheckpointError(f"The model in {folder} gives logits that are not finite numbers.")

    def submit(self, step: Step) -> None:
        self._step = step

    def collect(self) -> list[Draw]:
        return self.program.run(self._step)


def load_runner(spec: Spec, on_progress: Progress) -> Runner:
    if spec.simulation is None:
        return ModelRunner(spec, on_progress)
    # Imported here because it needs a tokenizer, which a real engine's process has no use for.
    from tokenmill.engine.simulated import SimulatedRunner

    return SimulatedRunner(spec.simulation, Path(spec.folder), spec.limits.max_seqs)
