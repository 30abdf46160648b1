"""Reads a backend's events and whole replies, in any API, for the gateway and the load generator alike.

A reader tells a listener what it finds. The gateway's listener bills and translates, and the lab's takes times.
Readers run in the socket's callback, once for each token, so they build no objects of their own.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol

import msgspec

from tokenmill.escaping import printable
from tokenmill.protocol.errors import BrokenReplyError
from tokenmill.protocol.reply_schemas import (
    ChatChunk,
    ChatToolCall,
    MessagesBlock,
    MessagesEvent,
    ResponsesEvent,
    ResponsesItem,
    TokenDetails,
)
from tokenmill.settings.fleet import Api

# What a finish reason means. Only a client of the backend's own API has words for `filtered` and `unfinished`.
# `failed` is the backend's own fault, so another may do better.
FinishKind = Literal["stop", "length", "filtered", "unfinished", "failed", "unknown"]

FAILED_REASONS = ("error", "abort", "aborted", "cancelled", "insufficient_system_resource")
CONTEXT_FULL_REASONS = ("model_length", "model_context_window_exceeded")
_CHAT_FINISHES: dict[str, FinishKind] = {
    "stop": "stop",
    "tool_calls": "stop",
    "length": "length",
    "content_filter": "filtered",
    # No translation asks for such a call.
    "function_call": "unfinished",
    # Together's and TGI's.
    "eos": "stop",
    "eos_token": "stop",
    "stop_sequence": "stop",
    # Mistral's.
    "model_length": "length",
    # vLLM's, for a request that asked it to stop a loop.
    "repetition": "unfinished",
    **dict.fromkeys(FAILED_REASONS, "failed"),
}
_MESSAGES_FINISHES: dict[str, FinishKind] = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "tool_use": "stop",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "filtered",
    "pause_turn": "unfinished",
    "compaction": "unfinished",
    "server_timeout": "unfinished",
}
_RESPONSES_FINISHES: dict[str, FinishKind] = {"completed": "stop", "incomplete": "length"}
_HIDDEN_BLOCKS = ("thinking", "thinking_delta", "redacted_thinking", "server_tool_use")
_DONE = b"[DONE]"
_NO_DETAILS = TokenDetails()
_MAX_ERROR_BYTES = 1 << 16
_MAX_MESSAGE_LENGTH = 1000

_decode_chat = msgspec.json.Decoder(ChatChunk, strict=False).decode
_decode_messages = msgspec.json.Decoder(MessagesEvent, strict=False).decode
_decode_responses = msgspec.json.Decoder(ResponsesEvent, strict=False).decode


class ReplyListener(Protocol):
    """For the chat, completions and Messages APIs. Counts are as the backend gave them, so they may be absurd."""

    def on_delta(
        self, choice: int, text: str | None, reasoning: str | None, tool_calls: Sequence[ChatToolCall] | None
    ) -> None:
        """Once for each choice in an event, even if it has none of these."""

    def on_refusal(self) -> None:
        """The text of the next delta is a refusal."""

    def on_tool_use(self, index: int, call_id: str | None, name: str | None, arguments: str) -> None:
        """A tool call's block begins, in the Messages API."""

    def on_tool_input(self, index: int, arguments: str) -> None:
        """More of that block's arguments."""

    def on_finish(self, choice: int, kind: FinishKind, reason: str, stop_string: str | None) -> None:
        """`reason` is the backend's own word."""

    def on_usage(self, prompt: int | None, cached: int | None, output: int | None, reasoning: int | None) -> None:
        """The totals so far, after the event's deltas."""

    def on_message_usage(
        self, prompt: int, cached: int | None, output: int | None, reasoning: int | None, is_final: bool
    ) -> None:
        """In the Messages API, where a later event may repeat only a part of the prompt's counts."""

    def on_done(self) -> None:
        """The stream's end marker."""


class ResponsesListener(ReplyListener, Protocol):
    """For the Responses API too. It is never translated, so its text is measured but not decoded."""

    def on_response_event(self, sequence_number: int | None, response_id: str | None) -> None: ...

    def on_response_delta(self, num_characters: int, is_visible: bool) -> None: ...

    def on_response_output(self, items: Sequence[ResponsesItem]) -> None:
        """All of it, which repeats whatever was streamed."""

    def on_response_usage(
        self, prompt: int | None, cached: int | None, output: int | None, reasoning: int | None
    ) -> None:
        """The final counts, even of a response that failed."""


def error_fields(body: bytes) -> dict[str, Any]:
    """The innermost object of an error's body, however its server wraps that."""
    body = body[:_MAX_ERROR_BYTES]
    try:
        found = msgspec.json.decode(body)
    except (ValueError, RecursionError):
        return {"message": body.decode(errors="replace")}
    if isinstance(found, dict) and "error" not in found:
        found = found.get("response") or found
    for name in ("error", "detail"):
        if isinstance(found, dict):
            found = found.get(name) or found
    if isinstance(found, dict):
        return found
    return {"message": found}


def error_message(body: bytes) -> str:
    """On one line that is safe to print."""
    message = error_fields(body).get("message") or "it gave no reason"
    return printable(str(message))[:_MAX_MESSAGE_LENGTH]


def _error_event(data: bytes) -> BrokenReplyError:
    return BrokenReplyError(f"it sent an error: {error_message(data)}", body=data)


def read_chat_event(listener: ReplyListener, data: bytes) -> bool:
    """Returns whether the event has the usage and nothing else."""
    if data == _DONE:
        listener.on_done()
        return False
    chunk = _decode_chat(data)
    if chunk.error or chunk.object == "error":
        raise _error_event(data)
    for choice in chunk.choices or ():
        delta = choice.delta or choice.message
        if delta:
            if delta.refusal:
                listener.on_refusal()
            text = delta.content or delta.refusal or None
            if isinstance(text, list):
                text = "".join(msgspec.json.decode(part, type=MessagesBlock).text or "" for part in text)
            reasoning = delta.reasoning or delta.reasoning_content or None
            calls = delta.tool_calls
            if delta.function_call and not calls:
                calls = [ChatToolCall(index=0, function=delta.function_call)]
            listener.on_delta(choice.index, text, reasoning, calls)
        else:
            listener.on_delta(choice.index, choice.text or None, None, None)
        reason = choice.finish_reason
        if reason:
            if reason == "length" and choice.fills_context:
                reason = "model_length"
            stop = choice.stop_reason or choice.matched_stop
            stop_string = stop if isinstance(stop, str) else None
            listener.on_finish(choice.index, _CHAT_FINISHES.get(reason, "unknown"), reason, stop_string)
    usage = chunk.usage
    if not usage:
        return False
    num_cached = (usage.prompt_tokens_details or _NO_DETAILS).cached_tokens
    num_reasoning = (usage.completion_tokens_details or _NO_DETAILS).reasoning_tokens
    listener.on_usage(usage.prompt_tokens, num_cached, usage.completion_tokens, num_reasoning)
    return not chunk.choices and not chunk.timeline


def read_messages_event(listener: ReplyListener, data: bytes) -> bool:
    if data == _DONE:
        return False
    event = _decode_messages(data)
    if event.error or event.type == "error":
        raise _error_event(data)
    usage = event.usage or (event.message and event.message.usage)
    if usage:
        # Its input_tokens leave out the cached ones.
        num_cached = (usage.cache_read_input_tokens or 0) + (usage.cache_creation_input_tokens or 0)
        listener.on_message_usage(
            prompt=(usage.input_tokens or 0) + num_cached,
            cached=usage.cache_read_input_tokens,
            output=usage.output_tokens,
            reasoning=(usage.output_tokens_details or _NO_DETAILS).thinking_tokens,
            is_final=event.usage is not None,
        )
    if event.content:
        for index, block in enumerate(event.content):
            _read_block(listener, index, block, bytes(block.input).decode())
    piece = event.content_block or event.delta
    if piece:
        _read_block(listener, event.index, piece, "")
    ending = event.delta or event
    reason = ending.stop_reason
    if reason:
        listener.on_finish(0, _MESSAGES_FINISHES.get(reason, "unknown"), reason, ending.stop_sequence)
    if event.type == "message_stop":
        listener.on_done()
    return False


def _read_block(listener: ReplyListener, index: int, block: MessagesBlock, arguments: str) -> None:
    if block.text:
        listener.on_delta(0, block.text, None, None)
    elif block.type in _HIDDEN_BLOCKS:
        listener.on_delta(0, None, block.thinking or "", None)
    elif block.type == "tool_use":
        listener.on_tool_use(index, block.id, block.name, arguments)
    elif block.partial_json:
        listener.on_tool_input(index, block.partial_json)


def read_responses_event(listener: ResponsesListener, data: bytes) -> bool:
    if data == _DONE:
        return False
    event = _decode_responses(data)
    kind = event.type
    response = event.response or event
    if event.error or kind in ("error", "response.failed") or response.status in ("failed", "cancelled"):
        _read_response_usage(listener, response)
        raise _error_event(data)
    listener.on_response_event(event.sequence_number, response.id)
    if kind.endswith(".delta") or kind == "response.output_item.added":
        item_type = event.item.type if event.item else kind
        # Less its quotes.
        num_characters = max(len(event.delta) - 2, 0)
        listener.on_response_delta(num_characters, "reasoning" not in item_type)
    elif (kind or f"response.{event.status}") in ("response.completed", "response.incomplete"):
        listener.on_response_output(response.output or ())
        reason = response.status or kind.removeprefix("response.")
        listener.on_finish(0, _RESPONSES_FINISHES.get(reason, "unknown"), reason, None)
        listener.on_done()
        _read_response_usage(listener, response)
    return False


def _read_response_usage(listener: ResponsesListener, response: ResponsesEvent) -> None:
    usage = response.usage
    if usage:
        listener.on_response_usage(
            prompt=usage.input_tokens,
            cached=(usage.input_tokens_details or _NO_DETAILS).cached_tokens,
            output=usage.output_tokens,
            reasoning=(usage.output_tokens_details or _NO_DETAILS).reasoning_tokens,
        )


_READERS: dict[Api, Callable[[ResponsesListener, bytes], bool]] = {
    "chat": read_chat_event,
    "completions": read_chat_event,
    "messages": read_messages_event,
    "responses": read_responses_event,
}


def read_event(api: Api, listener: ResponsesListener, data: bytes) -> bool:
    """Or a whole reply. Returns whether it has the usage and nothing else. Raises BrokenReplyError."""
    try:
        return _READERS[api](listener, data)
    except msgspec.ValidationError as error:
        raise BrokenReplyError(f"its reply is not in the {api} API's form: {error}") from None
    except (ValueError, RecursionError):
        raise BrokenReplyError("its reply is not JSON") from None
