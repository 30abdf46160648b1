"""Runs steps on the torch backend, whose device works while the host goes on."""

from collections import deque

from tokenmill.backends.ops import BlockMemory
from tokenmill.backends.step import SampledToken
from tokenmill.backends.torch.program import PendingStep, TorchProgram
from tokenmill.ipc.messages import DeviceUse
from tokenmill.scheduler.delta import GrammarMasks, StepDelta
from tokenmill.telemetry.progress import Progress
from tokenmill.worker.config import EngineConfig
from tokenmill.worker.model_runner import ModelRunner
from tokenmill.worker.runner import RunnerOutput


class TorchRunner(ModelRunner):
    fills_pending_tokens = True
    program: TorchProgram

    def __init__(self, config: EngineConfig, on_progress: Progress) -> None:
        super().__init__(config, on_progress)
        self._in_flight: deque[PendingStep] = deque()
        self._last_sampled: list[SampledToken] = []

    def forward(self, delta: StepDelta) -> None:
        super().forward(delta)
        self.program.forward(self._step)

    def sample(self, masks: GrammarMasks) -> None:
        super().sample(masks)
        for chunk in self._step:
            if chunk.pending_row >= 0:
                # Penalties count this token. A failed sample's request has ended, so any token will do for it.
                token_id, _, _ = self._last_sampled[chunk.pending_row]
                chunk.tokens[-1] = max(token_id, 0)
        self._in_flight.append(self.program.sample(self._step))

    def collect(self) -> RunnerOutput:
        self._last_sampled, seconds = self._in_flight.popleft().wait()
        self._show_to_drafter(self._last_sampled)
        return RunnerOutput(sampled=self._last_sampled, seconds=seconds, device=self._models.use(seconds))

    def memory(self) -> BlockMemory:
        return self.program.cache.aside()

    def device_use(self) -> DeviceUse | None:
        return self._models.use(0)

    def reset(self) -> None:
        super().reset()
        self._in_flight.clear()
