"""Turns any kind of prompt into token ids."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from tokenmill.errors import InvalidRequestError, too_long
from tokenmill.params import Conversation, Prompt
from tokenmill.text.template import ChatTemplate
from tokenmill.text.tokenizer import Tokenizer

_ROLES = ("system", "developer", "user", "assistant", "tool")
# Tokenizing takes over a hundred times its text in memory, so longer text is first measured in slices.
_SLICE = 1 << 16


def check_token_ids(tokens: Iterable[object], vocabulary: int, field: str) -> None:
    for token in tokens:
        if type(token) is not int or not 0 <= token < vocabulary:
            raise InvalidRequestError(f"{token!r:.40} is not a token id from 0 to {vocabulary - 1}", field)


class PromptEncoder:
    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate, vocabulary: int, context: int) -> None:
        self._tokenizer = tokenizer
        self._template = template
        self._vocabulary = vocabulary
        self._context = context

    def encode(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, Conversation):
            if isinstance(prompt.messages, list | tuple) and len(prompt.messages) > self._context:
                raise too_long(f"at least {len(prompt.messages)}", self._context)
            armed = self._template.render(_checked(prompt), self._context)
            self._refuse_if_far_too_long(armed, str)
            tokens = self._tokenizer.encode(armed, prompt.add_special_tokens)
        elif isinstance(prompt.content, str):
            self._refuse_if_far_too_long(prompt.content, self._tokenizer.arm)
            tokens = self._tokenizer.encode(self._tokenizer.arm(prompt.content), prompt.add_special_tokens)
        else:
            tokens = list(prompt.content)
        check_token_ids(tokens, self._vocabulary, "prompt")
        return tokens

    def _refuse_if_far_too_long(self, text: str, arm: Callable[[str], str]) -> None:
        least = 0
        for start in range(0, len(text), _SLICE) if len(text) > 4 * _SLICE else ():
            # A cut adds a few tokens at most, so a prompt that is refused here is surely too long.
            least += len(self._tokenizer.encode(arm(text[start : start + _SLICE]))) - 32
            if least > self._context:
                raise too_long(f"at least {least}", self._context)


def _checked(conversation: Conversation) -> Conversation:
    messages = conversation.messages
    if not isinstance(messages, list | tuple) or not messages:
        raise InvalidRequestError("should be a list of at least one message", "messages")
    if conversation.continue_final_message and conversation.add_generation_prompt:
        raise InvalidRequestError("needs add_generation_prompt to be false", "continue_final_message")
    return replace(conversation, messages=[_message(m, f"messages[{i}]") for i, m in enumerate(messages)])


def _message(message: object, field: str) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise InvalidRequestError("should be an object with a role and content", field)
    role = message.get("role")
    if role not in _ROLES:
        raise InvalidRequestError(f"should be one of {', '.join(_ROLES)}", f"{field}.role")
    for name in ("tool_calls", "function_call", "audio", "prefix"):
        if message.get(name):
            raise InvalidRequestError("is not supported", f"{field}.{name}")
    # Few templates know OpenAI's newer name for the system role, and some would drop the message.
    checked = {"role": "system" if role == "developer" else role}
    checked["content"] = _content(message.get("content"), f"{field}.content")
    for name in ("name", "tool_call_id", "reasoning_content"):
        if (value := message.get(name)) is not None:
            if not isinstance(value, str):
                raise InvalidRequestError("should be text", f"{field}.{name}")
            checked[name] = value
    return checked


def _content(content: object, field: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise InvalidRequestError("should be text or a list of text parts", field)
    texts = []
    for index, part in enumerate(content):
        match part:
            case {"type": "text", "text": str(text)}:
                texts.append(text)
            case _:
                raise InvalidRequestError(
                    "only parts of type text, with a text field, are supported", f"{field}[{index}]"
                )
    return "\n".join(texts)
