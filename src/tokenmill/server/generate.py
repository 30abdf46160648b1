"""The one path of every generation request, whatever its wire format."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import replace

import msgspec

from tokenmill.engine.generation import Generation
from tokenmill.engine.jobs import Order, make_order
from tokenmill.errors import DeadlineError, InvalidRequestError
from tokenmill.protocol.body import Body
from tokenmill.protocol.errors import describe
from tokenmill.protocol.request import ReplyContext, Request, Writer, renamed
from tokenmill.results import fold
from tokenmill.server.admission import Claim
from tokenmill.server.exchange import Exchange
from tokenmill.server.service import Service

# Deltas spelled at a time, so that a client which fell behind does not get its backlog in one piece.
_BATCH = 16


async def generate(read: Callable[[Body], Request], service: Service, exchange: Exchange) -> None:
    service.check_ready()
    service.admission.check_room(1)
    with contextlib.ExitStack() as stack:
        claim = stack.enter_context(Claim(service.admission))
        try:
            async with asyncio.timeout(service.settings.request_timeout):
                request, orders = await _prepare(read, service, await exchange.read(claim))
        except TimeoutError:
            raise _late(service.settings.request_timeout) from None
        exchange.report_ignored(request.ignored)
        claim.resize(sum(order.bytes for order in orders), len(orders) * request.params.n)

        service.check_ready(admitted=True)
        changed = asyncio.Event()
        generation = Generation(orders, exchange.record.arrived, changed.set)
        service.engine.tracker.open(generation)
        stack.callback(_record, service, exchange, request, generation)
        stack.callback(service.engine.tracker.close, generation)
        if limit := min(filter(None, [request.params.timeout, service.settings.request_timeout]), default=None):
            left = exchange.record.arrived + limit - time.monotonic()
            timer = asyncio.get_running_loop().call_later(left, service.engine.tracker.close, generation, _late(limit))
            stack.callback(timer.cancel)

        setup = service.setup
        writer = request.writer(
            ReplyContext(exchange.id, service.names[0], setup.spec.fingerprint, setup.tokenizer.pieces)
        )
        if request.stream:
            await _stream(exchange, generation, changed, writer, service.settings.keep_alive_interval)
            return
        while generation.sequences:
            await changed.wait()
            changed.clear()
        if generation.error:
            raise generation.error
        body = await service.compute(
            generation.usage.completion_tokens + 16 * sum(order.logprobs for order in orders),
            lambda: msgspec.json.encode(writer.whole(fold(generation.take()), generation.usage)),
        )
        await exchange.send(body, "application/json")


def _late(limit: float | None) -> DeadlineError:
    return DeadlineError(f"The request did not finish within its limit of {limit:g} s.")


async def _prepare(read: Callable[[Body], Request], service: Service, data: bytes) -> tuple[Request, list[Order]]:
    def prepare() -> tuple[Request, list[Order]]:
        request = read(Body.parse(data))
        service.check_model(request.model)
        service.admission.check_size(len(request.prompts), request.params.n)
        try:
            orders, size = [], 0
            for prompt in request.prompts:
                orders.append(make_order(service.setup, prompt, request.params))
                size += orders[-1].bytes
                service.admission.check_memory(size, "logprobs" if orders[-1].logprobs else "max_tokens")
            # The body's own objects are not counted from here on, so they must not be kept.
            return replace(request, prompts=(), ignored=request.ignored[:32]), orders
        except InvalidRequestError as error:
            raise renamed(error, request.field_names) from None

    return await service.compute(len(data), prepare)


async def _stream(
    exchange: Exchange, generation: Generation, changed: asyncio.Event, writer: Writer, keep_alive: float
) -> None:
    # The second header stops nginx from holding the stream back.
    exchange.response.headers.update({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})
    await exchange.begin("text/event-stream; charset=utf-8")
    last_write = time.monotonic()

    # One timer that checks the last write, rather than a new timer for each token.
    async def wake_when_silent() -> None:
        while True:
            left = last_write + keep_alive - time.monotonic()
            if left <= 0:
                changed.set()
            await asyncio.sleep(left if left > 0 else keep_alive)

    timer = asyncio.create_task(wake_when_silent())
    try:
        while generation.sequences or generation.deltas:
            await changed.wait()
            changed.clear()
            deltas = generation.take()
            for start in range(0, len(deltas), _BATCH):
                await exchange.write(writer.events(deltas[start : start + _BATCH], lambda: generation.usage))
            if not deltas and generation.sequences:
                await exchange.write(b": keep-alive\n\n")
            last_write = time.monotonic()
    finally:
        timer.cancel()
    if generation.error:
        exchange.record.error = describe(generation.error).code
        await exchange.write(writer.failure(generation.error))
    else:
        await exchange.write(writer.end(generation.usage))


def _record(service: Service, exchange: Exchange, request: Request, generation: Generation) -> None:
    record, usage = exchange.record, generation.usage
    record.timelines = generation.timelines
    record.prompts = [order.job.tokens for order in generation.orders]
    record.cache_salt = request.params.cache_salt
    record.details |= {
        "model": service.names[0],
        "stream": request.stream,
        "priority": request.params.priority,
        "prompt_tokens": usage.prompt_tokens,
        "cached_tokens": usage.cached_tokens,
        "completion_tokens": usage.completion_tokens,
    }
