"""How the kernels divide work among NUMA nodes, and among more threads than a layer has heads."""

import itertools

import numpy as np
import pytest
from support.composed import tokens_of
from support.delta_rule import DeltaNet
from support.instruction_sets import INSTRUCTION_SETS
from support.products import mix, normal
from support.programs import linear

from tokenmill.backends.cpu import CpuBackend, load_kernels
from tokenmill.backends.step import Chunk, Sampling, StateBlocks
from tokenmill.sizing.limits import Limits

EACH_SET = pytest.mark.parametrize("isa", INSTRUCTION_SETS)


@pytest.mark.parametrize("node_threads", [[5], [1, 1], [3, 1, 4], [2] * 4])
def test_a_thread_takes_from_every_run_and_from_its_own_node_first(node_threads):
    pool = load_kernels(INSTRUCTION_SETS[0]).Pool(node_threads)
    for first, end in itertools.pairwise([0, *itertools.accumulate(node_threads)]):
        for thread in range(first, end):
            victims = pool.victims(thread)
            assert victims[0] == thread
            assert sorted(victims[: end - first]) == list(range(first, end))
            assert sorted(victims) == list(range(sum(node_threads)))


@EACH_SET
@pytest.mark.parametrize("gated", [False, True])
def test_each_node_reads_a_share_of_every_expert_in_proportion_to_its_threads(isa, gated):
    kernels = load_kernels(isa)
    matrix = kernels.Matrix(kernels.Format.int8, 2, 8 * 32, 64, gated, np.zeros(0, np.float32))
    band_bytes = matrix.bytes // 16
    ranges = [(node, first / band_bytes, end / band_bytes) for node, first, end in matrix.readers(kernels.Pool([1, 3]))]
    assert ranges == [(0, 0, 2), (1, 2, 8), (0, 8, 10), (1, 10, 16)]


@EACH_SET
@pytest.mark.parametrize("quantization", ["int4", "none"])
def test_products_have_the_same_bits_on_any_nodes(isa, quantization):
    x = normal(30, 160)
    expected = mix(CpuBackend(quantization, 1, isa), x, True)
    # Some nodes get no band of the narrower matrices.
    for node_threads, tokens in itertools.product([[2, 1], [1, 2, 1, 1]], [1, 4, 30]):
        assert np.array_equal(mix(CpuBackend(quantization, node_threads, isa), x[:tokens], True), expected[:tokens])


@EACH_SET
@pytest.mark.parametrize(("quantization", "value_size"), [("none", 48), ("int8", 128)])
def test_a_delta_rule_whose_heads_are_cut_in_parts_has_the_same_bits(isa, quantization, value_size):
    tokens = tokens_of(70)

    def run(threads):
        model = DeltaNet(CpuBackend(quantization, threads, isa), [((0, 1, 0), 32, value_size)], num_states=4)
        own = model.own_blocks()
        snapshot = model.snapshot_blocks()
        prefill = model.run(model.chunk(tokens[:66], 0, StateBlocks([], own, [(48, snapshot)]), drafted=3))
        # Beside a long chunk, a short one's heads stay whole.
        decode = model.chunk(tokens[:66], 65, StateBlocks(own, own), num_replayed=2)
        mixed = model.run(decode, model.chunk(tokens, 48, StateBlocks(snapshot, model.own_blocks())))
        drafts = model.run(model.chunk(tokens[:69], 66, StateBlocks(own, own), drafted=2))
        alone = model.run(model.chunk(tokens[:69], 68, StateBlocks(own, own), num_replayed=1))
        return np.concatenate([prefill, mixed, drafts, alone])

    expected = run(1)
    for threads in (6, 9, 24):
        np.testing.assert_array_equal(run(threads), expected)


def items_of(program, names, name):
    return program.timings()[[each for each, _ in names].index(name), -1]


@pytest.mark.parametrize(("num_heads", "num_tokens"), [(32, 1), (48, 1), (32, 8)])
def test_one_requests_delta_rule_has_work_for_128_threads(num_heads, num_tokens):
    shapes = [(tuple(head % 16 for head in range(num_heads)), 16, 128)]
    model = DeltaNet(CpuBackend("none", 128, INSTRUCTION_SETS[0]), shapes, num_states=1)
    names = model.program.start_timing()
    model.run(model.chunk(tokens_of(num_tokens), 0, StateBlocks([], model.own_blocks())))
    assert items_of(model.program, names, "delta rule") >= 128


@EACH_SET
@pytest.mark.parametrize("num_tokens", [1, 2, 4])
def test_a_decode_matmul_with_2048_outputs_has_work_for_128_threads(isa, num_tokens):
    backend = CpuBackend("int8", 128, isa)
    table = backend.matrix(linear([normal(8, 32)]))
    output = backend.matrix(linear([normal(2048, 32)]), "output")
    program = backend.compile(
        lambda ops: ops.select_logit_rows(ops.linear(ops.embed(table), output)), Limits(16, 1, 16, 1, 1)
    )
    names = program.start_timing()
    items = []
    # The first steps try each way of reading, and one of those shares panels.
    for _ in range(6):
        program.run([Chunk(0, [1] * num_tokens, num_tokens, 0, num_tokens, 1, [0], Sampling())])
        items.append(items_of(program, names, "output matmul"))
    assert max(items) >= 128


@pytest.mark.parametrize(
    ("threads", "num_tokens", "items"), [(128, 128, 128), (128, 300, 150), (128, 8, 2), (2, 64, 16)]
)
def test_rows_are_spread_over_many_threads_unless_they_are_few(threads, num_tokens, items):
    backend = CpuBackend("none", threads, INSTRUCTION_SETS[0])
    table = backend.matrix(linear([normal(8, 32)]))
    program = backend.compile(lambda ops: ops.select_logit_rows(ops.embed(table)), Limits(512, 1, 512, 1, 32))
    names = program.start_timing()
    program.run([Chunk(0, [1] * num_tokens, num_tokens, 0, num_tokens, 1, list(range(32)), Sampling())])
    assert items_of(program, names, "embed") == items
