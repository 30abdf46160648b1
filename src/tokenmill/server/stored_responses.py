"""The server's side of stored responses. A tenant is an API key, and with no key all callers are one."""

import msgspec

from tokenmill.net import incoming
from tokenmill.protocol import json_limits, responses_turn
from tokenmill.protocol.responses_turn import Turn
from tokenmill.server.base import Route
from tokenmill.server.exchange import Exchange
from tokenmill.server.service import GenerationService

_PATH = f"/v1/responses/{{id:{responses_turn.PREFIX}[^/]+}}"


def open_turn(service: GenerationService, exchange: Exchange, data: bytes) -> Turn | None:
    """None if the body is not a JSON object, which its reader will say."""
    for _ in json_limits.check_value_count(data):
        pass
    request_id = exchange.id
    if incoming.given_id(exchange.request):
        request_id = responses_turn.unguessable(request_id)
    try:
        fields = json_limits.raw_fields(data)
        return Turn(service.responses, exchange.owner or "", request_id, fields, service.settings.max_body_bytes)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None


async def _retrieve(service: GenerationService, exchange: Exchange) -> None:
    responses_turn.check_retrieval(exchange.request.query)
    stored = service.responses.response(exchange.owner or "", exchange.request.match_info["id"])
    await exchange.send(stored.data, "application/json")


async def _delete(service: GenerationService, exchange: Exchange) -> None:
    response_id = exchange.request.match_info["id"]
    service.responses.delete(exchange.owner or "", response_id)
    await exchange.send_json(responses_turn.deleted(response_id))


ROUTES: list[Route] = [("GET", _PATH, _retrieve), ("DELETE", _PATH, _delete)]
