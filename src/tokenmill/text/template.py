"""Renders a conversation with the model's own chat template, in a sandbox."""

import contextlib
import json
import re
import secrets
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tokenmill.errors import CheckpointError, InvalidRequestError, too_long
from tokenmill.params import Conversation
from tokenmill.text.tokenizer import Tokenizer


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012  (Jinja's own declaration)

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _environment() -> jinja2.Environment:
    """The dialect that transformers gives templates."""
    extensions = [_GenerationTag, jinja2.ext.LoopControlExtension]
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment


class _Shield:
    """Hides what could spell a control token in the caller's text while the template runs."""

    def __init__(self, tokenizer: Tokenizer, openings: re.Pattern[str], context: int) -> None:
        self._control = tokenizer.control_pattern
        self._openings = openings
        self._context = context
        self._hidden: list[str] = []
        # Digits survive trimming, case changes and JSON quoting.
        self._mark = str(10**29 + secrets.randbelow(10**29))

    def _hide(self, match: re.Match[str]) -> str:
        self._hidden.append(match[0])
        if len(self._hidden) > self._context:
            raise too_long(f"at least {len(self._hidden)}", self._context)
        return f"{self._mark}{len(self._hidden) - 1}{self._mark}"

    def cover(self, value: Any) -> Any:
        if isinstance(value, str):
            value = self._control.sub(self._hide, value)
            # An unfinished token at the end could be completed by the message that the template puts next.
            end = len(value.rstrip())
            if match := self._openings.search(value, max(0, end - 64), end):
                return value[: match.start()] + self._hide(match) + value[end:]
            return value
        if isinstance(value, Mapping):
            return {self.cover(key): self.cover(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.cover(item) for item in value]
        return value

    def uncover(self, text: str) -> str:
        return re.sub(f"{self._mark}(\\d+?){self._mark}", lambda match: self._hidden[int(match[1])], text)


class ChatTemplate:
    def __init__(self, folder: Path, tokenizer: Tokenizer, override: Path | None = None) -> None:
        self._tokenizer = tokenizer
        source, place = _find_template(folder, tokenizer, override)
        try:
            self._template = _environment().from_string(source) if source else None
        except jinja2.TemplateSyntaxError as error:
            raise CheckpointError(f"{place}: line {error.lineno} of the chat template: {error.message}") from None
        # Whatever marks a turn is a control token, even where the tokenizer does not call it special.
        for roles in (("user", "assistant", "user"), ("system", "user")):
            with contextlib.suppress(InvalidRequestError):
                probe = self._render([{"role": role, "content": "x"} for role in roles], False, {})
                tokenizer.protect(tokenizer.added_tokens_in(probe))
        self._dropped_roles = [role for role in ("system", "tool") if self._drops(role)]
        openings = {word[:n] for word in tokenizer.control_spellings for n in range(1, min(len(word), 64))}
        self._openings = re.compile(f"(?:{'|'.join(map(re.escape, openings)) or '(?!)'})\\Z")

    def _drops(self, role: str) -> bool:
        """Whether the template leaves out this role's text with no complaint."""
        roles = ("system", "user") if role == "system" else ("user", "assistant", role)
        messages = [{"role": each, "content": "1234567" if each == role else "x"} for each in roles]
        try:
            return "1234567" not in self._render(messages, True, {})
        except InvalidRequestError:
            return False

    def _render(self, messages: object, add_generation_prompt: bool, extra: Mapping[str, Any]) -> str:
        if self._template is None:
            reason = "this model has no chat template; use a raw prompt, or start with --chat-template FILE"
            raise InvalidRequestError(reason, "messages")
        fixed = {"messages": messages, "add_generation_prompt": add_generation_prompt, "tools": None}
        fixed |= self._tokenizer.named_tokens
        for name in extra.keys() & fixed.keys():
            raise InvalidRequestError(f"cannot set {name}", "chat_template_kwargs")
        try:
            return self._template.render({"documents": None, **extra, **fixed})
        except Exception as error:  # A template is the checkpoint's code, and can fail in any way.
            raise InvalidRequestError(f"the model's chat template refused them: {error}", "messages") from None

    def render(self, conversation: Conversation, context: int) -> str:
        """Text for `Tokenizer.encode`, in which only the template's own control tokens are armed."""
        for index, message in enumerate(conversation.messages):
            if message["role"] in self._dropped_roles:
                reason = f"the model's chat template would drop a {message['role']} message"
                raise InvalidRequestError(reason, f"messages[{index}].role")
        shield = _Shield(self._tokenizer, self._openings, context)
        messages = shield.cover(conversation.messages)
        end_mark = secrets.token_hex(16)
        if conversation.continue_final_message:
            messages[-1]["content"] = messages[-1].get("content", "") + end_mark
        text = self._render(messages, conversation.add_generation_prompt, shield.cover(conversation.template_kwargs))
        if conversation.continue_final_message:
            text, found, _ = text.partition(end_mark)
            if not found:
                raise InvalidRequestError("the chat template drops the final message", "continue_final_message")
        return shield.uncover(self._tokenizer.arm(text))


def _find_template(folder: Path, tokenizer: Tokenizer, override: Path | None) -> tuple[str | None, Path]:
    path = override or folder / "chat_template.jinja"
    if override or path.exists():
        try:
            return path.read_text(encoding="utf-8-sig"), path
        except (OSError, UnicodeError) as error:
            raise CheckpointError(f"Cannot read the chat template {path}: {error}.") from None
    source = tokenizer.config.values.get("chat_template")
    if isinstance(source, list):
        named = [entry for entry in source if isinstance(entry, dict) and entry.get("name") == "default"]
        source = named[0].get("template") if named else None
    if not isinstance(source, str | None):
        raise tokenizer.config.fault("chat_template", "should be text")
    return source, folder / "tokenizer_config.json"
