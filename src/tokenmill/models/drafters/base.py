"""What all drafters that read the target's hidden states or KV have in common.

Such a drafter's KV lies in the target's own blocks, as further layers. So the prefix cache, the offload tiers and KV
transfer carry it, and its passes can read the target's KV too.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.ops import AnyBackend, Forward, Linear, Ops, StageOps, Tensor
from tokenmill.checkpoint import Checkpoint
from tokenmill.models.decoder import Decoder
from tokenmill.models.layers.linear import ReplicatedLinear
from tokenmill.models.loader import Loader
from tokenmill.models.spec import DrafterSpec, ModelSpec


@dataclass(frozen=True)
class Target:
    """The model that is drafted for, once it is loaded."""

    model_spec: ModelSpec
    checkpoint: Checkpoint
    decoder: Decoder
    """Its `embedding` and `head` may be shared, and `model.layers[i].mixer.layer` says where a layer's KV lies."""

    @property
    def first_free_cache_index(self) -> int:
        """For the drafter's own attention layers."""
        return self.model_spec.num_layers


class DraftNetwork(ABC):
    """A drafter's weights and forward passes."""

    passes: Mapping[str, Forward]
    """Each becomes a program on the target's cache. It gets hidden states by `given_rows`, and gives by `send_rows`."""

    @abstractmethod
    def read_target(self, ops: Ops, hidden_states: Sequence[Tensor]) -> Tensor | None:
        """Runs within the target's pass, on one tensor for each of the spec's `target_layers`.

        It may store KV. What it returns goes to the host, for the drafter's `observe`.
        """


class NextTokenNetwork(DraftNetwork):
    """At position p, it takes the hidden state of token p with token p + 1, and predicts token p + 2.

    `read_target` returns every token's hidden state. Its passes are:

    - `store`, which only stores KV;
    - `draft`, which also gives logits, and sends its logit rows' hidden states for the next depth;
    - perhaps `trimmed`, which is `draft` with logits for only the first `num_trimmed_tokens`.
    """

    draft_vocab_size: int
    token_ids: NDArray[np.int64] | None = None
    """The target's id for each of `draft`'s logits, if those differ."""
    num_trimmed_tokens: int = 0


@dataclass(frozen=True, kw_only=True)
class LoadableDrafterSpec(DrafterSpec, ABC):
    @abstractmethod
    def load(self, checkpoint: Checkpoint, backend: AnyBackend, target: Target) -> DraftNetwork:
        """Also runs with a backend that only counts, which checks every name and shape."""


class JoinedLinear:
    """The product of a matrix with several inputs side by side, as a sum over its runs of columns."""

    def __init__(self, load: Loader, linear: Linear, widths: Sequence[int], *, name: str) -> None:
        self._pieces = []
        first = 0
        for width in widths:
            parts = [part.cut(range(first, first + width)) for part in linear.parts]
            biases = () if first else linear.biases
            self._pieces.append(ReplicatedLinear(load, Linear(parts, biases), name=name))
            first += width

    def __call__(self, ops: Ops, inputs: Sequence[Tensor]) -> Tensor:
        total, *others = (piece(ops, x) for piece, x in zip(self._pieces, inputs, strict=True))
        for other in others:
            total = ops.add(total, other)
        return total


def given_rows(ops: Ops, width: int) -> Tensor:
    """The hidden states that the host gave as the chunks' `embeddings`. Look tokens up with `lookup`, not `embed`."""
    return ops.image_features(0, width)


def send_rows(ops: Ops, x: Tensor) -> None:
    """For `Program.sent`. `x` has a row for each token, or for each logit row."""
    cast(StageOps, ops).send(0, x)
