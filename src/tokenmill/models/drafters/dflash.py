"""DFlash, as its authors, SpecForge, the speculators library and transformers save it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tokenmill.backends.ops import AnyBackend, Linear, Ops, Tensor
from tokenmill.checkpoint import Checkpoint
from tokenmill.json_config import Config
from tokenmill.models.decoder import Activations
from tokenmill.models.drafters.base import (
    DraftNetwork,
    JoinedLinear,
    LoadableDrafterSpec,
    Target,
    given_rows,
    send_rows,
)
from tokenmill.models.drafters.configs import (
    Comparison,
    DrafterLayers,
    compare_widths,
    layer_config_of,
    read_draft_vocab_size,
    read_layer_ids,
)
from tokenmill.models.drafters.parts import DraftLayer, DraftTables, check_all_read, open_drafter
from tokenmill.models.families.base import FULL_ATTENTION, SLIDING_ATTENTION
from tokenmill.models.layers.linear import ReplicatedLinear
from tokenmill.models.loader import Loader
from tokenmill.models.spec import ModelSpec

_NAME = "dflash"
_OPTIONS = """
    block_size causal final_logit_softcapping input_embedding_scale layer_ids mask_token mask_token_id
    num_target_layers output_multiplier sample_from_anchor swa_window_size target_layer_ids use_swa
"""
# Variants of DFlash write these with other values.
_FIXED_OPTIONS = {"attention_mode": "gqa", "use_aux_hidden_state": True}
_QWEN3_DEFAULTS = {"rope_theta": 1e6}
_TRANSFORMERS_MODEL_TYPE = "muse_glimmer_assistant"
_TRANSFORMERS_DEFAULTS = {"rope_theta": 5e5, "rms_norm_eps": 1e-5, "head_dim": 128, "sliding_window": 2048}


@dataclass(frozen=True, kw_only=True)
class DFlashSpec(LoadableDrafterSpec):
    """A block is the last known token, which is its anchor, and then `lookahead_tokens` mask tokens."""

    draft_vocab_size: int
    mask_token_id: int
    sample_from_anchor: bool = False
    """Whether each row predicts the next token. Otherwise it predicts its own, and the anchor's row gives no draft."""
    causal: tuple[bool, ...]
    """For each layer. If not, a row sees the whole block."""
    logit_scale: float = 1

    def load(self, checkpoint: Checkpoint, backend: AnyBackend, target: Target) -> "DFlash":
        return DFlash(self, open_drafter(checkpoint, self.model, backend), target)


def read_dflash(config: Config, target: ModelSpec) -> DFlashSpec:
    nested = config.section("dflash_config")
    _check_options(nested)
    options = nested.over(config.values) if nested.values else config
    layers = _layers_of(config, options, target)
    model = replace(layers.spec_for(target, _NAME), embedding_scale=options.number("input_embedding_scale", 1))
    if options.values.get("final_logit_softcapping"):
        model = replace(model, logit_softcap=options.number("final_logit_softcapping"))
    target_layers = _target_layers(options)
    mask_token_id = options.count("mask_token_id", least=0)
    if mask_token_id >= model.vocab_size:
        raise options.fault("mask_token_id", f"is {mask_token_id}, outside a vocabulary of {model.vocab_size}")

    comparison = Comparison(config)
    compare_widths(comparison, config, model, target)
    comparison.equal(
        "the target's number of layers", options.count("num_target_layers", target.num_layers), target.num_layers
    )
    comparison.has_layers(target_layers, target)
    comparison.check()

    return DFlashSpec(
        name=_NAME,
        model=model,
        target_layers=target_layers,
        draft_vocab_size=read_draft_vocab_size(config, model.vocab_size),
        lookahead_tokens=options.count("block_size", 16, least=2) - 1,
        mask_token_id=mask_token_id,
        sample_from_anchor=options.flag("sample_from_anchor"),
        causal=tuple(_is_causal(options, layer_type) for layer_type in layers.layer_types),
        logit_scale=options.number("output_multiplier", layers.config.number("logit_scale", 1)),
    )


def _check_options(options: Config) -> None:
    for key, value in options.values.items():
        if key in _OPTIONS.split():
            continue
        is_inert = value == _FIXED_OPTIONS[key] if key in _FIXED_OPTIONS else not value
        if not is_inert:
            raise options.fault(f"{key:.80}", "asks for a variant of DFlash that is not supported")


def _layers_of(config: Config, options: Config, target: ModelSpec) -> DrafterLayers:
    layers = layer_config_of(config)
    if config.text("model_type", "") == _TRANSFORMERS_MODEL_TYPE:
        # It has no table, so its config gives no vocabulary.
        layers = layers.over(_TRANSFORMERS_DEFAULTS | {"vocab_size": target.vocab_size})
        is_all_sliding = "layer_types" not in layers
    else:
        layers = layers.over(_QWEN3_DEFAULTS)
        is_all_sliding = options.flag("use_swa") and SLIDING_ATTENTION not in layers.items("layer_types")
    if is_all_sliding:
        layers = layers.under({"layer_types": None})
    if "swa_window_size" in options:
        layers = layers.under({"sliding_window": options.count("swa_window_size")})
    return DrafterLayers(layers, qk_norm=True, layer_type=SLIDING_ATTENTION if is_all_sliding else FULL_ATTENTION)


def _target_layers(options: Config) -> tuple[int, ...]:
    layers = (
        read_layer_ids(options, "aux_hidden_state_layer_ids")
        or read_layer_ids(options, "eagle_aux_hidden_state_layer_ids")
        or read_layer_ids(options, "target_layer_ids", shift=1)
        or read_layer_ids(options, "layer_ids")
    )
    if not layers:
        raise options.fault("target_layer_ids", "is missing, so it is not known which hidden states the drafter reads")
    return layers


def _is_causal(options: Config, layer_type: str) -> bool:
    for key in ("is_causal", "causal"):
        if key in options:
            return options.flag(key)
    if layer_type == FULL_ATTENTION or options.text("model_type", "") == _TRANSFORMERS_MODEL_TYPE:
        return False
    if "speculators_model_type" in options:
        return not options.flag("sliding_window_non_causal", True)
    # A window that only use_swa asks for looks both ways.
    return SLIDING_ATTENTION in options.items("layer_types")


class DFlash(DraftNetwork):
    """Every layer's KV for a known token is a projection of the target's hidden states, stored in the target's pass.

    The pass `layers` runs a block, whose own KV takes slots that the target has yet to reach, and sends each row's
    final norm. The pass `head` gives the logits of such rows.
    """

    def __init__(self, spec: DFlashSpec, load: Loader, target: Target) -> None:
        size = spec.model.hidden_size
        self._hidden_size = size
        self.tables = DraftTables(load, target, spec.draft_vocab_size, spec.logit_scale)
        fc, hidden_norm = "model.fc", "model.hidden_norm"
        if load.weights.has_matrix("model.encoder.fc"):
            fc, hidden_norm = "model.encoder.fc", "model.encoder.output_norm_enc"
        widths = [target.model_spec.hidden_size] * len(spec.target_layers)
        self.fc = JoinedLinear(
            load, Linear([load.weights.matrix(fc, size, sum(widths))]), widths, name="draft projection"
        )
        self.hidden_norm = load.norm(hidden_norm, size)

        self.layers = []
        self.context_writers = []
        for index, is_causal in enumerate(spec.causal):
            name = f"model.layers.{index}"
            layer = DraftLayer(load, index, name, target, size)
            layer.attention.layer = replace(layer.attention.layer, causal=is_causal)
            self.layers.append(layer)
            self.context_writers.append(_ContextWriter(load, layer, name))
        self.final_norm = load.norm("model.norm", size)
        check_all_read(load)
        self.passes = {"layers": self.run_layers, "head": self.run_head}

    def read_target(self, ops: Ops, hidden_states: Sequence[Tensor]) -> None:
        context = ops.norm(self.fc(ops, hidden_states), self.hidden_norm)
        angles = ops.rope_angles(self.layers[0].attention.rope)
        for writer in self.context_writers:
            ops.rope_and_store(writer.projection(ops, context), angles, writer.layer)

    def run_layers(self, ops: Ops) -> None:
        state = Activations(ops=ops, x=self.tables.embed(ops), residual=ops.zeros(self._hidden_size))
        for layer in self.layers:
            x = ops.add_norm(state.x, state.residual, layer.input_norm)
            state.x = layer.attention(ops, x, state.angles_of)
            layer.run_mlp(ops, state)
        send_rows(ops, ops.add_norm(state.x, state.residual, self.final_norm))

    def run_head(self, ops: Ops) -> Tensor:
        return self.tables.logits(ops, ops.select_logit_rows(given_rows(ops, self._hidden_size)))


class _ContextWriter:
    """A layer's keys and values alone. `rope_and_store` takes a query for each KV head, so the keys stand in."""

    def __init__(self, load: Loader, layer: DraftLayer, name: str) -> None:
        spec = layer.attention_spec
        sizes = {"q_proj": spec.q_size, "k_proj": spec.kv_size, "v_proj": spec.kv_size}
        qkv = load.linear(f"{name}.self_attn", sizes, spec.hidden_size, spec.qkv_bias, fused="qkv_proj")
        kkv = Linear(parts=[*qkv.parts[1:2], *qkv.parts[1:]], biases=[*qkv.biases[1:2], *qkv.biases[1:]])
        self.projection = ReplicatedLinear(load, kkv, name="draft context")
        self.layer = replace(layer.attention.layer, num_heads=spec.num_kv_heads, causal=True)
