"""Host memory as a tier of the KV cache."""

from collections import OrderedDict

import torch

from tokenmill.backends.torch.cache import KvCache

# A cautious figure for PCIe.
_BYTES_PER_SECOND = 10e9
# PyTorch rounds each pinned allocation up to a power of two.
_PIECE_BYTES = 256 << 20


class HostTier:
    """A block is copied out only when it is about to be overwritten. Copies go on the steps' own stream, so they are
    in order with the steps and with each other, and the host never waits for one.
    """

    def __init__(self, cache: KvCache, capacity: int) -> None:
        self.seconds_per_block = cache.block_bytes / _BYTES_PER_SECOND
        self._cache = cache
        count, each = capacity // cache.block_bytes, max(1, _PIECE_BYTES // cache.block_bytes)
        shapes = ((min(each, count - first), cache.block_bytes) for first in range(0, count, each))
        self._free = [
            slot for shape in shapes for slot in torch.empty(shape, dtype=torch.uint8, pin_memory=cache.is_cuda)
        ]
        self._held: OrderedDict[bytes, torch.Tensor] = OrderedDict()
        self._offered: dict[int, bytes] = {}

    def __contains__(self, key: bytes) -> bool:
        return key in self._held

    def expect(self, keys: list[bytes]) -> None:
        for key in reversed(keys):
            self._held.move_to_end(key)

    def load(self, key: bytes, block: int) -> bool:
        if key in self._held:
            self._cache.copy_in(block, self._held[key])
        return key in self._held

    def keep(self, chain: list[tuple[bytes, int]]) -> None:
        self._offered.update((block, key) for key, block in chain)

    def overwritten(self, block: int) -> None:
        if (key := self._offered.pop(block, None)) is None:
            return
        if key not in self._held:
            self._held[key] = self._free.pop() if self._free else self._held.popitem(last=False)[1]
            self._cache.copy_out(block, self._held[key])
        self._held.move_to_end(key)
