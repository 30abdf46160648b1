"""Reads OpenAI's Responses requests. `responses_turn.py` has by then put any stored history into the input."""

from functools import partial
from typing import Any

from tokenmill.errors import InvalidRequestError
from tokenmill.params import MAX_LOGPROBS, Conversation, SamplingParams
from tokenmill.protocol.body import Body
from tokenmill.protocol.context_fields import refuse_lost_context
from tokenmill.protocol.request import ApiRequest, ImageSupport
from tokenmill.protocol.responses_items import NOT_STORED, InputItems
from tokenmill.protocol.responses_replies import ResponseOptions, ResponseWriter
from tokenmill.protocol.responses_tools import Toolbox, remaining
from tokenmill.protocol.sampling import SamplingFields, read_effort

Json = dict[str, Any]

_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "logprobs": (False,),
    "echo": (False,),
    "background": (False,),
    "generate": (True,),
    "response_format": (),
    "moderation": (),
    "prompt": (),
}
_NAMES = {"prompt": "input", "messages": "input", "reasoning_effort": "reasoning.effort"}
_LOGPROBS = "message.output_text.logprobs"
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
    body.refuse(_UNSUPPORTED)
    if "previous_response_id" in body:
        raise InvalidRequestError(f"is not supported: {NOT_STORED}", "previous_response_id", "unsupported_parameter")
    refuse_lost_context(body, ("input", "instructions"))
    cache_options = body.section("prompt_cache_options")
    cache_options.refuse({"prewarm": (False,)})
    body.flag("store")
    if body.peek("truncation") == "disabled":
        body.take("truncation")
    echo = {name: body.peek(name) for name in ("instructions", "user", "safety_identifier")}
    echo["metadata"] = body.optional("metadata", dict)
    echo["prompt_cache_key"] = body.optional("prompt_cache_key", str)
    echo["max_tool_calls"] = body.optional("max_tool_calls", int)

    toolbox = Toolbox(body)
    items = InputItems(body, toolbox, sight)
    choice = body.take("tool_choice") or "auto"
    parallel = body.flag("parallel_tool_calls", True)
    text = body.section("text")
    own_form = text.section("format")
    form = items.format or own_form
    echo["text"] = {"format": _echoed_format(remaining(form))}
    reasoning = body.section("reasoning")
    summary = reasoning.choice("summary", _SUMMARIES)
    effort = read_effort(reasoning, "effort")
    if items.reasoning:
        effort = read_effort(items.reasoning, "effort")
    conversation = Conversation(
        items.messages,
        template_kwargs=body.optional("chat_template_kwargs", dict) or {},
        tool_use=toolbox.use(choice, parallel),
        reasoning_effort=effort,
        merge_turns=True,
    )

    fields = SamplingFields(body, _NAMES)
    fields.move(body, "max_output_tokens", "max_tokens")
    fields.move(body, "safety_identifier", "user")
    fields.read_format(form)
    num_alternatives = body.number("top_logprobs", 0, MAX_LOGPROBS, whole=True)
    if _LOGPROBS in (body.optional("include", list) or ()) or num_alternatives:
        fields.set("logprobs", num_alternatives or 0, "top_logprobs" if num_alternatives else "include")
    params = fields.params()

    echo |= _echoed_params(params)
    echo["tools"] = toolbox.served
    echo["tool_choice"] = _echoed_choice(choice)
    echo["parallel_tool_calls"] = parallel
    echo["reasoning"] = {"effort": effort, "summary": None if summary == "none" else summary}
    options = ResponseOptions(
        echo={name: value for name, value in echo.items() if value is not None},
        origins=toolbox.origins,
        timeline=body.flag("include_timeline"),
        summarizes=summary != "none",
    )
    model = body.optional("model", str)
    stream = body.flag("stream")
    ignored = toolbox.ignored + body.unread() + text.unread() + reasoning.unread() + items.ignored
    ignored += cache_options.unread()
    return ApiRequest(
        model=model,
        prompts=[conversation],
        params=params,
        stream=stream,
        ignored=ignored,
        field_names=fields.names,
        writer=partial(ResponseWriter, options),
    )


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
