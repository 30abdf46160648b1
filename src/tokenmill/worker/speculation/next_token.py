"""Drafts one token a pass, from a hidden state and the token that follows it: MTP and EAGLE.

Position p of the drafter's KV comes from the target's hidden state at p and from token p + 1. Hidden states wait on
the host until a draft needs them, or until their block is full and so may be shared. A cached block therefore always
has the drafter's KV. A prefix hit needs no hidden state, since a prompt's last token is always computed.

A block's last entry depends on the token after the block. If a hit goes on with another token, that one entry is
the earlier request's.
"""

import time
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.step import PenaltyCounts, SampledToken, Sampling, Step, dummy_chunk
from tokenmill.kv.spec import BLOCK_SIZE
from tokenmill.models.drafters.base import NextTokenNetwork
from tokenmill.sizing.cost import Work
from tokenmill.sizing.cost_fit import CostFit
from tokenmill.worker.probes import time_probes
from tokenmill.worker.slots import Slot
from tokenmill.worker.speculation.draft_sampling import DraftChunk, DraftVocabulary
from tokenmill.worker.speculation.drafter import Guess
from tokenmill.worker.speculation.hidden_states import DraftQuery, HiddenStateDrafter, num_accepted_drafts
from tokenmill.worker.speculation.loaded import LoadedDrafter

# Tokens, logit rows and context.
_PROBES = ((1, 1, 1), (4, 1, 4), (4, 4, 4), (16, 1, 16), (1, 1, 2048))
# The whole head costs about a tenth of a step more, so the trimmed one pays while it lacks fewer tokens than that.
_RECENT_TOKENS = 64
_MAX_MISSING_SHARE = 0.1


class _Request:
    def __init__(self, slot: Slot, width: int, has_mrope: bool) -> None:
        self.slot = slot
        # Only M-RoPE needs them. Without them, a chunk may end inside an image that the target attends to as a whole.
        self._images = slot.images if has_mrope else ()
        self.next_tokens: list[int] = []
        """By position, the token after it."""
        self.start = 0
        self.rows: NDArray[np.float32] = np.empty((0, width), np.float32)
        """The target's hidden states, from `start` on."""
        self.num_stored = 0
        """The positions whose KV has been computed from the target's hidden states."""
        self.draft_rows: list[NDArray[np.float32]] = []
        """The drafter's own hidden state after each depth of this step."""
        self.history = PenaltyCounts()

    @property
    def end(self) -> int:
        return self.start + len(self.rows)

    def cut(self, end: int) -> None:
        """Drops the positions from `end` on, which the scheduler did not keep."""
        self.rows = self.rows[: max(0, end - self.start)]
        self.num_stored = min(self.num_stored, end)
        self.draft_rows = []

    def take(self, rows: NDArray[np.float32], sampled: list[SampledToken]) -> None:
        """The hidden states and samples of the slot's chunk."""
        slot = self.slot
        self.cut(slot.start)
        if self.end != slot.start:
            # What lies before came from the prefix cache: on admission, or in the middle of the prefill.
            self.start = self.num_stored = slot.start
            self.rows = self.rows[:0]
        kept = self.rows[self.num_stored - self.start :]
        self.start = self.num_stored

        end = slot.end
        last_token = slot.tokens[end : end + 1]
        if not last_token:
            num_rejected = slot.drafted - num_accepted_drafts(slot, sampled)
            end -= num_rejected
            # A failed sample's request has ended, so any token will do.
            last_token = [max(0, sampled[-1 - num_rejected][0])]
        self.rows = np.concatenate([kept, rows[: end - slot.start]])
        first = min(self.start, len(self.next_tokens))
        self.next_tokens[first:] = slot.tokens[first + 1 : end] + last_token

    def drop_stored_prompt(self) -> None:
        """Only a draft can be taken back, so without any, no stored row is needed again but the last."""
        start = min(self.num_stored, self.end - 1)
        if not self.slot.drafted and start > self.start:
            self.rows = self.rows[start - self.start :].copy()
            self.start = start

    def chunk(self, start: int, rows: NDArray[np.float32], logit_rows: int) -> DraftChunk:
        return DraftChunk(
            request_id=self.slot.request_id,
            tokens=self.next_tokens,
            prompt_length=0,
            start=start,
            end=start + len(rows),
            logit_rows=logit_rows,
            blocks=self.slot.blocks,
            sampling=Sampling(),
            embeddings=[(start, rows.tobytes())],
            embedding_width=rows.shape[1],
            images=self._images,
        )


class _Head:
    """A pass that gives logits."""

    def __init__(self, loaded: LoadedDrafter, name: str, vocabulary: DraftVocabulary) -> None:
        self.program = loaded.programs[name]
        self.vocabulary = vocabulary
        # The first pass also brings the weights into memory.
        self.program.run([dummy_chunk(loaded.limits.cache.num_tables, end=1)])
        self.cost_fit = CostFit(time_probes(self.program.run, loaded.limits, probes=_PROBES))


class NextTokenDrafter(HiddenStateDrafter):
    def __init__(self, loaded: LoadedDrafter) -> None:
        super().__init__(loaded)
        network = loaded.network
        assert isinstance(network, NextTokenNetwork)
        self._max_step_tokens = loaded.limits.max_step_tokens
        self._has_mrope = any(attention.rope.axes for attention in loaded.spec.model.attentions)
        self._store_program = loaded.programs["store"]
        self._whole_head = _Head(loaded, "draft", DraftVocabulary(network.draft_vocab_size, network.token_ids))
        self._trimmed_head = None
        if network.num_trimmed_tokens:
            self._trimmed_head = _Head(loaded, "trimmed", DraftVocabulary(network.num_trimmed_tokens))
        self._requests: dict[int, _Request] = {}

    def observe(self, step: list[Slot], sampled: list[SampledToken], rows: NDArray[np.float32] | None) -> None:
        assert rows is not None
        first_row = 0
        first_sample = 0
        requests = []
        for slot in step:
            if slot.request_id not in self._requests:
                self._requests[slot.request_id] = _Request(slot, rows.shape[1], self._has_mrope)
            request = self._requests[slot.request_id]
            request.take(rows[first_row:], sampled[first_sample : first_sample + slot.logit_rows])
            requests.append(request)
            first_row += slot.end - slot.start
            first_sample += slot.logit_rows

        filled = [each for each in requests if each.end // BLOCK_SIZE > each.num_stored // BLOCK_SIZE]
        try:
            self._store(filled)
        finally:
            for request in filled:
                request.drop_stored_prompt()

    def follow(self, slot: Slot) -> None:
        request = self._requests.get(slot.request_id)
        if request:
            request.cut(len(slot.tokens) - 1)

    def can_answer(self, request_id: int, depth: int) -> bool:
        """Each depth needs the hidden state of the one before."""
        request = self._requests.get(request_id)
        if not request or not len(request.rows):
            return False
        return request.end == len(request.slot.tokens) - 1 and len(request.draft_rows) == depth

    def seconds_for(self, request_ids: list[int]) -> float:
        """Rows that wait to be stored are left out, since they must be stored some time anyway."""
        requests = [self._requests[request_id] for request_id in request_ids]
        work = Work()
        for request in requests:
            work.add(request.end - 1, request.end, 1)
        return self._head_for(requests).cost_fit.cost.step(work)

    def answer(self, queries: list[DraftQuery]) -> list[Guess | None]:
        """One pass."""
        requests = [self._requests[query.request_id] for query in queries]
        if sum(max(1, request.end - request.num_stored) for request in requests) > self._max_step_tokens:
            self._store([request for request in requests if not request.draft_rows])
        head = self._head_for(requests)
        step: Step = []
        work = Work()
        for request, query in zip(requests, queries, strict=True):
            chunk = self._draft_chunk(request, query.drafts)
            head.vocabulary.prepare(chunk, request.slot, request.history, query.drafts, [query.mask])
            step.append(chunk)
            work.add(chunk.start, chunk.end, 1)

        started_at = time.monotonic()
        sampled = head.program.run(step)
        rows = head.program.sent()
        head.cost_fit.observe(work, time.monotonic() - started_at)
        assert rows is not None
        for index, request in enumerate(requests):
            request.num_stored = request.end
            request.draft_rows.append(rows[index : index + 1].copy())
        return [head.vocabulary.guess_of(sample) for sample in sampled]

    def release(self, slot: Slot) -> None:
        self._requests.pop(slot.request_id, None)

    def reset(self) -> None:
        self._requests.clear()

    def _draft_chunk(self, request: _Request, drafts: Sequence[int]) -> DraftChunk:
        request.next_tokens[request.start :] = [*request.slot.tokens[request.start + 1 :], *drafts]
        if drafts:
            return request.chunk(request.end + len(drafts) - 1, request.draft_rows[-1], logit_rows=1)
        start = min(request.num_stored, request.end - 1)
        return request.chunk(start, request.rows[start - request.start :], logit_rows=1)

    def _store(self, requests: list[_Request]) -> None:
        """Computes the KV of all their waiting rows, in as few passes as fit."""
        step: Step = []
        room = self._max_step_tokens
        for request in requests:
            while request.num_stored < request.end:
                rows = request.rows[request.num_stored - request.start :][:room]
                step.append(request.chunk(request.num_stored, rows, logit_rows=0))
                request.num_stored += len(rows)
                room -= len(rows)
                if not room:
                    self._store_program.run(step)
                    step = []
                    room = self._max_step_tokens
        if step:
            self._store_program.run(step)

    def _head_for(self, requests: list[_Request]) -> _Head:
        """The trimmed one, unless these texts' last tokens lie beyond it, as in most languages but English."""
        if not self._trimmed_head:
            return self._whole_head
        size = self._trimmed_head.vocabulary.size
        recent = [token_id for request in requests for token_id in request.slot.tokens[-_RECENT_TOKENS:]]
        if sum(token_id >= size for token_id in recent) > _MAX_MISSING_SHARE * len(recent):
            return self._whole_head
        return self._trimmed_head
