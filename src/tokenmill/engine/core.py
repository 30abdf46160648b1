"""The step loop: schedule, run, and update the scheduler with what was sampled."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable

from tokenmill.backends.step import StepTooLarge
from tokenmill.engine.intake import Intake
from tokenmill.errors import EngineError
from tokenmill.ipc.messages import Abort, Admitted, Command, EngineLoad, EngineOutputs, Ready
from tokenmill.kv.transfer.producer import KVProducer
from tokenmill.scheduler.output import SchedulerOutput
from tokenmill.scheduler.scheduler import Scheduler
from tokenmill.scheduler.speculation import SpeculationBudget
from tokenmill.scheduler.targets import MIN_ITL_LONE_STEPS, LatencyTargets
from tokenmill.sizing.cost import StepCost
from tokenmill.sizing.cost_fit import CostFit
from tokenmill.text.grammar.vocabulary import GrammarVocabulary
from tokenmill.worker.config import EngineConfig
from tokenmill.worker.runner import Runner, RunnerOutput

log = logging.getLogger(__name__)

# When even one token does not fit, whoever else took the GPU's memory gets a few seconds to give it back.
_MAX_RETRIES = 10
_RETRY_SECONDS = 0.05
_NOT_RUN = RunnerOutput(sampled=[], seconds=0)


class EngineCore:
    def __init__(
        self,
        config: EngineConfig,
        runner: Runner,
        clock: Callable[[], float] = time.monotonic,
        vocabulary: GrammarVocabulary | None = None,
        on_admitted: Callable[[Admitted], None] = lambda _: None,
    ) -> None:
        runner.reset()
        self._runner = runner
        self._clock = clock
        self._on_admitted = on_admitted
        self._cost_fit = CostFit(runner.probes)
        self._producer = None
        if config.role and config.role.name == "prefill":
            self._producer = KVProducer(config.role, runner.memory, runner.offload_tier)
        self._scheduler = Scheduler(
            runner.limits,
            config.targets,
            self._producer or runner.offload_tier,
            # A drafter needs each token on the host before the next step.
            async_scheduling=runner.fills_pending_tokens and not runner.chooser,
            max_draft_tokens=config.max_draft_tokens,
        )
        self._intake = Intake(config, self._scheduler, runner, self._cost_fit, vocabulary)
        self._in_flight: deque[SchedulerOutput] = deque()
        """Steps that have been scheduled, and started if they have any chunks."""
        self._last_step_ended_at = -math.inf
        self._was_idle = True
        self._num_commands = 0
        self._num_retries = 0
        _warn_if_unreachable(config.targets, self._cost_fit.cost)

    @property
    def busy(self) -> bool:
        return bool(self._scheduler.requests or self._in_flight or self._intake.is_preparing)

    def ready(self) -> Ready:
        return Ready(
            blocks=self._runner.limits.blocks,
            device=self._runner.device_use(),
            rank_weights=self._runner.rank_weight_bytes,
            identity=self._runner.identity,
            transfer_port=self._producer.port if self._producer else 0,
            kernel_check=self._runner.kernel_check,
            notices=self._runner.notices,
        )

    def take(self, command: Command) -> None:
        self._num_commands += 1
        if isinstance(command, Abort):
            self._intake.abort(command.request_ids)
            for request_id in command.request_ids:
                self._scheduler.finish_request(request_id)
        else:
            self._intake.add(command)

    def step(self) -> EngineOutputs:
        """Starts as many steps as may be in flight, and finishes the oldest."""
        scheduler = self._scheduler
        in_flight = self._in_flight
        transfers = self._intake.poll(self._was_idle) if self._intake.is_preparing else []

        while len(in_flight) < scheduler.max_steps_in_flight and self._start_step():
            pass

        output = in_flight.popleft()
        result = _NOT_RUN
        if output.chunks:
            result = self._runner.collect()
            self._cost_fit.observe(output.budget.work, result.seconds)
        outputs = scheduler.update_from_output(output, result.sampled)

        # The next step's forward pass is running on tokens that have only now become known.
        if in_flight and in_flight[0].has_pending_inputs and in_flight[0].chunks:
            self._sample(in_flight[0])

        # A step that waited behind another starts when that one ends.
        started_at = max(output.scheduled_at, self._last_step_ended_at)
        self._last_step_ended_at = self._clock()
        self._was_idle = not (output.chunks or output.budget.overhead_seconds or in_flight)
        return EngineOutputs(
            started_at=started_at,
            ended_at=self._last_step_ended_at,
            model_seconds=result.seconds + output.drafting_seconds,
            num_commands=self._num_commands,
            num_tokens=output.budget.work.tokens,
            num_requests=len(output.chunks),
            num_draft_tokens=output.num_draft_tokens,
            prefill_share=output.prefill_share,
            events=output.events,
            load=self._load(),
            outputs=outputs,
            device=result.device,
            ranks=result.ranks,
            transfers=transfers,
        )

    def _start_step(self) -> bool:
        """Returns whether there was anything to run."""
        now = self._clock()
        output = self._scheduler.schedule(now, self._cost_fit.cost)
        if output.events and output.events.admitted:
            self._on_admitted(Admitted(started_at=now, events=output.events))
        self._runner.update_slots(output)
        if output.chunks:
            self._forward(output)
        if output.chunks and not output.has_pending_inputs:
            self._sample(output)
        # An empty step is kept if it has news for the frontend, or if there is no other to report.
        if output.chunks or output.events or not self._in_flight:
            self._in_flight.append(output)
        return bool(output.chunks)

    def _forward(self, output: SchedulerOutput) -> None:
        try:
            if self._runner.chooser:
                started_at = self._clock()
                self._runner.propose_drafts(SpeculationBudget(self._scheduler, output))
                output.drafting_seconds = self._clock() - started_at
            if self._scheduler.has_recurrent_state:
                self._scheduler.place_states(output)
            self._runner.forward(output)
        except StepTooLarge:
            self._recover_from_out_of_memory(output)

    def _sample(self, output: SchedulerOutput) -> None:
        masks = self._scheduler.grammar_masks(output) if output.needs_masks else {}
        try:
            self._runner.sample(masks)
            self._num_retries = 0
        except StepTooLarge:
            self._recover_from_out_of_memory(output)

    def _recover_from_out_of_memory(self, output: SchedulerOutput) -> None:
        num_tokens = output.budget.work.tokens
        if num_tokens == 1:
            self._num_retries += 1
        if self._num_retries > _MAX_RETRIES:
            raise EngineError("the GPU has no memory left for even one token") from None
        time.sleep(_RETRY_SECONDS * self._num_retries)
        log.warning("The GPU ran out of memory in a step of %d tokens, so steps will be smaller.", num_tokens)
        self._scheduler.roll_back(output)

    def _load(self) -> EngineLoad:
        scheduler = self._scheduler
        num_used_blocks = scheduler.kv.pool.used
        if not scheduler.requests and num_used_blocks > len(scheduler.kv.pinned):
            raise EngineError(f"{num_used_blocks} KV blocks are held by no request")
        num_waiting = scheduler.waiting.num_requests
        if self._intake.is_preparing:
            num_waiting += self._intake.num_requests
        return EngineLoad(num_running=len(scheduler.running), num_waiting=num_waiting, num_used_blocks=num_used_blocks)


def _warn_if_unreachable(targets: LatencyTargets, cost: StepCost) -> None:
    min_itl_seconds = MIN_ITL_LONE_STEPS * cost.lone_step
    if targets.itl_seconds and targets.itl_seconds < min_itl_seconds:
        log.warning(
            "--target-itl-ms is %g, but one token takes %.0f ms here, so steps will aim for about %.0f ms.",
            1000 * targets.itl_seconds,
            1000 * cost.lone_step,
            1000 * min_itl_seconds,
        )
