"""A step's recurrent states, as tensors whose shapes depend only on its size, so that a CUDA graph can read them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from tokenmill.backends.cache_map import CacheMap
from tokenmill.backends.step import Step
from tokenmill.backends.torch.segments import NO_STATE as NO_STATE
from tokenmill.backends.torch.segments import Segments, StagedChunk, decode_segments, plan_segments
from tokenmill.kv.spec import blocks_for
from tokenmill.sizing.limits import Limits

# The delta rule copies its matrices out of the blocks, for so many floats at once: 64 MiB.
_GROUP_FLOATS = 1 << 24


@dataclass(frozen=True)
class StateBatch:
    """Views of one buffer that never moves. A state is given by where its list starts in `blocks`, or `NO_STATE`."""

    token_chunks: Tensor
    """For each token, its chunk."""
    chunks: Tensor
    """[chunk, 5]: its first row, start and end, the state that it reads, and the one that it writes."""
    snapshots: Tensor
    """[snapshot, 3]: its chunk, its position and its state. Each chunk has at least one, and a decode exactly one."""
    blocks: Tensor
    segments: Segments | None = None
    """Only for a model with a delta rule. These are views too, if the step `fits_graph`."""


class StateStaging:
    def __init__(self, cache_map: CacheMap, limits: Limits, device: torch.device) -> None:
        self._cache_map = cache_map
        self._own_blocks = -(-cache_map.own_state_bytes // cache_map.block_bytes)
        self._snapshot_blocks = -(-cache_map.snapshot_bytes // cache_map.block_bytes)
        max_chunks = max(limits.max_seqs, limits.max_logit_rows)
        max_snapshots = max_chunks + blocks_for(limits.max_step_tokens)
        max_blocks = max_chunks * (self._own_blocks + self._snapshot_blocks) + max_snapshots * self._snapshot_blocks
        self._sizes = [limits.max_step_tokens, 5 * max_chunks, 3 * max_snapshots, max_blocks]
        self._starts = [0, *itertools.accumulate(self._sizes[:-1])]
        self._buffer = torch.zeros(sum(self._sizes), dtype=torch.int64, device=device)
        matrix_floats = [layer.value_width * layer.key_head_size for layer in cache_map.delta_rule_places]
        self._max_group_size = max(1, _GROUP_FLOATS // max(matrix_floats, default=1))
        self._known: dict[int, tuple[list[int], NDArray[np.int64]]] = {}
        """The last step's own states, by first block. A state has hundreds, which are checked and converted once."""

    def fits_graph(self, step: Step) -> bool:
        """Whether the tensors of a decode step depend only on its size. Drafts change the delta rule's segments."""
        return not self._cache_map.delta_rule_places or not any(chunk.drafted or chunk.num_replayed for chunk in step)

    def stage(self, step: Step, padded_to: int) -> StateBatch:
        """Each row of padding is a chunk with no state."""
        staged, blocks = self._list_states(step)
        token_chunks: list[int] = []
        chunks = []
        snapshots = []
        for index, each in enumerate(staged):
            chunk = each.chunk
            chunks.append((each.first_row, chunk.start, chunk.end, each.read, each.write))
            token_chunks += [index] * (chunk.end - chunk.start)
            for position, state in each.snapshots.items() or [(chunk.end, NO_STATE)]:
                snapshots.append((index, position, state))
        for row in range(len(token_chunks), padded_to):
            token_chunks.append(len(chunks))
            snapshots.append((len(chunks), 1, NO_STATE))
            chunks.append((row, 0, 1, NO_STATE, NO_STATE))

        views = self._send([token_chunks, chunks, snapshots, blocks])
        batch = StateBatch(
            token_chunks=views[0],
            chunks=views[1].view(-1, 5),
            snapshots=views[2].view(-1, 3),
            blocks=self._buffer[self._starts[-1] :],
        )
        if not self._cache_map.delta_rule_places:
            return batch
        if len(token_chunks) == len(chunks) and self.fits_graph(step):
            states = batch.chunks[:, 3], batch.chunks[:, 4], batch.snapshots[:, 2]
            return replace(batch, segments=decode_segments(batch.token_chunks, *states, self._max_group_size))
        segments = plan_segments(staged, len(token_chunks), self._max_group_size, self._buffer.device)
        return replace(batch, segments=segments)

    def _list_states(self, step: Step) -> tuple[list[StagedChunk], NDArray[np.int64]]:
        """Also returns the blocks of all the step's states, end to end."""
        lists = [np.zeros(0, np.int64)]
        num_blocks = 0

        def add(blocks: list[int] | NDArray[np.int64], count: int) -> int:
            nonlocal num_blocks
            lists.append(np.asarray(blocks[:count], np.int64))
            num_blocks += count
            return num_blocks - count

        staged = []
        first_row = 0
        last_known, self._known = self._known, {}
        for chunk in step:
            read = write = NO_STATE
            snapshots = {}
            state = chunk.state
            if state:
                known = last_known.get(state.write[0]) if state.write else None
                is_known = known is not None and known[0] == state.write
                self._cache_map.check_state(chunk, is_own_checked=is_known)
                if known is None or not is_known:
                    known = list(state.write), np.array(state.write, np.int64)
                self._known[state.write[0]] = known
                write = add(known[1], self._own_blocks)
                if state.read == state.write:
                    read = write
                elif state.read:
                    read = add(state.read, self._snapshot_blocks)
                snapshots = {position: add(blocks, self._snapshot_blocks) for position, blocks in state.snapshots}
            staged.append(StagedChunk(chunk=chunk, first_row=first_row, read=read, write=write, snapshots=snapshots))
            first_row += chunk.end - chunk.start
        return staged, np.concatenate(lists)

    def _send(self, parts: Sequence[ArrayLike]) -> list[Tensor]:
        arrays = [np.asarray(part, np.int64).ravel() for part in parts]
        # PyTorch does not reuse pinned memory until the copy from it is done.
        host = torch.zeros(self._starts[-1] + len(arrays[-1]), dtype=torch.int64, pin_memory=self._buffer.is_cuda)
        views = []
        for array, start, size in zip(arrays, self._starts, self._sizes, strict=True):
            if len(array) > size:
                raise ValueError("the step is larger than the limits that the program was compiled for")
            host.numpy()[start : start + len(array)] = array
            views.append(self._buffer[start : start + len(array)])
        self._buffer[: len(host)].copy_(host, non_blocking=True)
        return views
