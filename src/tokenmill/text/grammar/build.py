"""Writes the one grammar that a request needs, in llguidance's Lark."""

import json
import re
from collections.abc import Callable, Iterator

import llguidance

from tokenmill.errors import InvalidRequestError
from tokenmill.text import gemma, harmony
from tokenmill.text.grammar.gemma_values import GemmaValues
from tokenmill.text.grammar.keywords import keyword_arguments
from tokenmill.text.grammar.loosening import loosened
from tokenmill.text.grammar.members import GiveUp
from tokenmill.text.grammar.rules import AFTER_THOUGHT, AT_START, GrammarSpec, WantedCall, WantedOutput
from tokenmill.text.grammar.schemas import MAX_BLANKS, can_start_with, enforceable, fault_of, refusal, rule
from tokenmill.text.grammar.xml import XmlArguments
from tokenmill.text.schema import Json, Path, spell_path
from tokenmill.text.tools.calls import spell_json
from tokenmill.text.tools.json_calls import heads
from tokenmill.text.tools.keyword_calls import LFM2_HEAD, LFM2_TAGS

_FIELD = "structured_outputs"
# As many as a reply's header names.
_MAX_REPORTED = 32
_BLANKS = rf"[ \t\r\n]{{0,{MAX_BLANKS}}}"
# A guided stretch ends inside a token, which may go on with what usually follows a call.
_OVERHANG = r'[ \t\r\n,;\]<\/"]{0,8}'


def build(wanted: WantedOutput, on_call: Callable[[int | None], None]) -> GrammarSpec:
    """`on_call` is told the index of each call whose schema is about to be compiled, and None after the last."""
    builder = _Builder(wanted, on_call)
    if wanted.answer or wanted.required:
        entries, triggers = builder.whole()
    else:
        entries, triggers = builder.strict_calls()
    start = " | ".join(f"{spell_json(label.decode())} ({body})" for label, body in entries.items())
    source = builder.source(start)
    on_call(None)
    fault = fault_of(source)
    if fault:
        reason = f"cannot be enforced: {fault}"
        raise InvalidRequestError(reason, "tools" if wanted.calls else _FIELD, "unsupported_schema")
    return GrammarSpec(source=source, triggers=triggers, unenforced=list(builder.unenforced)[:_MAX_REPORTED])


def _words(text: str, gap: str) -> str:
    """Tags and punctuation, with `gap` after each."""
    words = re.findall(r"<[^>]*>|\[\w+\]|\S", text)
    return " ".join(f"{spell_json(word)} {gap}" for word in words)


def _as_lark(text: str) -> str:
    lark: str = llguidance.grammar_from("grammar", text)
    # Converted rules become terminals, and one that is greedy would swallow the next. One terminal cannot.
    if lark != text and re.findall(r"(?m)^[a-z]\w*(?=:)", lark) == ["start"]:
        whole = re.sub(r"(?m)^start:", "start: THE_WHOLE\nTHE_WHOLE:", lark)
        if fault_of(whole):
            return lark
        return whole
    return lark


class _Builder:
    def __init__(self, wanted: WantedOutput, on_call: Callable[[int | None], None]) -> None:
        self.unenforced: dict[str, None] = {}
        """An ordered set."""
        self._wanted = wanted
        self._on_call = on_call
        self._rules: dict[str, str] = {}
        self._named_rules: dict[str, str] = {}
        self._others: list[Json] = []

    def source(self, start: str) -> str:
        # Forcing would need the real tokenizer, which the engine's process does not load.
        lines = ['%llguidance {"no_forcing": true}', f"start: {start}", rf"GAP: /[ \t\r\n]{{1,{MAX_BLANKS}}}/"]
        lines += [f"{name}: {body}" for body, name in self._rules.items()]
        lines += [f"{name}: {body}" for name, body in self._named_rules.items()]
        return json.dumps({"grammars": [{"lark_grammar": "\n".join(lines)}, *self._others]})

    def _define(self, body: str, letter: str = "r") -> str:
        """A capital letter makes a terminal."""
        return self._rules.setdefault(body, f"{letter}{len(self._rules)}")

    def whole(self) -> tuple[dict[bytes, str], dict[bytes, bytes]]:
        wanted = self._wanted
        at_start = []
        after_thought = []
        if wanted.body == "harmony":
            either = " | ".join(self._messages())
            return {AT_START: either, AFTER_THOUGHT: either}, {}
        if wanted.answer and not wanted.required:
            answer = self._answer(wanted.answer[0], json.loads(wanted.answer[1]))
            at_start.append(f'" " {answer}' if wanted.first_space else answer)
            if can_start_with(self.source(answer), "\n"):
                gap = r'"\n\n"'
            else:
                gap = r"/\n{1,2}/?"
            after_thought.append(f"{gap} {answer}")
        if wanted.calls:
            # Gemma writes no blanks in its calls.
            blanks = "" if wanted.body == "gemma" else "GAP?"
            first, between, last = (_words(text, blanks) for text in wanted.layout)
            call = self._define(" | ".join(map(self._call, wanted.calls)))
            more = f"({between} {call})*" if wanted.parallel else ""
            calls = self._define(f"{blanks} {first} {call} {more} {last}")
            at_start.append(calls)
            after_thought.append(calls)
        return {AT_START: " | ".join(at_start), AFTER_THOUGHT: " | ".join(after_thought)}, {}

    def _messages(self) -> Iterator[str]:
        """A reply ends at its first call."""
        wanted = self._wanted
        if wanted.answer and not wanted.required:
            answer = self._answer(wanted.answer[0], json.loads(wanted.answer[1]))
            yield answer if wanted.begun else f"{spell_json(harmony.ANSWER)} {answer}"
        for call in wanted.calls:
            yield f"{spell_json(harmony.call_header(call.name))} {self._arguments(call)}"

    def strict_calls(self) -> tuple[dict[bytes, str], dict[bytes, bytes]]:
        entries: dict[bytes, str] = {}
        triggers: dict[bytes, bytes] = {}

        def add(body: str, *texts: str, shared: bytes = b"") -> None:
            """`shared` is the end of the texts that is also the start of the body."""
            label = b"%d:" % len(entries)
            entries[label] = body
            triggers.update(dict.fromkeys((text.encode() for text in texts), label + shared))

        # A later call in a list has no head that prose could not also have, so the whole list is guided.
        if self._wanted.body == "python":
            any_call = self._define(" | ".join(map(self._call, self._wanted.calls)))
            add(f'{any_call} (", " {any_call})* "]" {spell_json(LFM2_TAGS[1])}', LFM2_HEAD)
            return entries, triggers

        for call in self._wanted.calls:
            arguments = self._arguments(call)
            if self._wanted.body == "xml":
                add(f"{arguments} /{_OVERHANG}/", f"<function={call.name}><", shared=b"<")
                continue
            if self._wanted.body == "gemma":
                add(f"{arguments} {spell_json(gemma.CALL_END)}", gemma.call_head(call.name), shared=b"{")
                continue
            if self._wanted.body == "harmony":
                add(f"GAP? {arguments}", *harmony.heads(call.name))
                continue
            mistral = "[TOOL_CALLS]" in self._wanted.layout[0]
            own_id = r'(,[ ]?"id":[ ]?"\w{1,32}")?' * mistral
            add(rf"GAP? {arguments} /{own_id}{_BLANKS}\}}{_OVERHANG}/", *heads(call.name))
            if mistral:
                add(rf'(/CALL_ID\]\w{{1,32}}\[/)? "ARGS]" GAP? {arguments}', f"[TOOL_CALLS]{call.name}[")
        return entries, triggers

    def _call(self, call: WantedCall) -> str:
        body = self._wanted.body
        arguments = self._arguments(call)
        if body == "xml":
            return f"{spell_json(f'<function={call.name}>')} GAP? {arguments} GAP?"
        if body == "gemma":
            return f"{spell_json(gemma.CALL_PREFIX + call.name)} {arguments}"
        if body == "python":
            return f"{spell_json(call.name)} {arguments}"
        if body == "named":
            return f'{spell_json(call.name)} "[ARGS]" GAP? {arguments}'
        words = ("{", '"name"', ":", spell_json(call.name), ",", f'"{body}"', ":")
        return f'{" ".join(f"{spell_json(word)} GAP?" for word in words)} {arguments} GAP? "}}" GAP?'

    def _arguments(self, call: WantedCall) -> str:
        """A strict tool is held to all of its schema or refused. Any other is held to as much as can be enforced."""
        self._on_call(self._wanted.calls.index(call))
        subject = f"strict tool {call.name}"

        def give_up(path: Path, reason: str = "") -> None:
            if call.strict:
                raise refusal(call.field, subject, path, reason)
            self.unenforced[call.field + spell_path(path)] = None

        schema = json.loads(call.schema) | {"type": "object"}
        if schema.get("properties") == {}:
            schema.setdefault("additionalProperties", False)
        if call.strict:
            schema = enforceable(schema, call.field, subject)
        else:
            left_out: list[tuple[str | int, ...]]
            if call.too_complex:
                schema = {}
                left_out = [()]
            else:
                schema, left_out = loosened(schema)
            schema["type"] = "object"
            for path in left_out:
                give_up(path)
        alone = _Builder(self._wanted, self._on_call)
        # If Gemma's own spelling fails, as where an optional property can have no value, JSON still holds the schema.
        if self._wanted.body == "gemma" and not fault_of(alone.source(alone._gemma_arguments(schema))):
            return self._gemma_arguments(schema)
        if self._wanted.body not in ("xml", "python"):
            return self._define(rule(schema))

        fault = fault_of(alone.source(alone._listed_arguments(schema, give_up, call.strict)))
        if fault:
            give_up((), fault)
            schema = {}
        return self._define(self._listed_arguments(schema, give_up, call.strict))

    def _listed_arguments(self, schema: Json, give_up: GiveUp, strict: bool) -> str:
        if self._wanted.body == "python":
            return keyword_arguments(schema, self._define, give_up, strict)
        return XmlArguments(schema, self._define, give_up, strict).body()

    def _gemma_arguments(self, schema: Json) -> str:
        return GemmaValues(schema, self._define, self._named_rules).arguments()

    def _answer(self, kind: str, value: object) -> str:
        field = f"{_FIELD}.{kind}"
        try:
            match kind, value:
                case "json_object", _:
                    return self._define(rule({"type": "object"}))
                case "json", _:
                    schema = json.loads(value) if isinstance(value, str) else value
                    if not isinstance(schema, dict):
                        raise ValueError("a schema should be an object")
                    return self._define(rule(enforceable(schema, field, "the schema")))
                case "choice", list(texts):
                    lark = "start: CHOICE\nCHOICE: " + " | ".join(map(spell_json, texts))
                case "regex", str(pattern):
                    lark = f"start: /{llguidance.regex_to_lark(pattern, 'd')}/"
                case _:
                    lark = _as_lark(str(value))
        except ValueError as error:
            raise InvalidRequestError(f"is not valid: {error!s:.300}", field, "unsupported_schema") from None
        fault = fault_of(json.dumps({"grammars": [{"lark_grammar": lark}]}))
        if fault:
            raise InvalidRequestError(f"cannot be enforced: {fault}", field, "unsupported_schema")
        self._others.append({"name": "answer", "lark_grammar": lark})
        return "@answer"
