import numpy as np
import pytest
from support.programs import INSTRUCTION_SETS, linear, run_forward

from tokenmill.backends.cpu import CpuBackend
from tokenmill.backends.ops import AttentionLayer, Rope
from tokenmill.backends.reference import ReferenceBackend
from tokenmill.sizing.shape import Shape

pytestmark = pytest.mark.parametrize("isa", INSTRUCTION_SETS)


def attend(
    backend,
    query_heads,
    kv_heads,
    head_size,
    length,
    *,
    chunk_size=None,
    window=None,
    norm=False,
    gain=1,
    outlier=0,
    sinks=None,
    turned=1,
):
    rng = np.random.default_rng(0)
    shape = Shape(1, 16, 16, query_heads, kv_heads, head_size, 16)
    rows = rng.standard_normal((16, shape.query_width + 2 * shape.kv_width)) * gain
    # In the channel that turns slowest, as in real models, and unseen by queries, so that scores stay ordinary.
    if outlier:
        rows[:, head_size // 2 - 1 : shape.query_width : head_size // 2] = 0
        rows[:, shape.query_width + head_size - 1] += outlier
    table = backend.matrix(linear([rows.astype(np.float32)]))
    norms = [backend.norm(rng.uniform(0.5, 1.5, head_size), 1e-6) for _ in range(2 * norm)]
    layer = AttentionLayer(
        0, head_size**-0.5, window, *norms, sinks=None if sinks is None else np.array(sinks, np.float32)
    )
    rope = Rope((10_000 ** -np.linspace(0, 1, int(head_size * turned) // 2)).astype(np.float32), 1.1)

    def forward(ops):
        return ops.select_logit_rows(ops.attention(ops.embed(table), ops.rope_angles(rope), layer))

    return run_forward(backend, forward, shape, rng.integers(0, 16, length).tolist(), chunk_size)


SHAPES = pytest.mark.parametrize(
    ("query_heads", "kv_heads", "head_size", "length", "options"),
    [
        (1, 1, 16, 1, {}),
        (15, 5, 64, 300, {}),
        (8, 1, 128, 70, {"norm": True}),
        (7, 1, 80, 270, {"chunk_size": 33}),
        (3, 3, 96, 530, {"chunk_size": 1}),
        (2, 1, 256, 290, {"chunk_size": 100}),
        (4, 2, 32, 600, {"window": 37, "chunk_size": 150}),
        (4, 2, 32, 600, {"window": 300, "chunk_size": 1}),
        (2, 2, 16, 40, {"window": 1}),
        (4, 2, 32, 600, {"window": 100, "chunk_size": 1, "sinks": [-200, 0, 3, 200], "turned": 0.75}),
        (2, 1, 16, 300, {"sinks": [1, 5], "turned": 0}),
    ],
)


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
