"""Sends a request's deltas as server-sent events."""

import asyncio
import time
from collections.abc import Sequence

from tokenmill.errors import EngineError, InvalidRequestError, UnavailableError
from tokenmill.frontend.request_state import RequestState
from tokenmill.protocol.errors import describe
from tokenmill.protocol.request import ReplyWriter
from tokenmill.protocol.resumption import HEADER, LOST, MARK, mark
from tokenmill.results import Delta
from tokenmill.server.exchange import Exchange
from tokenmill.server.resumption import StreamResumption

# So that a client which fell behind does not get its backlog in one piece.
_DELTAS_PER_WRITE = 16


class EventStream:
    """A token goes from the engine's socket callback straight to the client's socket.

    Waking a task for each would cost as much as all the rest of its handling. The request's task sends only a slow
    client's backlog, keep-alives and the end.
    """

    def __init__(
        self,
        exchange: Exchange,
        state: RequestState,
        writer: ReplyWriter,
        keep_alive_seconds: float,
        resumption: StreamResumption,
    ) -> None:
        self._exchange = exchange
        self._state = state
        self._writer = writer
        self._keep_alive_seconds = keep_alive_seconds
        self._resumption = resumption
        self._is_resumable = resumption.is_resumable
        self._wake = asyncio.Event()
        self._has_headers = False
        self._callback_may_write = False
        """True only while the task sleeps, with nothing left to send."""
        self._last_write_at = exchange.record.arrived

    async def send(self) -> None:
        state = self._state
        state.on_change = self._on_change
        await self._wait_until_scheduled()
        await self._begin()
        while state.unfinished_ids or state.deltas:
            if state.deltas:
                await self._write_backlog(state.take())
            elif self._seconds_to_keep_alive() <= 0:
                await self._write(self._writer.ping() + self._mark())
            else:
                await self._sleep()
        await self._end()

    def _on_change(self) -> None:
        """Runs for every token."""
        state = self._state
        if not (self._callback_may_write and state.unfinished_ids and self._exchange.can_push()):
            self._callback_may_write = False
            self._wake.set()
            return
        deltas = state.take()
        if not deltas:
            return
        events = self._writer.events(deltas, state)
        if events:
            self._last_write_at = time.monotonic()
        if self._is_resumable:
            events += mark(deltas)
        if events:
            self._exchange.push(events)

    async def _wait_until_scheduled(self) -> None:
        """A request that is shed while it waits should get a status that clients retry, so the status waits too."""
        state = self._state
        while state.unfinished_ids and not state.has_started and self._seconds_to_keep_alive() > 0:
            await self._sleep()
        if isinstance(state.error, UnavailableError | InvalidRequestError) and not state.has_started:
            raise state.error

    async def _begin(self) -> None:
        headers = self._exchange.response.headers
        # The second header stops nginx from holding the stream back.
        headers.update({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})
        if self._is_resumable:
            headers[HEADER] = self._resumption.ticket.spell()
        await self._exchange.begin(self._exchange.stream_type)
        self._has_headers = True
        resume = self._resumption.resume
        if resume:
            self._writer.catch_up(self._state.replayed_deltas, self._state, resume.events)
        else:
            await self._write(self._writer.start(self._state) + self._mark())

    async def _write_backlog(self, deltas: list[Delta]) -> None:
        for start in range(0, len(deltas), _DELTAS_PER_WRITE):
            await self._write(self._writer.events(deltas[start : start + _DELTAS_PER_WRITE], self._state))
        await self._write(self._mark(deltas))

    async def _end(self) -> None:
        error = self._state.error
        fault = describe(error) if error else self._writer.fault
        if fault:
            self._exchange.record.error = fault.code
        events = self._writer.failure(error) if error else self._writer.end(self._state)
        if self._is_resumable and isinstance(error, EngineError | UnavailableError):
            await self._write(events + LOST + b"\n\n")
        else:
            await self._write(events + self._mark())

    def _mark(self, deltas: Sequence[Delta] = ()) -> bytes:
        return mark(deltas) if self._is_resumable else b""

    def _seconds_to_keep_alive(self) -> float:
        return self._last_write_at + self._keep_alive_seconds - time.monotonic()

    async def _write(self, data: bytes) -> None:
        if not data:
            return
        await self._exchange.write(data)
        # Text that is held back or hidden writes a mark at most, and must not put off the keep-alive.
        if not data.startswith(MARK):
            self._last_write_at = time.monotonic()

    async def _sleep(self) -> None:
        """Until the callback cannot write, or a keep-alive is due."""
        timer = asyncio.get_running_loop().call_later(self._seconds_to_keep_alive(), self._wake.set)
        self._wake.clear()
        self._callback_may_write = self._has_headers
        try:
            await self._wake.wait()
        finally:
            self._callback_may_write = False
            timer.cancel()
