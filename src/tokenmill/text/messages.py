"""Checks chat messages, and gives them the one form that templates are handed."""

from collections.abc import Mapping
from typing import Any

from tokenmill.errors import InvalidRequestError
from tokenmill.text import pictures
from tokenmill.text.pictures import Picture
from tokenmill.text.scanner import Malformed
from tokenmill.text.tools.calls import parse_json

Message = dict[str, Any]

BLIND = "only text is read here. Images need a vision model, under `tokenmill serve` with the media extra"

_ROLES = ("system", "developer", "user", "assistant", "tool")
_UNSUPPORTED = ("function_call", "audio", "prefix", "tools")


def check_messages(messages: object, found: list[Picture] | None = None) -> list[Message]:
    """Pictures are added to `found`, and leave their marks in the text. Without it they are refused."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InvalidRequestError("should be a list of at least one message", "messages")
    return [_message(message, f"messages[{index}]", found) for index, message in enumerate(messages)]


def _message(message: object, field: str, found: list[Picture] | None) -> Message:
    if not isinstance(message, Mapping):
        raise InvalidRequestError("should be an object with a role and content", field)
    role = message.get("role")
    content = message.get("content")
    if role not in _ROLES:
        raise InvalidRequestError(f"should be one of {', '.join(_ROLES)}", f"{field}.role")
    for name in _UNSUPPORTED if role == "assistant" else (*_UNSUPPORTED, "tool_calls"):
        if message.get(name):
            raise InvalidRequestError("is not supported", f"{field}.{name}")
    # Few templates know OpenAI's newer name for the system role, and some would drop the message.
    checked: Message = {"role": "system" if role == "developer" else role}
    if content is None and role != "user":
        content = ""
    checked["content"] = _content(content, f"{field}.content", found)
    for name in ("name", "tool_call_id", "reasoning_content", "reasoning", "refusal"):
        value = message.get(name)
        if value is not None and not isinstance(value, str):
            raise InvalidRequestError("should be text", f"{field}.{name}")
        if value:
            checked["reasoning_content" if name == "reasoning" else name] = value
    refusal = checked.pop("refusal", None)
    if refusal:
        checked["content"] = "\n".join(filter(None, (checked["content"], refusal)))
    calls = message.get("tool_calls")
    if calls:
        if not isinstance(calls, list | tuple):
            raise InvalidRequestError("should be a list", f"{field}.tool_calls")
        checked["tool_calls"] = [_call(call, f"{field}.tool_calls[{index}]") for index, call in enumerate(calls)]
    return checked


def _content(content: object, field: str, found: list[Picture] | None) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise InvalidRequestError("should be text or a list of text parts", field)
    texts = []
    for index, part in enumerate(content):
        match part:
            case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
                texts.append(text)
            case {"type": str(kind)} if kind in pictures.KINDS:
                if found is None:
                    raise InvalidRequestError(BLIND, f"{field}[{index}]", "unsupported_parameter")
                texts.append(pictures.mark(len(found)))
                found.append(pictures.read_picture(part, f"{field}[{index}]"))
            case {"type": "input_audio" | "audio_url" | "audio"}:
                reason = "audio in chat is not supported; transcribe it, and send the text"
                raise InvalidRequestError(reason, f"{field}[{index}]", "unsupported_parameter")
            case _:
                if found is None:
                    kinds = "text, with a text field,"
                else:
                    kinds = "text, image_url and video_url"
                raise InvalidRequestError(f"only parts of type {kinds} are supported", f"{field}[{index}]")
    return pictures.join(texts)


def _call(call: Any, field: str) -> Message:
    match call:
        case {"function": {"name": str(name)} as function} if isinstance(call.get("id"), str | None):
            function = {"name": name, "arguments": _arguments(function.get("arguments"))}
            return {"id": call.get("id") or "", "type": "function", "function": function}
    raise InvalidRequestError("should have an id, and a function with a name and arguments", field)


def _arguments(given: object) -> Mapping[str, Any]:
    """Templates take a mapping. A client may replay a call that went wrong, which must not end its conversation."""
    value = given
    if isinstance(given, str):
        try:
            value = parse_json(given.strip() or "null")
        except Malformed:
            value = given
    if isinstance(value, Mapping):
        return value
    if value is None:
        return {}
    return {"arguments": given}
