"""The plainest NumPy that computes a model. It is the oracle for every kernel, and far too slow to serve."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tokenmill.arrays import Array, to_float32
from tokenmill.backends.cache_map import CacheMap
from tokenmill.backends.ops import EncoderBackend, Forward, Linear, UngatedActivation
from tokenmill.backends.reference.program import ReferenceMatrix, ReferenceNorm, ReferenceProgram
from tokenmill.backends.tracing import together
from tokenmill.models.spec import SILU, Activation
from tokenmill.sizing.limits import Limits


class ReferenceBackend(EncoderBackend[ReferenceMatrix, ReferenceNorm]):
    def matrix(self, weights: Linear, name: str = "", sensitive: bool = False) -> ReferenceMatrix:
        return _stacked([weights])

    def gated_matrix(self, gate_up: Linear, activation: Activation = SILU, name: str = "") -> ReferenceMatrix:
        return replace(_stacked([gate_up]), activation=activation)

    def activated_matrix(self, weights: Linear, activation: UngatedActivation, name: str = "") -> ReferenceMatrix:
        return replace(_stacked([weights]), activation=activation)

    def expert_matrices(
        self, router: Linear, gate_ups: Sequence[Linear], downs: Sequence[Linear], activation: Activation
    ) -> tuple[ReferenceMatrix, ReferenceMatrix, ReferenceMatrix]:
        return _stacked([router]), replace(_stacked(gate_ups), activation=activation), _stacked(downs)

    def norm(self, weight: Array, epsilon: float) -> ReferenceNorm:
        return ReferenceNorm(to_float32(weight), epsilon)

    def layer_norm(self, weight: Array, bias: Array, epsilon: float) -> ReferenceNorm:
        return ReferenceNorm(to_float32(weight), epsilon, to_float32(bias))

    def compile(self, forward: Forward, limits: Limits) -> ReferenceProgram:
        return self.compile_together([forward], limits)[0]

    def compile_together(self, forwards: Sequence[Forward], limits: Limits) -> list[ReferenceProgram]:
        """Programs that share one cache."""
        cache_map = CacheMap(together(forwards), limits)
        blocks = np.zeros((cache_map.num_blocks, cache_map.block_bytes), np.uint8)
        return [ReferenceProgram(forward, cache_map, blocks) for forward in forwards]


def _stacked(copies: Sequence[Linear]) -> ReferenceMatrix:
    weights = [np.concatenate([part.floats() for part in copy.parts]) for copy in copies]
    biases = [np.concatenate(list(map(to_float32, copy.biases))) for copy in copies if copy.biases]
    return ReferenceMatrix(weights, biases)
