"""Reads OpenAI's Responses requests. `responses_turn.py` has by then put any stored history into the input."""

from functools import partial
from typing import Any

from tokenmill.errors import InvalidRequestError
from tokenmill.params import MAX_LOGPROBS, Conversation, SamplingParams
from tokenmill.protocol.body import Body
from tokenmill.protocol.fields.responses import LOGPROBS, RESPONSES
from tokenmill.protocol.reasoning import read_reasoning
from tokenmill.protocol.request import ApiRequest, ImageSupport
from tokenmill.protocol.responses_items import NOT_STORED, InputItems
from tokenmill.protocol.responses_replies import ResponseOptions, ResponseWriter
from tokenmill.protocol.responses_tools import Toolbox
from tokenmill.protocol.sampling import SamplingFields, read_effort

Json = dict[str, Any]

_NAMES = {"prompt": "input", "messages": "input", "reasoning_effort": "reasoning.effort"}
_SUMMARIES = ("auto", "concise", "detailed", "none")
_ECHOED_PARAMS = {
    "max_tokens": "max_output_tokens",
    "temperature": "temperature",
    "top_p": "top_p",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "logprobs": "top_logprobs",
}


def read_response(body: Body, sight: ImageSupport = ImageSupport.NONE) -> ApiRequest:
    echo = {name: body.peek(name) for name in ("instructions", "user", "safety_identifier")}
    if isinstance(body.peek("prompt_cache_key"), str):
        echo["prompt_cache_key"] = body.peek("prompt_cache_key")
    if not isinstance(body.peek("tools"), list | None):
        raise InvalidRequestError("should be a list", "tools")
    body.screen(RESPONSES)
    if "previous_response_id" in body:
        raise InvalidRequestError(f"is not supported: {NOT_STORED}", "previous_response_id", "unsupported_parameter")
    body.flag("store")
    body.optional("prompt_cache_options", dict)
    echo["metadata"] = body.optional("metadata", dict)
    echo["max_tool_calls"] = body.optional("max_tool_calls", int)

    toolbox = Toolbox(body)
    items = InputItems(body, toolbox, sight)
    choice = body.take("tool_choice") or "auto"
    parallel = body.flag("parallel_tool_calls", True)
    own_form = body.section("text").section("format")
    form = items.format or own_form
    echo["text"] = {"format": _echoed_format(form.remaining())}

    fields = SamplingFields(body, _NAMES)
    fields.move(body, "max_output_tokens", "max_tokens")
    fields.move(body, "safety_identifier", "user")
    fields.read_format(form)
    num_alternatives = body.number("top_logprobs", 0, MAX_LOGPROBS, whole=True)
    if LOGPROBS in (body.optional("include", list) or ()) or num_alternatives:
        fields.set("logprobs", num_alternatives or 0, "top_logprobs" if num_alternatives else "include")
    summary = _read_summary(body)
    reasoning = read_reasoning(body, fields, read_effort(items.reasoning, "effort") if items.reasoning else None)
    params = fields.params()
    conversation = Conversation(
        items.messages,
        template_kwargs=reasoning.template_kwargs,
        tool_use=toolbox.use(choice, parallel),
        reasoning_effort=reasoning.effort,
        merge_turns=True,
    )

    echo |= _echoed_params(params)
    echo["tools"] = toolbox.served
    echo["tool_choice"] = _echoed_choice(choice)
    echo["parallel_tool_calls"] = parallel
    echo["reasoning"] = {"effort": reasoning.effort, "summary": None if summary == "none" else summary}
    options = ResponseOptions(
        echo={name: value for name, value in echo.items() if value is not None},
        origins=toolbox.origins,
        timeline=body.flag("include_timeline"),
        shows_thoughts=reasoning.is_shown,
        summarizes=summary != "none",
    )
    model = body.optional("model", str)
    stream = body.flag("stream")
    ignored = toolbox.ignored + body.unread() + items.ignored
    ignored += [name for name in reasoning.ignored if name != "reasoning.summary"]
    return ApiRequest(
        model=model,
        prompts=[conversation],
        params=params,
        stream=stream,
        ignored=ignored,
        field_names=fields.names,
        writer=partial(ResponseWriter, options),
    )


def _read_summary(body: Body) -> str | None:
    """It leaves `reasoning` to the reader that all APIs share."""
    given = body.peek("reasoning")
    if not isinstance(given, dict):
        return None
    return Body(given, "reasoning.").choice("summary", _SUMMARIES)


def _echoed_params(params: SamplingParams) -> Json:
    echo = {theirs: getattr(params, ours) for ours, theirs in _ECHOED_PARAMS.items()}
    echo["service_tier"] = "flex" if params.is_batch else "default"
    return echo


def _echoed_format(given: Json) -> Json:
    if given.get("type") == "json_schema":
        return {"name": "reply", "description": None, "strict": False} | given
    return {"type": given.get("type", "text")}


def _echoed_choice(choice: object) -> object:
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        return choice | {"mode": choice.get("mode") or "auto"}
    return choice
