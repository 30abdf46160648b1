import numpy as np
import pytest
from support.programs import INSTRUCTION_SETS, run_forward

from tokenmill.arrays import BFLOAT16, to_float32
from tokenmill.backends.cpu import CpuBackend
from tokenmill.sizing.shape import Shape

pytestmark = pytest.mark.parametrize("isa", INSTRUCTION_SETS)

NO_ATTENTION = Shape(1, 16, 16, 1, 1, 16, 16)
EPSILON = 1e-6
HADAMARD = np.array([[(-1) ** (row & column).bit_count() for column in range(32)] for row in range(32)])


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def rows_of(backend, matrix, count):
    """The weights as the kernels hold them."""
    plain = CpuBackend("none", 1, backend.instruction_set)
    tokens = list(range(count))
    rows = run_forward(plain, lambda ops: ops.select_logit_rows(ops.embed(matrix)), NO_ATTENTION, tokens, whole=False)
    return rows.astype(np.float64)


def multiply(backend, x, operation):
    table = CpuBackend("none", 1, backend.instruction_set).matrix([x])
    norm = backend.norm(np.ones(x.shape[1]), EPSILON)

    def forward(ops):
        zeros = ops.select_logit_rows(ops.zeros(x.shape[1]))
        return operation(ops, ops.add_norm(ops.select_logit_rows(ops.embed(table)), zeros, norm))

    return run_forward(backend, forward, NO_ATTENTION, list(range(len(x))), whole=False)


def normed(x):
    x = x.astype(np.float64)
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + EPSILON)


def group_range(x):
    """The largest magnitude in each value's group of 32."""
    return np.abs(in_groups(x)).max(-1).repeat(32, axis=1)[:, : x.shape[1]]


def in_groups(x):
    return np.pad(x, [(0, 0), (0, -x.shape[1] % 32)]).reshape(len(x), -1, 32)


def assert_product(actual, x, backend, matrix, quantization, bias=0):
    """Exact up to float32 rounding, and up to activations that lie on the border between two levels."""
    x, weights = in_groups(normed(x)), in_groups(rows_of(backend, matrix, matrix.outputs))
    if quantization != "none":
        scales = np.reshape(matrix.column_scales, (-1, 32))
        x, weights = x * scales, weights / scales
    if quantization == "int8":
        x, weights = x @ HADAMARD, weights @ HADAMARD / 32
    error = 1e-5 * np.abs(x).max(-1, keepdims=True) * np.ones(32)
    if quantization != "none":
        pairs = x[..., ::2] + x[..., 1::2] if backend.instruction_set == "avx2" else x
        step = np.maximum(np.abs(np.concatenate([x, pairs], axis=-1)).max(-1, keepdims=True), 1e-30) / 127
        error += step * (np.abs(x / step % 1 - 0.5) < 1e-3)
        x = np.round(x / step) * step
    slack = np.einsum("tgc,ogc->to", error, np.abs(weights)) + 1e-6
    assert (np.abs(actual - (np.einsum("tgc,ogc->to", x, weights) + bias)) <= slack).all()


@pytest.mark.parametrize("quantization", ["int4", "int8", "none"])
@pytest.mark.parametrize(
    ("tokens", "outputs", "inputs"),
    [
        (1, 32, 32),
        (1, 1031, 70),
        (4, 777, 40),
        (2, 33, 31),
        (3, 7, 100),
        (5, 96, 64),
        (7, 65, 224),
        (13, 250, 1000),
        (101, 130, 97),
        (197, 200, 40),
    ],
)
def test_product_is_exact_for_the_stored_weights(isa, quantization, tokens, outputs, inputs):
    backend = CpuBackend(quantization, 2, isa)
    x, weights, bias = normal(tokens, inputs), normal(outputs, inputs, seed=1), normal(outputs, seed=2)
    matrix = backend.matrix([weights[:3], weights[3:]], [bias[:3], bias[3:]])
    actual = multiply(backend, x, lambda ops, x: ops.linear(x, matrix))
    assert_product(actual, x, backend, matrix, quantization, bias)


@pytest.mark.parametrize("quantization", ["int4", "int8"])
@pytest.mark.parametrize("tokens", [1, 4, 10, 40])
def test_extreme_values_do_not_overflow(isa, quantization, tokens):
    backend = CpuBackend(quantization, 1, isa)
    signs = np.array([[1] * 256, [-1] * 256, [1, -1] * 128, [-1, -1, 1, 1] * 64], np.float32)
    outlier = normal(1, 256) * np.where(np.arange(256) == 40, 1e6, 1e-3).astype(np.float32)
    # These rotate into the patterns above.
    signs = np.concatenate([signs, (in_groups(signs) @ HADAMARD / 32).reshape(4, 256).astype(np.float32)])
    x = np.tile(np.concatenate([signs * 6e4, outlier, np.zeros((1, 256), np.float32)]).clip(-6e4, 6e4), (4, 1))[:tokens]
    matrix = backend.matrix([np.concatenate([signs * 100, normal(24, 256)])])
    actual = multiply(backend, x, lambda ops, x: ops.linear(x, matrix))
    assert_product(actual, x, backend, matrix, quantization)


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16, np.float32])
def test_unquantized_weights_are_kept_exactly(isa, dtype):
    backend = CpuBackend("none", 1, isa)
    values = normal(37, 45) * np.logspace(-7, 3, 45, dtype=np.float32)
    stored = values.view(np.uint16)[:, 1::2].copy().view(dtype) if dtype is BFLOAT16 else values.astype(dtype)
    matrix, weights = backend.matrix([stored]), to_float32(stored)
    assert np.array_equal(rows_of(backend, matrix, 37), weights.astype(np.float64))
    x = normal(5, 45)
    assert_product(multiply(backend, x, lambda ops, x: ops.linear(x, matrix)), x, backend, matrix, "none")


@pytest.mark.parametrize(("quantization", "levels"), [("int8", 127), ("int4", 8)])
def test_quantized_weights_are_as_close_as_plain_rounding(isa, quantization, levels):
    backend = CpuBackend(quantization, 1, isa)
    weights = normal(64, 256)
    step = group_range(weights) / levels
    plain = np.round(weights / step).clip(-levels, levels - (levels == 8)) * step
    error = rows_of(backend, backend.matrix([weights]), 64) - weights
    assert (error**2).mean() <= 1.05 * ((plain - weights) ** 2).mean()


def test_a_head_with_49155_outputs(isa):
    backend, x, weights = CpuBackend("int8", 2, isa), normal(2, 64), normal(49_155, 64, seed=1)
    matrix = backend.matrix([weights])
    np.testing.assert_allclose(
        multiply(backend, x, lambda ops, x: ops.linear(x, matrix)), normed(x) @ weights.T, atol=0.5
    )


def test_int8_keeps_the_neighbours_of_an_outlying_activation(isa):
    backend, x, weights = CpuBackend("int8", 1, isa), normal(20, 64), normal(64, 64, seed=1)
    x[:, ::32] = 30
    matrix = backend.matrix([weights])
    stored, step = rows_of(backend, matrix, 64), group_range(normed(x)) / 127
    plain, expected = np.round(normed(x) / step) * step @ stored.T, normed(x) @ stored.T
    actual = multiply(backend, x, lambda ops, x: ops.linear(x, matrix))
    assert np.linalg.norm(actual - expected) < 0.6 * np.linalg.norm(plain - expected)


def test_int4_keeps_columns_with_small_weights(isa):
    backend, weights = CpuBackend("int4", 1, isa), normal(200, 64)
    weights[:, 5] /= 16
    error = rows_of(backend, backend.matrix([weights]), 200) - weights
    assert np.linalg.norm(error[:, 5]) < 0.3 * np.linalg.norm(weights[:, 5])


@pytest.mark.parametrize(("quantization", "tolerance"), [("none", 1e-5), ("int8", 0.03), ("int4", 0.25)])
@pytest.mark.parametrize(("tokens", "width", "inner"), [(1, 64, 96), (3, 40, 1100), (9, 50, 77), (120, 128, 33)])
def test_gated_mlp_matches_the_formula(isa, quantization, tolerance, tokens, width, inner):
    backend = CpuBackend(quantization, 2, isa)
    x, gate, up, down = normal(tokens, width), *normal(2, inner, width, seed=1) / 8, normal(width, inner, seed=2)
    biases = normal(2, inner, seed=3)
    gate_up, packed_down = backend.gated_matrix([gate, up], list(biases)), backend.matrix([down])
    actual = multiply(backend, x, lambda ops, x: ops.gated_mlp(x, gate_up, packed_down))
    opened = normed(x) @ gate.T + biases[0]
    expected = (opened / (1 + np.exp(-opened)) * (normed(x) @ up.T + biases[1])) @ down.T
    assert np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected)


@pytest.mark.parametrize("quantization", ["none", "int8"])
def test_a_gate_that_is_wide_open_or_shut_does_not_overflow(isa, quantization):
    backend, gates = CpuBackend(quantization, 1, isa), np.tile([6e4, -6e4, 200, -200], 8)
    gate_up = backend.gated_matrix(np.zeros((2, 32, 32), np.float32), [gates, np.ones(32)])
    down = backend.matrix([np.eye(32, dtype=np.float32)])
    actual = multiply(backend, normal(3, 32), lambda ops, x: ops.gated_mlp(x, gate_up, down))
    assert np.abs(actual - np.maximum(gates, 0)).max() <= (600 if quantization == "int8" else 1e-2)


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e9])
def test_a_weight_that_cannot_be_held_is_refused(isa, value):
    weights = normal(40, 40)
    weights[39, 39] = value
    with pytest.raises(ValueError, match="finite"):
        CpuBackend("int8", 2, isa).matrix([weights])
