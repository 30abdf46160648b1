"""Drafts a whole block in one pass, with DFlash. The target's own pass stores its KV, so it never has to catch up."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice, takewhile

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.step import Chunk, PenaltyCounts, SampledToken, Sampling, Step
from tokenmill.kv.block_tables import NULL_BLOCK
from tokenmill.kv.spec import BLOCK_SIZE
from tokenmill.models.drafters.dflash import DFlash, DFlashSpec
from tokenmill.scheduler.speculation import Proposal, SpeculationBudget
from tokenmill.worker.slots import Slot
from tokenmill.worker.speculation.draft_sampling import DraftVocabulary
from tokenmill.worker.speculation.drafter import Guess
from tokenmill.worker.speculation.hidden_states import DraftQuery
from tokenmill.worker.speculation.loaded import LoadedDrafter
from tokenmill.worker.speculation.two_pass import TwoPassDrafter

_PROBE_CONTEXT = 2048


@dataclass
class _Request:
    slot: Slot
    num_stored: int = 0
    """The positions that have had the target's pass. The last may be drafts that were rejected."""
    guesses: list[Guess] = field(default_factory=list)
    """Of this step's block, once that is computed."""
    history: PenaltyCounts = field(default_factory=PenaltyCounts)

    @property
    def anchor(self) -> int:
        return len(self.slot.tokens) - 1


class DFlashDrafter(TwoPassDrafter):
    def __init__(self, loaded: LoadedDrafter) -> None:
        spec = loaded.spec
        assert isinstance(spec, DFlashSpec)
        assert isinstance(loaded.network, DFlash)
        limits = loaded.limits
        self._max_rows = min(limits.max_step_tokens, limits.max_logit_rows)
        size = min(1 + spec.lookahead_tokens, self._max_rows)
        probes = ((size, size, size), (2 * size, 2 * size, 2 * size), (size, size, _PROBE_CONTEXT))
        super().__init__(loaded, DraftVocabulary(spec.draft_vocab_size, loaded.network.tables.token_ids), probes)
        self._block_size = size
        self._mask_token_id = spec.mask_token_id
        self._first_draft_row = 0 if spec.sample_from_anchor else 1
        self.tokens_per_pass = max(1, size - self._first_draft_row)
        self._requests: dict[int, _Request] = {}

    def observe(self, step: list[Slot], sampled: list[SampledToken], rows: NDArray[np.float32] | None) -> None:
        for slot in step:
            if slot.request_id not in self._requests:
                self._requests[slot.request_id] = _Request(slot)
            request = self._requests[slot.request_id]
            request.num_stored = slot.end
            request.guesses = []

    def can_answer(self, request_id: int, depth: int) -> bool:
        """A block starts from a known token, so it is computed at the first depth or not at all."""
        request = self._requests.get(request_id)
        if not request:
            return False
        if depth:
            return depth < len(request.guesses)
        return request.num_stored >= request.anchor

    def seconds_for(self, request_ids: list[int]) -> float:
        requests = [self._requests[request_id] for request_id in request_ids]
        spans = [range(each.anchor, each.anchor + self._block_size) for each in requests if not each.guesses]
        return self.predict_seconds(spans) if spans else 0

    def guess(self, proposals: list[Proposal], budget: SpeculationBudget) -> list[Guess | None]:
        for proposal in proposals:
            if not proposal.draft_token_ids:
                budget.reserve(proposal, self._block_size - 1)
                self._requests[proposal.request_id].slot.update_tables(proposal.chunk)
        return super().guess(proposals, budget)

    def answer(self, queries: list[DraftQuery]) -> list[Guess | None]:
        first = [query for query in queries if not query.drafts]
        blocks_per_pass = self._max_rows // self._block_size
        for index in range(0, len(first), blocks_per_pass):
            self._fill_in(first[index : index + blocks_per_pass])
        return [self._guess_after(self._requests[query.request_id], query.drafts) for query in queries]

    def release(self, slot: Slot) -> None:
        self._requests.pop(slot.request_id, None)

    def reset(self) -> None:
        self._requests.clear()

    def _guess_after(self, request: _Request, drafts: Sequence[int]) -> Guess | None:
        """None once another source's draft has left the block's own text."""
        token_ids = [guess.token_id for guess in request.guesses]
        if len(drafts) < len(token_ids) and list(drafts) == token_ids[: len(drafts)]:
            return request.guesses[len(drafts)]
        request.guesses = []
        return None

    def _fill_in(self, queries: list[DraftQuery]) -> None:
        blocks = {}
        for query in queries:
            request = self._requests[query.request_id]
            request.guesses = []
            chunk = self._block_chunk(request)
            if chunk.end - chunk.start > self._first_draft_row:
                blocks[query.request_id] = chunk
        if not blocks:
            return

        masks = {query.request_id: query.mask for query in queries}
        step: Step = []
        for request_id, rows in zip(blocks, self.run_layers(list(blocks.values())), strict=True):
            request = self._requests[request_id]
            draft_rows = rows[self._first_draft_row :]
            step.append(self.head_chunk(request.slot, request.history, (), draft_rows, masks[request_id]))
        guesses = iter(self.run_head(step))
        for chunk in step:
            own = list(islice(guesses, chunk.logit_rows))
            self._requests[chunk.request_id].guesses = list(filter(None, takewhile(bool, own)))

    def _block_chunk(self, request: _Request) -> Chunk:
        """It is cut short at the context's end, or if no KV block was free."""
        slot = request.slot
        end = min(request.anchor + self._block_size, self.loaded.limits.max_model_len, self._num_slots(request))
        return Chunk(
            request_id=slot.request_id,
            tokens=slot.tokens + [self._mask_token_id] * (end - len(slot.tokens)),
            prompt_length=0,
            start=request.anchor,
            end=end,
            logit_rows=0,
            blocks=slot.blocks,
            sampling=Sampling(),
        )

    def _num_slots(self, request: _Request) -> int:
        num_tables = self.loaded.limits.cache.num_tables
        blocks = request.slot.blocks
        first = request.anchor // BLOCK_SIZE * num_tables
        num_entries = blocks.index(NULL_BLOCK, first) if NULL_BLOCK in blocks[first:] else len(blocks)
        return num_entries // num_tables * BLOCK_SIZE
