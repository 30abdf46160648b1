"""Sends requests to an engine, and turns its outputs into their deltas. The engine may be in any process."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from tokenmill.errors import EngineError, InvalidRequestError, TokenmillError, UnavailableError
from tokenmill.frontend.detokenizer import Detokenizer
from tokenmill.frontend.request_state import PrefillResult, RequestState
from tokenmill.ipc.messages import Abort, Admitted, Command, EngineOutputs, EngineRequest
from tokenmill.scheduler.output import EngineOutput, SchedulerEvents
from tokenmill.telemetry.timeline import Observer, Timeline, Transfer
from tokenmill.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_MAX_RETRY_AFTER_SECONDS = 60
_WARNING_INTERVAL_SECONDS = 60


@dataclass(slots=True)
class _Choice:
    """One request in the engine."""

    state: RequestState
    detokenizer: Detokenizer
    timeline: Timeline
    engine_tokens_when_scheduled: int = 0
    prefill_seconds_at_first_token: float = 0
    admitted_at: float | None = None
    """When its first step began, which is known before that step's outputs are."""
    first_step_cache_hit: tuple[int, int] = (0, 0)
    """Tokens from memory and from disk."""


class OutputProcessor:
    def __init__(self, tokenizer: Tokenizer, send: Callable[[Command], None], observer: Observer) -> None:
        self._tokenizer = tokenizer
        self._send = send
        self._observer = observer
        self._choices: dict[int, _Choice] = {}
        self._next_request_id = 0
        # Running totals for the whole engine. A choice's timeline gets their growth over part of its life.
        self._num_engine_tokens = 0
        self._prefill_seconds = 0.0
        self._warned_at: dict[str, float] = {}

    @property
    def num_unfinished(self) -> int:
        return len(self._choices)

    def add_request(self, state: RequestState) -> None:
        for timeline in state.timelines:
            timeline.ahead = len(self._choices)
        index = 0
        for prompt in state.prompts:
            request = prompt.engine_request
            request.first_request_id = self._next_request_id
            request.is_first_prompt = prompt is state.prompts[0]
            request.arrival_time = state.timelines[0].arrived
            self._next_request_id += len(request.seeds)
            for request_id in request.request_ids:
                timeline = state.timelines[index]
                detokenizer = Detokenizer(index, prompt, self._tokenizer, timeline.quality)
                self._choices[request_id] = _Choice(state=state, detokenizer=detokenizer, timeline=timeline)
                state.unfinished_ids.add(request_id)
                index += 1

            self._replay_resumed_tokens(request)
            if state.prefill_result:
                self._emit_prefilled_tokens(request, state.prefill_result)
            request.finished_choices = [
                number for number, request_id in enumerate(request.request_ids) if request_id not in self._choices
            ]
            if len(request.finished_choices) < len(request.seeds):
                self._send(request)

    def process_outputs(self, outputs: EngineOutputs) -> None:
        for transfer in outputs.transfers:
            choice = self._choices.get(transfer.sequence)
            self.record_transfer(choice.timeline if choice else None, transfer)
        if outputs.events:
            self._process_events(outputs.events, outputs.started_at)
        self._num_engine_tokens += outputs.num_tokens
        if outputs.prefill_share:
            self._prefill_seconds += outputs.prefill_share * (outputs.ended_at - outputs.started_at)
        for output in outputs.outputs:
            # An aborted request may have run for another step.
            choice = self._choices.get(output.request_id)
            if choice:
                self._process_output(choice, output, outputs.ended_at)

    def process_admitted(self, notice: Admitted) -> None:
        for request_id in notice.events.admitted:
            if request_id in self._choices:
                self._choices[request_id].admitted_at = notice.started_at
        for request_id, num_from_memory, num_from_disk in notice.events.reused:
            if request_id in self._choices:
                self._choices[request_id].first_step_cache_hit = (num_from_memory, num_from_disk)

    def abort(self, state: RequestState, error: TokenmillError | None = None) -> None:
        """Stops whatever is left of a request."""
        if not state.unfinished_ids:
            return
        # A request that the server itself turns away has not started, so that its caller still gets a status.
        if not isinstance(error, UnavailableError | InvalidRequestError):
            self._count_step_in_flight(state)
        request_ids = list(state.unfinished_ids)
        self._send(Abort(request_ids))
        outcome = "error" if isinstance(error, EngineError) else "abort"
        for request_id in request_ids:
            self._finish(request_id, outcome, time.monotonic())
        state.error = error
        state.on_change()

    def abort_all(self, error: TokenmillError) -> None:
        for state in {choice.state for choice in self._choices.values()}:
            self.abort(state, error)

    def time_out(self, state: RequestState) -> None:
        """Aborts a request, and ends each open choice with the text that it has."""
        for request_id in sorted(state.unfinished_ids):
            state.deltas += self._choices[request_id].detokenizer.time_out()
        self.abort(state)

    def record_transfer(self, timeline: Timeline | None, transfer: Transfer) -> None:
        self._observer.transferred(transfer)
        if timeline:
            timeline.transfer = transfer
        now = time.monotonic()
        if transfer.reason and now > self._warned_at.get(transfer.outcome, -math.inf) + _WARNING_INTERVAL_SECONDS:
            self._warned_at[transfer.outcome] = now
            log.warning("A prompt's KV was not transferred, so it is computed here: %s.", transfer.reason)

    def _process_output(self, choice: _Choice, output: EngineOutput, now: float) -> None:
        """Runs for every token."""
        state = choice.state
        timeline = choice.timeline
        if timeline.first_token is None:
            timeline.engine_tokens = self._num_engine_tokens - choice.engine_tokens_when_scheduled
            choice.prefill_seconds_at_first_token = self._prefill_seconds
        timeline.behind_prompts = self._prefill_seconds - choice.prefill_seconds_at_first_token
        if output.num_draft_tokens and output.sampled:
            num_accepted = len(output.sampled) - 1
            timeline.draft_tokens += output.num_draft_tokens
            timeline.accepted_tokens += num_accepted
            self._observer.drafted(output.draft_sources, num_accepted)
        if output.grammar_error or output.finish_reason == "error":
            self.abort(state, _error_of(output))
            return

        deltas = choice.detokenizer.update(output)
        if not deltas:
            return
        num_tokens = len(deltas[0].token_ids)
        if num_tokens:
            self._observer.generated(timeline, num_tokens, now)
            timeline.add_tokens(num_tokens, now)
        if timeline.first_visible is None and timeline.quality.visible:
            timeline.first_visible = now
        finish_reason = deltas[-1].finish_reason
        if finish_reason:
            self._finish(output.request_id, finish_reason, now)
            # The engine knows nothing of stop strings or tool calls.
            if not output.finish_reason:
                self._send(Abort([output.request_id]))
        for delta in deltas:
            state.add(delta)
        state.on_change()

    def _process_events(self, events: SchedulerEvents, now: float) -> None:
        choices = self._choices
        for request_id in events.preempted:
            if request_id in choices:
                choices[request_id].timeline.preemptions += 1
                choices[request_id].timeline.preempted_at = now
        for request_id, num_from_memory, num_from_disk in events.reused:
            if request_id in choices:
                self._record_cache_hit(choices[request_id].timeline, num_from_memory, num_from_disk)
        for request_id, num_matched_tokens in events.matched:
            if request_id in choices:
                choices[request_id].timeline.matched_tokens = num_matched_tokens
        for request_id in events.admitted:
            choice = choices.get(request_id)
            if choice:
                if choice.timeline.scheduled is None:
                    self._mark_scheduled(choice, now)
                choice.timeline.resume(now)
        for request_id, backlog_seconds in events.shed:
            if request_id in choices:
                message = "The server is too busy to start this request within its target (--target-ttft-ms)."
                retry_after = min(max(1, math.ceil(backlog_seconds)), _MAX_RETRY_AFTER_SECONDS)
                self.abort(choices[request_id].state, UnavailableError(message, "overloaded", retry_after))

    def _replay_resumed_tokens(self, request: EngineRequest) -> None:
        """Brings each choice's parsers to where another replica's were."""
        for number, token_ids in sorted(request.resumed_token_ids.items()):
            if not token_ids:
                continue
            request_id = request.first_request_id + number
            choice = self._choices[request_id]
            output = EngineOutput(
                request_id=request_id,
                sampled=[(token_id, 0.0, []) for token_id in token_ids],
                finish_reason=request.finish_reason(token_ids[-1], len(token_ids)),
            )
            deltas = choice.detokenizer.update(output)
            choice.state.replayed_deltas += deltas
            choice.timeline.output_tokens = len(token_ids)
            if deltas[-1].finish_reason:
                self._finish(request_id, deltas[-1].finish_reason, time.monotonic())

    def _emit_prefilled_tokens(self, request: EngineRequest, prefill: PrefillResult) -> None:
        """The first tokens go out at once, while the engine has yet to fetch the prompt's KV."""
        now = time.monotonic()
        for number, (request_id, sampled) in enumerate(zip(request.request_ids, prefill.first_tokens, strict=True)):
            token_id = sampled[0]
            choice = self._choices[request_id]
            choice.timeline.was_handed = True
            choice.timeline.cached_tokens = prefill.num_cached_tokens
            self._mark_scheduled(choice, now)
            finish_reason = request.finish_reason(token_id, 1)
            self._process_output(choice, EngineOutput(request_id, [sampled], finish_reason=finish_reason), now)
            request.resumed_token_ids[number] = [token_id]

    def _count_step_in_flight(self, state: RequestState) -> None:
        """A first step that is under way runs to its end and fills the prefix cache, so its prompts are work done."""
        for request_id in state.unfinished_ids:
            choice = self._choices[request_id]
            if choice.admitted_at is not None and choice.timeline.scheduled is None:
                self._record_cache_hit(choice.timeline, *choice.first_step_cache_hit)
                self._mark_scheduled(choice, choice.admitted_at)

    def _mark_scheduled(self, choice: _Choice, now: float) -> None:
        choice.timeline.scheduled = now
        choice.engine_tokens_when_scheduled = self._num_engine_tokens
        self._observer.scheduled(choice.timeline)
        choice.state.on_change()

    def _record_cache_hit(self, timeline: Timeline, num_from_memory: int, num_from_disk: int) -> None:
        # KV that a prefill engine computed for this very request is no saving to its caller.
        if not timeline.was_handed:
            timeline.cached_tokens += num_from_memory + num_from_disk
            timeline.disk_tokens += num_from_disk
        # The metrics count transferred KV as an external hit, like the disk tier's.
        num_transferred = min(num_from_memory, timeline.transfer.tokens) if timeline.transfer else 0
        self._observer.reused(num_from_memory - num_transferred, num_from_disk + num_transferred)

    def _finish(self, request_id: int, outcome: str, now: float) -> None:
        choice = self._choices.pop(request_id)
        choice.state.unfinished_ids.remove(request_id)
        choice.timeline.resume(now)
        choice.timeline.ended = now
        choice.timeline.outcome = outcome
        self._observer.ended(choice.timeline)


def _error_of(output: EngineOutput) -> TokenmillError:
    if output.grammar_error:
        reason = f"The reply could not be held to its grammar: {output.grammar_error.splitlines()[0]:.300}"
        return InvalidRequestError(reason, code="unsupported_schema")
    return EngineError("The model gave logits that are not finite, or no token was allowed.")
