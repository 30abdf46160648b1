"""Calibrated rounding of single matrices, on inputs whose structure is known."""

import contextlib
from dataclasses import replace

import numpy as np
import pytest
from support.products import normal, rows_of
from support.programs import linear

from tokenmill.backends.cpu import CpuBackend, instruction_sets
from tokenmill.backends.cpu.calibration import Calibration
from tokenmill.backends.cpu.rounding import Rounder
from tokenmill.backends.ops import Linear, MoEWeights
from tokenmill.kv.layout import CacheConfig
from tokenmill.models.spec import SILU

ISA = instruction_sets()[0]
# Not a whole number of groups, or of the kernels' tiles.
COLUMNS = 300
WEIGHTS = normal(70, COLUMNS, seed=9)


def in_layer(name, *parts):
    return Linear([replace(part, modules=(f"model.layers.0.{name}",)) for part in linear(parts).parts])


def calibrate(backend, x, build):
    """`build` takes a backend, and returns its matrices and a function that applies them. `x` is the text."""
    backend.packer.calibrates = True
    matrices, _ = build(backend)
    calibration = Calibration(backend, [range(len(x))], lambda _: contextlib.nullcontext())
    _, apply = build(calibration)
    table = CpuBackend("none", 1, backend.instruction_set).matrix(linear([x]))
    calibration.run(lambda ops: apply(ops, ops.embed(table)), CacheConfig(), lambda _: None)
    assert not backend.packer.deferred
    return matrices


def calibrated(x, weights=WEIGHTS, isa=ISA, threads=1):
    def build(backend):
        matrix = backend.matrix(in_layer("proj", weights))
        return matrix, lambda ops, x: ops.linear(x, matrix)

    backend = CpuBackend("int4", threads, isa)
    return rows_of(backend, calibrate(backend, x, build), len(weights))


def rounded_to_nearest(weights=WEIGHTS):
    backend = CpuBackend("int4", 1, ISA)
    return rows_of(backend, backend.matrix(linear([weights])), len(weights))


def loss(rounded, x, weights=WEIGHTS):
    return np.square(x @ (rounded - weights).T).mean()


def correlated(count, seed):
    return normal(count, 12, seed=seed) @ normal(12, COLUMNS, seed=100) + normal(count, COLUMNS, seed=seed + 1)


def with_large_columns(count, seed):
    return normal(count, COLUMNS, seed=seed) * np.where(np.arange(COLUMNS) % 50 == 7, 30, 1).astype(np.float32)


@pytest.mark.parametrize("isa", instruction_sets())
@pytest.mark.parametrize("inputs", [correlated, with_large_columns])
def test_errors_cancel_on_new_inputs_of_the_same_kind(isa, inputs):
    """In both kinds, over 90% of the inputs' energy lies in a few directions."""
    unseen = inputs(500, seed=5)
    assert loss(calibrated(inputs(2100, seed=1), isa=isa), unseen) < loss(rounded_to_nearest(), unseen) / 4


def test_one_huge_token_does_not_hide_the_others():
    x = correlated(2100, seed=1)
    x[0, ::9] = 3e4
    unseen = correlated(500, seed=5)
    assert loss(calibrated(x), unseen) < loss(rounded_to_nearest(), unseen) / 3


@pytest.mark.parametrize(
    "x",
    [
        np.zeros((2100, COLUMNS), np.float32),
        normal(2100, COLUMNS),
        normal(1, COLUMNS),
        normal(1, COLUMNS).repeat(2100, 0),
    ],
    ids=["zeros", "noise", "one token", "one token repeated"],
)
def test_a_text_that_tells_little_does_little_harm(x):
    unseen = normal(500, COLUMNS, seed=5)
    assert loss(calibrated(x), unseen) < 2 * loss(rounded_to_nearest(), unseen)


def test_zero_weights_stay_zero():
    weights = WEIGHTS.copy()
    weights[3] = 0
    weights[:, 32:64] = 0
    rounded = calibrated(correlated(2100, seed=1), weights)
    assert np.isfinite(rounded).all()
    assert not rounded[3].any()


def test_threads_do_not_change_a_weight():
    x = correlated(2100, seed=1)
    assert np.array_equal(calibrated(x, threads=1), calibrated(x, threads=5))


def test_each_expert_is_rounded_for_its_own_tokens_and_an_unused_one_for_any(monkeypatch):
    x = normal(600, 64)
    x[:, 0] = 1
    router = np.zeros((3, 64), np.float32)
    router[0, 1] = 1
    router[1, 0] = -99
    router[2, 0] = 0.5
    downs = [normal(64, 96, seed=expert) for expert in range(3)]

    def build(backend):
        gate_ups = [in_layer("gate_up", normal(96, 64, seed=7), normal(96, 64, seed=8))] * 3
        matrices = backend.expert_matrices(linear([router]), gate_ups, [in_layer("down", each) for each in downs], SILU)
        return matrices[2], lambda ops, x: ops.experts(x, MoEWeights(*matrices, active=1, normalized=True))

    seen = []
    round_each = Rounder.round_each
    monkeypatch.setattr(Rounder, "round_each", lambda *arguments: (seen.append(arguments[-1]), round_each(*arguments)))
    backend = CpuBackend("int4", 1, ISA)
    down = calibrate(backend, x, build)
    num_first = int((x[:, 1] >= 0.5).sum())
    assert seen == [[range(num_first), range(num_first, num_first), range(num_first, 600)]]

    # A lookup reads the first copy, so the unused expert's memory is viewed as a matrix of its own.
    [(_, memory, basis)] = [each for each in backend.packer.attached if each[0] is down.first]
    alone = backend.matrix(linear([downs[1]]))
    alone.first.attach(np.split(memory, 3)[1], basis)
    error = np.square(rows_of(backend, alone, 64) - downs[1]).mean()
    assert error < 1.1 * np.square(rounded_to_nearest(downs[1]) - downs[1]).mean()
