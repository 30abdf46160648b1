"""The fields of Ollama's API."""

from tokenmill.protocol.fields.common import SAMPLER
from tokenmill.protocol.fields.rules import Shape, each, honoured, left_out, met, refused, spelling_of

_OWN_SETTINGS = left_out("the server's own settings decide it")
_OPTIONS = Shape(
    "Ollama's `options`",
    {
        **SAMPLER,
        "num_predict": spelling_of("max_tokens", "0, -1 and -2 set no limit", neutral=(0, -1, -2)),
        "repeat_last_n": left_out("a penalty covers every token, unless this is 0, which turns penalties off"),
        **each("f16_kv logits_all vocab_only embedding_only", _OWN_SETTINGS),
    },
)
_ANY_REQUEST = {
    "model": honoured("`NAME` and `NAME:latest` are the same"),
    "keep_alive": left_out("the model stays loaded"),
    "runner": _OWN_SETTINGS,
}
_GENERATION = {
    **_ANY_REQUEST,
    "stream": honoured("true unless it is set"),
    "format": honoured("`json`, or a JSON Schema", neutral=("",), is_whole=True),
    "options": honoured(inner=_OPTIONS),
    "think": honoured("true, false or an effort"),
    **each("logprobs top_logprobs", honoured()),
    **each("truncate shift", left_out("a prompt that does not fit is refused", neutral=(False,))),
    "_debug_render_only": refused("see a prompt's tokens with /tokenize", neutral=(False,)),
}

_CALLED_FUNCTION = Shape(
    "A past call's function, in Ollama's API",
    {"name": honoured(), "arguments": honoured(is_whole=True), "index": met("calls are in order")},
)
_CALL = Shape(
    "A past call, in Ollama's API",
    {"id": honoured(), "function": honoured(inner=_CALLED_FUNCTION), "type": met("every call is a function's")},
)
_MESSAGE = Shape(
    "An Ollama message",
    {
        **each("role content thinking", honoured()),
        "images": honoured("in Base64, for a vision model", is_whole=True),
        "tool_calls": honoured(inner=_CALL),
        **each("tool_name tool_call_id", honoured("with neither, results answer the calls in order")),
        "name": spelling_of("tool_name"),
    },
)

CHAT = Shape(
    "Ollama's chat",
    {
        **_GENERATION,
        "messages": honoured("the model continues a final message of the assistant's", inner=_MESSAGE),
        "tools": honoured(is_whole=True),
        **each("prompt system", refused("the model would not see it. Put it in messages", neutral=("",))),
    },
)
GENERATE = Shape(
    "Ollama's generate",
    {
        **_GENERATION,
        **each("prompt system raw suffix", honoured()),
        "images": honoured("in Base64, for a vision model", is_whole=True),
        "template": honoured("only `{{ .Prompt }}`, which is the same as `raw`", neutral=("",)),
        "context": refused("it stands for earlier turns. Send those to /api/chat", neutral=([],)),
        **each("messages tools", refused("it needs /api/chat", neutral=([],))),
        **each("width height steps", refused("images are made at /v1/images/generations", neutral=(0,))),
    },
)
_EMBEDDING = {**_ANY_REQUEST, "options": left_out("the server's own settings decide them", neutral=({},))}
EMBED = Shape(
    "Ollama's embed",
    {
        **_EMBEDDING,
        "input": honoured(),
        "dimensions": honoured(neutral=(0,)),
        "truncate": honoured("true unless it is set"),
    },
)
EMBEDDINGS = Shape("Ollama's older embeddings", {**_EMBEDDING, "prompt": honoured("a long one is truncated")})
