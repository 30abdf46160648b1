import numpy as np
import pytest
from support.programs import INSTRUCTION_SETS, run_forward

from tokenmill.backends.cpu import CpuBackend
from tokenmill.backends.ops import AttentionLayer, Rope
from tokenmill.backends.reference import ReferenceBackend
from tokenmill.sizing.shape import Shape

pytestmark = pytest.mark.parametrize("isa", INSTRUCTION_SETS)


def attend(backend, query_heads, kv_heads, head_size, length, *, chunk_size=None, window=None, norm=False, gain=1):
    rng = np.random.default_rng(0)
    shape = Shape(1, 16, 16, query_heads, kv_heads, head_size, 16)
    rows = rng.standard_normal((16, shape.query_width + 2 * shape.kv_width)) * gain
    table = backend.matrix([rows.astype(np.float32)])
    norms = [backend.norm(rng.uniform(0.5, 1.5, head_size), 1e-6) for _ in range(2 * norm)]
    layer = AttentionLayer(0, head_size**-0.5, window, *norms)
    rope = Rope((10_000 ** -np.linspace(0, 1, head_size // 2)).astype(np.float32), 1.1)

    def forward(ops):
        return ops.select_logit_rows(ops.attention(ops.embed(table), ops.rope_angles(rope), layer))

    return run_forward(backend, forward, shape, rng.integers(0, 16, length).tolist(), chunk_size)


@pytest.mark.parametrize(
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
    ],
)
def test_attention_matches_the_reference(isa, query_heads, kv_heads, head_size, length, options):
    arguments = (query_heads, kv_heads, head_size, length)
    actual = attend(CpuBackend("none", 2, isa), *arguments, **options)
    # A key on the border between two halves may round either way, which moves it by one part in 1,000.
    np.testing.assert_allclose(actual, attend(ReferenceBackend(), *arguments, **options), atol=3e-3)


def test_huge_scores_stay_finite_and_pick_the_best_key(isa):
    actual = attend(CpuBackend("none", 2, isa), 4, 2, 64, 300, gain=3000)
    expected = attend(ReferenceBackend(), 4, 2, 64, 300, gain=3000)
    assert np.isfinite(actual).all()
    assert np.isclose(actual, expected, atol=1).mean() > 0.99


@pytest.mark.parametrize("window", [None, 100])
@pytest.mark.parametrize(("threads", "chunk_size"), [(1, 1), (2, 1), (2, 7), (3, 250), (64, 300)])
def test_bits_do_not_depend_on_chunks_or_threads(isa, window, threads, chunk_size):
    whole = attend(CpuBackend("none", 1, isa), 6, 2, 64, 600, window=window)
    assert np.array_equal(
        attend(CpuBackend("none", threads, isa), 6, 2, 64, 600, window=window, chunk_size=chunk_size), whole
    )
