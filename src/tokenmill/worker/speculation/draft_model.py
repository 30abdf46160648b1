"""Drafts with a smaller model, which samples with the same noise and so agrees more often."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from tokenmill.backends.step import Chunk, SampledToken, Step
from tokenmill.kv.request_cache import RequestCache
from tokenmill.kv.spec import BLOCK_SIZE, MAX_DRAFT_TOKENS, blocks_for
from tokenmill.scheduler.speculation import Proposal, SpeculationBudget
from tokenmill.sizing.cost import Work
from tokenmill.sizing.cost_fit import CostFit, Sample
from tokenmill.sizing.limits import Limits
from tokenmill.worker.slots import Slot
from tokenmill.worker.speculation.drafter import Drafter, Guess

# To decide whether a prefill pays: drafts save about this share of each step, for at least this many steps.
_SAVING = 0.2
_USUAL_OUTPUT_TOKENS = 100


@dataclass(frozen=True)
class DraftModel:
    run: Callable[[Step], list[SampledToken]]
    probes: list[Sample]
    limits: Limits
    vocab_size: int
    """The tokens that both models have. Padded vocabularies differ in size."""


class _DraftRequest:
    """The draft model's side of one request."""

    def __init__(self, slot: Slot, vocab_size: int) -> None:
        self.slot = slot
        logit_bias = tuple(pair for pair in slot.sampling.logit_bias if pair[0] < vocab_size)
        self.sampling = msgspec.structs.replace(slot.sampling, logit_bias=logit_bias, logprobs=0, prompt_logprobs=None)
        self.num_computed_tokens = 0
        self.computed_drafts: list[int] = []
        """The last of its computed tokens, if those were drafts."""
        self.can_draft = False
        self.num_cached_blocks = 0
        self.cache = RequestCache(request_id=slot.request_id, token_ids=slot.tokens, root_key=slot.request.cache_root)
        """Only for its blocks' keys."""

    def drop_rejected_drafts(self) -> None:
        token_ids = self.slot.tokens
        self.num_computed_tokens -= len(self.computed_drafts)
        for draft, actual in zip(self.computed_drafts, token_ids[self.num_computed_tokens :], strict=False):
            if draft != actual:
                break
            self.num_computed_tokens += 1
        self.computed_drafts = []
        self.num_computed_tokens = min(self.num_computed_tokens, len(token_ids) - 1)


class ModelDrafter(Drafter):
    """Its KV cache has the same block numbers as the target model's, but is filled only when drafting pays.
    So TTFT does not include it, and a loaded engine spends nothing on it.
    """

    name = "draft_model"

    def __init__(self, model: DraftModel) -> None:
        self._model = model
        self._cost_fit = CostFit(model.probes)
        self._requests: dict[int, _DraftRequest] = {}
        self._block_keys: dict[int, bytes] = {}
        """What each block of the draft model's cache holds."""

    def follow(self, slot: Slot) -> None:
        if slot.request_id not in self._requests:
            self._requests[slot.request_id] = self._open(slot)
        request = self._requests[slot.request_id]
        request.drop_rejected_drafts()
        while request.cache.root_key and request.num_cached_blocks < request.num_computed_tokens // BLOCK_SIZE:
            self._block_keys[slot.blocks[request.num_cached_blocks]] = request.cache.key(request.num_cached_blocks)
            request.num_cached_blocks += 1

        # The draft model can never read on past a token that it lacks.
        has_all_tokens = max(slot.tokens[request.num_computed_tokens :]) < self._model.vocab_size
        request.can_draft = has_all_tokens and len(slot.tokens) + MAX_DRAFT_TOKENS <= self._model.limits.max_model_len

    def can_guess(self, proposal: Proposal, budget: SpeculationBudget) -> bool:
        """Not if the reply is unlikely to repay the prefill that it would take."""
        request = self._request(proposal)
        if not request.can_draft or max(proposal.draft_token_ids, default=0) >= self._model.vocab_size:
            return False
        num_output_tokens = proposal.position - request.slot.prompt_length
        tokens_to_come = min(proposal.num_tokens_left, max(_USUAL_OUTPUT_TOKENS, num_output_tokens))
        seconds_saved = _SAVING * tokens_to_come * budget.step_seconds / len(budget.chunks)
        return self._cost_fit.cost.prompt(request.num_computed_tokens, proposal.position) <= seconds_saved

    def seconds(self, proposals: list[Proposal]) -> float:
        """A prefill serves later steps too, so it is left out."""
        work = Work()
        for proposal in proposals:
            work.add(proposal.position - 1, proposal.position, 1)
        return self._cost_fit.cost.step(work)

    def release(self, slot: Slot) -> None:
        self._requests.pop(slot.request_id, None)

    def reset(self) -> None:
        self._requests.clear()
        self._block_keys.clear()

    def _open(self, slot: Slot) -> _DraftRequest:
        """Starts after the blocks that the draft model has computed already."""
        request = _DraftRequest(slot, self._model.vocab_size)
        while request.cache.root_key and (request.num_cached_blocks + 1) * BLOCK_SIZE < len(slot.tokens):
            index = request.num_cached_blocks
            if self._block_keys.get(slot.blocks[index]) != request.cache.key(index):
                break
            request.num_cached_blocks += 1
        request.num_computed_tokens = request.num_cached_blocks * BLOCK_SIZE
        return request

    def guess(self, proposals: list[Proposal], budget: SpeculationBudget) -> list[Guess | None]:
        """One step of the draft model. A request that is far behind only catches up, in the time that is left."""
        cost = self._cost_fit.cost
        work = Work()
        step = []
        sampling = []
        for proposal in sorted(proposals, key=lambda each: each.position - self._request(each).num_computed_tokens):
            start = self._request(proposal).num_computed_tokens
            end = min(proposal.position, start + self._model.limits.max_step_tokens - work.tokens)
            seconds_left = budget.seconds_left - cost.step(work)
            end = start + cost.affordable(work, start, end, proposal.position - 1, seconds_left)
            if end == start:
                break
            chunk = self._schedule(proposal, start, end)
            step.append(chunk)
            work.add(start, end, chunk.logit_rows)
            if chunk.logit_rows:
                sampling.append(proposal)
        if not step:
            return [None] * len(proposals)

        started_at = time.monotonic()
        sampled = self._model.run(step)
        seconds = time.monotonic() - started_at
        self._cost_fit.observe(work, seconds)
        budget.spend(seconds, is_prefill=work.tokens > 2 * len(step))
        guesses = dict(zip(sampling, map(self._guess_of, sampled), strict=True))
        return [guesses.get(proposal) for proposal in proposals]

    def _schedule(self, proposal: Proposal, start: int, end: int) -> Chunk:
        request = self._request(proposal)
        slot = request.slot
        request.num_computed_tokens = end
        request.computed_drafts = proposal.draft_token_ids[: max(0, end - len(slot.tokens))]
        for block in slot.blocks[start // BLOCK_SIZE : blocks_for(end)]:
            self._block_keys.pop(block, None)
        return Chunk(
            request_id=slot.request_id,
            tokens=slot.tokens + proposal.draft_token_ids,
            prompt_length=slot.prompt_length,
            start=start,
            end=end,
            logit_rows=int(end == proposal.position),
            blocks=slot.blocks,
            sampling=request.sampling,
            masks=[proposal.next_mask()],
        )

    def _guess_of(self, sample: SampledToken) -> Guess | None:
        token_id, logprob, _ = sample
        if not 0 <= token_id < self._model.vocab_size:
            return None
        return Guess.of_model(token_id, math.exp(logprob))

    def _request(self, proposal: Proposal) -> _DraftRequest:
        return self._requests[proposal.request_id]
