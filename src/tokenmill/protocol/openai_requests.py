"""Reads OpenAI's chat and completion requests, with vLLM's extensions."""

from functools import partial
from typing import Any

from tokenmill.errors import InvalidRequestError
from tokenmill.params import Conversation, Prompt, RawPrompt, SamplingParams
from tokenmill.protocol.body import Body
from tokenmill.protocol.openai_replies import ChatWriter, CompletionWriter, ReplyOptions
from tokenmill.protocol.request import Request, renamed

# Fields of OpenAI, vLLM, SGLang and llama.cpp that would change the reply, with the values that do not.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "suffix": ("",),
    "bad_words": ([],),
    "documents": ([],),
    "stop_sequences": ([],),
    "logits_processors": ([],),
    **dict.fromkeys(("use_beam_search", "return_token_ids", "return_tokens_as_token_ids"), (False,)),
    **dict.fromkeys(("length_penalty", "typical_p", "repeat_penalty"), (1,)),
    **dict.fromkeys(("mirostat", "top_a", "dry_multiplier", "xtc_probability", "no_repeat_ngram_size"), (0,)),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structural_tag"), ()),
    **dict.fromkeys(("structured_outputs", "json_schema", "grammar", "regex", "ebnf", "allowed_token_ids"), ()),
    **dict.fromkeys(("truncate_prompt_tokens", "prompt_logprobs", "prompt_embeds", "chat_template"), ()),
    **dict.fromkeys(("reasoning_effort", "thinking_token_budget", "verbosity", "audio", "web_search_options"), ()),
    **dict.fromkeys(("n_predict", "max_new_tokens", "max_output_tokens", "lora_path", "kv_transfer_params"), ()),
    **dict.fromkeys(("min_new_tokens", "n_probs"), (0,)),
    **dict.fromkeys(("stop_regex", "logprob_token_ids", "reasoning"), ()),
}


def read_conversation(body: Body) -> Conversation:
    continues = body.flag("continue_final_message")
    return Conversation(
        body.required("messages", list),
        add_generation_prompt=body.flag("add_generation_prompt", not continues),
        continue_final_message=continues,
        add_special_tokens=body.flag("add_special_tokens"),
        template_kwargs=body.optional("chat_template_kwargs", dict) or {},
    )


def read_chat(body: Body) -> Request:
    body.refuse({**UNSUPPORTED, "echo": (False,)})
    conversation = read_conversation(body)
    alternatives = body.take("top_logprobs")
    wants_logprobs = body.flag("logprobs")
    if alternatives and not wants_logprobs:
        raise InvalidRequestError("needs logprobs to be true", "top_logprobs")
    given = {"logprobs": 0 if alternatives is None else alternatives} if wants_logprobs else {}
    return _read(body, [conversation], ChatWriter, given, {"prompt": "messages", "logprobs": "top_logprobs"})


def read_completion(body: Body) -> Request:
    body.refuse({**UNSUPPORTED, "top_logprobs": (0,)})
    prompt = body.take("prompt")
    if prompt is None:
        raise InvalidRequestError("is required", "prompt")
    batch = prompt if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list) else [prompt]
    if not all(isinstance(item, str | list) for item in batch):
        raise InvalidRequestError("should be text, a list of token ids, or a list of either", "prompt")
    add_special_tokens = body.flag("add_special_tokens", True)
    return _read(body, [RawPrompt(item, add_special_tokens) for item in batch], CompletionWriter, {}, {})


def _read(
    body: Body,
    prompts: list[Prompt],
    writer: type[ChatWriter | CompletionWriter],
    given: dict[str, Any],
    field_names: dict[str, str],
) -> Request:
    fields = {name: body.take(name) for name in SamplingParams.model_fields if name in body} | given
    for newer, name in (("max_completion_tokens", "max_tokens"), ("safety_identifier", "user")):
        if newer in body:
            fields[name], field_names[name] = body.take(newer), newer
    try:
        params = SamplingParams(**fields)
        if params.max_tokens == 0 and writer is ChatWriter:
            raise InvalidRequestError("should be at least 1", "max_tokens")
    except InvalidRequestError as error:
        raise renamed(error, field_names) from None

    body.refuse({"best_of": (params.n,)})
    stream = body.flag("stream")
    if "stream_options" in body and not stream:
        raise InvalidRequestError("needs stream to be true", "stream_options")
    streaming = body.section("stream_options")
    options = ReplyOptions(
        logprobs=params.logprobs is not None,
        final_usage=streaming.flag("include_usage"),
        continuous_usage=streaming.flag("continuous_usage_stats"),
        timeline=body.flag("include_timeline"),
    )
    model = body.optional("model", str)
    ignored = body.unread() + streaming.unread()
    return Request(model, prompts, params, stream, ignored, field_names, partial(writer, options))
