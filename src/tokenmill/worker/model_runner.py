"""Runs a model that this process holds."""

import contextlib
import time
from dataclasses import replace

from tokenmill.backends.ops import BlockMemory
from tokenmill.backends.step import SampledToken, Step, StepTooLarge
from tokenmill.scheduler.delta import GrammarMasks, StepDelta
from tokenmill.telemetry.progress import Progress
from tokenmill.worker.config import EngineConfig
from tokenmill.worker.platforms.base import LoadedModels
from tokenmill.worker.probes import check_finite, time_probes
from tokenmill.worker.runner import Runner, RunnerOutput
from tokenmill.worker.speculation.draft_model import DraftModel, ModelDrafter
from tokenmill.worker.speculation.registry import create_drafter


class ModelRunner(Runner):
    """For a program that computes on the host's own cores. Nothing could run beside it, so the forward pass and
    sampling are one call, which `collect` makes.
    """

    def __init__(self, config: EngineConfig, on_progress: Progress) -> None:
        self._models = config.platform.load(config, on_progress)
        super().__init__(config, self._models.limits, self._models.probes)
        self.program = self._models.programs[0]
        self.kernel_check = self._models.kernel_check
        self.notices = list(self._models.notices)
        self._open_storage(config, self.program.cache)
        self.offload_tier = self._models.offload_tier or self.offload_tier
        if config.draft:
            self.add_drafter(ModelDrafter(_draft_model(self._models, config.draft.path)))
        self.hidden_state_drafter = None
        if self._models.drafter:
            self.hidden_state_drafter = create_drafter(self._models.drafter)
            self.add_drafter(self.hidden_state_drafter)
        self._step: Step = []

    def forward(self, delta: StepDelta) -> None:
        self._step = self.slots.prepare(delta)

    def sample(self, masks: GrammarMasks) -> None:
        if masks:
            self.slots.set_masks(masks)

    def collect(self) -> RunnerOutput:
        started_at = time.monotonic()
        sampled = self.program.run(self._step)
        self._show_to_drafter(sampled)
        return RunnerOutput(sampled=sampled, seconds=time.monotonic() - started_at)

    def memory(self) -> BlockMemory:
        memory: BlockMemory = self.program.cache
        return memory

    def _show_to_drafter(self, sampled: list[SampledToken]) -> None:
        if not self.hidden_state_drafter:
            return
        slots = [self.slots[chunk.request_id] for chunk in self._step]
        # The step itself has succeeded, and KV that a drafter lacks costs only acceptance.
        with contextlib.suppress(StepTooLarge):
            self.hidden_state_drafter.observe(slots, sampled, self.program.sent())


def _draft_model(models: LoadedModels, path: str) -> DraftModel:
    target, draft = models.model_specs
    run = models.programs[1].run
    check_finite(run, models.limits, path)
    limits = replace(models.limits, max_model_len=min(draft.max_model_len, models.limits.max_model_len))
    return DraftModel(
        run=run,
        probes=time_probes(run, limits),
        limits=limits,
        vocab_size=min(target.vocab_size, draft.vocab_size),
    )
