"""Writes OpenAI's responses."""

import itertools
import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tokenmill.errors import TokenmillError
from tokenmill.protocol.custom_tools import custom_input
from tokenmill.protocol.errors import Fault, describe
from tokenmill.protocol.events import ContentBlock, blocks, named_event
from tokenmill.protocol.logprobs import spell_logprobs
from tokenmill.protocol.request import ReplyContext, ReplyProgress
from tokenmill.protocol.responses_tools import ToolOrigin
from tokenmill.results import Delta, TokenLogprob

Json = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class ResponseOptions:
    echo: Json
    """The request's settings, as a response repeats them."""
    origins: Mapping[str, ToolOrigin]
    timeline: bool
    shows_thoughts: bool
    summarizes: bool
    """Whether a thought also stands as its own summary, which is all that most clients read."""


def blank_response(response_id: str, model: str, created: int) -> Json:
    """Every field that the API requires, with its default."""
    return {
        "id": response_id,
        "object": "response",
        "created_at": created,
        "completed_at": None,
        "model": model,
        "status": "in_progress",
        "output": [],
        "usage": None,
        "error": None,
        "incomplete_details": None,
        "background": False,
        "store": False,
        "previous_response_id": None,
        "instructions": None,
        "tools": [],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "max_tool_calls": None,
        "max_output_tokens": None,
        "reasoning": {"effort": None, "summary": None},
        "text": {"format": {"type": "text"}},
        "temperature": 1.0,
        "top_p": 1.0,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "top_logprobs": 0,
        "truncation": "disabled",
        "service_tier": "default",
        "metadata": {},
        "prompt_cache_key": None,
        "safety_identifier": None,
        "user": None,
    }


def failed_event(fault: Fault, response: Json, number: int) -> bytes:
    # Codex decides from the code whether to compact, to retry or to give up.
    codes = {400: "invalid_prompt", 429: "rate_limit_exceeded", 503: "server_is_overloaded"}
    if fault.code == "context_length_exceeded":
        code = fault.code
    else:
        code = codes.get(fault.status, "server_error")
    response = response | {"status": "failed", "error": {"code": code, "message": fault.message}}
    # The SDK raises only for an error at the top.
    return named_event("response.failed", sequence_number=number, response=response, **fault.openai())


class ResponseWriter:
    def __init__(self, options: ResponseOptions, context: ReplyContext) -> None:
        self.fault: Fault | None = None
        self._options = options
        self._context = context
        self._id = context.request_id
        self._head = blank_response(f"resp_{context.request_id}", context.model, context.created)
        for name in ("temperature", "top_p"):
            self._head[name] = context.sampling_defaults.get(name, self._head[name])
        self._head |= options.echo
        self._numbers = itertools.count()
        self._items: list[Json] = []
        self._block: ContentBlock | None = None
        self._place: Json = {}
        self._cut = False
        self._held_logprobs: list[TokenLogprob] = []
        """Of tokens whose text has yet to come."""
        self._block_logprobs: list[Json] = []
        self._is_resumed = False

    def whole(self, deltas: Sequence[Delta], progress: ReplyProgress) -> Json:
        self._cut = deltas[-1].finish_reason == "length"
        found = [block for block in blocks(deltas) if self._is_shown(block)]
        logprobs = iter(self._logprobs_by_text(deltas))
        for block in found:
            if block.kind == "text":
                self._block_logprobs = [entry for _ in block.pieces for entry in next(logprobs)]
            self._items.append(self._item(block, self._status(block, block is found[-1])))
        return self._final(progress)

    def start(self, progress: ReplyProgress) -> bytes:
        return self._event("created", response=self._response("in_progress")) + self.ping()

    def ping(self) -> bytes:
        """An event, because Codex does not count comments as signs of life."""
        return self._event("in_progress", response=self._response("in_progress"))

    def events(self, deltas: Sequence[Delta], progress: ReplyProgress) -> bytes:
        return b"".join(map(self._write, deltas))

    def end(self, progress: ReplyProgress) -> bytes:
        closing = self._close(last=True)
        response = self._final(progress)
        return closing + self._event(response["status"], response=response)

    def catch_up(self, deltas: Sequence[Delta], progress: ReplyProgress, events: int) -> None:
        self._is_resumed = True
        self.events(deltas, progress)
        self._held_logprobs = []
        self._numbers = itertools.count(events)

    def failure(self, error: TokenmillError) -> bytes:
        return failed_event(describe(error), self._response("failed", output=self._items), next(self._numbers))

    def _event(self, kind: str, **fields: object) -> bytes:
        return named_event(f"response.{kind}", sequence_number=next(self._numbers), **fields)

    def _response(self, status: str, **fields: object) -> Json:
        return self._context.stamp({**self._head, "status": status, **fields})

    def _final(self, progress: ReplyProgress) -> Json:
        usage = progress.usage
        fields: Json = {"output": self._items}
        fields["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        if self._options.timeline:
            fields["timeline"] = progress.timeline
        if self._cut:
            return self._response("incomplete", incomplete_details={"reason": "max_output_tokens"}, **fields)
        return self._response("completed", completed_at=int(time.time()), **fields)

    def _is_shown(self, block: ContentBlock) -> bool:
        return block.kind != "thought" or self._options.shows_thoughts

    def _take_logprobs(self, delta: Delta) -> list[Json]:
        """Only visible text has a place for them."""
        if not (delta.logprobs or self._held_logprobs):
            return []
        self._held_logprobs += delta.logprobs
        if not (delta.text or delta.reasoning or delta.tool_call):
            return []
        taken = self._held_logprobs
        self._held_logprobs = []
        return spell_logprobs(taken, self._context.pieces) if delta.text else []

    def _logprobs_by_text(self, deltas: Sequence[Delta]) -> list[list[Json]]:
        """One list for each piece of a text block."""
        found = []
        for delta in deltas:
            logprobs = self._take_logprobs(delta)
            if delta.text and not (delta.reasoning or delta.tool_call):
                found.append(logprobs)
        return found

    def _write(self, delta: Delta) -> bytes:
        self._cut = delta.finish_reason == "length"
        events = b""
        logprobs = self._take_logprobs(delta)
        piece = ContentBlock.of(delta)
        if not piece or not self._is_shown(piece):
            return events
        if not (self._block and self._block.absorb(piece)):
            events = self._close() + self._open(piece)
        if delta.text:
            # A replica that resumes a stream has only the earlier tokens, so it could not repeat all their logprobs.
            if not self._is_resumed:
                self._block_logprobs += logprobs
            return events + self._event("output_text.delta", **self._place, delta=delta.text, logprobs=logprobs)
        call = delta.tool_call
        if not call:
            kind = "reasoning_summary_text" if self._options.summarizes else "reasoning_text"
            return events + self._event(f"{kind}.delta", **self._place, delta=delta.reasoning)
        if call.arguments and self._origin(call.name).kind == "function":
            events += self._event("function_call_arguments.delta", **self._place, delta=call.arguments)
        if call.state != "open":
            events += self._close()
        return events

    def _open(self, block: ContentBlock) -> bytes:
        self._block = block
        self._block_logprobs = []
        item = self._item(block, "in_progress")
        index = len(self._items)
        self._place = {"item_id": item["id"], "output_index": index}
        events = self._event("output_item.added", output_index=index, item=item)
        if block.kind == "text":
            self._place["content_index"] = 0
            events += self._event("content_part.added", **self._place, part=_text_part("", []))
        elif block.kind == "thought" and self._options.summarizes:
            self._place["summary_index"] = 0
            events += self._event("reasoning_summary_part.added", **self._place, part=_summary_part(""))
        elif block.kind == "thought":
            self._place["content_index"] = 0
        return events

    def _close(self, last: bool = False) -> bytes:
        block = self._block
        self._block = None
        place = self._place
        if not block:
            return b""
        item = self._item(block, self._status(block, last))
        self._items.append(item)
        events = b""
        if block.kind == "text":
            events = self._event("output_text.done", **place, text=block.text, logprobs=self._block_logprobs)
            events += self._event("content_part.done", **place, part=item["content"][0])
        elif block.kind == "thought" and self._options.summarizes:
            events = self._event("reasoning_summary_text.done", **place, text=block.text)
            events += self._event("reasoning_summary_part.done", **place, part=item["summary"][0])
        elif block.kind == "thought":
            events = self._event("reasoning_text.done", **place, text=block.text)
        # Codex runs any call that is done, whatever its status.
        elif item["status"] != "completed":
            return b""
        elif item["type"] == "custom_tool_call":
            events = self._event("custom_tool_call_input.delta", **place, delta=item["input"])
            events += self._event("custom_tool_call_input.done", **place, input=item["input"])
        elif item["type"] == "function_call":
            events = self._event("function_call_arguments.done", **place, name=item["name"], arguments=block.text)
        return events + self._event("output_item.done", output_index=place["output_index"], item=item)

    def _origin(self, name: str) -> ToolOrigin:
        """Behind a gateway, another engine may let its model call a tool that does not exist."""
        return self._options.origins.get(name) or ToolOrigin(name=name, namespace=None, kind="function")

    def _status(self, block: ContentBlock, last: bool) -> str:
        if block.call:
            finished = block.call.state == "finished"
        else:
            finished = not (last and self._cut)
        if finished:
            return "completed"
        return "incomplete"

    def _item(self, block: ContentBlock, status: str) -> Json:
        has_content = status != "in_progress"
        text = block.text if has_content else ""
        number = f"{self._id}_{len(self._items)}"
        if block.kind == "text":
            content = [_text_part(text, self._block_logprobs)] if has_content else []
            return {"id": f"msg_{number}", "type": "message", "status": status, "role": "assistant", "content": content}
        if not block.call:
            item: Json = {"id": f"rs_{number}", "type": "reasoning", "status": status, "summary": [], "content": []}
            if has_content:
                item["content"].append({"type": "reasoning_text", "text": text})
            if has_content and self._options.summarizes:
                item["summary"].append(_summary_part(text))
            return item

        origin = self._origin(block.call.name)
        call: Json = {"status": status, "call_id": block.call.id}
        if origin.kind == "tool_search":
            call["arguments"] = json.loads(text) if status == "completed" else {}
            return {"id": f"tsc_{number}", "type": "tool_search_call", "execution": "client", **call}
        call["name"] = origin.name
        if origin.namespace:
            call["namespace"] = origin.namespace
        if origin.kind == "custom":
            given = custom_input(text) if status == "completed" else ""
            return {"id": f"ctc_{number}", "type": "custom_tool_call", **call, "input": given}
        return {"id": f"fc_{number}", "type": "function_call", **call, "arguments": text}


def _text_part(text: str, logprobs: list[Json]) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}


def _summary_part(text: str) -> Json:
    return {"type": "summary_text", "text": text}
