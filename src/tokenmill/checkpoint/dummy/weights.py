"""Random weights that make a model work as hard as real ones do.

Embeddings have a variance of 1, and what the blocks add to that does not grow with their number, so activations stay
finite at any depth. Feed-forward blocks add far more than mixers do, which average over tokens. Each token thus keeps
a direction of its own, by which routers spread tokens evenly over their experts.
"""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from tokenmill.arrays import Array
from tokenmill.checkpoint.dummy.forms import Form
from tokenmill.checkpoint.dummy.values import RandomRows, seed_of
from tokenmill.checkpoint.weights import Entry, Weights
from tokenmill.models.spec import ModelSpec
from tokenmill.stored import Stored

_EMBEDDING = "model.embed_tokens"
_BLOCK_OUTPUT = re.compile(r"\.(o_proj|out_proj|down_proj|per_layer_projection)\b")
_OUTPUT_NORM = re.compile(r"\.(post_attention_layernorm|post_feedforward_layernorm|post_per_layer_input_norm)\.")
# They also drown the embedding. A tied head that saw it would score pairs of tokens symmetrically, and a greedy
# reply would soon alternate between two, with the same experts in the processor's cache at each step.
_FEED_FORWARD_GAIN = 8
# With rates of exp(0), a delta rule's state then keeps about 90% of itself at each token.
_DECAY_BIAS = -2.5


class RandomWeights(Weights):
    """It answers to the names of Llama's tensors, with one tensor for all of a layer's experts."""

    def __init__(self, model: ModelSpec, form_of: Callable[[str], Form] = lambda _: Form("bfloat16")) -> None:
        super().__init__(Path(), [])
        self._model = model
        self._form_of = form_of
        self._rows = RandomRows()
        self._embedding_deviation = 1 / model.embedding_scale

    def __contains__(self, name: str) -> bool:
        return name.endswith(("embed_tokens.weight", "experts.gate_proj.weight", ".per_expert_scale"))

    def numbers(self, name: str, *shape: int) -> Array:
        generator = np.random.default_rng(seed_of(name))
        if name.endswith(("conv.weight", "conv1d.weight")):
            return generator.standard_normal(shape, np.float32) / math.sqrt(shape[-1])
        if name == "model.norm.weight":
            # Without random signs, a tied head would favour the token that went in.
            signs = generator.choice(np.array([-1, 1], np.float32), shape)
            return np.asarray(signs * self._final_norm_size() - self._model.norm_offset)
        return np.full(shape, self._constant(name), np.float32)

    def _constant(self, name: str) -> float:
        if name.endswith("dt_bias"):
            return _DECAY_BIAS
        if name.endswith(("bias", "sinks", "A_log")):
            return 0
        if "norm" not in name or name.endswith("linear_attn.norm.weight"):
            return 1
        if self._model.output_norms and _OUTPUT_NORM.search(name):
            return self._block_deviation(name) - self._model.norm_offset
        return 1 - self._model.norm_offset

    def _block_deviation(self, name: str) -> float:
        is_feed_forward = "down_proj" in name or "feedforward" in name
        gain = _FEED_FORWARD_GAIN if is_feed_forward else 1
        return gain / math.sqrt(2 * self._model.num_layers)

    def _final_norm_size(self) -> float:
        """For logits of variance 1."""
        size = 1 / self._model.logit_scale
        if self._model.tie_word_embeddings:
            size /= self._embedding_deviation * math.sqrt(self._model.hidden_size)
        return size

    def _stored(self, name: str, *shape: int) -> Stored:
        module = name.removesuffix(".weight")
        form = self._form_of(module)
        return Stored(
            name=module,
            rows=math.prod(shape[:-1]),
            columns=shape[-1],
            scheme=form.scheme,
            read=self._rows.reader(module, shape[-1], form.scheme, self._deviation(module, shape[-1])),
            origin=form.origin,
        )

    def _deviation(self, module: str, columns: int) -> float:
        if module == _EMBEDDING:
            return self._embedding_deviation
        if _BLOCK_OUTPUT.search(module):
            return self._block_deviation(module) / math.sqrt(columns)
        return 1 / math.sqrt(columns)


class RandomWeightsLike(RandomWeights):
    """With the tensors and types that a GGUF file's header declares, since a mix chooses a type for each tensor."""

    def __init__(self, model: ModelSpec, declared: Weights) -> None:
        super().__init__(model)
        self.tiles_value_heads = declared.tiles_value_heads
        self._declared = declared

    def __contains__(self, name: str) -> bool:
        return name in self._declared

    def peek(self, name: str) -> Entry:
        return self._declared.peek(name)

    def matrix(self, module: str, rows: int, columns: int) -> Stored:
        return self._random(self._declared.matrix(module, rows, columns), module, module)

    def matrices(self, name: str, copies: int, rows: int, columns: int) -> list[Stored]:
        declared = self._declared.matrices(name, copies, rows, columns)
        return [self._random(each, name, f"{name} {index}") for index, each in enumerate(declared)]

    def _random(self, declared: Stored, module: str, seed_name: str) -> Stored:
        deviation = self._deviation(module, declared.columns)
        return replace(declared, read=self._rows.reader(seed_name, declared.columns, declared.scheme, deviation))
