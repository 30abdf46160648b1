"""A `ModelSpec` summed up for the planner, which predicts other engines on GPUs."""

from collections import Counter
from dataclasses import dataclass
from typing import Self, assert_never

from tokenmill.models.spec import (
    AttentionSpec,
    DeltaRuleSpec,
    LatentAttentionSpec,
    Mamba2Spec,
    MixerSpec,
    ModelSpec,
    MoESpec,
    ShortConvSpec,
)

# GPU engines keep a recurrent state in 32 bits, and a convolution's last inputs in 16.
_RECURRENT_VALUE_BYTES = 4
_CONV_VALUE_BYTES = 2


@dataclass(frozen=True, kw_only=True)
class MixerGroup:
    """The layers that have the same mixer."""

    num_layers: int
    parameters_per_layer: int
    num_heads: int
    """Tensor parallelism must divide them. A short convolution has one for each channel."""
    num_kv_heads: int = 1
    """KV can be split between this many devices. More hold copies."""
    kv_values: int = 0
    """Numbers cached for one token in one layer."""
    pair_macs: int = 0
    """Multiply-adds for one token to attend to one other, in one layer."""
    sliding_window: int | None = None
    state_bytes_per_layer: int = 0

    def kv_bytes(self, value_bytes: int, tp_size: int = 1) -> int:
        """One token's, in all these layers, on each device."""
        return self.num_layers * self.kv_values * value_bytes // min(tp_size, self.num_kv_heads)


@dataclass(frozen=True, kw_only=True)
class Anatomy:
    family: str
    num_layers: int
    num_blocks: int
    """Mixers and feed-forward blocks, each of which ends in an all-reduce under tensor parallelism."""
    hidden_size: int
    vocab_size: int
    tie_word_embeddings: bool
    max_model_len: int | None
    mixers: tuple[MixerGroup, ...]
    moe: MoESpec | None
    """In every known family, the layers that have experts have the same ones."""
    num_moe_layers: int
    num_dense_parameters: int
    """Those in the layers that every token uses: mixers, MLPs, shared experts, routers and per-layer gates."""
    num_vision_parameters: int
    num_per_layer_table_parameters: int
    """Those of per-layer embeddings, which are only looked up."""

    @classmethod
    def of(cls, model: ModelSpec) -> Self:
        num_dense_parameters = sum(mixer.num_parameters for mixer in model.mixers)
        num_dense_parameters += sum(mlp.num_parameters for mlp in model.mlps)
        num_dense_parameters += sum(moe.num_dense_parameters for moe in model.moes)
        num_dense_parameters += model.num_per_layer_projection_parameters
        return cls(
            family=model.family,
            num_layers=model.num_layers,
            num_blocks=len(model.mixers) + len(model.feed_forwards),
            hidden_size=model.hidden_size,
            vocab_size=model.vocab_size,
            tie_word_embeddings=model.tie_word_embeddings,
            max_model_len=model.max_model_len or None,
            mixers=tuple(_group(mixer, num_layers) for mixer, num_layers in Counter(model.mixers).items()),
            moe=model.moes[0] if model.moes else None,
            num_moe_layers=len(model.moes),
            num_dense_parameters=num_dense_parameters,
            num_vision_parameters=model.num_vision_parameters,
            num_per_layer_table_parameters=model.num_per_layer_table_parameters,
        )

    @property
    def num_head_parameters(self) -> int:
        return self.vocab_size * self.hidden_size

    @property
    def num_table_parameters(self) -> int:
        """The embeddings' and the head's."""
        num_tables = 1 if self.tie_word_embeddings else 2
        return num_tables * self.num_head_parameters + self.num_per_layer_table_parameters

    @property
    def num_routed_parameters(self) -> int:
        if not self.moe:
            return 0
        return self.num_moe_layers * self.moe.num_experts * self.moe.expert.num_parameters

    @property
    def num_parameters(self) -> int:
        in_layers = self.num_dense_parameters + self.num_routed_parameters
        return self.num_table_parameters + in_layers + self.num_vision_parameters

    @property
    def num_active_parameters(self) -> int:
        """Those that one token is multiplied by."""
        active = self.num_head_parameters + self.num_dense_parameters
        if self.moe:
            active += self.num_moe_layers * self.moe.num_experts_per_token * self.moe.expert.num_parameters
        return active

    @property
    def state_bytes(self) -> int:
        return sum(mixer.num_layers * mixer.state_bytes_per_layer for mixer in self.mixers)

    def kv_bytes_per_token(self, value_bytes: int = 2) -> int:
        """What each token adds however long the context is, so windowed layers are left out, unless all are."""
        full = [mixer for mixer in self.mixers if mixer.kv_values and not mixer.sliding_window]
        return sum(mixer.kv_bytes(value_bytes) for mixer in full or self.mixers)

    def conversation_bytes(
        self, num_tokens: int, value_bytes: int = 2, tp_size: int = 1, frees_windows: bool = True
    ) -> int:
        """On each device."""
        total = self.state_bytes // tp_size
        for mixer in self.mixers:
            num_held_tokens = num_tokens
            if frees_windows and mixer.sliding_window:
                num_held_tokens = min(num_tokens, mixer.sliding_window)
            total += num_held_tokens * mixer.kv_bytes(value_bytes, tp_size)
        return total


def _group(mixer: MixerSpec, num_layers: int) -> MixerGroup:
    match mixer:
        case AttentionSpec():
            return MixerGroup(
                num_layers=num_layers,
                parameters_per_layer=mixer.num_parameters,
                num_heads=mixer.num_heads,
                num_kv_heads=mixer.num_kv_heads,
                kv_values=2 * mixer.kv_size,
                pair_macs=2 * mixer.q_size,
                sliding_window=mixer.sliding_window,
            )
        case LatentAttentionSpec():
            return MixerGroup(
                num_layers=num_layers,
                parameters_per_layer=mixer.num_parameters,
                num_heads=mixer.num_heads,
                kv_values=mixer.latent_size,
                pair_macs=mixer.q_size + mixer.v_size,
            )
        case DeltaRuleSpec() | Mamba2Spec():
            conv_bytes = _CONV_VALUE_BYTES * mixer.conv_channels * (mixer.kernel_size - 1)
            return MixerGroup(
                num_layers=num_layers,
                parameters_per_layer=mixer.num_parameters,
                num_heads=mixer.num_heads,
                state_bytes_per_layer=conv_bytes + _RECURRENT_VALUE_BYTES * mixer.recurrent_state_size,
            )
        case ShortConvSpec():
            return MixerGroup(
                num_layers=num_layers,
                parameters_per_layer=mixer.num_parameters,
                num_heads=mixer.num_channels,
                state_bytes_per_layer=_CONV_VALUE_BYTES * mixer.num_channels * (mixer.kernel_size - 1),
            )
        case _:
            assert_never(mixer)
