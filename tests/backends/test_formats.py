"""Codes and scales reach the kernels unchanged, and are multiplied exactly."""

import numpy as np
import pytest
from support.instruction_sets import INSTRUCTION_SETS
from support.products import assert_product, coded, mix, multiply, normal, rows_of
from support.programs import linear

from tokenmill.backends.cpu import CpuBackend
from tokenmill.backends.reference import ReferenceBackend
from tokenmill.stored import SCHEMES, Coded, Stored

pytestmark = pytest.mark.parametrize("isa", INSTRUCTION_SETS)

EVERY_SCHEME = pytest.mark.parametrize("scheme", SCHEMES)


def check_product(backend, matrix, x):
    assert_product(multiply(backend, x, lambda ops, x: ops.linear(x, matrix)), x, backend, matrix, "stored")


@EVERY_SCHEME
def test_weights_are_held_exactly_and_multiplied_alike_in_any_batch(isa, scheme):
    backend, parts = CpuBackend("none", 2, isa), [coded(scheme, 5, 512), coded(scheme, 70, 512, seed=1)]
    matrix, x = backend.matrix(linear(parts)), normal(15, 512)
    assert not backend.precisions.notices()
    assert np.array_equal(rows_of(backend, matrix, 75), np.concatenate([part.floats() for part in parts]))
    check_product(backend, matrix, x)
    whole = multiply(backend, x, lambda ops, x: ops.linear(x, matrix))
    for tokens in (1, 2, 4):
        assert np.array_equal(multiply(backend, x[:tokens], lambda ops, x: ops.linear(x, matrix)), whole[:tokens])


@EVERY_SCHEME
@pytest.mark.parametrize("code", [0, 255])
def test_the_extreme_codes_do_not_overflow(isa, scheme, code):
    backend = CpuBackend("none", 1, isa)
    x = np.array([[1] * 256, [-1] * 256, [1, 0] * 128, [0, -1] * 128, [1, -1] * 128], np.float32)
    check_product(backend, backend.matrix(linear([coded(scheme, 32, 256, code=code)])), x)


def test_stacked_parts_may_differ_in_scheme(isa):
    backend, x = CpuBackend("none", 2, isa), normal(9, 256)
    parts = [coded("nested4", 64, 256), coded("nested4", 32, 256, seed=1), coded("nested6", 32, 256)]
    stack, alone = backend.matrix(linear(parts)), [backend.matrix(linear([part])) for part in parts]
    expected = np.hstack([multiply(backend, x, lambda ops, x, m=matrix: ops.linear(x, m)) for matrix in alone])
    assert np.array_equal(multiply(backend, x, lambda ops, x: ops.linear(x, stack)), expected)
    assert not backend.precisions.notices()


def test_rounding_again_is_reported(isa):
    backend = CpuBackend("int4", 1, isa)
    backend.gated_matrix(linear([coded("int4", 32, 64), coded("int5", 32, 64)]))
    assert [notice.split(",")[0] for notice in backend.precisions.notices()] == [
        f"Rounded again: 1 matrices from {origin} to int4" for origin in ("INT4", "INT5")
    ]


@pytest.mark.parametrize(
    ("fields", "fault"),
    [((np.ones((32, 1)),), "do not match"), ((), "do not match"), ((np.full((32, 2), np.nan),), "finite")],
)
def test_scales_that_are_wrong_are_refused(isa, fields, fault):
    part = Stored("", 32, 64, "int4", lambda _: Coded("int4", np.zeros((32, 64), np.uint8), fields))
    with pytest.raises(ValueError, match=fault):
        CpuBackend("none", 1, isa).matrix(linear([part]))


@pytest.mark.parametrize(("quantization", "tolerance"), [("none", 1e-5), ("int8", 0.03), ("int4", 0.25)])
@pytest.mark.parametrize("normalized", [True, False])
def test_experts_match_the_reference_and_give_the_same_bits_in_any_batch(isa, quantization, tolerance, normalized):
    x = normal(250, 264)
    actual, expected = mix(CpuBackend(quantization, 2, isa), x, normalized), mix(ReferenceBackend(), x, normalized)
    assert np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected)
    for tokens, threads in ((1, 2), (3, 1), (13, 5)):
        assert np.array_equal(mix(CpuBackend(quantization, threads, isa), x[-tokens:], normalized), actual[-tokens:])
