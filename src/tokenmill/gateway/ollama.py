"""Ollama's routes on the gateway. A request becomes OpenAI's at the door, and is then routed and billed as one."""

import asyncio
import contextlib
from functools import partial

import msgspec
from aiohttp import web

from tokenmill.errors import InvalidRequestError
from tokenmill.gateway.app_state import AppState
from tokenmill.gateway.call import GatewayCall
from tokenmill.gateway.forward import forward, read_call_body
from tokenmill.gateway.parsed_request import RequestKind
from tokenmill.gateway.relay.upstream import rewrite_of
from tokenmill.gateway.routing.table import Route
from tokenmill.net.incoming import field_names
from tokenmill.protocol import json_limits
from tokenmill.protocol.body import Body
from tokenmill.protocol.ollama import models
from tokenmill.protocol.ollama.models import ModelFacts
from tokenmill.protocol.ollama.replies import Route as OllamaRoute
from tokenmill.protocol.ollama.requests import Conversion, NoPromptError, convert

_SHOW = "/api/show"
_SHOW_TIMEOUT_SECONDS = 2
_MAX_SHOW_BYTES = 64 << 10
# A body that only names a model is parsed on the event loop.
_MAX_NAMING_BYTES = 16 << 10
# A request's body as it came, as it is converted, and as the backend is sent it.
_BODY_COPIES = 3


async def _converted(route: OllamaRoute, state: AppState, call: GatewayCall, data: bytes) -> tuple[RequestKind, bytes]:
    num_values = json_limits.count_punctuation(data) if len(data) <= json_limits.MAX_VALUES else 0
    for count in json_limits.check_value_count(data):
        num_values = count
        await asyncio.sleep(0)
    rewrite = rewrite_of(len(data), num_values)
    state.hold(call, call.held_bytes + rewrite.held_bytes)

    def work() -> tuple[Conversion, bytes]:
        conversion = convert(route, Body.parse(data), state.table.names, call.arrived)
        return conversion, msgspec.json.encode(conversion.take_fields())

    if rewrite.is_heavy:
        conversion, body = await asyncio.get_running_loop().run_in_executor(state.translation_thread, work)
    else:
        conversion, body = work()
    state.hold(call, _BODY_COPIES * len(body))
    call.conversion = conversion
    return conversion.kind, body


async def answer(route: OllamaRoute, state: AppState, call: GatewayCall) -> web.StreamResponse:
    try:
        return await forward(partial(_converted, route, state, call), state, call)
    except NoPromptError as idle:
        state.table.find(idle.model, call.caller)
        if idle.ignored:
            call.headers["X-Tokenmill-Ignored-Fields"] = ", ".join(field_names(idle.ignored))
        return call.json(idle.reply)


def _facts(state: AppState, name: str, route: Route) -> ModelFacts:
    return ModelFacts(name=name, created=state.created, task=route.task or "generate", context=route.context)


async def _requested_name(state: AppState, call: GatewayCall) -> str:
    data = await read_call_body(state, call)
    if len(data) > _MAX_NAMING_BYTES:
        raise InvalidRequestError(f"This route takes at most {_MAX_NAMING_BYTES:,} bytes.", code="body_too_large")
    return models.requested_name(Body.parse(data), state.table.names)


async def version(state: AppState, call: GatewayCall) -> web.Response:
    return call.json(models.VERSION)


async def tags(state: AppState, call: GatewayCall) -> web.Response:
    return call.json(models.tags([_facts(state, *each) for each in state.table.visible(call.caller).items()]))


async def running(state: AppState, call: GatewayCall) -> web.Response:
    facts = []
    for name, route in state.table.visible(call.caller).items():
        if any(replica.is_healthy for replica in route.replicas):
            facts.append(_facts(state, name, route))
    return call.json(models.running(facts))


async def show(state: AppState, call: GatewayCall) -> web.Response:
    """Only a replica of ours can say whether its model thinks or sees."""
    name = await _requested_name(state, call)
    route = state.table.find(name, call.caller)
    ours = (
        (replica, pool.model_at(replica, route.name))
        for pool in route.weights
        for replica in pool.replicas
        if replica.engine == "tokenmill" and replica.is_healthy
    )
    replica, model = next(ours, (None, None))
    if replica:
        request = replica.request(_SHOW, msgspec.json.encode({"model": model}))
        with contextlib.suppress(OSError, ValueError, RecursionError):
            status, body = await replica.origin.fetch(request, _SHOW_TIMEOUT_SECONDS, max_bytes=_MAX_SHOW_BYTES)
            if status == 200:
                return call.json(models.show_as(name, body))
    return call.json(models.show(_facts(state, name, route)))


async def pull(state: AppState, call: GatewayCall) -> web.Response:
    name = await _requested_name(state, call)
    try:
        state.table.find(name, call.caller)
    except InvalidRequestError:
        raise models.cannot_pull(name) from None
    return call.response(models.PULLED)


async def refuse(state: AppState, call: GatewayCall) -> web.Response:
    raise models.read_only()
