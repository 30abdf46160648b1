"""Gemma 4's per-layer embeddings: each layer gets a few values of its own for each token, and gates them in last.

Ranks share the table by tokens. The projections are narrow, so each rank runs them whole, with no all-reduce, and
they are `sensitive`: int4 would save about 1% of a model's bytes, and add its error to the residual in every layer.
"""

import math
from typing import cast

from tokenmill.backends.ops import UNGATED_GELU_TANH, Linear, Ops, ParallelOps, Tensor, Update
from tokenmill.models.layers.linear import ReplicatedLinear, shard_outputs
from tokenmill.models.loader import Loader, blaming, known_as

_TABLE = "model.embed_tokens_per_layer"


class PerLayerEmbedding:
    """(table[token] * sqrt(size) + norm(projection(embedding))) / sqrt(2), for each of this stage's layers."""

    def __init__(self, load: Loader) -> None:
        model = load.model
        self._size = model.per_layer_embedding_size
        self._layers = load.part.layers
        width = model.num_layers * self._size
        own_columns = range(self._layers.start * self._size, self._layers.stop * self._size)

        self._own_tokens = load.part.share(model.vocab_size)
        self._is_sharded = load.part.split.tp_size > 1
        table = known_as(load.weights.matrix(_TABLE, model.vocab_size, width), _TABLE)
        if len(own_columns) < width:
            table = table.cut(own_columns)
        own_table = shard_outputs(Linear([table]), [self._own_tokens])
        with blaming([own_table]):
            self.table = load.backend.lookup_table(own_table, "per-layer table")

        projection = load.linear("model", {"per_layer_model_projection": width}, model.hidden_size, bias=False)
        own_projection = shard_outputs(projection, [own_columns])
        self.projection = ReplicatedLinear(load, own_projection, name="per-layer inputs", sensitive=True)
        self.norm = load.norm("model.per_layer_projection_norm", self._size, scale=1 / math.sqrt(2))

    def __call__(self, ops: Ops, embedding: Tensor) -> dict[int, Tensor]:
        """Each layer's input, by the layer's index.

        `embedding` is not yet scaled by sqrt(hidden_size), which the projection would only divide out again.
        """
        projected = ops.norm(self.projection(ops, embedding), self.norm)
        inputs = ops.add(projected, ops.scale(self._lookup(ops), math.sqrt(self._size / 2)))
        return dict(zip(self._layers, ops.split(inputs, [self._size] * len(self._layers)), strict=True))

    def _lookup(self, ops: Ops) -> Tensor:
        if self._is_sharded:
            return cast(ParallelOps, ops).lookup_shard(self.table, self._own_tokens.start)
        return ops.lookup(self.table)


class PerLayerGate:
    """A layer's third block, after the feed-forward one."""

    def __init__(self, load: Loader, layer: str) -> None:
        hidden_size = load.model.hidden_size
        size = load.model.per_layer_embedding_size
        self.feed_forward_update = Update(norm=load.norm(f"{layer}.post_feedforward_layernorm", hidden_size))
        gate = load.linear(layer, {"per_layer_input_gate": size}, hidden_size, bias=False)
        self.gate = ReplicatedLinear(load, gate, name="per-layer gate", sensitive=True)
        projection = load.linear(layer, {"per_layer_projection": hidden_size}, size, bias=False)
        self.projection = ReplicatedLinear(load, projection, name="per-layer output", sensitive=True)

    def __call__(self, ops: Ops, x: Tensor, residual: Tensor, per_layer_input: Tensor) -> Tensor:
        # Unlike the other blocks, it reads the residual with no norm.
        x = ops.add_norm(x, residual, None, self.feed_forward_update)
        gate = ops.activate(self.gate(ops, x), UNGATED_GELU_TANH)
        return self.projection(ops, ops.multiply(gate, per_layer_input))
