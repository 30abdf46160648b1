"""One conversation over any of the three APIs, through the official SDKs and their stream helpers."""

import json
from dataclasses import dataclass, field

from support.agents import for_anthropic, for_responses


@dataclass
class Turn:
    thought: str = ""
    text: str = ""
    calls: list = field(default_factory=list)
    finish: str = "stop"
    prompt_tokens: int = field(default=0, compare=False)
    cached_tokens: int = field(default=0, compare=False)
    reasoning_tokens: int = field(default=0, compare=False)
    ids: list = field(default_factory=list, compare=False)


class _Talk:
    """Keeps its history as an agent does: it sends back what the SDK returned."""

    def __init__(self, server, stream, tools=()):
        self.client, self.stream, self.tools, self.history = self.connect(server), stream, tools, []

    def connect(self, server):
        return server.sdk()

    def say(self, text, **options):
        self.history.append({"role": "user", "content": text})
        return self.send(**options)

    def answer(self, turn, *results, **options):
        self.history += self.results(list(zip(turn.ids, results, strict=True)))
        return self.send(**options)


class Chat(_Talk):
    def results(self, pairs):
        return [{"role": "tool", "tool_call_id": each, "content": result} for each, result in pairs]

    def send(self, choice=None, parallel=True, schema=None, limit=1000, effort=None, budget=None):
        if choice not in (None, "auto", "none", "required"):
            choice = {"type": "function", "function": {"name": choice}}
        form = schema and {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}
        # As extra fields, since the helper refuses tools that are not strict.
        extra = {"tools": self.tools, "tool_choice": choice, "response_format": form, "thinking_token_budget": budget}
        options = {"model": "tiny", "messages": self.history, "max_tokens": limit, "extra_body": extra}
        options |= {"parallel_tool_calls": parallel, "reasoning_effort": effort}
        if self.stream:
            with self.client.chat.completions.stream(**options, stream_options={"include_usage": True}) as events:
                events.until_done()
                reply = events.current_completion_snapshot
        else:
            reply = self.client.chat.completions.create(**options)
        message, usage = reply.choices[0].message, reply.usage
        self.history.append(message.model_dump(exclude_none=True))
        calls = message.tool_calls or []
        assert not self.stream or [call.index for call in calls] == list(range(len(calls)))
        return Turn(
            getattr(message, "reasoning", ""),
            message.content or "",
            [(call.function.name, json.loads(call.function.arguments)) for call in calls],
            reply.choices[0].finish_reason,
            usage.prompt_tokens,
            usage.prompt_tokens_details.cached_tokens,
            usage.completion_tokens_details.reasoning_tokens,
            [call.id for call in calls],
        )


class Messages(_Talk):
    def connect(self, server):
        return server.anthropic()

    def results(self, pairs):
        blocks = [{"type": "tool_result", "tool_use_id": each, "content": result} for each, result in pairs]
        return [{"role": "user", "content": blocks}]

    def send(self, choice="auto", parallel=True, schema=None, limit=1000, effort=None, budget=None):
        kind = {"auto": "auto", "none": "none", "required": "any"}.get(choice)
        choice = {"type": kind, "disable_parallel_tool_use": not parallel} if kind else {"type": "tool", "name": choice}
        options = {"model": "tiny", "messages": self.history, "max_tokens": limit, "tool_choice": choice}
        options["tools"] = [for_anthropic(tool) for tool in self.tools]
        options["output_config"] = {"format": {"type": "json_schema", "schema": schema}} if schema else {}
        if effort == "none":
            options["thinking"] = {"type": "disabled"}
        elif budget is not None:
            options["thinking"] = {"type": "enabled", "budget_tokens": budget}
        elif effort:
            options["output_config"]["effort"] = effort
        if self.stream:
            with self.client.messages.stream(**options) as events:
                reply = events.get_final_message()
        else:
            reply = self.client.messages.create(**options)
        self.history.append({"role": "assistant", "content": reply.content})
        calls, usage = [block for block in reply.content if block.type == "tool_use"], reply.usage
        return Turn(
            "".join(block.thinking for block in reply.content if block.type == "thinking"),
            "".join(block.text for block in reply.content if block.type == "text"),
            [(call.name, call.input) for call in calls],
            {"end_turn": "stop", "tool_use": "tool_calls", "max_tokens": "length"}[reply.stop_reason],
            usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens,
            usage.cache_read_input_tokens,
            usage.output_tokens_details.thinking_tokens,
            [call.id for call in calls],
        )


class Responses(_Talk):
    def results(self, pairs):
        return [{"type": "function_call_output", "call_id": each, "output": result} for each, result in pairs]

    def send(self, choice="auto", parallel=True, schema=None, limit=1000, effort=None, budget=None):
        choice = choice if choice in ("auto", "none", "required") else {"type": "function", "name": choice}
        options = {"model": "tiny", "input": self.history, "max_output_tokens": limit, "tool_choice": choice}
        options |= {"tools": [for_responses(tool) for tool in self.tools], "parallel_tool_calls": parallel}
        options |= {"reasoning": {"effort": effort}, "extra_body": {"thinking_token_budget": budget}}
        options["text"] = {"format": {"type": "json_schema", "name": "s", "schema": schema}} if schema else {}
        if self.stream:
            with self.client.responses.stream(**options) as events:
                reply = list(events)[-1].response
        else:
            reply = self.client.responses.create(**options)
        self.history += reply.output
        calls = [item for item in reply.output if item.type == "function_call" and item.status == "completed"]
        return Turn(
            "".join(part.text for item in reply.output if item.type == "reasoning" for part in item.content),
            reply.output_text,
            [(call.name, json.loads(call.arguments)) for call in calls],
            "length" if reply.status == "incomplete" else "tool_calls" if calls else "stop",
            reply.usage.input_tokens,
            reply.usage.input_tokens_details.cached_tokens,
            reply.usage.output_tokens_details.reasoning_tokens,
            [call.call_id for call in calls],
        )


APIS = (Chat, Messages, Responses)
