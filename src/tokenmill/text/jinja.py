"""Finds a model's chat template, and runs it in a sandbox."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import jinja2
from jinja2 import nodes

from tokenmill.errors import CheckpointError, InvalidRequestError
from tokenmill.json_config import Config
from tokenmill.text.budget import OverBudgetError, SlowRenderError, limited
from tokenmill.text.messages import Message
from tokenmill.text.metering import RenderMeter
from tokenmill.text.pictures import as_parts, mark, numbers_in, with_inline
from tokenmill.text.sandbox import Sandbox
from tokenmill.text.tokenizer import Tokenizer

# Compiling takes time in proportion. The longest real template that we know has 156,000.
_MAX_SOURCE_CHARS = 512 << 10
_PROBE = [{"role": "user", "content": "probe"}]
_ANSWERED_PROBE = [*_PROBE, {"role": "assistant", "content": "probe"}, *_PROBE]
_CALL_PROBE = {"id": "probe0000", "type": "function", "function": {"name": "probe", "arguments": {}}}
_IMAGE_PROBES: dict[str, list[Message]] = {
    "user": [{"role": "user", "content": mark(0)}],
    "assistant": [*_PROBE, {"role": "assistant", "content": mark(0)}, *_PROBE],
    "system": [{"role": "system", "content": mark(0)}, *_PROBE],
    "tool": [
        *_PROBE,
        {"role": "assistant", "content": "", "tool_calls": [_CALL_PROBE]},
        {"role": "tool", "content": mark(0), "tool_call_id": "probe0000", "name": "probe"},
    ],
}


class Template:
    def __init__(
        self,
        folder: Path,
        tokenizer: Tokenizer,
        override: Path | str | None,
        image_token: str = "",
        inline_image: str = "",
    ) -> None:
        self._needs_parts = bool(image_token) and not inline_image
        self._inline_image = inline_image
        self._inline_roles: set[str] = set()
        """Those whose images the template would drop, if it were given them as parts."""
        self._named_tokens = tokenizer.named_tokens
        self.separators: set[str] = set()
        """The texts that it replaces or splits at, such as /no_think."""
        self.replacements: set[tuple[str, str]] = set()
        """Each text that it replaces, and the new one, which is empty if it is not a constant."""
        source, self._place = _find(folder, tokenizer, override, "default")
        self.source = source
        self._plain = self._compile(source, self._place)
        # Some models have a second template, for requests with tools.
        if override:
            self._for_tools = None
        else:
            self._for_tools = self._compile(*_find(folder, tokenizer, None, "tool_use"))
        self._no_tools: list[object] | None = None
        self._needs_thoughts = False
        if not self.probe(_PROBE):
            # A template that was written for tools may loop over them without a test.
            self._no_tools = []
            if not self.probe(_PROBE):
                self._no_tools = None
        if not self.probe(_ANSWERED_PROBE):
            # A template may refuse a past answer that has no thought, which few clients send back.
            self._needs_thoughts = True
            if not self.probe(_ANSWERED_PROBE):
                self._needs_thoughts = False
        if self._needs_parts and self._plain:
            self._check_parts(self._place if override else folder)
        if inline_image:
            for role, messages in _IMAGE_PROBES.items():
                shown = self.probe(messages)
                # A template that refuses images from the system means it. One for text alone fails on any parts.
                is_refused = not shown and role == "system" and "user" not in self._inline_roles
                if shown.count(image_token) != 1 and not is_refused:
                    self._inline_roles.add(role)

    def probe(self, messages: Sequence[Message], tools: Sequence[object] = (), /, **extra: object) -> str:
        """For start-up. Nothing, if the template refuses."""
        try:
            return self.render(messages, messages[-1]["role"] != "assistant", tools, **extra)
        except OverBudgetError as error:
            raise CheckpointError(
                f"{self._place}: for a short conversation, the chat template {error.excess}. "
                "Give another with --chat-template FILE."
            ) from None
        except InvalidRequestError:
            return ""

    def _check_parts(self, place: Path) -> None:
        shown = self.probe(_PROBE)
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
        if self._needs_parts:
            messages = [message | {"content": as_parts(message["content"])} for message in messages]
        elif self._inline_image:
            messages = list(map(self._show_images, messages))
        if self._needs_thoughts:
            messages = [{"reasoning_content": ""} | each if each["role"] == "assistant" else each for each in messages]
        fixed: Mapping[str, object] = {
            "messages": messages,
            "add_generation_prompt": prompt,
            "tools": tools or self._no_tools,
            **self._named_tokens,
        }
        for name in extra.keys() & fixed.keys():
            raise InvalidRequestError(f"cannot set {name}", "chat_template_kwargs")
        variables = {"documents": None, **extra, **fixed}
        try:
            with limited(variables) as budget:
                budget.written_chars = 0
                return template.render(variables)
        except (OverBudgetError, SlowRenderError):
            raise
        except Exception as error:  # A template is the checkpoint's code, and can fail in any way.
            reason = f"the model's chat template refused them: {error!s:.1000}"
            raise InvalidRequestError(reason, "messages") from None

    def _show_images(self, message: Message) -> Message:
        """Text stays text, since a template may write the same words otherwise as parts."""
        if "tool_responses" in message:
            results = [
                result | {"response": with_inline(result["response"], self._inline_image)}
                for result in message["tool_responses"]
            ]
            message = message | {"tool_responses": results}
        content = message.get("content")
        if not isinstance(content, str) or not numbers_in(content):
            return message
        if message["role"] in self._inline_roles:
            return message | {"content": with_inline(content, self._inline_image)}
        return message | {"content": as_parts(content)}

    def _compile(self, source: str | None, place: Path) -> jinja2.Template | None:
        if not source:
            return None
        if len(source) > _MAX_SOURCE_CHARS:
            raise CheckpointError(f"{place}: the chat template has over {_MAX_SOURCE_CHARS:,} characters.")
        sandbox = Sandbox()
        try:
            tree = sandbox.parse(source)
            self.separators.update(_separators(tree))
            self.replacements.update(_replacements(tree))
            RenderMeter().visit(tree)
            tree.set_environment(sandbox)
            return sandbox.from_string(tree)
        except jinja2.TemplateSyntaxError as error:
            raise CheckpointError(f"{place}: line {error.lineno} of the chat template: {error.message}") from None
        except ValueError as error:  # Such as a number with thousands of digits.
            raise CheckpointError(f"{place}: the chat template cannot be read: {error}") from None
        except (RecursionError, SyntaxError, MemoryError):  # The last two are from Python's own compiler.
            raise CheckpointError(f"{place}: the chat template is nested too deeply.") from None


def _separators(tree: nodes.Template) -> Iterator[str]:
    for old, _new in _replacements(tree):
        yield old
    for node in tree.find_all(nodes.Call):
        match node:
            case nodes.Call(node=nodes.Getattr(attr="split"), args=[nodes.Const(value=str(text)), *_]):
                yield text


def _replacements(tree: nodes.Template) -> Iterator[tuple[str, str]]:
    for node in tree.find_all((nodes.Call, nodes.Filter)):
        match node:
            case nodes.Filter(name="replace", args=args) | nodes.Call(node=nodes.Getattr(attr="replace"), args=args):
                match args:
                    case [nodes.Const(value=str(old)), nodes.Const(value=str(new)), *_]:
                        yield old, new
                    case [nodes.Const(value=str(old)), *_]:
                        yield old, ""


def _find(folder: Path, tokenizer: Tokenizer, override: Path | str | None, name: str) -> tuple[str | None, Path]:
    if isinstance(override, str):
        return override, Path("--chat-template")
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
