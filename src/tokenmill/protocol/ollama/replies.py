"""Writes Ollama's replies. A stream is one JSON object on each line."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal

import msgspec

from tokenmill.errors import TokenmillError
from tokenmill.protocol.errors import Fault, FaultError, describe
from tokenmill.protocol.logprobs import spell_logprobs
from tokenmill.protocol.ollama.logprobs import logprobs_in
from tokenmill.protocol.request import ReplyProgress
from tokenmill.results import Delta, ToolCallDelta

Json = dict[str, Any]
Route = Literal["chat", "generate", "embed", "embeddings"]

_encode = msgspec.json.Encoder().encode


@dataclass(frozen=True, kw_only=True)
class ReplyForm:
    route: Route
    model: str
    """As the request spelled it."""
    arrived: float
    """On the monotonic clock."""


def _nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)


def _line(body: Json) -> bytes:
    return _encode(body) + b"\n"


def _chunk(form: ReplyForm, text: str = "", thought: str = "", calls: Sequence[Json] = ()) -> Json:
    chunk: Json = {"model": form.model, "created_at": datetime.now(UTC)}
    if form.route == "chat":
        holder: Json = {"role": "assistant", "content": text}
        chunk["message"] = holder
    else:
        holder = chunk
        chunk["response"] = text
    if thought:
        holder["thinking"] = thought
    if calls:
        holder["tool_calls"] = calls
    chunk["done"] = False
    return chunk


def idle_reply(form: ReplyForm) -> Json:
    """To a request with no prompt."""
    if form.route == "embed":
        return {"model": form.model, "embeddings": []}
    if form.route == "embeddings":
        return {"embedding": []}
    return _chunk(form) | {"done": True, "done_reason": "load"}


class OllamaWriter:
    def __init__(self, form: ReplyForm, pieces: Mapping[int, bytes]) -> None:
        self.fault: Fault | None = None
        self._form = form
        self._pieces = pieces
        self._arguments: list[str] = []
        self._num_calls = 0
        self._is_cut = False
        self._first_token_at: float | None = None
        self._logprobs: list[object] = []
        """For the next chunk."""

    def read_logprobs(self, data: bytes, num_alternatives: int) -> None:
        """On a gateway, whose deltas have none. `data` is a backend's event or whole reply."""
        self._logprobs += logprobs_in(data, num_alternatives)

    def whole(self, deltas: Sequence[Delta], progress: ReplyProgress) -> Json:
        return self._fold(deltas) | self._totals(progress)

    def start(self, progress: ReplyProgress) -> bytes:
        return b""

    def ping(self) -> bytes:
        """An empty chunk, since clients parse every line."""
        return _line(_chunk(self._form))

    def events(self, deltas: Sequence[Delta], progress: ReplyProgress) -> bytes:
        if deltas and self._first_token_at is None:
            self._first_token_at = time.monotonic()
        lines = b""
        for delta in deltas:
            num_calls_before = self._num_calls
            chunk = self._fold([delta])
            if delta.text or delta.reasoning or "logprobs" in chunk or self._num_calls > num_calls_before:
                lines += _line(chunk)
        return lines

    def end(self, progress: ReplyProgress) -> bytes:
        return _line(self.whole([], progress))

    def catch_up(self, deltas: Sequence[Delta], progress: ReplyProgress, events: int) -> None:
        self.events(deltas, progress)

    def failure(self, error: TokenmillError) -> bytes:
        return _line(describe(error).ollama())

    def _fold(self, deltas: Sequence[Delta]) -> Json:
        calls = [self._finished_call(delta.tool_call) for delta in deltas if delta.tool_call]
        chunk = _chunk(
            self._form,
            text="".join(delta.text for delta in deltas),
            thought="".join(delta.reasoning for delta in deltas),
            calls=[call for call in calls if call],
        )
        self._logprobs += spell_logprobs([logprob for delta in deltas for logprob in delta.logprobs], self._pieces)
        if self._logprobs:
            chunk["logprobs"] = self._logprobs
            self._logprobs = []
        self._is_cut |= any(delta.finish_reason in ("length", "timeout") for delta in deltas)
        return chunk

    def _finished_call(self, piece: ToolCallDelta) -> Json | None:
        """A call goes out whole, with its arguments as an object. What was written of a broken one follows as text."""
        self._arguments.append(piece.arguments)
        if piece.state == "open":
            return None
        arguments = "".join(self._arguments)
        self._arguments.clear()
        if piece.state != "finished":
            return None
        # Decoded, since the model's own JSON may span lines.
        function = {"index": self._num_calls, "name": piece.name, "arguments": msgspec.json.decode(arguments)}
        self._num_calls += 1
        return {"id": piece.id, "function": function}

    def _totals(self, progress: ReplyProgress) -> Json:
        total_seconds = time.monotonic() - self._form.arrived
        timeline = progress.timeline
        if timeline.prefill_ms is not None and timeline.decode_ms is not None:
            prefill_seconds = timeline.prefill_ms / 1000
            decode_seconds = timeline.decode_ms / 1000
        else:
            # A gateway sees only when a stream's first token came.
            prefill_seconds = (self._first_token_at or self._form.arrived) - self._form.arrived
            decode_seconds = total_seconds - prefill_seconds
        return {
            "done": True,
            "done_reason": "length" if self._is_cut else "stop",
            "total_duration": _nanoseconds(total_seconds),
            "load_duration": 0,
            "prompt_eval_count": progress.usage.prompt_tokens,
            # Clients divide by both.
            "prompt_eval_duration": max(_nanoseconds(prefill_seconds), 1),
            "eval_count": progress.usage.completion_tokens,
            "eval_duration": max(_nanoseconds(decode_seconds), 1),
        }


class _Embedding(msgspec.Struct, gc=False):
    embedding: msgspec.Raw
    index: int = 0


class _EmbeddingUsage(msgspec.Struct, gc=False):
    prompt_tokens: int = 0


class _Embeddings(msgspec.Struct, gc=False):
    data: list[_Embedding]
    usage: _EmbeddingUsage | None = None


def embedding_reply(form: ReplyForm, openai_reply: bytes) -> bytes:
    """The numbers are copied as text."""
    try:
        reply = msgspec.json.decode(openai_reply, type=_Embeddings)
    except (ValueError, RecursionError):
        reply = _Embeddings(data=[])
    if not reply.data:
        raise FaultError(Fault(status=502, code="backend_error", message="The backend's reply has no embeddings."))
    vectors = [each.embedding for each in sorted(reply.data, key=lambda each: each.index)]
    if form.route == "embeddings":
        return _encode({"embedding": vectors[0]})
    return _encode(
        {
            "model": form.model,
            "embeddings": vectors,
            "total_duration": _nanoseconds(time.monotonic() - form.arrived),
            "load_duration": 0,
            "prompt_eval_count": reply.usage.prompt_tokens if reply.usage else 0,
        }
    )
