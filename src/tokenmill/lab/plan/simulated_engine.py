"""The real scheduler, run on a made-up clock with an engine's predicted step times."""

import heapq
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from tokenmill.backends.step import SampledToken
from tokenmill.kv.spec import BLOCK_SIZE, blocks_for
from tokenmill.lab.plan.layout import EngineModel
from tokenmill.scheduler.output import SchedulerEvents, SchedulerOutput
from tokenmill.scheduler.request import Request
from tokenmill.scheduler.scheduler import Scheduler
from tokenmill.scheduler.targets import LatencyTargets
from tokenmill.sizing.cost import StepCost, Work
from tokenmill.sizing.cost_fit import CostFit
from tokenmill.sizing.limits import Limits

# Tokens, logit rows and context, from which the scheduler's own cost model is fitted, as in a real engine.
_PROBES = ((1, 1, 64), (4, 4, 64), (16, 16, 64), (16, 16, 2048), (64, 64, 512), (128, 1, 128), (2048, 1, 4096))
# Steps that only decode are taken up to this many at a time, at the speed of the middle one.
_LONGEST_STRIDE = 256
_UNLIMITED_TOKENS = 1 << 30
# Scheduling a step takes about as long as this many chunks do.
_STEP_EFFORT = 10


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._due: list[tuple[float, int, Callable[[], object]]] = []
        self._order = itertools.count()

    def at(self, time: float, action: Callable[[], object]) -> None:
        heapq.heappush(self._due, (max(time, self.now), next(self._order), action))

    def run(self, until: Callable[[], bool]) -> None:
        while self._due and not until():
            self.now, _, action = heapq.heappop(self._due)
            action()


@dataclass(slots=True)
class Job:
    request: Request
    token_id: int
    """Every token of its reply."""
    queue_seconds: float | None = None
    first_token_time: float | None = None
    num_cached_tokens: int = 0
    on_done: Callable[[], None] | None = None


def pacing_cost(engine: EngineModel) -> StepCost:
    probes = []
    for num_tokens, num_rows, context in _PROBES:
        work = Work()
        for _ in range(num_rows):
            work.add(context - num_tokens // num_rows, context, 1)
        probes.append((work, engine.step_seconds(work)))
    return CostFit(probes).cost


class SimulatedEngine:
    """One engine, or one microbatch of a pipeline. With no `cost` it is a decode engine, whose prefills are free."""

    def __init__(self, clock: Clock, engine: EngineModel, typical_tokens: int, cost: StepCost | None) -> None:
        # Windows and recurrent states make bytes uneven over tokens, so blocks are sized for a typical conversation.
        engine_blocks = blocks_for(typical_tokens) * engine.memory.kv // engine.conversation_bytes(typical_tokens)
        num_blocks = max(1, engine_blocks // engine.num_microbatches)
        max_seqs = max(1, engine.max_seqs // engine.num_microbatches)
        self.context = min(engine.context, num_blocks * BLOCK_SIZE)
        self.jobs: dict[int, Job] = {}
        self.preemptions = 0
        self.effort = 0
        """A measure of the simulation's own running time that is the same on every machine."""
        limits = Limits(
            max_model_len=self.context,
            max_seqs=max_seqs,
            max_step_tokens=engine.max_step_tokens if cost else _UNLIMITED_TOKENS,
            max_logit_rows=max_seqs,
            blocks=num_blocks,
        )
        self._scheduler = Scheduler(limits, LatencyTargets())
        self._clock = clock
        self._engine = engine
        self._cost = cost or StepCost()
        self._prefills = cost is not None
        self._arrived: list[Job] = []
        self._output: SchedulerOutput | None = None
        self._started_at = 0.0
        self._step_seconds = 0.0
        self._num_steps = 0
        self._timer_id = 0

    def submit(self, job: Job, on_done: Callable[[], None]) -> None:
        job.on_done = on_done
        self.jobs[job.request.id] = job
        self._arrived.append(job)
        if self._output is None:
            self._start_stride()
            return
        num_steps_begun = max(1, math.ceil((self._clock.now - self._started_at) / self._step_seconds))
        if num_steps_begun < self._num_steps:
            self._end_after(num_steps_begun)

    def _start_stride(self) -> None:
        for job in self._arrived:
            self._scheduler.add_request(job.request, self._cost)
            self.effort += len(job.request.token_ids) // BLOCK_SIZE
        self._arrived.clear()
        output = self._scheduler.schedule(self._clock.now, self._cost)
        self.effort += len(output.chunks) + _STEP_EFFORT
        if output.events:
            self._record(output.events)

        work = output.budget.work if self._prefills else self._work_without_prefills(output)
        num_steps = self._stride_length(output)
        growth = work.tokens * (num_steps // 2)
        middle = Work(
            tokens=work.tokens, logit_rows=work.logit_rows, kv_reads=work.kv_reads + growth, pairs=work.pairs + growth
        )
        self._output = output
        self._started_at = self._clock.now
        seconds_of = self._engine.decode_seconds if output.is_decode_only else self._engine.step_seconds
        self._step_seconds = seconds_of(middle)
        self._end_after(num_steps)

    def _record(self, events: SchedulerEvents) -> None:
        self.preemptions += len(events.preempted)
        for request_id in events.admitted:
            job = self.jobs[request_id]
            if job.queue_seconds is None:
                job.queue_seconds = self._clock.now - job.request.arrival_time
        for request_id, num_cached_tokens, _ in events.reused:
            self.jobs[request_id].num_cached_tokens += num_cached_tokens

    def _work_without_prefills(self, output: SchedulerOutput) -> Work:
        work = Work()
        for chunk in output.chunks:
            start = chunk.start if self.jobs[chunk.request_id].request.has_first_token else chunk.end - 1
            work.add(start, chunk.end, chunk.num_logit_rows)
        return work

    def _stride_length(self, output: SchedulerOutput) -> int:
        """How many steps like this one must follow each other, unless a request arrives."""
        work = output.budget.work
        if output.events or not work.tokens or work.tokens != work.logit_rows:
            return 1
        requests = [self.jobs[chunk.request_id].request for chunk in output.chunks]
        tokens_left = (each.num_prompt_tokens + each.max_tokens - len(each.token_ids) for each in requests)
        num_steps = min(_LONGEST_STRIDE, *tokens_left)

        def num_new_blocks(request: Request) -> int:
            return blocks_for(len(request.token_ids) + num_steps - 1) - request.kv.num_slots // BLOCK_SIZE

        num_free_blocks = self._scheduler.kv.pool.free
        while num_steps > 1 and num_free_blocks < len(requests) * blocks_for(num_steps):
            if sum(map(num_new_blocks, requests)) <= num_free_blocks:
                break
            num_steps //= 2
        return num_steps

    def _end_after(self, num_steps: int) -> None:
        self._num_steps = num_steps
        self._timer_id += 1
        self._clock.at(self._started_at + num_steps * self._step_seconds, partial(self._end_stride, self._timer_id))

    def _end_stride(self, timer_id: int) -> None:
        output = self._output
        # An arrival may have cut the stride short since.
        if timer_id != self._timer_id or output is None:
            return

        sampled: list[SampledToken] = []
        for chunk in output.chunks:
            if not chunk.samples:
                continue
            job = self.jobs[chunk.request_id]
            # The scheduler takes the steps after the first as it would take accepted drafts.
            if self._num_steps > 1:
                self._scheduler.reserve_drafts(chunk, self._num_steps - 1)
                chunk.add_drafts([job.token_id] * (self._num_steps - 1))
            sampled += [(job.token_id, 0.0, [])] * self._num_steps
            if job.first_token_time is None:
                job.first_token_time = self._started_at + self._step_seconds
        results = self._scheduler.update_from_output(output, sampled)
        finished = [self.jobs.pop(result.request_id) for result in results if result.finish_reason]

        self._output = None
        if self.jobs:
            self._start_stride()
        for job in finished:
            assert job.on_done is not None
            job.on_done()
