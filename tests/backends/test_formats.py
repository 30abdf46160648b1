"""Codes and scales reach the kernels unchanged, and are multiplied exactly."""

from dataclasses import replace

import numpy as np
import pytest
from support.instruction_sets import INSTRUCTION_SETS
from support.products import assert_product, coded, mix, multiply, normal, normed, rows_of
from support.programs import linear

from tokenmill.backends.cpu import CpuBackend
from tokenmill.backends.ops import MoEWeights
from tokenmill.backends.reference import ReferenceBackend
from tokenmill.models.spec import SILU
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
def test_a_batch_that_is_unpacked_gives_the_bits_of_one_that_is_not(isa, scheme):
    """The rows are longer than what is unpacked at a time, and the tokens more than one item takes."""
    part, x = coded(scheme, 40, 2304), normal(200, 2304)

    def product(x, threads):
        backend = CpuBackend("none", threads, isa)
        matrix = backend.matrix(linear([part], [normal(40)]))
        return multiply(backend, x, lambda ops, x: ops.linear(x, matrix))

    whole = product(x, 1)
    for tokens, threads in ((1, 2), (3, 1), (5, 1), (6, 2), (7, 1), (13, 3), (50, 1), (60, 1), (63, 1)):
        assert np.array_equal(product(x[-tokens:], threads), whole[-tokens:])


@EVERY_SCHEME
@pytest.mark.parametrize("code", [0, 255])
def test_the_extreme_codes_do_not_overflow(isa, scheme, code):
    backend = CpuBackend("none", 1, isa)
    x = np.array([[1] * 256, [-1] * 256, [1, 0] * 128, [0, -1] * 128, [1, -1] * 128], np.float32)
    check_product(backend, backend.matrix(linear([coded(scheme, 32, 256, code=code)])), x)


@pytest.mark.parametrize("scheme", ["int4", "nested4"])
@pytest.mark.parametrize("code", [0, 255])
@pytest.mark.parametrize("repeats", [2, 14])
def test_a_level_plus_an_input_fits_a_byte_in_batches(isa, scheme, code, repeats):
    """AVX-512 adds each level to the input 16 columns away."""
    backend = CpuBackend("none", 1, isa)
    patterns = [[1] * 32, [-1] * 32, [1] * 16 + [-1] * 16, [-1] * 16 + [1] * 16, [1, -1] * 16]
    x = np.tile(np.array(patterns, np.float32), (repeats, 8))
    check_product(backend, backend.matrix(linear([coded(scheme, 32, 256, code=code)])), x)


@EVERY_SCHEME
def test_inputs_lose_levels_only_on_avx512_and_never_for_int8(isa, scheme):
    matrix = CpuBackend("none", 1, isa).matrix(linear([coded(scheme, 32, 256)]))
    assert matrix.first.input_levels == (120 if isa == "avx512" and scheme != "int8" else 127)


@EVERY_SCHEME
def test_threads_that_share_a_panel_give_the_same_bits(isa, scheme):
    part, x = coded(scheme, 40, 512), normal(5, 512)

    def product(x, threads):
        backend = CpuBackend("none", threads, isa)
        matrix = backend.matrix(linear([part], [normal(40)]))
        return multiply(backend, x, lambda ops, x: ops.linear(x, matrix))

    whole = product(x, 1)
    for tokens in (1, 2, 5):
        assert np.array_equal(product(x[:tokens], 9), whole[:tokens])


def test_stacked_parts_may_differ_in_scheme(isa):
    backend, x = CpuBackend("none", 2, isa), normal(9, 256)
    parts = [coded("nested4", 64, 256), coded("nested4", 32, 256, seed=1), coded("nested6", 32, 256)]
    stack, alone = backend.matrix(linear(parts)), [backend.matrix(linear([part])) for part in parts]
    expected = np.hstack([multiply(backend, x, lambda ops, x, m=matrix: ops.linear(x, m)) for matrix in alone])
    assert np.array_equal(multiply(backend, x, lambda ops, x: ops.linear(x, stack)), expected)
    assert not backend.precisions.notices()


def part_in(scheme, rows, seed):
    if scheme in SCHEMES:
        return coded(scheme, rows, 256, seed)
    return linear([(normal(rows, 256, seed=seed) / 16).astype(scheme)]).parts[0]


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


PAIRS = [("nested4", "iq4_xs"), ("iq3_s", "nested3"), ("iq2_xs", "iq1_s"), ("float16", "nvfp4"), ("int8", "float32")]


@pytest.mark.parametrize(("gate", "up"), PAIRS)
def test_a_gate_and_its_up_matrix_may_differ_in_scheme_also_in_experts(isa, gate, up):
    gate_ups = [
        linear([part_in(gate, 136, seed), part_in(up, 136, seed)], normal(2, 136, seed=seed)) for seed in range(3)
    ]
    downs = [linear([normal(256, 136, seed=seed)]) for seed in range(3)]

    def products(backend, x):
        dense = backend.gated_matrix(gate_ups[0])
        moe = MoEWeights(*backend.expert_matrices(linear([normal(3, 256)]), gate_ups, downs, SILU), 2, True)
        operations = (lambda ops, x: ops.linear(x, dense), lambda ops, x: ops.experts(x, moe))
        return [multiply(backend, x, operation) for operation in operations]

    backend, x = CpuBackend("none", 2, isa), normal(110, 256)
    whole = products(backend, x)
    assert not backend.precisions.notices()
    for actual, expected in zip(whole, products(ReferenceBackend(), x), strict=True):
        assert relative_error(actual, expected) < 0.02
    for tokens, threads in ((1, 1), (2, 3), (9, 2)):
        for actual, expected in zip(products(CpuBackend("none", threads, isa), x[:tokens]), whole, strict=True):
            assert np.array_equal(actual, expected[:tokens])


@pytest.mark.parametrize("rows", [(32, 64, 5), (48, 48, 48)], ids=["whole groups", "narrow"])
def test_a_stack_of_floats_and_codes_rounds_no_weight(isa, rows):
    parts = [part_in(*each, seed=0) for each in zip(("float16", "iq4_nl", "float32"), rows, strict=True)]
    backend = CpuBackend("none", 2, isa)
    stack = backend.matrix(linear(parts))
    # Normed and quantized, these stay as they are, so the product shows each weight.
    x = np.eye(256, dtype=np.float32)
    actual = multiply(backend, x, lambda ops, x: ops.linear(x, stack))
    np.testing.assert_allclose(actual, normed(x) @ np.concatenate([part.floats() for part in parts]).T, 1e-5)
    assert np.array_equal(multiply(backend, x[:2], lambda ops, x: ops.linear(x, stack)), actual[:2])
    assert not backend.precisions.notices()


def test_only_the_fp8_part_of_a_stack_is_rounded_again(isa):
    fp8 = replace(part_in("float32", 32, 0), origin="FP8")
    parts = [coded("int8", 32, 256), fp8, coded("nvfp4", 32, 256)]
    backend, x = CpuBackend("none", 1, isa), np.eye(256, dtype=np.float32)
    stack = backend.matrix(linear(parts))
    actual = np.split(multiply(backend, x, lambda ops, x: ops.linear(x, stack)), 3, axis=1)
    errors = [relative_error(own, normed(x) @ part.floats().T) for own, part in zip(actual, parts, strict=True)]
    assert max(errors[0], errors[2]) < 1e-6 < errors[1] < 0.01
    assert [notice.split(",")[0] for notice in backend.precisions.notices()] == [
        "Rounded again: 1 matrices from FP8 to int8"
    ]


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
