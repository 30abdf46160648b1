"""A gated MLP. Ranks share it by its inner channels."""

from tokenmill.backends.ops import Ops, Tensor
from tokenmill.models.layers.linear import ColumnParallelLinear, RowParallelLinear
from tokenmill.models.loader import Loader
from tokenmill.models.spec import MLPSpec
from tokenmill.sizing.parallel import GROUP


class MLP:
    def __init__(self, load: Loader, spec: MLPSpec, layer: str) -> None:
        prefix = f"{layer}.mlp"
        channels = load.part.share(spec.intermediate_size, GROUP)
        sizes = {"gate_proj": spec.intermediate_size, "up_proj": spec.intermediate_size}
        gate_up = load.linear(prefix, sizes, spec.hidden_size, spec.bias, fused="gate_up_proj")
        self.gate_up_proj = ColumnParallelLinear(
            load, gate_up, [channels] * 2, name="gate and up", gate=spec.activation
        )
        down = load.linear(prefix, {"down_proj": spec.hidden_size}, spec.intermediate_size, spec.bias)
        self.down_proj = RowParallelLinear(load, down, channels, name="down")

    def __call__(self, ops: Ops, x: Tensor, residual: Tensor) -> Tensor:
        return self.down_proj(ops, self.gate_up_proj(ops, x))
