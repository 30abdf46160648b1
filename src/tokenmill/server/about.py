"""The routes that every server has, which say what it is and how it is doing."""

import asyncio
from typing import Any

from tokenmill.net import page
from tokenmill.protocol.cards import model_card, model_list
from tokenmill.server import ollama
from tokenmill.server.base import BaseService, Route
from tokenmill.server.exchange import Exchange
from tokenmill.settings import EngineSettings, tasks
from tokenmill.sizing.host import describe_machine
from tokenmill.telemetry.engines import Scrape, parse_samples
from tokenmill.telemetry.serving import CONTENT_TYPE
from tokenmill.version import __version__

# Only the settings that shape speed or output, so no key and no address.
_ENGINE_SETTINGS = EngineSettings.model_fields.keys() - {"model", "revision"}
_SERVER_SETTINGS = {"target_ttft_ms", "max_num_queued_reqs", "profile", "role"}


async def health(service: BaseService, exchange: Exchange) -> None:
    await exchange.send_json({"status": service.state}, 200 if service.state == "ready" else 503)


async def version(service: BaseService, exchange: Exchange) -> None:
    await exchange.send_json({"version": __version__})


async def load(service: BaseService, exchange: Exchange) -> None:
    await exchange.send_json({"server_load": len(service.admission.claims)})


async def metrics(service: BaseService, exchange: Exchange) -> None:
    service.metrics.tasks.set(len(asyncio.all_tasks()))
    await exchange.send(service.metrics_text(), CONTENT_TYPE)


async def page_file(service: BaseService, exchange: Exchange) -> None:
    exchange.response.headers.update(page.HEADERS)
    await exchange.send(*page.reply_to(exchange.request))


async def ways_in(service: BaseService, exchange: Exchange) -> None:
    await exchange.send_json({"required": bool(service.settings.api_key), "login": False})


async def page_stats(service: BaseService, exchange: Exchange) -> None:
    await exchange.send_json(page.stats(Scrape(parse_samples(service.metrics_text().decode()))))


def _card(service: BaseService, name: str) -> dict[str, Any]:
    settings = service.engine_settings
    return model_card(
        name,
        service.created,
        service.context,
        "tokenmill",
        service.task,
        simulated=settings.simulate,
        random_weights=settings.has_random_weights,
    )


async def models(service: BaseService, exchange: Exchange) -> None:
    await exchange.send_json(model_list([_card(service, name) for name in service.names]))


async def model(service: BaseService, exchange: Exchange) -> None:
    name = exchange.request.match_info["name"]
    service.check_model(name)
    await exchange.send_json(_card(service, name))


async def server_info(service: BaseService, exchange: Exchange) -> None:
    engine_names = _ENGINE_SETTINGS
    server_names = _SERVER_SETTINGS
    if service.task != "generate":
        engine_names = engine_names & tasks.SETTINGS[service.task]
        server_names = (server_names | {"max_batch_wait_ms"}) & tasks.SETTINGS[service.task]
    settings = {
        **service.engine_settings.model_dump(mode="json", include=engine_names, exclude_none=True),
        **service.settings.model_dump(mode="json", include=server_names, exclude_none=True),
        **service.resolved_settings(),
    }
    await exchange.send_json(
        {
            "engine": "tokenmill",
            "version": __version__,
            "model": service.engine_settings.model,
            "revision": service.commit,
            "settings": settings,
            "hardware": describe_machine(),
        }
    )


ROUTES: list[Route] = [
    ("GET", "/v1/models", models),
    ("GET", "/v1/models/{name:.+}", model),
    *ollama.ROUTES,
    ("GET", "/server_info", server_info),
    ("GET", "/health", health),
    ("GET", "/ping", health),
    ("POST", "/ping", health),
    ("GET", "/version", version),
    ("GET", "/load", load),
    ("GET", "/metrics", metrics),
    ("GET", "/auth", ways_in),
    ("GET", page.STATS, page_stats),
    *(("GET", path, page_file) for path in page.FILES),
]
