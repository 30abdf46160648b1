"""Translates the Responses API's input items into chat messages."""

from collections.abc import Sequence
from typing import Any

from tokenmill.errors import InvalidRequestError
from tokenmill.params import Tool
from tokenmill.protocol.body import Body
from tokenmill.protocol.fields.responses import HOSTED_CALLS, PAIRED_CALLS
from tokenmill.protocol.request import UNSEEN, ImageSupport
from tokenmill.protocol.responses_tools import TOOL_SEARCH, Toolbox, flat_name
from tokenmill.text.messages import BLIND, Message
from tokenmill.text.pictures import TranslatedImagePart, content_of
from tokenmill.text.tools.calls import spell_json

NOT_STORED = "nothing is stored here, so send the whole conversation as input"
_NOT_ARGUMENTS = ("id", "status", "caller", "created_by", "fingerprint", "pending_safety_checks")
_ROLES = ("user", "assistant", "system", "developer")


def _arguments(item: Body) -> dict[str, Any]:
    return {name: value for name, value in item.remaining().items() if name not in _NOT_ARGUMENTS}


def _introduce(tools: Sequence[Tool]) -> str:
    return "\n".join(f"This tool can now be called: {spell_json(tool.definition)}" for tool in tools)


class InputItems:
    def __init__(self, body: Body, toolbox: Toolbox, sight: ImageSupport) -> None:
        self._sight = sight
        self._toolbox = toolbox
        self.messages: list[Message] = []
        self.ignored: list[str] = []
        self.reasoning: Body | None = None
        self.format: Body | None = None
        """Like `reasoning`, from the latest item that updates it."""
        instructions = body.optional("instructions", str)
        if instructions:
            self.messages.append({"role": "system", "content": instructions})
        if isinstance(body.peek("input"), str):
            self.messages.append({"role": "user", "content": body.take("input")})
            return
        items = body.objects("input")
        for item in items:
            self._add(item)
        if not items or not self.messages:
            raise InvalidRequestError("should be text or a list with at least one message", "input")

    def _add(self, item: Body) -> None:
        kind = item.optional("type", str)
        if kind is None:
            kind = "item_reference" if "id" in item and "role" not in item else "message"
        match kind:
            case "message":
                self._add_message(item)
            # Codex's, from one of its agents to another.
            case "agent_message":
                self.messages.append({"role": "user", "content": self._content(item, "content")})
            case "reasoning":
                self._add_reasoning(item)
            case "function_call":
                self._add_call(item.required("call_id", str), flat_name(item), item.take("arguments"))
            case "custom_tool_call":
                self._add_call(item.required("call_id", str), flat_name(item), {"input": item.required("input", str)})
            case "function_call_output" | "custom_tool_call_output":
                self._add_result(item.optional("call_id", str), self._content(item, "output", from_tool=True))
            case "additional_tools":
                self._toolbox.add(item.objects("tools"), listed=True)
            case "tool_search_call" if "call_id" in item:
                self._add_call(item.required("call_id", str), TOOL_SEARCH, item.take("arguments"))
            case "tool_search_output":
                self._add_found_tools(item)
            case "configuration_update":
                self._update(item)
            case "current_time_reminder":
                self._add_note(f"The current time is {item.required('current_time', str)}.")
            case _ if kind in PAIRED_CALLS:
                self._add_call(item.required("call_id", str), kind.removesuffix("_call"), _arguments(item))
            case _ if kind in PAIRED_CALLS.values():
                self._add_builtin_result(kind, item)
            case _ if kind in HOSTED_CALLS:
                self._add_hosted_call(kind, item)
            case "tool_search_call":
                self.ignored.append(item.field)
            case _:
                reason = f"an item of type {kind:.50} is not supported"
                if kind == "item_reference":
                    reason += f": {NOT_STORED}"
                raise InvalidRequestError(reason, item.path("type"), "unsupported_parameter")

    def _add_message(self, item: Body) -> None:
        role = item.choice("role", _ROLES) or item.required("role", str)
        if "content" not in item:
            raise InvalidRequestError("is required", item.path("content"))
        if role == "assistant":
            self._turn()["content"] += self._text(item, "content", "")
        else:
            self.messages.append({"role": role, "content": self._content(item, "content")})

    def _add_reasoning(self, item: Body) -> None:
        thought = self._text(item, "content") or self._text(item, "summary")
        if thought:
            self._turn()["reasoning_content"] += thought
        elif "encrypted_content" in item:
            self.ignored.append(item.path("encrypted_content"))

    def _add_call(self, call_id: str, name: str, arguments: object) -> None:
        self._turn()["tool_calls"].append({"id": call_id, "function": {"name": name, "arguments": arguments}})

    def _add_result(self, call_id: str | None, content: object) -> None:
        if call_id is None:
            # Templates have no place for a result that answers no call.
            self.messages.append({"role": "user", "content": content})
        else:
            self.messages.append({"role": "tool", "content": content, "tool_call_id": call_id})

    def _add_note(self, text: str) -> None:
        if text:
            self.messages.append({"role": "system", "content": text})

    def _add_found_tools(self, item: Body) -> None:
        call_id = item.optional("call_id", str)
        # A provider's own search has no call to answer, so what it found goes in the prompt's list.
        found = self._toolbox.add(item.objects("tools"), listed=call_id is None)
        if call_id is not None:
            self._add_result(call_id, _introduce(found) or "No tool was found.")

    def _add_builtin_result(self, kind: str, item: Body) -> None:
        call_id = item.optional("call_id", str) or item.required("id", str)
        output = item.take("output") or item.take("result") or item.take("status") or ""
        if kind in ("computer_call_output", "video_read_call_output"):
            self.ignored.append(item.path("output"))
            output = UNSEEN
        self._add_result(call_id, output if isinstance(output, str) else spell_json(output))

    def _add_hosted_call(self, kind: str, item: Body) -> None:
        """With no output to show, it would only tempt the model to call a tool that it lacks."""
        output = item.take(HOSTED_CALLS[kind])
        if not output:
            self.ignored.append(item.field)
            return
        call_id = item.optional("id", str) or f"call_{len(self.messages)}"
        self._add_call(call_id, kind.removesuffix("_call"), _arguments(item))
        self._add_result(call_id, output if isinstance(output, str) else spell_json(output))

    def _update(self, item: Body) -> None:
        reasoning = item.section("reasoning")
        if "effort" in reasoning:
            self.reasoning = reasoning
        text = item.section("text")
        if "format" in text:
            self.format = text.section("format")
        change = item.section("tools")
        removed = self._toolbox.remove(None if "replace" in change else change.objects("remove"))
        added = self._toolbox.add(change.objects("replace") + change.objects("add"), listed=False)
        kept = {tool.name for tool in added}
        self._add_note("\n".join(f"The tool {name} can no longer be called." for name in removed if name not in kept))
        self._add_note(_introduce(added))

    def _turn(self) -> Message:
        """A thought, a message and calls are items of their own, but one turn."""
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self.messages.append({"role": "assistant", "content": "", "reasoning_content": "", "tool_calls": []})
        return self.messages[-1]

    def _content(self, item: Body, name: str, from_tool: bool = False) -> object:
        pieces: list[str | TranslatedImagePart] = []
        for part in item.parts(name, "input_text"):
            if part.peek("type") == "input_image" and self._sight > from_tool and "file_id" not in part:
                url = part.required("image_url", str)
                detail = part.optional("detail", str)
                pieces.append(TranslatedImagePart(url, detail, part.path("image_url")))
            else:
                pieces.append(self._piece(part, from_tool))
        return content_of(pieces)

    def _text(self, item: Body, name: str, gap: str = "\n") -> str:
        return gap.join(map(self._piece, item.parts(name, "input_text")))

    def _piece(self, part: Body, from_tool: bool = False) -> str:
        kind = part.required("type", str)
        match kind:
            case "input_text" | "output_text" | "reasoning_text" | "summary_text" | "text":
                return part.required("text", str)
            case "refusal":
                return part.required("refusal", str)
        if from_tool:
            self.ignored.append(part.field)
            return UNSEEN
        reason = f"a part of type {kind:.50} is not supported here"
        if kind == "input_image":
            reason += f": {'no files are stored, so send its image_url' if self._sight else BLIND}"
        raise InvalidRequestError(reason, part.path("type"), "unsupported_parameter")
