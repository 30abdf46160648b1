"""Keys and values on a device."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenmill.backends.ops import AttentionLayer
from tokenmill.backends.torch.weights import Norm
from tokenmill.sizing.limits import BLOCK_SIZE, Limits
from tokenmill.sizing.shape import Shape


@dataclass(frozen=True)
class Attending:
    """All that a layer's attention needs. Keys and values are [block, head, token, dimension]."""

    keys: Tensor
    values: Tensor
    table: int
    tables: int
    query_heads: int
    scale: float
    window: int
    norms: Norm | None
    """Two rows of weights: the queries' and the keys'."""
    sinks: Tensor | None


class KvCache:
    def __init__(self, shape: Shape, limits: Limits, dtype: torch.dtype, device: torch.device) -> None:
        self._shape, self._paging = shape, limits.paging
        sizes = limits.paging.depth(shape.layers), 2, limits.blocks, shape.kv_heads, BLOCK_SIZE, shape.head_size
        self._data = torch.zeros(sizes, dtype=dtype, device=device)
        self.block_bytes = self._data.nbytes // limits.blocks

    def bytes_of(self, block: int) -> Tensor:
        return self._data[:, :, block].view(torch.uint8)

    def read(self, block: int, into: NDArray[np.uint8], /) -> None:
        torch.from_numpy(into).copy_(self.bytes_of(block).flatten())

    def write(self, block: int, packed: NDArray[np.uint8], /) -> None:
        target = self.bytes_of(block)
        target.copy_(torch.from_numpy(packed).view(target.shape))

    def attending(self, layer: AttentionLayer) -> Attending:
        (table, place), query, key = self._paging.place(layer.index), layer.query_norm, layer.key_norm
        return Attending(
            self._data[place, 0],
            self._data[place, 1],
            table,
            self._paging.tables,
            self._shape.query_heads,
            layer.scale,
            layer.window or 1 << 30,
            Norm(torch.stack([query.weight, key.weight]), query.epsilon) if query and key else None,
            None if layer.sinks is None else torch.tensor(layer.sinks, device=self._data.device),
        )
