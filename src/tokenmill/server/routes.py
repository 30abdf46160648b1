"""Every route, and the handlers of those that generate nothing."""

import time
from collections.abc import Awaitable, Callable
from functools import partial
from importlib.metadata import version
from typing import Any

import msgspec

from tokenmill.engine.jobs import text_scope
from tokenmill.errors import InvalidRequestError
from tokenmill.net import page
from tokenmill.params import Prompt, RawPrompt
from tokenmill.protocol.anthropic_requests import read_message
from tokenmill.protocol.body import Body
from tokenmill.protocol.cards import model_card, model_list
from tokenmill.protocol.openai_requests import CHAT_ONLY, UNSUPPORTED, read_chat, read_completion, read_conversation
from tokenmill.protocol.request import renamed
from tokenmill.protocol.responses_requests import read_response
from tokenmill.server.admission import Claim
from tokenmill.server.exchange import Exchange
from tokenmill.server.generate import generate
from tokenmill.server.service import Service
from tokenmill.settings import EngineSettings
from tokenmill.sizing.host import describe_machine
from tokenmill.sizing.limits import BLOCK_SIZE
from tokenmill.telemetry.engines import Scrape, parse_samples
from tokenmill.telemetry.explanation import explain
from tokenmill.telemetry.metrics import CONTENT_TYPE
from tokenmill.text.decoding import decode
from tokenmill.text.prompts import check_token_ids

Handler = Callable[[Service, Exchange], Awaitable[None]]
Answer = Callable[[Service, Body, str | None], dict[str, Any]]


async def health(service: Service, exchange: Exchange) -> None:
    await exchange.send_json({"status": service.state}, 200 if service.state == "ready" else 503)


def _metrics_text(service: Service) -> bytes:
    load = service.engine.load()
    return service.metrics.render(load.running, load.waiting, load.blocks)


async def metrics(service: Service, exchange: Exchange) -> None:
    await exchange.send(_metrics_text(service), CONTENT_TYPE)


async def page_file(service: Service, exchange: Exchange) -> None:
    exchange.response.headers.update(page.HEADERS)
    await exchange.send(*page.read(exchange.request.path))


async def ways_in(service: Service, exchange: Exchange) -> None:
    await exchange.send_json({"required": bool(service.settings.api_key), "login": False})


async def page_stats(service: Service, exchange: Exchange) -> None:
    await exchange.send_json(page.stats(Scrape(parse_samples(_metrics_text(service).decode()))))


def _card(service: Service, name: str) -> dict[str, Any]:
    return model_card(name, service.created, service.setup.context, "tokenmill")


async def models(service: Service, exchange: Exchange) -> None:
    await exchange.send_json(model_list([_card(service, name) for name in service.names]))


async def model(service: Service, exchange: Exchange) -> None:
    name = exchange.request.match_info["name"]
    service.check_model(name)
    await exchange.send_json(_card(service, name))


async def server_info(service: Service, exchange: Exchange) -> None:
    """Only the settings that shape speed or output, so no key and no address."""
    setup, names = (
        service.setup,
        {*EngineSettings.model_fields, "target_ttft_ms", "max_num_queued_reqs", "profile", "role"},
    )
    settings = service.settings.model_dump(mode="json", include=names - {"model", "revision"}, exclude_none=True)
    await exchange.send_json(
        {
            "engine": "tokenmill",
            "version": version("tokenmill"),
            "model": service.settings.model,
            "revision": setup.commit,
            "settings": settings | {"threads": setup.spec.threads, "instruction_set": setup.spec.instruction_set},
            "hardware": describe_machine(),
        }
    )


async def request(service: Service, exchange: Exchange) -> None:
    trace, earlier = service.history.find(exchange.request.match_info["id"], exchange.owner)
    size = sum(200 + len(other.prompt) // 16 for other in earlier)
    await exchange.send_json(await service.compute(size, lambda: explain(trace, earlier, BLOCK_SIZE, time.monotonic())))


def _encode(service: Service, prompt: Prompt, field: str, owner: str | None, cache_salt: str | None) -> list[int]:
    try:
        return service.setup.encoder.encode(prompt, text_scope(owner, cache_salt))
    except InvalidRequestError as error:
        raise renamed(error, {"prompt": field}) from None


def _count_tokens(service: Service, body: Body, owner: str | None) -> dict[str, Any]:
    request = read_message(body, counting=True)
    return {"input_tokens": len(_encode(service, request.prompts[0], "messages", owner, request.params.cache_salt))}


def _tokenize(service: Service, body: Body, owner: str | None) -> dict[str, Any]:
    body.refuse(UNSUPPORTED)
    if ("prompt" in body) == ("messages" in body):
        raise InvalidRequestError("give either prompt or messages", "prompt")
    field = "prompt" if "prompt" in body else "messages"
    prompt: Prompt
    if field == "prompt":
        body.refuse(CHAT_ONLY)
        suffix = body.optional("suffix", str) or ""
        prompt = RawPrompt(body.required("prompt", str), body.flag("add_special_tokens", True), suffix)
    else:
        prompt = read_conversation(body)
    tokens = _encode(service, prompt, field, owner, body.optional("cache_salt", str))
    spell = service.setup.tokenizer.pieces.spelling
    return {
        "count": len(tokens),
        "max_model_len": service.setup.context,
        "tokens": tokens,
        "token_strs": [spell(token) for token in tokens] if body.flag("return_token_strs") else None,
    }


def _detokenize(service: Service, body: Body, owner: str | None) -> dict[str, Any]:
    tokens = body.required("tokens", list)
    check_token_ids(tokens, service.setup.vocabulary, "tokens")
    return {"prompt": decode(service.setup.tokenizer, tokens)}


async def _text_route(answer: Answer, service: Service, exchange: Exchange) -> None:
    def work() -> tuple[bytes, list[str]]:
        body = Body.parse(data)
        service.check_model(body.optional("model", str))
        return msgspec.json.encode(answer(service, body, exchange.owner)), body.unread()

    with Claim(service.admission, exchange.tenant) as claim:
        data = await exchange.read(claim)
        reply, ignored = await service.compute(len(data), work)
        claim.resize(len(reply))
        exchange.report_ignored(ignored)
        await exchange.send(reply, "application/json")


ROUTES: list[tuple[str, str, Handler]] = [
    ("POST", "/v1/chat/completions", partial(generate, read_chat)),
    ("POST", "/v1/completions", partial(generate, read_completion)),
    ("POST", "/v1/responses", partial(generate, read_response)),
    ("POST", "/v1/messages", partial(generate, read_message)),
    ("POST", "/v1/messages/count_tokens", partial(_text_route, _count_tokens)),
    ("GET", "/v1/models", models),
    ("GET", "/v1/models/{name:.+}", model),
    ("GET", "/v1/requests/{id}", request),
    ("POST", "/tokenize", partial(_text_route, _tokenize)),
    ("POST", "/detokenize", partial(_text_route, _detokenize)),
    ("GET", "/server_info", server_info),
    ("GET", "/health", health),
    ("GET", "/metrics", metrics),
    ("GET", "/auth", ways_in),
    ("GET", page.STATS, page_stats),
    *(("GET", path, page_file) for path in page.FILES),
]
