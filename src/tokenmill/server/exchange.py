"""One request's bytes in and out, with a limit on how long a client may keep us waiting."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Sequence

import msgspec
from aiohttp import web

from tokenmill.errors import DeadlineError
from tokenmill.net import incoming
from tokenmill.net.shell import RequestContext
from tokenmill.protocol.metering import Tokens
from tokenmill.server.admission import Claim
from tokenmill.settings import ServerSettings
from tokenmill.telemetry.access_log import Record

_SLICE_BYTES = 1 << 16
_SETTINGS = "--max-body-bytes", "--client-timeout"


def late(limit: float | None) -> DeadlineError:
    return DeadlineError(f"The request did not finish within its limit of {limit:g} s.")


@contextlib.asynccontextmanager
async def deadline(limit: float | None, arrived: float) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(limit and arrived + limit - time.monotonic()):
            yield
    except TimeoutError:
        raise late(limit) from None


class Exchange(RequestContext):
    program = "server"
    request: web.Request

    def __init__(
        self, request: web.Request, settings: ServerSettings, headers: dict[str, str], owner: str | None
    ) -> None:
        super().__init__(request)
        self.owner = owner
        self.tenant = owner or request.remote or ""
        # A gateway has one key for all its callers, and names them here so that each gets a fair share.
        caller = request.headers.get("X-Tokenmill-Caller")
        self.caller = ascii(caller[:256]) if caller else ""
        self.response = web.StreamResponse(headers=headers | self.id_headers())
        self.client_stalled = False
        """Whether the client stopped reading, and has been cut off."""
        self.meter_id: str | None = None
        self.count_tokens: Callable[[], Tokens] = Tokens
        """Those that the model has taken on for this request so far."""
        self.body_bytes = 0
        """Once it has been read and inflated."""
        self._settings = settings
        self._transport = request.transport
        self._chunked = False
        # The route rather than the path, which is the caller's own text.
        resource = request.match_info.route.resource
        assert resource is not None
        self.record = Record(request_id=self.id, method=request.method, route=resource.canonical, arrived=self.arrived)

    @property
    def own_host(self) -> str:
        """The address at which the client reached this server."""
        name = self._transport and self._transport.get_extra_info("sockname")
        if not name:
            raise ConnectionResetError
        return str(name[0])

    async def read(self, claim: Claim) -> bytes:
        limit = self._settings.max_body_bytes
        timeout = self._settings.client_timeout
        data = await incoming.read_body(self.request, self.record.arrived, limit, timeout, claim.resize, _SETTINGS)
        self.body_bytes = len(data)
        return data

    def report_ignored(self, fields: Sequence[str]) -> None:
        if fields:
            names = incoming.field_names(list(fields))
            self.response.headers["X-Tokenmill-Ignored-Fields"] = ", ".join(names)
            self.record.details["ignored_fields"] = names

    def report_truncated(self, num_inputs: int) -> None:
        if num_inputs:
            self.response.headers[incoming.TRUNCATED_HEADER] = str(num_inputs)
            self.record.details["truncated_inputs"] = num_inputs

    async def begin(self, content_type: str | None, status: int = 200) -> None:
        self.response.set_status(status)
        if content_type:
            self.response.headers["Content-Type"] = content_type
        self.record.status = status
        await self.response.prepare(self.request)
        self._chunked = self.response.headers.get("Transfer-Encoding") == "chunked"

    def can_push(self) -> bool:
        """Whether the client has taken all that was written."""
        transport = self._transport
        return transport is not None and not transport.is_closing() and not transport.get_write_buffer_size()

    def push(self, data: bytes) -> None:
        """Writes with no waiting, which aiohttp has no call for."""
        if self._transport:
            self._transport.write(b"%x\r\n%b\r\n" % (len(data), data) if self._chunked else data)

    async def write(self, data: bytes) -> None:
        """Writes in slices, so that the time limit is on progress and little waits in the socket's buffer."""
        transport = self.request.transport
        if transport is None:
            raise ConnectionResetError
        try:
            for start in range(0, len(data), _SLICE_BYTES):
                async with asyncio.timeout(self._settings.client_timeout):
                    await self.response.write(data[start : start + _SLICE_BYTES])
        except TimeoutError:
            transport.abort()
            self.client_stalled = True
            raise ConnectionResetError from None

    async def send(self, data: bytes, content_type: str, status: int = 200) -> None:
        self.response.content_length = len(data)
        await self.begin(content_type, status)
        if self.request.method != "HEAD":
            await self.write(data)

    async def send_json(self, body: object, status: int = 200) -> None:
        await self.send(msgspec.json.encode(body), "application/json", status)
