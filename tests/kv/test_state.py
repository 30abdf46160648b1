"""Recurrent state through the real step loop, over a fake model whose blocks remember the prefix that wrote them."""

import itertools
import random
from collections import Counter, defaultdict, deque

import pytest
from support.fake_engine import FakeRunner
from support.scheduling import tables_read

from tokenmill.backends.step import Sampling, StepTooLarge
from tokenmill.frontend.boundaries import message_boundaries
from tokenmill.ipc.messages import Abort, EngineRequest
from tokenmill.kv.block_pool import EvictionPriority
from tokenmill.kv.layout import CacheConfig, FullGroup, StateGroup, WindowGroup
from tokenmill.kv.spec import BLOCK_SIZE, MAX_DRAFT_TOKENS
from tokenmill.sizing.limits import Limits
from tokenmill.worker.runner import RunnerOutput

SEEDS = 6
STATE = StateGroup(num_state_blocks=3, num_snapshot_blocks=2, max_draft_tokens=MAX_DRAFT_TOKENS)
HYBRID = CacheConfig((FullGroup(), STATE))
CACHES = {
    "hybrid": HYBRID,
    "windowed": CacheConfig((FullGroup(), WindowGroup(num_tables=2, window=20), STATE)),
    "no attention": CacheConfig((STATE,)),
    "large": CacheConfig((FullGroup(), StateGroup(num_state_blocks=6, num_snapshot_blocks=5, max_draft_tokens=8))),
}


def prefixes(tokens):
    """A hash for each number of tokens, from 0."""
    return list(itertools.accumulate(tokens, lambda prefix, token: hash((prefix, token)), initial=0))


def following(prefix, last_token):
    """The next token depends on the whole prefix."""
    return (last_token + 1) % 4 if prefix % 11 else 0


class Shelf:
    """An offload tier that copies a block as soon as it is offered, and so notices one that is offered too early."""

    seconds_per_block = 0.002

    def __init__(self, blocks, fails=lambda: False):
        self._blocks, self._fails, self._kept = blocks, fails, {}

    def __contains__(self, key):
        return key in self._kept

    def expect(self, keys):
        assert all(key in self for key in keys)

    def load(self, key, block):
        if self._fails():
            del self._kept[key]
            return False
        self._blocks[block] = dict(self._kept[key])
        return True

    def keep(self, chain):
        self._kept.update({key: dict(self._blocks[block]) for key, block in chain})

    def overwritten(self, block):
        self._blocks[block] = {}


class Guesser:
    """Drafts any number of right tokens, and then some wrong ones."""

    def __init__(self):
        self._rng = random.Random(0)

    def propose(self, slots, budget):
        for proposal in budget.open(budget.chunks):
            tokens = slots[proposal.chunk.request_id].tokens
            prefix, token = prefixes(tokens)[-1], tokens[-1]
            num_right = self._rng.choice([0, 1, 3, 20])
            for depth in range(num_right + self._rng.choice([0, 2, 20])):
                token = following(prefix, token) if depth < num_right else 9
                prefix = hash((prefix, token))
                if not budget.offer(proposal, token, chance=1, source="test"):
                    break

    def release(self, slot):
        pass

    def reset(self):
        pass


class Hybrid(FakeRunner):
    """Fails if a chunk reads anything but what its own prefix wrote."""

    def __init__(
        self, blocks=400, cache=HYBRID, *, shelf=None, is_async=False, drafts=False, fails=lambda: False, **options
    ):
        sizes = {"max_seqs": 8, "max_step_tokens": 512, "num_microbatches": 1}
        sizes = {name: options.pop(name, default) for name, default in sizes.items()}
        limits = Limits(
            max_model_len=4096, max_logit_rows=min(32, sizes["max_step_tokens"]), blocks=blocks, cache=cache, **sizes
        )
        self._drafts = drafts
        self.fills_pending_tokens = is_async
        self.blocks = defaultdict(dict)
        self.counts, self.cached, self.replies = Counter(), Counter(), defaultdict(list)
        self.snapshots = defaultdict(list)
        self.matched = {}
        self.requests = []
        self._shelf = shelf and shelf(self.blocks)
        self._fails, self._in_flight, self._sampled, self._previous = fails, deque(), [], []
        super().__init__(limits, lambda work: 0.01 + 1e-5 * work.tokens, **options)

    def reset(self):
        super().reset()
        self.offload_tier = self._shelf
        self.chooser = Guesser() if self._drafts else None

    def forward(self, delta):
        super().forward(delta)
        chunks = []
        for chunk in self.step:
            tokens = list(chunk.tokens)
            if chunk.pending_row >= 0:
                tokens[-1] = self._previous[chunk.pending_row][0]
                self.counts["borrowed"] += 1
            chunks.append((chunk, tokens, prefixes(tokens)))

        written = [block for chunk in self.step for block in self._state_writes(chunk)]
        shared = {block for chunk in self.step if chunk.state.read != chunk.state.write for block in chunk.state.read}
        assert len(set(written)) == len(written)
        assert shared.isdisjoint(written)
        if self._fails():
            self.counts["abandoned"] += 1
            self.blocks.update({block: {} for block in written})
            raise StepTooLarge

        for chunk, _, hashes in chunks:
            self._check_state(chunk, hashes)
        for chunk, _, hashes in chunks:
            self._write(chunk, hashes)
        for chunk, _, hashes in chunks:
            assert all(self.blocks[block].get(slot) == mark for _, block, slot, mark in self._kv(chunk, hashes))
        self._sampled = [
            (tokens[at] if chunk.is_given(at) else following(hashes[at], tokens[at - 1]), 0.0, [])
            for chunk, tokens, hashes in chunks
            for at in chunk.positions
        ]

    def sample(self, masks):
        self._previous = self._sampled
        self._in_flight.append(list(self._sampled))

    def collect(self):
        self.now += 0.01
        return RunnerOutput(self._in_flight.popleft(), 0.01)

    def _state_writes(self, chunk):
        return chunk.state.write + [block for _, blocks in chunk.state.snapshots for block in blocks]

    def _check_state(self, chunk, hashes):
        read, group = chunk.state.read, self.limits.cache.state
        assert len(chunk.state.write) == group.num_state_blocks
        assert bool(read) == bool(chunk.start)
        kind = "own" if read == chunk.state.write else "snapshot"
        if read and kind == "snapshot":
            assert len(read) == group.num_snapshot_blocks
            self.counts["resumed"] += 1
        for part, block in enumerate(read):
            assert self.blocks[block].get((kind, part, chunk.start)) == hashes[chunk.start]

    def _write(self, chunk, hashes):
        for at, block, slot, mark in self._kv(chunk, hashes):
            if at >= chunk.start:
                self.blocks[block][slot] = mark
        # Only drafts can be taken back.
        assert chunk.drafted <= self.limits.cache.max_draft_tokens
        logged = range(chunk.end - chunk.drafted, chunk.end + 1)
        for part, block in enumerate(chunk.state.write):
            self.blocks[block] = {("own", part, at): hashes[at] for at in logged}
        for at, blocks in chunk.state.snapshots:
            assert chunk.start < at <= chunk.end
            self.snapshots[chunk.request_id].append(at)
            self.blocks.update({block: {("snapshot", part, at): hashes[at]} for part, block in enumerate(blocks)})

    def _kv(self, chunk, hashes):
        cache = self.limits.cache
        for at in range(chunk.end):
            for table in tables_read(cache, chunk.start, at):
                block = chunk.blocks[at // BLOCK_SIZE * cache.num_tables + table]
                yield at, block, at % BLOCK_SIZE, (table, hashes[at + 1])

    def add(self, tokens, max_tokens=1, sampling=None, **options):
        number = len(self.requests)
        self.requests.append(EngineRequest(number, list(tokens), sampling or Sampling(), [0], max_tokens, **options))
        self.core.take(self.requests[-1])
        return number

    def advance(self):
        outputs = self.core.step()
        self.counts["computed"] += outputs.num_tokens
        self.counts["most running"] = max(self.counts["most running"], outputs.load.num_running)
        if outputs.events:
            self.counts["preempted"] += len(outputs.events.preempted)
            self.matched.update(outputs.events.matched)
            for number, from_memory, loaded in outputs.events.reused:
                self.cached[number] += from_memory + loaded
                self.counts["loaded"] += loaded
        for output in outputs.outputs:
            self.replies[output.request_id] += [token for token, _, _ in output.sampled]
            if output.num_draft_tokens:
                self.counts["accepted"] += len(output.sampled) - 1
                self.counts["rejected"] += output.num_draft_tokens - len(output.sampled) + 1

    def drain(self):
        for _ in range(5000):
            if not self.core.busy:
                assert self.core.step().load.num_used_blocks == 0
                return
            self.advance()
        pytest.fail("the queue never drained")

    def run(self, tokens, max_tokens=1, **options):
        """Returns how many of its tokens were cached."""
        number = self.add(tokens, max_tokens, **options)
        self.drain()
        return self.cached[number]


def expected_reply(request):
    tokens = list(request.prompt_token_ids)
    prefix = prefixes(tokens)[-1]
    for _ in range(request.max_tokens):
        tokens.append(following(prefix, tokens[-1]))
        prefix = hash((prefix, tokens[-1]))
    return tokens[len(request.prompt_token_ids) if request.sampling.prompt_logprobs is None else 1 :]


def run_at_random(seed, cache, failure_rate=0, **options):
    rng = random.Random(seed)
    step_tokens = rng.choice([9, 24, 100])
    engine = Hybrid(
        cache.max_blocks(180, step_tokens) + rng.choice([0, 3, 6, 9, 40]),
        cache,
        max_seqs=rng.choice([2, 8]),
        max_step_tokens=step_tokens,
        shelf=rng.choice([None, lambda blocks: Shelf(blocks, lambda: rng.random() < 0.05)]),
        fails=lambda: rng.random() < failure_rate,
        **options,
    )
    stems, aborted = [[0, 1, 2, 3] * 5 + rng.choices(range(4), k=90) for _ in range(2)], set()
    # Only steps with no queue and no prefill get drafts.
    arrival_rate = [0.3, 0.04][seed % 2]
    while len(engine.requests) < 10:
        if rng.random() < arrival_rate:
            tokens = rng.choice(stems)[: rng.choice([1, 32, 50, 96, 110])] + rng.choices(range(4), k=rng.randrange(20))
            if engine.requests and rng.random() < 0.3:
                earlier = rng.choice(engine.requests)
                tokens = [*(earlier.prompt_token_ids + engine.replies[earlier.first_request_id])[:139], 1]
            engine.add(
                tokens,
                rng.randint(1, 40),
                Sampling(prompt_logprobs=rng.choice([None] * 5 + [0])),
                priority=rng.choice([0, 0, -1]),
                caller=("", rng.choice("aab")),
                eviction_priority=rng.choice(list(EvictionPriority)),
                message_boundaries=sorted(rng.choices(range(len(tokens) + 1), k=rng.randrange(4))),
            )
        if engine.requests and rng.random() < arrival_rate / 15:
            aborted.add(victim := rng.randrange(len(engine.requests)))
            engine.core.take(Abort([victim]))
        engine.advance()
    engine.drain()
    for number, request in enumerate(engine.requests):
        reply, expected = engine.replies[number], expected_reply(request)
        assert reply == (expected[: len(reply)] if number in aborted else expected)
    return engine.counts


@pytest.mark.parametrize("cache", CACHES.values(), ids=CACHES)
@pytest.mark.parametrize(
    ("options", "features"),
    [
        ({"drafts": True, "failure_rate": 0.02}, ["accepted", "rejected", "abandoned"]),
        ({"is_async": True, "failure_rate": 0.02}, ["borrowed", "abandoned"]),
        ({"drafts": True, "num_microbatches": 3}, ["accepted", "rejected"]),
    ],
    ids=["drafts", "async", "pipeline"],
)
def test_every_chunk_starts_from_its_own_prefixs_state(cache, options, features, monkeypatch):
    monkeypatch.setattr("tokenmill.engine.core._RETRY_SECONDS", 0)
    counts = sum((run_at_random(seed, cache, **options) for seed in range(SEEDS)), Counter())
    assert min(counts[name] for name in ["resumed", "preempted", "loaded", *features]) > 5, counts


def test_a_prompt_that_is_sent_again_resumes_at_its_last_whole_block():
    engine = Hybrid()
    assert [engine.run(range(length)) for length in (100, 100, 128, 128)] == [0, 96, 96, 112]


def test_a_first_chat_leaves_snapshots_for_the_next_chat_and_the_next_turn():
    engine, system = Hybrid(), list(range(100, 170))
    first = system + [7] * 130
    engine.run(first + [8] * 12, 60, message_boundaries=[70, 200])
    assert engine.run(system + [9] * 50, message_boundaries=[70, 120]) == 64
    # The template has dropped the thought with which the reply began.
    assert engine.run(first + [5] * 80, message_boundaries=[70, 200, 240, 280]) == 192


@pytest.mark.parametrize("options", [{}, {"drafts": True}, {"is_async": True}, {"num_microbatches": 2}], ids=str)
def test_the_next_turn_resumes_at_the_end_of_the_reply(options):
    engine, prompt = Hybrid(**options), [0, 1, 2, 3] * 10
    engine.run(prompt, 100)
    assert engine.run(prompt + engine.replies[0] + [9] * 30) == 128


@pytest.mark.parametrize("num_microbatches", [1, 2])
def test_a_snapshot_after_a_rejected_draft_is_never_hit(num_microbatches):
    engine = Hybrid(drafts=True, num_microbatches=num_microbatches)
    for length in range(5, 25):
        prompt = [100 + length] * length
        reply = engine.replies[engine.add(prompt, 40)]
        engine.drain()
        assert engine.run(prompt + reply) == (length + 39) // BLOCK_SIZE * BLOCK_SIZE
    assert engine.counts["rejected"] > 100


def test_a_long_reply_keeps_one_snapshot_of_its_progress_and_so_evicts_nothing():
    engine = Hybrid(blocks=50)
    engine.run(range(100, 165))
    engine.run([1], 500)
    assert len(engine.snapshots[1]) == 31
    assert engine.run(range(100, 165)) == 64


def test_a_fork_that_no_boundary_foretold_is_missed_only_once():
    engine = Hybrid()
    assert [engine.run([*range(170), *[user] * 60]) for user in (1000, 1001, 1002)] == [0, 0, 160]


@pytest.mark.parametrize("step_tokens", [50, 512])
def test_prompts_that_arrive_together_compute_their_prefix_once(step_tokens):
    engine = Hybrid(max_step_tokens=step_tokens)
    for user in range(1000, 1004):
        engine.add([*range(160), *[user] * 30])
    engine.drain()
    assert engine.counts["computed"] < 160 + 4 * 30 + BLOCK_SIZE


def test_prompts_that_take_turns_share_their_progress():
    engine = Hybrid(max_step_tokens=96)
    for user in "abc":
        engine.add([*range(960), ord(user)], caller=("", user))
    engine.drain()
    assert engine.counts["computed"] < 1100


def test_message_boundaries_get_snapshots_only_as_often_as_those_pay():
    costly = CacheConfig((FullGroup(), StateGroup(num_state_blocks=10, num_snapshot_blocks=10)))
    engine = Hybrid(cache=costly)
    engine.run(range(500), message_boundaries=list(range(32, 481, 32)))
    assert engine.snapshots[0] == [32, 192, 352, 480, 496]


def test_a_prompt_of_very_many_messages_gets_a_bounded_number_of_snapshots():
    engine = Hybrid(max_step_tokens=2048)
    engine.run([1] * 2000, message_boundaries=list(range(20, 2000, 4)))
    assert 30 <= len(engine.snapshots[0]) <= 35


def test_a_snapshot_that_saves_little_is_evicted_before_one_that_saves_much():
    engine = Hybrid(blocks=62, cache=CacheConfig((FullGroup(), StateGroup(num_state_blocks=4, num_snapshot_blocks=4))))
    chat = {"eviction_priority": EvictionPriority.CONTINUING}
    engine.run(range(330), message_boundaries=[16, 320], **chat)
    engine.run([1000] * 470, **chat)
    assert engine.run(range(330), **chat) == 320
    assert engine.run([*range(16), *[7] * 5], **chat) == 0
    assert engine.snapshots[0] == [16, 320]


def test_snapshots_never_keep_a_request_from_running():
    engine = Hybrid(blocks=8 * HYBRID.max_blocks(64))
    for number in range(8):
        engine.add([number] * 34, 30, message_boundaries=[16, 32])
    engine.drain()
    assert (engine.counts["most running"], engine.counts["preempted"]) == (8, 0)
    assert engine.snapshots


def test_a_request_runs_without_its_hit_rather_than_wait_for_blocks_to_hold_it():
    engine = Hybrid(blocks=11)
    engine.run([1] * 17)
    engine.add([2] * 2, 12)
    engine.advance()
    late = engine.add([1] * 16 + [3] * 33)
    engine.advance()
    assert (len(engine.replies[late]), engine.cached[late]) == (1, 0)


def test_a_preempted_request_resumes_from_its_last_snapshot():
    engine = Hybrid(max_seqs=1)
    engine.add([1] * 10, 120, priority=1)
    while len(engine.replies[0]) < 100:
        engine.advance()
    engine.run([2] * 5)
    assert engine.counts["preempted"] == 1
    assert engine.counts["computed"] < 10 + 120 + 5 + BLOCK_SIZE


def test_an_offload_tier_restores_the_kv_and_only_one_snapshot():
    engine = Hybrid(blocks=40, shelf=Shelf)
    engine.run(range(330), message_boundaries=[100, 200, 325])
    for other in range(1000, 1004):
        engine.run([other] * 500)
    loads, load = [], engine.offload_tier.load
    engine.offload_tier.load = lambda key, block: loads.append(key) or load(key, block)
    assert engine.run([*range(230), *range(30)]) == engine.counts["loaded"] == 192
    assert len(loads) == 192 // BLOCK_SIZE + STATE.num_snapshot_blocks
    # For the explanation: the tier had more of its KV, but no snapshot there.
    assert engine.matched[5] == 224


@pytest.mark.parametrize(
    ("tokens", "boundaries"),
    [
        ([5, 5, 1, 5, 1, 5, 5], [3, 5]),
        ([5, 1, *[5] * 40], [2, 26]),
        ([5] * 40, [24]),
        ([5] * 10, []),
    ],
)
def test_messages_end_at_end_tokens_and_the_last_boundary_is_before_the_assistants_turn(tokens, boundaries):
    assert message_boundaries(tokens, {1}) == boundaries
