"""What the configs of drafters that are published apart from their targets have in common."""

from dataclasses import replace

from tokenmill.errors import DrafterMismatchError
from tokenmill.json_config import Config
from tokenmill.models.families.base import FULL_ATTENTION, SLIDING_ATTENTION
from tokenmill.models.families.llama import Llama
from tokenmill.models.spec import AttentionSpec, ModelSpec


class Comparison:
    """Collects what differs between a drafter and its target, so that one message can name all of it."""

    def __init__(self, config: Config) -> None:
        self._trained_for = config.section("speculators_config").section("verifier").text("name_or_path", "")
        self._differences: list[str] = []

    def add(self, difference: str) -> None:
        if difference not in self._differences:
            self._differences.append(difference)

    def equal(self, what: str, drafter: int, target: int) -> None:
        if drafter != target:
            self.add(f"{what} is {drafter:,} in the drafter and {target:,} in the model")

    def has_layers(self, layers: tuple[int, ...], target: ModelSpec) -> None:
        if min(layers) < 0 or max(layers) > target.num_layers:
            listed = ", ".join(map(str, layers))
            self.add(f"the drafter reads the inputs of layers {listed}, and the model has {target.num_layers} layers")

    def check(self) -> None:
        if not self._differences:
            return
        message = f"{'; '.join(self._differences)}."
        if self._trained_for:
            message += f" It was trained for {self._trained_for:.200}."
        raise DrafterMismatchError(message)


class DrafterLayers(Llama):
    """Llama's layers, or with `qk_norm` Qwen3's, as the trainers of EAGLE-3 and DFlash configure them."""

    reads_layer_types = True
    allows_partial_rope = True
    own_keys = ("is_causal",)

    def __init__(self, config: Config, *, qk_norm: bool, layer_type: str = FULL_ATTENTION) -> None:
        """`layer_type` is for a config with no layer_types."""
        super().__init__(config)
        self._qk_norm = qk_norm
        self._layer_type = layer_type

    def default_layer_type(self, index: int) -> str:
        return self._layer_type

    def attention(self, index: int) -> AttentionSpec:
        return replace(super().attention(index), qk_norm=self._qk_norm)

    def check(self) -> None:
        for key in ("is_neox_style", "rope_is_neox_style"):
            if not self.config.flag(key, True):
                raise self.config.fault(key, "is false, and interleaved RoPE is not supported in a drafter")
        if self._layer_type == SLIDING_ATTENTION and not self.has_sliding_window:
            raise self.config.fault("sliding_window", "is missing")
        super().check()

    def spec_for(self, target: ModelSpec, name: str) -> ModelSpec:
        """Many drafters declare only the length that they were trained on, and still draft beyond it."""
        self.check()
        return replace(self.spec(), family=name, max_model_len=target.max_model_len, long_rope=None)


def layer_config_of(config: Config) -> Config:
    """The speculators library keeps the layers' keys in a section of their own."""
    if "speculators_model_type" not in config:
        return config
    if "transformer_layer_config" not in config:
        raise config.fault("transformer_layer_config", "is missing")
    return config.section("transformer_layer_config")


def read_layer_ids(config: Config, key: str, shift: int = 0) -> tuple[int, ...]:
    """Empty if the key is absent. A key that counts layers by their outputs needs a `shift` of 1."""
    ids = config.items(key)
    if not all(type(each) is int for each in ids):
        raise config.fault(key, "should be a list of whole numbers")
    return tuple(each + shift for each in ids)


def read_draft_vocab_size(config: Config, vocab_size: int) -> int:
    size = config.count("draft_vocab_size", vocab_size)
    if size > vocab_size:
        raise config.fault("draft_vocab_size", f"is {size}, which is more than the vocabulary's {vocab_size}")
    return size


def compare_widths(comparison: Comparison, config: Config, model: ModelSpec, target: ModelSpec) -> None:
    target_hidden_size = config.count("target_hidden_size", model.hidden_size)
    comparison.equal("the target's hidden size", target_hidden_size, target.hidden_size)
    comparison.equal("the vocabulary's size", model.vocab_size, target.vocab_size)
