"""Reads OpenAI's chat and completion requests, with other servers' extensions. `fields/chat.py` lists them."""

from functools import partial
from typing import Any

from tokenmill.errors import InvalidRequestError
from tokenmill.params import Conversation, Prompt, RawPrompt, SamplingParams
from tokenmill.protocol.body import Body
from tokenmill.protocol.custom_tools import custom_tool_names, read_chat_tools, with_function_calls
from tokenmill.protocol.fields.chat import CHAT, COMPLETIONS
from tokenmill.protocol.fields.screening import GAP
from tokenmill.protocol.legacy_functions import as_tool_calls, read_functions
from tokenmill.protocol.openai_replies import ChatWriter, CompletionWriter, FunctionCallWriter, ReplyOptions
from tokenmill.protocol.reasoning import Reasoning, read_reasoning
from tokenmill.protocol.request import ApiRequest
from tokenmill.protocol.sampling import SamplingFields


def read_conversation(body: Body, reasoning: Reasoning) -> Conversation:
    continues = body.flag("continue_final_message")
    messages = [with_function_calls(_without_gaps(message)) for message in body.required("messages", list)]
    if "functions" in body:
        tool_use = read_functions(body)
    else:
        body.refuse({"function_call": ("none", "auto")})
        tool_use = read_chat_tools(body)
    return Conversation(
        as_tool_calls(messages),
        add_generation_prompt=body.flag("add_generation_prompt", not continues),
        continue_final_message=continues,
        add_special_tokens=body.flag("add_special_tokens"),
        template_kwargs=reasoning.template_kwargs,
        tool_use=tool_use,
        reasoning_effort=reasoning.effort,
    )


def _without_gaps(message: Any) -> Any:
    match message:
        case {"content": list(parts)}:
            return message | {"content": [part for part in parts if part is not GAP]}
    return message


def read_chat(body: Body) -> ApiRequest:
    body.screen(CHAT)
    writer = FunctionCallWriter if "functions" in body else ChatWriter
    alternatives = body.take("top_logprobs")
    wants_logprobs = body.flag("logprobs")
    if alternatives and not wants_logprobs:
        raise InvalidRequestError("needs logprobs to be true", "top_logprobs")
    fields = SamplingFields(body, {"prompt": "messages"})
    if wants_logprobs:
        fields.set("logprobs", 0 if alternatives is None else alternatives, "top_logprobs")
    reasoning = read_reasoning(body, fields)
    custom_tools = custom_tool_names(body)
    return _read(body, [read_conversation(body, reasoning)], writer, fields, reasoning, custom_tools)


def read_completion(body: Body) -> ApiRequest:
    prompt = body.take("prompt")
    if prompt is None:
        raise InvalidRequestError("is required", "prompt")
    body.screen(COMPLETIONS)
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        batch = prompt
    else:
        batch = [prompt]
    if not all(isinstance(item, str | list) for item in batch):
        raise InvalidRequestError("should be text, a list of token ids, or a list of either", "prompt")
    add_special_tokens = body.flag("add_special_tokens", True)
    suffix = body.optional("suffix", str) or ""
    prompts: list[Prompt] = [
        RawPrompt(content=item, add_special_tokens=add_special_tokens, suffix=suffix) for item in batch
    ]
    return _read(body, prompts, CompletionWriter, SamplingFields(body, {}), reasoning=None)


def _read_ollama_fields(body: Body, fields: SamplingFields) -> list[str]:
    """Returns the options that the request's own fields override."""
    options = body.section("options")
    for name in SamplingParams.model_fields:
        if name not in fields:
            fields.move(options, name, name)
    if isinstance(body.peek("format"), dict):
        fields.constrain("json", body.take("format"), "format")
    elif body.choice("format", ("json",)):
        fields.constrain("json_object", True, "format")
    return options.unread()


def _read(
    body: Body,
    prompts: list[Prompt],
    writer: type[ChatWriter | CompletionWriter],
    fields: SamplingFields,
    reasoning: Reasoning | None,
    custom_tools: frozenset[str] = frozenset(),
) -> ApiRequest:
    fields.move(body, "max_completion_tokens", "max_tokens")
    fields.move(body, "safety_identifier", "user")
    form = body.section("response_format")
    fields.read_format(form, form.section("json_schema"))
    ignored = _read_ollama_fields(body, fields)
    if reasoning:
        ignored += reasoning.ignored
    params = fields.params(min_max_tokens=0 if writer is CompletionWriter else 1)

    body.refuse({"best_of": (params.n,)})
    stream = body.flag("stream")
    if stream and params.prompt_logprobs is not None:
        raise InvalidRequestError("cannot be streamed", "prompt_logprobs")
    streaming = body.section("stream_options") if stream else Body({})
    options = ReplyOptions(
        logprobs=params.logprobs is not None,
        final_usage=streaming.flag("include_usage"),
        continuous_usage=streaming.flag("continuous_usage_stats"),
        timeline=body.flag("include_timeline"),
        reasoning=reasoning is None or reasoning.is_shown,
        token_ids=params.return_token_ids,
        spells_tokens_as_ids=body.flag("return_tokens_as_token_ids"),
        custom_tools=custom_tools,
    )
    model = body.optional("model", str)
    return ApiRequest(
        model=model,
        prompts=prompts,
        params=params,
        stream=stream,
        ignored=body.unread() + ignored,
        field_names=fields.names,
        writer=partial(writer, options),
    )
