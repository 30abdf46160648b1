"""What the server and the gateway do around every handler: request ids, error replies, hang-ups and draining."""

import asyncio
import contextlib
import logging
import secrets
import signal
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from typing import Any, ClassVar, Generic, TypeVar

from aiohttp import web

from tokenmill.errors import TokenmillError
from tokenmill.net import incoming
from tokenmill.net.connections import listen
from tokenmill.net.listening import Tls, first_of
from tokenmill.protocol.errors import Fault, describe

log = logging.getLogger(__name__)

# Time for the last error events to reach their clients.
_GRACE_SECONDS = 1


class RequestContext:
    """One HTTP request, from its arrival to its line in the access log."""

    program: ClassVar[str]
    """What an internal error's message calls this process."""

    def __init__(self, request: web.BaseRequest) -> None:
        self.request = request
        self.arrived = time.monotonic()
        self.id = incoming.given_id(request) or secrets.token_hex(16)
        self.is_anthropic = incoming.wants_anthropic(request)
        self.is_ollama = request.path.startswith("/api/")
        self.client_left = False

    @property
    def stream_type(self) -> str:
        return "application/x-ndjson" if self.is_ollama else "text/event-stream; charset=utf-8"

    def id_headers(self) -> dict[str, str]:
        if self.is_anthropic:
            return {"X-Request-Id": self.id, "Request-Id": self.id}
        return {"X-Request-Id": self.id}

    def fault_of(self, error: Exception) -> Fault:
        """An unexpected error is logged, and the client learns only where to find it."""
        if isinstance(error, TokenmillError):
            return describe(error)
        log.error("Request %s failed.", self.id, exc_info=error)
        message = f"The {self.program} failed; its log has more under {self.id}."
        return Fault(status=500, code="internal_error", message=message)

    def error_reply(self, fault: Fault) -> tuple[int, dict[str, Any]]:
        """The status and the body, in the client's API."""
        if self.is_anthropic:
            return fault.anthropic(self.id)
        if self.is_ollama:
            return fault.status, fault.ollama()
        return fault.status, fault.openai()


class OpenRequests:
    """Counts the requests and background jobs that a shutdown waits for."""

    def __init__(self) -> None:
        self.is_draining = False
        self._count = 0
        self._idle = asyncio.Event()
        self._idle.set()

    def add(self, count: int) -> None:
        self._count += count
        if self._count:
            self._idle.clear()
        else:
            self._idle.set()

    async def drain(self, stop: asyncio.Event, timeout: float, fail_remaining: Callable[[], None]) -> None:
        """Waits for them until the timeout, or until `stop` is set again."""
        stop.clear()
        self.is_draining = True
        if self._count:
            log.info("Draining: open requests have %g s to finish. A second signal stops them now.", timeout)
        await first_of(self._idle.wait(), stop.wait(), asyncio.sleep(timeout))
        fail_remaining()
        await first_of(self._idle.wait(), asyncio.sleep(_GRACE_SECONDS))


Context = TypeVar("Context", bound=RequestContext)


class RequestShell(ABC, Generic[Context]):
    """Every request ends in a response, an error in its own API or a hang-up, and is then closed exactly once."""

    def __init__(self, open_requests: OpenRequests) -> None:
        self._open_requests = open_requests

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        context = self._open(request)
        self._open_requests.add(1)
        try:
            try:
                response = await self._dispatch(context)
            except ConnectionError:
                raise
            except Exception as error:
                response = await self._fail(context, context.fault_of(error))
            await self._deliver(context, response)
            return response
        except (asyncio.CancelledError, ConnectionError):
            context.client_left = True
            # aiohttp then closes the connection, and writes nothing more.
            raise asyncio.CancelledError from None
        finally:
            self._close(context)
            self._open_requests.add(-1)

    @abstractmethod
    def _open(self, request: web.BaseRequest) -> Context: ...

    @abstractmethod
    async def _dispatch(self, context: Context) -> web.StreamResponse:
        """Checks who is calling, and runs the route's handler."""

    @abstractmethod
    async def _fail(self, context: Context, fault: Fault) -> web.StreamResponse: ...

    async def _deliver(self, context: Context, response: web.StreamResponse) -> None:
        """Writes a response that its handler did not write itself."""

    @abstractmethod
    def _close(self, context: Context) -> None:
        """Frees what the request held, and records it in the metrics and the access log."""


def event_for_signals(*numbers: signal.Signals) -> asyncio.Event:
    event = asyncio.Event()
    for number in numbers:
        asyncio.get_running_loop().add_signal_handler(number, event.set)
    return event


@contextlib.asynccontextmanager
async def serving(
    app: web.Application | RequestShell[Any],
    host: str,
    port: int,
    tls: Tls | None,
    client_timeout: Callable[[], float],
    files_per_request: int = 1,
) -> AsyncIterator[str]:
    """Yields the URL. A bare shell does its own routing, which is cheaper than an application's."""
    runner: web.AppRunner | web.ServerRunner
    if isinstance(app, web.Application):
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=_GRACE_SECONDS)
    else:
        runner = web.ServerRunner(web.Server(app.handle, handler_cancellation=True), shutdown_timeout=_GRACE_SECONDS)
    await runner.setup()
    try:
        assert runner.server is not None
        async with listen(runner.server, host, port, tls, client_timeout, files_per_request) as url:
            yield url
    finally:
        await runner.cleanup()
