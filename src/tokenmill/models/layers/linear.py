"""Linear layers. Each class is one way to shard a matrix among tensor-parallel ranks, which read only their share."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from tokenmill.arrays import Array
from tokenmill.backends.ops import Linear, Ops, ParallelOps, Tensor
from tokenmill.models.loader import Loader, blaming
from tokenmill.models.spec import Activation
from tokenmill.sizing.parallel import Part
from tokenmill.stored import Coded, Rows, Stored

Runs = Sequence[range]
"""A share that is in several pieces, in their order."""


class ColumnParallelLinear:
    """Each rank reads the whole input and gives some of the outputs: for each part of the matrix, a range of them."""

    def __init__(
        self,
        load: Loader,
        linear: Linear,
        outputs: Sequence[range | Runs],
        *,
        name: str,
        gate: Activation | None = None,
        sensitive: bool = False,
    ) -> None:
        """With a `gate`, the two parts are the gate and the up matrix, and the result is their activation."""
        own = shard_outputs(linear, outputs)
        with blaming([linear]):
            if gate:
                self.weights = load.backend.gated_matrix(own, gate, name)
            else:
                self.weights = load.backend.matrix(own, name, sensitive)

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.linear(x, self.weights)


class ReplicatedLinear:
    """Every rank holds all of it, and gives all the outputs."""

    def __init__(self, load: Loader, linear: Linear, *, name: str, sensitive: bool = False) -> None:
        with blaming([linear]):
            self.weights = load.backend.matrix(linear, name, sensitive)

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.linear(x, self.weights)


class RowParallelLinear:
    """Each rank reads a range of the inputs, as a column-parallel layer gave them, and the products are summed."""

    def __init__(self, load: Loader, linear: Linear, inputs: range | Runs, *, name: str) -> None:
        self._part = load.part
        with blaming([linear]):
            self.weights = load.backend.matrix(shard_inputs(linear, inputs, load.part), name)

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return all_reduce(ops, ops.linear(x, self.weights), self._part)


class VocabParallelTable:
    """An embedding, a head, or both if they are tied. Each rank holds the rows of a range of tokens."""

    def __init__(self, load: Loader, table: Stored, *, name: str) -> None:
        split = load.part.split
        self._own_tokens = load.part.share(table.rows)
        self._tokens_by_rank = [len(part.share(table.rows)) for part in split.parts[: split.tp_size]]
        self._is_sharded = split.tp_size > 1
        own = shard_outputs(Linear([table]), [self._own_tokens])
        with blaming([own]):
            self.weights = load.backend.matrix(own, name, sensitive=True)

    def embed(self, ops: Ops) -> Tensor:
        if self._is_sharded:
            return cast(ParallelOps, ops).embed_shard(self.weights, self._own_tokens.start)
        return ops.embed(self.weights)

    def logits(self, ops: Ops, x: Tensor) -> Tensor:
        logits = ops.linear(x, self.weights)
        if self._is_sharded:
            return cast(ParallelOps, ops).all_gather(logits, self._tokens_by_rank)
        return logits


def indices_of(share: range | Runs) -> Rows:
    runs = [share] if isinstance(share, range) else share
    return np.concatenate([np.arange(run.start, run.stop) for run in runs])


def shard_outputs(linear: Linear, outputs: Sequence[range | Runs]) -> Linear:
    rows = [indices_of(share) for share in outputs]
    if all(len(own) == part.rows for part, own in zip(linear.parts, rows, strict=True)):
        return linear
    return Linear(
        parts=[part.select(own) for part, own in zip(linear.parts, rows, strict=True)],
        biases=[bias[own] for bias, own in zip(linear.biases, rows, strict=False)],
    )


def shard_inputs(linear: Linear, inputs: range | Runs, part: Part) -> Linear:
    if part.split.tp_size == 1:
        return linear
    # The ranks' products are summed, so only one has the bias.
    biases = linear.biases if part.tp_rank == 0 else ()
    if isinstance(inputs, range):
        return Linear([matrix.cut(inputs) for matrix in linear.parts], biases)
    return Linear([_cut_runs(matrix, inputs) for matrix in linear.parts], biases)


def all_reduce(ops: Ops, x: Tensor, part: Part) -> Tensor:
    if part.split.tp_size == 1:
        return x
    return cast(ParallelOps, ops).all_reduce(x)


def _cut_runs(matrix: Stored, runs: Runs) -> Stored:
    """The runs are of one length. Codes keep their scales, so no weight changes."""

    def read(rows: Rows) -> Array | Coded:
        whole = matrix.read(rows)
        if not isinstance(whole, Coded):
            return whole[:, indices_of(runs)]
        pieces = [whole.cut(run) for run in runs]
        fields = zip(*(piece.fields for piece in pieces), strict=True)
        return replace(whole, codes=np.hstack([piece.codes for piece in pieces]), fields=tuple(map(joined, fields)))

    def joined(fields: Sequence[Array]) -> Array:
        count = math.lcm(*(field.shape[1] for field in fields))
        return np.hstack([field.repeat(count // field.shape[1], axis=1) for field in fields])

    return replace(matrix, columns=sum(map(len, runs)), read=read)
