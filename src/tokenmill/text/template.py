"""Renders a conversation with the model's own chat template."""

import secrets
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenmill.errors import InvalidRequestError
from tokenmill.params import EFFORTS, Conversation, Shown
from tokenmill.settings import ReasoningParser, ToolParser
from tokenmill.text import gemma, harmony
from tokenmill.text.budget import limited
from tokenmill.text.dialect import learn
from tokenmill.text.fitting import Chat, Fitter
from tokenmill.text.jinja import Template
from tokenmill.text.messages import Message, check_messages
from tokenmill.text.pictures import numbers_in
from tokenmill.text.shield import Shield, find_openings
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.text.tools.formats import GEMMA4, HARMONY
from tokenmill.text.tools.listing import ToolLister


class ChatTemplate:
    def __init__(
        self,
        folder: Path,
        tokenizer: Tokenizer,
        override: Path | str | None = None,
        tool_parser: ToolParser = "auto",
        reasoning_parser: ReasoningParser = "auto",
        image_token: str = "",
        inline_image: str = "",
        default_kwargs: Mapping[str, Any] = {},
    ) -> None:
        """`image_token` is what a vision model's template writes for an image.

        `inline_image` stands in a message's text where the template drops images. With none, it must take parts.
        """
        self.image_token = image_token
        self._tokenizer = tokenizer
        self._template = Template(folder, tokenizer, override, image_token, inline_image)
        self.source = self._template.source
        self._tool_parser = tool_parser
        self._default_kwargs = default_kwargs
        self.dialect = learn(self._template, tokenizer, tool_parser, reasoning_parser)
        if self.dialect.format.first:
            self.call_token = tokenizer.added_id(self.dialect.format.openers[0])
        else:
            self.call_token = None
        """The token that every call starts with, if there is one."""
        thought = self.dialect.thought
        spellings = (*self.dialect.format.markers, *(thought.markers if thought else ()))
        self.markers = frozenset(token for token in map(tokenizer.added_id, spellings) if token is not None)
        """The tokens that mark calls and thoughts."""
        ends: tuple[str, ...] = ()
        if self.dialect.format is HARMONY:
            ends = harmony.LAST_TOKENS
        elif self.dialect.format is GEMMA4 or thought == gemma.THOUGHT:
            ends = gemma.LAST_TOKENS
        self.end_tokens = {token for token in (tokenizer.eos_id, *map(tokenizer.added_id, ends)) if token is not None}
        self._openings = find_openings(tokenizer, self._template.replacements)
        self._lister = ToolLister(self._template, self.dialect.format)
        self._fitter = Fitter(self._template, self.dialect)

    def describe(self) -> list[str]:
        if not self._template:
            return ["Chat: the model has no template, so only completions are served"]
        dialect = self.dialect
        if self._tool_parser != "auto":
            why = "set by --tool-call-parser"
            if not dialect.tools:
                why += ", with a generic prompt"
        elif dialect.unknown_format:
            why = "as the template's own format is unknown; expect worse calls, or set --tool-call-parser"
        else:
            if dialect.tools:
                why = "found in the template"
            else:
                why = "as the template has no tools"
        if dialect.thought:
            thoughts = f"between {' and '.join(dialect.thought)}"
        else:
            thoughts = "none"
        return [f"Tool calls: {dialect.format.name}, {why}", f"Reasoning: {thoughts}"]

    def kwargs_for(self, conversation: Conversation) -> dict[str, Any]:
        """The request's variables over the operator's. A request's effort also wins over defaults for thinking."""
        defaults = dict(self._default_kwargs)
        if conversation.reasoning_effort is not None:
            defaults.pop("enable_thinking", None)
            defaults.pop("reasoning_effort", None)
        return defaults | dict(conversation.template_kwargs)

    def render(self, conversation: Conversation, context: int, scope: bytes = b"") -> tuple[str, list[Shown]]:
        """Text for `Tokenizer.encode`, with only the template's own control tokens armed, and its pictures in order."""
        shield = Shield(self._tokenizer, self._openings, context)
        try:
            text, messages = self._render_covered(conversation, shield, scope)
        except RecursionError:
            raise InvalidRequestError("are nested too deeply", "messages", "too_deep") from None
        numbers = []
        if conversation.pictures:
            numbers = [number for each in messages for number in numbers_in(each["content"])]
        pictures = [conversation.pictures[number] for number in numbers]
        if conversation.pictures:
            first, *rest = text.split(self.image_token)
            if not len(rest) == len(pictures) == len(conversation.pictures):
                raise InvalidRequestError("the model's chat template does not show each image once", "messages")
            text = first + "".join(picture.text + after for picture, after in zip(pictures, rest, strict=True))
        return shield.uncover(self._tokenizer.arm(text)), pictures

    def _render_covered(self, conversation: Conversation, shield: Shield, scope: bytes) -> tuple[str, list[Message]]:
        dialect = self.dialect
        use = conversation.tool_use
        if conversation.continue_final_message and conversation.add_generation_prompt:
            raise InvalidRequestError("needs add_generation_prompt to be false", "continue_final_message")
        checked = check_messages(conversation.messages, [] if conversation.pictures else None)
        messages = [self._cover(message, shield) for message in checked]
        variables = self._effort(conversation) | shield.cover(self.kwargs_for(conversation))
        end_mark = ""
        if conversation.continue_final_message:
            if "tool_calls" in messages[-1]:
                reason = "cannot continue a message that has tool calls; send their results, or leave them out"
                raise InvalidRequestError(reason, "continue_final_message")
            end_mark = secrets.token_hex(16)
            messages[-1]["content"] += end_mark
        # Tools that may not be called stay in the prompt, and so in the cache, if a call can be prevented.
        shows_tools = use.allowed or self.call_token is not None
        tools = [tool.definition for tool in use.tools if tool.listed and shows_tools]

        with limited([messages, tools, variables, conversation.answer_format]):
            if dialect.tools:
                fitted = self._lister.fit(tools, scope)
                if fitted is None:
                    dialect = replace(dialect, tools=False)
                else:
                    tools = fitted
            if conversation.now:
                variables["strftime_now"] = conversation.now.strftime
            chat = Chat(
                messages=messages,
                tools=shield.cover(tools),
                variables=variables,
                merge_turns=conversation.merge_turns,
                add_generation_prompt=conversation.add_generation_prompt,
                end_mark=end_mark,
                answer_format=shield.cover(conversation.answer_format),
            )
            return self._fitter.render(chat, dialect)

    def _cover(self, message: Message, shield: Shield) -> Message:
        # Templates look for a thought in the assistant's own text, where some clients leave it.
        # Harmony's does not, and its tags are those that end a message and start another.
        if self.dialect.format is HARMONY:
            tags = None
        else:
            tags = self.dialect.thought
        if tags and message["role"] == "assistant" and "reasoning_content" not in message:
            content = message["content"]
            if content.lstrip().startswith(tags.opener):
                head, closer, answer = content.partition(tags.closer)
                before, opener, thought = head.partition(tags.opener)
                # Text beside a call bypasses Gemma's template, which would have taken the thought out.
                if tags == gemma.THOUGHT and "tool_calls" in message:
                    return dict(shield.cover(message | {"content": answer, "reasoning_content": thought.strip("\n")}))
                content = before + opener + shield.cover(thought) + closer + shield.cover(answer)
                return {**shield.cover(message | {"content": ""}), "content": content}
        return {key: shield.cover(value) for key, value in message.items()}

    def _effort(self, conversation: Conversation) -> dict[str, Any]:
        """A template that reads the effort gets the nearest that it takes."""
        wanted = conversation.reasoning_effort
        if wanted is None:
            return {}
        variables: dict[str, Any] = {"enable_thinking": wanted != "none"}
        taken = [effort for effort in self.dialect.efforts[::-1] if effort != "none" or wanted == "none"]
        if taken:
            variables["reasoning_effort"] = min(
                taken, key=lambda each: abs(EFFORTS.index(each) - EFFORTS.index(wanted))
            )
        return variables
