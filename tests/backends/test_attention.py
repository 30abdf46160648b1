import numpy as np
import pytest
from support.attention import SHAPES, attend, self_attention
from support.composed import ROPE, attention_layer, tokens_of
from support.instruction_sets import INSTRUCTION_SETS
from support.products import normal
from support.programs import linear, run_forward

from tokenmill.backends.cpu import CpuBackend
from tokenmill.backends.reference import ReferenceBackend
from tokenmill.backends.step import Chunk, Sampling
from tokenmill.models.rope import Rope
from tokenmill.sizing.limits import Limits

pytestmark = pytest.mark.parametrize("isa", INSTRUCTION_SETS)


@SHAPES
def test_attention_matches_the_reference(isa, query_heads, kv_heads, head_size, length, options):
    arguments = (query_heads, kv_heads, head_size, length)
    actual = attend(CpuBackend("none", 2, isa), *arguments, **options)
    # A key on the border between two halves may round either way, which moves it by one part in 1,000.
    np.testing.assert_allclose(actual, attend(ReferenceBackend(), *arguments, **options), atol=3e-3)


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@SHAPES
def test_an_int8_cache_stays_close_to_the_reference(isa, query_heads, kv_heads, head_size, length, options):
    arguments = (query_heads, kv_heads, head_size, length)
    actual = attend(CpuBackend("none", 2, isa, "int8"), *arguments, **options)
    # Rounding to 127 levels of about 2.7 sigma adds 0.6% of noise to values, and as much again through scores.
    assert 1e-3 < relative_error(actual, attend(ReferenceBackend(), *arguments, **options)) < 0.012


def test_one_huge_channel_does_not_ruin_int8_keys(isa):
    actual = attend(CpuBackend("none", 2, isa, "int8"), 2, 1, 64, 100, outlier=60)
    # A scale set by the outlier itself would give 60 / 127 / sqrt(12) = 14% of noise in scores.
    assert relative_error(actual, attend(ReferenceBackend(), 2, 1, 64, 100, outlier=60)) < 0.04


@pytest.mark.parametrize("gain", [0, 1e-30, 15_000])
def test_an_int8_cache_stays_finite(isa, gain):
    assert np.isfinite(attend(CpuBackend("none", 2, isa, "int8"), 4, 2, 64, 40, gain=gain)).all()


def test_huge_scores_stay_finite_and_pick_the_best_key(isa):
    actual = attend(CpuBackend("none", 2, isa), 4, 2, 64, 300, gain=3000)
    expected = attend(ReferenceBackend(), 4, 2, 64, 300, gain=3000)
    assert np.isfinite(actual).all()
    assert np.isclose(actual, expected, atol=1).mean() > 0.99


@pytest.mark.parametrize("window", [None, 100])
@pytest.mark.parametrize(("threads", "chunk_size"), [(1, 1), (2, 1), (2, 7), (3, 250), (64, 300)])
@pytest.mark.parametrize("kv", ["float16", "int8"])
def test_bits_do_not_depend_on_chunks_or_threads(isa, window, threads, chunk_size, kv):
    whole = attend(CpuBackend("none", 1, isa, kv), 6, 2, 64, 600, window=window)
    parts = attend(CpuBackend("none", threads, isa, kv), 6, 2, 64, 600, window=window, chunk_size=chunk_size)
    assert np.array_equal(parts, whole)


def attend_to_rows(backend, queries, keys, values):
    """One head with no rotation. Token t has row t of each."""
    length, head_size = queries.shape
    table = backend.lookup_table(linear([np.hstack([queries, keys, values]).astype(np.float32)]))
    layer = attention_layer(0, 1, 1, head_size)
    rope = Rope(np.zeros(0, np.float32))

    def forward(ops):
        return ops.select_logit_rows(self_attention(ops, ops.lookup(table), rope, layer))

    # One token a chunk, since a longer one would score its own tokens, whose ids exceed the output's width.
    return run_forward(backend, forward, list(range(length)), whole=False)


@pytest.mark.parametrize("head_size", [16, 64, 512])
@pytest.mark.parametrize("value", [65504, -1, 2**-20])
def test_the_largest_sums_do_not_overflow(isa, head_size, value):
    """Every other key is parallel to the query or opposed to it, and every value is at its largest."""
    queries = np.full((300, head_size), 4.0)
    keys = np.where(np.arange(300)[:, None] % 2, -queries, queries)
    values = keys / 4 * value
    actual = attend_to_rows(CpuBackend("none", 1, isa), queries, keys, values)
    # Each of a span's 128 equal weights is about 2^15 / 128, and all may round the same way.
    np.testing.assert_allclose(actual, value, rtol=0.5 * 128 / 2**15 + 1e-4)


@pytest.mark.parametrize("head_size", [16, 128, 512])
def test_tokens_of_very_different_sizes_each_keep_their_precision(isa, head_size):
    """As a real model's first token does, with a key that every query favours and a value near zero."""
    queries, keys, values = (normal(300, head_size, seed=seed) for seed in range(3))
    queries[:, 0] = 4
    keys[0, 0] = 3 * head_size**0.5
    values[0] *= 1e-3
    values[1::7] *= 100
    keys[2::5] *= 1e-3
    actual = attend_to_rows(CpuBackend("none", 1, isa), queries, keys, values)
    keys, values = (each.astype(np.float16).astype(np.float64) for each in (keys, values))
    weights = np.tril(np.exp(queries @ keys.T * head_size**-0.5))
    expected = weights @ values / weights.sum(axis=1, keepdims=True)
    errors = np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)
    # A weight is rounded by 0.3 / 2^15 of their sum. The 256 errors of a span make 1.4e-4 of it, and the sum is up to
    # sqrt(256) times the output, whose terms cancel.
    through_weights = 1.4e-4 * 16
    # The first key's elements are rounded by 0.3 / 2^15 of its largest, and a query's are about 1. That moves its
    # score, and so every other token's share. This allows four standard deviations.
    through_scores = 4 * keys[0, 0] * 0.3 / 2**15
    assert errors.max() < through_weights + through_scores


@pytest.mark.parametrize("kv", ["float16", "int8"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_query_that_is_not_finite_spoils_its_own_row_alone(isa, kv, value):
    queries, keys, values = (normal(270, 32, seed=seed) for seed in range(3))
    queries[[3, 260], 20] = value
    actual = attend_to_rows(CpuBackend("none", 1, isa, kv), queries, keys, values)
    assert np.flatnonzero(~np.isfinite(actual).all(axis=1)).tolist() == [3, 260]


def test_a_query_of_zeros_takes_the_mean(isa):
    values = normal(40, 32)
    actual = attend_to_rows(CpuBackend("none", 1, isa), np.zeros((40, 32)), normal(40, 32, seed=1), values)
    np.testing.assert_allclose(actual, values.cumsum(axis=0) / np.arange(1, 41)[:, None], atol=3e-3)


@pytest.mark.parametrize("kv", ["float16", "int8"])
@pytest.mark.parametrize("byte", [0x7F, 0x80, 0xFF])
def test_what_a_block_held_before_changes_no_bit(isa, kv, byte):
    backend = CpuBackend("none", 1, isa, kv)
    layer = attention_layer(0, 3, 1, 32, window=20)
    table = backend.matrix(linear([normal(16, layer.qkv_width)]))

    def forward(ops):
        return ops.select_logit_rows(self_attention(ops, ops.embed(table), ROPE, layer))

    program = backend.compile(forward, Limits(48, 1, 48, 48, 3))

    def run():
        program.run([Chunk(0, tokens_of(37), 37, 0, 37, 37, [2, 0, 1], Sampling(temperature=0))])
        return program.logits()

    expected = run()
    for block in range(3):
        program.cache.write(block, np.full(program.cache.block_bytes, byte, np.uint8))
    assert np.array_equal(run(), expected)
