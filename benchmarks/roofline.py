"""The least time that work could take, calculated from a model's shape and the machine's measured ceilings."""

from dataclasses import dataclass, replace

from tokenmill.settings import Quantization
from tokenmill.sizing.memory import weight_bytes
from tokenmill.sizing.shape import Shape
from tokenmill.telemetry.profile import Ceilings


@dataclass(frozen=True)
class Roofline:
    shape: Shape
    quantization: Quantization
    ceilings: Ceilings

    def prefill(self, start: int, end: int) -> float:
        return self._step(end - start, 1, (start + end) / 2, end)

    def decode(self, users: int, context: int, shared: int = 0) -> float:
        """One token for each user. The first `shared` tokens of their contexts need reading only once."""
        return self._step(users, users, context, shared + users * (context - shared))

    def _step(self, tokens: int, logit_rows: int, mean_context: float, kv_tokens: int) -> float:
        shape, ceilings = self.shape, self.ceilings
        head_bytes = weight_bytes(replace(shape, layers=0), self.quantization, 2, tied=True)
        layer_bytes = weight_bytes(shape, self.quantization, 2, tied=True) - head_bytes
        layer_macs = shape.layers * shape.hidden * (2 * shape.query_width + 2 * shape.kv_width + 3 * shape.intermediate)
        attention_macs = shape.layers * 2 * shape.query_width * mean_context
        parts = [
            (layer_bytes, tokens * layer_macs / getattr(ceilings, self.quantization)),
            (head_bytes, logit_rows * shape.vocabulary * shape.hidden / ceilings.int8),
            (kv_tokens * shape.kv_bytes_per_token(), tokens * attention_macs / ceilings.float32),
        ]
        return float(sum(max(moved / ceilings.memory, computing) for moved, computing in parts))
