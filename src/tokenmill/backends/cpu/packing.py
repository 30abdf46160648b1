"""Feeds a checkpoint's matrices to the native packer, a slab of rows at a time."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass
from types import ModuleType
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tokenmill.arrays import Array, to_float32, type_name
from tokenmill.backends.cpu.extensions import ExtensionPlan
from tokenmill.backends.ops import Linear
from tokenmill.models.spec import Activation
from tokenmill.sizing.parallel import GROUP
from tokenmill.stored import SCHEMES, Coded, Rows, Stored, slabs

NativeMatrix: TypeAlias = Any
"""The kernels' modules have no type stubs."""
NativeNorm: TypeAlias = Any

_NONE = np.zeros(0, np.float32)
_SAMPLED_ROWS = 512
# Evening columns out fully is worse for some models.
_SOFTENING = 0.75
_WIDEST = 8


class Memory(Protocol):
    """Where packed weights go. A model asks for the same sizes in the same order at every load."""

    @property
    def filled(self) -> bool:
        """Whether it holds them already. If not, it holds zeros."""

    def take(self, size: int) -> NDArray[np.uint8] | None:
        """None if it only counts."""

    def check(self) -> None:
        """Raises if the weights are no longer those that were loaded."""


class Scattered:
    """For a few matrices, whose total is not known beforehand."""

    filled = False

    def take(self, size: int) -> NDArray[np.uint8]:
        # From the heap, where a sanitizer sees a kernel read past the end.
        whole = np.zeros(size + 63, np.uint8)
        return whole[-whole.ctypes.data % 64 :][:size]

    def check(self) -> None:
        """Nothing outside this process can change them."""


@dataclass(frozen=True)
class Stack:
    """Native matrices that take one input, and whose outputs lie side by side."""

    segments: list[NativeMatrix]
    is_activated: bool

    @property
    def outputs(self) -> int:
        return sum(segment.outputs for segment in self.segments)

    @property
    def first(self) -> NativeMatrix:
        return self.segments[0]


@dataclass(frozen=True, eq=False, kw_only=True)
class Unfilled:
    """A native matrix that has its memory, and the weights that belong there."""

    matrix: NativeMatrix
    memory: NDArray[np.uint8]
    copies: Sequence[Linear]
    gated: bool
    as_stored: bool


@dataclass(frozen=True)
class Deferred:
    """An int4 matrix that waits for calibration."""

    weights: Unfilled
    column_scales: Array
    """Where those of its basis are kept."""


def modules_of(copies: Sequence[Linear]) -> tuple[str, ...]:
    """Names a stack, in any backend."""
    return tuple(module for part in copies[0].parts for module in part.modules)


class Packer:
    def __init__(self, kernels: ModuleType, pool: Any, memory: Memory, extension_plan: ExtensionPlan) -> None:
        self._kernels = kernels
        self.pool = pool
        self._memory = memory
        self.attached: list[tuple[NativeMatrix, NDArray[np.uint8], Any]] = []
        """Each matrix with its memory and its basis, so that it can be moved."""
        self._extension_plan = extension_plan
        self.calibrates = False
        """If set, the layers' int4 matrices are left in `deferred`, unless the memory holds them already."""
        self.deferred: dict[tuple[str, ...], Deferred] = {}
        self.num_calibrated = 0

    def pack(self, copies: Sequence[Linear], schemes: list[str], name: str, activation: Activation | None) -> Stack:
        """`schemes` has one for each part of a copy. With an `activation`, the parts are the gate and the up matrix."""
        parts = [part for copy in copies for part in copy.parts]
        is_stored = [all(copy.parts[at].scheme == scheme for copy in copies) for at, scheme in enumerate(schemes)]
        basis = None
        scales_to_calibrate = None
        if len(set(schemes)) > 1 or (schemes[0] in SCHEMES and all(is_stored)):
            basis = self._basis(parts, "stored")
        else:
            is_stored = [False] * len(schemes)
            if schemes[0] == "int4" and self.calibrates and _is_in_a_layer(copies):
                self.num_calibrated += 1
                scales_to_calibrate = self._kept_scales(parts[0].columns)
                if scales_to_calibrate is not None:
                    basis = self.calibrated_basis(scales_to_calibrate)
            elif schemes[0] in SCHEMES:
                basis = self._basis(parts, schemes[0])

        # A gate and an up matrix of one scheme share their panels.
        gated = activation is not None and len(set(schemes)) == 1
        # Each run of parts with one scheme is a native matrix.
        segments = []
        unfilled = []
        start = 0
        for (scheme, as_stored), run in itertools.groupby(zip(schemes, is_stored, strict=True)):
            end = start + len(list(run))
            own = [Linear(copy.parts[start:end], copy.biases[start:end]) for copy in copies]
            matrix = self._empty_matrix(own, scheme, name, gated)
            memory = self._memory.take(matrix.bytes)
            if memory is not None:
                matrix.attach(memory, basis)
                self.attached.append((matrix, memory, basis))
                self._give_codebook(matrix, scheme)
                if min_tokens := self._extension_plan.min_tokens(scheme):
                    matrix.extension_min_tokens = min_tokens
                if not self._memory.filled:
                    unfilled.append(
                        Unfilled(matrix=matrix, memory=memory, copies=own, gated=gated, as_stored=as_stored)
                    )
            segments.append(matrix)
            start = end

        if unfilled and scales_to_calibrate is not None:
            self.deferred[modules_of(copies)] = Deferred(unfilled[0], scales_to_calibrate)
        elif unfilled:
            self._fill_stack(unfilled)

        if activation:
            segments[0].activation = self._kernels.Activation(*astuple(activation))
            if not gated:
                up = segments.pop()
                segments[0].set_up_matrix(up)
        return Stack(segments, is_activated=activation is not None)

    def _empty_matrix(self, copies: Sequence[Linear], scheme: str, name: str, gated: bool) -> NativeMatrix:
        outputs = sum(part.rows for part in copies[0].parts)
        if gated:
            outputs //= 2
        columns = copies[0].parts[0].columns
        biases = np.concatenate([_NONE, *(to_float32(bias) for copy in copies for bias in copy.biases)])
        matrix = self._kernels.Matrix(self._kernels.Format[scheme], len(copies), outputs, columns, gated, biases)
        matrix.name = name
        return matrix

    def _give_codebook(self, matrix: NativeMatrix, scheme: str) -> None:
        codebook = SCHEMES[scheme].codebook if scheme in SCHEMES else None
        if codebook:
            matrix.set_codebook(codebook.entries.ravel().tolist(), codebook.levels.tolist())

    def _fill_stack(self, segments: list[Unfilled]) -> None:
        for segment in segments:
            for copy in range(len(segment.copies)):
                self.fill(segment, copy)

    def fill(self, weights: Unfilled, copy: int, feedback: Any = None) -> None:
        """With a native `ErrorFeedback`, it does the rounding."""
        matrix = weights.matrix
        parts = weights.copies[copy].parts
        for rows in slabs(matrix.outputs, matrix.columns):
            if weights.gated:
                pieces = [(part, rows) for part in parts]
            else:
                pieces = list(_across(parts, rows))
            sources = [self._source(part.read(own), weights.as_stored) for part, own in pieces]
            first_band = int(rows[0]) // GROUP
            if feedback:
                feedback.pack(matrix, self.pool, copy, first_band, [source[:2] for source in sources])
            else:
                matrix.pack(self.pool, copy, first_band, sources)

    def calibrated_basis(self, column_scales: Array) -> Any:
        """Scaling makes an important column large, and rotating then keeps it from setting its group's step."""
        return self._kernels.Basis(column_scales.tolist(), True, False)

    def set_basis(self, matrix: NativeMatrix, basis: Any) -> None:
        for index, (attached, memory, _) in enumerate(self.attached):
            if attached is matrix:
                matrix.attach(memory, basis)
                self.attached[index] = (matrix, memory, basis)

    def _source(self, piece: Array | Coded, as_stored: bool) -> tuple[Any, Array, list[Array]]:
        formats = self._kernels.Format
        if isinstance(piece, Coded):
            if as_stored:
                fields = [np.ascontiguousarray(to_float32(field)) for field in piece.fields]
                return formats[piece.scheme], np.ascontiguousarray(piece.codes), fields
            piece = piece.floats()
        return formats[type_name(piece)], np.ascontiguousarray(piece).view(np.uint8), []

    def _basis(self, parts: Sequence[Stored], scheme: str) -> Any:
        """Rotating spreads an outlying activation over its group. That halves int8's error, but without calibration
        adds to int4's, which instead evens out the columns so that those with small weights keep some precision.
        """
        columns = parts[0].columns
        scales = np.ones(columns + -columns % GROUP, np.float32)
        rotated = scheme == "int8"
        if rotated:
            scales /= GROUP
        if scheme == "int4":
            kept = self._kept_scales(columns)
            if kept is not None:
                scales = kept
                if not self._memory.filled:
                    scales[:columns] = (column_squares(parts) ** (_SOFTENING / 2)).clip(1 / _WIDEST, _WIDEST)
                    scales[columns:] = 1
        summed = scheme == "stored" and any(part.scheme not in ("int4", "int8") for part in parts)
        return self._kernels.Basis(scales.tolist(), rotated, summed)

    def _kept_scales(self, columns: int) -> Array | None:
        """Memory for a float for each column, in whole groups."""
        kept = self._memory.take(4 * (columns + -columns % GROUP))
        return None if kept is None else kept.view(np.float32)


def _is_in_a_layer(copies: Sequence[Linear]) -> bool:
    """The tables of the vocabulary are not. They are looked up, so no statistics of their inputs apply."""
    return any(module.startswith("model.layers.") for module in modules_of(copies))


def _across(parts: Sequence[Stored], rows: Rows) -> Iterator[tuple[Stored, Rows]]:
    """Finds a stack's rows in its parts."""
    start = 0
    for part in parts:
        own = rows[(rows >= start) & (rows < start + part.rows)] - start
        if len(own):
            yield part, own
        start += part.rows


def column_squares(parts: Sequence[Stored]) -> Array:
    """Each column's mean square in a sample of the rows, as a multiple of the average column's."""
    total = sum(part.rows for part in parts)
    sampled = _across(parts, np.arange(0, total, -(-total // _SAMPLED_ROWS) | 1))
    # The packer reports a weight that is not finite.
    with np.errstate(all="ignore"):
        squares = np.sum([np.square(part.floats(rows), dtype=float).sum(0) for part, rows in sampled], axis=0)
        return np.asarray(np.nan_to_num(squares / squares.mean(), nan=1))
