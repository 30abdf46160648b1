"""Learns what a chat template can do by rendering probes, so that no name or wording of it matters."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tokenmill.errors import SettingsError
from tokenmill.params import EFFORTS, Effort
from tokenmill.settings import ReasoningParser, ToolParser
from tokenmill.text import gemma, harmony
from tokenmill.text.jinja import Template
from tokenmill.text.messages import Message
from tokenmill.text.reply import ReplyParser, ReplyPart, ReplyShape, Tags
from tokenmill.text.thought_layout import ThoughtLayout, learn_layout
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.text.tools import formats
from tokenmill.text.tools.definitions import make_tool
from tokenmill.text.tools.formats import CallFormat

_THINK = Tags("<think>", "</think>")
_MISTRAL_THINK = Tags("[THINK]", "[/THINK]")
_CHANNELS = Tags(*harmony.THOUGHT)
_GEMMA_CHANNEL = Tags(*gemma.THOUGHT)
_NAMED_TAGS = {
    "qwen3": _THINK,
    "deepseek_r1": _THINK,
    "mistral": _MISTRAL_THINK,
    "gemma4": _GEMMA_CHANNEL,
    "openai_gptoss": _CHANNELS,
    "none": None,
}
_NATIVE = (
    formats.HERMES,
    formats.QWEN3_CODER,
    formats.GRANITE,
    formats.MISTRAL,
    formats.GEMMA4,
    formats.LFM2,
    formats.LLAMA,
)

# Numbers survive whatever a template does to text.
_NOTE, _QUESTION, _ANSWER, _THOUGHT, _VALUE, _RESULT, _PURPOSE = (f"{n}0417{n}" for n in range(1, 8))
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "x"}}, "required": ["key"]}
_TOOL = make_tool({"name": "probe", "description": _PURPOSE, "parameters": _SCHEMA}, "")
_TOOLS = [_TOOL.definition]


@dataclass(frozen=True)
class Dialect:
    system: bool
    """Whether the template shows a leading system message."""
    system_needs_last_user: bool
    """Whether it shows that only in a final user's turn, as Mistral's older ones do."""
    notes: bool
    """Whether it leaves a later one in its place."""
    format: CallFormat
    tools: bool
    """Whether it lists tools itself. If not, a generic prompt does."""
    calls: bool
    preambles: Literal["always", "until_answered", "never"]
    """When it shows the text beside a past call in its place."""
    results: bool
    embeds_results: bool
    """Whether results must be handed to it within the message that has their calls, as for Gemma 4's first ones."""
    parallel: bool
    """Whether it takes several calls in a turn."""
    short_ids: bool
    text_arguments: bool
    thought: Tags | None
    thought_layout: ThoughtLayout
    thought_key: str | None
    """The field of a message from which it shows a past thought."""
    efforts: tuple[Effort, ...]
    """The values of `reasoning_effort` that it takes, if it reads that."""
    unknown_format: bool
    """Whether it has tool calls in a format that cannot be read."""
    any_order: bool = True
    """Whether to hand it turns as they come. It is turned off for a conversation that the template does not show."""


def _say(role: str, content: str = "x") -> Message:
    return {"role": role, "content": content}


def _exchange(count: int = 1, text_arguments: bool = False, id_length: int = 9) -> list[Message]:
    ids = [str(index) * id_length for index in range(count)]
    function = {"name": "probe", "arguments": f'{{"key": "{_VALUE}"}}' if text_arguments else {"key": _VALUE}}
    calls = [{"id": each, "type": "function", "function": function} for each in ids]
    results = [_say("tool", _RESULT) | {"tool_call_id": each} for each in ids]
    return [_say("user", _QUESTION), _say("assistant", "") | {"tool_calls": calls}, *results]


class _Probes:
    def __init__(self, template: Template) -> None:
        self.seen = ""
        self._template = template

    def __call__(self, messages: Sequence[Message], tools: Sequence[object] = (), **extra: object) -> str:
        """Nothing, if the template refuses."""
        text = self._template.probe(messages, tools, **extra)
        self.seen += text
        return text


def learn(template: Template, tokenizer: Tokenizer, tools: ToolParser, thoughts: ReasoningParser) -> Dialect:
    """Also makes control tokens of all the template's markers, even those that are not called special."""
    render = _Probes(template)
    user = _say("user", _QUESTION)
    answered = [user, _say("assistant", _ANSWER)]
    render([*answered, user])
    system = _NOTE in render([_say("system", _NOTE), user])
    # Templates that hoist a note keep it before the answer, and some refuse one after a tool's result.
    noted = render([_say("system"), *answered, _say("system", _NOTE), user])
    notes = system and _NOTE in noted.partition(_ANSWER)[2]

    listing = render([user], _TOOLS)
    text_arguments = _VALUE not in render(_exchange(), _TOOLS)
    called = render(_exchange(1, text_arguments), _TOOLS)
    shows_tools = _PURPOSE in listing
    shows_calls = _VALUE in called
    if shows_calls:
        found = _format_of(called)
    elif shows_tools:
        found = _format_described(listing, tokenizer)
    else:
        found = None
    if harmony.ANSWER in render.seen or tools == "openai" or thoughts == "openai_gptoss":
        if tools not in ("auto", "openai") or thoughts not in ("auto", "openai_gptoss"):
            raise SettingsError(
                "Harmony marks calls, thoughts and answers together, so it takes only "
                "--tool-call-parser openai and --reasoning-parser openai_gptoss."
            )
        found = formats.HARMONY
        thoughts = "openai_gptoss"
    if tools == "auto":
        form = found or formats.GENERIC
    else:
        form = formats.FORMATS[tools]
    if form is formats.MISTRAL and "[ARGS]" not in called and tokenizer.added_id("[ARGS]") is None:
        form = formats.OLD_MISTRAL
    native = shows_tools and form is not formats.GENERIC
    calls = native and shows_calls
    if calls and notes:
        noted = render([*_exchange(1, text_arguments), _say("system", _NOTE)], _TOOLS)
        notes = _NOTE in noted.partition(_RESULT)[2]

    thought_key = None
    for key in ("thinking", "reasoning", "reasoning_content"):
        if _THOUGHT in render([user, _say("assistant", _ANSWER) | {key: _THOUGHT}]):
            thought_key = key
    for switch in (True, False):
        render([user], enable_thinking=switch)
    by_effort = {
        effort: render([user], reasoning_effort=effort)
        for effort in EFFORTS
        if form is not formats.HARMONY or effort in harmony.EFFORTS
    }
    if thoughts == "auto":
        thought = _GEMMA_CHANNEL if found is formats.GEMMA4 else _thought_tags(render.seen, tokenizer)
    else:
        thought = _NAMED_TAGS[thoughts]

    embeds_results = calls and found is formats.GEMMA4 and gemma.RESULT_END not in called
    dialect = Dialect(
        system=system,
        system_needs_last_user=system and _drops_system_after_answer(render),
        notes=notes,
        format=form,
        tools=native,
        calls=calls,
        preambles=_preambles(render, text_arguments, found) if calls else "always",
        results=native and _RESULT in called,
        embeds_results=embeds_results,
        parallel=calls and render(_exchange(2, text_arguments), _TOOLS).count(_VALUE) == 2,
        short_ids=calls and not render(_exchange(1, text_arguments, 30), _TOOLS),
        text_arguments=calls and text_arguments,
        thought=thought,
        thought_layout=learn_layout(render, thought),
        thought_key=thought_key,
        efforts=tuple(effort for effort, text in by_effort.items() if text) if len(set(by_effort.values())) > 1 else (),
        unknown_format=tools == "auto" and not found and (shows_tools or shows_calls),
    )
    tokenizer.protect([*tokenizer.added_tokens_in(render.seen), *form.markers, *(thought.markers if thought else ())])
    return dialect


def _drops_system_after_answer(render: _Probes) -> bool:
    text = render([_say("system", _NOTE), _say("user", _QUESTION), _say("assistant", _ANSWER)])
    return _QUESTION in text and _NOTE not in text


def _preambles(
    render: _Probes, text_arguments: bool, found: CallFormat | None
) -> Literal["always", "until_answered", "never"]:
    # Gemma 4's take it for the answer: they write it after the results and end the turn, which leaves none to reply in.
    if found is formats.GEMMA4:
        return "never"
    question, call, result = _exchange(1, text_arguments)
    exchange = [question, call | {"content": _ANSWER}, result]
    if _ANSWER not in render(exchange, _TOOLS):
        return "never"
    answered = render([*exchange, _say("assistant"), _say("user")], _TOOLS)
    if answered and _ANSWER not in answered:
        return "until_answered"
    return "always"


def _format_of(rendered: str) -> CallFormat | None:
    """The format whose reader gets the probe's call back."""
    turn = rendered.rpartition(_QUESTION)[2]
    for form in _NATIVE:
        starts = [turn.find(opener) for opener in form.openers if opener in turn]
        if not starts or not _is_own_spelling(form, turn):
            continue
        parser = ReplyParser(ReplyShape(format=form, tools={_TOOL.name: _TOOL}))
        events = parser.feed(turn[min(starts) :]) + parser.finish(cut=False)
        parts = [part for part, _ in events]
        if ReplyPart.FINISHED in parts and any(_VALUE in text for part, text in events if part is not ReplyPart.TEXT):
            return form
    return None


def _is_own_spelling(form: CallFormat, turn: str) -> bool:
    """A format's reader also takes its neighbours' spellings."""
    if form.body == "xml":
        return "<parameter=" in turn
    if "<function=" in turn:
        return False
    # With no marker to go by, the key tells Llama's calls from JSON inside another format's markers.
    return form is not formats.LLAMA or '"parameters"' in turn


def _format_described(listing: str, tokenizer: Tokenizer) -> CallFormat | None:
    """For a template that lists tools but leaves past calls to the message's content."""
    for form, word in ((formats.QWEN3_CODER, "<function="), *((form, form.openers[0]) for form in _NATIVE)):
        if word in listing:
            return form
    # LFM2's first templates say nothing of calls.
    if tokenizer.added_id(formats.LFM2.openers[0]) is not None:
        return formats.LFM2
    return None


def _thought_tags(rendered: str, tokenizer: Tokenizer) -> Tags | None:
    known = (_THINK, _MISTRAL_THINK, _GEMMA_CHANNEL)
    shown = [tags for tags in known if tags.opener in rendered or tags.closer in rendered]
    return next(iter(shown or [tags for tags in known if tokenizer.added_id(tags.closer) is not None]), None)
