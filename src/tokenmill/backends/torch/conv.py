"""A depthwise causal convolution over paged state, in plain PyTorch. It can be captured."""

import torch
from torch import Tensor

from tokenmill.backends.cache_map import FLOAT32_BYTES
from tokenmill.backends.ops import ConvLayer
from tokenmill.backends.torch.cache import KvCache
from tokenmill.backends.torch.paged_rows import PagedRows
from tokenmill.backends.torch.states import NO_STATE, StateBatch


class Convolution:
    def __init__(self, layer: ConvLayer, cache: KvCache) -> None:
        device = cache.stripes.device
        place = cache.map.conv_places[layer]
        self._taps = torch.tensor(layer.taps, device=device)
        self._bias = torch.tensor(layer.bias, device=device)
        self._history = layer.kernel_size - 1
        self._own_rows = place.own.rows
        # The slots are the rows of the request's own ring, and then those of a snapshot's.
        row_bytes = layer.width * FLOAT32_BYTES
        offsets = [ring.offset + row * row_bytes for ring in (place.own, place.snapshot) for row in range(ring.rows)]
        self._inputs = PagedRows(cache, layer.width, offsets)
        self._countdown = torch.arange(-place.own.rows, 0, device=device)

    def __call__(self, x: Tensor, batch: StateBatch) -> Tensor:
        first_rows, starts, ends, reads, writes = batch.chunks.T[..., None]
        history = self._history
        last_few = self._countdown[-history:]

        positions = starts + last_few
        slots = torch.where(reads == writes, positions % self._own_rows, self._snapshot_slots(positions))
        before = self._inputs.read(batch, reads.where(positions >= 0, NO_STATE), slots).flatten(0, 1)
        inputs = torch.cat([before, x.float()])

        def input_rows(chunks: Tensor, positions: Tensor) -> Tensor:
            """Rows of `inputs`. Positions from before the chunk's history give its first."""
            offsets = (positions - starts[chunks]).clamp(min=-history)
            ends_before = (chunks[:, None] + 1) * history
            rows: Tensor = offsets + torch.where(offsets < 0, ends_before, len(before) + first_rows[chunks])
            return rows

        def save(chunks: Tensor, states: Tensor, positions: Tensor, slots: Tensor) -> None:
            states = states.where(positions >= starts[chunks] - history, NO_STATE)
            self._inputs.write(batch, states, slots, inputs[input_rows(chunks, positions)])

        positions = ends + self._countdown
        save(torch.arange(len(starts), device=x.device), writes, positions, positions % self._own_rows)
        snapshot_chunks, snapshot_ends, snapshot_states = batch.snapshots.T
        positions = snapshot_ends[:, None] + last_few
        save(snapshot_chunks, snapshot_states[:, None], positions, self._snapshot_slots(positions))

        rows = torch.arange(len(x), device=x.device)[:, None]
        earlier = input_rows(batch.token_chunks, rows + (starts - first_rows)[batch.token_chunks] + last_few)
        out = torch.addcmul(self._bias, inputs[len(before) :], self._taps[-1])
        for tap in range(history):
            out.addcmul_(inputs[earlier[:, tap]], self._taps[tap])
        return out.to(x.dtype)

    def replay(self, batch: StateBatch, states: Tensor, positions: Tensor) -> Tensor:
        """The outputs of the last step's drafts, from requests' own rings. It must run before this step's tokens."""
        seen = positions[:, None] + 1 + torch.arange(-len(self._taps), 0, device=positions.device)
        inputs = self._inputs.read(batch, states[:, None].where(seen >= 0, NO_STATE), seen % self._own_rows)
        return self._bias + (inputs * self._taps).sum(1)

    def _snapshot_slots(self, positions: Tensor) -> Tensor:
        return self._own_rows + positions % self._history
