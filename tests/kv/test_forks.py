"""Snapshots and windows at their real sizes, where each is worth thousands of tokens of full attention."""

import sys

import pytest
from support.scheduling import make_request

from tokenmill.kv.block_pool import EvictionPriority
from tokenmill.kv.layout import CacheConfig, FullGroup, StateGroup, WindowGroup
from tokenmill.kv.spec import BLOCK_SIZE, blocks_for
from tokenmill.scheduler.scheduler import Scheduler
from tokenmill.scheduler.targets import LatencyTargets
from tokenmill.sizing.cost import StepCost
from tokenmill.sizing.limits import Limits


def with_state(num_blocks):
    return CacheConfig((FullGroup(), StateGroup(num_state_blocks=num_blocks, num_snapshot_blocks=num_blocks)))


# As Qwen3.5-27B and Gemma 4 26B-A4B, each with the blocks that a hit needs beside its full attention's.
QWEN = with_state(150)
GEMMA = CacheConfig((FullGroup(), WindowGroup(num_tables=9, window=1024)))
FORK_BLOCKS = {QWEN: 150, GEMMA: 9 * 64}
BOTH = pytest.mark.parametrize("cache", [QWEN, GEMMA], ids=["state", "window"])
SAMPLED = 7


class Engine:
    """Only the scheduler. tests/kv/test_state.py checks what the blocks hold."""

    def __init__(self, cache, blocks=20_000):
        limits = Limits(
            max_model_len=32768, max_seqs=16, max_step_tokens=512, max_logit_rows=16, blocks=blocks, cache=cache
        )
        self.scheduler = Scheduler(limits, LatencyTargets())
        self.num_added = 0
        self.num_computed = 0
        self.num_snapshots = 0

    def add(self, tokens, outputs=1, boundaries=(), ends_with_query=False, priority=EvictionPriority.ONE_OFF):
        request = make_request(self.num_added, tokens, outputs, eviction_priority=priority)
        request.kv.message_boundaries = list(boundaries)
        request.kv.ends_with_query = ends_with_query
        self.num_added += 1
        self.scheduler.add_request(request, StepCost())

    def step(self):
        output = self.scheduler.schedule(0, StepCost())
        self.scheduler.place_states(output)
        self.num_computed += sum(chunk.end - chunk.start for chunk in output.chunks)
        self.num_snapshots += sum(len(chunk.state.snapshots) for chunk in output.chunks if chunk.state)
        num_rows = sum(chunk.num_logit_rows for chunk in output.chunks)
        self.scheduler.update_from_output(output, [(SAMPLED, 0.0, [])] * num_rows)

    def drain(self):
        """Returns the tokens that were computed."""
        before = self.num_computed
        while self.scheduler.requests:
            self.step()
        return self.num_computed - before

    def run(self, tokens, outputs=1, **options):
        """Returns the prompt tokens that were computed."""
        self.add(tokens, outputs, **options)
        return self.drain() - (outputs - 1)


class Agent:
    """Its template keeps thoughts through a tool loop, and drops them all at the user's next message."""

    def __init__(self, engine, name, system):
        self._engine = engine
        self._name = name
        self._messages = [system]
        self._num_before_thoughts = None

    def turn(self, num_tokens, is_query):
        """Returns the tokens that it computed before the point where it diverges."""
        num_shared = sum(map(len, self._messages))
        if is_query and self._num_before_thoughts:
            kept = self._messages[: self._num_before_thoughts]
            num_shared = sum(map(len, kept))
            self._messages = kept + [[self._name] * 20 for _ in self._messages[len(kept) :]]
        self._messages.append([self._name] * num_tokens)
        if is_query:
            self._num_before_thoughts = len(self._messages)

        tokens = [token for message in self._messages for token in message]
        boundaries = [sum(map(len, self._messages[: index + 1])) for index in range(len(self._messages))]
        priority = EvictionPriority.CONTINUING if len(boundaries) > 2 else EvictionPriority.OPENING
        num_computed = self._engine.run(tokens, 70, boundaries=boundaries, ends_with_query=is_query, priority=priority)
        self._messages.append([SAMPLED] * 70)
        return num_computed - (len(tokens) - num_shared)


@BOTH
def test_agents_keep_their_forks_in_a_cache_that_has_no_room_for_their_past_turns(cache):
    # Each has its last query and its two tips, and one of them is running. Its KV grows to 13,000 tokens.
    engine = Engine(cache, blocks=(4 * 3 + 6) * FORK_BLOCKS[cache] + 4 * blocks_for(13_000))
    agents = [Agent(engine, name, system=list(range(1000, 3000))) for name in range(100, 104)]
    agents[0].turn(100, is_query=True)
    for agent in agents[1:]:
        assert agent.turn(100, is_query=True) <= 32
    for turn in range(1, 16):
        for agent in agents:
            assert agent.turn(700, is_query=turn % 7 == 0) <= 32, turn


@BOTH
def test_a_burst_computes_its_prefix_once_though_its_first_prompt_came_a_step_early(cache):
    engine = Engine(cache)
    shared = list(range(1000, 1400))
    engine.add(shared + [100] * 96)
    engine.step()
    for name in range(101, 108):
        engine.add(shared + [name] * 96)
    engine.drain()
    assert engine.num_computed <= 400 + 8 * 96 + 2 * BLOCK_SIZE


@BOTH
def test_a_raw_prompt_that_is_extended_recomputes_nothing_of_its_whole_blocks(cache):
    engine = Engine(cache)
    engine.run(range(1000, 2024), outputs=32)
    assert engine.run(range(1000, 2120), outputs=32) == 96


def test_a_guess_never_evicts_a_conversation_that_is_going_on():
    engine = Engine(QWEN, blocks=3 * 150 + 2 * blocks_for(1000))
    chat = {"priority": EvictionPriority.CONTINUING, "boundaries": [992]}
    engine.run([100] * 1000, **chat)
    engine.run([101] * 1000, **chat)
    assert engine.run([100] * 1000, **chat) == 8


def test_a_long_hit_waits_for_room_for_its_snapshot_rather_than_be_computed_again():
    # Beside the other request, the next turn has room for its state, but is one block short for its snapshot.
    engine = Engine(QWEN, blocks=(150 + 1) + (150 + blocks_for(8010)) + 149)
    engine.run([100] * 8000, priority=EvictionPriority.CONTINUING)
    engine.add([101] * 2, outputs=10)
    engine.step()
    engine.add([100] * 8010)
    assert engine.drain() == 9 + 10


def test_a_long_hit_that_could_never_fit_does_not_keep_its_request_waiting():
    engine = Engine(QWEN, blocks=2 * 150 + blocks_for(8000))
    engine.run([100] * 8000)
    engine.add([100] * 8100)
    assert engine.scheduler.requests[1].kv.num_expected_tokens == 7984
    engine.step()
    assert len(engine.scheduler.running) == 1


def test_decode_writes_a_large_snapshot_every_32_tokens_and_always_into_the_same_blocks():
    engine = Engine(QWEN)
    engine.run([1] * 10, outputs=640)
    assert engine.num_snapshots == 20
    assert engine.scheduler.kv.pool._next_untouched == 2 * 150 + blocks_for(649)
    assert engine.run([1] * 10 + [SAMPLED] * 640) == 10


def test_the_python_of_a_decode_step_does_not_grow_with_the_state():
    def num_lines_run(num_state_blocks):
        engine = Engine(with_state(num_state_blocks))
        for name in range(4):
            engine.add([name] * 10, outputs=200)
        for _ in range(40):
            engine.step()
        events = []

        def trace(_frame, event, _argument):
            events.append(event)
            return trace

        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            for _ in range(70):
                engine.step()
        finally:
            sys.settrace(previous)
        assert engine.num_snapshots == 4 * 3
        return len(events)

    assert num_lines_run(1000) == num_lines_run(10)
