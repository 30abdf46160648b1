"""What a runner keeps for each running request, so that a step need only say what has changed."""

from tokenmill.backends.step import Chunk, ImageSpan, PenaltyCounts, Step
from tokenmill.kv.block_tables import apply_changes
from tokenmill.scheduler.delta import GrammarMasks, NewRequest, ScheduledChunk, StepDelta, Tile

# Holds the place of a pending token, which the device fills in.
_PLACEHOLDER = 0
_FLOAT_BYTES = 4


class Slot(Chunk, kw_only=True):
    """The backend's chunk, kept from step to step. It is rewritten by the request's next step, so a backend must
    have read it by the time that its `sample` returns.
    """

    request: NewRequest
    num_known_tokens: int = 0
    """Any tokens after these are drafts, or a placeholder."""

    def update_tables(self, scheduled: ScheduledChunk) -> None:
        """Applying the same changes twice does no harm."""
        for changes in scheduled.table_changes:
            apply_changes(self.blocks, changes)

    def add_known_tokens(self, token_ids: list[int]) -> None:
        self.tokens[self.num_known_tokens :] = token_ids
        self.num_known_tokens = len(self.tokens)

    def prepare(self, scheduled: ScheduledChunk) -> None:
        state = scheduled.state
        continues = state is not None and state.read == state.write
        self.num_replayed = scheduled.start - (self.end - self.drafted) if continues else 0
        self.start = scheduled.start
        self.end = scheduled.end
        self.logit_rows = scheduled.num_logit_rows
        self.state = state
        self.pending_row = scheduled.pending_row
        if scheduled.pending_row >= 0:
            self.tokens.append(_PLACEHOLDER)
        if self.banned and len(self.tokens) - self.prompt_length >= self.request.min_tokens:
            self.banned = ()
        self.tokens += scheduled.draft_token_ids
        self.drafted = len(scheduled.draft_token_ids)
        if scheduled.table_changes:
            self.update_tables(scheduled)
        if self.request.tiles:
            self.embeddings = _embeddings(self.request.tiles, scheduled.start, scheduled.end)


class Slots(dict[int, Slot]):
    """By request id."""

    def apply(self, delta: StepDelta) -> None:
        """Frees and opens slots, and leaves each one that is in the step with exactly its known tokens."""
        for request_id in delta.released_ids:
            del self[request_id]
        for request in delta.new_requests:
            self[request.request_id] = _open(request)
        for scheduled in delta.chunks:
            self[scheduled.request_id].add_known_tokens(scheduled.new_token_ids)

    def prepare(self, delta: StepDelta) -> Step:
        """The backend's step, once `delta` has been applied and has all its drafts."""
        step: Step = []
        for scheduled in delta.chunks:
            slot = self[scheduled.request_id]
            slot.prepare(scheduled)
            step.append(slot)
        return step

    def set_masks(self, masks: GrammarMasks) -> None:
        for request_id, rows in masks.items():
            self[request_id].masks = rows


def _open(request: NewRequest) -> Slot:
    slot = Slot(
        request_id=request.request_id,
        tokens=[],
        prompt_length=request.num_prompt_tokens,
        start=0,
        end=0,
        logit_rows=0,
        blocks=[],
        sampling=request.sampling,
        banned=tuple(request.stop_token_ids),
        request=request,
    )
    if request.sampling.is_penalized:
        slot.penalty_counts = PenaltyCounts()
    if request.tiles:
        slot.images = [ImageSpan(tile.start, tile.count, tile.grid_width) for tile in request.tiles]
        first = request.tiles[0]
        slot.embedding_width = len(first.rows) // (_FLOAT_BYTES * first.count)
    return slot


def _embeddings(tiles: list[Tile], start: int, end: int) -> list[tuple[int, bytes]]:
    """The parts of tiles that lie within a chunk, each with its first position."""
    parts = []
    for tile in tiles:
        first = max(start, tile.start)
        stop = min(end, tile.start + tile.count)
        if first < stop:
            row_bytes = len(tile.rows) // tile.count
            parts.append((first, tile.rows[(first - tile.start) * row_bytes : (stop - tile.start) * row_bytes]))
    return parts
