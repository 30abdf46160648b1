"""Multiplies by one matrix on a backend, and checks the result."""

import numpy as np

from support.programs import linear, run_forward
from tokenmill.backends.cpu import CpuBackend
from tokenmill.backends.ops import MoEWeights
from tokenmill.models.spec import Activation
from tokenmill.stored import E4M3, SCHEMES, Coded, Stored

EPSILON = 1e-6
HADAMARD = np.array([[(-1) ** (row & column).bit_count() for column in range(32)] for row in range(32)])


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def rows_of(backend, matrix, count):
    """The weights as the kernels hold them."""
    plain = CpuBackend("none", 1, backend.instruction_set)
    tokens = list(range(count))
    rows = run_forward(plain, lambda ops: ops.select_logit_rows(ops.embed(matrix)), tokens, whole=False)
    return rows.astype(np.float64)


def multiply(backend, x, operation):
    plain = CpuBackend("none", 1, backend.instruction_set) if isinstance(backend, CpuBackend) else backend
    table = plain.matrix(linear([x]))
    norm = backend.norm(np.ones(x.shape[1]), EPSILON)

    def forward(ops):
        zeros = ops.select_logit_rows(ops.zeros(x.shape[1]))
        return operation(ops, ops.add_norm(ops.select_logit_rows(ops.embed(table)), zeros, norm))

    return run_forward(backend, forward, list(range(len(x))), whole=False)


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
        scales = np.reshape(matrix.first.column_scales, (-1, 32))
        x, weights = x * scales, weights / scales
    if quantization == "int8":
        x, weights = x @ HADAMARD, weights @ HADAMARD / 32
    error = 1e-5 * np.abs(x).max(-1, keepdims=True) * np.ones(32)
    if quantization != "none":
        pairs = x[..., ::2] + x[..., 1::2] if backend.instruction_set == "avx2" else x
        step = np.maximum(np.abs(np.concatenate([x, pairs], axis=-1)).max(-1, keepdims=True), 1e-30)
        step /= matrix.first.input_levels
        error += step * (np.abs(x / step % 1 - 0.5) < 1e-3)
        x = np.round(x / step) * step
    slack = np.einsum("tgc,ogc->to", error, np.abs(weights)) + 1e-6
    assert (np.abs(actual - (np.einsum("tgc,ogc->to", x, weights) + bias)) <= slack).all()


HALF, POWER, FP8, FLOAT = "half", "power", "fp8", "float"
# Each field's columns, or None for a whole row, and what it holds.
FIELDS = {
    **dict.fromkeys(("int4", "int5", "int8"), ((32, HALF),)),
    **dict.fromkeys(("int4_offset", "int5_offset"), ((32, HALF), (32, HALF))),
    "int4_zero": ((32, HALF), (32, range(16))),
    "int4_zero128": ((128, HALF), (128, range(16))),
    **dict.fromkeys(("nested4", "nested5"), ((32, range(64)), (32, range(64)), (256, HALF), (256, HALF))),
    "nested6": ((16, range(-128, 128)), (256, HALF)),
    "mxfp4": ((32, POWER),),
    "nested2": ((16, range(16)), (16, range(16)), (256, HALF), (256, HALF)),
    "nested3": ((16, range(-32, 32)), (256, HALF)),
    "nvfp4": ((16, FP8), (None, FLOAT)),
    "iq4_nl": ((32, HALF),),
    "iq4_xs": ((32, range(-32, 32)), (256, HALF)),
    **dict.fromkeys(("iq3_s", "iq3_xxs", "iq2_xxs", "iq1_s"), ((32, range(16)), (256, HALF))),
    **dict.fromkeys(("iq2_s", "iq2_xs", "iq1_m"), ((16, range(16)), (256, HALF))),
}


def coded(scheme, rows, columns, seed=0, code=None):
    rng = np.random.default_rng(seed)
    num_codes = 256 if SCHEMES[scheme].codebook else 1 << SCHEMES[scheme].bits
    codes = rng.integers(0, num_codes, (rows, columns), np.uint8)
    codes[:] = codes if code is None else code % num_codes
    values = {HALF: (normal(999) / 500).astype(np.float16), POWER: 2.0 ** np.arange(-30, -3)}
    values |= {FP8: E4M3[:127], FLOAT: normal(999) / 5000}
    fields = [rng.choice(values.get(kind, kind), (rows, columns // (span or columns))) for span, kind in FIELDS[scheme]]

    def read(at):
        return Coded(scheme, codes[at], tuple(field[at] for field in fields))

    return Stored("tensor", rows, columns, scheme, read, scheme.upper())


def mix(backend, x, normalized):
    width, count = x.shape[1], 7
    gate_ups = [linear(normal(2, 40, width, seed=seed) / 8, normal(2, 40, seed=seed)) for seed in range(count)]
    downs = [linear([normal(width, 40, seed=seed)], [normal(width, seed=seed)]) for seed in range(count)]
    scores = linear([normal(count, width, seed=9) / 8], [normal(count, seed=8)])
    matrices = backend.expert_matrices(scores, gate_ups, downs, Activation(1.702, 0.1, 1.5, 1))
    return multiply(backend, x, lambda ops, x: ops.experts(x, MoEWeights(*matrices, 3, normalized)))
