"""The path of every request that goes to a backend: admit, read, reserve, answer, bill."""

import asyncio
from collections.abc import Awaitable, Callable

import msgspec
from aiohttp import web

from tokenmill.errors import DeadlineError, UnavailableError
from tokenmill.gateway import stored_responses
from tokenmill.gateway.app_state import AppState
from tokenmill.gateway.call import GatewayCall
from tokenmill.gateway.identity.caller import ANONYMOUS
from tokenmill.gateway.parsed_request import ParsedRequest, RequestKind, parse_request
from tokenmill.gateway.quota.billing import Bill, read_meters
from tokenmill.gateway.quota.estimates import quick_estimate
from tokenmill.gateway.quota.rates import Lease
from tokenmill.gateway.relay.downstream import Downstream
from tokenmill.gateway.relay.failover import Failover
from tokenmill.gateway.relay.faults import AttemptError
from tokenmill.gateway.routing.table import Route
from tokenmill.gateway.store.base import Spend
from tokenmill.net.incoming import read_body
from tokenmill.protocol.responses_turn import unguessable
from tokenmill.settings.fleet import CallerQuota

_MAX_RECENT_REQUESTS = 4096
_SETTINGS = "gateway.max_body_bytes", "gateway.timeouts.client"
# A body is held as it came, and again as the backend is sent it.
_BODY_COPIES = 2
_UNHELD_REPLY_BYTES = 16 << 10
# For each choice. Agents ask for tens of thousands that they seldom use. More than this counts as it is used.
_RESERVED_OUTPUT_TOKENS = 512
_MAX_RESERVED_TOKENS = 1 << 32
_FINAL_COUNT_SECONDS = 2
# A gateway that is shutting down has only a second for its last replies.
_DRAINING_COUNT_SECONDS = 0.5


Convert = Callable[[bytes], Awaitable[tuple[RequestKind, bytes]]]
"""Turns a body of another API into a request of one of the gateway's own kinds."""


async def forward(kind: RequestKind | Convert, state: AppState, call: GatewayCall) -> web.StreamResponse:
    # First, so that a caller with nothing left cannot have a body read, inflated or parsed.
    allowance = state.limits.allowance(call.caller.name)
    lease = await state.limits.admit(call.caller.name, allowance)
    try:
        route = await _read_request(kind, state, call, allowance)
        if lease and (lease.has_budget or allowance.tokens_per_minute):
            await state.limits.reserve(lease, _expected_spend(call.parsed, route))
    except BaseException:
        if lease:
            await state.limits.settle(lease, 0)
        raise
    return await _relay(state, call, route, lease)


async def _read_request(
    kind: RequestKind | Convert, state: AppState, call: GatewayCall, allowance: CallerQuota
) -> Route:
    if kind == "tokenizer_info":
        data = msgspec.json.encode({"model": call.request.query.get("model")})
    else:
        data = await read_call_body(state, call)
    if callable(kind):
        kind, data = await kind(data)
    parsed = await parse_request(kind, data, call.request.headers.get("Content-Type", ""))
    call.parsed = parsed
    route = state.table.find(parsed.model, call.caller)
    call.route = route
    if parsed.priority is None:
        call.priority = allowance.priority
    else:
        call.priority = parsed.priority
    if call.caller is not ANONYMOUS:
        call.priority = max(call.priority, allowance.priority)
        # A replica explains a request to whoever has its id, and to it all callers are one.
        if "X-Request-Id" in call.request.headers:
            call.backend_id = unguessable(call.id)
    if kind == "responses":
        call.parsed = await stored_responses.open_turn(state, call, parsed)
    return route


def _expected_spend(parsed: ParsedRequest, route: Route) -> Spend:
    prompt = quick_estimate(parsed, route)
    output = 0
    if parsed.generates:
        output = min(parsed.max_tokens or _RESERVED_OUTPUT_TOKENS, _RESERVED_OUTPUT_TOKENS) * parsed.max_choices
        output = min(output, _MAX_RESERVED_TOKENS)
    # No replica has been chosen yet, so the dearest deployment's prices count.
    cost = 0.0
    for pool in route.weights:
        prices = None
        if pool.replicas:
            prices = pool.replicas[0].settings.prices
        if prices:
            cost = max(cost, prices.cost(prompt, 0, output))
    return Spend(prompt + output, cost)


async def _relay(state: AppState, call: GatewayCall, route: Route, lease: Lease | None) -> web.StreamResponse:
    parsed = call.parsed
    downstream = None
    if parsed.stream or parsed.is_relayed:
        downstream = Downstream(call, state.settings.timeouts)
    reply = b""
    bill = state.billing.open(call, lease)
    try:
        reply = await _answer(state, call, route, downstream)
    except AttemptError as error:
        call.fault = error.fault
        reply = error.body or b""
    except asyncio.CancelledError:
        call.client_left = True
        raise
    except Exception as error:
        call.fault = call.fault_of(error)
    finally:
        if downstream:
            downstream.close()
        # Before the reply's end goes out, so that a client's next request finds its limits up to date.
        await _settle(state, bill)

    # A shorter one fits into the socket's buffer.
    if len(reply) > _UNHELD_REPLY_BYTES:
        state.hold_reply(call, len(reply))
    if downstream and downstream.response and call.fault and parsed.is_relayed:
        return downstream.cut()
    if downstream and (downstream.response or not call.fault):
        if call.fault:
            reply = downstream.failure(call.fault)
        return await downstream.finish(reply)
    if call.fault and not reply:
        return call.error_response(call.fault)
    if call.fault:
        return call.response(reply, call.fault.status)
    return call.response(reply, content_type=call.reply_type)


async def read_call_body(state: AppState, call: GatewayCall) -> bytes:
    request = call.request
    settings = state.settings
    if request.version >= (1, 1) and request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def hold(size: int) -> None:
        state.hold(call, _BODY_COPIES * size)

    return await read_body(request, call.arrived, settings.max_body_bytes, settings.timeouts.client, hold, _SETTINGS)


async def _answer(state: AppState, call: GatewayCall, route: Route, downstream: Downstream | None) -> bytes:
    if state.policy:
        await state.policy.check(call, route.name)
    whole = state.settings.timeouts.whole
    deadline = asyncio.timeout(whole)
    try:
        async with deadline:
            state.deadlines.add(deadline)
            return await Failover(state, call, route, downstream).run()
    except TimeoutError:
        if state.open_requests.is_draining:
            raise UnavailableError("The gateway shut down before the reply ended.", "draining") from None
        raise DeadlineError(f"The request did not finish within {whole:g} s (timeouts.whole).") from None
    finally:
        state.deadlines.discard(deadline)


async def _settle(state: AppState, bill: Bill) -> None:
    call = bill.call
    try:
        if (call.fault or call.client_left) and any(meter.can_be_asked for meter in call.meters):
            if state.open_requests.is_draining:
                timeout = _DRAINING_COUNT_SECONDS
            else:
                timeout = _FINAL_COUNT_SECONDS
            await _finish(asyncio.create_task(read_meters(call.meters, timeout, is_final=True)))
    finally:
        usage = state.billing.close(bill)
        call.usage = usage
        _remember(state, call)
        if bill.lease:
            num_tokens = usage.input_tokens + usage.output_tokens if usage else 0
            await state.limits.settle(bill.lease, num_tokens)


async def _finish(task: asyncio.Task[None]) -> None:
    """Waits for it even if the caller hangs up meanwhile."""
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        await task
        raise


def _remember(state: AppState, call: GatewayCall) -> None:
    """So that its replica can be asked to explain it."""
    if not call.served or not call.parsed.generates:
        return
    _, replica = call.served
    if replica.engine == "tokenmill":
        caller = call.caller.name
        for request_id in (call.id, call.backend_id):
            state.recent[caller, request_id] = (replica, call.backend_id)
        while len(state.recent) > _MAX_RECENT_REQUESTS:
            state.recent.popitem(last=False)
