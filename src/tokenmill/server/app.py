"""What happens around every handler: the guard, the shape of errors and the log."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from aiohttp import web

from tokenmill.errors import InvalidRequestError, TokenmillError
from tokenmill.net.connections import Silent
from tokenmill.net.page import FILES, STATS
from tokenmill.protocol.errors import Fault, describe
from tokenmill.server.exchange import ClientStalled, Exchange
from tokenmill.server.guard import Guard
from tokenmill.server.routes import ROUTES, Handler
from tokenmill.server.service import Service
from tokenmill.telemetry.access_log import AccessLog
from tokenmill.telemetry.metrics import CLIENT_LEFT

log = logging.getLogger(__name__)

# Probes would drown the log.
_UNLOGGED = ("/health", "/metrics", STATS)


class App:
    def __init__(self, service: Service, access_log: AccessLog) -> None:
        self.idle = asyncio.Event()
        self.idle.set()
        self.silent = Silent()
        self._open = 0
        self._service = service
        self._access_log = access_log
        self._guard = Guard(service.settings)
        self.application = web.Application()
        for method, path, handler in ROUTES:
            self.application.router.add_route("*", path, self._wrap(method, handler))
        self.application.router.add_route("*", "/{unknown:(?s:.*)}", self._wrap(None, _not_found))

    def _wrap(self, method: str | None, handler: Handler) -> Callable[[web.Request], Awaitable[web.StreamResponse]]:
        async def handle(request: web.Request) -> web.StreamResponse:
            exchange = Exchange(
                request, self._service.settings, self._guard.cors_headers(request), self._guard.owner(request)
            )
            record = exchange.record
            self.silent.heard(request)
            self._open += 1
            self.idle.clear()
            try:
                await self._answer(method, handler, exchange)
            except (asyncio.CancelledError, ConnectionError) as error:
                record.status = record.status or CLIENT_LEFT
                record.error = "client_stalled" if isinstance(error, ClientStalled) else "client_left"
                if isinstance(error, asyncio.CancelledError):
                    raise
            finally:
                if record.route not in _UNLOGGED:
                    record.ended = time.monotonic()
                    self._service.metrics.answered(record.route, record.status, record.error)
                    self._access_log.write(record)
                self._open -= 1
                if not self._open:
                    self.idle.set()
            return exchange.response

        return handle

    async def _answer(self, method: str | None, handler: Handler, exchange: Exchange) -> None:
        request, response = exchange.request, exchange.response
        try:
            if preflight := self._guard.check(request):
                response.headers.update(preflight)
                await exchange.begin(None, 204)
            elif method is None or method == request.method.replace("HEAD", "GET"):
                await handler(self._service, exchange)
            else:
                response.headers["Allow"] = method
                raise InvalidRequestError(f"This route takes {method}.", code="method_not_allowed")
            return
        except ConnectionError:
            raise
        except TokenmillError as error:
            fault = describe(error)
        except Exception:
            log.exception("Request %s failed.", exchange.id)
            fault = Fault(500, "internal_error", f"The server failed; its log has more under {exchange.id}.")
        exchange.record.error = fault.code
        if not response.prepared:
            response.headers.update(fault.headers)
            status, body = fault.anthropic(exchange.id) if exchange.is_anthropic else (fault.status, fault.openai())
            await exchange.send_json(body, status)
        elif request.transport:
            # Too late for a status, and a clean end would look like success.
            request.transport.abort()


async def _not_found(service: Service, exchange: Exchange) -> None:
    routes = ", ".join(path for _, path, _ in ROUTES if "{" not in path and path not in (*FILES, STATS, "/auth"))
    raise InvalidRequestError(f"There is no such route. This server has {routes}.", code="route_not_found")
