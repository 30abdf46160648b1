"""Writes OpenAI's chat and completion replies."""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import msgspec

from tokenmill.errors import TokenmillError
from tokenmill.protocol.custom_tools import custom_input
from tokenmill.protocol.errors import Fault, describe
from tokenmill.protocol.logprobs import spell_token
from tokenmill.protocol.request import ReplyContext, ReplyProgress
from tokenmill.results import Choice, Delta, PromptDetails, TokenLogprob, ToolCall, ToolCallDelta, Usage, fold

Json = dict[str, Any]

_encode = msgspec.json.Encoder().encode


@dataclass(frozen=True)
class ReplyOptions:
    logprobs: bool
    final_usage: bool
    continuous_usage: bool
    timeline: bool
    reasoning: bool
    token_ids: bool = False
    spells_tokens_as_ids: bool = False
    custom_tools: frozenset[str] = frozenset()
    """The names of the tools that take free text."""


def _event(body: Json) -> bytes:
    return b"data: %b\n\n" % _encode(body)


def error_event(fault: Fault) -> bytes:
    return _event(fault.openai())


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


class _Writer(ABC):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    fault: Fault | None = None

    def __init__(self, options: ReplyOptions, context: ReplyContext) -> None:
        self._options = options
        self._pieces = context.pieces
        self._head = {
            "id": f"{self.id_prefix}-{context.request_id}",
            "object": self.chunk_object,
            "created": context.created,
            "model": context.model,
            "system_fingerprint": context.fingerprint,
        }
        # What surrounds the choice is the same in every event, so it is spelled once.
        self._opening = b'data: %b,"choices":[' % _encode(self._head)[:-1]
        if options.final_usage:
            self._closing = b'],"usage":null}\n\n'
        else:
            self._closing = b"]}\n\n"
        self._text_templates: dict[int, tuple[bytes, bytes]] = {}

    @abstractmethod
    def _content(self, choice: Choice) -> Json: ...

    @abstractmethod
    def _chunks(self, delta: Delta) -> list[Json]: ...

    @abstractmethod
    def _logprobs(self, logprobs: Sequence[TokenLogprob]) -> Json: ...

    def whole(self, deltas: Sequence[Delta], progress: ReplyProgress) -> Json:
        spelled = [self._choice(index, self._content(choice), choice) for index, choice in enumerate(fold(deltas))]
        return {**self._head, "object": self.whole_object, "choices": spelled, **self._totals(progress, True)}

    def start(self, progress: ReplyProgress) -> bytes:
        return b""

    def ping(self) -> bytes:
        return b": keep-alive\n\n"

    def events(self, deltas: Sequence[Delta], progress: ReplyProgress) -> bytes:
        closing = self._closing
        if self._options.continuous_usage:
            closing = b'],"usage":%b}\n\n' % _encode(_usage(progress.usage))
        events = b""
        for delta in deltas:
            template = self._text_templates.get(delta.index)
            if template and not (delta.finish_reason or delta.reasoning or delta.tool_call):
                events += _encode(delta.text).join(template)
                continue
            opening = self._opening_for(delta)
            for chunk in self._chunks(delta):
                events += opening + _encode(chunk) + closing
                opening = self._opening
            if not (template or self._options.logprobs or self._options.continuous_usage or self._options.token_ids):
                self._text_templates[delta.index] = self._text_template(delta.index)
        return events

    def _opening_for(self, delta: Delta) -> bytes:
        return self._opening

    def _text_template(self, index: int) -> tuple[bytes, bytes]:
        """After a choice's first event, those of plain text differ only in the text. This is what surrounds it."""
        [chunk] = self._chunks(Delta(index=index, text="TEXT", token_ids=[], logprobs=[]))
        before, after = _encode(chunk).split(b'"TEXT"')
        return self._opening + before, after + self._closing

    def end(self, progress: ReplyProgress) -> bytes:
        totals = self._totals(progress, self._options.final_usage)
        if totals:
            last = _event({**self._head, "choices": [], **totals})
        else:
            last = b""
        return last + b"data: [DONE]\n\n"

    def catch_up(self, deltas: Sequence[Delta], progress: ReplyProgress, events: int) -> None:
        self.events(deltas, progress)

    def failure(self, error: TokenmillError) -> bytes:
        return error_event(describe(error))

    def _totals(self, progress: ReplyProgress, with_usage: bool) -> Json:
        usage = {}
        if with_usage:
            usage = {"usage": _usage(progress.usage)}
        return usage | ({"timeline": progress.timeline} if self._options.timeline else {})

    def _choice(self, index: int, content: Json, part: Choice | Delta) -> Json:
        choice = {
            "index": index,
            **content,
            "logprobs": self._logprobs(part.logprobs) if self._options.logprobs else None,
            "finish_reason": part.finish_reason,
            "stop_reason": part.stop_reason,
        }
        if part.fills_context:
            choice["fills_context"] = True
        if self._options.token_ids:
            choice["token_ids"] = part.token_ids
        return choice

    def _prompt_fields(self, prompt: PromptDetails | None) -> Json:
        fields: Json = {}
        if prompt and self._options.token_ids:
            fields["prompt_token_ids"] = prompt.token_ids
        if prompt and prompt.logprobs:
            fields["prompt_logprobs"] = [self._prompt_logprob(item) for item in prompt.logprobs]
        return fields

    def _prompt_logprob(self, item: TokenLogprob) -> Json | None:
        """By token id, with the prompt's own token first. Its rank is known only if it is among the likeliest."""
        if item.logprob is None:
            return None
        ranked: dict[int, tuple[float, int | None]] = {item.token_id: (item.logprob, None)}
        ranked |= {token: (logprob, rank) for rank, (token, logprob) in enumerate(item.top, 1)}
        return {
            str(token): {"logprob": logprob, "rank": rank, "decoded_token": self._spell(token)}
            for token, (logprob, rank) in ranked.items()
        }

    def _spell(self, token: int) -> str:
        if self._options.spells_tokens_as_ids:
            return f"token_id:{token}"
        return spell_token(self._pieces[token])


class ChatWriter(_Writer):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, options: ReplyOptions, context: ReplyContext) -> None:
        super().__init__(options, context)
        self._started: set[int] = set()
        self._calls: dict[int, str] = {}
        self._broken: set[int] = set()
        self._custom_arguments: defaultdict[int, list[str]] = defaultdict(list)
        self._num_withheld: Counter[int] = Counter()
        """By choice, the custom calls that were never sent, and so must leave no gap in the indexes."""

    def whole(self, deltas: Sequence[Delta], progress: ReplyProgress) -> Json:
        prompt = next((delta.prompt for delta in deltas if delta.prompt), None)
        return super().whole(deltas, progress) | self._prompt_fields(prompt)

    def _opening_for(self, delta: Delta) -> bytes:
        if delta.prompt and not self._started:
            return b'data: %b,"choices":[' % _encode(self._head | self._prompt_fields(delta.prompt))[:-1]
        return self._opening

    def _content(self, choice: Choice) -> Json:
        message = {"role": "assistant", "content": choice.text, "refusal": None} | self._thought(choice.reasoning)
        if choice.tool_calls:
            calls = [self._spell_call(call) for call in choice.tool_calls]
            message |= {"content": choice.text or None, "tool_calls": calls}
        return {"message": message}

    def _thought(self, text: str) -> Json:
        """Under both of the names that clients read."""
        if text and self._options.reasoning:
            return {"reasoning": text, "reasoning_content": text}
        return {}

    def _spell_call(self, call: ToolCall) -> Json:
        if call.name in self._options.custom_tools:
            custom = {"name": call.name, "input": custom_input(call.arguments)}
            return {"id": call.id, "type": "custom", "custom": custom}
        return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}

    def _piece(self, delta: Delta) -> Json:
        call = delta.tool_call
        if not call:
            if delta.reasoning:
                return self._thought(delta.reasoning)
            return {"content": delta.text}
        if call.name in self._options.custom_tools:
            return self._custom_piece(delta.index, call)
        index = call.index - self._num_withheld[delta.index]
        if self._calls.get(delta.index) == call.id:
            return {"tool_calls": [{"index": index, "function": {"arguments": call.arguments}}]}
        self._calls[delta.index] = call.id
        spelled = self._spell_call(ToolCall(id=call.id, name=call.name, arguments=call.arguments))
        return {"tool_calls": [{"index": index, **spelled}]}

    def _custom_piece(self, choice: int, call: ToolCallDelta) -> Json:
        """Such a call is sent whole or not at all, since a client could not tell that half of a free text is half."""
        self._custom_arguments[choice].append(call.arguments)
        if call.state == "open":
            return {}
        arguments = "".join(self._custom_arguments.pop(choice))
        if call.state != "finished":
            self._num_withheld[choice] += 1
            return {}
        spelled = self._spell_call(ToolCall(id=call.id, name=call.name, arguments=arguments))
        return {"tool_calls": [{"index": call.index - self._num_withheld[choice], **spelled}]}

    def _chunks(self, delta: Delta) -> list[Json]:
        chunk = self._choice(delta.index, {"delta": self._piece(delta)}, delta)
        if delta.tool_call and delta.tool_call.state == "malformed":
            self._broken.add(delta.index)
        # A stream cannot take back the start of a call, so it must not say that all its calls are finished.
        if delta.finish_reason == "tool_calls" and delta.index in self._broken:
            chunk["finish_reason"] = "stop"
        if delta.index in self._started:
            return [chunk]
        # The role waits for the first token, since load testers time the first chunk.
        self._started.add(delta.index)
        role = {"role": "assistant", "content": ""}
        return [{"index": delta.index, "delta": role, "logprobs": None, "finish_reason": None}, chunk]

    def _logprobs(self, logprobs: Sequence[TokenLogprob]) -> Json:
        def entry(token: int, logprob: float | None) -> Json:
            return {"token": self._spell(token), "logprob": logprob, "bytes": tuple(self._pieces[token])}

        content = [
            {**entry(item.token_id, item.logprob), "top_logprobs": [entry(*other) for other in item.top]}
            for item in logprobs
        ]
        return {"content": content, "refusal": None}


class FunctionCallWriter(ChatWriter):
    """For a request that has `functions`, whose reply has a place for one call."""

    def _choice(self, index: int, content: Json, part: Choice | Delta) -> Json:
        [message] = content.values()
        calls = message.pop("tool_calls", None)
        if calls:
            message["function_call"] = calls[0]["function"]
        choice = super()._choice(index, content, part)
        if part.finish_reason == "tool_calls":
            choice["finish_reason"] = "function_call"
        return choice


class CompletionWriter(_Writer):
    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def _content(self, choice: Choice) -> Json:
        return {"text": choice.text, **self._prompt_fields(choice.prompt)}

    def _chunks(self, delta: Delta) -> list[Json]:
        return [self._choice(delta.index, {"text": delta.text, **self._prompt_fields(delta.prompt)}, delta)]

    def _logprobs(self, logprobs: Sequence[TokenLogprob]) -> Json:
        return {
            "tokens": [self._spell(item.token_id) for item in logprobs],
            "token_logprobs": [item.logprob for item in logprobs],
            "top_logprobs": [self._top(item) for item in logprobs],
            "text_offset": [item.offset for item in logprobs],
        }

    def _top(self, item: TokenLogprob) -> dict[str, float] | None:
        """The alternatives and the token itself. Where two are spelled alike, the likelier is kept."""
        if item.logprob is None:
            return None
        top: dict[str, float] = {}
        for token, logprob in (*item.top, (item.token_id, item.logprob)):
            top.setdefault(self._spell(token), logprob)
        return top
