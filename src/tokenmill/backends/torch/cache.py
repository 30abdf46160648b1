"""The cache's blocks on a device."""

import threading
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenmill.backends.cache_map import CacheMap
from tokenmill.backends.ops import AttentionLayer, BlockMemory, Forward
from tokenmill.backends.torch.weights import FP8, Norm
from tokenmill.kv.spec import BLOCK_SIZE
from tokenmill.sizing.limits import Limits

_NO_WINDOW = 1 << 30


@dataclass(frozen=True, kw_only=True)
class PagedAttention:
    """All that a layer's kernels need. Keys and values are [block, head, token, dimension]."""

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
    stores_kv: bool = True
    value_norm: Norm | None = None
    k_equals_v: bool = False
    bidirectional_images: bool = False
    """Whether a token's context stops at the batch's `visible_ends`."""


class KvCache:
    def __init__(self, forward: Forward, limits: Limits, dtype: torch.dtype, device: torch.device) -> None:
        if dtype == FP8:
            self.map = CacheMap(forward, limits, "fp8")
        else:
            self.map = CacheMap(forward, limits, "float16", widening=dtype.itemsize // 2)
        self._dtype = dtype
        self.block_bytes = self.map.block_bytes
        self.spare_block = limits.blocks
        """Takes the recurrent state that is not to be kept. Only a model with such state has it."""
        num_blocks = limits.blocks + bool(self.map.conv_places)
        stripe_bytes = self.map.stripe_bytes(self._key_bytes)
        sizes = self.block_bytes // stripe_bytes, num_blocks, stripe_bytes
        self.stripes = torch.zeros(sizes, dtype=torch.uint8, device=device)
        """[stripe, block, byte]. A stripe is one layer's keys or values, or if layers differ, the whole block."""
        # A block is not contiguous, and a copy must never need memory. The second is for copies that wait.
        self._scratch = torch.empty(2, self.block_bytes, dtype=torch.uint8, device=device)
        self._waiting = threading.Lock()
        self.is_cuda = self.stripes.is_cuda

    def copy_out(self, block: int, host: Tensor, waits: bool = False) -> None:
        source = self.stripes[:, block]
        scratch = self._scratch[int(waits)]
        scratch.view(source.shape).copy_(source)
        host.copy_(scratch, non_blocking=not waits)

    def copy_in(self, block: int, host: Tensor, waits: bool = False) -> None:
        target = self.stripes[:, block]
        scratch = self._scratch[int(waits)]
        scratch.copy_(host, non_blocking=not waits)
        target.copy_(scratch.view(target.shape))

    def read(self, block: int, into: NDArray[np.uint8], /) -> None:
        with self._waiting:
            self.copy_out(block, torch.from_numpy(into), waits=True)

    def write(self, block: int, packed: NDArray[np.uint8], /) -> None:
        with self._waiting:
            self.copy_in(block, torch.from_numpy(packed), waits=True)
            if self.is_cuda:
                torch.cuda.current_stream(self.stripes.device).synchronize()

    def aside(self) -> BlockMemory:
        """Copies that come after the steps submitted so far, and wait for no later one."""
        if self.is_cuda:
            return _SideStream(self, self.stripes.device)
        return self

    def attention(self, layer: AttentionLayer[Norm]) -> PagedAttention:
        place = self.map.kv_places[layer]
        return PagedAttention(
            keys=self._view(place.offset_bytes, layer),
            values=self._view(place.offset_bytes + self._key_bytes(layer), layer),
            table=place.table,
            tables=self.map.num_tables,
            query_heads=layer.num_heads,
            scale=layer.scale,
            window=layer.window or _NO_WINDOW,
            norms=_stacked_norms(layer),
            sinks=None if layer.sinks is None else torch.tensor(layer.sinks, device=self.stripes.device),
            stores_kv=layer.stores_kv,
            value_norm=layer.value_norm if layer.stores_kv else None,
            k_equals_v=layer.k_equals_v,
            bidirectional_images=layer.bidirectional_images or not layer.causal,
        )

    def _key_bytes(self, layer: AttentionLayer[Norm]) -> int:
        """In one block."""
        return BLOCK_SIZE * layer.kv_width * self._dtype.itemsize

    def _view(self, offset: int, layer: AttentionLayer[Norm]) -> Tensor:
        stripe, start = divmod(offset, self.stripes.shape[2])
        own = self.stripes[stripe, :, start : start + self._key_bytes(layer)]
        return own.view(self._dtype).view(-1, layer.num_kv_heads, BLOCK_SIZE, layer.head_size)


def _stacked_norms(layer: AttentionLayer[Norm]) -> Norm | None:
    query = layer.query_norm
    key = layer.key_norm if layer.stores_kv else query
    if query and key:
        return Norm(torch.stack([query.weight, key.weight]), query.epsilon)
    if query or key:
        raise ValueError("the kernels norm both queries and keys, or neither")
    return None


class _SideStream:
    def __init__(self, cache: KvCache, device: torch.device) -> None:
        self.block_bytes = cache.block_bytes
        self._cache = cache
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._stream.wait_stream(torch.cuda.default_stream(device))

    def read(self, block: int, into: NDArray[np.uint8], /) -> None:
        with torch.cuda.stream(self._stream):
            self._cache.read(block, into)

    def write(self, block: int, packed: NDArray[np.uint8], /) -> None:
        with torch.cuda.stream(self._stream):
            self._cache.write(block, packed)
