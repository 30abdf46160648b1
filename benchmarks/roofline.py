"""The least time that work could take, calculated from a model's shape and the machine's measured ceilings."""

from dataclasses import dataclass, replace
from pathlib import Path

from tokenmill.checkpoint.gguf.header import parse
from tokenmill.kv.spec import RecurrentStateSpec
from tokenmill.models.spec import DeltaRuleSpec, ModelSpec, MoESpec
from tokenmill.settings import Quantization
from tokenmill.sizing.model_bytes import weight_bytes
from tokenmill.telemetry.profile import Ceilings

_HEADER_BYTES = 64 << 20
# For each value of a delta rule's state: the decay, the read, the update and the output.
_DELTA_RULE_MACS = 4


@dataclass(frozen=True, kw_only=True)
class WeightBytes:
    """Those that are multiplied. An embedding is only looked up."""

    head: int
    dense: int
    experts: int

    @classmethod
    def quantized(cls, model: ModelSpec, quantization: Quantization) -> "WeightBytes":
        model = replace(model, tie_word_embeddings=True)
        layers = [
            replace(layer, feed_forward=replace(layer.feed_forward, num_experts=0))
            if isinstance(layer.feed_forward, MoESpec)
            else layer
            for layer in model.layers
        ]
        head = weight_bytes(replace(model, layers=()), quantization)
        without_experts = weight_bytes(replace(model, layers=tuple(layers)), quantization)
        return cls(head=head, dense=without_experts - head, experts=weight_bytes(model, quantization) - without_experts)

    @classmethod
    def in_gguf(cls, path: Path) -> "WeightBytes":
        with path.open("rb") as file:
            sizes = {entry.name: entry.size for entry in parse(file.read(_HEADER_BYTES), path).entries}
        layers = sum(size for name, size in sizes.items() if name.startswith("blk."))
        experts = sum(size for name, size in sizes.items() if "_exps." in name)
        return cls(head=sizes.get("output.weight", sizes["token_embd.weight"]), dense=layers - experts, experts=experts)


def state_bytes(model: ModelSpec) -> int:
    """Of one sequence's recurrent state."""
    return sum(spec.state_bytes for spec in model.cache_specs if isinstance(spec, RecurrentStateSpec))


@dataclass(frozen=True)
class Roofline:
    model: ModelSpec
    quantization: Quantization
    weights: WeightBytes
    ceilings: Ceilings

    def prefill(self, start: int, end: int) -> float:
        return self._matmuls(end - start, 1) + self._mixing(end - start, 1, (start + end) / 2, end)

    def decode(self, users: int, context: int, shared: int = 0) -> float:
        """One token for each user. The first `shared` tokens of their contexts need reading only once."""
        return self._matmuls(users, users) + self._mixing(users, users, context, shared + users * (context - shared))

    def _matmuls(self, num_tokens: int, num_logit_rows: int) -> float:
        """Tokens are taken to choose experts evenly."""
        model = self.model
        rate = getattr(self.ceilings, self.quantization)
        dense_macs = sum(block.num_parameters for block in (*model.mixers, *model.mlps))
        dense_macs += sum(moe.num_dense_parameters for moe in model.moes)
        seconds = self._seconds(self.weights.dense, num_tokens * dense_macs / rate)
        for moe in model.moes:
            num_bytes = self.weights.experts / len(model.moes) * moe.num_touched(num_tokens) / moe.num_experts
            seconds += self._seconds(
                num_bytes, num_tokens * moe.num_experts_per_token * moe.expert.num_parameters / rate
            )
        head_macs = num_logit_rows * model.vocab_size * model.hidden_size
        return seconds + self._seconds(self.weights.head, head_macs / self.ceilings.int8)

    def _mixing(self, num_tokens: int, num_sequences: int, mean_context: float, num_kv_tokens: int) -> float:
        model = self.model
        kv_bytes = 0.0
        attention_macs = 0.0
        for attention in model.attentions:
            reach = attention.sliding_window or num_kv_tokens
            token_bytes = 4 * attention.num_kv_heads * attention.head_size
            kv_bytes += token_bytes * min(num_kv_tokens, num_sequences * reach + num_tokens)
            attention_macs += 2 * attention.q_size * min(mean_context, reach)
        state_size = sum(mixer.recurrent_state_size for mixer in model.mixers if isinstance(mixer, DeltaRuleSpec))
        attention_seconds = num_tokens * attention_macs / (self.ceilings.int16 or self.ceilings.float32)
        state_seconds = num_tokens * _DELTA_RULE_MACS * state_size / self.ceilings.float32
        attending = self._seconds(kv_bytes, attention_seconds)
        return attending + self._seconds(num_sequences * state_bytes(model), state_seconds)

    def _seconds(self, num_bytes: float, computing_seconds: float) -> float:
        return max(num_bytes / self.ceilings.memory, computing_seconds)
