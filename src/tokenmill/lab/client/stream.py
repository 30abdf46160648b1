"""Stamps a reply's events as they come, and decides whether the reply was whole."""

from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from typing import Any

import msgspec

from tokenmill.escaping import printable
from tokenmill.lab.client.endpoint import Api
from tokenmill.lab.client.reply import GenerationRequest, ObservedToolCall, Reply, StreamError
from tokenmill.net.client import Collector
from tokenmill.protocol.errors import BrokenReplyError
from tokenmill.protocol.reply_reader import (
    FAILED_REASONS,
    FinishKind,
    error_fields,
    read_chat_event,
    read_messages_event,
)
from tokenmill.protocol.reply_schemas import ChatToolCall
from tokenmill.protocol.sse import EventSplitter, data_of
from tokenmill.version import RANDOM_WEIGHTS

_DECLINED_REASONS = ("content_filter", "refusal")
_MAX_COUNT = 1 << 32
_MAX_REFUSAL_BYTES = 1 << 16
# What a piece of a tool call counts as, when an event's share of the tokens is estimated.
_TOOL_CALL_CHARACTERS = 4


class HangUp(Exception):
    """The client has had as much as it was planned to take."""


class _LogprobsChoice(msgspec.Struct, gc=False):
    logprobs: dict[str, Any] | None = None


class _ChunkExtras(msgspec.Struct, gc=False):
    """Decoded apart and only when needed, so that other events, and the gateway, do not pay for them."""

    system_fingerprint: Any = None
    choices: list[_LogprobsChoice] | None = None


_decode_extras = msgspec.json.Decoder(_ChunkExtras, strict=False).decode


def error_text(body: bytes) -> str:
    """The message in an error's body, or else all of it, on one line that is safe to print."""
    fields = error_fields(body)
    return printable(str(fields.get("message", fields)))


class StreamReader:
    """A `ReplyListener` that fills in a `Reply`. A response with another status than 200 is kept as `refusal`."""

    def __init__(self, request: GenerationRequest, reply: Reply, api: Api, pause: Callable[[float], None]) -> None:
        self.refusal: Collector | None = None
        self._request = request
        self._reply = reply
        self._pause = pause
        if api == "messages":
            self._read_event = read_messages_event
        else:
            self._read_event = read_chat_event
        self._wants_logprobs = "logprobs" in request.fields or "logprobs" in request.wishes
        self._splitter = EventSplitter()
        self._now = 0.0
        """When the bytes that are being read came."""
        self._is_first_event = True
        """Whether no event before the one that is being read had a token."""

    def begin(self, status: int, headers: Mapping[bytes, bytes]) -> None:
        self._reply.began(status, headers)
        if status == 200:
            self.refusal = None
        else:
            self.refusal = Collector(_MAX_REFUSAL_BYTES)

    def feed(self, data: bytes, now: float) -> bool:
        if self.refusal:
            return self.refusal.feed(data, now)
        reply = self._reply
        request = self._request
        self._now = now
        try:
            events = self._splitter.feed(data)
        except BrokenReplyError as error:
            raise StreamError(str(error).encode()) from None
        for event in events:
            payload = data_of(event)
            if payload and not self._read(payload):
                raise StreamError(b"an event is not JSON: " + payload)
            if reply.done:
                return False
            if request.cancel_after and reply.tokens >= request.cancel_after and not reply.finish_reason:
                raise HangUp
        if request.read_rate:
            seconds_ahead = self._read_by() - now
            if seconds_ahead > 0:
                self._pause(seconds_ahead)
        return True

    def finish(self) -> None:
        """Sets the outcome, once the body has ended."""
        reply = self._reply
        is_cut = False
        payload = data_of(self._splitter.rest)
        if payload and not reply.done:
            is_cut = not self._read(payload)
        reply.ended = max(self._now or perf_counter(), self._read_by())
        _judge(self._request, reply, is_cut)

    def _read(self, payload: bytes) -> bool:
        """Returns whether it is JSON, or the end marker."""
        # In any API, since a proxy may add it.
        if payload.rstrip() == b"[DONE]":
            self.on_done()
            return True
        try:
            self._read_event(self, payload)
            if self._is_first_event or self._wants_logprobs:
                self._read_extras(payload)
        except BrokenReplyError:
            raise StreamError(payload) from None
        except msgspec.ValidationError as error:
            raise _wrong_form(str(error)) from None
        except (ValueError, RecursionError):
            return False
        return True

    def _read_extras(self, payload: bytes) -> None:
        reply = self._reply
        self._is_first_event = not reply.times
        extras = _decode_extras(payload)
        reply.simulated |= str(extras.system_fingerprint).endswith("-simulated")
        reply.random_weights |= str(extras.system_fingerprint).endswith(RANDOM_WEIGHTS)
        for choice in extras.choices or ():
            if choice.logprobs:
                reply.logprobs += choice.logprobs.get("content") or ()

    def _read_by(self) -> float:
        """When a slow reader will have got through the events so far."""
        times = self._reply.times
        if not times or not self._request.read_rate:
            return 0
        return times[0] + len(times) / self._request.read_rate

    def on_delta(
        self, choice: int, text: str | None, reasoning: str | None, tool_calls: Sequence[ChatToolCall] | None
    ) -> None:
        if text:
            self._reply.add_text(self._now, text)
        elif tool_calls:
            self._reply.stamp(self._now, _TOOL_CALL_CHARACTERS, is_visible=True)
        elif reasoning:
            self._reply.add_reasoning(self._now, reasoning)
        if tool_calls:
            for piece in tool_calls:
                self._add_to_call(piece)

    def _add_to_call(self, piece: ChatToolCall) -> None:
        calls = self._reply.calls
        index = piece.index
        # Some servers number no call, and then a name begins the next.
        if index is None:
            index = len(calls) if piece.name else len(calls) - 1
        call = calls.setdefault(index, ObservedToolCall())
        if piece.name and piece.name != call.name:
            call.name += piece.name
        call.arguments += piece.arguments

    def on_refusal(self) -> None:
        self._reply.declined = True

    def on_tool_use(self, index: int, call_id: str | None, name: str | None, arguments: str) -> None:
        self._reply.calls[index] = ObservedToolCall(name=name or "", arguments=arguments)
        self._reply.stamp(self._now, len(name or ""), is_visible=True)

    def on_tool_input(self, index: int, arguments: str) -> None:
        if index in self._reply.calls:
            self._reply.calls[index].arguments += arguments
            self._reply.stamp(self._now, len(arguments), is_visible=True)

    def on_finish(self, choice: int, kind: FinishKind, reason: str, stop_string: str | None) -> None:
        if kind == "length":
            self._reply.finish_reason = "length"
        else:
            self._reply.finish_reason = reason

    def on_usage(self, prompt: int | None, cached: int | None, output: int | None, reasoning: int | None) -> None:
        reply = self._reply
        # Some servers send the usage with every token, and most of it stays the same.
        if prompt and prompt != reply.input_tokens:
            reply.input_tokens = _checked("prompt_tokens", prompt)
        if output:
            reply.output_tokens = _checked("completion_tokens", output)
        if cached is not None and cached != reply.cached_tokens:
            reply.cached_tokens = _checked("cached_tokens", cached)
        if reasoning is not None and reasoning != reply.reasoning_tokens:
            reply.reasoning_tokens = _checked("reasoning_tokens", reasoning)
        if self._is_first_event and reply.times:
            reply.first_event_tokens = output

    def on_message_usage(
        self, prompt: int, cached: int | None, output: int | None, reasoning: int | None, is_final: bool
    ) -> None:
        reply = self._reply
        reply.input_tokens = max(_checked("input_tokens", prompt), reply.input_tokens or 0) or None
        if cached is not None:
            reply.cached_tokens = max(_checked("cache_read_input_tokens", cached), reply.cached_tokens or 0)
        if is_final:
            reply.output_tokens = output and _checked("output_tokens", output)

    def on_done(self) -> None:
        self._reply.done = True


def _wrong_form(reason: str) -> StreamError:
    return StreamError(f"an event is not in this API's form: {reason}".encode())


def _checked(name: str, count: int) -> int:
    if not 0 <= count < _MAX_COUNT:
        raise _wrong_form(f"its {name} is {count}")
    return count


def _judge(request: GenerationRequest, reply: Reply, is_cut: bool) -> None:
    if reply.finish_reason in FAILED_REASONS:
        raise StreamError(f"the reply ended with {reply.finish_reason}".encode())
    # A proxy may close a broken stream politely, so [DONE] alone proves nothing.
    has_ended = reply.finish_reason or (reply.done and reply.tokens >= request.max_tokens)
    if is_cut or not has_ended:
        reply.outcome = "cut"
        if reply.times:
            reply.error = "the stream ended with no finish reason"
        else:
            reply.error = "the reply had no stream of tokens"
    elif reply.declined or reply.finish_reason in _DECLINED_REASONS:
        reply.outcome = "refused"
        reply.declined = True
        reply.error = "the model or a filter declined to answer"
    elif not reply.tokens:
        raise StreamError(b"the reply had no token")
    else:
        reply.outcome = "ok"
        # Tokens with no text, such as an end token alone, are seen only when the reply ends.
        if not reply.times:
            reply.times.append(reply.ended)
