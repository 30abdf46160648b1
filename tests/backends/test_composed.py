import numpy as np
import pytest
from support.composed import ComposedOpsTests, Hybrid, attention_layer, mixed_attention, small_ops, tokens_of
from support.delta_rule import DeltaRuleTests
from support.gates_and_images import GatesAndImagesTests
from support.instruction_sets import INSTRUCTION_SETS
from support.programs import linear, run_forward

from tokenmill.backends.cpu import CpuBackend
from tokenmill.backends.ops import ConvLayer
from tokenmill.backends.reference import ReferenceBackend
from tokenmill.backends.step import StateBlocks


class TestReference(ComposedOpsTests, DeltaRuleTests):
    # These compare with the reference.
    test_small_ops_match_the_reference = test_layers_differ_in_heads_and_one_reads_anothers_kv = None

    @pytest.fixture
    def backend(self):
        return ReferenceBackend()


class TestCpu(ComposedOpsTests, GatesAndImagesTests):
    @pytest.fixture(params=INSTRUCTION_SETS)
    def backend(self, request):
        return CpuBackend("none", 2, request.param)

    def assert_same(self, actual, expected):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
def test_a_tensor_is_quantized_for_each_of_its_matmuls_and_kept_whole_for_other_readers(isa):
    expected = small_ops(ReferenceBackend())
    error = np.linalg.norm(small_ops(CpuBackend("int8", 2, isa)) - expected) / np.linalg.norm(expected)
    # Each rounding to int8 adds about 0.6%, and seven lie on the way.
    assert 1e-3 < error < 0.03


@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
def test_an_int8_cache_holds_layers_whose_heads_differ(isa):
    expected = mixed_attention(ReferenceBackend())
    error = np.linalg.norm(mixed_attention(CpuBackend("none", 2, isa, "int8")) - expected) / np.linalg.norm(expected)
    # Rounding to 127 levels adds 0.6% of noise to values, and as much again through scores.
    assert 1e-3 < error < 0.012


def test_a_snapshot_is_whole_in_its_blocks_bytes():
    source, target = (Hybrid(CpuBackend("none", 1, INSTRUCTION_SETS[0])).start() for _ in range(2))
    tokens = tokens_of(20)
    snapshot = source.snapshot_blocks()
    expected = source.run(source.chunk(tokens, 0, StateBlocks([], source.own_blocks(), [(16, snapshot)])))
    own = target.own_blocks()
    copy = target.snapshot_blocks()
    packed = np.empty(source.program.cache.block_bytes, np.uint8)
    for from_block, to_block in zip(snapshot, copy, strict=True):
        source.program.cache.read(from_block, packed)
        target.program.cache.write(to_block, packed)
    np.testing.assert_array_equal(target.run(target.chunk(tokens, 16, StateBlocks(copy, own))), expected[16:])


CONV = ConvLayer(taps=np.ones((3, 48), np.float32), bias=np.ones(48, np.float32))
THREE_HEADS = attention_layer(0, 3, 1, 16)
FOUR_HEADS = attention_layer(0, 4, 1, 16)
UNGROUPED = attention_layer(0, 3, 3, 16)


@pytest.mark.parametrize(
    ("operation", "message"),
    [
        (lambda ops, x: ops.add(x, ops.zeros(32)), "shapes differ"),
        (lambda ops, x: ops.split(x, [32, 32])[0], "shapes differ"),
        (lambda ops, x: ops.split(x, [64, -16])[0], "shapes differ"),
        (lambda ops, x: ops.attend(x, FOUR_HEADS), "shapes differ"),
        (lambda ops, x: ops.rope_and_store(x, ops.zeros(16), THREE_HEADS), "shapes differ"),
        (lambda ops, x: ops.attend(ops.attend(x, THREE_HEADS), UNGROUPED), "share"),
        (lambda ops, x: ops.causal_conv(ops.causal_conv(x, CONV), CONV), "only once"),
    ],
)
def test_ops_that_do_not_fit_together_are_refused_when_recorded(operation, message):
    backend = CpuBackend("none", 1, INSTRUCTION_SETS[0])
    table = backend.matrix(linear([np.ones((4, 48), np.float32)]))
    with pytest.raises(ValueError, match=message):
        run_forward(backend, lambda ops: ops.select_logit_rows(operation(ops, ops.embed(table))), [0])
