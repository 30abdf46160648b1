"""The one description of a decoder: a `ModelSpec`, with a `LayerSpec` for each layer.

A family makes it from a config. The engine's layers, the KV cache, the memory plan and the planner all derive from
it. Parameter counts cover matrices only, since norms, biases and convolution taps are under 0.1% of a model.
"""

import math
from dataclasses import dataclass, replace

import msgspec

from tokenmill.errors import InvalidRequestError
from tokenmill.kv.spec import CacheSpec, FullAttentionSpec, RecurrentStateSpec, SlidingWindowSpec
from tokenmill.models.rope import NO_ROPE, LongRope, Rope

_FLOAT32_BYTES = 4


@dataclass(frozen=True)
class Activation:
    """g * sigmoid(slope * g + cubic * g^3) * (up + shift), once g is at most `limit` and up is within it."""

    slope: float = 1
    cubic: float = 0
    limit: float = math.inf
    shift: float = 0


SILU = Activation()
GELU_TANH = Activation(slope=math.sqrt(8 / math.pi), cubic=0.044715 * math.sqrt(8 / math.pi))


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    """Softmax attention, with grouped queries."""

    hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    scale: float
    rope: Rope = NO_ROPE
    sliding_window: int | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    value_norm: bool = False
    """Whether each head's values get a norm, which has no weight."""
    bidirectional_images: bool = False
    """Whether an image's tokens see each other in both directions."""
    sinks: bool = False
    output_gate: bool = False
    """Whether the query projection also gives a gate for the output."""
    k_equals_v: bool = False
    """Whether one projection gives both keys and values. Both are still cached."""
    kv_source_layer: int | None = None
    """The earlier layer whose keys and values it reads, if it has none of its own."""

    @property
    def q_size(self) -> int:
        return self.num_heads * self.head_size

    @property
    def kv_size(self) -> int:
        """Of the keys that it computes, and of the values."""
        if self.kv_source_layer is not None:
            return 0
        return self.num_kv_heads * self.head_size

    @property
    def num_parameters(self) -> int:
        num_q_sized = 3 if self.output_gate else 2
        num_kv_sized = 1 if self.k_equals_v else 2
        return self.hidden_size * (num_q_sized * self.q_size + num_kv_sized * self.kv_size)

    @property
    def cache_spec(self) -> FullAttentionSpec | SlidingWindowSpec | None:
        if self.kv_source_layer is not None:
            return None
        if self.sliding_window:
            return SlidingWindowSpec(
                num_kv_heads=self.num_kv_heads, head_size=self.head_size, window=self.sliding_window
            )
        return FullAttentionSpec(num_kv_heads=self.num_kv_heads, head_size=self.head_size)


@dataclass(frozen=True, kw_only=True)
class LatentAttentionSpec:
    """Multi-head latent attention (MLA), which caches one vector that all heads share."""

    hidden_size: int
    num_heads: int
    q_lora_rank: int
    """0 if queries are projected in one step."""
    kv_lora_rank: int
    qk_nope_head_size: int
    qk_rope_head_size: int
    v_head_size: int

    @property
    def q_size(self) -> int:
        return self.num_heads * (self.qk_nope_head_size + self.qk_rope_head_size)

    @property
    def v_size(self) -> int:
        return self.num_heads * self.v_head_size

    @property
    def latent_size(self) -> int:
        return self.kv_lora_rank + self.qk_rope_head_size

    @property
    def num_parameters(self) -> int:
        if self.q_lora_rank:
            query = self.q_lora_rank * (self.hidden_size + self.q_size)
        else:
            query = self.hidden_size * self.q_size
        kv_down = self.hidden_size * self.latent_size
        kv_up = self.kv_lora_rank * (self.num_heads * self.qk_nope_head_size + self.v_size)
        output = self.v_size * self.hidden_size
        return query + kv_down + kv_up + output

    @property
    def cache_spec(self) -> FullAttentionSpec:
        return FullAttentionSpec(num_kv_heads=1, head_size=self.latent_size, has_values=False)


@dataclass(frozen=True, kw_only=True)
class DeltaRuleSpec:
    """Gated DeltaNet: a short convolution, and then a matrix of state for each value head."""

    hidden_size: int
    num_heads: int
    """Of values."""
    num_key_heads: int
    key_head_size: int
    value_head_size: int
    kernel_size: int
    interleaved_projections: bool = False
    """Whether safetensors hold q, k, v and z in one matrix, and b and a in another, both ordered by key head."""

    @property
    def values_per_key(self) -> int:
        """Value heads for each key head."""
        return self.num_heads // self.num_key_heads

    @property
    def key_size(self) -> int:
        """Of all the keys, and of all the queries."""
        return self.num_key_heads * self.key_head_size

    @property
    def inner_size(self) -> int:
        return self.num_heads * self.value_head_size

    @property
    def conv_channels(self) -> int:
        return self.inner_size + 2 * self.key_size

    @property
    def recurrent_state_size(self) -> int:
        return self.inner_size * self.key_head_size

    @property
    def num_parameters(self) -> int:
        # Beside what is convolved: the output gate, the output projection, and each head's decay and write strength.
        return self.hidden_size * (self.conv_channels + 2 * self.inner_size + 2 * self.num_heads)

    @property
    def cache_spec(self) -> RecurrentStateSpec:
        return delta_rule_state_spec(
            num_heads=self.num_heads,
            key_head_size=self.key_head_size,
            value_head_size=self.value_head_size,
            conv_channels=self.conv_channels,
            kernel_size=self.kernel_size,
        )


@dataclass(frozen=True, kw_only=True)
class Mamba2Spec:
    hidden_size: int
    num_heads: int
    head_size: int
    num_groups: int
    ssm_state_size: int
    kernel_size: int

    @property
    def inner_size(self) -> int:
        return self.num_heads * self.head_size

    @property
    def conv_channels(self) -> int:
        return self.inner_size + 2 * self.num_groups * self.ssm_state_size

    @property
    def recurrent_state_size(self) -> int:
        return self.inner_size * self.ssm_state_size

    @property
    def num_parameters(self) -> int:
        # Beside what is convolved: the output gate, the output projection, and each head's time step.
        return self.hidden_size * (self.conv_channels + 2 * self.inner_size + self.num_heads)

    @property
    def cache_spec(self) -> RecurrentStateSpec:
        return _state_spec(self.conv_channels, self.kernel_size, self.recurrent_state_size)


@dataclass(frozen=True, kw_only=True)
class ShortConvSpec:
    """out_proj(C * conv(B * x)), where in_proj gives B, C and x, and the convolution is causal and depthwise."""

    hidden_size: int
    num_channels: int
    kernel_size: int
    bias: bool = False
    """In both projections and the convolution."""

    @property
    def num_parameters(self) -> int:
        return 4 * self.hidden_size * self.num_channels

    @property
    def cache_spec(self) -> RecurrentStateSpec:
        return _state_spec(self.num_channels, self.kernel_size)


@dataclass(frozen=True, kw_only=True)
class MLPSpec:
    hidden_size: int
    intermediate_size: int
    activation: Activation = SILU
    bias: bool = False
    gated: bool = True
    """Whether it has a gate matrix beside up and down."""

    @property
    def num_parameters(self) -> int:
        num_matrices = 3 if self.gated else 2
        return num_matrices * self.hidden_size * self.intermediate_size


@dataclass(frozen=True, kw_only=True)
class MoESpec:
    expert: MLPSpec
    """Each routed expert. The router has a bias if they do."""
    num_experts: int
    num_experts_per_token: int
    shared_expert: MLPSpec | None = None
    """Every token uses it. The engine scales its output by the sigmoid of a score, as Qwen does."""
    renormalize: bool = True
    """Whether the chosen experts' weights add up to one, rather than being shares of a softmax over all."""
    interleaved_gate_up: bool = False
    """Whether safetensors hold all experts in one tensor, with the gate's and the up matrix's rows alternating."""

    @property
    def num_dense_parameters(self) -> int:
        """Those that every token uses."""
        router = self.expert.hidden_size * self.num_experts
        if self.shared_expert:
            return router + self.shared_expert.num_parameters
        return router

    @property
    def num_parameters(self) -> int:
        return self.num_dense_parameters + self.num_experts * self.expert.num_parameters

    def num_touched(self, num_tokens: float) -> float:
        """The experts that so many tokens use between them, if each chooses evenly."""
        chance_unused = (1 - self.num_experts_per_token / self.num_experts) ** num_tokens
        return float(self.num_experts * (1 - chance_unused))


@dataclass(frozen=True, kw_only=True)
class MoEBesideMLPSpec(MoESpec):
    """Gemma 4's experts. The shared expert is the layer's dense MLP, and it and the routed sum have their own norms.

    The router has its own norm of the residual, and a scale for each expert.
    """

    shared_expert: MLPSpec


MixerSpec = AttentionSpec | LatentAttentionSpec | DeltaRuleSpec | Mamba2Spec | ShortConvSpec
FeedForwardSpec = MLPSpec | MoESpec


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """A block that mixes tokens, and then a feed-forward block. Nemotron-H's layers have only one of the two."""

    mixer: MixerSpec | None
    feed_forward: FeedForwardSpec | None


FINAL_NORM = -1
"""Among a drafter's `target_layers`: the hidden state that the target's head reads."""


@dataclass(frozen=True, kw_only=True)
class DrafterSpec:
    """A drafter that reads the target's hidden states or KV."""

    name: str
    """Its `source` in the metrics."""
    model: "ModelSpec"
    """Its own layers. Their KV lies in the target's blocks."""
    target_layers: tuple[int, ...]
    """It reads the residual as that enters each of these. The number of layers stands for the last one's output."""
    needs_every_row: bool = True
    """If not, it reads only the rows that give logits, and the target's prefill may skip work on the others."""
    lookahead_tokens: int = 0
    """The KV slots that it wants after a request's known tokens, before it has drafted any."""
    lag_tokens: int = 0
    """How far before the target's next chunk its own may start."""

    @property
    def cache_specs(self) -> list[CacheSpec | None]:
        specs = self.model.cache_specs
        for index, spec in enumerate(specs):
            if isinstance(spec, SlidingWindowSpec):
                specs[index] = msgspec.structs.replace(spec, lag_tokens=self.lag_tokens)
        return specs


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    family: str
    layers: tuple[LayerSpec, ...]
    hidden_size: int
    vocab_size: int
    max_model_len: int
    """The most tokens in a sequence. With LongRoPE, `for_context` can raise it."""
    tie_word_embeddings: bool = False
    norm_epsilon: float = 1e-6
    norm_offset: float = 0
    """Added to every norm's weight."""
    output_norms: bool = False
    """Whether each block's output has a norm of its own."""
    embedding_scale: float = 1
    residual_scale: float = 1
    logit_scale: float = 1
    logit_softcap: float | None = None
    """Logits become cap * tanh(logit / cap)."""
    layer_scalars: bool = False
    """Whether the whole residual is multiplied by a learnt number after each layer."""
    per_layer_embedding_size: int = 0
    """The values that a second table gives each token for each layer, which the layer gates and adds last."""
    long_rope: LongRope | None = None
    min_prompt_tokens: int = 0
    overflows_float16: bool = False
    """Whether the published weights give activations beyond float16's largest number, 65,504."""
    num_deepstack_layers: int = 0
    """After each of so many first layers, a further slice of an image's embeddings joins the residual."""
    num_vision_parameters: int = 0
    """An estimate for the vision tower that shares the checkpoint."""
    drafter: DrafterSpec | None = None
    """An engine's choice, so no family sets it."""

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def mixers(self) -> list[MixerSpec]:
        return [layer.mixer for layer in self.layers if layer.mixer]

    @property
    def feed_forwards(self) -> list[FeedForwardSpec]:
        return [layer.feed_forward for layer in self.layers if layer.feed_forward]

    @property
    def attentions(self) -> list[AttentionSpec]:
        return [mixer for mixer in self.mixers if isinstance(mixer, AttentionSpec)]

    @property
    def mlps(self) -> list[MLPSpec]:
        return [block for block in self.feed_forwards if isinstance(block, MLPSpec)]

    @property
    def moes(self) -> list[MoESpec]:
        return [block for block in self.feed_forwards if isinstance(block, MoESpec)]

    @property
    def num_per_layer_table_parameters(self) -> int:
        """Those of the per-layer embeddings' table, which is only looked up."""
        return self.vocab_size * self.num_layers * self.per_layer_embedding_size

    @property
    def num_per_layer_projection_parameters(self) -> int:
        """For each layer: its part of the main embedding's projection, its gate and its output projection."""
        return 3 * self.num_layers * self.hidden_size * self.per_layer_embedding_size

    @property
    def cache_specs(self) -> list[CacheSpec | None]:
        """One for each layer, and then for each of the drafter's."""
        own = [layer.mixer.cache_spec if layer.mixer else None for layer in self.layers]
        if self.drafter:
            return own + self.drafter.cache_specs
        return own

    def uses_long_rope(self, max_model_len: int) -> bool:
        return self.long_rope is not None and max_model_len > self.long_rope.original_context

    def for_context(self, max_model_len: int | None) -> "ModelSpec":
        """The model as an engine with this context runs it.

        LongRoPE changes the rotation of every token once a sequence outgrows the original context, which would make
        its cached KV wrong. So an engine has one set of factors, and serves only the sequences that they are for.
        """
        if not (self.long_rope and max_model_len and self.uses_long_rope(max_model_len)):
            return self
        return replace(
            self,
            layers=tuple(_with_rope(layer, self.long_rope.rope) for layer in self.layers),
            max_model_len=self.long_rope.context,
            min_prompt_tokens=self.long_rope.original_context + 1,
        )

    def describe_context(self) -> list[str]:
        if not self.long_rope:
            return []
        original = self.long_rope.original_context
        if self.min_prompt_tokens > original:
            return [
                f"LongRoPE: long factors, so prompts of up to {original:,} tokens are refused. "
                "To serve those, leave out --max-model-len."
            ]
        return [
            f"LongRoPE: short factors, for up to {original:,} tokens. To serve only prompts that are longer, "
            f"raise --max-model-len, up to {self.long_rope.context:,}."
        ]

    def check_prompt_length(self, prompt_tokens: int) -> None:
        if prompt_tokens < self.min_prompt_tokens:
            raise InvalidRequestError(
                f"has {prompt_tokens} tokens, but this engine runs the model's long LongRoPE factors, which are only "
                f"for prompts of {self.min_prompt_tokens} or more. Send it to one started without --max-model-len",
                "prompt",
                "prompt_too_short",
            )


def _state_spec(conv_channels: int, kernel_size: int, recurrent_state_size: int = 0) -> RecurrentStateSpec:
    """A convolution keeps its last inputs, and one more for each draft that may be taken back."""
    input_bytes = _FLOAT32_BYTES * conv_channels
    return RecurrentStateSpec(
        state_bytes=input_bytes * (kernel_size - 1) + _FLOAT32_BYTES * recurrent_state_size,
        log_bytes_per_draft=input_bytes,
    )


def delta_rule_state_spec(
    *, num_heads: int, key_head_size: int, value_head_size: int, conv_channels: int, kernel_size: int
) -> RecurrentStateSpec:
    """A draft is logged as its inputs: those of the convolution, and b and a for each head."""
    spec = _state_spec(conv_channels, kernel_size, num_heads * key_head_size * value_head_size)
    # Whole rows of a matrix, so that the next layer's matrices are as well aligned as this one's.
    gate_floats = math.ceil(2 * num_heads / value_head_size) * value_head_size
    return RecurrentStateSpec(
        state_bytes=spec.state_bytes, log_bytes_per_draft=spec.log_bytes_per_draft + _FLOAT32_BYTES * gate_floats
    )


def _with_rope(layer: LayerSpec, rope: Rope) -> LayerSpec:
    """A layer with no rotation keeps none."""
    if not isinstance(layer.mixer, AttentionSpec) or layer.mixer.rope is NO_ROPE:
        return layer
    return replace(layer, mixer=replace(layer.mixer, rope=rope))
