"""Converts Ollama's messages into those of OpenAI's chat API."""

from collections import OrderedDict, defaultdict, deque
from typing import Any

import msgspec

from tokenmill.errors import InvalidRequestError
from tokenmill.protocol.body import Body

Json = dict[str, Any]

_ROLES = ("system", "user", "assistant", "tool")
# How each format's first bytes look in Base64. Hosted APIs want the type named.
_IMAGE_TYPES = {"/9j/": "jpeg", "R0lG": "gif", "UklG": "webp"}


def user_content(holder: Body, text: str, place: str, field_names: dict[str, str]) -> str | list[Json]:
    """The text after the holder's images, for the message at `place`. Their names are added to `field_names`."""
    parts: list[Json] = []
    for index, image in enumerate(holder.optional("images", list) or ()):
        field = f"{holder.path('images')}[{index}]"
        if not isinstance(image, str):
            raise InvalidRequestError("should be an image in Base64", field)
        if not image.startswith("data:"):
            image = f"data:image/{_IMAGE_TYPES.get(image[:4], 'png')};base64,{image}"
        parts.append({"type": "image_url", "image_url": {"url": image}})
        field_names[f"{place}.content[{index}]"] = field
        field_names[f"{place}.content[{index}].image_url"] = field
    if not parts:
        return text
    if text:
        parts.append({"type": "text", "text": text})
    return parts


class ChatHistory:
    """Ollama's calls need no ids, so each gets one, and each result is paired with its call."""

    def __init__(self, messages: list[Body]) -> None:
        self.field_names: dict[str, str] = {}
        self._num_calls = 0
        self._unanswered: OrderedDict[str, None] = OrderedDict()
        """The ids of the latest turn's calls that have no result yet."""
        self._ids_by_name: defaultdict[str, deque[str]] = defaultdict(deque)
        self.messages = [self._message(message) for message in messages]
        # A chat window's place for the coming reply. Ollama continues it, so it is no turn of its own.
        if self.messages[-1:] == [{"role": "assistant", "content": ""}]:
            self.messages.pop()

    @property
    def ends_with_a_begun_reply(self) -> bool:
        if not self.messages:
            return False
        last = self.messages[-1]
        return last["role"] == "assistant" and bool(last["content"]) and "tool_calls" not in last

    def _message(self, given: Body) -> Json:
        role = given.required("role", str).lower()
        if role not in _ROLES:
            raise InvalidRequestError(f"should be one of {', '.join(_ROLES)}", given.path("role"))
        text = given.optional("content", str) or ""
        message: Json = {"role": role, "content": user_content(given, text, given.field, self.field_names)}
        thought = given.optional("thinking", str)
        if thought:
            message["reasoning"] = thought
        calls = given.objects("tool_calls")
        if role == "assistant":
            self._unanswered.clear()
            self._ids_by_name.clear()
        if calls:
            message["tool_calls"] = [self._call(call) for call in calls]
        if role == "tool":
            message |= self._pairing(given)
        return message

    def _call(self, given: Body) -> Json:
        function = given.section("function")
        name = function.required("name", str)
        arguments = function.take("arguments") or {}
        if not isinstance(arguments, str):
            arguments = msgspec.json.encode(arguments).decode()
        # By its place, so that the next turn's prompt begins as this one does.
        call_id = given.optional("id", str) or f"call_{self._num_calls}"
        self._num_calls += 1
        self._unanswered[call_id] = None
        self._ids_by_name[name].append(call_id)
        return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}

    def _pairing(self, result: Body) -> Json:
        name = result.optional("tool_name", str)
        call_id = result.optional("tool_call_id", str)
        same_name = self._ids_by_name.get(name or "", deque())
        while same_name and call_id not in self._unanswered:
            call_id = same_name.popleft()
        if not call_id and not name and self._unanswered:
            call_id = next(iter(self._unanswered))
        if not call_id:
            return {"name": name} if name else {}
        self._unanswered.pop(call_id, None)
        return {"tool_call_id": call_id}
