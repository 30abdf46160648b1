"""The pieces from which EAGLE-3, DFlash and Gemma 4's assistant are built."""

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.ops import AnyBackend, Linear, Ops, Tensor
from tokenmill.checkpoint import Checkpoint
from tokenmill.checkpoint.dummy import Dummy
from tokenmill.checkpoint.dummy.forms import DeclaredForms
from tokenmill.checkpoint.dummy.weights import RandomWeights
from tokenmill.checkpoint.weights import Weights
from tokenmill.errors import CheckpointError
from tokenmill.models.decoder import Activations
from tokenmill.models.drafters.base import Target
from tokenmill.models.layers.attention import Attention
from tokenmill.models.layers.linear import ReplicatedLinear
from tokenmill.models.layers.mlp import MLP
from tokenmill.models.loader import Loader
from tokenmill.models.spec import ModelSpec
from tokenmill.sizing.parallel import Split

# What only training reads.
_TRAINING_TENSORS = r"t2d|verifier_(lm_head|norm)\.weight"


def open_drafter(checkpoint: Checkpoint, model: ModelSpec, backend: AnyBackend) -> Loader:
    weights: Weights
    if isinstance(checkpoint, Dummy):
        weights = RandomWeights(model, DeclaredForms(checkpoint.config))
    else:
        weights = checkpoint.weights()
    return Loader(model, weights, backend, Split(stages=(model.num_layers,)).parts[0])


def check_all_read(load: Loader, unused: str = "") -> None:
    """A tensor with no place, unless it matches `unused`, means a variant whose drafts would be wrong."""
    load.weights.check_all_read(spare=rf"(model\.)?({_TRAINING_TENSORS}|{unused})")


def read_linear(load: Loader, module: str, outputs: int, inputs: int) -> ReplicatedLinear:
    return ReplicatedLinear(load, Linear([load.weights.matrix(module, outputs, inputs)]), name="draft projection")


def read_token_ids(load: Loader, name: str, count: int, are_offsets: bool = False) -> NDArray[np.int64]:
    """If they `are_offsets`, each is stored less its own index."""
    if isinstance(load.weights, RandomWeights):
        return np.arange(count)
    entry = load.weights.entry(name, ("I32", "I64"), count)
    token_ids = entry.map().astype(np.int64)
    if are_offsets:
        token_ids += np.arange(count)
    if token_ids.min() < 0 or token_ids.max() >= load.model.vocab_size:
        raise entry.fault(f"names a token outside the vocabulary of {load.model.vocab_size}")
    if len(np.unique(token_ids)) < count:
        raise entry.fault("names a token twice")
    return token_ids


class DraftTables:
    """A drafter's embedding and head: its own if it has them, or else the target's. Scales and a cap are its own."""

    def __init__(self, load: Loader, target: Target, draft_vocab_size: int, logit_scale: float) -> None:
        model = load.model
        self._embedding_scale = model.embedding_scale
        self._logit_scale = logit_scale
        self._logit_softcap = model.logit_softcap
        if load.weights.has_matrix("model.embed_tokens"):
            self._embedding = load.backend.lookup_table(Linear([load.embedding_table()]), "draft embedding")
        else:
            _check_can_share("embed_tokens", model, target.model_spec)
            self._embedding = target.decoder.embedding.weights

        if load.weights.has_matrix("lm_head") or draft_vocab_size < model.vocab_size:
            head = Linear([load.weights.matrix("lm_head", draft_vocab_size, model.hidden_size)])
            self._head = ReplicatedLinear(load, head, name="draft head").weights
        else:
            _check_can_share("lm_head", model, target.model_spec)
            self._head = target.decoder.head.weights

        self.token_ids: NDArray[np.int64] | None = None
        """The target's id for each logit, if those differ."""
        if draft_vocab_size < model.vocab_size or "d2t" in load.weights:
            token_ids = read_token_ids(load, "d2t", draft_vocab_size, are_offsets=True)
            if not np.array_equal(token_ids, np.arange(model.vocab_size)):
                self.token_ids = token_ids

    def embed(self, ops: Ops) -> Tensor:
        embedding = ops.lookup(self._embedding)
        if self._embedding_scale != 1:
            return ops.scale(embedding, self._embedding_scale)
        return embedding

    def logits(self, ops: Ops, x: Tensor) -> Tensor:
        if self._logit_scale != 1:
            x = ops.scale(x, self._logit_scale)
        logits = ops.linear(x, self._head)
        if self._logit_softcap:
            return ops.softcap(logits, self._logit_softcap)
        return logits


def _check_can_share(module: str, model: ModelSpec, target: ModelSpec) -> None:
    if model.hidden_size != target.hidden_size:
        raise CheckpointError(
            f"The drafter has no {module}, and cannot use the model's: "
            f"the hidden size is {model.hidden_size:,} in the drafter and {target.hidden_size:,} in the model."
        )


class DraftLayer:
    """A Llama or Qwen3 layer, with its KV after the target's. Its attention may read more than a hidden state."""

    def __init__(self, load: Loader, index: int, name: str, target: Target, input_size: int) -> None:
        size = load.model.hidden_size
        self.attention_spec = load.model.attentions[index]
        self.input_norm = load.norm(f"{name}.input_layernorm", size)
        cache_index = target.first_free_cache_index + index
        self.attention = Attention(load, self.attention_spec, name, cache_index, input_size=input_size)
        self.mlp_norm = load.norm(f"{name}.post_attention_layernorm", size)
        self.mlp = MLP(load, load.model.mlps[index], name)

    def run_mlp(self, ops: Ops, state: Activations) -> None:
        state.x = self.mlp(ops, ops.add_norm(state.x, state.residual, self.mlp_norm), state.residual)
