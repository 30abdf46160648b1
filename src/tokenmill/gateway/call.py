"""One request's passage through the gateway, filled in as it goes."""

import time
from typing import TYPE_CHECKING, Any

import msgspec
from aiohttp import web

from tokenmill.gateway.identity.caller import ANONYMOUS
from tokenmill.gateway.parsed_request import ParsedRequest
from tokenmill.gateway.quota.meter import UsageMeter
from tokenmill.gateway.relay.reply_state import ReplyState
from tokenmill.gateway.routing.replica import Replica
from tokenmill.gateway.routing.table import Route
from tokenmill.gateway.store.base import UsageRecord
from tokenmill.net.shell import RequestContext
from tokenmill.protocol.errors import Fault
from tokenmill.protocol.ollama.requests import Conversion
from tokenmill.protocol.responses_turn import Turn
from tokenmill.telemetry.access_log import Record
from tokenmill.telemetry.serving import CLIENT_LEFT
from tokenmill.telemetry.timeline import milliseconds

if TYPE_CHECKING:
    from opentelemetry.trace import Span


class GatewayCall(RequestContext):
    """The defaults are on the class, so that a request pays only for the fields that it sets."""

    program = "gateway"

    is_recorded = False
    """Whether it is for a backend, and so goes into the metrics, the traces and the access log."""
    caller = ANONYMOUS
    parsed: ParsedRequest
    route: Route | None = None
    """The service that was asked for. Once it is known, so is `parsed`."""
    turn: Turn | None = None
    """In the Responses API."""
    conversion: Conversion | None = None
    """In Ollama's API. `parsed` is then the request as OpenAI's."""
    priority = 0
    held_bytes = 0
    queue_seconds = 0.0
    num_attempts = 0
    served: tuple[Route, Replica] | None = None
    """Those of the latest attempt."""
    prefilled_by: str | None = None
    reply_state: ReplyState | None = None
    """What the latest attempt has given, if its backend took it on."""
    reply_type = "application/json"
    status = CLIENT_LEFT
    """Until there is a response."""
    fault: Fault | None = None
    usage: UsageRecord | None = None
    span: "Span | None" = None

    def __init__(self, request: web.BaseRequest) -> None:
        super().__init__(request)
        self.backend_id = self.id
        self.headers = self.id_headers()
        """For the response."""
        self.meters: list[UsageMeter] = []
        """One for each attempt."""

    @property
    def outcome(self) -> str:
        if self.fault:
            return self.fault.code
        if self.client_left:
            return "client_left"
        return "ok"

    def response(self, body: bytes, status: int = 200, content_type: str = "application/json") -> web.Response:
        self.headers["Content-Type"] = content_type
        return web.Response(body=body, status=status, headers=self.headers)

    def json(self, body: object, status: int = 200) -> web.Response:
        return self.response(msgspec.json.encode(body), status)

    def error_response(self, fault: Fault) -> web.Response:
        self.fault = fault
        self.headers |= fault.headers
        status, body = self.error_reply(fault)
        return self.json(body, status)

    def access_record(self, now: float) -> Record:
        details: dict[str, Any] = {"caller": self.caller.name, "model": self.route and self.route.name}
        if self.served:
            _, replica = self.served
            details["backend"] = replica.name
            details["backend_request_id"] = self.backend_id
            details["attempts"] = self.num_attempts
            details["queue_ms"] = milliseconds(self.queue_seconds)
            details["stream"] = self.parsed.stream
        if self.prefilled_by:
            details["prefill_backend"] = self.prefilled_by
        if self.usage:
            details["prompt_tokens"] = self.usage.input_tokens
            details["completion_tokens"] = self.usage.output_tokens
        if self.reply_state and self.reply_state.first_visible_at:
            details["first_visible_ms"] = milliseconds(self.reply_state.first_visible_at - self.arrived)
        return Record(
            request_id=self.id,
            method=self.request.method,
            route=self.request.path,
            arrived=self.arrived,
            wall_time=time.time() - (now - self.arrived),
            ended=now,
            status=self.status,
            error=None if self.outcome == "ok" else self.outcome,
            details=details,
        )
