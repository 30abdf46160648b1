"""The pre-norm decoder that the families share, or one rank's part of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import cast

from tokenmill.backends.ops import AnyBackend, Ops, StageOps, Tensor, Update
from tokenmill.checkpoint.weights import Weights
from tokenmill.errors import CheckpointError
from tokenmill.models.layers import FEED_FORWARDS, MIXERS, check_runnable
from tokenmill.models.layers.attention import Attention
from tokenmill.models.layers.linear import VocabParallelTable
from tokenmill.models.layers.per_layer_embedding import PerLayerEmbedding, PerLayerGate
from tokenmill.models.loader import Loader
from tokenmill.models.rope import Rope
from tokenmill.models.spec import FINAL_NORM, AttentionSpec, ModelSpec
from tokenmill.sizing.parallel import Part, Split

# What a pipeline's stage passes to the next.
_OUTPUT_SLOT = 0
_RESIDUAL_SLOT = 1
# Then come the hidden states that a drafter reads, in the order of their layers.
_FIRST_TAP_SLOT = 2

HiddenStateReader = Callable[[Ops, Sequence[Tensor]], Tensor | None]
"""Takes a tensor for each of a drafter's `target_layers`, and returns what is to be sent to the host."""


@dataclass(kw_only=True)
class Activations:
    """What one forward pass carries from layer to layer: a row for each token, or once trimmed, for each logit row."""

    ops: Ops
    x: Tensor
    """The last block's output, which has yet to join the residual."""
    residual: Tensor
    per_layer_inputs: dict[int, Tensor] = field(default_factory=dict)
    """By layer. These always have every token's row."""
    is_trimmed: bool = False
    tapped_layers: Sequence[int] = ()
    taps: dict[int, Tensor] = field(default_factory=dict)
    """For a drafter: the residual as it entered each of the `tapped_layers`."""
    _angles: dict[tuple[Rope, bool], Tensor] = field(default_factory=dict)

    def trim(self) -> None:
        self.x = self.ops.select_logit_rows(self.x)
        self.residual = self.ops.select_logit_rows(self.residual)
        self.is_trimmed = True

    def tap(self, layer: int) -> None:
        if layer in self.tapped_layers:
            # Adding zeros copies the residual, in the type of activations.
            self.taps[layer] = self.ops.add_norm(self.ops.scale(self.x, 0), self.residual, None)

    def kept_rows(self, whole: Tensor) -> Tensor:
        if self.is_trimmed:
            return self.ops.select_logit_rows(whole)
        return whole

    def angles_of(self, rope: Rope) -> Tensor:
        """Each rotation is computed once for all layers."""
        if (rope, False) not in self._angles:
            self._angles[rope, False] = self.ops.rope_angles(rope)
        if (rope, self.is_trimmed) not in self._angles:
            self._angles[rope, self.is_trimmed] = self.kept_rows(self._angles[rope, False])
        return self._angles[rope, self.is_trimmed]


class DecoderLayer:
    """A block's output joins the residual in the next block's norm, which one kernel fuses with the addition."""

    def __init__(self, load: Loader, index: int, cache_index: int) -> None:
        model = load.model
        spec = model.layers[index]
        name = f"model.layers.{index}"
        self.index = index
        self.input_update = update_before(load, index)
        self.mixer_norm = load.norm(f"{name}.input_layernorm", model.hidden_size)
        post_mixer_norm = load.norm(f"{name}.post_attention_layernorm", model.hidden_size)
        if model.output_norms:
            self.mixer_update = Update(norm=post_mixer_norm, scale=model.residual_scale)
            self.feed_forward_norm = load.norm(f"{name}.pre_feedforward_layernorm", model.hidden_size)
        else:
            self.mixer_update = Update(scale=model.residual_scale)
            self.feed_forward_norm = post_mixer_norm
        self.mixer = MIXERS[type(spec.mixer)](load, spec.mixer, name, cache_index)
        self.feed_forward = FEED_FORWARDS[type(spec.feed_forward)](load, spec.feed_forward, name)

        self.per_layer_gate = None
        if model.per_layer_embedding_size:
            self.per_layer_gate = PerLayerGate(load, name)
        # An image's embedding is the input's slice, and then one for each DeepStack layer.
        self.deepstack_columns = None
        if index < model.num_deepstack_layers:
            self.deepstack_columns = range((index + 1) * model.hidden_size, (index + 2) * model.hidden_size)

    def run_mixer(self, ops: Ops, state: Activations) -> None:
        x = ops.add_norm(state.x, state.residual, self.mixer_norm, self.input_update)
        state.tap(self.index)
        state.x = self.mixer(ops, x, state.angles_of)

    def run_feed_forward(self, ops: Ops, state: Activations) -> None:
        x = ops.add_norm(state.x, state.residual, self.feed_forward_norm, self.mixer_update)
        x = self.feed_forward(ops, x, state.residual)
        if self.per_layer_gate:
            x = self.per_layer_gate(ops, x, state.residual, state.kept_rows(state.per_layer_inputs[self.index]))
        if self.deepstack_columns:
            features = ops.image_features(self.deepstack_columns.start, len(self.deepstack_columns))
            x = ops.add(x, state.kept_rows(features))
        state.x = x


class BaseModel:
    """A rank's layers and the final norm, without the embedding or the head."""

    def __init__(self, load: Loader, *, norm_scale: float = 1, reuses_kv: bool = False, trims: bool = False) -> None:
        """If it `reuses_kv`, all layers take turns in one layer's place in the cache.

        If it `trims`, only logit rows go on once the last mixer that has a cache has written to it.
        """
        check_runnable(load.model)
        self.layers = [DecoderLayer(load, index, _cache_index(load, index, reuses_kv)) for index in load.part.layers]
        self._last_whole_layer = None
        if trims:
            cache_specs = load.model.cache_specs
            self._last_whole_layer = max(index for index in load.part.layers if cache_specs[index])
            for layer in self.layers:
                if layer.index > self._last_whole_layer:
                    cast(Attention, layer.mixer).take_logit_rows_only()
        if load.part.is_last:
            self._final_update = update_before(load, load.model.num_layers)
            self._final_norm = load.norm("model.norm", load.model.hidden_size, norm_scale)

    def run_layers(self, ops: Ops, state: Activations) -> None:
        for layer in self.layers:
            layer.run_mixer(ops, state)
            if layer.index == self._last_whole_layer:
                state.trim()
            layer.run_feed_forward(ops, state)

    def run_final_norm(self, ops: Ops, state: Activations) -> Tensor:
        hidden = ops.add_norm(state.x, state.residual, self._final_norm, self._final_update)
        state.tap(self.layers[-1].index + 1)
        return hidden

    def is_trimmed_at(self, layer: int) -> bool:
        """Whether only logit rows enter it."""
        return self._last_whole_layer is not None and layer > self._last_whole_layer


class Decoder:
    trims_early = True
    """Once the last mixer has written to the cache, only rows that give logits matter."""

    def __init__(self, model: ModelSpec, weights: Weights, backend: AnyBackend, part: Part | None = None) -> None:
        load = Loader(model, weights, backend, part or _whole(model))
        self._part = load.part
        self._hidden_size = model.hidden_size
        self._logit_softcap = model.logit_softcap
        # The tables are the largest tensors, so reading them first keeps the peak of memory low.
        embedding, head = load.tables()
        # Per-layer inputs come partly from the embedding, so then every stage looks that up.
        has_embedding = self._part.is_first or bool(model.per_layer_embedding_size)
        self._drafter = model.drafter if self._part.is_last else None
        self._tapped_layers = model.drafter.target_layers if model.drafter else ()
        self._received_taps = _taps_before(model, self._part.layers.start)
        self._sent_taps = _taps_before(model, self._part.layers.stop)
        self.hidden_state_reader: HiddenStateReader | None = None
        """The drafter's, which is loaded after this model."""
        if self._drafter:
            has_embedding = True
        if has_embedding:
            self.embedding = VocabParallelTable(load, embedding, name="head")
        if self._part.is_last:
            is_loaded = head is embedding and has_embedding
            self.head = self.embedding if is_loaded else VocabParallelTable(load, head, name="head")
        self.per_layer_embedding = None
        if model.per_layer_embedding_size:
            self.per_layer_embedding = PerLayerEmbedding(load)
        trims = self._part.is_last and self.trims_early and not _is_tapped_to_the_end(model)
        self.model = BaseModel(load, norm_scale=model.logit_scale, trims=trims)
        _check_all_read(load)

    def __call__(self, ops: Ops) -> Tensor | None:
        state = self._inputs(ops)
        state.tapped_layers = self._tapped_layers
        self.model.run_layers(ops, state)
        if not self._part.is_last:
            stage = cast(StageOps, ops)
            stage.send(_OUTPUT_SLOT, state.x)
            stage.send(_RESIDUAL_SLOT, state.residual)
            for slot, layer in enumerate(self._sent_taps, _FIRST_TAP_SLOT):
                stage.send(slot, state.taps[layer])
            return None

        if self._drafter:
            return self.logits(ops, self._finish_for_drafter(ops, state))
        if not state.is_trimmed:
            state.trim()
        return self.logits(ops, self.model.run_final_norm(ops, state))

    def logits(self, ops: Ops, hidden: Tensor) -> Tensor:
        logits = self.head.logits(ops, hidden)
        if self._logit_softcap:
            return ops.softcap(logits, self._logit_softcap)
        return logits

    def _finish_for_drafter(self, ops: Ops, state: Activations) -> Tensor:
        """Hands over the hidden states that the drafter reads. Returns the final norm's logit rows."""
        assert self._drafter is not None
        assert self.hidden_state_reader is not None
        hidden = self.model.run_final_norm(ops, state)
        logit_rows = hidden if state.is_trimmed else ops.select_logit_rows(hidden)

        def hidden_state(layer: int) -> Tensor:
            if layer == FINAL_NORM:
                return hidden if needs_every_row else logit_rows
            if needs_every_row or self.model.is_trimmed_at(layer):
                return state.taps[layer]
            return ops.select_logit_rows(state.taps[layer])

        needs_every_row = self._drafter.needs_every_row
        sent = self.hidden_state_reader(ops, [hidden_state(layer) for layer in self._drafter.target_layers])
        if sent is not None:
            cast(StageOps, ops).send(_OUTPUT_SLOT, sent)
        return logit_rows

    def _inputs(self, ops: Ops) -> Activations:
        if self._part.is_first:
            state = Activations(ops=ops, x=self.embedding.embed(ops), residual=ops.zeros(self._hidden_size))
        else:
            stage = cast(StageOps, ops)
            x = stage.receive(_OUTPUT_SLOT, self._hidden_size)
            state = Activations(ops=ops, x=x, residual=stage.receive(_RESIDUAL_SLOT, self._hidden_size))
            for slot, layer in enumerate(self._received_taps, _FIRST_TAP_SLOT):
                state.taps[layer] = stage.receive(slot, self._hidden_size)
        if self.per_layer_embedding:
            embedding = state.x if self._part.is_first else self.embedding.embed(ops)
            state.per_layer_inputs = self.per_layer_embedding(ops, embedding)
        return state


class Headless:
    """Sends every token's hidden state, as an encoder does. Texts are computed whole, so no KV is kept."""

    def __init__(self, model: ModelSpec, weights: Weights, backend: AnyBackend) -> None:
        kv_shapes = {(attention.num_kv_heads, attention.head_size) for attention in model.attentions}
        if len(kv_shapes) > 1 or model.per_layer_embedding_size:
            raise CheckpointError(f"{model.family} has heads or embeddings that differ by layer, so it cannot embed.")
        load = Loader(model, weights, backend, _whole(model))
        self._hidden_size = model.hidden_size
        self.embedding = VocabParallelTable(load, load.embedding_table(), name="embedding")
        self.model = BaseModel(load, reuses_kv=True)

    def __call__(self, ops: StageOps) -> None:
        residual = ops.zeros(self._hidden_size)
        state = Activations(ops=ops, x=self.embedding.embed(ops), residual=residual)
        self.model.run_layers(ops, state)
        ops.send(_OUTPUT_SLOT, self.model.run_final_norm(ops, state))


def num_passed_tensors(model: ModelSpec, part: Part) -> int:
    """The slots that a pipeline's stage uses. The first of them are those that it receives."""
    end = part.layers.start if part.is_last else part.layers.stop
    return _FIRST_TAP_SLOT + len(_taps_before(model, end))


def _taps_before(model: ModelSpec, end: int) -> list[int]:
    if not model.drafter:
        return []
    return sorted({layer for layer in model.drafter.target_layers if layer in range(end)})


def _is_tapped_to_the_end(model: ModelSpec) -> bool:
    """Whether a drafter needs every token's row from beyond the last mixer that has a cache."""
    if not (model.drafter and model.drafter.needs_every_row):
        return False
    last_whole_layer = max(index for index, spec in enumerate(model.cache_specs[: model.num_layers]) if spec)
    return any(layer == FINAL_NORM or layer > last_whole_layer for layer in model.drafter.target_layers)


def _check_all_read(load: Loader) -> None:
    """Each stage answers for its own layers, and for the tensors that belong to none."""
    own_layers = load.part.layers
    load.weights.skip_layers(set(range(load.model.num_layers)) - set(own_layers))
    if not load.part.is_last:
        # The next stage finishes this one's last layer.
        update_before(load, own_layers.stop)
        load.weights.skip("model.norm")
    load.weights.check_all_read()


def _cache_index(load: Loader, index: int, reuses_kv: bool) -> int:
    """The layer, among this rank's, whose place in the cache a layer uses."""
    mixer = load.model.layers[index].mixer
    if isinstance(mixer, AttentionSpec) and mixer.kv_source_layer is not None:
        if reuses_kv:
            raise CheckpointError(f"Layer {index} of {load.model.family} reads another's KV, so it cannot embed.")
        return load.part.layers.index(mixer.kv_source_layer)
    if reuses_kv:
        return 0
    return load.part.layers.index(index)


def update_before(load: Loader, index: int) -> Update:
    """How a layer's input joins the residual. It is the embedding, or the output of the layer before."""
    model = load.model
    if index == 0:
        return Update(scale=model.embedding_scale)
    previous = f"model.layers.{index - 1}"
    norm = None
    if model.per_layer_embedding_size:
        norm = load.norm(f"{previous}.post_per_layer_input_norm", model.hidden_size)
    elif model.output_norms:
        norm = load.norm(f"{previous}.post_feedforward_layernorm", model.hidden_size)
    layer_scalar = 1.0
    if model.layer_scalars:
        layer_scalar = load.weights.numbers(f"{previous}.layer_scalar", 1).item()
    return Update(norm=norm, scale=model.residual_scale, sum_scale=layer_scalar)


def _whole(model: ModelSpec) -> Part:
    return Split(stages=(model.num_layers,)).parts[0]
