"""A language model's routes, and the handlers of those that generate nothing."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import msgspec

from tokenmill.frontend.input_processor import cache_scope
from tokenmill.kv.spec import BLOCK_SIZE
from tokenmill.params import Conversation, Prompt
from tokenmill.protocol.anthropic_requests import read_message
from tokenmill.protocol.body import Body
from tokenmill.protocol.fields.chat import DETOKENIZE
from tokenmill.protocol.ollama.replies import Route as OllamaRoute
from tokenmill.protocol.openai_requests import read_chat, read_completion
from tokenmill.protocol.request import ApiRequest, renaming
from tokenmill.protocol.responses_requests import read_response
from tokenmill.protocol.tokenizing import read_prompt
from tokenmill.server import ollama, stored_responses
from tokenmill.server.admission import Claim
from tokenmill.server.base import Route
from tokenmill.server.exchange import Exchange
from tokenmill.server.generate import generate
from tokenmill.server.service import GenerationService
from tokenmill.telemetry.explanation import explain
from tokenmill.text.answer_format import with_answer_format
from tokenmill.text.decoding import decode
from tokenmill.text.pictures import Picture
from tokenmill.text.prompts import check_token_ids


async def _explain_request(service: GenerationService, exchange: Exchange) -> None:
    trace, earlier = service.history.find(exchange.request.match_info["id"], exchange.owner)
    size = sum(200 + len(other.prompt) // 16 for other in earlier)
    has_state = service.model.plan.limits.cache.state is not None
    explanation = await service.compute(size, lambda: explain(trace, earlier, BLOCK_SIZE, time.monotonic(), has_state))
    await exchange.send_json(explanation)


async def _tokenizer_info(service: GenerationService, exchange: Exchange) -> None:
    """Not the whole of tokenizer_config.json, which may name paths on the machine that wrote it."""
    service.check_model(exchange.request.query.get("model"))
    tokenizer = service.model.tokenizer
    info = {
        "tokenizer_class": tokenizer.config.values.get("tokenizer_class") or "PreTrainedTokenizerFast",
        **dict.fromkeys(("bos_token", "eos_token", "pad_token", "unk_token")),
        **tokenizer.named_tokens,
        "model_max_length": service.context,
        "chat_template": service.model.template.source,
    }
    await exchange.send_json(info)


class _TextRequest(NamedTuple):
    prompt: Prompt | None
    field: str
    cache_salt: str | None
    reply: Callable[[list[int]], dict[str, Any]]
    """Takes the prompt's tokens."""


def _count_tokens(service: GenerationService, body: Body) -> _TextRequest:
    request = read_message(body, counting=True, sight=service.image_support)
    return _TextRequest(
        prompt=with_answer_format(request.prompts[0], request.params),
        field="messages",
        cache_salt=request.params.cache_salt,
        reply=lambda tokens: {"input_tokens": len(tokens)},
    )


def _tokenize(service: GenerationService, body: Body) -> _TextRequest:
    prompt = read_prompt(body)
    field = "messages" if isinstance(prompt, Conversation) else "prompt"
    spell = service.model.tokenizer.pieces.spelling
    is_spelled = body.flag("return_token_strs")

    def reply(tokens: list[int]) -> dict[str, Any]:
        spelled = [spell(token) for token in tokens] if is_spelled else None
        return {"count": len(tokens), "max_model_len": service.context, "tokens": tokens, "token_strs": spelled}

    return _TextRequest(prompt=prompt, field=field, cache_salt=body.optional("cache_salt", str), reply=reply)


def _detokenize(service: GenerationService, body: Body) -> _TextRequest:
    body.screen(DETOKENIZE)
    tokens = body.required("tokens", list)
    check_token_ids(tokens, service.model.vocab_size, "tokens")
    return _TextRequest(
        prompt=None,
        field="tokens",
        cache_salt=None,
        reply=lambda _: {"prompt": decode(service.model.tokenizer, tokens)},
    )


async def _text_route(
    read: Callable[[GenerationService, Body], _TextRequest], service: GenerationService, exchange: Exchange
) -> None:
    ignored_fields: list[str] = []

    def answer(request: _TextRequest) -> bytes:
        scope = cache_scope(exchange.owner, request.cache_salt)
        with renaming({"prompt": request.field}):
            token_ids = service.model.encoder.encode(request.prompt, scope) if request.prompt else []
            return msgspec.json.encode(request.reply(token_ids))

    def parse(data: bytes) -> bytes | tuple[_TextRequest, list[Picture]]:
        """A parsed body is large, so it is answered at once unless it must wait for images."""
        body = Body.parse(data)
        service.check_model(body.optional("model", str))
        request = read(service, body)
        ignored_fields[:] = body.unread()
        pictures = service.pictures_in(request.prompt) if request.prompt else []
        if pictures:
            return request, pictures
        return answer(request)

    with Claim(service.admission, exchange.tenant) as claim:
        data = await exchange.read(claim)
        reply = await service.compute(len(data), partial(parse, data))
        if isinstance(reply, tuple):
            request, pictures = reply
            assert service.multimodal is not None
            assert isinstance(request.prompt, Conversation)
            scope = cache_scope(exchange.owner, request.cache_salt)
            with renaming({"prompt": request.field}):
                inputs = await service.multimodal.load(request.prompt, pictures, scope, claim)
            reply = await service.compute(len(data), partial(answer, request._replace(prompt=inputs.conversation)))
        claim.resize(len(reply))
        exchange.report_ignored(ignored_fields)
        await exchange.send(reply, "application/json")


async def _generate_with_images(
    read: Callable[..., ApiRequest], service: GenerationService, exchange: Exchange, uses_store: bool = False
) -> None:
    await generate(partial(read, sight=service.image_support), service, exchange, uses_store)


async def _generate_for_ollama(route: OllamaRoute, service: GenerationService, exchange: Exchange) -> None:
    read = partial(ollama.read_generation, route, service, exchange)
    await ollama.answer_if_idle(service, exchange, generate(read, service, exchange))


ROUTES: list[Route] = [
    ("POST", "/v1/chat/completions", partial(generate, read_chat)),
    ("POST", "/v1/completions", partial(generate, read_completion)),
    ("POST", "/v1/responses", partial(_generate_with_images, read_response, uses_store=True)),
    *stored_responses.ROUTES,
    ("POST", "/v1/messages", partial(_generate_with_images, read_message)),
    ("POST", "/v1/messages/count_tokens", partial(_text_route, _count_tokens)),
    ("POST", "/api/chat", partial(_generate_for_ollama, "chat")),
    ("POST", "/api/generate", partial(_generate_for_ollama, "generate")),
    ("GET", "/v1/requests/{id}", _explain_request),
    ("POST", "/tokenize", partial(_text_route, _tokenize)),
    ("GET", "/tokenizer_info", _tokenizer_info),
    ("POST", "/detokenize", partial(_text_route, _detokenize)),
]
