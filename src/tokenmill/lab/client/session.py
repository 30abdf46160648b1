"""Connections to one endpoint, with no cap and no retry."""

import asyncio
import contextlib
import errno
import os
import re
import socket
from contextvars import ContextVar
from time import perf_counter
from typing import Any, Self

import aiohttp
import msgspec
from yarl import URL

from tokenmill.lab.client import anthropic, openai
from tokenmill.lab.client.endpoint import ROUTES, Api, Endpoint
from tokenmill.lab.client.reply import Ask, Reply, StreamError
from tokenmill.lab.client.stream import error_text, printable, read_stream

_reply: ContextVar[Reply | None] = ContextVar("reply", default=None)

# Under the five seconds after which common servers drop an idle connection, which could race with its next use.
_KEEP_ALIVE = 2
_SLOW_BUFFER = 2048
_LONGEST_BODY = 64 << 20
_LONGEST_ERROR = 300
_OUR_OWN_LIMITS = (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL, errno.ENOBUFS, errno.ENOMEM)
_UNKNOWN_FIELD = re.compile(
    r"unknown|unrecogni[sz]ed|unexpected|unsupported|not (supported|permitted|allowed)|does not support|extra", re.I
)


class _Connector(aiohttp.TCPConnector):
    async def connect(self, *arguments: Any, **options: Any) -> Any:
        began = perf_counter()
        connection = await super().connect(*arguments, **options)
        if reply := _reply.get():
            reply.connecting = perf_counter() - began
        return connection


def _narrow_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """With the usual buffers the kernel would read a whole reply on a slow reader's behalf."""
    narrow = socket.socket(*address[:3])
    narrow.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _SLOW_BUFFER)
    return narrow


def describe(error: BaseException) -> str:
    if isinstance(error, TimeoutError):
        return "it did not answer in time"
    if isinstance(error, aiohttp.ClientResponseError):
        return "its answer is not HTTP"
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return "its name is not known"
    if isinstance(error, OSError) and error.errno and not isinstance(error, aiohttp.ClientSSLError):
        return os.strerror(error.errno).lower()
    return printable(str(error)) or type(error).__name__


async def _read(response: aiohttp.ClientResponse, most: int) -> bytes:
    try:
        return await response.content.readexactly(most)
    except asyncio.IncompleteReadError as end:
        return end.partial


class Session:
    def __init__(self, endpoint: Endpoint, timeout: float) -> None:
        self.endpoint = endpoint
        self.api: Api = endpoint.api or "chat"
        self.model: str | None = None
        self.reuses_connections = True
        # Optional fields that the endpoint has turned down, and that are no longer sent.
        self.refused: set[str] = set()
        self.timeout = timeout
        self._stack = contextlib.AsyncExitStack()

    async def __aenter__(self) -> Self:
        async def session(read_bufsize: int = 1 << 16, **options: Any) -> aiohttp.ClientSession:
            made = aiohttp.ClientSession(
                connector=_Connector(limit=0, **options),
                timeout=aiohttp.ClientTimeout(),
                cookie_jar=aiohttp.DummyCookieJar(),
                read_bufsize=read_bufsize,
            )
            return await self._stack.enter_async_context(made)

        self._kept = await session(keepalive_timeout=_KEEP_ALIVE)
        self._single = await session(force_close=True)
        self._slow = await session(_SLOW_BUFFER, force_close=True, socket_factory=_narrow_socket)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    def _headers(self, key: str | None, anthropic_style: bool) -> dict[str, str]:
        # Compression would make a proxy hold events back.
        headers = {"content-type": "application/json", "accept-encoding": "identity"}
        if key := key or self.endpoint.key:
            headers["authorization"] = f"Bearer {key}"
        if anthropic_style:
            headers |= {"anthropic-version": anthropic.VERSION} | ({"x-api-key": key} if key else {})
        return headers | self.endpoint.headers

    def censor(self, text: str, key: str | None = None) -> str:
        """A server's message may repeat the credentials that it was sent."""
        for secret in (key, self.endpoint.key, *self.endpoint.headers.values(), *self.endpoint.base.query.values()):
            text = text.replace(secret, "***") if secret and len(secret) >= 6 else text
        return text[:_LONGEST_ERROR]

    async def fetch(self, url: URL, body: Any = None, timeout: float = 10) -> tuple[int, bytes]:
        """An unstreamed request. Credentials go only to the endpoint's own origin."""
        own = url.origin() == self.endpoint.base.origin()
        headers = self._headers(None, self.endpoint.api in (None, "messages")) if own else {}
        method, data = ("GET", None) if body is None else ("POST", msgspec.json.encode(body))
        request = self._single.request(method, url, data=data, headers=headers, allow_redirects=False)
        async with asyncio.timeout(timeout), request as response:
            return response.status, await _read(response, _LONGEST_BODY)

    async def ask(self, ask: Ask, reply: Reply | None = None) -> Reply:
        """Never raises for the endpoint's faults. If it is cancelled, `reply` keeps what had come."""
        reply = reply or Reply()
        reply.sent = perf_counter()
        token = _reply.set(reply)
        try:
            async with asyncio.timeout(self.timeout):
                while not await self._try(ask, reply):
                    reply.sent = perf_counter()
        except StreamError as error:
            reply.outcome, reply.error = "error", error_text(error.args[0])
        except TimeoutError:
            reply.outcome, reply.error = "timeout", f"no whole reply within {self.timeout:g} s"
        except (aiohttp.ClientError, OSError) as error:
            if isinstance(error, OSError) and error.errno in _OUR_OWN_LIMITS:
                reply.outcome, reply.error = "client", describe(error)
            elif reply.status is None:
                reply.outcome, reply.error = "unreachable", describe(error)
            else:
                reply.outcome, reply.error = "cut", "the connection broke before the reply ended"
        finally:
            reply.ended = reply.ended or perf_counter()
            _reply.reset(token)
        reply.error = reply.error and self.censor(reply.error, ask.key)
        return reply

    async def _try(self, ask: Ask, reply: Reply) -> bool:
        """False if the endpoint refused only a field that we can do without."""
        messages = self.api == "messages"
        wishes = {name: value for name, value in ask.wishes.items() if name not in self.refused}
        fields = anthropic.body(ask) if messages else openai.body(ask, self.api == "chat", self.refused)
        body = ({"model": self.model} if self.model else {}) | {"stream": True} | wishes | fields | ask.fields
        session = self._slow if ask.read_rate else self._kept if self.reuses_connections else self._single
        url, headers = self.endpoint.route(ROUTES[self.api]), self._headers(ask.key, messages)
        async with session.post(
            url, data=msgspec.json.encode(body), headers=headers, allow_redirects=False
        ) as response:
            reply.request_id = printable(response.headers.get("x-request-id", ""))[:128] or None
            if response.status != 200:
                refusal = await _read(response, 1 << 16)
                if response.status in (400, 422) and self._give_up_field(refusal, body, ask):
                    return False
                reply.status, reply.error = response.status, error_text(refusal) or printable(response.reason or "")
                reply.outcome = "refused" if 400 <= response.status < 500 or response.status in (503, 529) else "error"
                return True
            reply.status = 200
            await read_stream(response.content, ask, reply, anthropic.take if messages else openai.take)
            if reply.done and not response.content.at_eof():
                # Reading the body's last bytes keeps the connection, but a server may hold them back.
                with contextlib.suppress(TimeoutError, aiohttp.ClientError):
                    async with asyncio.timeout(0.05):
                        await response.content.readany()
        return True

    def _give_up_field(self, refusal: bytes, body: dict[str, Any], ask: Ask) -> bool:
        message = error_text(refusal)
        if not _UNKNOWN_FIELD.search(message):
            return False
        sent = {*body, *body.get("stream_options", ())} - set(ask.fields)
        # OpenAI's reasoning models want max_tokens under another name.
        renamed = ["max_tokens"] if "max_completion_tokens" in message and self.api == "chat" else []
        named = [name for name in (*renamed, *ask.wishes, *openai.OPTIONAL) if name in sent and name in message]
        self.refused.update(named[:1])
        return bool(named)
