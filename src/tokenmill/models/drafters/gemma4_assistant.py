"""Gemma 4's assistant: a few narrow Gemma 4 layers that have only queries, and read the target's KV."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.ops import AnyBackend, Linear, Ops, Tensor
from tokenmill.checkpoint import Checkpoint
from tokenmill.errors import SettingsError
from tokenmill.json_config import Config
from tokenmill.models.decoder import Activations, DecoderLayer, update_before
from tokenmill.models.drafters.base import DraftNetwork, LoadableDrafterSpec, Target, given_rows, send_rows
from tokenmill.models.drafters.configs import Comparison
from tokenmill.models.drafters.parts import check_all_read, open_drafter, read_linear, read_token_ids
from tokenmill.models.families.base import SLIDING_ATTENTION
from tokenmill.models.families.gemma4 import Gemma4, Gemma4Unified
from tokenmill.models.layers.attention import Attention
from tokenmill.models.layers.linear import ReplicatedLinear
from tokenmill.models.loader import Loader
from tokenmill.models.rope import Rope
from tokenmill.models.spec import FINAL_NORM, AttentionSpec, LayerSpec, ModelSpec

_NAME = "gemma4_assistant"
_DEFAULT_BACKBONE_SIZES = {"gemma4_assistant": 1536, "gemma4_unified_assistant": 3840}


@dataclass(frozen=True, kw_only=True)
class Gemma4AssistantSpec(LoadableDrafterSpec):
    """Each layer's `kv_source_layer` is a layer of the target."""

    num_centroids: int = 0
    """If not 0, the head's tokens are in this many equal clusters, and only those of the best clusters are scored."""
    num_active_centroids: int = 0

    def load(self, checkpoint: Checkpoint, backend: AnyBackend, target: Target) -> "Gemma4Assistant":
        return Gemma4Assistant(self, open_drafter(checkpoint, self.model, backend), target)


def read_gemma4_assistant(config: Config, target: ModelSpec) -> Gemma4AssistantSpec:
    model_type = config.text("model_type")
    if model_type not in _DEFAULT_BACKBONE_SIZES:
        raise config.fault("model_type", f"is {model_type!r}; supported: {', '.join(_DEFAULT_BACKBONE_SIZES)}")
    comparison = Comparison(config)
    if target.family not in (Gemma4.model_type, Gemma4Unified.model_type):
        comparison.add(f"the drafter reads the KV of a Gemma 4, and the model is a {target.family}")
        comparison.check()

    family = _family_of(config)
    model = family.spec()
    backbone_size = config.count("backbone_hidden_size", _DEFAULT_BACKBONE_SIZES[model_type])
    comparison.equal("the target's hidden size", backbone_size, target.hidden_size)
    comparison.equal("the vocabulary's size", model.vocab_size, target.vocab_size)
    layers = []
    for layer, layer_type in zip(model.layers, family.layer_types, strict=True):
        layers.append(_reading_target(layer, layer_type, target, comparison))
    comparison.check()

    num_centroids, num_active_centroids = _read_clusters(config, model.vocab_size)
    model = replace(
        model,
        family=_NAME,
        layers=tuple(layers),
        max_model_len=target.max_model_len,
        tie_word_embeddings=config.flag("tie_word_embeddings", True),
        # Its input is a projection.
        embedding_scale=1,
    )
    return Gemma4AssistantSpec(
        name=_NAME,
        model=model,
        target_layers=(FINAL_NORM,),
        needs_every_row=False,
        num_centroids=num_centroids,
        num_active_centroids=num_active_centroids,
    )


def _family_of(config: Config) -> Gemma4:
    text_config = config.section("text_config")
    for key in ("hidden_size_per_layer_input", "enable_moe_block", "use_double_wide_mlp"):
        if text_config.values.get(key):
            raise text_config.fault(key, "is set, and an assistant has no such part")
    # Its layers share the target's KV, which `_reading_target` arranges.
    text_config = text_config.under({"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0})
    family_class = Gemma4Unified if "unified" in config.text("model_type") else Gemma4
    family = family_class(text_config)
    family.check()
    return family


def _reading_target(layer: LayerSpec, layer_type: str, target: ModelSpec, comparison: Comparison) -> LayerSpec:
    """It reads the target's last layer of its type that has KV."""
    own = layer.mixer
    assert isinstance(own, AttentionSpec)
    is_sliding = layer_type == SLIDING_ATTENTION
    sources = [
        index
        for index, each in enumerate(target.attentions)
        if each.kv_source_layer is None and bool(each.sliding_window) == is_sliding
    ]
    if not sources:
        comparison.add(f"the drafter reads a {layer_type} layer, and the model has none")
        return layer

    source = target.attentions[sources[-1]]
    comparison.equal(f"the number of KV heads for {layer_type}", own.num_kv_heads, source.num_kv_heads)
    comparison.equal(f"the head size for {layer_type}", own.head_size, source.head_size)
    comparison.equal("the sliding window", own.sliding_window or 0, source.sliding_window or 0)
    if own.head_size == source.head_size and not np.allclose(own.rope.frequencies, source.rope.frequencies, atol=0):
        comparison.add(f"rope_parameters differ for {layer_type}")
    return replace(layer, mixer=replace(own, kv_source_layer=sources[-1], bidirectional_images=False))


def _read_clusters(config: Config, vocab_size: int) -> tuple[int, int]:
    if not config.flag("use_ordered_embeddings"):
        return 0, 0
    num_centroids = config.count("num_centroids", 2048)
    num_active = config.count("centroid_intermediate_top_k", 32)
    if vocab_size % num_centroids:
        raise config.fault("num_centroids", f"is {num_centroids}, which does not divide a vocabulary of {vocab_size}")
    if num_active > num_centroids:
        raise config.fault("centroid_intermediate_top_k", f"is {num_active}, but there are {num_centroids} centroids")
    return num_centroids, num_active


class Gemma4Assistant(DraftNetwork):
    """For every draft it attends to the target's KV as the last known token will, less that token's own.

    So the pass `layers` runs one position earlier, and is given `inputs`, with the later position's rotation. It sends
    its final norm. From that, the pass `head` gives the logits, and sends the hidden state for the next draft.
    """

    def __init__(self, spec: Gemma4AssistantSpec, load: Loader, target: Target) -> None:
        model = spec.model
        self._hidden_size = model.hidden_size
        self._target = target
        backbone_size = target.model_spec.hidden_size
        self.pre_projection = read_linear(load, "pre_projection", model.hidden_size, 2 * backbone_size)
        self.layers = [_reading_layer(load, index, target) for index in range(model.num_layers)]
        self._ropes = list(dict.fromkeys(attention.rope for attention in model.attentions))
        self._final_update = update_before(load, model.num_layers)
        self.final_norm = load.norm("model.norm", model.hidden_size)
        self.post_projection = read_linear(load, "post_projection", backbone_size, model.hidden_size)
        _, head = load.tables()
        self.head = ReplicatedLinear(load, Linear([head]), name="draft head")
        self.clusters = _Clusters(spec, load) if spec.num_centroids else None
        check_all_read(load)
        self.passes = {"layers": self.run_layers, "head": self.run_head}

    def read_target(self, ops: Ops, hidden_states: Sequence[Tensor]) -> Tensor:
        return hidden_states[0]

    def inputs(self, hidden: NDArray[np.float32], position: int) -> NDArray[np.float32]:
        """A row for `layers`: a hidden state, and then what `rope_angles` would give for each of its RoPEs."""
        parts = [hidden]
        for rope in self._ropes:
            angles = np.float32(position) * rope.frequencies
            parts += [np.cos(angles) * rope.scale, np.sin(angles) * rope.scale]
        return np.concatenate(parts, dtype=np.float32)

    def run_layers(self, ops: Ops) -> None:
        target = self._target.model_spec
        widths = [target.hidden_size, *(2 * len(rope.frequencies) for rope in self._ropes)]
        hidden, *angles = ops.split(given_rows(ops, sum(widths)), widths)
        embedding = ops.scale(ops.lookup(self._target.decoder.embedding.weights), target.embedding_scale)
        state = _GivenAngles(
            ops=ops,
            x=self.pre_projection(ops, ops.concat(embedding, hidden)),
            residual=ops.zeros(self._hidden_size),
            angles=dict(zip(self._ropes, angles, strict=True)),
        )
        for layer in self.layers:
            layer.run_mixer(ops, state)
            layer.run_feed_forward(ops, state)
        send_rows(ops, ops.add_norm(state.x, state.residual, self.final_norm, self._final_update))

    def run_head(self, ops: Ops) -> Tensor:
        x = ops.select_logit_rows(given_rows(ops, self._hidden_size))
        send_rows(ops, self.post_projection(ops, x))
        return self.head(ops, x)


@dataclass(kw_only=True)
class _GivenAngles(Activations):
    angles: dict[Rope, Tensor]

    def angles_of(self, rope: Rope) -> Tensor:
        return self.angles[rope]


def _reading_layer(load: Loader, index: int, target: Target) -> DecoderLayer:
    source_index = load.model.attentions[index].kv_source_layer
    sources = [layer for layer in target.decoder.model.layers if layer.index == source_index]
    if not sources:
        raise SettingsError(
            f"The assistant reads the KV of layer {source_index}, so that layer must be in the pipeline's last stage. "
            "Move it there with --pipeline-layers."
        )
    layer = DecoderLayer(load, index, cast(Attention, sources[0].mixer).layer.cache_index)
    attention = cast(Attention, layer.mixer)
    if attention.layer.window:
        # It runs one position earlier than the token whose window it shares.
        attention.layer = replace(attention.layer, window=attention.layer.window - 1)
    return layer


class _Clusters:
    """The tokens that a hidden state may give: those of the clusters whose centroids it scores highest."""

    def __init__(self, spec: Gemma4AssistantSpec, load: Loader) -> None:
        model = spec.model
        self._num_active = spec.num_active_centroids
        self._centroids = load.weights.matrix(
            "masked_embedding.centroids", spec.num_centroids, model.hidden_size
        ).floats()
        token_ids = read_token_ids(load, "masked_embedding.token_ordering", model.vocab_size)
        self._token_ids = token_ids.reshape(spec.num_centroids, -1)

    def allowed(self, hidden: NDArray[np.float32]) -> NDArray[np.bool_]:
        # BLAS would wake threads of its own beside the engine's.
        scores = np.einsum("ch,h->c", self._centroids, hidden)
        best = np.argpartition(scores, -self._num_active)[-self._num_active :]
        allowed = np.zeros(self._token_ids.size, np.bool_)
        allowed[self._token_ids[best]] = True
        return allowed
