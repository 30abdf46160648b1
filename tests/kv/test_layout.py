"""Layers' cache specs become groups, places in a block, and a memory plan."""

import itertools
import random

import pytest
from support.specs import model_spec

from tokenmill import SettingsError
from tokenmill.kv.block_tables import NULL_BLOCK, TableChanges, apply_changes
from tokenmill.kv.layout import CacheConfig, CacheLayout, FullGroup, StateGroup
from tokenmill.kv.spec import BLOCK_SIZE, FullAttentionSpec, RecurrentStateSpec, SlidingWindowSpec
from tokenmill.settings import EngineSettings
from tokenmill.sizing.host import Allowance
from tokenmill.sizing.memory import plan_memory

GIB = 1 << 30
# Shaped like LFM2-350M: a block is 6 layers of 32 KiB, and a snapshot is 10 layers of 8 KiB.
LFM2 = model_spec(16, 1024, 6656, 16, 8, 64, 65_536, "lfm2", full_attn_idxs=[2, 5, 8, 10, 12, 14])
BLOCK_BYTES = 6 * 32 * 1024


def random_layer(rng):
    heads = {"num_kv_heads": rng.choice([1, 2, 8]), "head_size": rng.choice([64, 256, 512])}
    state = RecurrentStateSpec(state_bytes=4 * rng.randint(1, 10**5), log_bytes_per_draft=4 * rng.randrange(1000))
    return rng.choice(
        [None, state, FullAttentionSpec(**heads), SlidingWindowSpec(**heads, window=rng.choice([8, 99, 999]))]
    )


def assert_apart_and_within(spans, size):
    edges = [(0, 0), *sorted(spans), (size, size)]
    assert all(end <= start for (_, end), (start, _) in itertools.pairwise(edges))


@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_no_two_layers_overlap_in_a_whole_model_or_in_any_stage_of_it(dtype):
    for seed in range(200):
        rng = random.Random(seed)
        specs = [random_layer(rng) for _ in range(rng.randint(1, 40))]
        cache = CacheConfig.of(specs, 500, dtype, max_draft_tokens=rng.choice([0, 24]))
        for own in (specs, specs[rng.randrange(len(specs)) :][: rng.randint(1, 9)]):
            layout = CacheLayout.of(cache, own, dtype)
            assert sorted([*layout.attention_places, *layout.state_places]) == [i for i, spec in enumerate(own) if spec]
            tables = [[] for _ in range(cache.num_tables)]
            for layer, place in layout.attention_places.items():
                end = place.offset_bytes + BLOCK_SIZE * own[layer].bytes_per_token(dtype)
                tables[place.table].append((place.offset_bytes, end))
                group = cache.windowed if getattr(own[layer], "window", 500) < 500 else cache.full
                assert place.table in cache.tables_of(group)
            for spans in tables:
                assert_apart_and_within(spans, layout.block_bytes)

            states, snapshots = [], []
            for layer, place in layout.state_places.items():
                size = own[layer].running_bytes(cache.max_draft_tokens)
                states.append((place.state_offset_bytes, place.state_offset_bytes + size))
                snapshots.append((place.snapshot_offset_bytes, place.snapshot_offset_bytes + own[layer].state_bytes))
            if states:
                assert_apart_and_within(states, cache.state.num_state_blocks * layout.block_bytes)
                assert_apart_and_within(snapshots, cache.state.num_snapshot_blocks * layout.block_bytes)


def test_layers_with_smaller_heads_waste_little_of_a_block():
    """As in Gemma 4, whose full layers cache half as much as its windowed ones."""
    full = FullAttentionSpec(num_kv_heads=2, head_size=512)
    windowed = SlidingWindowSpec(num_kv_heads=8, head_size=256, window=1024)
    specs = [full if layer % 6 == 5 else windowed for layer in range(60)]
    cache = CacheConfig.of(specs, 131_072)
    full_bytes = 10 * BLOCK_SIZE * full.bytes_per_token()
    assert full_bytes >= 0.9 * cache.full.num_tables * CacheLayout.of(cache, specs).block_bytes


@pytest.mark.parametrize(
    ("num_layers", "num_kv_heads", "num_full_kv_heads", "max_waste"),
    [(24, 2, 2, 0), (48, 8, 1, 0), (30, 8, 2, 0.15), (60, 16, 4, 0)],
    ids=["E4B", "12B", "26B-A4B", "31B"],
)
def test_gemma_4s_sizes_waste_little_of_a_conversations_blocks(num_layers, num_kv_heads, num_full_kv_heads, max_waste):
    full = FullAttentionSpec(num_kv_heads=num_full_kv_heads, head_size=512)
    windowed = SlidingWindowSpec(num_kv_heads=num_kv_heads, head_size=256, window=1024)
    specs = [full if layer % 6 == 5 else windowed for layer in range(num_layers)]
    cache = CacheConfig.of(specs, 131_072)
    needed = sum(spec.bytes_per_token() * (8192 if spec is full else 1024 + BLOCK_SIZE) for spec in specs)
    assert cache.max_blocks(8192) * CacheLayout.of(cache, specs).block_bytes <= (1 + max_waste) * needed


def plan(**settings):
    return plan_memory(LFM2, GIB, EngineSettings.parse({"model": "m", **settings}), Allowance(64 * GIB, "free"), 4)


@pytest.mark.parametrize(("speculate", "state"), [("off", StateGroup(1, 1, 0)), ("ngram", StateGroup(6, 1, 24))])
def test_the_plan_counts_each_requests_state_its_log_and_its_snapshots(speculate, state):
    result = plan(speculate=speculate, max_num_seqs=3, max_model_len=160)
    assert result.limits.cache.groups == (FullGroup(), state)
    assert result.limits.blocks == 3 * (10 + state.num_state_blocks + 4)
    assert result.kv == result.limits.blocks * BLOCK_BYTES


def test_the_state_comes_out_of_the_context_that_fits():
    assert plan(kv_cache_memory_bytes=10 * BLOCK_BYTES).limits.max_model_len == 4 * BLOCK_SIZE
    with pytest.raises(SettingsError, match="one request's recurrent state and one block, 1,376,256 bytes"):
        plan(kv_cache_memory_bytes=6 * BLOCK_BYTES)


def test_changes_reach_the_kernels_layout_even_if_tables_differ_in_length():
    flat = []
    apply_changes(flat, TableChanges(0, [[1, 2, 3], [4]]))
    apply_changes(flat, TableChanges(1, [[7, 3], [5]]))
    assert flat == [1, 4, 7, 5, 3, NULL_BLOCK]
