"""Rounds one matrix to int4, given a sample of its inputs. `csrc/calibration.h` has the mathematics.

Error feedback turns a change in one last bit into other weights, so nothing here may round differently on another
processor or with another NumPy.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

from tokenmill.arrays import Array
from tokenmill.backends.cpu.packing import Deferred, Packer, column_squares
from tokenmill.sizing.parallel import GROUP

NativeBuffer: TypeAlias = Any

# The values below were chosen by KL divergence on SmolLM2, for text that it was not calibrated on.

# A token counts as if its squared norm were at most this many times the median token's.
_MAX_TOKEN_WEIGHT = 64
# Of the Hessian's low-rank part. Each direction needs enough tokens to be found, and to pay for its time.
_MAX_RANK = 128
_TOKENS_PER_DIRECTION = 32
_SUBSPACE_ITERATIONS = 1
# Added to the diagonal, since other texts have other directions: a share of each column's own mean square,
# a share of the typical column's, and this many imagined tokens that are typical in every column.
_DAMPING = 0.1
_FLOOR = 0.05
_PRIOR_TOKENS = 16
# A column is stored times diagonal^_INPUT_POWER / (its weights' mean square)^_WEIGHT_POWER. Both would be 1/4 without
# error feedback, which takes over some of the care of large inputs.
_INPUT_POWER = 0.1
_WEIGHT_POWER = 0.4
_WIDEST_RATIO = 64
# How many scales a group tries, and the levels between which they put its extreme weight. An expert sees few of the
# tokens, so beside the text's prefill, the full search would take too long.
_FULL_SEARCH = (8, 7.2, 8.8)
_SHORT_SEARCH = (4, 7.4, 8.6)
_FULL_SEARCH_TOKENS = 2048


@dataclass(frozen=True)
class Hessian:
    """The mean of x x^T over a matrix's inputs x, as diag(diagonal) + factors factors^T, in any unit."""

    diagonal: Array
    factors: Array


class Rounder:
    def __init__(self, kernels: ModuleType, packer: Packer) -> None:
        self._kernels = kernels
        self._packer = packer

    def round(self, deferred: Deferred, inputs: NativeBuffer | None, num_rows: int, tokens_per_copy: int) -> None:
        """All copies of the matrix read the same `inputs`. With no rows, every input counts alike."""
        weights = deferred.weights
        hessian = self._measure(deferred, inputs, range(num_rows), tokens_per_copy)
        feedback = self._feedback(self._choose_basis(deferred, hessian), hessian, tokens_per_copy)
        for copy in range(len(weights.copies)):
            self._packer.fill(weights, copy, feedback)

    def round_each(self, deferred: Deferred, inputs: NativeBuffer, rows_by_copy: Sequence[range]) -> None:
        """For the experts' down matrices. A column means something else in each, but they must share a basis."""
        pooled = self._measure(deferred, inputs, range(rows_by_copy[-1].stop), tokens_per_copy=0)
        basis = self._choose_basis(deferred, pooled)
        for copy, rows in enumerate(rows_by_copy):
            hessian = self._measure(deferred, inputs, rows, len(rows))
            self._packer.fill(deferred.weights, copy, self._feedback(basis, hessian, len(rows)))

    def _measure(self, deferred: Deferred, inputs: NativeBuffer | None, rows: range, tokens_per_copy: int) -> Hessian:
        width = len(deferred.column_scales)
        num_columns = deferred.weights.matrix.columns
        uniform = Hessian(diagonal=np.ones(width, np.float32), factors=np.zeros((width, 0), np.float32))
        if not rows:
            return uniform
        rank = min(_MAX_RANK, tokens_per_copy // _TOKENS_PER_DIRECTION, num_columns // 2) // GROUP * GROUP
        squares = np.empty(width, np.float32)
        factors = np.empty((width, rank), np.float32)
        self._kernels.measure_inputs(
            self._packer.pool,
            inputs,
            first_row=rows.start,
            rows=len(rows),
            cap=_MAX_TOKEN_WEIGHT,
            iterations=_SUBSPACE_ITERATIONS,
            mean_squares=squares,
            factors=factors,
        )
        # A model that gives numbers that are not finite is reported by its first step.
        if not np.isfinite(squares).all() or not squares.any():
            return uniform

        # The mean would be that of a few outliers. The bound keeps their ratio to it within a float's range.
        typical = max(np.median(squares[:num_columns]), squares.max() * 1e-7)
        squares /= typical
        factors /= np.sqrt(typical)
        explained = np.square(factors, dtype=np.float64).sum(axis=1).astype(np.float32)
        unexplained = (squares - explained).clip(0)
        floor = _FLOOR + _PRIOR_TOKENS / len(rows)
        return Hessian(diagonal=unexplained + _DAMPING * squares + floor, factors=factors)

    def _choose_basis(self, deferred: Deferred, hessian: Hessian) -> Any:
        weights = deferred.weights
        num_columns = weights.matrix.columns
        squares = _within_ratio(column_squares([part for copy in weights.copies for part in copy.parts]))
        scales = squares**_WEIGHT_POWER / hessian.diagonal[:num_columns].astype(np.float64) ** _INPUT_POWER
        # A power's last bits depend on the processor, and these are dropped. Any nearby scale is as good.
        scales = _within_ratio(scales / np.median(scales)).astype(np.float16)
        # Rotating both the inputs and the weights multiplies their product by GROUP.
        deferred.column_scales[:] = 1 / GROUP
        deferred.column_scales[:num_columns] = scales / GROUP
        basis = self._packer.calibrated_basis(deferred.column_scales)
        self._packer.set_basis(weights.matrix, basis)
        return basis

    def _feedback(self, basis: Any, hessian: Hessian, tokens_per_copy: int) -> Any:
        search = _FULL_SEARCH if tokens_per_copy >= _FULL_SEARCH_TOKENS else _SHORT_SEARCH
        return self._kernels.ErrorFeedback(basis, hessian.diagonal, hessian.factors, *search)


def _within_ratio(values: Array) -> Array:
    return values.clip(1 / _WIDEST_RATIO, _WIDEST_RATIO)
