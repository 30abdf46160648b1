"""Multi-token prediction (MTP): one more decoder layer, trained with the model, that shares its embedding and head."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tokenmill.backends.ops import AnyBackend, Linear, Ops, Tensor
from tokenmill.checkpoint import Checkpoint
from tokenmill.checkpoint.dummy import Dummy
from tokenmill.checkpoint.gguf import Gguf
from tokenmill.errors import CheckpointError
from tokenmill.kv.spec import BLOCK_SIZE
from tokenmill.models.decoder import Activations
from tokenmill.models.drafters.base import (
    JoinedLinear,
    LoadableDrafterSpec,
    NextTokenNetwork,
    Target,
    given_rows,
    send_rows,
)
from tokenmill.models.families import FAMILIES, read_spec
from tokenmill.models.families.mtp import GGUF_MTP_NAMES, MtpNames
from tokenmill.models.layers import FEED_FORWARDS
from tokenmill.models.layers.attention import Attention
from tokenmill.models.layers.linear import ReplicatedLinear
from tokenmill.models.loader import Loader, known_as
from tokenmill.models.spec import FINAL_NORM, AttentionSpec, LayerSpec, MLPSpec, ModelSpec
from tokenmill.settings import Quantization
from tokenmill.sizing.model_bytes import weight_bytes
from tokenmill.sizing.parallel import GROUP, Split

# BPE numbers tokens roughly by frequency, so the first quarter has most of English and of code.
_TRIMMED_SHARE = 1 / 4


@dataclass(frozen=True, kw_only=True)
class MtpSpec(LoadableDrafterSpec):
    names: MtpNames

    def load(self, checkpoint: Checkpoint, backend: AnyBackend, target: Target) -> "Mtp":
        return Mtp(self, Loader(self.model, checkpoint.weights(), backend, Split(stages=(1,)).parts[0]), target)

    @property
    def num_trimmed_tokens(self) -> int:
        vocab_size = self.model.vocab_size
        return min(vocab_size, GROUP * max(1, int(_TRIMMED_SHARE * vocab_size / GROUP)))

    def weight_bytes(self, quantization: Quantization, stored_bytes: int) -> int:
        """For a plan, without the checkpoint. The projection and the trimmed head are held as the layer's matrices."""
        size = self.model.hidden_size
        # Those two are sized as an MLP with as many weights.
        others = MLPSpec(hidden_size=size, intermediate_size=(2 * size + self.num_trimmed_tokens) // 3)
        layers = (*self.model.layers, LayerSpec(mixer=None, feed_forward=others))
        tables = weight_bytes(replace(self.model, layers=()), quantization, stored_bytes)
        return weight_bytes(replace(self.model, layers=layers), quantization, stored_bytes) - tables

    def is_in(self, checkpoint: Checkpoint) -> bool:
        """Fine-tunes and quantized copies often keep the config's key and drop the tensors, so only those tell."""
        return checkpoint.weights().has_matrix(self.names.projection)


def read_own_mtp(checkpoint: Checkpoint, target: ModelSpec) -> MtpSpec | None:
    """The head that the model's checkpoint may have. None if its family has no such thing."""
    return mtp_spec_of(target, is_gguf=isinstance(_real(checkpoint), Gguf))


def mtp_spec_of(target: ModelSpec, is_gguf: bool = False) -> MtpSpec | None:
    names = FAMILIES[target.family].mtp_names
    layers = [layer for layer in target.layers if isinstance(layer.mixer, AttentionSpec)]
    if not names or not layers:
        return None
    if is_gguf:
        names = GGUF_MTP_NAMES
    return MtpSpec(
        name="mtp",
        model=replace(target, layers=(layers[-1],)),
        target_layers=(FINAL_NORM,),
        lag_tokens=BLOCK_SIZE,
        names=names.after(target.num_layers),
    )


def is_mtp_file(checkpoint: Checkpoint) -> bool:
    file = _real(checkpoint)
    return isinstance(file, Gguf) and file.is_mtp_head


def read_mtp_file(checkpoint: Checkpoint, target: ModelSpec) -> MtpSpec | None:
    """A GGUF file that has only the head. Its metadata describe the whole model."""
    if not is_mtp_file(checkpoint):
        return None
    own = read_spec(checkpoint.config)
    differences = [
        f"its {what} is {getattr(own, field)} and the model's is {getattr(target, field)}"
        for field, what in (
            ("family", "family"),
            ("hidden_size", "hidden size"),
            ("vocab_size", "vocabulary size"),
            ("num_layers", "number of layers"),
        )
        if getattr(own, field) != getattr(target, field)
    ]
    if differences:
        raise CheckpointError(f"The MTP head in {checkpoint.path} is another model's: {'; '.join(differences)}.")
    # The target's own layer, so that the head follows --hf-overrides and its shapes are checked against the model.
    return read_own_mtp(checkpoint, target)


def _real(checkpoint: Checkpoint) -> Checkpoint:
    return checkpoint.real if isinstance(checkpoint, Dummy) else checkpoint


class Mtp(NextTokenNetwork):
    """hidden = final_norm(layer(projection([embedding_norm(embedding), hidden_norm(hidden)])))"""

    def __init__(self, spec: MtpSpec, load: Loader, target: Target) -> None:
        names = spec.names
        [layer] = spec.model.layers
        assert isinstance(layer.mixer, AttentionSpec)
        assert layer.feed_forward is not None
        size = spec.model.hidden_size
        self._hidden_size = size
        self._decoder = target.decoder
        self.embedding_norm = load.norm(names.embedding_norm, size)
        self.hidden_norm = load.norm(names.hidden_norm, size)
        projection = Linear([load.weights.matrix(names.projection, size, 2 * size)])
        self.projection = JoinedLinear(load, projection, [size, size], name="draft projection")
        self.input_norm = load.norm(f"{names.layer}.input_layernorm", size)
        self.attention = Attention(load, layer.mixer, names.layer, target.first_free_cache_index)
        self.feed_forward_norm = load.norm(f"{names.layer}.post_attention_layernorm", size)
        self.feed_forward = FEED_FORWARDS[type(layer.feed_forward)](load, layer.feed_forward, names.layer)
        self.final_norm = load.norm(names.final_norm, size)

        self.draft_vocab_size = target.model_spec.vocab_size
        self.num_trimmed_tokens = spec.num_trimmed_tokens
        _, head = replace(load, model=target.model_spec, weights=target.checkpoint.weights()).tables()
        rows = known_as(head.select(np.arange(self.num_trimmed_tokens)))
        # Not `sensitive`, so under int4 it has four bits where the target's head keeps eight.
        self.trimmed_head = ReplicatedLinear(load, Linear([rows]), name="draft head")
        self.passes = {"store": self.store, "draft": self.draft, "trimmed": self.trimmed}

    def read_target(self, ops: Ops, hidden_states: Sequence[Tensor]) -> Tensor:
        return hidden_states[0]

    def store(self, ops: Ops) -> None:
        state = self._inputs(ops)
        self.attention.store_kv(ops, ops.add_norm(state.x, state.residual, self.input_norm), state.angles_of)

    def draft(self, ops: Ops) -> Tensor:
        return self._decoder.logits(ops, self._run_layer(ops))

    def trimmed(self, ops: Ops) -> Tensor:
        return self.trimmed_head(ops, self._run_layer(ops))

    def _inputs(self, ops: Ops) -> Activations:
        embedding = ops.norm(ops.lookup(self._decoder.embedding.weights), self.embedding_norm)
        hidden = ops.norm(given_rows(ops, self._hidden_size), self.hidden_norm)
        return Activations(ops=ops, x=self.projection(ops, [embedding, hidden]), residual=ops.zeros(self._hidden_size))

    def _run_layer(self, ops: Ops) -> Tensor:
        state = self._inputs(ops)
        state.x = self.attention(ops, ops.add_norm(state.x, state.residual, self.input_norm), state.angles_of)
        state.trim()
        x = self.feed_forward(ops, ops.add_norm(state.x, state.residual, self.feed_forward_norm), state.residual)
        hidden = ops.add_norm(x, state.residual, self.final_norm)
        send_rows(ops, hidden)
        return hidden
