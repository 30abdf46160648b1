"""The speculation budget: which drafts are worth a step's spare time."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tokenmill.scheduler.delta import ScheduledChunk
from tokenmill.scheduler.output import SchedulerOutput
from tokenmill.scheduler.request import Grammar
from tokenmill.sizing.cost import Work

if TYPE_CHECKING:
    from tokenmill.scheduler.scheduler import Scheduler

# Costs and chances are both estimates, so a draft must promise this many times what it costs.
_CAUTION = 1.25
# One request's draft lengthens the ITL of every other, so each of those raises the bar further.
_CAUTION_PER_REQUEST = 1 / 32
MIN_CHANCE = 0.15
# Forced text that is this sure pays under any load: it takes the place of a later row, and saves reading the KV again.
_SURE_CHANCE = 0.94
FORCED = "grammar"
"""The source of drafts that a grammar forces."""


def caution(num_requests: int) -> float:
    """How many times its cost a draft must promise."""
    return _CAUTION + _CAUTION_PER_REQUEST * (num_requests - 1)


@dataclass(slots=True, eq=False)
class Proposal:
    """The drafts of one decoding request."""

    chunk: ScheduledChunk
    max_draft_tokens: int
    num_tokens_left: int
    """The most that its reply may still have."""
    stop_token_ids: frozenset[int]
    grammar: Grammar | None
    chance: float = 1
    """That all its drafts so far are accepted."""

    @property
    def request_id(self) -> int:
        return self.chunk.request_id

    @property
    def has_room(self) -> bool:
        return len(self.chunk.draft_token_ids) < self.max_draft_tokens

    @property
    def draft_token_ids(self) -> list[int]:
        return self.chunk.draft_token_ids

    @property
    def position(self) -> int:
        """Of its next draft."""
        return self.chunk.end

    def next_mask(self) -> bytes | None:
        if self.grammar is None:
            return None
        if not self.grammar.masks:
            self.grammar.begin()
        return self.grammar.masks[-1]


class SpeculationBudget:
    """Takes a draft if it raises the expected tokens per second.

    With one request the weights are read anyway, and a draft is nearly free. With many it costs as much as a sure
    token, so none is taken.
    """

    def __init__(self, scheduler: "Scheduler", output: SchedulerOutput) -> None:
        self._scheduler = scheduler
        self._output = output
        self._budget = output.budget
        self.chunks = output.chunks
        self._expected_draft_tokens = 0.0
        self._prefill_seconds = 0.0
        self.ends_prefill = self._ends_lone_prefill()
        """Whether the step ends the prompt of the only request, whose first tokens may then be drafted."""
        self._has_spare_time = output.is_decode_only or self.ends_prefill
        if self.ends_prefill:
            # These drafts save decode steps, so they are priced as they would be in one.
            decode = Work()
            decode.add(self.chunks[0].end - 1, self.chunks[0].end, 1)
            self._prefill_seconds = self._budget.seconds - self._budget.cost.step(decode)

    def can_pay(self) -> bool:
        """Whether a draft that was certain to be accepted would."""
        return self._has_spare_time and self.step_seconds > 0 and self.min_chance(0) < 1

    def open(self, chunks: list[ScheduledChunk]) -> list[Proposal]:
        """Call it once, with the chunks that the drafter may have drafts for. Empty if no draft could pay."""
        if not self.can_pay():
            return []
        self._limit_time()
        return [self._start_proposal(chunk) for chunk in chunks]

    def open_forced(self) -> list[Proposal]:
        """In place of `open`, for a step that can only take forced text: the decodes that have a grammar."""
        if not self._output.needs_masks or self.step_seconds <= 0:
            return []
        if self._has_spare_time:
            self._limit_time()
        proposals = []
        for chunk in self.chunks:
            request = self._scheduler.requests[chunk.request_id]
            if request.grammar and request.has_first_token and chunk.samples and chunk.end - chunk.start == 1:
                proposals.append(self._start_proposal(chunk))
        return proposals

    @property
    def step_seconds(self) -> float:
        """Predicted. A prefill, of the target or of a draft model, serves later steps too, so it is left out."""
        return self._budget.seconds - self._prefill_seconds

    @property
    def seconds_left(self) -> float:
        return self._budget.max_seconds - self._budget.seconds

    def price(self, seconds: float) -> float:
        """The expected tokens that this much more time must bring."""
        expected_tokens = len(self.chunks) + self._expected_draft_tokens
        return caution(len(self.chunks)) * seconds * expected_tokens / self.step_seconds

    def min_chance(self, position: int) -> float:
        """The least that pays for checking one more token."""
        return max(MIN_CHANCE, self.price(self._budget.cost.draft(self._budget.work, position)))

    def spend(self, seconds: float, is_prefill: bool) -> None:
        """Counts time spent on drafting."""
        self._budget.overhead_seconds += seconds
        if is_prefill:
            self._prefill_seconds += seconds

    def reserve(self, proposal: Proposal, num_tokens: int) -> None:
        """KV slots after the proposal, for a drafter to work in. It gets fewer if too few blocks are free."""
        room = self._scheduler.limits.max_model_len - proposal.position
        self._scheduler.reserve_drafts(proposal.chunk, min(num_tokens, room))

    def offer(self, proposal: Proposal, token_id: int, chance: float, source: str) -> bool:
        """Returns whether the draft was taken. `chance` is its own, if the request's earlier drafts are right."""
        budget = self._budget
        chance *= proposal.chance
        # Nothing follows a stop token, so it needs no row of its own.
        if not proposal.has_room or not budget.has_rows or token_id in proposal.stop_token_ids:
            return False
        is_sure = source == FORCED and chance >= _SURE_CHANCE
        if not is_sure and not (self._has_spare_time and chance >= self.min_chance(proposal.position)):
            return False
        seconds = budget.cost.draft(budget.work, proposal.position)
        if seconds > self.seconds_left or not self._scheduler.reserve_drafts(proposal.chunk, 1):
            return False
        if proposal.grammar:
            proposal.next_mask()
            if not proposal.grammar.extend(token_id):
                return False

        budget.work.add_draft(proposal.position)
        proposal.chunk.add_drafts([token_id])
        proposal.chunk.draft_sources.append(source)
        proposal.chance = chance
        self._output.num_draft_tokens += 1
        self._expected_draft_tokens += chance
        return True

    def _limit_time(self) -> None:
        decode_seconds = self._scheduler.targets.step_with_decodes(self._budget.cost, self.step_seconds)
        self._budget.max_seconds = self._prefill_seconds + decode_seconds

    def _ends_lone_prefill(self) -> bool:
        """Drafts put the first token off a little, so there are none under a TTFT target."""
        scheduler = self._scheduler
        if self._output.is_decode_only or len(scheduler.requests) != 1 or scheduler.targets.ttft_seconds is not None:
            return False
        [chunk] = self.chunks
        request = scheduler.requests[chunk.request_id]
        return chunk.samples and request.sampling.prompt_logprobs is None and not request.is_batch

    def _start_proposal(self, chunk: ScheduledChunk) -> Proposal:
        request = self._scheduler.requests[chunk.request_id]
        num_output_tokens = chunk.end - request.num_prompt_tokens
        # All rows of a chunk share its banned tokens, so drafts stop short of where `min_tokens` lifts the ban.
        limit = request.max_tokens
        if request.stop_token_ids and num_output_tokens < request.min_tokens:
            limit = request.min_tokens
        return Proposal(
            chunk=chunk,
            max_draft_tokens=min(limit - num_output_tokens - 1, self._scheduler.max_draft_tokens),
            num_tokens_left=request.max_tokens - num_output_tokens,
            stop_token_ids=request.stop_token_ids,
            grammar=request.grammar,
        )
