"""One request's bytes in and out, with a limit on how long a client may keep us waiting."""

import asyncio
import re
import secrets
import time
from collections.abc import Mapping, Sequence

import msgspec
from aiohttp import web

from tokenmill.errors import InvalidRequestError
from tokenmill.server.admission import Claim
from tokenmill.settings import ServerSettings
from tokenmill.telemetry.access_log import Record

_REQUEST_ID = re.compile(r"[A-Za-z0-9_.:-]{1,128}")
_NOT_A_NAME = re.compile(r"[^][A-Za-z0-9_.-]")
_SLICE = 1 << 16
_SLOWEST_BYTES_A_SECOND = 1 << 16


class ClientStalled(ConnectionError):
    """The client stopped reading, and has been cut off."""


class Exchange:
    def __init__(
        self, request: web.Request, settings: ServerSettings, headers: Mapping[str, str], owner: str | None
    ) -> None:
        self.request = request
        self.owner = owner
        self.tenant = owner or request.remote or ""
        self.response = web.StreamResponse(headers=headers)
        self._settings = settings
        self._transport = request.transport
        self._chunked = False
        given = request.headers.get("X-Request-Id", "")
        self.id = given if _REQUEST_ID.fullmatch(given) else secrets.token_hex(16)
        self.response.headers["X-Request-Id"] = self.id
        self.is_anthropic = request.path.startswith("/v1/messages") or (
            "anthropic-version" in request.headers and request.path.startswith("/v1/models")
        )
        if self.is_anthropic:
            self.response.headers["Request-Id"] = self.id
        # The route rather than the path, which is the caller's own text.
        resource = request.match_info.route.resource
        assert resource is not None
        self.record = Record(self.id, request.method, resource.canonical)

    async def read(self, claim: Claim) -> bytes:
        limit, patience = self._settings.max_body_bytes, self._settings.client_timeout
        body = bytearray()
        size = self.request.content_length or 0
        try:
            while size <= limit:
                # A body holds memory, so it must not trickle in for ever.
                due = self.record.arrived + patience + len(body) / _SLOWEST_BYTES_A_SECOND
                async with asyncio.timeout(min(patience, due - time.monotonic())):
                    data = await self.request.content.readany()
                if not data:
                    return bytes(body)
                if (size := len(body) + len(data)) <= limit:
                    claim.resize(size)
                    body += data
        except TimeoutError:
            raise InvalidRequestError("The body came too slowly (--client-timeout).", code="body_timeout") from None
        except web.RequestPayloadError:
            raise InvalidRequestError("The body's encoding is broken.", code="invalid_json") from None
        raise InvalidRequestError(
            f"The body has {size:,} bytes or more, but the limit is {limit:,} (--max-body-bytes).",
            code="body_too_large",
        )

    def report_ignored(self, fields: Sequence[str]) -> None:
        if fields:
            names = [_NOT_A_NAME.sub("?", name[:64]) for name in fields[:32]]
            self.response.headers["X-Tokenmill-Ignored-Fields"] = ", ".join(names)
            self.record.details["ignored_fields"] = names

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
            for start in range(0, len(data), _SLICE):
                async with asyncio.timeout(self._settings.client_timeout):
                    await self.response.write(data[start : start + _SLICE])
        except TimeoutError:
            transport.abort()
            raise ClientStalled from None

    async def send(self, data: bytes, content_type: str, status: int = 200) -> None:
        self.response.content_length = len(data)
        await self.begin(content_type, status)
        if self.request.method != "HEAD":
            await self.write(data)

    async def send_json(self, body: object, status: int = 200) -> None:
        await self.send(msgspec.json.encode(body), "application/json", status)
