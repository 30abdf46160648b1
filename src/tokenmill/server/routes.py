"""Every route, and the handlers of those that generate nothing."""

import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import msgspec

from tokenmill.errors import InvalidRequestError
from tokenmill.params import Prompt, RawPrompt
from tokenmill.protocol.body import Body
from tokenmill.protocol.openai_requests import UNSUPPORTED, read_chat, read_completion, read_conversation
from tokenmill.protocol.request import renamed
from tokenmill.server.admission import Claim
from tokenmill.server.exchange import Exchange
from tokenmill.server.generate import generate
from tokenmill.server.service import Service
from tokenmill.sizing.limits import BLOCK_SIZE
from tokenmill.telemetry.explanation import explain
from tokenmill.telemetry.metrics import CONTENT_TYPE
from tokenmill.text.decoding import decode
from tokenmill.text.prompts import check_token_ids

Handler = Callable[[Service, Exchange], Awaitable[None]]


async def health(service: Service, exchange: Exchange) -> None:
    await exchange.send_json({"status": service.state}, 200 if service.state == "ready" else 503)


async def metrics(service: Service, exchange: Exchange) -> None:
    load = service.engine.load()
    await exchange.send(service.metrics.render(load.running, load.waiting, load.blocks), CONTENT_TYPE)


def _card(service: Service, name: str) -> dict[str, Any]:
    return {
        "id": name,
        "object": "model",
        "created": service.created,
        "owned_by": "tokenmill",
        "max_model_len": service.setup.context,
    }


async def models(service: Service, exchange: Exchange) -> None:
    await exchange.send_json({"object": "list", "data": [_card(service, name) for name in service.names]})


async def model(service: Service, exchange: Exchange) -> None:
    name = exchange.request.match_info["name"]
    service.check_model(name)
    await exchange.send_json(_card(service, name))


async def request(service: Service, exchange: Exchange) -> None:
    trace, earlier = service.history.find(exchange.request.match_info["id"], exchange.owner)
    size = sum(200 + len(other.prompt) // 16 for other in earlier)
    await exchange.send_json(await service.compute(size, lambda: explain(trace, earlier, BLOCK_SIZE, time.monotonic())))


def _tokenize(service: Service, body: Body) -> dict[str, Any]:
    body.refuse(UNSUPPORTED)
    if ("prompt" in body) == ("messages" in body):
        raise InvalidRequestError("give either prompt or messages", "prompt")
    field = "prompt" if "prompt" in body else "messages"
    prompt: Prompt
    if field == "prompt":
        prompt = RawPrompt(body.required("prompt", str), body.flag("add_special_tokens", True))
    else:
        prompt = read_conversation(body)
    try:
        tokens = service.setup.encoder.encode(prompt)
    except InvalidRequestError as error:
        raise renamed(error, {"prompt": field}) from None
    spell = service.setup.tokenizer.pieces.spelling
    return {
        "count": len(tokens),
        "max_model_len": service.setup.context,
        "tokens": tokens,
        "token_strs": [spell(token) for token in tokens] if body.flag("return_token_strs") else None,
    }


def _detokenize(service: Service, body: Body) -> dict[str, Any]:
    tokens = body.required("tokens", list)
    check_token_ids(tokens, service.setup.vocabulary, "tokens")
    return {"prompt": decode(service.setup.tokenizer, tokens)}


async def _text_route(answer: Callable[[Service, Body], dict[str, Any]], service: Service, exchange: Exchange) -> None:
    def work() -> tuple[bytes, list[str]]:
        body = Body.parse(data)
        service.check_model(body.optional("model", str))
        return msgspec.json.encode(answer(service, body)), body.unread()

    with Claim(service.admission, exchange.tenant) as claim:
        data = await exchange.read(claim)
        reply, ignored = await service.compute(len(data), work)
        claim.resize(len(reply))
        exchange.report_ignored(ignored)
        await exchange.send(reply, "application/json")


ROUTES: list[tuple[str, str, Handler]] = [
    ("POST", "/v1/chat/completions", partial(generate, read_chat)),
    ("POST", "/v1/completions", partial(generate, read_completion)),
    ("GET", "/v1/models", models),
    ("GET", "/v1/models/{name:.+}", model),
    ("GET", "/v1/requests/{id}", request),
    ("POST", "/tokenize", partial(_text_route, _tokenize)),
    ("POST", "/detokenize", partial(_text_route, _detokenize)),
    ("GET", "/health", health),
    ("GET", "/metrics", metrics),
]
