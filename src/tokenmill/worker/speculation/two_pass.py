"""The base of drafters whose layers run at other positions than those of the tokens that they draft."""

import time
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.step import PenaltyCounts, Sampling, Step, dummy_chunk
from tokenmill.kv.spec import blocks_for
from tokenmill.sizing.cost import Work
from tokenmill.sizing.cost_fit import CostFit
from tokenmill.worker.probes import Probes, time_probes
from tokenmill.worker.slots import Slot
from tokenmill.worker.speculation.draft_sampling import DraftChunk, DraftVocabulary
from tokenmill.worker.speculation.drafter import Guess
from tokenmill.worker.speculation.hidden_states import HiddenStateDrafter
from tokenmill.worker.speculation.loaded import LoadedDrafter


class TwoPassDrafter(HiddenStateDrafter):
    """The pass `layers` gives hidden states, and the pass `head` samples from them with the target's noise."""

    def __init__(self, loaded: LoadedDrafter, vocabulary: DraftVocabulary, probes: Probes) -> None:
        super().__init__(loaded)
        self.layers = loaded.programs["layers"]
        self.head = loaded.programs["head"]
        self._vocabulary = vocabulary
        # The first pass also brings the weights into memory.
        loaded.rehearse([dummy_chunk(loaded.limits.cache.num_tables, end=1)])
        self._cost_fit = CostFit(time_probes(loaded.rehearse, loaded.limits, probes=probes))
        self._started_at = 0.0
        self._work = Work()

    def predict_seconds(self, spans: Sequence[range]) -> float:
        """Of both passes, if the layers run at these positions."""
        return self._cost_fit.cost.step(_work_of(spans))

    def run_layers(self, step: Step) -> list[NDArray[np.float32]]:
        """Each chunk's hidden states. `run_head` must follow."""
        self._started_at = time.monotonic()
        self._work = _work_of([range(chunk.start, chunk.end) for chunk in step])
        self.layers.run(step)
        rows = self.layers.sent()
        assert rows is not None
        ends = np.cumsum([chunk.end - chunk.start for chunk in step])
        return np.split(rows, ends)[:-1]

    def head_chunk(
        self, slot: Slot, history: PenaltyCounts, drafts: Sequence[int], rows: NDArray[np.float32], mask: bytes | None
    ) -> DraftChunk:
        """A token for each row, from the one after `drafts` on. Only the first one's mask can be known."""
        chunk = DraftChunk(
            request_id=slot.request_id,
            tokens=[0] * len(rows),
            prompt_length=0,
            start=0,
            end=len(rows),
            logit_rows=len(rows),
            drafted=len(rows) - 1,
            # The pass touches no KV.
            blocks=[0] * blocks_for(len(rows)) * self.loaded.limits.cache.num_tables,
            sampling=Sampling(),
            embeddings=[(0, rows.tobytes())],
            embedding_width=rows.shape[1],
        )
        self._vocabulary.prepare(chunk, slot, history, drafts, [mask] + [None] * chunk.drafted)
        return chunk

    def run_head(self, step: Step) -> list[Guess | None]:
        sampled = self.head.run(step)
        self._cost_fit.observe(self._work, time.monotonic() - self._started_at)
        return [self._vocabulary.guess_of(sample) for sample in sampled]


def _work_of(spans: Sequence[range]) -> Work:
    work = Work()
    for span in spans:
        work.add(span.start, span.stop, len(span))
    return work
