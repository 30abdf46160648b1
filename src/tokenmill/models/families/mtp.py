"""How a family names its multi-token prediction (MTP) head."""

from dataclasses import astuple, dataclass
from typing import Self


@dataclass(frozen=True, kw_only=True)
class MtpNames:
    """Modules of a checkpoint. `{num_layers}` stands for the model's number of layers."""

    embedding_norm: str
    hidden_norm: str
    projection: str
    """Its input is the normed embedding, and then the normed hidden state."""
    layer: str
    final_norm: str

    def after(self, num_layers: int) -> Self:
        names = (name.format(num_layers=num_layers) for name in astuple(self))
        return type(self)(**dict(zip(vars(self), names, strict=True)))


GGUF_MTP_NAMES = MtpNames(
    embedding_norm="model.layers.{num_layers}.nextn.enorm",
    hidden_norm="model.layers.{num_layers}.nextn.hnorm",
    projection="model.layers.{num_layers}.nextn.eh_proj",
    layer="model.layers.{num_layers}",
    final_norm="model.layers.{num_layers}.nextn.shared_head_norm",
)
"""The same for every family: a block after the last."""
