"""A step's tokens, positions and block tables, sent to the device in one copy."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from tokenmill.backends.ops import AttentionLayer, Forward
from tokenmill.backends.step import Step
from tokenmill.backends.torch.states import StateBatch, StateStaging
from tokenmill.backends.tracing import trace
from tokenmill.kv.spec import BLOCK_SIZE, blocks_for
from tokenmill.models.rope import Rope
from tokenmill.sizing.limits import Limits

NOWHERE = -1
_ITEM_FIELDS = 4
# Kernels are compiled for pointers that are aligned to this many 32-bit integers.
_ALIGNMENT = 4


@dataclass(frozen=True)
class Batch:
    """Views of one buffer that never moves, so a captured graph reads each new step through them."""

    is_decode: bool
    """Whether each row is a request of its own, and gives logits."""
    embeddings: Sequence[tuple[int, bytes, int]]
    """First rows, each with a chunk's `embeddings` from there on, and their width. Never in a graph's step."""
    tokens: Tensor
    pending_rows: Tensor
    """For each token, the row of the last step's samples that replaces it, or `NOWHERE`."""
    positions: Tensor
    stores: Tensor
    """For each token, where in `blocks` its first table's block is. `NOWHERE` for padding."""
    singles: Tensor
    """Work for attention: a first row, a number of rows, a first position, and where its request's blocks start."""
    tiles: Tensor
    """The same for chunks of more than one token."""
    tile_tokens: int
    """The most that a tile has."""
    logit_rows: Tensor
    blocks: Tensor
    states: StateBatch | None = None
    """Only for a model with recurrent state."""
    rope_positions: Tensor | None = None
    """[token, 3]. This and the next three are there only if `Extras` asks for them."""
    visible_ends: Tensor | None = None
    """For each token, where its context ends if images are bidirectional."""
    chunk_ends: Tensor | None = None
    """For each token, where its context ends in a layer that is not causal."""
    logit_singles: Tensor | None = None
    """As `singles`, for each row of logits."""

    def of_logit_rows(self) -> "Batch":
        """For attention, if the step had only those rows. They store nothing."""
        if self.is_decode:
            return self
        assert self.logit_singles is not None
        return replace(
            self,
            positions=self.positions[self.logit_rows],
            stores=torch.full_like(self.logit_rows, NOWHERE),
            singles=self.logit_singles,
            tiles=self.tiles[:0],
            visible_ends=None if self.visible_ends is None else self.visible_ends[self.logit_rows],
            chunk_ends=None if self.chunk_ends is None else self.chunk_ends[self.logit_rows],
        )


@dataclass(frozen=True, kw_only=True)
class Extras:
    """The parts of a `Batch` that only some models read."""

    rope_positions: bool = False
    visible_ends: bool = False
    chunk_ends: bool = False
    logit_singles: bool = False

    @staticmethod
    def of(forward: Forward) -> "Extras":
        arguments = [argument for call in trace(forward) for argument in call.arguments]
        layers = [each for each in arguments if isinstance(each, AttentionLayer)]
        return Extras(
            rope_positions=any(each.axes for each in arguments if isinstance(each, Rope)),
            visible_ends=any(layer.bidirectional_images for layer in layers),
            chunk_ends=any(not layer.causal for layer in layers),
            logit_singles=any(layer.logit_rows_only for layer in layers),
        )


_NO_EXTRAS = Extras()


class Staging:
    """The host has two buffers, so one can be filled while the device has yet to copy the other."""

    def __init__(
        self,
        limits: Limits,
        tile_tokens: int,
        device: torch.device,
        states: StateStaging | None = None,
        extras: Extras = _NO_EXTRAS,
    ) -> None:
        self._extras = extras
        self._states = states
        self._num_tables = limits.cache.num_tables
        self._tile_tokens = tile_tokens
        max_tokens = limits.max_step_tokens
        max_chunks = max(limits.max_seqs, limits.max_logit_rows)
        self._sizes = {
            "tokens": max_tokens,
            "pending_rows": max_tokens,
            "positions": max_tokens,
            "stores": max_tokens,
            "singles": _ITEM_FIELDS * max_chunks,
            "tiles": _ITEM_FIELDS * (max_chunks + max_tokens // tile_tokens),
            "logit_rows": limits.max_logit_rows,
            "rope_positions": 3 * max_tokens * extras.rope_positions,
            "visible_ends": max_tokens * extras.visible_ends,
            "chunk_ends": max_tokens * extras.chunk_ends,
            "logit_singles": _ITEM_FIELDS * limits.max_logit_rows * extras.logit_singles,
            # Last, so that only the part in use is copied. Drafts may run a little past the context.
            "blocks": max_chunks * (blocks_for(limits.max_model_len) + 1) * self._num_tables,
        }
        self._offsets = {}
        total = 0
        for name, size in self._sizes.items():
            self._offsets[name] = total
            total += size + -size % _ALIGNMENT

        is_cuda = device.type == "cuda"
        self._device = torch.zeros(total, dtype=torch.int32, device=device)
        self._hosts = [torch.zeros(total, dtype=torch.int32, pin_memory=is_cuda) for _ in range(2)]
        self._copied: list[torch.cuda.Event] = []
        """For each host buffer on a GPU, the end of its last copy."""
        if is_cuda:
            self._copied = [torch.cuda.Event() for _ in self._hosts]  # type: ignore[no-untyped-call]

    def stage(self, step: Step, padded_to: int = 0) -> Batch:
        """Rows of padding read the first position of some block, and store nothing."""
        tokens: list[int] = []
        blocks: list[int] = []
        logit_rows: list[int] = []
        items = []
        pending = {}
        embeddings = []
        for chunk in step:
            first_row = len(tokens)
            items.append((first_row, chunk.end - chunk.start, chunk.start, len(blocks)))
            tokens += chunk.tokens[chunk.start : chunk.end]
            blocks += chunk.blocks[: blocks_for(chunk.end) * self._num_tables]
            logit_rows += range(len(tokens) - chunk.logit_rows, len(tokens))
            if chunk.pending_row >= 0:
                pending[len(tokens) - 1] = chunk.pending_row
            for position, data in chunk.embeddings:
                embeddings.append((first_row + position - chunk.start, data, chunk.embedding_width))

        num_real_rows = len(tokens)
        if padded_to > num_real_rows:
            items += [(row, 1, 0, len(blocks)) for row in range(num_real_rows, padded_to)]
            tokens += [0] * (padded_to - num_real_rows)
            blocks += [0] * self._num_tables

        item_array = np.array(items, np.int32)
        first_rows, counts, starts, block_offsets = item_array.T
        positions = np.arange(len(tokens)) + np.repeat(starts - first_rows, counts)
        stores = np.repeat(block_offsets, counts) + positions // BLOCK_SIZE * self._num_tables
        stores[num_real_rows:] = NOWHERE
        pending_rows = np.full(len(tokens), NOWHERE)
        pending_rows[list(pending)] = list(pending.values())

        # A step with no logits still computes a row, since no kernel can be launched over none.
        logit_rows = logit_rows or [0]
        extras = {}
        if self._extras.rope_positions:
            extras["rope_positions"] = _rope_positions(step, first_rows, positions)
        if self._extras.visible_ends:
            extras["visible_ends"] = _visible_ends(step, first_rows, positions)
        if self._extras.chunk_ends:
            extras["chunk_ends"] = np.repeat(starts + counts, counts)
        if self._extras.logit_singles:
            rows = np.arange(len(logit_rows))
            own_offsets = np.repeat(block_offsets, counts)[logit_rows]
            extras["logit_singles"] = np.stack([rows, np.ones_like(rows), positions[logit_rows], own_offsets], 1)

        views = self._send(
            tokens=tokens,
            pending_rows=pending_rows,
            positions=positions,
            stores=stores,
            singles=item_array[counts == 1],
            tiles=self._tiles(items),
            logit_rows=logit_rows,
            blocks=blocks,
            **extras,
        )
        return Batch(
            is_decode=is_decode(step),
            embeddings=embeddings,
            tokens=views["tokens"],
            pending_rows=views["pending_rows"],
            positions=views["positions"],
            stores=views["stores"],
            singles=views["singles"].view(-1, _ITEM_FIELDS),
            tiles=views["tiles"].view(-1, _ITEM_FIELDS),
            tile_tokens=self._tile_tokens,
            logit_rows=views["logit_rows"],
            # All of it, since a graph replays steps with more blocks than it was captured with.
            blocks=self._device[self._offsets["blocks"] :],
            states=self._states.stage(step, padded_to) if self._states else None,
            rope_positions=views["rope_positions"].view(-1, 3) if self._extras.rope_positions else None,
            visible_ends=views.get("visible_ends"),
            chunk_ends=views.get("chunk_ends"),
            logit_singles=views["logit_singles"].view(-1, _ITEM_FIELDS) if self._extras.logit_singles else None,
        )

    def fits_graph(self, step: Step) -> bool:
        return is_decode(step) and (self._states is None or self._states.fits_graph(step))

    def _tiles(self, items: list[tuple[int, int, int, int]]) -> list[tuple[int, int, int, int]]:
        size = self._tile_tokens
        tiles = []
        for first_row, count, start, block_offset in items:
            if count > 1:
                for done in range(0, count, size):
                    tiles.append((first_row + done, min(size, count - done), start + done, block_offset))
        return tiles

    def _send(self, **parts: ArrayLike) -> dict[str, Tensor]:
        """Returns each part's view on the device."""
        self._hosts.reverse()
        self._copied.reverse()
        if self._copied:
            self._copied[0].synchronize()
        host = self._hosts[0].numpy()
        views = {}
        num_used = 0
        for name, part in parts.items():
            values = np.asarray(part, np.int32).ravel()
            if len(values) > self._sizes[name]:
                raise ValueError("the step is larger than the limits that the program was compiled for")
            start = self._offsets[name]
            end = start + len(values)
            host[start:end] = values
            views[name] = self._device[start:end]
            num_used = max(num_used, end)

        self._device[:num_used].copy_(self._hosts[0][:num_used], non_blocking=True)
        if self._copied:
            self._copied[0].record()
        return views


def _rope_positions(step: Step, first_rows: NDArray[np.int32], positions: NDArray[np.int64]) -> NDArray[np.int64]:
    parts = np.repeat(positions[:, None], 3, 1)
    for chunk, first_row in zip(step, first_rows, strict=False):
        if chunk.images:
            own = [chunk.rope_position(position) for position in range(chunk.start, chunk.end)]
            parts[first_row : first_row + len(own)] = own
    return parts


def _visible_ends(step: Step, first_rows: NDArray[np.int32], positions: NDArray[np.int64]) -> NDArray[np.int64]:
    ends = positions + 1
    for chunk, first_row in zip(step, first_rows, strict=False):
        for image in chunk.images:
            if image.start < chunk.end and image.end > chunk.start:
                row_of_0 = first_row - chunk.start
                ends[row_of_0 + max(image.start, chunk.start) : row_of_0 + image.end] = image.end
    return ends


def is_decode(step: Step) -> bool:
    return all(chunk.end - chunk.start == chunk.logit_rows == 1 and not chunk.embeddings for chunk in step)


def buckets(max_size: int) -> list[int]:
    """Sizes of decode step that get a graph. Few rows cost little beside the weights, so padding is cheap."""
    sizes = [1, 2, 4, 8, 16, 24, 32, 48, 64, *range(96, 257, 32), *range(320, 513, 64)]
    return sorted({min(size, max_size) for size in sizes})
