"""Reads and writes parts of recurrent states, which run on through lists of blocks."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tokenmill.backends.cache_map import FLOAT32_BYTES
from tokenmill.backends.torch.cache import KvCache
from tokenmill.backends.torch.states import NO_STATE, StateBatch


class PagedRows:
    """Rows of float32 at fixed offsets in any state. A slot is an index into those offsets.

    No shape depends on data and nothing waits for the device, so it can be captured. `NO_STATE` reads as zeros, and
    what is written to it goes to the cache's spare block.
    """

    def __init__(self, cache: KvCache, width: int, offsets_bytes: Sequence[int]) -> None:
        device = cache.stripes.device
        self._spare_block = cache.spare_block

        # A row is moved in the longest pieces that cross no stripe.
        _, num_blocks, stripe_bytes = cache.stripes.shape
        row_bytes = width * FLOAT32_BYTES
        piece_bytes = math.gcd(row_bytes, stripe_bytes, *offsets_bytes)
        self._pieces = cache.stripes.view(torch.float32).view(-1, piece_bytes // FLOAT32_BYTES)
        self._pieces_per_stripe = stripe_bytes // piece_bytes

        # [slot, piece]
        row_offsets = torch.tensor(offsets_bytes, dtype=torch.int64, device=device)
        offsets = row_offsets[:, None] + torch.arange(0, row_bytes, piece_bytes, device=device)
        self._list_entries = offsets // cache.block_bytes
        stripes = offsets % cache.block_bytes // stripe_bytes
        self._in_block_0 = (stripes * num_blocks * stripe_bytes + offsets % stripe_bytes) // piece_bytes

    def read(self, batch: StateBatch, states: Tensor, slots: Tensor | int) -> Tensor:
        """A new row for each state and slot, which are broadcast together."""
        rows = self._pieces[self._addresses(batch, states, slots)].flatten(-2)
        return rows.masked_fill_((states == NO_STATE)[..., None], 0)

    def write(self, batch: StateBatch, states: Tensor, slots: Tensor | int, rows: Tensor) -> None:
        addresses = self._addresses(batch, states, slots)
        self._pieces[addresses] = rows.reshape(*addresses.shape, -1)

    def _addresses(self, batch: StateBatch, states: Tensor, slots: Tensor | int) -> Tensor:
        """[..., piece]: rows of `self._pieces`."""
        is_kept = (states != NO_STATE)[..., None]
        entries = (states[..., None] + self._list_entries[slots]).where(is_kept, 0)
        blocks = batch.blocks[entries].where(is_kept, self._spare_block)
        return self._in_block_0[slots] + blocks * self._pieces_per_stripe
