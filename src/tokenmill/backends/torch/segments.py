"""Cuts a step's tokens into the segments that the delta rule computes at once. All its layers share the result.

A segment ends wherever the matrices must be saved: at a snapshot, and before a chunk's drafts.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tokenmill.backends.step import Chunk

NO_STATE = -1
NO_ROW = -1
# The work within a segment grows with its square, and segments run one after another.
_MAX_SEGMENT_TOKENS = 64


class StagedChunk(NamedTuple):
    """A state is given by where its list starts in the step's blocks, or `NO_STATE`."""

    chunk: Chunk
    first_row: int
    read: int
    write: int
    snapshots: dict[int, int]
    """States, by position."""


@dataclass(frozen=True, kw_only=True)
class SegmentGroup:
    """Chunks that have as many segments, of about the same length."""

    rows: Tensor
    """[segment, chunk, token]: a row of the step, or after those of `Segments.replayed`. `NO_ROW` pads."""
    reads: Tensor
    """For each chunk, the state that it starts from."""
    writes: Tensor
    """For each chunk, its own state."""
    own_saves: dict[int, Tensor]
    """For some segments, each chunk's own state if that is to get the matrices after it, or `NO_STATE`."""
    snapshot_saves: dict[int, Tensor]


@dataclass(frozen=True, kw_only=True)
class Segments:
    groups: Sequence[SegmentGroup]
    replayed: Tensor | None = None
    """[2, token]: the state and the position of each of the last step's drafts that was accepted."""
    drafts: Tensor | None = None
    """[3, token]: the state, the position and the row of each of this step's."""


class _Segment(NamedTuple):
    rows: list[int]
    own_save: int
    snapshot_save: int


def decode_segments(rows: Tensor, reads: Tensor, writes: Tensor, snapshots: Tensor, max_group_size: int) -> Segments:
    """For one token a chunk, and no drafts. It only views its arguments, so a graph finds each new step in them."""
    groups = []
    for first in range(0, len(reads), max_group_size):
        own = slice(first, first + max_group_size)
        group = SegmentGroup(
            rows=rows[own].view(1, -1, 1),
            reads=reads[own],
            writes=writes[own],
            own_saves={0: writes[own]},
            snapshot_saves={0: snapshots[own]},
        )
        groups.append(group)
    return Segments(groups=groups)


def plan_segments(chunks: Sequence[StagedChunk], num_rows: int, max_group_size: int, device: torch.device) -> Segments:
    replayed: list[tuple[int, int]] = []
    drafts: list[tuple[int, int, int]] = []
    alike: dict[tuple[int, int], list[tuple[StagedChunk, list[_Segment]]]] = defaultdict(list)
    for staged in chunks:
        chunk = staged.chunk
        own_rows = range(staged.first_row, staged.first_row + chunk.end - chunk.start)
        rows = []
        if staged.write != NO_STATE:
            for position in range(chunk.start - chunk.num_replayed, chunk.start):
                rows.append(num_rows + len(replayed))
                replayed.append((staged.write, position))
            for position in range(chunk.end - chunk.drafted, chunk.end):
                drafts.append((staged.write, position, own_rows[position - chunk.start]))
        segments = list(_cut(staged, [*rows, *own_rows]))
        longest = max(len(segment.rows) for segment in segments)
        alike[len(segments), longest.bit_length()].append((staged, segments))

    groups = []
    for members in alike.values():
        for first in range(0, len(members), max_group_size):
            groups.append(_group(members[first : first + max_group_size], device))
    return Segments(
        groups=groups,
        replayed=_send(np.transpose(replayed), device) if replayed else None,
        drafts=_send(np.transpose(drafts), device) if drafts else None,
    )


def _cut(staged: StagedChunk, rows: list[int]) -> Iterator[_Segment]:
    """`rows` end with the chunk. If all of them are drafts, the first segment is empty."""
    end = staged.chunk.end
    first_draft = end - staged.chunk.drafted
    first = position = end - len(rows)
    for cut in sorted({first_draft, end, *staged.snapshots}):
        while cut - position > _MAX_SEGMENT_TOKENS:
            yield _Segment(rows[position - first : position - first + _MAX_SEGMENT_TOKENS], NO_STATE, NO_STATE)
            position += _MAX_SEGMENT_TOKENS
        yield _Segment(
            rows=rows[position - first : cut - first],
            own_save=staged.write if cut == first_draft else NO_STATE,
            snapshot_save=staged.snapshots.get(cut, NO_STATE),
        )
        position = cut


def _group(members: list[tuple[StagedChunk, list[_Segment]]], device: torch.device) -> SegmentGroup:
    by_turn = list(zip(*(segments for _, segments in members), strict=True))
    longest = max(len(segment.rows) for turn in by_turn for segment in turn)
    rows = [[segment.rows + [NO_ROW] * (longest - len(segment.rows)) for segment in turn] for turn in by_turn]
    reads, writes = _send(np.transpose([(staged.read, staged.write) for staged, _ in members]), device)

    def saves(states: list[list[int]]) -> dict[int, Tensor]:
        return {index: _send(turn, device) for index, turn in enumerate(states) if max(turn) != NO_STATE}

    return SegmentGroup(
        rows=_send(rows, device),
        reads=reads,
        writes=writes,
        own_saves=saves([[segment.own_save for segment in turn] for turn in by_turn]),
        snapshot_saves=saves([[segment.snapshot_save for segment in turn] for turn in by_turn]),
    )


def _send(values: object, device: torch.device) -> Tensor:
    host = torch.from_numpy(np.ascontiguousarray(values, np.int64))
    if device.type == "cuda":
        # Only a copy from pinned memory does not wait. PyTorch does not reuse it until the copy is done.
        host = host.pin_memory()
    return host.to(device, non_blocking=True)
