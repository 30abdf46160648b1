"""The client's end of a stream. Events go to its socket from the backend's own callback, with no task between."""

import asyncio
import time
from collections.abc import Callable

from aiohttp import web

from tokenmill.gateway.call import GatewayCall
from tokenmill.protocol.errors import Fault, FaultError
from tokenmill.protocol.events import named_event
from tokenmill.protocol.openai_replies import error_event
from tokenmill.protocol.request import ReplyContext, ReplyWriter
from tokenmill.protocol.responses_replies import blank_response, failed_event
from tokenmill.settings.fleet import Timeouts

# Beyond this much that a client has not read, its backend is not read either.
_MAX_BACKLOG_BYTES = 128 << 10
_CHECK_SECONDS = 0.05
# The second header stops nginx from holding the stream back.
_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class Downstream:
    """Its status waits for the first token or keep-alive, so that a failure until then can be a proper error."""

    def __init__(self, call: GatewayCall, timeouts: Timeouts) -> None:
        self.response: web.StreamResponse | None = None
        self.has_events = False
        """Whether any of a reply has gone out, after which no other reply can."""
        self.writer: ReplyWriter | None = None
        """That of the translation that is going out."""
        if call.conversion:
            # Its keep-alives and errors are the same whichever backend answers.
            model = call.route.name if call.route else ""
            self.writer = call.conversion.writer(
                ReplyContext(request_id=call.id, model=model, fingerprint="", pieces={})
            )
        self._call = call
        self._timeouts = timeouts
        self._transport = call.request.transport
        self._loop = asyncio.get_running_loop()
        self._opening: asyncio.Task[None] | None = None
        self._before_headers: list[bytes] | None = []
        self._is_chunked = False
        self._last_write_at = call.arrived
        self._timer = self._loop.call_later(timeouts.keep_alive, self._keep_alive)
        if call.parsed.is_relayed:
            self._timer.cancel()
        self._drain_timer: asyncio.TimerHandle | None = None

    @property
    def has_event_type(self) -> bool:
        """Whether the backend of a relayed reply calls it an event stream."""
        return self._call.reply_type.startswith("text/event-stream")

    def send(self, data: bytes) -> bool:
        """Returns whether the client is keeping up."""
        self.has_events = True
        self._write(data)
        return (
            not self._transport
            or self._transport.is_closing()
            or self._transport.get_write_buffer_size() < _MAX_BACKLOG_BYTES
        )

    def _write(self, data: bytes) -> None:
        self._last_write_at = time.monotonic()
        if self._before_headers is not None:
            self._before_headers.append(data)
            if not self._opening:
                own = {"Content-Type": self._call.stream_type}
                if self._call.parsed.is_relayed:
                    own = {"Content-Type": self._call.reply_type}
                self.response = web.StreamResponse(headers=self._call.headers | _HEADERS | own)
                self._opening = asyncio.create_task(self._open(self.response))
        elif data and self._transport and not self._transport.is_closing():
            if self._is_chunked:
                data = b"%x\r\n%b\r\n" % (len(data), data)
            self._transport.write(data)

    async def _open(self, response: web.StreamResponse) -> None:
        try:
            await response.prepare(self._call.request)
        except ConnectionError:
            self._transport = None
        self._is_chunked = response.headers.get("Transfer-Encoding") == "chunked"
        early = self._before_headers or ()
        self._before_headers = None
        self._write(b"".join(early))

    def _keep_alive(self) -> None:
        seconds_left = self._last_write_at + self._timeouts.keep_alive - time.monotonic()
        if seconds_left < 0.005:
            seconds_left = self._timeouts.keep_alive
            if self.writer:
                self._write(self.writer.ping())
            elif self._call.parsed.kind == "messages":
                self._write(named_event("ping"))
            else:
                self._write(b": keep-alive\n\n")
        self._timer = self._loop.call_later(seconds_left, self._keep_alive)

    def when_drained(
        self, on_drained: Callable[[], None], smallest_size: float = float("inf"), since: float = 0
    ) -> None:
        """Cuts off a client that reads nothing for too long, which cancels its request."""
        if self._drain_timer:
            self._drain_timer.cancel()
        if not self._transport or self._transport.is_closing():
            return
        size = self._transport.get_write_buffer_size()
        now = time.monotonic()
        if size < smallest_size:
            smallest_size = size
            since = now
        if size < _MAX_BACKLOG_BYTES // 2:
            on_drained()
        elif now - since > self._timeouts.client:
            self._transport.abort()
        else:
            self._drain_timer = self._loop.call_later(
                _CHECK_SECONDS, self.when_drained, on_drained, smallest_size, since
            )

    def failure(self, fault: Fault) -> bytes:
        """The event that makes the client's SDK raise."""
        call = self._call
        if self.writer:
            return self.writer.failure(FaultError(fault))
        if call.parsed.kind == "messages":
            return named_event("error", error=fault.anthropic(None)[1]["error"])
        if call.parsed.kind != "responses":
            return error_event(fault)
        reply_state = call.reply_state if self.has_events else None
        response_id = (reply_state and reply_state.response_id) or f"resp_{call.id}"
        created_at = int(time.time() - (time.monotonic() - call.arrived))
        response = blank_response(response_id, call.route.name if call.route else "", created_at)
        if call.turn and call.turn.changes_response:
            response = call.turn.stamp(response | {"status": "failed"})
        if reply_state:
            return failed_event(fault, response, reply_state.next_sequence_number)
        # The SDK's helper insists on this first.
        created = named_event("response.created", sequence_number=0, response=response | {"status": "in_progress"})
        return created + failed_event(fault, response, 1)

    async def finish(self, last: bytes) -> web.StreamResponse:
        self._write(last)
        assert self._opening is not None
        assert self.response is not None
        await self._opening
        return self.response

    def cut(self) -> web.StreamResponse:
        """Audio has no way to say that it failed, and a clean end would look like success."""
        if self._transport:
            self._transport.abort()
        assert self.response is not None
        return self.response

    def close(self) -> None:
        self._timer.cancel()
        if self._drain_timer:
            self._drain_timer.cancel()
