"""The native delta rule, beyond what every backend must pass."""

import numpy as np
import pytest
from support.composed import tokens_of
from support.delta_rule import DeltaNet, DeltaRuleTests
from support.instruction_sets import INSTRUCTION_SETS

from tokenmill.backends.cpu import CpuBackend
from tokenmill.backends.reference import ReferenceBackend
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


@EACH_SET
def test_each_head_is_quantized_for_the_output_projection_as_it_is_finished(isa):
    tokens = tokens_of(40)
    model = DeltaNet(CpuBackend("int8", 2, isa))
    actual = model.in_chunks(tokens, [40])
    np.testing.assert_array_equal(model.in_chunks(tokens, [1, 2, 35, 40]), actual)
    expected = model.formula(tokens)
    # Each rounding to int8 adds about 0.6%: those of q, k, v, z, b and a, of the output, and of its projection.
    assert 1e-3 < np.linalg.norm(actual - expected) / np.linalg.norm(expected) < 0.03


class Fading(DeltaNet):
    """Token 0 writes nothing to the state, and multiplies its second head by about 1e-7."""

    def _forward(self, backend):
        [(_, ba)] = self.inputs
        [layer] = self.layers
        ba[0, :2] = -200
        ba[0, 2:] = 0.5 - layer.decay_biases
        return super()._forward(backend)


def count_subnormals(floats):
    return np.count_nonzero((floats != 0) & (np.abs(floats) < np.finfo(np.float32).tiny))


@EACH_SET
def test_a_state_that_fades_is_never_subnormal(isa):
    shapes = [((0, 0), 16, 32)]
    tokens = tokens_of(10) + [0] * 6
    model = Fading(CpuBackend("none", 1, isa), shapes)
    snapshot = model.snapshot_blocks()
    model.run(model.chunk(tokens, 0, StateBlocks([], model.own_blocks(), [(16, snapshot)])))
    assert not count_subnormals(bytes_of(model, snapshot).view(np.float32))

    # NumPy keeps them, which also shows that this thread's mode is as it was.
    reference = Fading(ReferenceBackend(), shapes)
    reference.run(reference.chunk(tokens, 0, StateBlocks([], reference.own_blocks(), [(16, snapshot)])))
    assert count_subnormals(reference.program._blocks[snapshot].view(np.float32)) > 100


def test_the_profile_counts_the_states_that_move_and_the_tokens_that_are_replayed():
    model = DeltaNet(CpuBackend("none", 1, INSTRUCTION_SETS[0]), [((0, 0), 16, 32)])
    tokens = tokens_of(20)
    own = model.own_blocks()
    model.run(model.chunk(tokens[:12], 0, StateBlocks([], own), drafted=2))
    labels = model.program.start_timing()
    model.run(model.chunk(tokens, 12, StateBlocks(own, own, [(16, model.snapshot_blocks())]), num_replayed=2))
    _, _, _, num_bytes, macs, _ = model.program.timings()[labels.index(("delta rule", "float32"))]
    num_values = 2 * 16 * 32
    # One read and two writes of float32, and four passes for each of ten tokens.
    assert num_bytes == 3 * 4 * num_values
    assert macs == 4 * 10 * num_values
