"""Connections to one endpoint, with no cap and no retry."""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator
from pathlib import Path
from time import perf_counter
from typing import Any, Self

import msgspec
from yarl import URL

from tokenmill.lab.client import bodies
from tokenmill.lab.client.endpoint import ROUTES, Api, Endpoint
from tokenmill.lab.client.reply import GenerationRequest, Reply, StreamError
from tokenmill.lab.client.stream import HangUp, StreamReader, error_text
from tokenmill.net import client as http

_MAX_ERROR_LENGTH = 300
_UNKNOWN_FIELD = re.compile(
    r"unknown|unrecogni[sz]ed|unexpected|unsupported|not (supported|permitted|allowed)|does not support|extra", re.I
)


def note_refusal(reply: Reply, body: bytes) -> None:
    status = reply.status or 0
    if 400 <= status < 500 or status in (503, 529):
        reply.outcome = "refused"
    else:
        reply.outcome = "error"
    reply.error = error_text(body) or "with no message"


class Session:
    def __init__(self, endpoint: Endpoint, timeout: float, ca_file: Path | None = None) -> None:
        self.endpoint = endpoint
        self.api: Api = endpoint.api or "chat"
        self.model: str | None = None
        # Optional fields that the endpoint has turned down, and that are no longer sent.
        self.refused: set[str] = set()
        # A proxy or a fallback can lead to a simulation that the list of models does not show.
        self.saw_simulated_reply = False
        self.saw_random_weights = False
        self.timeout = timeout
        self._authority = http.authority_of_flag(ca_file)
        self._origin = http.ConnectionPool(endpoint.base, authority=self._authority)
        self._urls = {api: endpoint.route(route) for api, route in ROUTES.items()}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self._origin.close()
        await asyncio.sleep(0)

    def _headers(self, key: str | None, anthropic_style: bool) -> dict[str, str]:
        # Compression would make a proxy hold events back.
        headers = {"content-type": "application/json", "accept-encoding": "identity"}
        key = key or self.endpoint.key
        if key:
            headers["authorization"] = f"Bearer {key}"
        if anthropic_style:
            headers["anthropic-version"] = bodies.ANTHROPIC_VERSION
            if key:
                headers["x-api-key"] = key
        return headers | self.endpoint.headers

    def censor(self, text: str, key: str | None = None) -> str:
        """A server's message may repeat the credentials that it was sent."""
        for secret in (key, self.endpoint.key, *self.endpoint.headers.values(), *self.endpoint.base.query.values()):
            if secret and len(secret) >= 6:
                text = text.replace(secret, "***")
        return text[:_MAX_ERROR_LENGTH]

    async def fetch(self, url: URL, body: Any = None, timeout: float = 10) -> tuple[int, bytes]:
        """An unstreamed request. Credentials go only to the endpoint's own origin."""
        if url.origin() == self.endpoint.base.origin():
            origin = self._origin
            headers = self._headers(None, self.endpoint.api in (None, "messages"))
        else:
            origin = http.ConnectionPool(url, authority=self._authority)
            headers = {}
        request = http.request(url, headers, None if body is None else msgspec.json.encode(body))
        return await origin.fetch(request, timeout)

    async def ask(self, request: GenerationRequest, reply: Reply | None = None) -> Reply:
        """Never raises for the endpoint's faults. If it is cancelled, `reply` keeps what had come."""
        reply = reply or Reply()
        async with self.watching(reply, request.key):
            while not await self._try(request, reply):
                reply.sent = perf_counter()
        self.saw_simulated_reply |= reply.simulated
        self.saw_random_weights |= reply.random_weights
        return reply

    async def exchange(
        self,
        path: str,
        body: tuple[bytes, str] | None,
        key: str | None,
        receiver: http.Receiver,
        reply: Reply,
        method: str | None = None,
    ) -> None:
        """`body` comes with its type. A path that does not begin with /v1 is beside that."""
        if path.startswith("/v1/"):
            url = self.endpoint.route(path[3:])
        else:
            url = self.endpoint.root(path)
        headers = self._headers(key, anthropic_style=False)
        data = None
        if body:
            data, headers["content-type"] = body
        began = perf_counter()
        connection = await self._origin.connect()
        reply.connecting = reply.connecting or perf_counter() - began
        await connection.exchange(http.request(url, headers, data, method), receiver)

    @contextlib.asynccontextmanager
    async def watching(self, reply: Reply, key: str | None) -> AsyncIterator[None]:
        """Times the block, and turns the endpoint's faults into the reply's outcome."""
        reply.sent = perf_counter()
        try:
            async with asyncio.timeout(self.timeout):
                yield
        except StreamError as error:
            reply.outcome = "error"
            reply.error = error_text(error.args[0])
        except HangUp:
            reply.outcome = "cancelled"
        except TimeoutError:
            reply.outcome = "timeout"
            reply.error = f"no whole reply within {self.timeout:g} s"
        except OSError as error:
            if http.is_local_limit(error):
                reply.outcome = "client"
            elif reply.status is None:
                reply.outcome = "unreachable"
            else:
                reply.outcome = "cut"
            reply.error = http.describe_os_error(error)
        finally:
            reply.ended = reply.ended or perf_counter()
        reply.error = reply.error and self.censor(reply.error, key)

    async def _try(self, request: GenerationRequest, reply: Reply) -> bool:
        """False if the endpoint refused only a field that we can do without."""
        is_anthropic = self.api == "messages"
        wishes = {name: value for name, value in request.wishes.items() if name not in self.refused}
        if is_anthropic:
            fields = bodies.anthropic_body(request)
        else:
            fields = bodies.openai_body(request, self.api == "chat", self.refused)
        body: dict[str, Any] = {"model": self.model} if self.model else {}
        body |= {"stream": True, **wishes, **fields, **request.fields}
        data = http.request(self._urls[self.api], self._headers(request.key, is_anthropic), msgspec.json.encode(body))
        began = perf_counter()
        connection = await self._origin.connect(narrow=bool(request.read_rate))
        reply.connecting = perf_counter() - began
        stream = StreamReader(request, reply, self.api, connection.pause)
        await connection.exchange(data, stream)
        if not stream.refusal:
            stream.finish()
            if request.read_rate:
                await asyncio.sleep(reply.ended - perf_counter())
            return True
        refusal = bytes(stream.refusal.data)
        status = reply.status or 0
        if status in (400, 422) and self._give_up_field(refusal, body, request):
            reply.status = None
            return False
        note_refusal(reply, refusal)
        return True

    def _give_up_field(self, refusal: bytes, body: dict[str, Any], request: GenerationRequest) -> bool:
        message = error_text(refusal)
        if not _UNKNOWN_FIELD.search(message):
            return False
        sent = {*body, *body.get("stream_options", ())} - set(request.fields)
        # OpenAI's reasoning models want max_tokens under another name.
        renamed = []
        if "max_completion_tokens" in message and self.api == "chat":
            renamed = ["max_tokens"]
        named = [
            name for name in (*renamed, *request.wishes, *bodies.OPTIONAL_FIELDS) if name in sent and name in message
        ]
        self.refused.update(named[:1])
        return bool(named)
