"""Checks replies against the official SDKs' types, which the SDKs themselves build without checking."""

import json
from functools import cache

from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from anthropic.types.beta import BetaMessage, BetaRawMessageStreamEvent
from openai.types import Completion, ErrorObject
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from pydantic import TypeAdapter

from support.servers import CHAT, COMPLETIONS, MESSAGES

_adapter = cache(TypeAdapter)


def check(sdk_type, value):
    """With no coercion: a missing field, a null, or a number given as text fails."""
    return _adapter(sdk_type).validate_json(json.dumps(value), strict=True)


def _check_completion(body, is_chunk):
    """The SDK's type has no place for two nulls that OpenAI itself sends: an open choice's finish reason, and the
    log probability of an echoed prompt's first token.
    """
    for choice in body["choices"]:
        if is_chunk and choice["finish_reason"] is None:
            choice["finish_reason"] = "stop"
        for name in ("token_logprobs", "top_logprobs") if choice["logprobs"] else ():
            if choice["logprobs"][name][:1] == [None]:
                del choice["logprobs"][name][0]
    check(Completion, body)


def check_error(path, body):
    if path.startswith(MESSAGES):
        check(ErrorResponse, body)
    else:
        check(ErrorObject, body["error"])


def check_generated(path, reply):
    """A reply of chat, completions or Messages: whole, streamed or an error."""
    events = reply.events
    for body in events or [reply.json]:
        if "error" in body:
            check_error(path, body)
        elif path == CHAT:
            check(ChatCompletionChunk if events else ChatCompletion, body)
        elif path == COMPLETIONS:
            _check_completion(body, bool(events))
        elif body != {"type": "ping"}:
            check(RawMessageStreamEvent if events else Message, body)
            check(BetaRawMessageStreamEvent if events else BetaMessage, body)
