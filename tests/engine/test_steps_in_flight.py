"""The step loop with several steps in flight, over a KV cache that remembers which prefix wrote each slot."""

import random
from collections import Counter, defaultdict, deque

import pytest
from support.fake_engine import FakeRunner
from support.scheduling import make_request, tables_read

from tokenmill.backends.step import Sampling, StepTooLarge
from tokenmill.ipc.messages import Abort, EngineRequest
from tokenmill.kv.block_pool import EvictionPriority
from tokenmill.kv.layout import CacheConfig, FullGroup, WindowGroup
from tokenmill.kv.spec import BLOCK_SIZE
from tokenmill.scheduler.request import PriorityClass
from tokenmill.scheduler.scheduler import Scheduler
from tokenmill.scheduler.targets import LatencyTargets
from tokenmill.sizing.cost import StepCost
from tokenmill.sizing.limits import Limits
from tokenmill.worker.runner import RunnerOutput


def following(tokens):
    """It repeats itself often enough for drafts to be made, and to be wrong."""
    return (tokens[-1] + 1) % 4 if hash(tuple(tokens)) % 7 else 0


class Pipeline(FakeRunner):
    """It computes each step as it is started, which gives the order in which a device or a rank would."""

    def __init__(self, limits, is_async=False, fails=lambda: False, **options):
        self.fills_pending_tokens = is_async
        self.flying, self.sizes, self.num_borrowed = deque(), [], 0
        self._fails, self._cache, self._kv, self._inputs, self._last = fails, limits.cache, {}, [], []
        super().__init__(limits, lambda work: 0.01 + 1e-4 * work.tokens, **options)

    def forward(self, delta):
        super().forward(delta)
        self._inputs = [(chunk, list(chunk.tokens)) for chunk in self.step]
        for chunk, tokens in self._inputs:
            if chunk.pending_row >= 0:
                tokens[-1] = self._last[chunk.pending_row][0]
                self.num_borrowed += 1
        is_spoiled = self._fails()
        for chunk, tokens in self._inputs:
            written = [(slot, mark) for at, slot, mark in self._read(chunk, tokens) if at >= chunk.start]
            self._kv.update({slot: None if is_spoiled else mark for slot, mark in written})
        if is_spoiled:
            raise StepTooLarge
        for each in self._inputs:
            assert all(self._kv.get(slot) == mark for _, slot, mark in self._read(*each))

    def sample(self, masks):
        # Grammars and penalties need the tokens of the step before.
        assert not (self.flying and any(chunk.pending_row >= 0 for chunk in self.step))
        if self._fails():
            raise StepTooLarge
        rows = [(chunk, tokens, at) for chunk, tokens in self._inputs for at in chunk.positions]
        self._last = [(t[at] if chunk.is_given(at) else following(t[:at]), 0.0, []) for chunk, t, at in rows]
        self.flying.append(self._last)
        self.sizes.append((len(self.flying), len(self.step)))

    def collect(self):
        self.now += 0.01
        return RunnerOutput(self.flying.popleft(), 0.01)

    def _read(self, chunk, tokens):
        cache, prefix = self._cache, 0
        for at in range(chunk.end):
            prefix = hash((prefix, tokens[at]))
            for table in tables_read(cache, chunk.start, at):
                yield at, (chunk.blocks[at // BLOCK_SIZE * cache.num_tables + table], at % BLOCK_SIZE), (prefix, table)


def expected_tokens(job):
    tokens = list(job.prompt_token_ids)
    for _ in range(job.max_tokens):
        tokens.append(following(tokens))
        if tokens[-1] in job.stop_token_ids:
            break
    return tokens[len(job.prompt_token_ids) if job.sampling.prompt_logprobs is None else 1 :]


def run_at_random(seed, cache, lanes=1, failure_rate=0, **options):
    """Checks each request's tokens, and returns counts of what happened."""
    rng, counts = random.Random(seed), Counter()
    blocks = cache.max_blocks(160, 24) + rng.choice([0, 4, 40])
    limits = Limits(160, rng.choice([2, 8]), 24, 12, blocks, num_microbatches=lanes, cache=cache)

    def fails():
        counts["failures"] += (failed := rng.random() < failure_rate)
        return failed

    pipeline = Pipeline(limits, fails=fails, **options)
    core, jobs, drawn, aborted = pipeline.core, [], defaultdict(list), set()
    while len(jobs) < 10 or core.busy:
        if len(jobs) < 10 and rng.random() < 0.3:
            tokens = [0, 1, 2, 3] * rng.choice([0, 9]) + rng.choices(range(4), k=rng.randint(1, 70))
            sampling = Sampling(prompt_logprobs=rng.choice([None, None, 0]))
            options = {
                "priority": rng.choice([0, 0, -1]),
                "eviction_priority": rng.choice([EvictionPriority.BATCH, *[EvictionPriority.ONE_OFF] * 3]),
                "stop_token_ids": frozenset(rng.choice([(), (), (), (3,)])),
            }
            jobs.append(EngineRequest(len(jobs), tokens, sampling, [0], rng.randint(1, 50), **options))
            core.take(jobs[-1])
        if jobs and rng.random() < 0.01:
            core.take(Abort([victim := rng.randrange(len(jobs))]))
            aborted.add(victim)
        report = core.step()
        counts.update(preempted=len(report.events.preempted if report.events else ()), drafted=report.num_draft_tokens)
        for output in report.outputs:
            drawn[output.request_id] += [token for token, _, _ in output.sampled]
    assert core.step().load.num_used_blocks == 0
    assert not pipeline.slots
    for number, job in enumerate(jobs):
        expected = expected_tokens(job)
        assert drawn[number] == (expected[: len(drawn[number])] if number in aborted else expected)
    return counts + Counter(borrowed=pipeline.num_borrowed)


CACHES = pytest.mark.parametrize(
    "cache", [CacheConfig(), CacheConfig((FullGroup(1), WindowGroup(2, 20)))], ids=["full", "windowed"]
)


@CACHES
@pytest.mark.parametrize("lanes", [2, 4])
def test_each_token_comes_once_through_preemptions_aborts_and_drafts(lanes, cache):
    counts = sum((run_at_random(seed, cache, lanes, ngram=True) for seed in range(25)), Counter())
    assert min(counts["preempted"], counts["drafted"]) > 20


@CACHES
@pytest.mark.parametrize(("options", "feature"), [({"is_async": True}, "borrowed"), ({"ngram": True}, "drafted")])
def test_each_token_comes_once_when_steps_run_out_of_memory(cache, options, feature, monkeypatch):
    monkeypatch.setattr("tokenmill.engine.core._RETRY_SECONDS", 0)
    counts = sum((run_at_random(seed, cache, failure_rate=0.01, **options) for seed in range(15)), Counter())
    assert min(counts["preempted"], counts["failures"], counts[feature]) > 20


def test_async_scheduling_computes_nothing_beyond_max_tokens():
    pipeline = Pipeline(Limits(200, 16, 64, 16, 400), is_async=True)
    pipeline.core.take(EngineRequest(0, [0, 1], Sampling(), [0], 5))
    while pipeline.core.busy:
        pipeline.core.step()
    assert (len(pipeline.sizes), pipeline.num_borrowed) == (5, 4)


@pytest.mark.parametrize("lanes", [2, 4])
def test_streams_are_spread_evenly_so_that_every_stage_has_a_step(lanes):
    pipeline = Pipeline(Limits(200, 16, 64, 16, 400, num_microbatches=lanes))
    for number in range(16):
        pipeline.core.take(EngineRequest(number, [number, 1], Sampling(), [0], 40))
    while pipeline.core.busy:
        pipeline.core.step()
    assert set(pipeline.sizes[10 : 30 * lanes]) == {(lanes, 16 // lanes)}


def test_one_long_prompt_is_in_every_stage_at_once():
    pipeline = Pipeline(Limits(200, 16, 32, 16, 400, num_microbatches=3))
    pipeline.core.take(EngineRequest(0, [1] * 128, Sampling(), [0], 1))
    while pipeline.core.busy:
        pipeline.core.step()
    assert pipeline.sizes == [(1, 1), (2, 1), (3, 1), (3, 1)]


def test_no_one_is_preempted_for_blocks_that_a_transfer_holds():
    scheduler, cost = Scheduler(Limits(160, 4, 160, 4, 10), LatencyTargets()), StepCost()

    def step():
        output = scheduler.schedule(0, cost)
        scheduler.update_from_output(output, [(0, 0.0, [])] * output.budget.work.logit_rows)
        return output.events

    keys = scheduler.kv.keys_to_skip(make_request(0, [3] * 65).kv, 64)
    claim = scheduler.kv.claim(keys)
    assert scheduler.kv.claim([bytes([each]) for each in range(7)]) is None
    scheduler.add_request(make_request(1, [1] * 40, 9, priority_class=PriorityClass.BATCH), cost)
    step()
    scheduler.add_request(make_request(2, [2] * 120), cost)
    assert step() is None
    scheduler.kv.settle(claim, 2)
    assert [key in scheduler.kv.pool for key in keys] == [True, True, False, False]
    assert step().preempted == [1]


def test_a_block_that_a_step_took_reaches_the_runner_although_drafting_ran_out_of_memory(monkeypatch):
    pipeline = Pipeline(Limits(200, 16, 64, 16, 400), ngram=True)
    failed = []

    def propose(slots, budget):
        [chunk] = budget.chunks
        if chunk.start and chunk.table_changes and not failed:
            failed.append(chunk.start)
            raise StepTooLarge

    monkeypatch.setattr(pipeline.chooser, "propose", propose)
    job = EngineRequest(0, [0, 1] * 7, Sampling(), [0], 8)
    pipeline.core.take(job)
    tokens = []
    while pipeline.core.busy:
        tokens += [token for output in pipeline.core.step().outputs for token, _, _ in output.sampled]
    assert failed == [BLOCK_SIZE]
    assert tokens == expected_tokens(job)


@pytest.mark.parametrize(("max_tokens", "is_paced"), [(1, False), (2, True)])
def test_a_request_whose_last_token_is_in_flight_does_not_pace_prefills(max_tokens, is_paced):
    """A prefill engine has only such requests, and so no ITL to keep."""
    scheduler = Scheduler(Limits(200, 4, 200, 4, 40), LatencyTargets(itl_seconds=0.05), async_scheduling=True)
    cost = StepCost()
    scheduler.add_request(make_request(0, [1] * 20, max_tokens), cost)
    scheduler.schedule(0, cost)
    scheduler.add_request(make_request(1, [2] * 150, 1), cost)
    assert (scheduler.schedule(0, cost).budget.max_seconds <= 0.05) == is_paced
