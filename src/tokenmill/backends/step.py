"""One step's work and its results, as plain data."""

from collections.abc import Sequence

import msgspec

from tokenmill.kv.layout import StateBlocks as StateBlocks
from tokenmill.kv.spec import blocks_for


class Sampling(msgspec.Struct, frozen=True):
    """How one request samples its tokens, with every default filled in."""

    seed: int = 0
    """An unsigned 64-bit key for the noise, distinct for each choice."""
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    logprobs: int | None = None
    prompt_logprobs: int | None = None

    @property
    def is_penalized(self) -> bool:
        return self.repetition_penalty != 1 or bool(self.presence_penalty or self.frequency_penalty)


class PenaltyCounts(msgspec.Struct):
    """The distinct tokens of a request's history, each with how often it is in the output."""

    num_tokens: int = 0
    """The length of the history that has been counted."""
    counts: dict[int, int] = {}

    def count_to(self, end: int, tokens: list[int], prompt_length: int) -> None:
        for position in range(self.num_tokens, end):
            token = tokens[position]
            self.counts[token] = self.counts.get(token, 0) + (position >= prompt_length)
        self.num_tokens = max(self.num_tokens, end)


class ImageSpan(msgspec.Struct, frozen=True):
    """The tokens that stand for one image."""

    start: int
    length: int
    grid_width: int = 0
    """For M-RoPE: the tokens in each row of the image. With 0, they have the positions that text would have."""

    @property
    def end(self) -> int:
        return self.start + self.length

    @property
    def num_rope_positions(self) -> int:
        """How far it moves the text that follows it."""
        if not self.grid_width:
            return self.length
        return max(self.grid_width, self.length // self.grid_width)


class Chunk(msgspec.Struct):
    """Compute `tokens[start:end]` of one request, with logits for the last `logit_rows` of them.

    A row of logits scores the next token if that is known, and samples it otherwise.
    """

    request_id: int
    tokens: list[int]
    prompt_length: int
    start: int
    end: int
    logit_rows: int
    blocks: list[int]
    """Each table's first block, then each one's second, and so on. Negative where a window needs none."""
    sampling: Sampling
    banned: tuple[int, ...] = ()
    """Stop tokens, until the output has `min_tokens`."""
    drafted: int = 0
    """This many of the last tokens are drafts, so their positions are sampled too."""
    masks: Sequence[bytes | None] = ()
    """For each sampled row, a bit for each token that is allowed, lowest first. None allows all."""
    pending_row: int = -1
    """If not negative, the last token is not known yet: it is this row's sample in the step before."""
    embeddings: Sequence[tuple[int, bytes]] = ()
    """Positions, each with rows of 32-bit floats that replace the tokens' embeddings from there on."""
    embedding_width: int = 0
    """The floats in each of those rows. With 0, they are as wide as the embedding table."""
    images: Sequence[ImageSpan] = ()
    """All of the request's, in order. If images are bidirectional, a chunk may not end inside one."""
    state: StateBlocks | None = None
    """With None, as in a probe, any recurrent state starts from zeros and is not kept."""
    num_replayed: int = 0
    """If it continues its own state: how many drafts of its last chunk were accepted. They end at `start`."""
    penalty_counts: PenaltyCounts | None = None
    """Kept from step to step, so that each token is counted once."""

    @property
    def positions(self) -> range:
        """Of the tokens that its rows of logits score or sample."""
        return range(self.end - self.logit_rows + 1, self.end + 1)

    def rope_position(self, position: int) -> tuple[int, int, int]:
        """A token's time, row and column under M-RoPE. For text, the three are equal."""
        shift = 0
        for image in self.images:
            if position >= image.end:
                shift += image.num_rope_positions - image.length
            elif position >= image.start and image.grid_width:
                row, column = divmod(position - image.start, image.grid_width)
                time = image.start + shift
                return time, time + row, time + column
        return position + shift, position + shift, position + shift

    def visible_end(self, position: int) -> int:
        """Where a token's context ends, in a layer whose images are bidirectional."""
        for image in self.images:
            if image.start <= position < image.end:
                return image.end
        return position + 1

    def is_given(self, position: int) -> bool:
        return position < len(self.tokens) - self.drafted

    def counts_before(self, position: int) -> dict[int, int]:
        """For penalties: each token before a position that is sampled, with how often it is in the output."""
        known = self.penalty_counts or PenaltyCounts()
        known.count_to(min(position, len(self.tokens) - self.drafted), self.tokens, self.prompt_length)
        if position == known.num_tokens:
            return known.counts
        # Drafts may be rejected, so they are counted in a copy.
        with_drafts = PenaltyCounts(num_tokens=known.num_tokens, counts=known.counts.copy())
        with_drafts.count_to(position, self.tokens, self.prompt_length)
        return with_drafts.counts

    def mask(self, position: int) -> bytes | None:
        if not self.masks:
            return None
        return self.masks[position - len(self.tokens) + self.drafted]


def dummy_chunk(num_tables: int, *, start: int = 0, end: int, logit_rows: int = 1) -> Chunk:
    """For warming up and timing. It writes only to block 0, which must hold nothing yet."""
    return Chunk(
        request_id=0,
        tokens=[0] * end,
        prompt_length=end,
        start=start,
        end=end,
        logit_rows=logit_rows,
        blocks=[0] * blocks_for(end) * num_tables,
        sampling=Sampling(),
    )


Step = list[Chunk]

SampledToken = tuple[int, float, list[tuple[int, float]]]
"""A token, its log probability and the likeliest alternatives.
The token is -1 if the logits were not finite, or none was allowed.
"""


class StepTooLarge(Exception):
    """The device ran out of memory, and nothing that the step stored can be trusted."""
