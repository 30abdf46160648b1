"""The one path of every generation request, whatever its wire format."""

import asyncio
import contextlib
import time
from array import array
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial

import msgspec

from tokenmill.frontend.request_state import RequestState
from tokenmill.protocol.body import Body
from tokenmill.protocol.errors import describe
from tokenmill.protocol.handoff import FIELD as HANDOFF_FIELD
from tokenmill.protocol.metering import Tokens
from tokenmill.protocol.request import ApiRequest, ReplyContext
from tokenmill.protocol.responses_turn import Turn
from tokenmill.server.admission import Claim
from tokenmill.server.exchange import Exchange, deadline, late
from tokenmill.server.preprocess import Preprocessor
from tokenmill.server.service import GenerationService
from tokenmill.server.stored_responses import open_turn
from tokenmill.server.stream import EventStream
from tokenmill.telemetry.explanation import Trace
from tokenmill.telemetry.timeline import milliseconds
from tokenmill.telemetry.tracing import Tracing, request_attributes, span_name, usage_attributes

# Writing a log probability as JSON takes about as long as writing this many tokens.
_TOKENS_PER_LOGPROB = 16


async def generate(
    read_request: Callable[[Body], ApiRequest], service: GenerationService, exchange: Exchange, uses_store: bool = False
) -> None:
    service.check_ready()
    with contextlib.ExitStack() as on_exit:
        claim = on_exit.enter_context(Claim(service.admission, exchange.tenant))
        async with deadline(service.settings.request_timeout, exchange.record.arrived):
            preprocessor = Preprocessor(read_request, service, exchange, claim)
            data = await exchange.read(claim)
            turn = None
            if uses_store:
                turn = await service.compute(len(data), partial(open_turn, service, exchange, data))
            if turn:
                data = turn.take_body() or data
                exchange.body_bytes = len(data)
                claim.resize(len(data))
            request, prompts = await preprocessor.run(data)
            # It is not counted from here on.
            del data
        exchange.report_ignored([*request.ignored, *(turn.ignored if turn else ())])
        if preprocessor.handoff.is_declined:
            await exchange.send_json({HANDOFF_FIELD: None})
            return

        num_bytes = sum(prompt.max_bytes for prompt in prompts)
        if prompts[0].reply_shape.tools:
            # The tools are kept, for the parser and the reply.
            num_bytes += exchange.body_bytes
        elif turn:
            num_bytes += turn.held_bytes
        claim.resize(num_bytes, len(prompts) * request.params.n)
        service.check_ready(admitted=True)

        state = RequestState(prompts, exchange.record.arrived)
        preprocessor.handoff.attach(state)
        _submit(service, exchange, claim, request, state, on_exit)
        await _respond(service, exchange, preprocessor, request, state, turn)


def _submit(
    service: GenerationService,
    exchange: Exchange,
    claim: Claim,
    request: ApiRequest,
    state: RequestState,
    on_exit: contextlib.ExitStack,
) -> None:
    """Sends the request to the engine. However the handler then ends, the request is aborted and logged."""
    output_processor = service.engine.output_processor
    abort = partial(output_processor.abort, state)
    claim.is_waiting = lambda: bool(state.unfinished_ids) and not state.has_started
    claim.give_way = abort
    exchange.count_tokens = partial(_count_tokens, state)
    if state.prompts[0].engine_request.tiles:
        for timeline in state.timelines:
            timeline.looking = time.monotonic() - timeline.arrived

    output_processor.add_request(state)
    trace = _trace(service, exchange, state)
    service.history.add(trace)
    on_exit.callback(_record, service, exchange, request, state, trace)
    on_exit.callback(abort)

    timeouts = [seconds for seconds in (request.params.timeout, service.settings.request_timeout) if seconds]
    if timeouts:
        seconds_left = exchange.record.arrived + min(timeouts) - time.monotonic()
        timer = asyncio.get_running_loop().call_later(seconds_left, abort, late(min(timeouts)))
        on_exit.callback(timer.cancel)


async def _respond(
    service: GenerationService,
    exchange: Exchange,
    preprocessor: Preprocessor,
    request: ApiRequest,
    state: RequestState,
    turn: Turn | None,
) -> None:
    resumption = preprocessor.resumption
    context = ReplyContext(
        request_id=exchange.id,
        model=service.names[0],
        fingerprint=service.model.engine_config.fingerprint,
        pieces=service.model.tokenizer.pieces,
        created=resumption.ticket.created,
        sampling_defaults=service.model.defaults.sampling,
    )
    if turn and turn.changes_response:
        context = replace(context, request_id=turn.request_id, stamp=turn.stamp)
    writer = request.writer(context)
    if request.stream:
        await EventStream(exchange, state, writer, service.settings.keep_alive_interval, resumption).send()
        return

    await _wait_until_finished(state)
    if state.error:
        raise state.error
    if preprocessor.handoff.is_prefill:
        await exchange.send_json(preprocessor.handoff.reply(state, resumption.ticket, exchange.own_host))
        return
    size = state.usage.completion_tokens + _TOKENS_PER_LOGPROB * sum(prompt.max_logprobs for prompt in state.prompts)
    body = await service.compute(size, lambda: msgspec.json.encode(writer.whole(state.take(), state)))
    await exchange.send(body, "application/json")


async def _wait_until_finished(state: RequestState) -> None:
    """The task wakes once, not for every token."""
    finished = asyncio.Event()

    def on_change() -> None:
        if not state.unfinished_ids:
            finished.set()

    state.on_change = on_change
    if state.unfinished_ids:
        await finished.wait()


def _count_tokens(state: RequestState) -> Tokens:
    usage = state.usage
    has_images = bool(state.prompts[0].engine_request.tiles)
    prompt = usage.prompt_tokens if has_images else state.num_scheduled_prompt_tokens
    return Tokens(prompt=prompt, cached=min(usage.cached_tokens, prompt), output=usage.completion_tokens)


def _trace(service: GenerationService, exchange: Exchange, state: RequestState) -> Trace:
    request = state.prompts[0].engine_request
    return Trace(
        id=exchange.id,
        owner=exchange.owner,
        caller=request.caller,
        cache_salt=request.cache_salt,
        uses_cache=service.engine_settings.enable_prefix_caching and request.sampling.prompt_logprobs is None,
        engine_life=service.engine.num_restarts,
        choices=len(request.seeds),
        timelines=state.timelines,
        prompt=array("I", request.marked),
        reply=state.first_choice_token_ids,
    )


def _record(
    service: GenerationService, exchange: Exchange, request: ApiRequest, state: RequestState, trace: Trace
) -> None:
    if state.error:
        trace.error = describe(state.error).code
        trace.error_message = str(state.error)
    usage = state.usage
    record = exchange.record
    record.prompts = [prompt.engine_request.marked for prompt in state.prompts]
    record.cache_salt = request.params.cache_salt
    record.details |= {
        "model": service.names[0],
        "stream": request.stream,
        "priority": request.params.priority,
        "batch": request.params.is_batch,
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "reasoning_tokens": usage.reasoning_tokens,
        "finish_reasons": [timeline.outcome for timeline in state.timelines],
        **asdict(state.timeline),
    }
    transfer = state.timelines[0].transfer
    if transfer:
        record.details |= {"transfer": transfer.outcome, "transfer_ms": milliseconds(transfer.seconds)}
    if service.tracing:
        _send_spans(service.tracing, exchange, service.names[0], state, trace.error)


def _send_spans(tracing: Tracing, exchange: Exchange, model: str, state: RequestState, error: str | None) -> None:
    record = exchange.record
    now = time.monotonic()
    scheduled_at = min((each.scheduled for each in state.timelines if each.scheduled), default=None)
    first_token_at = min((each.first_token for each in state.timelines if each.first_token), default=None)
    ended_at = max(each.ended or now for each in state.timelines)

    span = tracing.start(span_name(record.route, model), exchange.request.headers, record.arrived, "SERVER")
    tracing.phase("queue", span, record.arrived, scheduled_at or ended_at)
    tracing.phase("prefill", span, scheduled_at, first_token_at or ended_at)
    tracing.phase("decode", span, first_token_at, ended_at)
    usage = state.usage
    tokens = usage_attributes(usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens)
    tracing.end(span, now, {**request_attributes(record.route, model, exchange.id), **tokens}, error)
