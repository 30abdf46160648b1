"""Translates Anthropic's content blocks into chat messages."""

from dataclasses import replace

from tokenmill.errors import InvalidRequestError
from tokenmill.params import Effort, ToolUse
from tokenmill.protocol.anthropic_replies import hidden_thought
from tokenmill.protocol.anthropic_tools import read_tool, read_tools
from tokenmill.protocol.body import Body
from tokenmill.protocol.request import UNSEEN, ImageSupport
from tokenmill.protocol.sampling import read_effort
from tokenmill.text.messages import BLIND, Message
from tokenmill.text.pictures import TranslatedImagePart, content_of
from tokenmill.text.tools.calls import spell_json
from tokenmill.text.tools.definitions import choose

# Claude Code starts with this, and varies it. Kept, it would leave no prefix to cache.
_BILLING = "x-anthropic-billing-header:"
_REMINDER = "<system-reminder>"
_SUMMARY = "This is a summary of the conversation so far:"
_CLEAR_AT = ("never", "next_user_message")
_MODES = {"auto": "auto", "any": "required", "tool": "required", "none": "none"}


class Transcript:
    def __init__(self, body: Body, sight: ImageSupport) -> None:
        self._sight = sight
        self.ignored: list[str] = []
        self.messages: list[Message] = []
        self.effort: Effort | None = None
        """The last that a system message has set."""
        self._tools = read_tools(body)
        self._removed: set[str] = set()
        texts = [self._text(block) for block in body.parts("system", "text")]
        if texts and texts[0].startswith(_BILLING):
            texts[0] = texts[0].partition("\n")[2]
        system = "\n\n".join(filter(None, texts))
        if system:
            self.messages.append({"role": "system", "content": system})
        self._num_opening = len(self.messages)
        messages = body.objects("messages")
        last_user = max((index for index, each in enumerate(messages) if each.peek("role") == "user"), default=-1)
        for index, message in enumerate(messages):
            if "content" not in message and message.peek("role") != "system":
                raise InvalidRequestError("is required", message.path("content"))
            role = message.choice("role", ("user", "assistant", "system")) or message.required("role", str)
            blocks = message.parts("content", "text")
            if role == "system" and message.choice("clear_at", _CLEAR_AT) == "next_user_message" and index < last_user:
                # Only its text is withdrawn: a change of tools stays.
                blocks = [block for block in blocks if block.peek("type") != "text"]
            self.effort = read_effort(message.section("output_config"), "effort") or self.effort
            blocks = self._after_compaction(blocks)
            if role == "assistant":
                self._add_assistant(role, blocks)
            elif blocks or role == "user":
                self._add_input(role, blocks)
            self.ignored += message.unread()
        if len(self.messages) == self._num_opening:
            raise InvalidRequestError("should be a list of at least one message with content", "messages")

    def tool_use(self, choice: Body, allows_parallel: bool) -> ToolUse:
        if choice.unread():
            kind = choice.choice("type", tuple(_MODES)) or choice.required("type", str)
        else:
            kind = "auto"
        parallel = allows_parallel and kind != "tool" and not choice.flag("disable_parallel_tool_use")
        names = [tool.name for tool in self._tools if tool.name not in self._removed]
        return choose(self._tools, _MODES[kind], [choice.required("name", str)] if kind == "tool" else names, parallel)

    def _after_compaction(self, blocks: list[Body]) -> list[Body]:
        """Puts a summary in the place of all that came before it. One with no content has failed, and does nothing."""
        rest: list[Body] = []
        for block in blocks:
            if block.peek("type") != "compaction":
                rest.append(block)
                continue
            summary = block.optional("content", str)
            if summary:
                texts = [_SUMMARY, summary, *map(self._text, block.objects("tool_changes"))]
                self.messages[self._num_opening :] = [{"role": "user", "content": "\n".join(texts)}]
                rest.clear()
        return rest

    def _add_input(self, role: str, blocks: list[Body]) -> None:
        results = []
        texts = []
        for block in blocks:
            if block.peek("type") == "tool_result":
                pieces = [self._piece(part, from_tool=True) for part in block.parts("content", "text")]
                status = block.choice("status", ("completed", "failed"))
                if block.flag("is_error") or status == "failed":
                    first: str | TranslatedImagePart = ""
                    if pieces and isinstance(pieces[0], str):
                        first = pieces.pop(0)
                    pieces.insert(0, f"Error: {first}")
                call = block.required("tool_use_id", str)
                results.append({"role": "tool", "content": content_of(pieces), "tool_call_id": call})
            else:
                texts.append(self._piece(block))
        self.messages += results
        # As a user's turn, a reminder would make templates drop the thoughts before it, and the cache with them.
        if results and texts and all(isinstance(text, str) and text.lstrip().startswith(_REMINDER) for text in texts):
            role = "system"
        if texts or not results:
            self.messages.append({"role": role, "content": content_of(texts)})

    def _add_assistant(self, role: str, blocks: list[Body]) -> None:
        if not self.messages or self.messages[-1]["role"] != role:
            self.messages.append({"role": role, "content": "", "reasoning_content": "", "tool_calls": []})
        message = self.messages[-1]
        for block in blocks:
            match block.peek("type"):
                case "thinking":
                    thought = block.optional("thinking", str) or hidden_thought(block.optional("signature", str) or "")
                    message["reasoning_content"] += thought
                case "tool_use":
                    function = {"name": block.required("name", str), "arguments": block.take("input")}
                    message["tool_calls"].append({"id": block.required("id", str), "function": function})
                case _:
                    message["content"] += self._text(block)

    def _piece(self, block: Body, from_tool: bool = False) -> str | TranslatedImagePart:
        if block.peek("type") != "image" or self._sight <= from_tool:
            return self._text(block, from_tool)
        source = block.section("source")
        if (source.choice("type", ("base64", "url")) or source.required("type", str)) == "url":
            return TranslatedImagePart(source.required("url", str), None, source.path("url"))
        url = f"data:{source.optional('media_type', str) or ''};base64,{source.required('data', str)}"
        return TranslatedImagePart(url, None, source.path("data"))

    def _text(self, block: Body, from_tool: bool = False) -> str:
        kind = block.required("type", str)
        match kind:
            case "text":
                return block.required("text", str)
            case "search_result":
                texts = [self._text(part) for part in block.parts("content", "text")]
                return "\n".join([block.required("title", str), block.required("source", str), *texts])
            case "document" if (source := block.section("source")).peek("type") in ("text", "content"):
                texts = [source.optional("data", str) or "", *map(self._text, source.parts("content", "text"))]
                return "\n".join(filter(None, [block.optional("title", str), block.optional("context", str), *texts]))
            case "tool_reference":
                return self._introduce(block.required("tool_name", str))
            case "tool_addition" | "tool_removal":
                return self._change_tools(block.section("tool"), kind == "tool_addition")
            case "image" | "document" if from_tool:
                self.ignored.append(block.path("source"))
                return UNSEEN
        reason = f"a block of type {kind:.50} is not supported here"
        if kind == "image" and not self._sight:
            reason += f": {BLIND}"
        raise InvalidRequestError(reason, block.path("type"), "unsupported_parameter")

    def _change_tools(self, change: Body, adds: bool) -> str:
        if "definition" in change:
            tool = replace(read_tool(change.section("definition")), listed=False)
            name = tool.name
            listed = any(each.name == name and each.listed for each in self._tools)
            if not listed:
                self._tools = [*(each for each in self._tools if each.name != name), tool]
        else:
            name = change.required("name", str)
        if adds:
            self._removed.discard(name)
            return self._introduce(name)
        self._removed.add(name)
        return f"The tool {name} can no longer be called."

    def _introduce(self, name: str) -> str:
        """A deferred tool is described where it is found, so that the prompt's start stays as it is."""
        found = [spell_json(tool.definition) for tool in self._tools if tool.name == name]
        return f"This tool can now be called: {found[0] if found else name}"
