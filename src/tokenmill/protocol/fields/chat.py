"""The fields of chat, completions and the tokenizer's routes."""

from tokenmill.protocol.fields.common import (
    ALWAYS_CACHED,
    FORMAT,
    PROVIDER_ONLY,
    REASONING,
    SAMPLER,
    SAMPLING,
    context_elsewhere,
)
from tokenmill.protocol.fields.rules import Fate, Shape, each, honoured, left_out, met, refused, spelling_of

_NO_AUDIO = "chat has no audio. Transcribe it, and send the text"
_TOOL_TYPE = honoured(values={"function": honoured(), "custom": honoured("the model sees a function of one text")})

_IMAGE = Shape("`image_url`", {"url": honoured(), "detail": honoured(values=("auto", "low", "high", "original"))})
_PART = Shape(
    "A part of a chat message",
    {
        "type": honoured(
            values={
                **each("text refusal", honoured()),
                **each("input_text output_text", spelling_of("text")),
                **each("image_url video_url", honoured("for a vision model")),
                **each("thinking redacted_thinking", left_out("replay a thought in the message's `reasoning`")),
                **each("input_audio audio_url audio", refused(_NO_AUDIO)),
                "file": refused("send the file's text, or its pages as images"),
            }
        ),
        **each("text refusal", honoured()),
        **each("image_url video_url", honoured(inner=_IMAGE)),
        **each("cache_control prompt_cache_breakpoint", ALWAYS_CACHED),
    },
)
_CALLED_FUNCTION = Shape(
    "A past call's function",
    {"name": honoured(), "arguments": honoured(is_whole=True), "parsed_arguments": met("it repeats `arguments`")},
)
_CALL = Shape(
    "A past call",
    {
        "type": _TOOL_TYPE,
        "id": honoured(),
        "function": honoured(inner=_CALLED_FUNCTION),
        "custom": honoured(inner=Shape("A past call of a custom tool", each("name input", honoured()))),
        "index": met("calls are in order"),
    },
)
_MESSAGE = Shape(
    "A chat message",
    {
        "role": honoured(values=("system", "developer", "user", "assistant", "tool", "function")),
        "content": honoured("only a user's message must have it", inner=_PART),
        **each("name tool_call_id refusal reasoning reasoning_content", honoured()),
        "thinking": spelling_of("reasoning"),
        "tool_calls": honoured(inner=_CALL),
        "function_call": honoured("read as one of `tool_calls`", inner=_CALLED_FUNCTION),
        "cache_control": ALWAYS_CACHED,
        "parsed": met("it repeats `content`"),
        **each("annotations reasoning_details", left_out("the message's text is enough", neutral=([],))),
        "audio": refused(_NO_AUDIO),
        "images": refused("send each as a part of type image_url", neutral=([],)),
        "prefix": refused("set continue_final_message", neutral=(False,)),
        "tools": refused("list them in the request's own tools", neutral=([],)),
    },
)
_FUNCTION = Shape(
    "A function",
    {**each("name description strict", honoured()), "parameters": honoured(is_whole=True)},
    keeps_others=True,
)
_CUSTOM_TOOL = Shape(
    "A custom tool, in chat",
    {
        **each("name description", honoured()),
        "format": honoured("a grammar is shown to the model but not enforced, which is reported", is_whole=True),
    },
)
_TOOL = Shape(
    "A chat tool",
    {
        "type": _TOOL_TYPE,
        "function": honoured(inner=_FUNCTION),
        "custom": honoured(inner=_CUSTOM_TOOL),
        "cache_control": ALWAYS_CACHED,
    },
    keeps_others=True,
)
_ALLOWED_TOOLS = Shape(
    "`allowed_tools`", {"mode": honoured(values=("auto", "required")), "tools": honoured(is_whole=True)}
)
_TOOL_CHOICE = Shape(
    "A chat `tool_choice`",
    {
        "type": honoured(values=("function", "custom", "allowed_tools")),
        "function": honoured(inner=_FUNCTION),
        "custom": honoured(inner=_CUSTOM_TOOL),
        "allowed_tools": honoured(inner=_ALLOWED_TOOLS),
    },
)
_STREAM_OPTIONS = Shape(
    "`stream_options`, in chat and completions",
    {
        **each("include_usage continuous_usage_stats", honoured()),
        "include_obfuscation": left_out("events are not padded", neutral=(False,)),
    },
)

_CONVERSATION = {
    "messages": honoured(inner=_MESSAGE),
    "tools": honoured(inner=_TOOL, neutral=([],)),
    "tool_choice": honoured(
        values={**each("auto none required", honoured()), "any": spelling_of("required")}, inner=_TOOL_CHOICE
    ),
    "functions": honoured("read as `tools`; the reply then has a `function_call`", inner=_FUNCTION, neutral=([],)),
    "function_call": honoured("read as `tool_choice`", values=("auto", "none"), inner=_FUNCTION),
    **each("parallel_tool_calls add_generation_prompt continue_final_message add_special_tokens", honoured()),
}
_CHOICES = {
    **each("n logprobs return_token_ids return_tokens_as_token_ids", honoured()),
    "n_cmpl": spelling_of("n"),
    **each("return_tokens return_prompt_token_ids", spelling_of("return_token_ids", neutral=(False,))),
    "prompt_logprobs": honoured("not in a stream"),
    "best_of": honoured("only if it equals `n`"),
    "max_completion_tokens": honoured("read as `max_tokens`, over which it takes precedence"),
    "max_output_tokens": spelling_of("max_tokens"),
    "response_format": honoured(inner=FORMAT),
    "format": honoured("`json` or a schema, read as `response_format`", neutral=("",), is_whole=True),
    "options": honoured("Ollama's, read as the fields of the same names", inner=Shape("`options`", SAMPLER)),
    "stream_options": honoured("left out if `stream` is not true", inner=_STREAM_OPTIONS),
    "usage": left_out("a stream has its usage with `stream_options.include_usage`"),
    "prediction": left_out("it would only speed the reply up"),
    "prompt_cache_options": left_out("the prefix cache goes by content"),
    **each("metadata store", PROVIDER_ONLY),
    "verbosity": left_out("the model chooses its reply's length", neutral=("medium",)),
    "modalities": refused("replies are text", neutral=(["text"],)),
    **each("audio image_config", refused("replies are text")),
    "web_search_options": refused("the server cannot search, and the answer would seem to come from a search"),
}

CHAT = Shape(
    "Chat",
    {
        **SAMPLING,
        **REASONING,
        **_CONVERSATION,
        "top_logprobs": honoured(),
        **_CHOICES,
        **each("echo suffix", refused("it needs /v1/completions", neutral=(False, ""))),
        **context_elsewhere("messages"),
    },
)

_NEEDS_CHAT = "it needs /v1/chat/completions"
_CHAT_ONLY = {
    **each("tools functions", refused(_NEEDS_CHAT, neutral=([],))),
    **each("tool_choice function_call", refused(_NEEDS_CHAT, neutral=("none", "auto"))),
}
COMPLETIONS = Shape(
    "Completions",
    {
        **SAMPLING,
        **each("prompt suffix echo add_special_tokens", honoured()),
        **_CHOICES,
        **_CHAT_ONLY,
        "top_logprobs": refused("give the number in logprobs", neutral=(0,)),
        **each(
            "reasoning_effort reasoning thinking think enable_thinking chat_template_kwargs include_reasoning",
            left_out("a raw prompt has no chat template, so its own text decides whether the model thinks"),
        ),
        **context_elsewhere("prompt"),
    },
)

TOKENIZE = Shape(
    "Tokenize",
    {
        **{name: rule for name, rule in SAMPLING.items() if rule.fate is Fate.REFUSED},
        **REASONING,
        **_CONVERSATION,
        **each("model prompt suffix return_token_strs cache_salt", honoured()),
        "truncate_prompt_tokens": refused("this route counts the whole prompt"),
        **context_elsewhere("messages", "prompt"),
    },
)
DETOKENIZE = Shape("Detokenize", each("model tokens", honoured()))
