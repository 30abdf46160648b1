"""One try at one replica."""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import replace

import msgspec

from tokenmill.escaping import printable
from tokenmill.gateway.call import GatewayCall
from tokenmill.gateway.quota.meter import UsageMeter
from tokenmill.gateway.relay.faults import AttemptError, FailureKind, from_backend, replica_failure
from tokenmill.gateway.relay.reply_state import ReplyState
from tokenmill.gateway.relay.stamping import stamp_reply
from tokenmill.gateway.relay.stream_relay import StreamRelay
from tokenmill.gateway.relay.upstream import UpstreamRequest
from tokenmill.gateway.routing.balancer import ReplicaAssignment
from tokenmill.net import client
from tokenmill.net.incoming import TRUNCATED_HEADER, field_names
from tokenmill.protocol import resumption
from tokenmill.protocol.counts import tokens_in
from tokenmill.protocol.errors import BrokenReplyError, Fault
from tokenmill.protocol.metering import Tokens

_MAX_REPLY_BYTES = 256 << 20
_TICKET_HEADER = resumption.HEADER.lower().encode()
_TRUNCATED_HEADER = TRUNCATED_HEADER.lower().encode()
_IGNORED_FIELDS_HEADER = b"x-tokenmill-ignored-fields"


def _header_text(header: bytes) -> str:
    return printable(header[:1000].decode("ascii", "ignore"))


class Attempt:
    """Is called back by the connection. A stream's events go to `relay`."""

    def __init__(
        self,
        call: GatewayCall,
        assignment: ReplicaAssignment,
        upstream: UpstreamRequest,
        relay: StreamRelay | None,
        meter: UsageMeter,
    ) -> None:
        self._call = call
        self._assignment = assignment
        self._upstream = upstream
        self._relay = relay
        self._replica = assignment.replica
        self._meter = meter
        self._status = 0
        self._headers: Mapping[bytes, bytes] = {}
        self._body = bytearray()
        self._connection: client.Connection | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._last_progress_at = 0.0
        self._has_first_token = False
        self._is_paused = False

    async def run(self, request: bytes) -> bytes:
        """Returns the reply, or a stream's last events. Raises AttemptError."""
        meter = self._meter
        self._connection = self._replica.origin.idle() or await self._connect()
        meter.sent_at = time.monotonic()
        try:
            reply = await self._exchange(self._connection, request)
        except AttemptError as error:
            # A backend that ran out of time was at work until then.
            meter.has_failed = error.fault.code not in ("first_token_timeout", "deadline_exceeded")
            raise
        finally:
            meter.ended_at = time.monotonic()
            if self._relay and self._relay.reported:
                meter.report(self._relay.reported, is_final=True)
        if meter.reply_state and not meter.id:
            meter.learn_speed(meter.reply_state)
        return reply

    async def _exchange(self, connection: client.Connection, request: bytes) -> bytes:
        replica = self._replica
        if self._relay:
            self._last_progress_at = time.monotonic()
            self._check_timeout()
        replica.aborts.add(self._abort)
        try:
            await connection.exchange(request, self)
            if self._relay and self._status == 200:
                return self._relay.end()
            return self._unstreamed_reply()
        except OSError as error:
            if self._relay and self._status:
                code = "stream_cut"
            else:
                code = "backend_unreachable"
            raise replica_failure("lost", code, replica.name, client.describe_os_error(error)) from None
        except BrokenReplyError as error:
            raise self._classify(error) from None
        finally:
            replica.aborts.discard(self._abort)
            self._connection = None
            if self._timer:
                self._timer.cancel()

    async def _connect(self) -> client.Connection:
        replica = self._replica
        try:
            async with asyncio.timeout(replica.timeouts.connect):
                return await replica.origin.connect()
        except TimeoutError:
            reason = f"no connection within {replica.timeouts.connect:g} s"
            raise replica_failure("lost", "connect_timeout", replica.name, reason, is_certain=True) from None
        except OSError as error:
            if client.is_local_limit(error):
                fault = Fault(
                    status=503,
                    code="overloaded",
                    message=f"The gateway is at its own limit: {client.describe_os_error(error)}.",
                )
                raise AttemptError("refused", fault) from None
            raise replica_failure(
                "lost", "backend_unreachable", replica.name, client.describe_os_error(error), is_certain=True
            ) from None

    def _classify(self, error: BrokenReplyError) -> AttemptError:
        replica = self._replica
        if error.body is None:
            reason = replica.censor(str(error).encode()).decode()
            code = "stream_cut" if self._relay else "backend_error"
            return replica_failure("failed", code, replica.name, reason)
        found = from_backend(replica.name, None, replica.censor(error.body))
        found.body = None
        if self._relay and self._relay.engine_stopped and (found.failure_kind == "failed" or self._has_first_token):
            found.failure_kind = "lost"
        return found

    def _refusal(self, body: bytes) -> AttemptError:
        replica = self._replica
        wait = self._headers.get(b"retry-after", b"")
        retry_after = wait[:6].decode() if wait.isdigit() else None
        error = from_backend(replica.name, self._status, replica.censor(body), retry_after)
        if self._upstream.writer or self._call.conversion:
            return replace(error, body=None)
        return error

    def _unstreamed_reply(self) -> bytes:
        call = self._call
        upstream = self._upstream
        body = bytes(self._body)
        if self._status != 200:
            raise self._refusal(body)
        if not call.parsed.generates:
            counts = None
            if call.parsed.is_pipeline_task:
                counts = tokens_in(body)
            if counts and any(counts):
                self._meter.report(Tokens(prompt=counts[0], output=counts[1]), is_final=True)
            if call.conversion:
                return call.conversion.embedding_reply(body)
            return body
        # The meter has it first, since a reply that turns out to be a failure may still have its usage.
        reply_state = ReplyState(bool(upstream.writer), upstream.choices)
        self._meter.reply_state = reply_state
        reply_state.read_whole(upstream.api, body)
        call.reply_state = reply_state
        if reply_state.fault:
            raise AttemptError("refused", reply_state.fault)
        if upstream.read_logprobs:
            upstream.read_logprobs(body)
        if upstream.writer:
            return msgspec.json.encode(upstream.writer.whole(reply_state.deltas, reply_state))
        if upstream.turn:
            return stamp_reply(upstream.turn, body)
        return body

    def begin(self, status: int, headers: Mapping[bytes, bytes]) -> None:
        self._status = status
        self._headers = headers
        self._replica.last_heard_at = time.monotonic()
        if status != 200:
            return
        ignored = [
            *self._upstream.ignored,
            *filter(None, headers.get(_IGNORED_FIELDS_HEADER, b"").decode("latin-1").split(", ")),
        ]
        if ignored:
            self._call.headers["X-Tokenmill-Ignored-Fields"] = ", ".join(field_names(ignored))
        if _TRUNCATED_HEADER in headers:
            self._call.headers[TRUNCATED_HEADER] = _header_text(headers[_TRUNCATED_HEADER])
        if status == 200 and headers.get(b"x-tokenmill-weights") == b"random":
            self._call.headers["X-Tokenmill-Weights"] = "random"
        if self._call.parsed.is_pipeline_task:
            self._call.reply_type = _header_text(headers.get(b"content-type", b"application/json"))
            timing = headers.get(b"server-timing")
            if timing:
                self._call.headers["Server-Timing"] = _header_text(timing)
        elif self._relay:
            self._relay.begin(headers.get(_TICKET_HEADER))
            self._call.reply_state = self._relay.reply_state
            self._meter.reply_state = self._relay.reply_state

    def feed(self, data: bytes, now: float) -> bool:
        relay = self._relay
        if not relay or self._status != 200:
            self._body += data
            if len(self._body) > _MAX_REPLY_BYTES:
                raise BrokenReplyError("its reply has no end")
            return True
        # The connection's `now` is on another clock.
        now = time.monotonic()
        if relay.feed(data, now):
            self._last_progress_at = now
            self._replica.last_generated_at = now
            self._replica.last_heard_at = now
            if not self._has_first_token:
                self._has_first_token = True
                self._assignment.prefill_done()
                self._check_timeout()
        if relay.is_client_behind and self._connection and not self._is_paused:
            self._is_paused = True
            self._connection.hold()
            relay.downstream.when_drained(self._resume_reading)
        return not relay.reply_state.is_done

    def _resume_reading(self) -> None:
        self._is_paused = False
        self._last_progress_at = time.monotonic()
        if self._connection and self._relay:
            self._relay.is_client_behind = False
            self._connection.release()

    def _check_timeout(self) -> None:
        """A backend's keep-alives do not count: a server may send them while its engine hangs."""
        if self._timer:
            self._timer.cancel()
        timeouts = self._replica.timeouts
        if self._has_first_token:
            limit = timeouts.idle
            code = "idle_timeout"
        else:
            limit = timeouts.first_token
            code = "first_token_timeout"
        if self._is_paused:
            seconds_left = limit
        else:
            seconds_left = self._last_progress_at + limit - time.monotonic()
        if seconds_left > 0.002:
            self._timer = asyncio.get_running_loop().call_later(seconds_left, self._check_timeout)
        else:
            self._abort(f"no {'further' if self._has_first_token else 'first'} token within {limit:g} s", code)

    def _abort(self, reason: str, code: str = "idle_timeout") -> None:
        # A first token may be late from overload alone, and then moving the work would only spread that.
        if self._connection and not self._is_paused:
            kind: FailureKind = "lost" if code == "idle_timeout" else "failed"
            self._connection.fail(self, replica_failure(kind, code, self._replica.name, reason))
