import random

import pytest

from tokenmill.scheduler.blocks import root_key
from tokenmill.scheduler.scheduler import Scheduler
from tokenmill.scheduler.sequence import Sequence
from tokenmill.sizing.limits import BLOCK_SIZE, Limits


class Bench:
    """Plays the engine's part, with a KV cache that remembers which prefix wrote each slot."""

    def __init__(self, blocks=64, max_seqs=8, step_tokens=64, logit_rows=64, **options):
        self.limits = Limits(
            blocks * BLOCK_SIZE, min(max_seqs, step_tokens, logit_rows), step_tokens, logit_rows, blocks
        )
        self.scheduler = Scheduler(self.limits, **options)
        self.live = {}
        self.finished = []
        self.computed = self.preemptions = self.added = 0
        self._slots = {}
        self._next_logits = {}

    def add(self, tokens, outputs=1, salt=None, **options):
        sequence = Sequence(self.added, list(tokens), root_key("engine", salt), **options)
        self.added += 1
        self.live[sequence] = len(tokens) + outputs
        self._next_logits[sequence] = sequence.next_logits
        self.scheduler.add(sequence)
        return sequence

    def remove(self, sequence):
        del self.live[sequence]
        self.scheduler.remove(sequence)

    def _contents(self, sequence, end):
        prefix = hash(sequence.root_key)
        for at in range(end):
            prefix = hash((prefix, sequence.tokens[at]))
            yield at, (sequence.blocks[at // BLOCK_SIZE], at % BLOCK_SIZE), prefix

    def step(self):
        step, pool = self.scheduler.schedule(), self.scheduler.pool
        self.preemptions += len(self.scheduler.preempted)
        assert bool(step) == bool(self.live)
        assert len({piece.sequence for piece in step}) == len(step)
        assert sum(piece.end - piece.start for piece in step) <= self.limits.max_step_tokens
        assert sum(piece.logit_rows for piece in step) <= self.limits.max_logit_rows
        assert len(self.scheduler.running) <= self.limits.max_seqs
        held = [block for sequence in self.live for block in sequence.blocks]
        assert all(pool.holders(block) == held.count(block) for block in range(pool.size))
        assert pool.used + pool.free == pool.size

        pieces = [(piece.sequence, piece.start, piece.end, piece.logit_rows) for piece in step]
        for sequence, start, end, _ in pieces:
            self._slots.update({slot: prefix for at, slot, prefix in self._contents(sequence, end) if at >= start})
            self.computed += end - start
        for sequence, start, end, logit_rows in pieces:
            assert start < end
            assert all(self._slots.get(slot) == prefix for _, slot, prefix in self._contents(sequence, end))
            if logit_rows:
                assert end - logit_rows == self._next_logits[sequence] >= start
                self._next_logits[sequence] = end
            if end == len(sequence.tokens):
                assert logit_rows
                sequence.tokens.append(end % 3)
                if len(sequence.tokens) == self.live[sequence]:
                    self.remove(sequence)
                    self.finished.append(sequence)
        return step

    def drain(self):
        for _ in range(20_000):
            if not self.live:
                assert self.scheduler.pool.used == 0
                return
            self.step()
        pytest.fail("the queue never drained")


def test_random_arrivals_aborts_and_preemptions_lose_nothing():
    preemptions = cached = 0
    for seed in range(60):
        rng = random.Random(seed)
        sizes = (rng.randint(6, 24), rng.randint(1, 6), rng.choice([1, 7, 32, 200]), rng.choice([1, 4, 64]))
        bench = Bench(*sizes, steps_per_priority=rng.choice([3, 2000]))
        stems = [[rng.randrange(3) for _ in range(60)] for _ in range(3)]
        aborted = 0
        for _ in range(80):
            if rng.random() < 0.25:
                tokens = rng.choice(stems)[: rng.randint(1, 60)] + [rng.randrange(3) for _ in range(rng.randint(0, 5))]
                options = {"priority": rng.randint(-2, 2), "next_logits": rng.choice([-1, -1, -1, 0])}
                bench.add(tokens, rng.randint(1, 30), rng.choice([None, None, "salt"]), **options)
            if bench.live and rng.random() < 0.06:
                bench.remove(rng.choice(list(bench.live)))
                aborted += 1
            bench.step()
        bench.drain()
        assert len(bench.finished) + aborted == bench.added
        preemptions += bench.preemptions
        cached += sum(sequence.cached for sequence in bench.finished)
    assert preemptions > 50
    assert cached > 1000


@pytest.mark.parametrize("seed", range(12))
def test_nothing_starves_while_arrivals_and_aborts_go_on(seed):
    rng = random.Random(seed)
    bench = Bench(rng.randint(8, 16), rng.randint(1, 6), rng.choice([8, 64]), steps_per_priority=20)
    bench.add([5] * 20, 8)
    # The least urgent and the biggest that can fit, behind a queue that never empties.
    early = [bench.add(range(100), 20, priority=3), bench.add(range(7, 50), 30, priority=rng.randint(0, 3))]
    for _ in range(600):
        while len(bench.live) < 10:
            late = bench.add([rng.randrange(99) for _ in range(rng.randint(1, 40))], 8, priority=rng.randint(-1, 0))
            if rng.random() < 0.1:
                bench.remove(late)
        bench.step()
    assert set(early) <= set(bench.finished)


def test_requests_that_arrive_together_compute_their_prefix_once():
    bench = Bench(step_tokens=50)
    sequences = [bench.add([*range(160), last]) for last in range(4)]
    bench.drain()
    assert bench.computed == 160 + 4
    assert [sequence.cached for sequence in sequences] == [0, 160, 160, 160]


def test_a_salt_partitions_the_cache():
    bench = Bench()
    sequences = [bench.add(range(40), salt=salt) for salt in ("a", "b", None, "a")]
    bench.drain()
    assert [sequence.cached for sequence in sequences] == [0, 0, 0, 32]


def test_the_tail_of_a_cached_prefix_is_evicted_first():
    bench = Bench(blocks=6)
    for tokens in (range(65), range(100, 140), range(65)):
        last = bench.add(tokens)
        bench.drain()
    assert last.cached == 48


def test_streams_get_a_token_in_every_step_of_a_long_prompt():
    bench = Bench(step_tokens=16)
    stream = bench.add([1], 100)
    bench.step()
    prompt = bench.add(range(300))
    while prompt in bench.live:
        assert stream in [piece.sequence for piece in bench.step()]


def test_an_urgent_request_preempts_and_its_victim_resumes():
    bench = Bench(max_seqs=1)
    slow = bench.add([1], 50, priority=1)
    bench.step()
    equal, urgent = bench.add([2], 5, priority=1), bench.add([3], 5)
    bench.drain()
    assert (bench.finished, bench.preemptions) == ([urgent, slow, equal], 1)
