"""The server's routes, guard and access log, inside the shell that it shares with the gateway."""

import time

from aiohttp import web

from tokenmill.errors import InvalidRequestError
from tokenmill.net import incoming
from tokenmill.net.page import FILES, STATS
from tokenmill.net.shell import RequestShell
from tokenmill.protocol import metering
from tokenmill.protocol.errors import Fault
from tokenmill.protocol.ollama.models import CHANGING_ROUTES
from tokenmill.server import about
from tokenmill.server.base import BaseService, Handler, Route
from tokenmill.server.exchange import Exchange
from tokenmill.server.guard import Guard
from tokenmill.server.meters import Meters
from tokenmill.settings.tasks import ALIASES, NOUNS
from tokenmill.telemetry.access_log import AccessLog
from tokenmill.telemetry.serving import CLIENT_LEFT

# Probes would drown the log.
_UNLOGGED = ("/health", "/ping", "/load", "/metrics", STATS, metering.ROUTE)
_ANY_OTHER_PATH = "/{unknown:(?s:.*)}"


class ServerApp(RequestShell[Exchange]):
    def __init__(self, service: BaseService, routes: list[Route], access_log: AccessLog) -> None:
        super().__init__(service.open_requests)
        self._service = service
        self._access_log = access_log
        self._guard = Guard(service.settings)
        self._meters = Meters()
        self._paths: dict[str, dict[str, Handler]] = {}
        for method, path, handler in [*routes, *about.ROUTES, ("POST", metering.ROUTE, self._meters.answer)]:
            self._paths.setdefault(path, {})[method] = handler

        self.application = web.Application()
        self._handlers: dict[web.AbstractRoute, dict[str, Handler]] = {}
        """By method."""
        for path in [*self._paths, _ANY_OTHER_PATH]:
            route = self.application.router.add_route("*", path, self.handle)
            self._handlers[route] = self._paths.get(path, {})

    def _open(self, request: web.BaseRequest) -> Exchange:
        assert isinstance(request, web.Request)
        exchange = Exchange(
            request,
            self._service.settings,
            headers=self._guard.cors_headers(request),
            owner=self._guard.owner(request),
        )
        # Only some APIs' replies have a fingerprint to say so in.
        if self._service.engine_settings.has_random_weights:
            exchange.response.headers["X-Tokenmill-Weights"] = "random"
        exchange.meter_id = self._meters.open(exchange)
        return exchange

    async def _dispatch(self, exchange: Exchange) -> web.StreamResponse:
        request = exchange.request
        response = exchange.response
        preflight_headers = self._guard.check(request)
        if preflight_headers:
            response.headers.update(preflight_headers)
            await exchange.begin(None, 204)
            return response

        handlers = self._handlers[request.match_info.route]
        if not handlers:
            raise self._no_route()
        handler = handlers.get(incoming.routed_method(request))
        if not handler:
            response.headers["Allow"] = ", ".join(handlers)
            raise incoming.wrong_method(handlers)
        await handler(self._service, exchange)
        return response

    async def _fail(self, exchange: Exchange, fault: Fault) -> web.StreamResponse:
        exchange.record.error = fault.code
        if not exchange.response.prepared:
            exchange.response.headers.update(fault.headers)
            status, body = exchange.error_reply(fault)
            await exchange.send_json(body, status)
        elif exchange.request.transport:
            # Too late for a status, and a clean end would look like success.
            exchange.request.transport.abort()
        return exchange.response

    def _close(self, exchange: Exchange) -> None:
        record = exchange.record
        if exchange.client_left:
            record.status = record.status or CLIENT_LEFT
            record.error = "client_stalled" if exchange.client_stalled else "client_left"
        if exchange.meter_id:
            self._meters.close(exchange.meter_id)
        if record.route not in _UNLOGGED:
            record.ended = time.monotonic()
            self._service.metrics.answered(record.route, record.status, record.error)
            self._access_log.write(record)

    def _no_route(self) -> InvalidRequestError:
        unlisted = (*FILES, STATS, "/auth", "/ping", metering.ROUTE, *ALIASES, *CHANGING_ROUTES, "/api/pull")
        routes = ", ".join(path for path in self._paths if "{" not in path and path not in unlisted)
        reason = f"There is no such route. {self._service.names[0]} is {NOUNS[self._service.task]}, with {routes}."
        return InvalidRequestError(reason, code="route_not_found")
