"""The pre-norm decoder that the families share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tokenmill.arrays import Array, to_float32
from tokenmill.backends.ops import AttentionLayer, Backend, Matrix, Norm, Ops, Rope, Tensor
from tokenmill.checkpoint.weights import Weights
from tokenmill.errors import CheckpointError
from tokenmill.sizing.shape import Shape

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"


@dataclass(frozen=True)
class Architecture:
    shape: Shape
    context: int
    rope: Rope
    norm_epsilon: float
    tied: bool
    windows: tuple[int | None, ...]
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False


def stores_one_table(weights: Weights) -> bool:
    return not all(f"{table}.weight" in weights for table in (EMBEDDING, HEAD))


@dataclass(frozen=True)
class _Loader:
    """Hands a module's tensors from the checkpoint to the backend."""

    architecture: Architecture
    weights: Weights
    backend: Backend

    def norm(self, module: str, width: int) -> Norm:
        return self.backend.norm(self._vector(f"{module}.weight", width), self.architecture.norm_epsilon)

    def matrix(self, name: str, outputs: dict[str, int], inputs: int, bias: bool, gated: bool = False) -> Matrix:
        parts = [self.weights.read(f"{module}.weight", rows, inputs) for module, rows in outputs.items()]
        biases = [self._vector(f"{module}.bias", rows) for module, rows in outputs.items() if bias]
        pack = self.backend.gated_matrix if gated else self.backend.matrix
        return _packed(" or ".join(outputs), pack, parts, biases, name=name)

    def tables(self) -> tuple[Matrix, Matrix]:
        """The embedding and the head. A stored head that differs is a real one, whatever the config says."""
        shape, tied = self.architecture.shape, self.architecture.tied
        modules = [module for module in (EMBEDDING, HEAD) if not tied or f"{module}.weight" in self.weights]
        tables, previous = [], None
        for module in modules or [EMBEDDING]:
            table = self.weights.read(f"{module}.weight", shape.vocabulary, shape.hidden)
            if previous is None or not np.array_equal(table.view(np.uint16), previous.view(np.uint16)):
                tables.append(_packed(module, self.backend.matrix, [table], name="head", sensitive=True))
            previous = table
        return tables[0], tables[-1]

    def _vector(self, name: str, width: int) -> Array:
        vector = to_float32(self.weights.read(name, width))
        if not np.isfinite(vector).all():
            raise CheckpointError(f"Tensor {name} is damaged: a value is not a finite number.")
        return vector


def _packed(module: str, pack: Callable[..., Matrix], *arguments: Any, **options: Any) -> Matrix:
    try:
        return pack(*arguments, **options)
    except ValueError as error:
        raise CheckpointError(f"Tensor {module} is damaged: {error}.") from None


class Attention:
    def __init__(self, load: _Loader, prefix: str, index: int) -> None:
        model = load.architecture
        shape = model.shape
        widths = {"q": shape.query_width, "k": shape.kv_width, "v": shape.kv_width}
        self.qkv = load.matrix(
            "qkv", {f"{prefix}.{x}_proj": n for x, n in widths.items()}, shape.hidden, model.qkv_bias
        )
        self.output = load.matrix("output", {f"{prefix}.o_proj": shape.hidden}, shape.query_width, model.output_bias)
        norms = [load.norm(f"{prefix}.{x}_norm", shape.head_size) for x in "qk" if model.qk_norm]
        self.layer = AttentionLayer(index, shape.head_size**-0.5, model.windows[index], *norms)

    def __call__(self, ops: Ops, x: Tensor, angles: Tensor) -> Tensor:
        return ops.linear(ops.attention(ops.linear(x, self.qkv), angles, self.layer), self.output)


class Mlp:
    def __init__(self, load: _Loader, prefix: str) -> None:
        shape, bias = load.architecture.shape, load.architecture.mlp_bias
        gate_up = {f"{prefix}.{x}_proj": shape.intermediate for x in ("gate", "up")}
        self.gate_up = load.matrix("gate and up", gate_up, shape.hidden, bias, gated=True)
        self.down = load.matrix("down", {f"{prefix}.down_proj": shape.hidden}, shape.intermediate, bias)

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.gated_mlp(x, self.gate_up, self.down)


class Layer:
    def __init__(self, load: _Loader, index: int) -> None:
        prefix, hidden = f"model.layers.{index}", load.architecture.shape.hidden
        self.attention_norm = load.norm(f"{prefix}.input_layernorm", hidden)
        self.attention = Attention(load, f"{prefix}.self_attn", index)
        self.mlp_norm = load.norm(f"{prefix}.post_attention_layernorm", hidden)
        self.mlp = Mlp(load, f"{prefix}.mlp")

    def __call__(self, ops: Ops, x: Tensor, residual: Tensor, angles: Tensor) -> Tensor:
        return self.feed_forward(ops, self.attend(ops, x, residual, angles), residual)

    def attend(self, ops: Ops, x: Tensor, residual: Tensor, angles: Tensor) -> Tensor:
        return self.attention(ops, ops.add_norm(x, residual, self.attention_norm), angles)

    def feed_forward(self, ops: Ops, x: Tensor, residual: Tensor) -> Tensor:
        return self.mlp(ops, ops.add_norm(x, residual, self.mlp_norm))


class Decoder:
    def __init__(self, architecture: Architecture, weights: Weights, backend: Backend) -> None:
        load = _Loader(architecture, weights, backend)
        self.architecture = architecture
        # The tables are the largest tensors, so reading them first keeps the peak of memory low.
        self.embedding, self.head = load.tables()
        self.layers = [Layer(load, index) for index in range(architecture.shape.layers)]
        self.norm = load.norm("model.norm", architecture.shape.hidden)
        weights.check_all_read()

    def __call__(self, ops: Ops) -> Tensor:
        x, residual = ops.embed(self.embedding), ops.zeros(self.architecture.shape.hidden)
        angles = ops.rope_angles(self.architecture.rope)
        *layers, last = self.layers
        for layer in layers:
            x = layer(ops, x, residual, angles)
        # Once the last layer has stored its keys and values, only rows that give logits matter.
        x = ops.select_logit_rows(last.attend(ops, x, residual, angles))
        residual = ops.select_logit_rows(residual)
        x = last.feed_forward(ops, x, residual)
        return ops.linear(ops.add_norm(x, residual, self.norm), self.head)
