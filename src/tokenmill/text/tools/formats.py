"""The ways in which models write tool calls: how each is spelled, and how it is read."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from tokenmill.text import gemma, harmony
from tokenmill.text.scanner import Malformed, Parsing, Scanner
from tokenmill.text.tools.calls import CALL_TAGS, Calls, Rehearsal, Unguided, spell_json
from tokenmill.text.tools.definitions import NAME
from tokenmill.text.tools.json_calls import read_call, read_calls, read_lone_arguments
from tokenmill.text.tools.keyword_calls import (
    LFM2_HEAD,
    LFM2_TAGS,
    read_gemma_call,
    read_lfm2_calls,
    read_python_calls,
    spell_python_call,
)
from tokenmill.text.tools.xml_calls import read_function

Call = tuple[str, Mapping[str, Any]]

_ID = re.compile(r"\w*")


@dataclass(frozen=True)
class CallFormat:
    name: str
    openers: tuple[str, ...]
    """What a group of calls can start with."""
    markers: tuple[str, ...]
    """Words that a tokenizer may have as special tokens, and that the reader must still see."""
    read: Callable[[Scanner, Calls], Parsing[None]]
    """Reads one group of calls, opener and all."""
    body: Literal["arguments", "parameters", "xml", "named", "harmony", "gemma", "python"]
    """A JSON object with the arguments under this key, XML, or a name and then arguments in one of several ways."""
    first: str
    between: str
    last: str
    bare_opener: str | None = None
    """The opener that is ordinary text, and so counts only at the start of a line."""
    tags: tuple[str, str] = CALL_TAGS
    """What encloses a call, and so shows where a failed one ends."""

    def spell(self, calls: Sequence[Call]) -> str:
        return self.first + self.between.join(self._spell(*call) for call in calls) + self.last

    def _spell(self, name: str, arguments: Mapping[str, Any]) -> str:
        if self.body == "named":
            return f"{name}[ARGS]{spell_json(arguments)}"
        if self.body == "harmony":
            return harmony.call_header(name) + spell_json(arguments)
        if self.body == "gemma":
            return gemma.CALL_PREFIX + name + gemma.spell_value(arguments)
        if self.body == "python":
            return spell_python_call(name, arguments)
        if self.body != "xml":
            return spell_json({"name": name, self.body: arguments})
        values = {key: value if isinstance(value, str) else spell_json(value) for key, value in arguments.items()}
        parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
        return f"<function={name}>\n{parameters}</function>"


def _read_in_tags(scan: Scanner, as_json: Calls, as_xml: Calls) -> Parsing[None]:
    yield from scan.skip("<tool_call>", "<|tool_call|>")
    yield from scan.space()
    is_fenced = yield from scan.take("```json", "```xml", "```\n")
    if is_fenced:
        yield from _check_not_an_example(scan, as_json, as_xml)
    yield from _read_json_or_xml(scan, as_json, as_xml)
    if is_fenced:
        yield from scan.skip("```", once=True)
    yield from scan.skip("</tool_call>")


def _check_not_an_example(scan: Scanner, as_json: Calls, as_xml: Calls) -> Parsing[None]:
    """If prose follows the fence, the marker before it was only mentioned."""
    start = scan.at
    yield from _read_json_or_xml(scan, Rehearsal(as_json), Rehearsal(as_xml))
    yield from scan.skip("```", once=True)
    yield from scan.space()
    if not (yield from scan.ahead(*CALL_TAGS)) and not (yield from scan.is_over()):
        raise Malformed
    scan.at = start


def _read_json_or_xml(scan: Scanner, as_json: Calls, as_xml: Calls) -> Parsing[None]:
    """Qwen's models have learnt both spellings, and each drifts into the other."""
    yield from scan.space()
    if (yield from scan.ahead("<")):
        yield from read_function(scan, as_xml)
        yield from scan.skip("</function>")
    else:
        yield from read_calls(scan, as_json)
        yield from scan.skip("}")


def _read_tagged(scan: Scanner, calls: Calls) -> Parsing[None]:
    yield from _read_in_tags(scan, as_json=calls, as_xml=Unguided(calls))


def _read_xml(scan: Scanner, calls: Calls) -> Parsing[None]:
    yield from _read_in_tags(scan, as_json=Unguided(calls), as_xml=calls)


def _read_gemma(scan: Scanner, calls: Calls) -> Parsing[None]:
    yield from read_gemma_call(scan, calls)
    yield from scan.skip(gemma.CALL_END)


def _read_lfm2(scan: Scanner, calls: Calls) -> Parsing[None]:
    yield from read_lfm2_calls(scan, calls)
    yield from scan.skip(LFM2_TAGS[1])


def _read_llama(scan: Scanner, calls: Calls) -> Parsing[None]:
    """Llama 3 has also learnt to write a call in Python."""
    is_marked = yield from scan.take("<|python_tag|>")
    yield from scan.space()
    if (yield from scan.ahead("{")):
        yield from read_call(scan, calls, bare=not is_marked)
        yield from scan.skip("}")
    elif (yield from scan.ahead("[{")):
        yield from read_calls(scan, calls)
    else:
        yield from read_python_calls(scan, Unguided(calls))
    yield from scan.skip(";")


def _read_mistral(scan: Scanner, calls: Calls) -> Parsing[None]:
    yield from scan.skip("[TOOL_CALLS]")
    yield from scan.space()
    if (yield from scan.ahead("[", "{")):
        yield from read_calls(scan, calls)
        return
    tool = calls.tool((yield from scan.run(NAME)))
    if (yield from scan.take("[CALL_ID]")):
        yield from scan.run(_ID)
    if tool.strict or not (yield from scan.ahead("{", " {")):
        yield from scan.expect("[ARGS]")
    yield from read_lone_arguments(scan, calls, tool)
    yield from scan.skip("}")


_TAG = CALL_TAGS[:1]
_TAGS = CALL_TAGS
_IN_TAGS = ("<tool_call>\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>")
_GRANITE = ("<|tool_call|>",)
_LLAMA = ("<|python_tag|>",)
_MISTRAL = ("[TOOL_CALLS]",)
_MISTRALS = ("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]")

HERMES = CallFormat("hermes", _TAG, _TAGS, _read_tagged, "arguments", *_IN_TAGS)
QWEN3_CODER = CallFormat("qwen3_coder", (*_TAG, "<function="), _TAGS, _read_xml, "xml", *_IN_TAGS)
GRANITE = CallFormat(
    name="granite",
    openers=(*_GRANITE, *_TAG),
    markers=_GRANITE,
    read=_read_tagged,
    body="arguments",
    first="<|tool_call|>[",
    between=", ",
    last="]",
)
MISTRAL = CallFormat(
    name="mistral",
    openers=_MISTRAL,
    markers=_MISTRALS,
    read=_read_mistral,
    body="named",
    first="[TOOL_CALLS]",
    between="[TOOL_CALLS]",
    last="",
)
OLD_MISTRAL = CallFormat(
    name="mistral",
    openers=_MISTRAL,
    markers=_MISTRALS,
    read=_read_mistral,
    body="arguments",
    first="[TOOL_CALLS] [",
    between=", ",
    last="]",
)
LLAMA = CallFormat(
    name="llama3_json",
    openers=(*_LLAMA, "{"),
    markers=_LLAMA,
    read=_read_llama,
    body="parameters",
    first="",
    between="; ",
    last="",
    bare_opener="{",
)
GEMMA4 = CallFormat(
    name="gemma4",
    openers=(gemma.CALL_START, gemma.CALL_PREFIX),
    markers=gemma.CALL_MARKERS,
    read=_read_gemma,
    body="gemma",
    first=gemma.CALL_START,
    between=gemma.CALL_END + gemma.CALL_START,
    last=gemma.CALL_END,
    bare_opener=gemma.CALL_PREFIX,
    tags=(gemma.CALL_START, gemma.CALL_END),
)
LFM2 = CallFormat(
    name="lfm2",
    openers=LFM2_TAGS[:1],
    markers=LFM2_TAGS,
    read=_read_lfm2,
    body="python",
    first=LFM2_HEAD,
    between=", ",
    last=f"]{LFM2_TAGS[1]}",
    tags=LFM2_TAGS,
)
GENERIC = CallFormat(
    name="generic",
    openers=_TAG,
    markers=_TAGS,
    read=_read_tagged,
    body="arguments",
    first="<tool_call>[",
    between=", ",
    last="]</tool_call>",
)
HARMONY = CallFormat(
    name="openai",
    openers=(harmony.CHANNEL,),
    markers=harmony.MARKERS,
    read=harmony.read_call,
    body="harmony",
    first="",
    between="",
    last="",
)

FORMATS = {each.name: each for each in (HERMES, QWEN3_CODER, GRANITE, MISTRAL, LLAMA, GEMMA4, LFM2, HARMONY, GENERIC)}
