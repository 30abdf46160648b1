"""Writes Anthropic's messages."""

import base64
from collections.abc import Sequence
from typing import Any

import msgspec

from tokenmill.errors import TokenmillError
from tokenmill.protocol.errors import Fault, describe
from tokenmill.protocol.events import ContentBlock, blocks, named_event
from tokenmill.protocol.request import ReplyContext, ReplyProgress
from tokenmill.results import Delta, Usage

Json = dict[str, Any]

# A thought that the caller does not want to see travels in its signature, so that it can still be replayed.
_SIGNATURE = "tokenmill.1."
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_MALFORMED = Fault(
    status=500, code="malformed_tool_call", message="The model began a tool call whose arguments are not valid."
)


def hidden_thought(signature: str) -> str:
    try:
        if not signature.startswith(_SIGNATURE):
            return ""
        return base64.b64decode(signature.removeprefix(_SIGNATURE)).decode()
    except ValueError:
        return ""


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached_tokens,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }


class MessageWriter:
    def __init__(self, hides_thought: bool, timeline: bool, context: ReplyContext) -> None:
        self._hides_thought = hides_thought
        self._timeline = timeline
        self._head = {"id": f"msg_{context.request_id}", "type": "message", "role": "assistant", "model": context.model}
        self._block: ContentBlock | None = None
        self._index = -1
        self._stop = self._stop_fields(None)
        self._cut = False
        self.fault: Fault | None = None

    def whole(self, deltas: Sequence[Delta], progress: ReplyProgress) -> Json:
        content = [self._spell(block, True) for block in blocks(deltas)]
        return {**self._head, "content": content, **self._stop_fields(deltas[-1]), **self._totals(progress)}

    def start(self, progress: ReplyProgress) -> bytes:
        message = {**self._head, "content": [], **self._stop, "usage": _usage(progress.usage)}
        return named_event("message_start", message=message)

    def ping(self) -> bytes:
        return named_event("ping")

    def events(self, deltas: Sequence[Delta], progress: ReplyProgress) -> bytes:
        return b"".join(self._write(delta) for delta in deltas if not self.fault)

    def end(self, progress: ReplyProgress) -> bytes:
        if self.fault:
            return b""
        last = named_event("message_delta", delta=self._stop, **self._totals(progress))
        return self._close() + last + named_event("message_stop")

    def catch_up(self, deltas: Sequence[Delta], progress: ReplyProgress, events: int) -> None:
        self.events(deltas, progress)

    def failure(self, error: TokenmillError) -> bytes:
        if self.fault:
            return b""
        return self._fail(describe(error))

    def _fail(self, fault: Fault) -> bytes:
        self.fault = fault
        return named_event("error", error=fault.anthropic(None)[1]["error"])

    def _write(self, delta: Delta) -> bytes:
        events = b""
        if delta.finish_reason:
            self._stop = self._stop_fields(delta)
        piece = ContentBlock.of(delta)
        if self._cut or not piece:
            return events
        # The SDKs mend half a JSON object, and would hand the result over as a call.
        if piece.call and piece.call.state == "malformed":
            return self._fail(_MALFORMED)
        if not (self._block and self._block.absorb(piece)):
            events = self._close()
            self._block = piece
            self._index += 1
            events += named_event("content_block_start", index=self._index, content_block=self._spell(piece, False))
        if piece.kind == "text":
            events += self._delta("text_delta", text=delta.text)
        elif piece.kind == "thought" and not self._hides_thought:
            events += self._delta("thinking_delta", thinking=delta.reasoning)
        elif delta.tool_call and delta.tool_call.arguments:
            events += self._delta("input_json_delta", partial_json=delta.tool_call.arguments)
        # It stays the last block and is never stopped, so that no client acts on it.
        if piece.call and piece.call.state == "cut":
            self._block = None
            self._cut = True
        if piece.call and piece.call.state == "finished":
            events += self._close()
        return events

    def _delta(self, kind: str, **fields: str) -> bytes:
        return named_event("content_block_delta", index=self._index, delta={"type": kind, **fields})

    def _close(self) -> bytes:
        block = self._block
        self._block = None
        if not block:
            return b""
        if block.kind == "thought":
            signed = self._delta("signature_delta", signature=self._sign(block))
        else:
            signed = b""
        return signed + named_event("content_block_stop", index=self._index)

    def _spell(self, block: ContentBlock, filled: bool) -> Json:
        text = block.text if filled else ""
        call = block.call
        if call:
            arguments = msgspec.Raw((text or "{}").encode())
            return {"type": "tool_use", "id": call.id.replace("call_", "toolu_"), "name": call.name, "input": arguments}
        if block.kind == "text":
            return {"type": "text", "text": text}
        signature = self._sign(block) if filled else ""
        return {"type": "thinking", "thinking": "" if self._hides_thought else text, "signature": signature}

    def _sign(self, block: ContentBlock) -> str:
        if not self._hides_thought:
            return _SIGNATURE
        return _SIGNATURE + base64.b64encode(block.text.encode()).decode()

    def _stop_fields(self, last: Delta | None) -> Json:
        reason = None
        if last:
            reason = _STOP_REASONS.get(last.finish_reason or "")
        if last and last.fills_context:
            reason = "model_context_window_exceeded"
        if last and reason == "end_turn" and isinstance(last.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": last.stop_reason}
        return {"stop_reason": reason, "stop_sequence": None}

    def _totals(self, progress: ReplyProgress) -> Json:
        totals: Json = {"usage": _usage(progress.usage)}
        if self._timeline:
            totals["timeline"] = progress.timeline
        return totals
