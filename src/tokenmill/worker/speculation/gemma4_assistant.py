"""Drafts one token a pass with Gemma 4's assistant. It has no KV of its own, so it never has to catch up."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.step import Chunk, PenaltyCounts, SampledToken, Sampling, Step
from tokenmill.models.drafters.gemma4_assistant import Gemma4Assistant
from tokenmill.worker.slots import Slot
from tokenmill.worker.speculation.draft_sampling import DraftVocabulary
from tokenmill.worker.speculation.drafter import Guess
from tokenmill.worker.speculation.hidden_states import DraftQuery, num_accepted_drafts
from tokenmill.worker.speculation.loaded import LoadedDrafter
from tokenmill.worker.speculation.two_pass import TwoPassDrafter

# Tokens, logit rows and context.
_PROBES = ((1, 1, 1), (4, 4, 4), (1, 1, 2048))


@dataclass
class _Request:
    slot: Slot
    position: int = -1
    """Of the last token that the target has computed and kept."""
    hidden_states: list[NDArray[np.float32]] = field(default_factory=list)
    """For each depth of this step: the target's at `position`, and then the assistant's own."""
    history: PenaltyCounts = field(default_factory=PenaltyCounts)


class Gemma4AssistantDrafter(TwoPassDrafter):
    def __init__(self, loaded: LoadedDrafter) -> None:
        assert isinstance(loaded.network, Gemma4Assistant)
        super().__init__(loaded, DraftVocabulary(loaded.spec.model.vocab_size), _PROBES)
        self._network = loaded.network
        self._requests: dict[int, _Request] = {}

    def observe(self, step: list[Slot], sampled: list[SampledToken], rows: NDArray[np.float32] | None) -> None:
        assert rows is not None
        end_row = 0
        for slot in step:
            end_row += slot.logit_rows
            if not slot.logit_rows:
                continue
            if slot.request_id not in self._requests:
                self._requests[slot.request_id] = _Request(slot)
            request = self._requests[slot.request_id]
            num_rejected = slot.drafted - num_accepted_drafts(slot, sampled[end_row - slot.logit_rows : end_row])
            request.position = slot.end - 1 - num_rejected
            request.hidden_states = [rows[end_row - 1 - num_rejected].copy()]

    def can_answer(self, request_id: int, depth: int) -> bool:
        """Each depth needs the hidden state of the one before."""
        request = self._requests.get(request_id)
        if not request:
            return False
        return request.position == len(request.slot.tokens) - 2 and depth < len(request.hidden_states)

    def seconds_for(self, request_ids: list[int]) -> float:
        positions = [self._requests[request_id].position for request_id in request_ids]
        return self.predict_seconds([range(position, position + 1) for position in positions])

    def answer(self, queries: list[DraftQuery]) -> list[Guess | None]:
        requests = [self._requests[query.request_id] for query in queries]
        final_norms = self.run_layers([self._layers_chunk(query) for query in queries])
        step: Step = []
        for request, query, rows in zip(requests, queries, final_norms, strict=True):
            mask = self._within_clusters(query.mask, rows[0])
            step.append(self.head_chunk(request.slot, request.history, query.drafts, rows, mask))
        guesses = self.run_head(step)

        next_hidden = self.head.sent()
        assert next_hidden is not None
        for index, (request, query) in enumerate(zip(requests, queries, strict=True)):
            request.hidden_states[len(query.drafts) + 1 :] = [next_hidden[index].copy()]
        return guesses

    def release(self, slot: Slot) -> None:
        self._requests.pop(slot.request_id, None)

    def reset(self) -> None:
        self._requests.clear()

    def _layers_chunk(self, query: DraftQuery) -> Chunk:
        request = self._requests[query.request_id]
        slot = request.slot
        position = request.position
        last_token = query.drafts[-1] if query.drafts else slot.tokens[-1]
        inputs = self._network.inputs(request.hidden_states[len(query.drafts)], position + 1)
        return Chunk(
            request_id=slot.request_id,
            tokens=[last_token] * (position + 1),
            prompt_length=0,
            start=position,
            end=position + 1,
            logit_rows=0,
            blocks=slot.blocks,
            sampling=Sampling(),
            embeddings=[(position, inputs.tobytes())],
            embedding_width=len(inputs),
        )

    def _within_clusters(self, mask: bytes | None, final_norm: NDArray[np.float32]) -> bytes | None:
        if not self._network.clusters:
            return mask
        allowed = np.packbits(self._network.clusters.allowed(final_norm), bitorder="little")
        if mask is not None:
            allowed &= np.frombuffer(mask, np.uint8, count=len(allowed))
        return allowed.tobytes()
