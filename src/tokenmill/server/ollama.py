"""Ollama's routes on any server. `protocol/ollama` has the API itself."""

from collections.abc import Awaitable
from dataclasses import replace

from tokenmill.protocol.body import Body
from tokenmill.protocol.ollama import models
from tokenmill.protocol.ollama.models import ModelFacts
from tokenmill.protocol.ollama.replies import Route as OllamaRoute
from tokenmill.protocol.ollama.requests import Conversion, NoPromptError, convert
from tokenmill.protocol.openai_requests import read_chat, read_completion
from tokenmill.protocol.request import ApiRequest, renaming
from tokenmill.server.admission import Claim
from tokenmill.server.base import BaseService, Route
from tokenmill.server.exchange import Exchange


def convert_request(route: OllamaRoute, service: BaseService, exchange: Exchange, body: Body) -> Conversion:
    return convert(route, body, service.names, exchange.arrived)


def read_generation(route: OllamaRoute, service: BaseService, exchange: Exchange, body: Body) -> ApiRequest:
    conversion = convert_request(route, service, exchange, body)
    names = conversion.field_names
    read = read_chat if conversion.kind == "chat" else read_completion
    with renaming(names):
        request = read(Body(conversion.take_fields()))
    return replace(
        request,
        ignored=[*conversion.ignored, *request.ignored],
        field_names=names | {ours: names.get(theirs, theirs) for ours, theirs in request.field_names.items()},
        writer=conversion.writer,
    )


async def answer_if_idle(service: BaseService, exchange: Exchange, work: Awaitable[None]) -> None:
    """Runs a handler, and answers in its place if the request turns out to have no prompt."""
    try:
        await work
    except NoPromptError as idle:
        service.check_model(idle.model)
        exchange.report_ignored(idle.ignored)
        await exchange.send_json(idle.reply)


def _facts(service: BaseService) -> list[ModelFacts]:
    return [service.model_facts(name) for name in service.names]


async def _requested_name(service: BaseService, exchange: Exchange) -> str:
    with Claim(service.admission, exchange.tenant) as claim:
        data = await exchange.read(claim)
        return await service.compute(len(data), lambda: models.requested_name(Body.parse(data), service.names))


async def _version(service: BaseService, exchange: Exchange) -> None:
    await exchange.send_json(models.VERSION)


async def _tags(service: BaseService, exchange: Exchange) -> None:
    await exchange.send_json(models.tags(_facts(service)))


async def _running(service: BaseService, exchange: Exchange) -> None:
    await exchange.send_json(models.running(_facts(service) if service.state == "ready" else []))


async def _show(service: BaseService, exchange: Exchange) -> None:
    name = await _requested_name(service, exchange)
    service.check_model(name)
    await exchange.send_json(models.show(service.model_facts(name)))


async def _pull(service: BaseService, exchange: Exchange) -> None:
    name = await _requested_name(service, exchange)
    if name not in service.names:
        raise models.cannot_pull(name)
    await exchange.send(models.PULLED, "application/json")


async def _refuse(service: BaseService, exchange: Exchange) -> None:
    raise models.read_only()


ROUTES: list[Route] = [
    ("GET", "/api/version", _version),
    ("GET", "/api/tags", _tags),
    ("GET", "/api/ps", _running),
    ("POST", "/api/show", _show),
    ("POST", "/api/pull", _pull),
    *((method, path, _refuse) for path, method in models.CHANGING_ROUTES.items()),
    *((method, models.BLOBS + "{digest}", _refuse) for method in ("GET", "POST")),
]
