"""Finds a model's chat template, and runs it in a sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from tokenmill.errors import CheckpointError, InvalidRequestError
from tokenmill.sizing.config import Config
from tokenmill.text.messages import Message
from tokenmill.text.pictures import as_parts
from tokenmill.text.tokenizer import Tokenizer


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012  (Jinja's own declaration)

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Sandbox(ImmutableSandboxedEnvironment):
    """The same rules, with short cuts for what a template does thousands of times in a long history."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute in obj and not hasattr(dict, attribute):
            return obj[attribute]
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if type(obj) in (str, LoopContext, Namespace):
            return not attr.startswith("_")
        return super().is_safe_attribute(obj, attr, value)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _environment() -> jinja2.Environment:
    """The dialect that transformers gives templates."""
    extensions = [_GenerationTag, jinja2.ext.LoopControlExtension]
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment


class Template:
    def __init__(self, folder: Path, tokenizer: Tokenizer, override: Path | None, takes_parts: bool = False) -> None:
        self._takes_parts = takes_parts
        self._named_tokens = tokenizer.named_tokens
        self._plain = _compile(*_find(folder, tokenizer, override, "default"))
        # Some models have a second template, for requests with tools.
        self._for_tools = None if override else _compile(*_find(folder, tokenizer, None, "tool_use"))
        if takes_parts and self._plain:
            self._check_parts(override or folder)

    def _check_parts(self, place: Path) -> None:
        try:
            shown = self.render([{"role": "user", "content": "probe"}], True)
        except InvalidRequestError:
            shown = ""
        if "probe" not in shown or "'probe'" in shown:
            raise CheckpointError(f"{place}: a vision model's chat template must take content as a list of parts.")

    def __bool__(self) -> bool:
        return self._plain is not None

    def render(
        self, messages: Sequence[Message], prompt: bool, tools: Sequence[object] = (), /, **extra: object
    ) -> str:
        """`prompt` is whether to open the assistant's turn."""
        template = (self._for_tools if tools else None) or self._plain
        if template is None:
            reason = "this model has no chat template; use a raw prompt, or start with --chat-template FILE"
            raise InvalidRequestError(reason, "messages")
        if self._takes_parts:
            messages = [message | {"content": as_parts(message["content"])} for message in messages]
        fixed: Mapping[str, object] = {
            "messages": messages,
            "add_generation_prompt": prompt,
            "tools": tools or None,
            **self._named_tokens,
        }
        for name in extra.keys() & fixed.keys():
            raise InvalidRequestError(f"cannot set {name}", "chat_template_kwargs")
        try:
            return template.render({"documents": None, **extra, **fixed})
        except Exception as error:  # A template is the checkpoint's code, and can fail in any way.
            raise InvalidRequestError(f"the model's chat template refused them: {error}", "messages") from None


def _compile(source: str | None, place: Path) -> jinja2.Template | None:
    try:
        return _environment().from_string(source) if source else None
    except jinja2.TemplateSyntaxError as error:
        raise CheckpointError(f"{place}: line {error.lineno} of the chat template: {error.message}") from None
    except (RecursionError, SyntaxError, MemoryError):  # The last two are from Python's own compiler.
        raise CheckpointError(f"{place}: the chat template is nested too deeply.") from None


def _find(folder: Path, tokenizer: Tokenizer, override: Path | None, name: str) -> tuple[str | None, Path]:
    main = folder / "chat_template.jinja"
    path = override or (main if name == "default" else folder / "additional_chat_templates" / f"{name}.jinja")
    if override or path.exists():
        try:
            return path.read_text(encoding="utf-8-sig"), path
        except (OSError, UnicodeError) as error:
            raise CheckpointError(f"Cannot read the chat template {path}: {error}.") from None
    # A vision model's processor may have a template of its own.
    config = Config.read(folder / "chat_template.json", required=False).over(tokenizer.config.values)
    source = None if main.exists() else config.values.get("chat_template")
    if isinstance(source, list):
        named = [entry for entry in source if isinstance(entry, dict) and entry.get("name") == name]
        source = named[0].get("template") if named else None
    elif name != "default":
        source = None
    if not isinstance(source, str | None):
        raise tokenizer.config.fault("chat_template", "should be text")
    return source, folder / "tokenizer_config.json" if folder.is_dir() else folder
