"""Samples a draft as the target will sample that token, so that the two agree as often as they can."""

import math
from collections.abc import Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.step import Chunk, PenaltyCounts, SampledToken, Sampling
from tokenmill.worker.slots import Slot
from tokenmill.worker.speculation.drafter import Guess

# The noise is SplitMix64's output number `position` from the seed, and its state grows by this with each output.
_SEED_STEP = 0x9E3779B97F4A7C15


class DraftChunk(Chunk, kw_only=True):
    """Its `tokens` need not be the request's, so the counts for penalties are given."""

    counts: dict[int, int] = msgspec.field(default_factory=dict)

    def counts_before(self, position: int) -> dict[int, int]:
        return self.counts


class DraftVocabulary:
    """The target's first `size` tokens, or with `token_ids`, any of them."""

    def __init__(self, size: int, token_ids: NDArray[np.int64] | None = None) -> None:
        self.size = size
        self._token_ids = token_ids

    def prepare(
        self,
        chunk: DraftChunk,
        slot: Slot,
        history: PenaltyCounts,
        drafts: Sequence[int],
        masks: Sequence[bytes | None],
    ) -> None:
        """Makes the chunk's first logit row sample the token after the slot's tokens and `drafts`.

        `history` is the drafter's own for this request.
        """
        if self._token_ids is not None:
            # Noise goes by a logit's index, so it would not be the target's, and the likeliest token is the best guess.
            chunk.sampling = Sampling(temperature=0, logprobs=0)
            chunk.masks = [self._gathered(mask) for mask in masks]
            return

        sampling = slot.sampling
        shift = len(slot.tokens) + len(drafts) - chunk.positions.start
        chunk.sampling = msgspec.structs.replace(
            sampling,
            seed=(sampling.seed + shift * _SEED_STEP) % 2**64,
            logit_bias=tuple(pair for pair in sampling.logit_bias if pair[0] < self.size),
            logprobs=0,
            prompt_logprobs=None,
        )
        chunk.banned = tuple(token_id for token_id in slot.banned if token_id < self.size)
        chunk.masks = masks
        if sampling.is_penalized:
            history.count_to(len(slot.tokens), slot.tokens, slot.prompt_length)
            counts = history.counts.copy()
            for token_id in drafts:
                counts[token_id] = counts.get(token_id, 0) + 1
            chunk.counts = {token_id: count for token_id, count in counts.items() if token_id < self.size}

    def guess_of(self, sample: SampledToken) -> Guess | None:
        token_id, logprob, _ = sample
        if token_id < 0:
            return None
        if self._token_ids is not None:
            token_id = int(self._token_ids[token_id])
        return Guess.of_model(token_id, math.exp(logprob))

    def _gathered(self, mask: bytes | None) -> bytes | None:
        assert self._token_ids is not None
        if mask is None:
            return None
        bits = np.unpackbits(np.frombuffer(mask, np.uint8), count=int(self._token_ids.max()) + 1, bitorder="little")
        return np.packbits(bits[self._token_ids], bitorder="little").tobytes()
