"""The gateway's side of stored responses. It keeps them itself, so they outlive a replica and suit any backend."""

from functools import partial

from aiohttp import web

from tokenmill.errors import InvalidRequestError
from tokenmill.gateway.app_state import AppState
from tokenmill.gateway.call import GatewayCall
from tokenmill.gateway.identity.caller import ANONYMOUS
from tokenmill.gateway.parsed_request import PATHS, ParsedRequest, parse_request
from tokenmill.net.incoming import given_id
from tokenmill.protocol import responses_turn
from tokenmill.protocol.response_store import NotStoredError
from tokenmill.protocol.responses_turn import Turn

PATH = f"{PATHS['responses']}/"
# A body is held as it is, again as the backend is sent it, and as items for the store.
_BODY_COPIES = 3


def _tenant(call: GatewayCall) -> str:
    # A real tenant may be called anonymous.
    return "" if call.caller is ANONYMOUS else call.caller.tenant


async def _find_turn(state: AppState, tenant: str, request_id: str, parsed: ParsedRequest) -> Turn:
    max_body_bytes = state.settings.max_body_bytes
    make_turn = partial(Turn, state.responses, tenant, request_id, parsed.fields, max_body_bytes)
    peers = state.response_peers
    if not peers:
        return make_turn()
    try:
        return make_turn()
    except NotStoredError:
        references = responses_turn.references_in(parsed.fields)
    return make_turn(await peers.borrow(tenant, references, max_body_bytes))


async def open_turn(state: AppState, call: GatewayCall, parsed: ParsedRequest) -> ParsedRequest:
    """Returns the request with its whole conversation, which is what is routed, judged, estimated and sent."""
    request_id = call.backend_id
    if given_id(call.request) == request_id:
        request_id = responses_turn.unguessable(request_id)
    try:
        turn = await _find_turn(state, _tenant(call), request_id, parsed)
    except RecursionError:
        raise InvalidRequestError("is nested too deeply", "input", "too_deep") from None
    call.turn = turn
    if turn.changes_response:
        call.backend_id = request_id
    body = turn.take_body()
    if body or turn.is_stored:
        state.hold(call, _BODY_COPIES * len(body or parsed.data))
    if body:
        return await parse_request(parsed.kind, body, "")
    return parsed


async def retrieve(state: AppState, call: GatewayCall) -> web.Response:
    responses_turn.check_retrieval(call.request.query)
    tenant = _tenant(call)
    response_id = call.request.path.removeprefix(PATH)
    data = None
    if state.response_peers and not state.responses.has_response(tenant, response_id):
        data = await state.response_peers.get(tenant, response_id)
    return call.response(data or state.responses.response(tenant, response_id).data)


async def delete(state: AppState, call: GatewayCall) -> web.Response:
    tenant = _tenant(call)
    response_id = call.request.path.removeprefix(PATH)
    is_deleted = False
    if state.response_peers and not state.responses.has_response(tenant, response_id):
        is_deleted = await state.response_peers.delete(tenant, response_id)
    if not is_deleted:
        state.responses.delete(tenant, response_id)
    return call.json(responses_turn.deleted(response_id))
