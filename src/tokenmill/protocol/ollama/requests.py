"""Converts Ollama's requests into OpenAI's."""

import re
from collections.abc import Callable, Container
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

from tokenmill.errors import InvalidRequestError
from tokenmill.params import EFFORTS, MAX_LOGPROBS
from tokenmill.protocol.body import Body
from tokenmill.protocol.fields import ollama as table
from tokenmill.protocol.ollama.messages import ChatHistory, user_content
from tokenmill.protocol.ollama.replies import OllamaWriter, ReplyForm, Route, embedding_reply, idle_reply
from tokenmill.protocol.request import ReplyContext, served_name

Json = dict[str, Any]

_PLAIN_TEMPLATE = re.compile(r"\{\{-?\s*\.Prompt\s*-?\}\}")
_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")


PATHS: dict[str, Route] = {f"/api/{route}": route for route in get_args(Route)}


@dataclass(kw_only=True)
class NoPromptError(Exception):
    """Clients send such a request to have a model loaded. It needs no work, and its reply is here."""

    model: str | None
    reply: Json
    ignored: list[str]


@dataclass(kw_only=True)
class Conversion:
    """One of Ollama's requests as one of OpenAI's, with the way back for its reply."""

    kind: Literal["chat", "completions", "embed"]
    fields: Json
    form: ReplyForm
    is_empty: bool
    num_alternatives: int | None = None
    """For each token, if log probabilities are asked for."""
    ignored: list[str] = field(default_factory=list)
    field_names: dict[str, str] = field(default_factory=dict)
    """Ollama's name for each of OpenAI's that differs."""

    def take_fields(self) -> Json:
        """They are as large as the request, so they are not kept for its reply."""
        fields = self.fields
        self.fields = {}
        return fields

    def writer(self, context: ReplyContext) -> OllamaWriter:
        return OllamaWriter(replace(self.form, model=self.form.model or context.model), context.pieces)

    def embedding_reply(self, openai_reply: bytes) -> bytes:
        return embedding_reply(self.form, openai_reply)


def convert(route: Route, body: Body, served: Container[str], arrived: float) -> Conversion:
    """`served` has the models' names, and `arrived` is on the monotonic clock."""
    given_name = body.optional("model", str) or None
    conversion = _CONVERTERS[route](body, ReplyForm(route=route, model=given_name or "", arrived=arrived))
    if given_name:
        conversion.fields["model"] = served_name(given_name, served)
    if conversion.is_empty:
        raise NoPromptError(
            model=conversion.fields.get("model"), reply=idle_reply(conversion.form), ignored=body.unread()
        )
    conversion.ignored += body.unread()
    return conversion


def _chat(body: Body, form: ReplyForm) -> Conversion:
    has_penalties = _has_penalties(body)
    body.screen(table.CHAT)
    history = ChatHistory(body.objects("messages"))
    fields: Json = {"messages": history.messages}
    if history.ends_with_a_begun_reply:
        fields |= {"continue_final_message": True, "add_generation_prompt": False}
    tools = [_tool(tool) for tool in body.objects("tools")]
    if tools:
        fields["tools"] = tools
    conversion = Conversion(
        kind="chat", fields=fields, form=form, is_empty=not history.messages, field_names=history.field_names
    )
    _add_generation_fields(body, conversion, has_penalties)
    return conversion


def _generate(body: Body, form: ReplyForm) -> Conversion:
    has_penalties = _has_penalties(body)
    body.screen(table.GENERATE)
    prompt = body.optional("prompt", str) or ""
    suffix = body.optional("suffix", str)
    template = body.optional("template", str)
    if template and not _PLAIN_TEMPLATE.fullmatch(template):
        reason = "is not supported: Go templates are not rendered. Format the prompt yourself, and set raw"
        raise InvalidRequestError(reason, "template", "unsupported_parameter")

    if body.flag("raw") or template or suffix:
        for name in ("system", "images"):
            if body.take(name):
                raise InvalidRequestError("cannot be combined with raw, suffix or template", name)
        # With no null, other engines stop after 16 tokens.
        fields: Json = {"prompt": prompt, "max_tokens": None}
        if suffix:
            fields["suffix"] = suffix
        conversion = Conversion(kind="completions", fields=fields, form=form, is_empty=not (prompt or suffix))
    else:
        system = body.optional("system", str)
        messages = [{"role": "system", "content": system}] if system else []
        names = {"messages": "prompt"}
        content = user_content(body, prompt, f"messages[{len(messages)}]", names)
        fields = {"messages": [*messages, {"role": "user", "content": content}]}
        conversion = Conversion(kind="chat", fields=fields, form=form, is_empty=not content, field_names=names)
    _add_generation_fields(body, conversion, has_penalties)
    return conversion


def _embed(body: Body, form: ReplyForm) -> Conversion:
    body.screen(table.EMBED)
    given = body.take("input")
    texts = [] if given in (None, "") else given
    if not isinstance(texts, str) and not (isinstance(texts, list) and all(isinstance(text, str) for text in texts)):
        raise InvalidRequestError("should be text or a list of texts", "input")
    fields: Json = {"input": texts}
    if "dimensions" in body:
        fields["dimensions"] = body.take("dimensions")
    if body.flag("truncate", True):
        fields["truncate_prompt_tokens"] = -1
    names = {"truncate_prompt_tokens": "truncate"}
    return Conversion(kind="embed", fields=fields, form=form, is_empty=not texts, field_names=names)


def _embeddings(body: Body, form: ReplyForm) -> Conversion:
    body.screen(table.EMBEDDINGS)
    prompt = body.optional("prompt", str)
    fields = {"input": prompt, "truncate_prompt_tokens": -1}
    return Conversion(kind="embed", fields=fields, form=form, is_empty=not prompt, field_names={"input": "prompt"})


def _has_penalties(body: Body) -> bool:
    options = body.peek("options")
    return not isinstance(options, dict) or options.get("repeat_last_n") != 0


def _add_generation_fields(body: Body, conversion: Conversion, has_penalties: bool) -> None:
    fields = conversion.fields
    names = conversion.field_names
    fields["stream"] = body.flag("stream", True)
    for name, value in body.section("options").remaining().items():
        if has_penalties or name not in _PENALTIES:
            fields[name] = value
            names[name] = body.path(f"options.{name}")

    if isinstance(body.peek("format"), dict):
        schema = {"name": "reply", "schema": body.take("format")}
        fields["response_format"] = {"type": "json_schema", "json_schema": schema}
        names["response_format.json_schema.schema"] = "format"
    elif "format" in body:
        if body.take("format") != "json":
            raise InvalidRequestError("should be json or a JSON Schema", "format")
        fields["response_format"] = {"type": "json_object"}
    names["response_format"] = "format"

    num_alternatives = body.number("top_logprobs", 0, MAX_LOGPROBS, whole=True) or 0
    wants_logprobs = body.flag("logprobs")
    if wants_logprobs:
        conversion.num_alternatives = num_alternatives
    if wants_logprobs and conversion.kind == "chat":
        fields |= {"logprobs": True, "top_logprobs": num_alternatives}
    elif wants_logprobs:
        fields["logprobs"] = num_alternatives
    elif num_alternatives:
        raise InvalidRequestError("needs logprobs to be true", "top_logprobs")
    # A raw prompt's own text decides whether the model thinks, so there the field is left, and reported.
    if conversion.kind == "chat":
        _add_think(body, conversion)


def _add_think(body: Body, conversion: Conversion) -> None:
    """In the fields that other engines read too."""
    think = body.take("think")
    if isinstance(think, bool):
        conversion.fields["chat_template_kwargs"] = {"enable_thinking": think}
        if not think:
            conversion.fields["reasoning_effort"] = "none"
    elif think in EFFORTS:
        conversion.fields["reasoning_effort"] = think
    elif think is not None:
        raise InvalidRequestError(f"should be true, false or one of {', '.join(EFFORTS)}", "think")
    conversion.field_names |= dict.fromkeys(("reasoning_effort", "chat_template_kwargs"), "think")


def _tool(tool: Body) -> Json:
    """Ollama's Go clients send an empty text or a null for each field that is not set."""
    function = tool.section("function").remaining()
    parameters = function.get("parameters")
    if isinstance(parameters, dict):
        function["parameters"] = {name: value for name, value in parameters.items() if value not in (None, "")}
    return {"type": tool.optional("type", str) or "function", "function": function}


_CONVERTERS: dict[Route, Callable[[Body, ReplyForm], Conversion]] = {
    "chat": _chat,
    "generate": _generate,
    "embed": _embed,
    "embeddings": _embeddings,
}
