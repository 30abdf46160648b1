"""The fields that are read from backends' replies. All others are skipped, which is most of the cost of decoding."""

from typing import Any

import msgspec
from msgspec import Raw


class TokenDetails(msgspec.Struct, gc=False):
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None
    thinking_tokens: int | None = None


class ReportedUsage(msgspec.Struct, gc=False):
    """Under every API's names."""

    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: TokenDetails | None = None
    completion_tokens_details: TokenDetails | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    input_tokens_details: TokenDetails | None = None
    output_tokens_details: TokenDetails | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None


class ChatFunction(msgspec.Struct, gc=False):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class ChatToolCall(msgspec.Struct, gc=False):
    """Or a piece of one."""

    index: int | None = None
    id: str | None = None
    function: ChatFunction | None = None

    @property
    def name(self) -> str | None:
        if not self.function:
            return None
        return self.function.name

    @property
    def arguments(self) -> str:
        if not self.function or not self.function.arguments:
            return ""
        if isinstance(self.function.arguments, str):
            return self.function.arguments
        return msgspec.json.encode(self.function.arguments).decode()


class ChatDelta(msgspec.Struct, gc=False):
    """Or a whole message."""

    content: str | list[Raw] | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ChatToolCall] | None = None
    function_call: ChatFunction | None = None


class ChatChoice(msgspec.Struct, gc=False):
    index: int = 0
    delta: ChatDelta | None = None
    message: ChatDelta | None = None
    text: str | None = None
    finish_reason: str | None = None
    stop_reason: Any = None
    matched_stop: Any = None
    fills_context: Any = None


class ChatChunk(msgspec.Struct, gc=False):
    """Or a whole reply, of the chat or the completions API."""

    choices: list[ChatChoice] | None = None
    usage: ReportedUsage | None = None
    timeline: Any = None
    error: Any = None
    object: str | None = None


class MessagesBlock(msgspec.Struct, gc=False):
    """Anthropic's content block, or a delta of one or of the message."""

    type: str = ""
    id: str | None = None
    name: str | None = None
    text: str | None = None
    thinking: str | None = None
    input: Raw = Raw(b"{}")
    partial_json: str | None = None
    stop_reason: str | None = None
    stop_sequence: str | None = None


class MessagesEvent(msgspec.Struct, gc=False):
    """Or a whole message."""

    type: str = ""
    index: int = 0
    message: "MessagesEvent | None" = None
    content: list[MessagesBlock] | None = None
    content_block: MessagesBlock | None = None
    delta: MessagesBlock | None = None
    stop_reason: str | None = None
    stop_sequence: str | None = None
    usage: ReportedUsage | None = None
    error: Any = None


class ResponsesItem(msgspec.Struct, gc=False):
    type: str = ""
    name: str | None = None
    status: str | None = None
    arguments: Any = None
    content: Raw = Raw(b"")


class ResponsesEvent(msgspec.Struct, gc=False):
    """Or a whole response."""

    type: str = ""
    id: str | None = None
    status: str | None = None
    sequence_number: int | None = None
    response: "ResponsesEvent | None" = None
    item: ResponsesItem | None = None
    delta: Raw = Raw(b"")
    output: list[ResponsesItem] | None = None
    usage: ReportedUsage | None = None
    error: Any = None
