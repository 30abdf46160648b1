"""The native delta rule, beyond what every backend must pass."""

import numpy as np
import pytest
from support.composed import tokens_of
from support.delta_rule import DeltaNet, DeltaRuleTests
from support.instruction_sets import INSTRUCTION_SETS

from tokenmill.backends.cpu import CpuBackend
from tokenmill.backends.step import StateBlocks

EACH_SET = pytest.mark.parametrize("isa", INSTRUCTION_SETS)
# Enough key heads that two threads keep each one's value heads together, and seven part them.
MANY_HEADS = [((*range(8), *range(8), 3), 32, 64)]


class TestCpu(DeltaRuleTests):
    @pytest.fixture(params=INSTRUCTION_SETS)
    def backend(self, request):
        return CpuBackend("none", 2, request.param)

    def assert_same(self, actual, expected):
        np.testing.assert_array_equal(actual, expected)


def bytes_of(model, blocks):
    packed = np.empty((len(blocks), model.program.cache.block_bytes), np.uint8)
    for block, row in zip(blocks, packed, strict=True):
        model.program.cache.read(block, row)
    return packed


@EACH_SET
def test_outputs_and_snapshots_have_the_same_bits_on_any_number_of_threads(isa):
    tokens = tokens_of(70)
    results = []
    for threads in (1, 2, 7):
        model = DeltaNet(CpuBackend("none", threads, isa), MANY_HEADS, num_states=3)
        own = model.own_blocks()
        snapshot = model.snapshot_blocks()
        prefill = model.run(model.chunk(tokens[:66], 0, StateBlocks([], own, [(48, snapshot)]), drafted=3))
        decode = model.chunk(tokens[:66], 65, StateBlocks(own, own), num_replayed=2)
        resumed = model.chunk(tokens, 48, StateBlocks(snapshot, model.own_blocks()))
        results.append((np.concatenate([prefill, model.run(decode, resumed)]), bytes_of(model, snapshot)))
    np.testing.assert_allclose(results[0][0][:66], model.formula(tokens[:66]), atol=5e-4)
    for outputs, snapshot in results[1:]:
        np.testing.assert_array_equal(outputs, results[0][0])
        np.testing.assert_array_equal(snapshot, results[0][1])


@EACH_SET
def test_a_state_fits_blocks_that_an_int8_cache_cuts_within_a_row(isa):
    tokens = tokens_of(40)
    expected, actual = (
        DeltaNet(CpuBackend("none", 2, isa, kv_dtype), num_states=30).in_chunks(tokens, [38, 39, 40])
        for kv_dtype in ("float16", "int8")
    )
    np.testing.assert_array_equal(actual, expected)
