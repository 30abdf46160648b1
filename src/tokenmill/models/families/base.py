"""A family is a reader of configs. This one reads Llama without biases, and the others override what differs."""

from functools import cached_property
from typing import Any, ClassVar

from tokenmill.json_config import Config
from tokenmill.models.families.gguf import GgufFormat
from tokenmill.models.families.mtp import MtpNames
from tokenmill.models.rope import NO_ROPE, Positions, Rope, read_rope
from tokenmill.models.spec import AttentionSpec, FeedForwardSpec, LayerSpec, MixerSpec, MLPSpec, ModelSpec, MoESpec

FULL_ATTENTION = "full_attention"
SLIDING_ATTENTION = "sliding_attention"

_MAX_LAYERS = 10_000
_MAX_HEAD_SIZE = 512
# For these, null is a value: no window, a KV head for each query head, all layers alike, and all tokens causal.
_NULLABLE_KEYS = ("sliding_window", "num_key_value_heads", "per_layer_config", "use_bidirectional_attention")
# These change a model in ways that no spec describes.
_UNDESCRIBED_KEYS = ("num_kv_shared_layers", "hidden_size_per_layer_input", "moe_latent_size", "index_topk")
_PER_LAYER_KEYS = ("head_dim", "num_attention_heads", "num_key_value_heads", "sliding_window")


class Family:
    """`spec` describes the model, and `check` refuses what the engine would not compute as transformers does."""

    model_type: ClassVar[str]
    is_served: ClassVar[bool] = True
    """If not, `plan` sizes it and `serve` refuses it, and its spec need only have the right dimensions."""
    config_keys: ClassVar[set[str]] = set()
    """Those that it reads, beyond what `keys.py` lists for all. A key that no family lists is refused."""
    unused_config_keys: ClassVar[set[str]] = set()
    """Those that its released configs have, and that transformers does not read."""
    defaults: ClassVar[dict[str, Any]] = {}
    """What transformers assumes for a key that a config leaves out, where that differs from Llama."""
    known_layer_types: ClassVar[tuple[str, ...]] = (FULL_ATTENTION, SLIDING_ATTENTION)
    reads_layer_types: ClassVar[bool] = True
    """Whether transformers does. If not, the engine refuses a list that differs from `default_layer_type`."""
    allows_partial_rope: ClassVar[bool] = False
    mrope_section: ClassVar[tuple[int, ...]] = ()
    """If the family has M-RoPE, what transformers assumes for a config that leaves this out."""
    own_keys: ClassVar[tuple[str, ...]] = ()
    """Keys that it implements, of those that are refused for other families."""
    tensor_names: ClassVar[dict[str, str]] = {}
    """Modules, by their names in Llama, that have another in this family's safetensors."""
    gguf: ClassVar[GgufFormat | None] = None
    """Not inherited."""
    mtp_names: ClassVar[MtpNames | None] = None
    """If its checkpoints may have a multi-token prediction head, whose layer is like their last with attention."""

    def __init__(self, config: Config, sizing_only: bool = False) -> None:
        nullable = {key: config.values[key] for key in _NULLABLE_KEYS if key in config.values}
        self.config = config.over(self.defaults).under(nullable)
        self.hidden_size = self.config.count("hidden_size")
        self._sizing_only = sizing_only

    # The model

    def spec(self) -> ModelSpec:
        config = self.config
        for key in _UNDESCRIBED_KEYS:
            if config.values.get(key) and key not in self.own_keys:
                raise config.fault(key, "is set, and the size of such a model is not known")
        return ModelSpec(
            family=self.model_type,
            layers=tuple(self.layer(index) for index in range(self.num_layers)),
            hidden_size=self.hidden_size,
            vocab_size=config.count("vocab_size"),
            max_model_len=self.positions.context,
            long_rope=self.positions.long_rope,
            tie_word_embeddings=config.flag("tie_word_embeddings"),
            norm_epsilon=config.number("rms_norm_eps", 1e-6),
        )

    def check(self) -> None:
        check_shared_keys(self.config.under(dict.fromkeys(self.own_keys)), causal=True)
        self.check_activation()
        self._check_layer_types()
        for index in range(self.num_layers):
            head_size = _head_size(self.layer_config(index))
            if head_size % 16 or head_size > _MAX_HEAD_SIZE:
                reason = f"is {head_size} in layer {index}; it must be a multiple of 16, up to {_MAX_HEAD_SIZE}"
                raise self.config.unsupported("head_dim", reason)

    def check_activation(self) -> None:
        activation = self.config.text("hidden_act", "silu")
        if activation not in ("silu", "swish"):
            raise self.config.unsupported("hidden_act", f"is {activation!r}; supported: silu")

    # Layers

    @cached_property
    def num_layers(self) -> int:
        num_layers = self.config.count("num_hidden_layers")
        if num_layers > _MAX_LAYERS:
            raise self.config.fault("num_hidden_layers", f"is out of range at {num_layers}")
        return num_layers

    @cached_property
    def layer_types(self) -> list[str]:
        listed = self.config.items("layer_types")
        if not listed:
            return [self.default_layer_type(index) for index in range(self.num_layers)]
        for layer_type in listed:
            if layer_type not in self.known_layer_types:
                known = ", ".join(self.known_layer_types)
                raise self.config.fault("layer_types", f"names {layer_type!r}; known for {self.model_type}: {known}")
        if len(listed) != self.num_layers:
            raise self.config.fault("layer_types", f"has {len(listed)} entries for {self.num_layers} layers")
        return listed

    def default_layer_type(self, index: int) -> str:
        """For a config with no layer_types."""
        return FULL_ATTENTION

    def layer(self, index: int) -> LayerSpec:
        return LayerSpec(mixer=self.mixer(index), feed_forward=self.feed_forward(index))

    def mixer(self, index: int) -> MixerSpec:
        return self.attention(index)

    def feed_forward(self, index: int) -> FeedForwardSpec:
        return self.mlp()

    # Attention

    def attention(self, index: int) -> AttentionSpec:
        config = self.layer_config(index)
        head_size = _head_size(config)
        return AttentionSpec(
            hidden_size=self.hidden_size,
            num_heads=config.count("num_attention_heads"),
            num_kv_heads=read_num_kv_heads(config),
            head_size=head_size,
            scale=head_size**-0.5,
            rope=NO_ROPE if self._sizing_only else self.rope(index),
            sliding_window=self.sliding_window(index),
        )

    @property
    def head_size(self) -> int:
        return _head_size(self.config)

    @property
    def has_sliding_window(self) -> bool:
        return "sliding_window" in self.config

    def sliding_window(self, index: int) -> int | None:
        if self.layer_types[index] != SLIDING_ATTENTION or not self.has_sliding_window:
            return None
        return self.layer_config(index).count("sliding_window")

    def layer_config(self, index: int) -> Config:
        return self.config.under(self.layer_overrides(index))

    def layer_overrides(self, index: int) -> dict[str, Any]:
        """Newer configs list the layers that differ, by number."""
        return self._per_layer_values.get(str(index), {})

    def rope(self, index: int) -> Rope:
        return self.positions.rope

    @cached_property
    def positions(self) -> Positions:
        if self._sizing_only:
            return Positions(rope=NO_ROPE, context=self.config.count("max_position_embeddings", 0, least=0))
        return read_rope(self.rope_config(), self.head_size, self.allows_partial_rope, self.mrope_section)

    def rope_config(self) -> Config:
        return self.config

    # Feed-forward blocks

    def mlp(self, size_key: str = "intermediate_size") -> MLPSpec:
        return MLPSpec(hidden_size=self.hidden_size, intermediate_size=self.config.count(size_key))

    def moe(self, expert: MLPSpec, count_key: str | None = None, active_key: str = "num_experts_per_tok") -> MoESpec:
        count_key = count_key or self.config.either("num_local_experts", "num_experts")
        num_experts = self.config.count(count_key)
        num_active = self.config.count(active_key)
        if num_active > num_experts:
            raise self.config.fault(active_key, f"is {num_active}, but there are only {num_experts} experts")
        return MoESpec(expert=expert, num_experts=num_experts, num_experts_per_token=num_active)

    @cached_property
    def _per_layer_values(self) -> dict[str, dict[str, Any]]:
        listed = self.config.section("per_layer_config")
        by_layer = {}
        for number in listed.values:
            if not number.isdecimal() or int(number[:9]) >= self.num_layers:
                raise listed.fault(number, f"is not the number of one of {self.num_layers} layers")
            values = listed.section(number).values
            for key in values:
                if key not in _PER_LAYER_KEYS:
                    reason = f"sets {key}, and the size of such a model is not known"
                    raise self.config.fault("per_layer_config", reason)
            by_layer[number.lstrip("0") or "0"] = values
        return by_layer

    def _check_layer_types(self) -> None:
        if not self.config.items("layer_types"):
            return
        if SLIDING_ATTENTION in self.layer_types and not self.has_sliding_window:
            raise self.config.fault("layer_types", "names sliding_attention, but the model has no sliding window")
        if self.reads_layer_types:
            return
        for index, layer_type in enumerate(self.layer_types):
            expected = self.default_layer_type(index)
            if layer_type != expected:
                reason = f"names {layer_type}, but every layer of this {self.model_type} model is {expected}"
                raise self.config.unsupported("layer_types", reason)


def check_shared_keys(config: Config, causal: bool) -> None:
    """Refuses the keys that transformers reads for every family, and that we do not implement."""
    if config.values.get("per_layer_config"):
        raise config.unsupported("per_layer_config", "is set, and layers with their own settings are not supported")
    if config.flag("is_causal", causal) != causal:
        if causal:
            wanted = "a decoder that looks ahead"
        else:
            wanted = "an encoder that does not look ahead"
        raise config.unsupported("is_causal", f"asks for {wanted}, which is not supported")
    if causal and config.flag("use_bidirectional_attention"):
        raise config.unsupported(
            "use_bidirectional_attention", "asks for a decoder that looks ahead, which is not supported"
        )


def read_num_kv_heads(config: Config, key: str = "num_key_value_heads") -> int:
    num_heads = config.count("num_attention_heads")
    num_kv_heads = config.count(key, num_heads)
    if num_heads % num_kv_heads:
        raise config.fault(key, f"is {num_kv_heads}, which does not divide {num_heads} heads")
    return num_kv_heads


def _head_size(config: Config) -> int:
    return config.count("head_dim", config.count("hidden_size") // config.count("num_attention_heads"))
