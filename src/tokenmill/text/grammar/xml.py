"""The grammar of Qwen3-Coder's parameters, in which a string is bare text and any other value is JSON."""

import json

from tokenmill.text.grammar.members import NOTES, Define, GiveUp, list_properties
from tokenmill.text.grammar.schemas import fault_of, pattern_terminal, rule, within
from tokenmill.text.schema import COMBINERS, Json, Path, branches, kinds
from tokenmill.text.tools.calls import spell_json

_END = json.dumps("\n</parameter>\n")
_UNCLOSED = r"/(?s:.*)/ & ~/(?s:.*)<\/parameter>(?s:.*)/"
_ANY_PARAMETER = rf"/<parameter=[^<>\n]+>\n/ ({_UNCLOSED}) {_END}"


class XmlArguments:
    def __init__(self, schema: Json, define: Define, give_up: GiveUp, strict: bool) -> None:
        self._schema = schema
        self._define = define
        self._give_up = give_up
        self._strict = strict

    def body(self) -> str:
        listed = list_properties(self._schema, self._cannot, self._strict)
        parts = []
        for key, value in listed.properties.items():
            if set(key) & set("<>\n"):
                self._cannot((*listed.path, "properties"), f"the name {key!r:.100} cannot be written in a tag")
            else:
                head = spell_json(f"<parameter={key}>\n")
                tail = self._value((*listed.path, "properties", key), value)
                parts.append(f"({head} {tail})" if key in listed.required else f"({head} {tail})?")
        if listed.takes_others:
            parts.append(self._define(_ANY_PARAMETER, "T") + "*")
        return " ".join([*parts, '"</function>"'])

    def _value(self, path: Path, schema: Json) -> str:
        allowed = kinds(schema, self._schema)
        nodes = branches(schema, self._schema)
        limits = [node for node in nodes if node.keys() - {"type", "$ref", *COMBINERS, *NOTES}]
        if allowed and "string" not in allowed:
            return self._define(rule(within(schema, self._schema)), "j") + " " + _END
        # Bare text is read as a number or a list wherever it can be, and would then escape that type's limits.
        if limits and (not allowed or allowed - {"string", "null"}):
            keyword = next((keyword for keyword in (*COMBINERS, "$ref", "enum") if keyword in schema), "type")
            self._cannot((*path, keyword), "a value with limits must be either a string or no string")
            limits = []
        merged = [
            key for node in nodes for key in node.keys() & {"$ref", *COMBINERS} if node in limits or key == "allOf"
        ]
        if merged and len(limits) > 1:
            self._cannot((*path, merged[0]), "a string's limits cannot be merged")
            limits = []
        texts = [self._text(node, path) for node in limits or [{}] if kinds(node, self._schema) != {"null"}]
        null = ['"null"'] * ("null" in allowed)
        return self._define(f"({' | '.join(texts + null)}) {_END}", "T")

    def _text(self, schema: Json, path: Path) -> str:
        if "format" in schema:
            self._cannot((*path, "format"), "a string's format is not checked")
        parts = [_UNCLOSED]
        if "const" in schema or "enum" in schema:
            values = [schema["const"]] if "const" in schema else schema["enum"]
            parts.append(f"({' | '.join(spell_json(v) for v in values if isinstance(v, str))})")
        if "pattern" in schema:
            pattern = pattern_terminal(schema["pattern"])
            fault = fault_of(f"start: {pattern}")
            if fault:
                self._cannot((*path, "pattern"), fault)
            else:
                parts.append(pattern)
        if schema.keys() & {"minLength", "maxLength"}:
            parts.append(f"/(?s:.){{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}/")
        return f"({' & '.join(parts)})"

    def _cannot(self, path: Path, reason: str) -> None:
        self._give_up(path, f"in this model's XML calls, {reason}")
