"""Renders a conversation so that all its text is in the prompt.

The probes at start-up find what a template always leaves out. What it leaves out only of some conversations is found
by checking each prompt, and the conversation is then rendered again in a plainer form.
"""

import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tokenmill.errors import InvalidRequestError
from tokenmill.text import gemma, harmony, pictures
from tokenmill.text.budget import OverBudgetError
from tokenmill.text.coverage import Coverage, Missing
from tokenmill.text.dialect import Dialect
from tokenmill.text.history import arrange, dropped_preambles, tool_prompt, with_embedded_results
from tokenmill.text.jinja import Template
from tokenmill.text.messages import Message
from tokenmill.text.tools.formats import GEMMA4, HARMONY, CallFormat

# Digits survive trimming, case changes and JSON quoting.
_SECRET = str(10**29 + secrets.randbelow(10**29))
_MARK = re.compile(f"{_SECRET}\\d{{18}}")
# A call's name follows its opener within so many characters.
_CALL_HEAD_CHARS = 64

# Each adds to those before it. The first changes only turns that are out of order, so the cached prefix mostly stays.
_FALLBACKS: dict[str, dict[str, Any]] = {
    "order": {"any_order": False, "notes": False},
    "calls": {"calls": False, "results": False},
    "system": {"system": False},
    "tools": {"tools": False},
}


@dataclass(frozen=True)
class Chat:
    """A conversation that has been checked and shielded."""

    messages: list[Message]
    tools: Sequence[Mapping[str, Any]]
    variables: Mapping[str, Any]
    merge_turns: bool
    add_generation_prompt: bool
    end_mark: str
    """Ends the final message, if the reply continues that."""
    answer_format: str = ""


class _DroppedTextError(InvalidRequestError):
    def __init__(self, fallback: str, what: str) -> None:
        reason = (
            f"the model's chat template leaves {what} out of the prompt, in every form that was tried. "
            "Start with another --chat-template, or send a raw prompt"
        )
        super().__init__(reason, "messages")
        self.fallback = fallback


class Fitter:
    def __init__(self, template: Template, dialect: Dialect) -> None:
        self._template = template
        self._coverage = Coverage(template.separators, dialect.thought)

    def render(self, chat: Chat, dialect: Dialect) -> tuple[str, list[Message]]:
        """Also returns the messages as they were arranged."""
        untried = list(_FALLBACKS)
        failed: tuple[list[Message], bool] | None = None
        errors: list[InvalidRequestError] = []
        while True:
            instructions = ""
            if chat.tools and not dialect.tools:
                instructions = tool_prompt(chat.tools, dialect.format, has_answer_format=bool(chat.answer_format))
            messages = arrange(chat.messages, dialect, chat.merge_turns, instructions, chat.answer_format)
            try:
                if (messages, dialect.tools) != failed:
                    return self._render_whole(chat, messages, dialect), messages
            except OverBudgetError:
                raise
            except InvalidRequestError as error:
                errors.append(error)
                failed = (messages, dialect.tools)
            if not untried:
                raise errors[0]
            fallback = untried[0]
            if fallback != "order" and isinstance(errors[-1], _DroppedTextError) and errors[-1].fallback in untried:
                fallback = errors[-1].fallback
            untried.remove(fallback)
            dialect = replace(dialect, **_FALLBACKS[fallback])

    def _render_whole(self, chat: Chat, messages: list[Message], dialect: Dialect) -> str:
        tools = chat.tools if dialect.tools else ()
        prompt = self._render(chat, messages, dialect)
        missing = self._coverage.find_missing(prompt, messages, tools, chat.end_mark)
        if not missing:
            return prompt

        # The template may have cut or changed a text, which it cannot do to a mark that stands for it.
        marked = list(messages)
        hidden: dict[str, str] = {}
        for kind, position, text in missing:
            if kind == "content":
                mark = _new_mark()
                hidden[mark] = text
                before, _, after = marked[position]["content"].rpartition(text)
                marked[position] = marked[position] | {"content": before + mark + after}
        if hidden:
            prompt = self._render(chat, marked, dialect)
            missing = self._coverage.find_missing(prompt, marked, tools, chat.end_mark)
        if missing:
            raise _describe(missing[0], messages)
        return _MARK.sub(lambda match: hidden.get(match[0], match[0]), prompt)

    def _render(self, chat: Chat, messages: list[Message], dialect: Dialect) -> str:
        messages, preambles = _lift_preambles(messages, dialect)
        if dialect.format is HARMONY and dialect.thought_key:
            messages = [_join_thought_and_text(message, dialect.thought_key) for message in messages]
        tools = chat.tools if dialect.tools else ()
        if dialect.embeds_results:
            messages = with_embedded_results(messages)
        prompt = self._template.render(messages, chat.add_generation_prompt, tools, **chat.variables)
        if dialect.embeds_results:
            # The model's turn goes on after a result, while these templates open another without ending it.
            prompt = prompt.replace(gemma.RESULT_END + gemma.MODEL_TURN, gemma.RESULT_END)
        if preambles:
            prompt = _insert_preambles(prompt, preambles, dialect.format)
        if chat.end_mark:
            prompt, found, _ = prompt.partition(chat.end_mark)
            if not found:
                raise InvalidRequestError("the chat template drops the final message", "continue_final_message")
        return prompt


def _new_mark() -> str:
    return f"{_SECRET}{secrets.randbelow(10**18):018}"


def _describe(missing: Missing, messages: list[Message]) -> _DroppedTextError:
    if missing.kind == "tool":
        return _DroppedTextError("tools", "a tool")
    if missing.kind == "call":
        return _DroppedTextError("calls", "a past tool call")
    role = messages[missing.position]["role"]
    return _DroppedTextError("system" if role == "system" else "calls", f"the text of a message with the role {role}")


def _lift_preambles(messages: list[Message], dialect: Dialect) -> tuple[list[Message], dict[str, str]]:
    """Takes out text beside a call that the template would drop, and marks that call's name in its place.

    As a turn of its own, such text would teach the model to end its turn when it has only announced a call.
    """
    lifted = list(messages)
    preambles: dict[str, str] = {}
    for position in dropped_preambles(messages, dialect):
        message = messages[position]
        if pictures.numbers_in(message["content"]):
            continue
        mark = _new_mark()
        preambles[mark] = message["content"] if dialect.format is GEMMA4 else message["content"].strip()
        first, *others = message["tool_calls"]
        function = first["function"] | {"name": mark + first["function"]["name"]}
        lifted[position] = message | {"content": "", "tool_calls": [first | {"function": function}, *others]}
    return lifted, preambles


def _join_thought_and_text(message: Message, thought_key: str) -> Message:
    """Beside a call, Harmony's template takes a thought or a text, and shows either as a thought."""
    if "tool_calls" not in message or not message["content"] or not message.get(thought_key):
        return message
    joined = message.copy()
    joined["content"] = joined.pop(thought_key) + "\n\n" + message["content"]
    return joined


def _insert_preambles(prompt: str, preambles: dict[str, str], form: CallFormat) -> str:
    """Puts each text just before its call, where the model wrote it."""
    openers = (harmony.START,) if form is HARMONY else form.openers
    pieces = []
    done = 0
    for match in _MARK.finditer(prompt):
        head = prompt[done : match.start()]
        done = match.end()
        if match[0] not in preambles:
            pieces.append(head + match[0])
            continue
        text = preambles[match[0]]
        # A template may name the tool again in its result.
        preambles[match[0]] = ""
        starts = [head.rfind(opener, max(0, len(head) - _CALL_HEAD_CHARS)) for opener in openers]
        start = next((start for start in starts if start >= 0), None)
        if text and start is not None:
            head = head[:start] + _spell_preamble(text, form) + head[start:]
        pieces.append(head)
    return "".join(pieces) + prompt[done:]


def _spell_preamble(text: str, form: CallFormat) -> str:
    if form is HARMONY:
        return f"{harmony.START}assistant{harmony.CHANNEL}commentary{harmony.MESSAGE}{text}{harmony.END}"
    if form is GEMMA4:
        return text
    return text + "\n"
