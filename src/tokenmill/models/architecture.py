"""All that sets one decoder apart from another."""

from dataclasses import dataclass, replace

from tokenmill.backends.ops import SILU, Activation, Rope
from tokenmill.sizing.shape import Shape


@dataclass(frozen=True)
class Architecture:
    shape: Shape
    context: int
    ropes: tuple[Rope, ...]
    """One for each layer, as are the windows."""
    windows: tuple[int | None, ...]
    norm_epsilon: float
    tied: bool
    attention_scale: float
    long_rope: tuple[int, Rope] | None = None
    """What an engine uses instead, if its context is longer than this."""
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    sinks: bool = False
    activation: Activation = SILU
    normalized_experts: bool = True
    interleaved_experts: bool = False
    """Whether safetensors hold all experts in one tensor, with the gate's and the up matrix's rows alternating."""
    norm_offset: float = 0
    output_norms: bool = False
    """Whether each block's output has a norm of its own."""
    embedding_scale: float = 1
    residual_scale: float = 1
    logit_scale: float = 1

    def is_stretched(self, context: int) -> bool:
        return self.long_rope is not None and context > self.long_rope[0]

    def at(self, context: int) -> "Architecture":
        """A rotation that changed with a sequence's own length would make its cached keys wrong."""
        if self.long_rope and self.is_stretched(context):
            return replace(self, ropes=(self.long_rope[1],) * self.shape.layers)
        return self
