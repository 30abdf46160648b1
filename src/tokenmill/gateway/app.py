"""The gateway's origin checks, authentication and access log, inside the shell that it shares with the server."""

import asyncio
import time

from aiohttp import hdrs, web

from tokenmill.errors import UnavailableError
from tokenmill.gateway.app_state import AppState
from tokenmill.gateway.call import GatewayCall
from tokenmill.gateway.identity.caller import ANONYMOUS
from tokenmill.gateway.routes import KINDS, Access, find_route, method_of
from tokenmill.net import incoming
from tokenmill.net.shell import RequestShell
from tokenmill.protocol.errors import Fault
from tokenmill.protocol.ollama.requests import PATHS as OLLAMA_PATHS

# A response below this size fits into the socket's buffer. A larger one must be read at least this fast, per second.
_SLICE_BYTES = 1 << 16


class GatewayApp(RequestShell[GatewayCall]):
    def __init__(self, state: AppState) -> None:
        super().__init__(state.open_requests)
        self._state = state

    def _open(self, request: web.BaseRequest) -> GatewayCall:
        call = GatewayCall(request)
        is_for_backend = request.path in KINDS or request.path in OLLAMA_PATHS
        call.is_recorded = is_for_backend and incoming.routed_method(request) == method_of(request.path)
        if call.is_recorded and self._state.spans:
            self._state.spans.begin(call)
        return call

    async def _dispatch(self, call: GatewayCall) -> web.StreamResponse:
        request = call.request
        state = self._state
        origin = request.headers.get(hdrs.ORIGIN)
        if origin is None:
            is_get = request.method == "GET"
            is_own_page = is_get and request.headers.get("Sec-Fetch-Site") in (None, "same-origin", "none")
        else:
            is_own_page = await self._check_origin(call, origin)
            if request.method == hdrs.METH_OPTIONS:
                return web.Response(status=204, headers=call.headers | incoming.preflight_headers(request))

        method, access, handler = find_route(request.path, request.method)
        is_public = access is Access.OPEN or (access is Access.METRICS and state.authenticator.shows_metrics(request))
        if not is_public:
            if not state.is_ready:
                raise UnavailableError("The gateway is starting.", "loading")
            call.caller = await state.authenticator.identify(request, is_own_page)
            if call.caller is not ANONYMOUS:
                call.headers["X-Tokenmill-Caller"] = call.caller.header
        if method and method != incoming.routed_method(request):
            call.headers["Allow"] = method
            raise incoming.wrong_method([method])
        if self._open_requests.is_draining and method == "POST":
            raise UnavailableError("The gateway is shutting down.", "draining")
        return await handler(state, call)

    async def _check_origin(self, call: GatewayCall, origin: str) -> bool:
        """Returns whether it is the gateway's own page. A bearer credential is safe from any, as no browser adds it."""
        authenticator = self._state.authenticator
        allowed = self._state.settings.allowed_origins
        is_locked = await authenticator.is_locked()
        call.headers["Vary"] = "Origin"
        public_url = authenticator.issuer and authenticator.issuer.settings.public_url
        if origin == public_url or incoming.is_own_page(call.request, origin, is_locked):
            return True
        if allowed is None:
            is_allowed = is_locked
        else:
            is_allowed = origin in allowed or "*" in allowed
        if not is_allowed or not origin.isascii():
            raise incoming.foreign_origin(origin, "gateway.allowed_origins")
        call.headers |= incoming.cors_headers(origin)
        return False

    async def _fail(self, call: GatewayCall, fault: Fault) -> web.StreamResponse:
        return call.error_response(fault)

    async def _deliver(self, call: GatewayCall, response: web.StreamResponse) -> None:
        """aiohttp would wait for ever for a client that does not read."""
        call.status = response.status
        transport = call.request.transport
        size = response.content_length or 0
        if not transport or (size < _SLICE_BYTES and not transport.get_write_buffer_size()):
            return
        try:
            async with asyncio.timeout(self._state.settings.timeouts.client + size / _SLICE_BYTES):
                await response.prepare(call.request)
                await response.write_eof()
        except (TimeoutError, ConnectionError):
            transport.abort()
            raise ConnectionResetError from None

    def _close(self, call: GatewayCall) -> None:
        state = self._state
        state.held_bytes -= call.held_bytes
        if not call.is_recorded:
            return
        now = time.monotonic()
        state.metrics.answered(call, now)
        if state.samples:
            state.samples.answered(call, now)
        if state.spans:
            state.spans.end(call, now)
        if state.access_log:
            state.access_log.write(call.access_record(now))
