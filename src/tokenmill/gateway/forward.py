"""The path of every request that goes to a backend: read, admit, answer, account."""

import asyncio
import secrets
import sys
import time
from functools import partial

from aiohttp import web

from tokenmill.errors import DeadlineError, UnavailableError
from tokenmill.gateway.asked import Asked, Kind
from tokenmill.gateway.call import Call
from tokenmill.gateway.identity.caller import ANONYMOUS
from tokenmill.gateway.relay.downstream import Downstream
from tokenmill.gateway.relay.failover import Failover
from tokenmill.gateway.relay.faults import AttemptError
from tokenmill.gateway.routing.table import Route
from tokenmill.gateway.shared import Shared
from tokenmill.gateway.store.base import UsageRecord
from tokenmill.net.incoming import read_body

_RECENT = 4096
_SETTINGS = "gateway.max_body_bytes", "gateway.timeouts.client"


async def forward(kind: Kind, shared: Shared, call: Call) -> web.StreamResponse:
    call.asked = asked = Asked(kind, await _read(shared, call), call.request.headers.get("Content-Type", ""))
    call.route = route = shared.table.find(asked.model, call.caller)
    allowance = shared.limits.allowance(call.caller.name)
    call.priority = allowance.priority if asked.priority is None else asked.priority
    if call.caller is not ANONYMOUS:
        call.priority = max(call.priority, allowance.priority)
        # A replica explains a request to whoever has its id, and to it all callers are one.
        if "X-Request-Id" in call.request.headers:
            call.backend_id = f"{call.id[:100]}.{secrets.token_hex(8)}"

    lease = await shared.limits.admit(
        call.caller.name, allowance, asked.prompt_tokens if allowance.tokens_per_minute else 0
    )
    downstream, reply = Downstream(call, shared.settings.timeouts) if asked.stream or asked.is_relayed else None, b""
    try:
        reply = await _answer(shared, call, route, downstream)
    except AttemptError as error:
        call.fault, reply = error.fault, error.body or b""
    except asyncio.CancelledError:
        call.has_left = True
        raise
    except Exception as error:
        call.fault = call.fault_of(error)
    finally:
        if downstream:
            downstream.close()
        # Before the reply's end goes out, so that a client's next request finds its limits up to date.
        tokens = _account(shared, call)
        if lease:
            await shared.limits.rates.settle(lease, tokens)

    if downstream and downstream.response and call.fault and asked.is_relayed:
        return downstream.cut()
    if downstream and (downstream.response or not call.fault):
        return await downstream.finish(downstream.failure(call.fault) if call.fault else reply)
    if call.fault and not reply:
        return call.error_response(call.fault)
    return call.response(reply, call.fault.status) if call.fault else call.response(reply, kind=call.reply_type)


async def _read(shared: Shared, call: Call) -> bytes:
    request, settings = call.request, shared.settings
    if request.version >= (1, 1) and request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    hold = partial(_hold, shared, call)
    return await read_body(request, call.arrived, settings.max_body_bytes, settings.timeouts.client, hold, _SETTINGS)


def _hold(shared: Shared, call: Call, size: int) -> None:
    if shared.held_bytes + size - call.held_bytes > shared.settings.max_held_bytes:
        raise UnavailableError("Open requests hold all the memory that is set aside for them.", "queue_full")
    shared.held_bytes += size - call.held_bytes
    call.held_bytes = size


async def _answer(shared: Shared, call: Call, route: Route, downstream: Downstream | None) -> bytes:
    if shared.policy:
        await shared.policy.check(call, route.name)
    deadline = asyncio.timeout(whole := shared.settings.timeouts.whole)
    try:
        async with deadline:
            shared.deadlines.add(deadline)
            return await Failover(shared, call, route, downstream).run()
    except TimeoutError:
        if shared.is_draining:
            raise UnavailableError("The gateway shut down before the reply ended.", "draining") from None
        raise DeadlineError(f"The request did not finish within {whole:g} s (timeouts.whole).") from None
    finally:
        shared.deadlines.discard(deadline)


def _account(shared: Shared, call: Call) -> int:
    """Returns the tokens that it used."""
    if not call.served or not (call.asked.generates or call.asked.is_piped):
        return 0
    (route, replica), reading, caller = call.served, call.reading, call.caller
    prompt = cached = output = 0
    # What failed before its first token is free, but leaving early is no way to get a prompt read for nothing.
    is_late = call.outcome == "deadline_exceeded"
    if is_charged := not call.fault or is_late or bool(reading and reading.pieces):
        if reading:
            usage = reading.usage
            prompt, cached, output = usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens
        prompt, output = call.counted or (prompt, output)
        # A request to embed holds many texts, each of which may fill the context.
        prompt = prompt or min(call.asked.prompt_tokens, (call.asked.generates and route.context) or sys.maxsize)
    cost = prices.cost(prompt, cached, output) if (prices := replica.settings.prices) else 0
    is_counted = bool(reading and reading.is_count_final) if call.asked.generates else bool(call.counted or not prompt)
    is_estimate = is_charged and not is_counted
    names = call.id, caller.name, caller.tenant, caller.key, route.name, replica.deployment, call.outcome
    call.usage = UsageRecord(time.time(), *names, prompt, cached, output, cost, is_estimate)
    shared.ledger.add(call.usage)
    if replica.engine == "tokenmill" and call.asked.generates:
        shared.recent[caller.name, call.id] = shared.recent[caller.name, call.backend_id] = replica, call.backend_id
        while len(shared.recent) > _RECENT:
            shared.recent.popitem(last=False)
    return prompt + output
