"""What the gateway has learnt from a backend's reply so far, whatever its API."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import msgspec

from tokenmill.protocol.errors import BrokenReplyError, Fault
from tokenmill.protocol.reply_reader import CONTEXT_FULL_REASONS, FinishKind, read_event
from tokenmill.protocol.reply_schemas import ChatToolCall, ResponsesItem
from tokenmill.results import Delta, FinishReason, Timings, ToolCallDelta, Usage
from tokenmill.settings.fleet import Api

_MAX_COUNT = 1 << 32
_NO_USAGE = Usage(prompt_tokens=0, cached_tokens=0, completion_tokens=0, reasoning_tokens=0)
_FILTERED = Fault(status=400, code="content_filter", message="The backend's content filter stopped the reply.")


@dataclass(slots=True)
class _OpenToolCall:
    number: int
    id: str
    name: str
    pieces: list[str] = field(default_factory=list)

    def is_valid(self) -> bool:
        try:
            return isinstance(msgspec.json.decode("".join(self.pieces)), dict)
        except (ValueError, RecursionError):
            return False


class ReplyState:
    """A `ResponsesListener`. It keeps the deltas only of a reply that is translated."""

    def __init__(self, is_translated: bool = False, num_choices: int = 1) -> None:
        self.deltas: list[Delta] = []
        self.num_deltas = 0
        """Events that had any of the reply, reasoning included."""
        self.num_marked_tokens = 0
        """Where the backend is one of ours, which lists its tokens in marks."""
        self.num_characters = 0
        """Of text, reasoning and arguments, since an event may hold many tokens."""
        self.fault: Fault | None = None
        """Set if the reply ended in a way that its caller must not take for an answer."""
        self.is_visible = False
        self.is_done = False
        self.first_token_at = 0.0
        self.first_visible_at = 0.0
        self.last_token_at = 0.0
        self.counted: Usage | None = None
        """The backend's own count."""
        self.is_count_final = False
        self.num_valid_tool_calls = 0
        self.num_malformed_tool_calls = 0
        self.finish_reasons: dict[int, FinishReason | None] = {}
        self.next_sequence_number = 0
        self.response_id: str | None = None
        self._is_translated = is_translated
        self._num_choices = num_choices
        self._open_calls: dict[int, dict[object, _OpenToolCall]] = {}
        """By choice."""
        self._call_keys: dict[tuple[int, int | None], object] = {}
        self._num_calls = 0

    @property
    def is_finished(self) -> bool:
        return len(self.finish_reasons) >= self._num_choices and all(self.finish_reasons.values())

    @property
    def usage(self) -> Usage:
        """Until the backend's last count, each event is taken for a token."""
        counted = self.counted or _NO_USAGE
        if self.is_count_final:
            return counted
        num_seen = self.num_marked_tokens or self.num_deltas
        return replace(counted, completion_tokens=max(counted.completion_tokens, num_seen))

    @property
    def tokens_per_choice(self) -> int:
        return self.usage.completion_tokens // max(len(self.finish_reasons), 1)

    @property
    def tpot(self) -> float | None:
        """In seconds."""
        num_gaps = self.tokens_per_choice - 1
        if num_gaps <= 0:
            return None
        return (self.last_token_at - self.first_token_at) / num_gaps

    @property
    def timeline(self) -> Timings:
        """Only our engine could fill one in, so a translation never asks for it."""
        return Timings(
            queue_ms=None,
            prefill_ms=None,
            first_token_ms=None,
            first_visible_ms=None,
            decode_ms=None,
            longest_gap_ms=0,
            preemptions=0,
            preempted_ms=0,
            cached_tokens=0,
            disk_tokens=0,
            draft_tokens=0,
            accepted_tokens=0,
        )

    def read_whole(self, api: Api, body: bytes) -> None:
        """An unstreamed reply. Raises BrokenReplyError."""
        read_event(api, self, body)
        if not self.is_finished:
            raise BrokenReplyError("its reply lacks a choice or a finish reason")

    def on_delta(
        self, choice: int, text: str | None, reasoning: str | None, tool_calls: Sequence[ChatToolCall] | None
    ) -> None:
        if choice not in self.finish_reasons:
            self.finish_reasons[choice] = None
        if reasoning is not None:
            self.num_deltas += 1
            self.num_characters += len(reasoning)
            if self._is_translated and reasoning:
                self.deltas.append(Delta(index=choice, text="", token_ids=[], logprobs=[], reasoning=reasoning))
        if text is not None:
            self.num_deltas += 1
            self.num_characters += len(text)
            self.is_visible = self.is_visible or not text.isspace()
            if self._is_translated:
                self._keep_text(choice, text)
        if tool_calls:
            for call in tool_calls:
                self._add_to_call(choice, self._key_of(choice, call), call.id, call.name, call.arguments)

    def on_refusal(self) -> None:
        """It is passed on as any text is."""

    def on_tool_use(self, index: int, call_id: str | None, name: str | None, arguments: str) -> None:
        self._close_calls(0)
        self._add_to_call(0, index, call_id, name, arguments)

    def on_tool_input(self, index: int, arguments: str) -> None:
        self._add_to_call(0, index, None, None, arguments)

    def on_finish(self, choice: int, kind: FinishKind, reason: str, stop_string: str | None) -> None:
        if kind == "failed":
            raise BrokenReplyError(f"its reply ended with {reason}")
        if kind == "filtered" and self._is_translated:
            self.fault = _FILTERED
        # A reason that is not known may mean anything, so it is no normal stop.
        elif kind == "unknown" or (kind == "unfinished" and self._is_translated):
            message = f"The backend ended its reply with {reason[:100]!a}, so it is not a whole answer."
            self.fault = Fault(status=502, code="backend_error", message=message)
        if self.finish_reasons.get(choice):
            return

        is_cut = kind not in ("stop", "filtered")
        self._close_calls(choice, is_cut)
        finish_reason: FinishReason = "stop"
        if is_cut:
            finish_reason = "length"
        elif self.num_valid_tool_calls:
            finish_reason = "tool_calls"
        self.finish_reasons[choice] = finish_reason
        if self._is_translated:
            self.deltas.append(
                Delta(
                    index=choice,
                    text="",
                    token_ids=[],
                    logprobs=[],
                    finish_reason=finish_reason,
                    stop_reason=stop_string,
                    fills_context=reason in CONTEXT_FULL_REASONS,
                )
            )

    def on_usage(self, prompt: int | None, cached: int | None, output: int | None, reasoning: int | None) -> None:
        self._count(prompt, cached, output, reasoning)
        self.is_count_final = self.is_finished

    def on_message_usage(
        self, prompt: int, cached: int | None, output: int | None, reasoning: int | None, is_final: bool
    ) -> None:
        earlier = self.counted or _NO_USAGE
        self._count(max(prompt, earlier.prompt_tokens), max(cached or 0, earlier.cached_tokens), output, reasoning)
        self.is_count_final = is_final

    def on_done(self) -> None:
        self.is_done = True

    def on_response_event(self, sequence_number: int | None, response_id: str | None) -> None:
        if sequence_number is not None:
            self.next_sequence_number = sequence_number
        self.next_sequence_number += 1
        if response_id:
            self.response_id = response_id

    def on_response_delta(self, num_characters: int, is_visible: bool) -> None:
        self.num_deltas += 1
        self.num_characters += num_characters
        self.is_visible |= is_visible

    def on_response_output(self, items: Sequence[ResponsesItem]) -> None:
        num_streamed = self.num_characters
        for index, item in enumerate(items):
            self.num_characters += len(item.content)
            self.is_visible |= item.type != "reasoning"
            if item.type == "function_call" and item.status != "incomplete":
                self._add_to_call(0, index, None, item.name, str(item.arguments or ""))
        if num_streamed:
            self.num_characters = num_streamed

    def on_response_usage(
        self, prompt: int | None, cached: int | None, output: int | None, reasoning: int | None
    ) -> None:
        self._count(prompt, cached, output, reasoning)
        self.is_count_final = True

    def _count(self, prompt: int | None, cached: int | None, output: int | None, reasoning: int | None) -> None:
        """A backend's numbers go into bills and into the store, so they are kept sane."""
        prompt = min(max(prompt or 0, 0), _MAX_COUNT)
        self.counted = Usage(
            prompt_tokens=prompt,
            cached_tokens=min(max(cached or 0, 0), prompt),
            completion_tokens=min(max(output or 0, 0), _MAX_COUNT),
            reasoning_tokens=min(max(reasoning or 0, 0), _MAX_COUNT),
        )

    def _keep_text(self, choice: int, text: str) -> None:
        if self._open_calls.get(choice):
            # A call's block ends at the next text, so blanks between calls would cut it short.
            if text.isspace():
                return
            self._close_if_complete(choice)
        self.deltas.append(Delta(index=choice, text=text, token_ids=[], logprobs=[]))

    def _key_of(self, choice: int, piece: ChatToolCall) -> object:
        """Which call a piece is of. Some servers number none, or all alike, and then a new id or name begins one."""
        key = self._call_keys.get((choice, piece.index))
        call = self._open_calls.get(choice, {}).get(key)
        if not call:
            is_new = True
        elif not piece.name:
            is_new = False
        elif piece.id:
            is_new = piece.id != call.id
        else:
            is_new = piece.index is None
        if is_new:
            key = object()
            self._call_keys[choice, piece.index] = key
        return key

    def _add_to_call(self, choice: int, key: object, call_id: str | None, name: str | None, arguments: str) -> None:
        """A call is passed on as it comes, unless the one before it is unfinished, as when a backend interleaves."""
        self.num_deltas += 1
        self.num_characters += len(arguments)
        self.is_visible = True
        calls = self._open_calls.setdefault(choice, {})
        if key not in calls:
            if not name:
                return
            self._close_if_complete(choice)
            call_id = call_id or f"call_{secrets.token_hex(12)}"
            calls[key] = _OpenToolCall(number=self._num_calls, id=call_id, name=name)
            self._num_calls += 1
        calls[key].pieces.append(arguments)
        if key == next(iter(calls)):
            self._pass_on(choice, calls[key], arguments)

    def _pass_on(self, choice: int, call: _OpenToolCall, arguments: str) -> ToolCallDelta:
        piece = ToolCallDelta(index=call.number, id=call.id, name=call.name, arguments=arguments)
        if self._is_translated:
            self.deltas.append(Delta(index=choice, text="", token_ids=[], logprobs=[], tool_call=piece))
        return piece

    def _close_if_complete(self, choice: int) -> None:
        calls = self._open_calls[choice]
        if len(calls) == 1 and next(iter(calls.values())).is_valid():
            self._close_calls(choice)

    def _close_calls(self, choice: int, is_cut: bool = False) -> None:
        calls = self._open_calls.get(choice, {})
        for position, call in enumerate(calls.values()):
            arguments = "".join(call.pieces)
            # Only the first has been passed on as it came.
            unsent = arguments if position else ""
            if not arguments.strip() and not is_cut:
                call.pieces.append("{}")
                unsent += "{}"
            piece = self._pass_on(choice, call, unsent)
            if call.is_valid():
                piece.state = "finished"
                self.num_valid_tool_calls += 1
                continue
            if is_cut:
                piece.state = "cut"
            else:
                piece.state = "malformed"
                self.num_malformed_tool_calls += 1
            if self._is_translated:
                self.deltas.append(Delta(index=choice, text=arguments, token_ids=[], logprobs=[]))
        calls.clear()
