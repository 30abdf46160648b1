"""Continuous batching with one kind of step: each request in it computes some of its uncomputed tokens."""

import math

from tokenmill.backends.step import SampledToken
from tokenmill.kv.manager import KVCacheManager, Span
from tokenmill.kv.offload import OffloadTier
from tokenmill.kv.spec import MAX_DRAFT_TOKENS
from tokenmill.scheduler.admission import Admission, decode_work
from tokenmill.scheduler.backoff import StepSizeBackoff
from tokenmill.scheduler.budget import StepBudget
from tokenmill.scheduler.delta import GrammarMasks, NewRequest, ScheduledChunk
from tokenmill.scheduler.output import EngineOutput, SchedulerOutput
from tokenmill.scheduler.overload import OverloadProtection
from tokenmill.scheduler.policy import SchedulingPolicy
from tokenmill.scheduler.request import Caller, PriorityClass, Request
from tokenmill.scheduler.targets import LatencyTargets, short_step
from tokenmill.scheduler.triage import Triage
from tokenmill.sizing.cost import StepCost, Work
from tokenmill.sizing.limits import Limits

STEPS_PER_PRIORITY = 2000
# After this long without progress for any batch request, one of them is treated as interactive.
BATCH_STARVATION_SECONDS = 60
# Shorter prefills may overtake a long one for this many times its own computing time.
_OVERTAKING_FACTOR = 2


class Scheduler:
    """Owns all request state. Each step goes through `schedule`, `place_states`, `grammar_masks`, and then
    `update_from_output`, or else `roll_back` before the next is scheduled.

    Several steps may be in flight, and they return in order. A request counts the tokens that they are sampling for
    it as pending. With `async_scheduling` the next step may compute a pending token, which the device fills in.
    Without it, as in a pipeline, the request sits steps out until its token is known.
    """

    def __init__(
        self,
        limits: Limits,
        targets: LatencyTargets,
        offload_tier: OffloadTier | None = None,
        *,
        async_scheduling: bool = False,
        steps_per_priority: int = STEPS_PER_PRIORITY,
        max_draft_tokens: int = MAX_DRAFT_TOKENS,
    ) -> None:
        self.targets = targets
        self.max_steps_in_flight = 2 if async_scheduling else limits.num_microbatches
        self.max_draft_tokens = min(max_draft_tokens, limits.cache.max_draft_tokens)
        self.has_recurrent_state = limits.cache.state is not None
        self.requests: dict[int, Request] = {}
        """Running and waiting, by id."""
        self.kv = KVCacheManager(limits.cache, limits.blocks, limits.max_step_tokens, offload_tier)
        self._policy = SchedulingPolicy(steps_per_priority)
        self._admission = Admission(self.kv, self._policy, targets)
        self.running = self._admission.running
        self.waiting = self._admission.waiting
        self._overload = OverloadProtection(self._policy, self.waiting)
        self._backoff = StepSizeBackoff(limits)
        self._async_scheduling = async_scheduling
        self._num_microbatches = limits.num_microbatches
        self._batch_progress_time = 0.0
        self._last_token_ids: dict[int, list[int]] = {}

    @property
    def limits(self) -> Limits:
        """Smaller for a while after a step has run out of memory."""
        return self._backoff.limits

    # Arriving and leaving

    def add_request(self, request: Request, cost: StepCost) -> None:
        self.requests[request.id] = request
        self.kv.add(request.kv, request.next_logit_position)
        request.arrival_step = self._policy.num_steps
        request.due_time = request.arrival_time
        # Under a TTFT target all have the same time, and a prefill that was judged able to meet it keeps its place.
        if self.targets.ttft_seconds is None:
            request.due_time += _OVERTAKING_FACTOR * request.prefill_seconds(cost)
        if request.kv.leader:
            request.due_time = max(request.due_time, self.requests[request.kv.leader.request_id].due_time)
        self.waiting.add(request)

    def finish_request(self, request_id: int) -> None:
        """Also for an abort, which may come after the request has finished. Its steps in flight are ignored."""
        request = self.requests.pop(request_id, None)
        if request is None:
            return
        if not request.has_first_token:
            self.kv.end_prefill(request.kv, is_dropped=True)
        if request.num_sent_tokens:
            self._last_token_ids[request_id] = request.token_ids[request.num_sent_tokens :]
        self._admission.remove(request)

    # Scheduling a step

    def schedule(self, now: float, cost: StepCost) -> SchedulerOutput:
        if self._backoff.is_active:
            self._backoff.count_step()
        self._policy.num_steps += 1
        self.kv.begin_step()
        budget = StepBudget(limits=self._backoff.limits, cost=cost, work=Work())
        output = SchedulerOutput(scheduled_at=now, budget=budget)

        # Blocks for new tokens come first, so that no request is preempted once it is in the step.
        has_only_decodes = True
        for request in self.running.copy():
            if request.kv.num_slots < request.num_tokens and self._is_ready(request):
                self._admission.allocate_or_preempt(request, output)
            if request.priority_class is not PriorityClass.ON_TIME or not request.is_decoding:
                has_only_decodes = False

        if has_only_decodes and not self.waiting.num_requests:
            self._schedule_only_decodes(output, now)
        else:
            self._schedule_mixed(output, now)
        self._complete_delta(output)
        return output

    def _is_ready(self, request: Request) -> bool:
        """Whether a step may compute its last token now."""
        if not request.num_pending_tokens:
            return True
        return self._async_scheduling and request.num_tokens - request.num_prompt_tokens < request.max_tokens

    def _schedule_only_decodes(self, output: SchedulerOutput, now: float) -> None:
        """The usual step, which needs no decision."""
        output.is_decode_only = True
        self._batch_progress_time = now
        for request in self._next_microbatch(self.running):
            self._add_chunk(output, request, 1)
        if len(output.chunks) > 1:
            self._charge_callers(output, backlogged=[])

    def _schedule_mixed(self, output: SchedulerOutput, now: float) -> None:
        self._promote_starved_batch_request(now)
        self._admission.make_room(output)
        if self.targets.ttft_seconds is not None:
            self._triage(output, now, self.targets.ttft_seconds)

        prefills = [*self.waiting.heads(), *(request for request in self.running if not request.is_decoding)]
        interactive = [request for request in prefills if not request.is_batch]
        has_prefill = self._schedule_interactive(output, now, interactive)
        if not has_prefill:
            self._schedule_batch_work(output, now)
        self._charge_callers(output, backlogged=prefills)

    def _schedule_interactive(self, output: SchedulerOutput, now: float, prefills: list[Request]) -> bool:
        """Decodes go first, and prefills take the rest of the time. Returns whether a prefill advanced."""
        budget = output.budget
        decodes = [request for request in self.running if request.is_decoding and not request.is_batch]
        next_prefill = self._next_prefill(budget, prefills) if self._overload.is_overloaded(now) else None
        paused = self._overload.callers_to_pause(now, next_prefill, [*decodes, *prefills])
        for request in self._next_microbatch([request for request in decodes if request.caller not in paused]):
            self._add_chunk(output, request, 1)
        num_decodes = len(output.chunks)
        decode_seconds = budget.seconds

        if any(not request.is_finishing for request in decodes):
            budget.max_seconds = self.targets.step_with_decodes(budget.cost, decode_seconds)
        else:
            budget.max_seconds = self.targets.step_without_decodes(budget.cost)
        if not paused and self._overload.wants_short_steps(now):
            budget.max_seconds = min(budget.max_seconds, short_step(budget.cost, decode_seconds))

        served = self._schedule_prefills(output, is_batch=False, paused=paused, must_advance=True)
        if not served:
            return False
        output.prefill_share = 1
        if num_decodes and budget.seconds:
            output.prefill_share -= decode_seconds / budget.seconds
        self._policy.record_prefills(served, prefills)
        return True

    def _schedule_batch_work(self, output: SchedulerOutput, now: float) -> None:
        """It gets what interactive decodes leave of the step."""
        budget = output.budget
        has_interactive = bool(output.chunks)
        if has_interactive:
            budget.max_seconds = self.targets.step_with_batch_work(budget.cost, budget.seconds)
        decodes = [request for request in self.running if request.is_decoding and request.is_batch]
        for request in sorted(self._next_microbatch(decodes), key=self._policy.sort_key):
            if not has_interactive or budget.num_affordable_tokens(request):
                self._add_chunk(output, request, 1)
                self._batch_progress_time = now

        if not has_interactive:
            budget.max_seconds = self.targets.step_of_batch_work(budget.cost, budget.seconds)
        served = self._schedule_prefills(output, is_batch=True, paused=set(), must_advance=not has_interactive)
        # Recomputing what a preemption took is no progress.
        if any(request.num_computed_tokens > request.peak_computed_tokens for request in served):
            self._batch_progress_time = now

    def _schedule_prefills(
        self, output: SchedulerOutput, *, is_batch: bool, paused: set[Caller], must_advance: bool
    ) -> list[Request]:
        """Gives what is left to the prefills of one class, in order, and returns those that advanced.

        With `must_advance`, the first advances whatever it costs.
        """
        budget = output.budget
        sort_key = self._policy.sort_key

        def is_eligible(request: Request) -> bool:
            return request.is_batch == is_batch and request.caller not in paused

        running = sorted((each for each in self.running if not each.is_decoding and is_eligible(each)), key=sort_key)
        waiting = self._admission.next_waiting()
        served: list[Request] = []
        while budget.has_rows and (budget.has_time or must_advance):
            # One that was preempted with a token pending starts again once that token is known.
            if waiting and (waiting.num_pending_tokens or not is_eligible(waiting)):
                waiting = None

            if waiting and (not running or sort_key(waiting) < sort_key(running[0])):
                if not self._admission.can_admit(waiting, budget):
                    # Nothing overtakes a request that does not fit, or it might never run.
                    waiting = None
                    continue
                request = waiting
                self._admission.admit(request, output)
                self._skip_cached_tokens(output, request, 0, must_advance)
                waiting = self._admission.next_waiting()
            elif running:
                request = running.pop(0)
                self._skip_cached_tokens(output, request, request.num_computed_tokens, must_advance)
            else:
                break

            if not self._advance_prefill(output, request, must_advance):
                break
            served.append(request)
            must_advance = False
            if request.num_uncomputed_tokens:
                break
        return served

    def _skip_cached_tokens(self, output: SchedulerOutput, request: Request, start: int, must_advance: bool) -> None:
        """Takes blocks that others have computed since its admission, or that the offload tier has."""
        budget = output.budget
        num_loaded_tokens = 0
        self.kv.look_ahead(request.kv)
        while (num_loads := self.kv.loads_to_skip(request.kv)) is not None:
            if num_loads and self.kv.offload_tier is not None:
                if not budget.has_time and not must_advance:
                    break
                budget.overhead_seconds += num_loads * self.kv.offload_tier.seconds_per_block
                must_advance = False
            before = max(request.num_computed_tokens, request.peak_computed_tokens)
            if self.kv.skip(request.kv) and num_loads:
                num_loaded_tokens += max(0, request.num_computed_tokens - before)

        # What it computed itself before a preemption is no saving.
        num_reused_tokens = request.num_computed_tokens - max(start, request.peak_computed_tokens)
        if num_reused_tokens > 0 and not request.has_first_token:
            output.record().reused.append((request.id, num_reused_tokens - num_loaded_tokens, num_loaded_tokens))

    def _advance_prefill(self, output: SchedulerOutput, request: Request, must_advance: bool) -> bool:
        """Returns whether it got a chunk, or the step's time went to loading blocks."""
        if not self.kv.is_restoring(request.kv):
            if not self.kv.can_compute(request.kv):
                self._admission.preempt(request, output, self._spans(output))
                return False
            num_tokens = output.budget.num_affordable_tokens(request, must_advance)
            if num_tokens:
                self._add_chunk(output, request, num_tokens)
                return True
        return output.budget.overhead_seconds > 0

    def _next_microbatch(self, decodes: list[Request]) -> list[Request]:
        """A pipeline's decodes are spread over its microbatches, or one stage would have them all and the rest idle."""
        if self.max_steps_in_flight == 1:
            return decodes
        ready = [request for request in decodes if self._is_ready(request)]
        if self._num_microbatches == 1:
            return ready
        ready.sort(key=lambda request: request.last_scheduled_step)
        return ready[: math.ceil(len(decodes) / self._num_microbatches)]

    def _next_prefill(self, budget: StepBudget, prefills: list[Request]) -> Request | None:
        """The first in order, if it can run in this step."""
        first = min(prefills, key=self._policy.sort_key, default=None)
        if first is None or first.is_running:
            return first
        if first is self._admission.next_waiting() and self._admission.can_admit(first, budget):
            return first
        return None

    def _add_chunk(self, output: SchedulerOutput, request: Request, num_tokens: int) -> None:
        start = request.kv.num_computed_tokens
        end = start + num_tokens
        num_logit_rows = max(0, end - request.next_logit_position)
        request.next_logit_position += num_logit_rows
        request.last_scheduled_step = self._policy.num_steps
        self.kv.mark_computed(request.kv, end)
        output.budget.work.add(start, end, num_logit_rows)
        chunk = ScheduledChunk(
            request_id=request.id,
            start=start,
            end=end,
            num_logit_rows=num_logit_rows,
            samples=end == request.num_tokens,
        )
        output.chunks.append(chunk)

    def _complete_delta(self, output: SchedulerOutput) -> None:
        """Adds what the runner's slots lack, and counts the tokens that the step will sample as pending."""
        if self._admission.released_ids:
            output.released_ids = self._admission.released_ids
            self._admission.released_ids = []
            output.last_token_ids = self._last_token_ids
            self._last_token_ids = {}

        num_rows = 0
        for chunk in output.chunks:
            request = self.requests[chunk.request_id]
            if not request.num_sent_tokens:
                output.new_requests.append(_new_request(request))
            chunk.new_token_ids = request.token_ids[request.num_sent_tokens :]
            request.num_sent_tokens = len(request.token_ids)
            if request.kv.first_changed_index is not None:
                _add_table_changes(chunk, request)

            if request.num_pending_tokens:
                chunk.pending_row = request.pending_row
                output.has_pending_inputs = True
            num_rows += chunk.num_logit_rows
            if chunk.samples:
                request.num_pending_tokens += 1
                request.pending_row = num_rows - 1
                if request.grammar:
                    output.needs_masks = True

    # Latency targets and fairness

    def _triage(self, output: SchedulerOutput, now: float, ttft_seconds: float) -> None:
        """Marks as late, or sheds, the prefills that will miss the TTFT target."""
        cost = output.budget.cost
        decodes = decode_work([request for request in self.running if request.is_decoding], self._num_microbatches)
        decode_seconds = cost.step(decodes)
        if decodes.tokens:
            step_seconds = self.targets.step_with_decodes(cost, decode_seconds)
        else:
            step_seconds = self.targets.step_without_decodes(cost)
        triage = Triage(
            ttft_seconds=ttft_seconds,
            now=now,
            cost=cost,
            policy=self._policy,
            prefill_share=1 - decode_seconds / step_seconds,
            can_admit=lambda request: self._admission.can_admit(request, output.budget),
        )
        prefills = [each for each in (*self.running, *self.waiting) if not each.is_batch and not each.is_decoding]
        for request, retry_after in triage.misses(prefills):
            if retry_after is None:
                self._admission.set_priority_class(request, PriorityClass.LATE)
                continue
            retry_after += self._overload.record_shed(request, now, request.prefill_seconds(cost))
            self.finish_request(request.id)
            output.record().shed.append((request.id, retry_after))

    def _promote_starved_batch_request(self, now: float) -> None:
        batch = [request for request in (*self.running, *self.waiting.heads()) if request.is_batch]
        if not batch:
            self._batch_progress_time = now
            return
        oldest = min(batch, key=lambda request: request.id)
        if now - max(self._batch_progress_time, oldest.arrival_time) > BATCH_STARVATION_SECONDS:
            self._batch_progress_time = now
            oldest.sheddable = False
            priority_class = PriorityClass.ON_TIME if oldest.has_first_token else PriorityClass.LATE
            self._admission.set_priority_class(oldest, priority_class)

    def _charge_callers(self, output: SchedulerOutput, backlogged: list[Request]) -> None:
        served = [(self.requests[chunk.request_id], chunk.end - chunk.start) for chunk in output.chunks]
        self._policy.charge(served, backlogged)

    # Between `schedule` and `update_from_output`

    def reserve_drafts(self, chunk: ScheduledChunk, num_tokens: int) -> bool:
        """Gives a chunk blocks for so many more tokens, if that preempts no one."""
        request = self.requests[chunk.request_id]
        end = chunk.end + num_tokens
        if request.kv.num_slots >= end:
            return True
        is_enough = self.kv.allocate(request.kv, end)
        _add_table_changes(chunk, request)
        return is_enough and request.kv.num_slots >= end

    def place_states(self, output: SchedulerOutput) -> None:
        """Says where recurrent states are read and written. It comes after drafting, since snapshots follow drafts."""
        for chunk in output.chunks:
            chunk.state = self.kv.state_blocks(self.requests[chunk.request_id].kv, chunk.start, chunk.end)

    def grammar_masks(self, output: SchedulerOutput) -> GrammarMasks:
        """Call it once the step's inputs are all known. The model may be running meanwhile."""
        masks: GrammarMasks = {}
        for chunk in output.chunks:
            request = self.requests.get(chunk.request_id)
            if request and request.grammar and chunk.samples:
                # Drafting may have built them already.
                if not request.grammar.masks:
                    request.grammar.begin()
                masks[request.id] = request.grammar.masks
        return masks

    def roll_back(self, output: SchedulerOutput) -> None:
        """Takes back the newest step, which ran out of memory, and makes the next ones half its size."""
        chunks = [chunk for chunk in output.chunks if chunk.request_id in self.requests]
        spans = []
        for chunk in chunks:
            request = self.requests[chunk.request_id]
            num_drafts = len(chunk.draft_token_ids)
            spans.append((request.kv, chunk.start, chunk.end - num_drafts))
            request.next_logit_position -= chunk.num_logit_rows - num_drafts
            request.num_pending_tokens -= chunk.samples
            if request.grammar:
                request.grammar.accept([])
        broken = self.kv.abandon(spans, [request.kv for request in self.running])

        self._backoff.shrink(output.budget.work.tokens)
        output.chunks = []
        output.budget.work = Work()
        output.num_draft_tokens = 0
        for request in self._policy.preemption_order(self.running):
            if request.kv in broken:
                self._admission.preempt(request, output)
        for request in self._policy.preemption_order(self.running)[: -self.limits.max_seqs]:
            self._admission.preempt(request, output)

    def _spans(self, output: SchedulerOutput) -> list[Span]:
        return [(self.requests[chunk.request_id].kv, chunk.start, chunk.end) for chunk in output.chunks]

    # Taking a step's results

    def update_from_output(self, output: SchedulerOutput, sampled: list[SampledToken]) -> list[EngineOutput]:
        """Appends the sampled tokens and accepted drafts, and finishes the requests that have ended."""
        results = []
        row = 0
        for chunk in output.chunks:
            own = sampled[row : row + chunk.num_logit_rows]
            row += chunk.num_logit_rows
            # A request may have ended since the step was scheduled.
            request = self.requests.get(chunk.request_id)
            if request is None or not own:
                continue
            result = self._update_request(request, chunk, own)
            if result.finish_reason:
                self.finish_request(request.id)
            results.append(result)
        return results

    def _update_request(self, request: Request, chunk: ScheduledChunk, sampled: list[SampledToken]) -> EngineOutput:
        result = EngineOutput(request_id=request.id, sampled=sampled, num_draft_tokens=len(chunk.draft_token_ids))
        if chunk.draft_token_ids:
            result.draft_sources = chunk.draft_sources
            del sampled[_num_accepted_drafts(request, chunk, sampled) + 1 :]
        if min(sampled)[0] < 0:
            return _failed(result, request)
        if not chunk.samples:
            return result

        request.num_pending_tokens -= 1
        if chunk.draft_token_ids:
            token_ids = [token_id for token_id, _, _ in sampled]
        else:
            token_ids = [sampled[-1][0]]
        if request.grammar:
            # An accepted draft may have changed what the next mask should have been.
            num_invalid = len(token_ids) - request.grammar.accept(token_ids)
            del token_ids[len(token_ids) - num_invalid :]
            del sampled[len(sampled) - num_invalid :]
            if request.grammar.fault:
                return _failed(result, request)
        if request.max_tokens == 0:
            # It wanted only its prompt scored.
            sampled.pop()
            result.finish_reason = "length"
            return result

        self._append_tokens(request, token_ids)
        if token_ids[-1] in request.stop_token_ids:
            result.finish_reason = "stop"
        elif len(request.token_ids) - request.num_prompt_tokens >= request.max_tokens:
            result.finish_reason = "length"
        return result

    def _append_tokens(self, request: Request, token_ids: list[int]) -> None:
        """All but the last are accepted drafts, which the step has computed."""
        if not request.has_first_token:
            request.has_first_token = True
            self.kv.end_prefill(request.kv)
            if request.is_running:
                self.kv.offload(request.kv)
            if request.priority_class is PriorityClass.LATE:
                self._admission.set_priority_class(request, PriorityClass.ON_TIME)

        request.token_ids += token_ids
        num_accepted = len(token_ids) - 1
        request.next_logit_position += num_accepted
        # If the next step is computing this token already, its block can be hashed only now.
        if (num_accepted or request.num_pending_tokens) and request.is_running:
            self.kv.mark_computed(request.kv, request.num_computed_tokens + num_accepted)


def _new_request(request: Request) -> NewRequest:
    return NewRequest(
        request_id=request.id,
        num_prompt_tokens=request.num_prompt_tokens,
        sampling=request.sampling,
        min_tokens=request.min_tokens,
        stop_token_ids=request.stop_token_ids,
        tiles=request.tiles,
        cache_root=request.kv.root_key,
        history_key=request.history_key,
        caller=request.caller,
    )


def _add_table_changes(chunk: ScheduledChunk, request: Request) -> None:
    changes = request.kv.take_table_changes()
    if changes:
        chunk.table_changes.append(changes)


def _num_accepted_drafts(request: Request, chunk: ScheduledChunk, sampled: list[SampledToken]) -> int:
    """A draft is accepted if the model sampled the very same token. Nothing follows a stop token."""
    for index, draft in enumerate(chunk.draft_token_ids):
        if sampled[index][0] != draft or draft in request.stop_token_ids:
            return index
    return len(chunk.draft_token_ids)


def _failed(result: EngineOutput, request: Request) -> EngineOutput:
    """The logits were not finite, no token was allowed, or the grammar broke down."""
    result.sampled = []
    result.finish_reason = "error"
    if request.grammar:
        result.grammar_error = request.grammar.fault
    return result
