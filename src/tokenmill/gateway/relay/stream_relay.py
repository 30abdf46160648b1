"""One reply's events on their way to the client, from one replica or from several in turn."""

from array import array

from tokenmill.gateway.relay.downstream import Downstream
from tokenmill.gateway.relay.faults import AttemptError
from tokenmill.gateway.relay.reply_state import ReplyState
from tokenmill.gateway.relay.stamping import stamp_event
from tokenmill.gateway.relay.upstream import UpstreamRequest
from tokenmill.protocol import resumption
from tokenmill.protocol.counts import tokens_in
from tokenmill.protocol.errors import BrokenReplyError
from tokenmill.protocol.metering import Tokens
from tokenmill.protocol.reply_reader import read_event
from tokenmill.protocol.sse import MAX_EVENT_BYTES, EventSplitter, data_of

_DONE = b"data: [DONE]\n\n"


class StreamRelay:
    """Nothing goes out before the first token, so that until then any other backend can start afresh."""

    def __init__(self, upstream: UpstreamRequest, downstream: Downstream) -> None:
        self.api = upstream.api
        self.downstream = downstream
        self._writer = upstream.writer
        self._read_logprobs = upstream.read_logprobs
        self._turn = upstream.turn
        self._hides_usage = upstream.hides_usage
        self.reply_state = ReplyState(bool(self._writer), upstream.choices)
        self.ticket: str | None = None
        self.reported: Tokens | None = None
        """The usage in a reply that is not read otherwise."""
        self.is_client_behind = False
        self.engine_stopped = False
        self._cannot_resume = False
        self._tokens: dict[int, array[int]] = {}
        self._splitter = EventSplitter()
        self._unmarked: list[bytes] = []
        self._buffer = bytearray()
        if self._writer:
            self._buffer += self._writer.start(self.reply_state)

    @property
    def resume(self) -> dict[str, object]:
        """What another replica needs to go on."""
        tokens = {choice: each.tolist() for choice, each in self._tokens.items()}
        return {"ticket": self.ticket, "tokens": tokens, "events": self.reply_state.next_sequence_number}

    def begin(self, ticket: bytes | None) -> None:
        """A backend has taken the request."""
        self._splitter = EventSplitter()
        self._unmarked = []
        self.is_client_behind = False
        self.engine_stopped = False
        # One that does not know of resuming would start the reply again.
        self._cannot_resume = bool(self.ticket) and not ticket
        if ticket and not self.ticket:
            self.ticket = ticket.decode("latin-1")

    def feed(self, data: bytes, now: float) -> bool:
        """Returns whether the backend has got further with the reply."""
        if self._cannot_resume:
            raise BrokenReplyError("it cannot continue a reply")
        reply_state = self.reply_state
        num_deltas_before = reply_state.num_deltas
        has_tokens = False
        try:
            for event in self._splitter.feed(data):
                if not self.ticket:
                    self._read_event(event)
                elif event.startswith(resumption.MARK):
                    has_tokens |= self._read_marked_events(event)
                elif len(self._unmarked) < MAX_EVENT_BYTES >> 6:
                    self._unmarked.append(event)
                else:
                    raise BrokenReplyError("its events have no marks")
        finally:
            # Also on an error, since what was read before it is counted as delivered.
            has_progressed = has_tokens or reply_state.num_deltas > num_deltas_before
            if has_progressed:
                reply_state.first_token_at = reply_state.first_token_at or now
                reply_state.last_token_at = now
                if reply_state.is_visible and not reply_state.first_visible_at:
                    reply_state.first_visible_at = now
            if reply_state.num_deltas and self._buffer and not reply_state.is_done:
                self.downstream.writer = self._writer
                self.is_client_behind = not self.downstream.send(bytes(self._buffer))
                self._buffer.clear()
        if len(self._buffer) > MAX_EVENT_BYTES:
            raise BrokenReplyError("it sends events with no token")
        return has_progressed

    def _read_marked_events(self, mark: bytes) -> bool:
        """Events count only together with their mark, so that those delivered are exactly those of the tokens."""
        events = self._unmarked
        self._unmarked = []
        if mark == resumption.LOST:
            self.engine_stopped = True
            raise BrokenReplyError("its engine stopped", data_of(events[-1]) if events else None)
        try:
            for event in events:
                self._read_event(event)
            tokens = resumption.marked(mark)
            for choice, token in tokens:
                if choice not in self._tokens:
                    self._tokens[choice] = array("I")
                self._tokens[choice].append(token)
        except BaseException as error:
            self.ticket = None
            if isinstance(error, ValueError | OverflowError):
                raise BrokenReplyError("a mark is damaged") from None
            raise
        self.reply_state.num_marked_tokens += len(tokens)
        return bool(tokens)

    def _read_event(self, event: bytes) -> None:
        reply_state = self.reply_state
        data = data_of(event)
        if reply_state.is_done or data is None:
            return
        is_usage = read_event(self.api, reply_state, data)
        # A proxy may close a broken stream politely, so the end marker alone proves nothing.
        if reply_state.is_done and not reply_state.is_finished:
            reply_state.is_done = False
            raise BrokenReplyError("its stream ended with no finish reason")
        if reply_state.fault:
            raise AttemptError("refused", reply_state.fault)
        if self._writer:
            if self._read_logprobs:
                self._read_logprobs(data)
            self._buffer += self._writer.events(reply_state.deltas, reply_state)
            reply_state.deltas.clear()
            if self._writer.fault:
                reply_state.is_done = True
        elif self._turn:
            self._buffer += stamp_event(self._turn, event, data)
        elif not (is_usage and self._hides_usage):
            self._buffer += event
            self._buffer += b"\n\n"

    def end(self) -> bytes:
        """Once the backend's body has ended: the last events, which the caller sends when its accounts are done."""
        reply_state = self.reply_state
        if not reply_state.is_done and not self.ticket:
            self._read_event(self._splitter.rest)
        if not reply_state.is_done:
            # Some servers send no [DONE].
            if self.api not in ("chat", "completions") or self.ticket or not reply_state.is_finished:
                raise BrokenReplyError("its stream ended before the reply did")
            if not self._writer:
                self._buffer += _DONE
        self.downstream.writer = self._writer
        if self._writer:
            return bytes(self._buffer) + self._writer.end(reply_state)
        return bytes(self._buffer)


class ByteRelay(StreamRelay):
    """Bytes that the gateway does not read, such as audio. No other replica can go on from them."""

    def feed(self, data: bytes, now: float) -> bool:
        self.reply_state.first_token_at = self.reply_state.first_token_at or now
        self.is_client_behind = not self.downstream.send(data)
        if self.downstream.has_event_type:
            self._find_usage(data)
        return True

    def _find_usage(self, data: bytes) -> None:
        for event in self._splitter.feed(data):
            counts = None
            if b'"usage"' in event:
                counts = tokens_in(data_of(event) or b"")
            if counts:
                self.reported = Tokens(prompt=counts[0], output=counts[1])

    def end(self) -> bytes:
        if not self.reply_state.first_token_at:
            raise BrokenReplyError("its reply is empty")
        return b""
