"""EAGLE-3, as its authors, SpecForge, ModelOpt and the speculators library save it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise

from tokenmill.backends.ops import AnyBackend, Linear, Ops, Tensor
from tokenmill.checkpoint import Checkpoint
from tokenmill.errors import SettingsError
from tokenmill.json_config import Config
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
from tokenmill.models.drafters.configs import (
    Comparison,
    DrafterLayers,
    compare_widths,
    layer_config_of,
    read_draft_vocab_size,
    read_layer_ids,
)
from tokenmill.models.drafters.parts import DraftLayer, DraftTables, check_all_read, open_drafter
from tokenmill.models.loader import Loader
from tokenmill.models.spec import FINAL_NORM, ModelSpec

_NAME = "eagle3"
_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"


@dataclass(frozen=True, kw_only=True)
class Eagle3Spec(LoadableDrafterSpec):
    """One that reads the target's final norm has no fc."""

    draft_vocab_size: int
    norm_before_fc: bool = False
    """One norm over all the target's hidden states, side by side."""
    fc_norm: bool = False
    """A norm for each of them."""
    norm_before_residual: bool = False
    """Whether the residual starts from the hidden state's norm, and not from the hidden state."""
    norm_output: bool = False
    """Whether the next draft reads the final norm, and not the residual."""
    logit_scale: float = 1

    def load(self, checkpoint: Checkpoint, backend: AnyBackend, target: Target) -> "Eagle3":
        return Eagle3(self, open_drafter(checkpoint, self.model, backend), target)


def read_eagle3(config: Config, target: ModelSpec) -> Eagle3Spec:
    layer_config = layer_config_of(config)
    is_speculators = layer_config is not config
    options = config.section("eagle_config")
    if options.flag("parallel_drafting") or options.count("parallel_draft_step", 1) > 1:
        raise config.fault("eagle_config", "asks for parallel drafting (P-EAGLE), which is not supported")

    if is_speculators:
        model_type = layer_config.text("model_type", "llama")
        if model_type not in ("llama", "qwen3"):
            raise layer_config.fault("model_type", f"is {model_type!r}; supported for EAGLE-3: llama, qwen3")
        qk_norm = model_type == "qwen3"
    else:
        qk_norm = any("Qwen3ForCausalLM" in str(name) for name in config.items("architectures"))
    model = DrafterLayers(layer_config, qk_norm=qk_norm).spec_for(target, _NAME)

    comparison = Comparison(config)
    compare_widths(comparison, config, model, target)
    target_layers: tuple[int, ...] = (FINAL_NORM,)
    if options.flag("use_aux_hidden_state", True):
        target_layers = _target_layers(config, target)
        comparison.has_layers(target_layers, target)
    else:
        comparison.equal("the hidden size", model.hidden_size, target.hidden_size)
    comparison.check()

    return Eagle3Spec(
        name=_NAME,
        model=model,
        target_layers=target_layers,
        lag_tokens=BLOCK_SIZE,
        draft_vocab_size=read_draft_vocab_size(config, model.vocab_size),
        norm_before_fc=options.flag("norm_before_fc", config.flag("norm_before_fc")),
        fc_norm=config.flag("fc_norm"),
        norm_before_residual=config.flag("norm_before_residual", is_speculators),
        norm_output=config.flag("norm_output"),
        logit_scale=layer_config.number("logit_scale", 1),
    )


def _target_layers(config: Config, target: ModelSpec) -> tuple[int, ...]:
    """At the top level, the key counts layers by their inputs. Within eagle_config, it counts them by their outputs."""
    usual = (2, target.num_layers // 2, target.num_layers - 3)
    options = config.section("eagle_config")
    nested = read_layer_ids(options, _LAYER_IDS)
    # No layer's output has that number, so a list with it counts inputs.
    if target.num_layers not in nested:
        nested = tuple(layer + 1 for layer in nested)
    return read_layer_ids(config, _LAYER_IDS) or nested or read_layer_ids(options, "layer_ids") or usual


class Eagle3(NextTokenNetwork):
    """The first layer attends over an embedding and a hidden state side by side, and its residual is the hidden state.

    That is fc of the target's hidden states for the first draft, and the drafter's own for each one after.
    """

    def __init__(self, spec: Eagle3Spec, load: Loader, target: Target) -> None:
        self._spec = spec
        size = spec.model.hidden_size
        is_pipelined = target.decoder.model.layers[0].index > 0
        if is_pipelined and size != target.model_spec.hidden_size:
            raise SettingsError("An EAGLE-3 drafter whose hidden size is not the model's works on one rank only.")
        self.tables = DraftTables(load, target, spec.draft_vocab_size, spec.logit_scale)
        self.draft_vocab_size = spec.draft_vocab_size
        self.token_ids = self.tables.token_ids
        self.fc = None
        if spec.target_layers != (FINAL_NORM,):
            self.fc = _Combiner(spec, load, target.model_spec.hidden_size)

        names = [f"model.layers.{index}" for index in range(spec.model.num_layers)]
        if "model.midlayer.hidden_norm.weight" in load.weights:
            names[0] = "model.midlayer"
        self.hidden_norm = load.norm(f"{names[0]}.hidden_norm", size)
        self.layers = []
        for index, name in enumerate(names):
            input_size = size if index else 2 * size
            self.layers.append(DraftLayer(load, index, name, target, input_size))
            # Trainers give every layer one, and only the first uses it.
            load.weights.skip(f"{name}.hidden_norm")
        self.final_norm = load.norm("model.norm", size)
        check_all_read(load, unused=r"fc\.weight|input_norm\.weight" if self.fc is None else "")
        self.passes = {"store": self.store, "draft": self.draft}

    def read_target(self, ops: Ops, hidden_states: Sequence[Tensor]) -> Tensor:
        if self.fc is None:
            return hidden_states[0]
        return self.fc(ops, hidden_states)

    def store(self, ops: Ops) -> None:
        state, x = self._run_to_last_attention(ops)
        self.layers[-1].attention.store_kv(ops, x, state.angles_of)

    def draft(self, ops: Ops) -> Tensor:
        state, x = self._run_to_last_attention(ops)
        state.x = self.layers[-1].attention(ops, x, state.angles_of)
        state.trim()
        self.layers[-1].run_mlp(ops, state)
        residual = ops.add_norm(state.x, state.residual, None)
        normed = ops.norm(state.residual, self.final_norm)
        send_rows(ops, normed if self._spec.norm_output else residual)
        return self.tables.logits(ops, normed)

    def _run_to_last_attention(self, ops: Ops) -> tuple[Activations, Tensor]:
        """Also returns that attention's input."""
        size = self._spec.model.hidden_size
        hidden = given_rows(ops, size)
        if self._spec.norm_before_residual:
            hidden = ops.norm(hidden, self.hidden_norm)
        state = Activations(ops=ops, x=hidden, residual=ops.zeros(size))
        normed = ops.add_norm(hidden, state.residual, None if self._spec.norm_before_residual else self.hidden_norm)
        x = ops.concat(ops.norm(self.tables.embed(ops), self.layers[0].input_norm), normed)
        for layer, following in pairwise(self.layers):
            state.x = layer.attention(ops, x, state.angles_of)
            layer.run_mlp(ops, state)
            x = ops.add_norm(state.x, state.residual, following.input_norm)
        return state, x


class _Combiner:
    """Makes one hidden state of the target's several."""

    def __init__(self, spec: Eagle3Spec, load: Loader, target_hidden_size: int) -> None:
        num_inputs = len(spec.target_layers)
        self._widths = [target_hidden_size] * num_inputs
        self.whole_norm = None
        if spec.norm_before_fc:
            self.whole_norm = load.norm("model.input_norm", sum(self._widths))
        self.norms = []
        if spec.fc_norm:
            self.norms = [load.norm(f"model.fc_norm.{index}", target_hidden_size) for index in range(num_inputs)]
        fc = Linear([load.weights.matrix("model.fc", spec.model.hidden_size, sum(self._widths))])
        self.fc = JoinedLinear(load, fc, self._widths, name="draft projection")

    def __call__(self, ops: Ops, hidden_states: Sequence[Tensor]) -> Tensor:
        if self.whole_norm is not None:
            hidden_states = ops.split(ops.norm(reduce(ops.concat, hidden_states), self.whole_norm), self._widths)
        if self.norms:
            hidden_states = [ops.norm(x, norm) for x, norm in zip(hidden_states, self.norms, strict=True)]
        return self.fc(ops, hidden_states)
