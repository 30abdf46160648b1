"""The native kernels for Qwen3.5's and Gemma 4's other ops, beyond what every backend must pass."""

import numpy as np
import pytest
from support.attention import self_attention
from support.composed import ROPE, VOCAB_SIZE, attention_layer, tokens_of
from support.gates_and_images import LENGTH, run_with_images, shared_kv, table_of
from support.instruction_sets import INSTRUCTION_SETS
from support.products import normal
from support.programs import linear, run_forward

from tokenmill.backends.cpu import CpuBackend
from tokenmill.backends.step import Chunk, ImageSpan, Sampling
from tokenmill.checkpoint.packed import Tally
from tokenmill.models.rope import Rope
from tokenmill.sizing.limits import Limits

EACH_SET = pytest.mark.parametrize("isa", INSTRUCTION_SETS)
LIMITS = Limits(16, 1, 16, 16, 1)


def chunk_of(tokens, **more):
    return Chunk(0, tokens, len(tokens), 0, len(tokens), 1, [0], Sampling(temperature=0), **more)


@EACH_SET
def test_softcap_covers_a_vocabulary_that_threads_share(isa):
    backend = CpuBackend("none", 3, isa)
    logits = normal(2, 20_001) * np.geomspace(1e-3, 1e4, 20_001, dtype=np.float32)
    table = backend.lookup_table(linear([logits]))
    actual = run_forward(backend, lambda ops: ops.softcap(ops.select_logit_rows(ops.lookup(table)), 30), [0, 1])
    # A few units in the last place of the cap.
    np.testing.assert_allclose(actual, 30 * np.tanh(logits.astype(np.float64) / 30), atol=1e-5, rtol=0)


@EACH_SET
@pytest.mark.parametrize(
    ("operation", "value"),
    [
        (lambda ops, x: ops.softcap(x, 30), np.inf),
        (lambda ops, x: ops.softcap(x, 30), np.nan),
        (lambda ops, x: ops.sigmoid_gate(ops.zeros(32), x), np.nan),
    ],
)
def test_a_cap_or_a_gate_does_not_hide_a_value_that_is_not_finite(isa, operation, value):
    backend = CpuBackend("none", 1, isa)
    rows = normal(2, 32)
    rows[1, 20] = value
    table = backend.lookup_table(linear([rows]))
    program = backend.compile(lambda ops: ops.select_logit_rows(operation(ops, ops.lookup(table))), LIMITS)
    assert [program.run([chunk_of([token])])[0][0] >= 0 for token in (0, 1)] == [True, False]


@EACH_SET
@pytest.mark.parametrize("window", [None, 40])
def test_images_have_the_same_bits_in_any_chunks_on_any_threads(isa, window):
    def seeing_rows(threads, ends):
        backend = CpuBackend("none", threads, isa)
        layer = attention_layer(0, 4, 2, 32, bidirectional_images=True, window=window)
        table = table_of(backend, layer.qkv_width)
        rope = Rope(ROPE.frequencies, axes=(0, 1, 2, 0, 1, 2, 0, 1))

        def forward(ops):
            return ops.select_logit_rows(self_attention(ops, ops.embed(table), rope, layer))

        # In each step, up to six rows of the other request come first.
        is_seeing = []
        for count in np.diff([0, *ends]):
            is_seeing += [False] * min(count, 6) + [True] * count
        return run_with_images(backend, forward, ends)[is_seeing]

    np.testing.assert_array_equal(seeing_rows(7, [2, 15, 189, 271, 272, LENGTH]), seeing_rows(1, [LENGTH]))


@EACH_SET
def test_logit_rows_alone_have_the_bits_that_they_have_among_all_rows(isa):
    expected = shared_kv(CpuBackend("none", 1, isa), logit_rows=11, logit_rows_only=False)
    actual = shared_kv(CpuBackend("none", 5, isa), logit_rows=11, logit_rows_only=True)
    np.testing.assert_array_equal(actual, expected)


def test_a_table_that_is_only_looked_up_takes_no_packed_memory():
    tally = Tally()
    backend = CpuBackend("int8", 1, INSTRUCTION_SETS[0], memory=tally)
    rows = normal(VOCAB_SIZE, 40)
    table = backend.lookup_table(linear([rows]))
    tokens = tokens_of(5)
    np.testing.assert_array_equal(
        run_forward(backend, lambda ops: ops.select_logit_rows(ops.lookup(table)), tokens), rows[tokens]
    )
    assert tally.used == 0


@pytest.mark.parametrize(
    ("chunk", "message"),
    [
        (chunk_of([VOCAB_SIZE]), "outside the vocabulary"),
        (chunk_of([-1]), "outside the vocabulary"),
        (chunk_of([0], embeddings=[(0, bytes(4 * 63))], embedding_width=63), "narrower"),
        (chunk_of([0], embeddings=[(0, bytes(4 * 32))]), "narrower"),
        (chunk_of([0], embeddings=[(0, bytes(4 * 128))], embedding_width=64), "do not fit"),
        (chunk_of([0] * 9, images=[ImageSpan(2, 4), ImageSpan(5, 2)]), "overlap"),
    ],
)
def test_inputs_that_do_not_fit_are_refused(chunk, message):
    backend = CpuBackend("none", 1, INSTRUCTION_SETS[0])
    table = backend.lookup_table(linear([normal(VOCAB_SIZE, 32)]))
    program = backend.compile(
        lambda ops: ops.select_logit_rows(ops.add(ops.lookup(table), ops.image_features(32, 32))), LIMITS
    )
    with pytest.raises(ValueError, match=message):
        program.run([chunk])
