"""The seam between models and devices. Handles are opaque: a backend owns every layout."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tokenmill.arrays import Array
from tokenmill.backends.step import Draw, Step
from tokenmill.sizing.limits import Limits
from tokenmill.sizing.shape import Shape

Tensor: TypeAlias = Any
"""Activations, with one row for each token of the step."""
Matrix: TypeAlias = Any
Norm: TypeAlias = Any


@dataclass(frozen=True)
class Rope:
    frequencies: NDArray[np.float32]
    scale: float


@dataclass(frozen=True)
class AttentionLayer:
    index: int
    scale: float
    window: int | None = None
    query_norm: Norm | None = None
    key_norm: Norm | None = None


class Ops(Protocol):
    """What a forward pass may do. It must not branch on data, since a backend may record it once."""

    def embed(self, table: Matrix) -> Tensor:
        """The step's tokens, looked up in `table`."""

    def zeros(self, width: int) -> Tensor: ...

    def rope_angles(self, rope: Rope) -> Tensor:
        """The rotation for each token's position."""

    def add_norm(self, x: Tensor, residual: Tensor, norm: Norm) -> Tensor:
        """Adds `x` to `residual` in place and returns the sum's RMS norm, for `linear`. Spoils `x`."""

    def linear(self, x: Tensor, weights: Matrix) -> Tensor: ...

    def gated_mlp(self, x: Tensor, gate_up: Matrix, down: Matrix) -> Tensor:
        """down(silu(gate(x)) * up(x))."""

    def attention(self, qkv: Tensor, angles: Tensor, layer: AttentionLayer) -> Tensor:
        """Rotates, stores keys and values in the paged cache, and attends to it, for `linear`. Spoils `qkv`."""

    def select_logit_rows(self, x: Tensor) -> Tensor:
        """Only the rows whose logits the step asked for."""


Forward = Callable[[Ops], Tensor]


class BlockMemory(Protocol):
    """A KV cache's blocks as opaque bytes, which only an engine with the same fingerprint can use."""

    @property
    def block_bytes(self) -> int: ...

    def read(self, block: int, into: NDArray[np.uint8], /) -> None:
        """May be called from another thread, during a step."""

    def write(self, block: int, packed: NDArray[np.uint8], /) -> None: ...


class Program(Protocol):
    """A forward pass bound to its KV cache."""

    def run(self, step: Step) -> list[Draw]:
        """A draw for each logit row, in order. Every chunk's KV is stored before any chunk attends."""

    def logits(self) -> NDArray[np.float32]:
        """The last step's logit rows."""


class Backend(Protocol):
    def matrix(
        self, parts: Sequence[Array], biases: Sequence[Array] = (), *, name: str = "", sensitive: bool = False
    ) -> Matrix:
        """Stacks [outputs, inputs] parts, named for the profile. A `sensitive` matrix keeps at least 8 bits."""

    def gated_matrix(self, gate_up: Sequence[Array], biases: Sequence[Array] = (), *, name: str = "") -> Matrix: ...

    def norm(self, weight: Array, epsilon: float) -> Norm: ...

    def compile(self, forward: Forward, shape: Shape, limits: Limits) -> Program: ...
