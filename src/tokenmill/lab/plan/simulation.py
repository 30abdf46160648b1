"""Plays a workload's conversations against one replica, and measures them as bench would."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import msgspec

from tokenmill.kv.block_pool import EvictionPriority
from tokenmill.kv.request_cache import RequestCache
from tokenmill.lab.plan.demand import Demand, Piece, Prompts, judged_as
from tokenmill.lab.plan.layout import EngineModel, Layout
from tokenmill.lab.plan.simulated_engine import Clock, Job, SimulatedEngine, pacing_cost
from tokenmill.lab.runs.rows import ClientStrain, RequestRow, StageEndRow, StageRow
from tokenmill.lab.runs.summary import Summary
from tokenmill.lab.runs.tally import StageStats
from tokenmill.lab.traffic.plan import Branch, PlannedConversation, Steps, Turn
from tokenmill.lab.traffic.schedule import schedule
from tokenmill.lab.workload.schema import Load
from tokenmill.scheduler.request import Request

_TOKEN_MASK = 0xFFFFFFFF
_UNSENT = RequestRow(
    start_s=0,
    outcome="refused",
    conversation=0,
    turn=0,
    asked_input=0,
    asked_output=0,
    input_tokens=0,
    output_tokens=0,
    e2e_ms=0,
    wait_ms=0,
    connect_ms=0,
)

# Each thing that a process yields takes the function that resumes it.
Resume = Callable[[], None]
Process = Generator[Callable[[Resume], object], None, None]


class Phases(NamedTuple):
    """One request's milliseconds."""

    queue: float
    prefill: float
    decode: float


class Size(NamedTuple):
    """Requests that build the load up, requests that are measured, and the seconds over which users start."""

    lead: int
    measured: int
    ramp: float


@dataclass(frozen=True)
class Simulated:
    summary: Summary
    phases: dict[str | None, list[Phases]]
    """By the tenant whose targets judge them."""
    preemptions: int
    effort: int
    """Grows with the computer time that this took, but is the same on every run."""


def _spawn(process: Process, done: Resume | None = None) -> None:
    def resume() -> None:
        wait = next(process, None)
        if wait:
            wait(resume)
        elif done:
            done()

    resume()


class _Join:
    def __init__(self) -> None:
        self.open = 0
        self._waiter: Resume | None = None

    def leave(self) -> None:
        self.open -= 1
        waiter = self._waiter
        if waiter and not self.open:
            self._waiter = None
            waiter()

    def wait(self) -> Process:
        if self.open:
            yield partial(setattr, self, "_waiter")


class Simulation:
    """A replica stands for all, each with an even part of the load and with conversations that stay on it."""

    def __init__(
        self, engine: EngineModel, layout: Layout, demand: Demand, load: Load, size: Size, network_s: float
    ) -> None:
        self._engine = engine
        self._demand = demand
        self._size = size
        self._network_s = network_s
        self._clock = Clock()
        typical_tokens = demand.lengths.prompt + demand.lengths.output // 2
        cost = pacing_cost(engine)
        # With no split, the one prefill engine also decodes.
        num_prefill, num_decode = layout.split or (1, 0)
        self._prefill_engines = [SimulatedEngine(self._clock, engine, typical_tokens, cost) for _ in range(num_prefill)]
        self._decode_engines = [SimulatedEngine(self._clock, engine, typical_tokens, None) for _ in range(num_decode)]
        # Hashing every block is most of the work, and is of no use where nothing is shared.
        self._root_key = b"root" if demand.lengths.cached else None

        # A replay is divided by taking every nth conversation, and any other load by scaling it down.
        num_copies = layout.replicas * engine.num_microbatches
        self._stride = num_copies if load.arrivals == "replay" else 1
        share: dict[str, float | None] = {"requests": (2 * size.lead + size.measured) * self._stride, "duration": None}
        if load.concurrency:
            share |= {"concurrency": math.ceil(load.concurrency / num_copies), "requests": None}
        elif load.rate:
            share["rate"] = load.rate * self._stride / num_copies
        self._load = load.model_copy(update=share)

        stage = StageRow(role="measure", load=self._load.model_dump(mode="json", exclude_none=True))
        self._stats = StageStats(stage, demand.workload)
        self._phases: dict[str | None, list[Phases]] = defaultdict(list)
        self._request_ids = itertools.count()
        self._measuring_since = 0.0
        self._num_measured = 0

    def run(self, may_abandon: bool = False) -> Simulated:
        stats = self._stats
        size = self._size
        planned = itertools.islice(schedule(self._demand.source, self._load), 0, None, self._stride)
        conversations = enumerate(planned)
        num_users = self._load.concurrency or 0
        for user in range(num_users):
            self._clock.at(size.ramp * user / num_users, partial(_spawn, self._user(conversations)))
        if not num_users:
            _spawn(self._arrivals(conversations))
        num_seen = 0
        abandoned = False

        def ended() -> bool:
            nonlocal num_seen, abandoned
            if stats.requests > num_seen:
                num_seen = stats.requests
                abandoned = may_abandon and stats.judge.lost(size.measured)
            return abandoned or num_seen == size.measured

        self._clock.run(ended)
        stats.add(StageEndRow(peak_in_flight=0, strain=ClientStrain(), abandoned=abandoned))
        engines = self._prefill_engines + self._decode_engines
        return Simulated(
            summary=stats.summary(),
            phases=self._phases,
            preemptions=sum(each.preemptions for each in engines),
            effort=sum(each.effort for each in engines),
        )

    def _sleep(self, seconds: float) -> Callable[[Resume], None]:
        return partial(self._clock.at, self._clock.now + seconds)

    def _user(self, conversations: Iterator[tuple[int, PlannedConversation]]) -> Process:
        for index, (number, conversation) in enumerate(conversations):
            yield self._sleep(conversation.pause * self._load.time_scale if index else 0)
            yield from self._converse(number, conversation)

    def _arrivals(self, conversations: Iterator[tuple[int, PlannedConversation]]) -> Process:
        for number, conversation in conversations:
            yield self._sleep((conversation.start or 0) - self._clock.now)
            _spawn(self._converse(number, conversation))

    def _converse(self, number: int, conversation: PlannedConversation) -> Process:
        prompts = Prompts(conversation, self._load.length_scale)
        turns = itertools.count()

        def follow(steps: Steps) -> Process:
            awaited = _Join()
            started = _Join()
            for step in steps:
                if isinstance(step, Branch):
                    join = awaited if step.awaited else started
                    join.open += 1
                    _spawn(follow(step.steps), join.leave)
                    continue
                yield from awaited.wait()
                yield self._sleep(step.think * self._load.time_scale)
                yield from self._request(number, conversation, next(turns), step, *prompts.take(step))
            yield from awaited.wait()
            yield from started.wait()

        return follow(conversation.steps)

    def _starts_measured(self, request_id: int) -> bool:
        """Whether a request that is sent now counts: the warm-up is over, and more are needed."""
        is_ramping = self._load.concurrency and self._clock.now < self._size.ramp
        if request_id < self._size.lead or is_ramping or self._num_measured >= self._size.measured:
            return False
        if not self._num_measured:
            self._measuring_since = self._clock.now
        self._num_measured += 1
        return True

    def _request(
        self, number: int, conversation: PlannedConversation, index: int, turn: Turn, prompt: list[Piece], reply: Piece
    ) -> Process:
        clock = self._clock
        sent_at = clock.now
        request_id = next(self._request_ids)
        is_measured = self._starts_measured(request_id)
        num_prompt_tokens = sum(length for _, length in prompt)
        reply_identity, num_output_tokens = reply
        row = msgspec.structs.replace(_UNSENT, turn=index, input_tokens=num_prompt_tokens)
        priority = None
        if conversation.tenant is not None:
            tenant = self._demand.workload.traffic.tenants[conversation.tenant]
            row.tenant = tenant.name
            priority = tenant.request.get("priority")

        def job(root_key: bytes | None, max_tokens: int) -> Job:
            cache = RequestCache(
                request_id=request_id,
                token_ids=_tokens(prompt),
                root_key=root_key,
                eviction_priority=EvictionPriority.CONTINUING if index else EvictionPriority.OPENING,
            )
            caller = ("", row.tenant or "")
            request = Request(id=request_id, kv=cache, max_tokens=max_tokens, arrival_time=clock.now, caller=caller)
            if isinstance(priority, int):
                request.priority = priority
            return Job(request=request, token_id=reply_identity & _TOKEN_MASK)

        yield self._sleep(self._network_s + self._engine.request_seconds)
        prefill_engine = self._prefill_engines[number % len(self._prefill_engines)]
        if num_prompt_tokens + num_output_tokens > prefill_engine.context:
            row.status = 400
            row.error = f"longer than the context of {prefill_engine.context:,} tokens"
        else:
            jobs = [job(self._root_key, 1 if self._decode_engines else num_output_tokens)]
            yield partial(prefill_engine.submit, jobs[0])
            if self._decode_engines:
                yield self._sleep(self._engine.handover_seconds(num_prompt_tokens))
                jobs.append(job(None, num_output_tokens))
                decode_engine = min(self._decode_engines, key=lambda each: len(each.jobs))
                yield partial(decode_engine.submit, jobs[1])
            row.outcome = "cancelled" if turn.cancel_after else "ok"
            row.output_tokens = num_output_tokens
            phases = self._time_reply(row, jobs, sent_at)
            if is_measured:
                self._phases[judged_as(self._demand.workload, conversation)].append(phases)
        if is_measured:
            row.start_s = sent_at - self._measuring_since
            row.e2e_ms = 1000 * (clock.now - sent_at)
            self._stats.add(row)

    def _time_reply(self, row: RequestRow, jobs: list[Job], sent_at: float) -> Phases:
        """Fills in the row of a request that has just ended."""
        first_token_at = jobs[-1].first_token_time or 0
        queue_ms = 1000 * sum(job.queue_seconds or 0 for job in jobs)
        ttft_ms = 1000 * (first_token_at - sent_at)
        decode_ms = 1000 * (self._clock.now - first_token_at)
        row.cached_tokens = jobs[0].num_cached_tokens
        row.ttft_ms = ttft_ms
        row.first_visible_ms = ttft_ms
        if row.output_tokens > 1:
            row.tpot_ms = decode_ms / (row.output_tokens - 1)
        return Phases(queue=queue_ms, prefill=ttft_ms - queue_ms - 1000 * self._network_s, decode=decode_ms)


def _tokens(prompt: list[Piece]) -> list[int]:
    tokens: list[int] = []
    for identity, length in prompt:
        tokens += [identity & _TOKEN_MASK] * length
    return tokens
