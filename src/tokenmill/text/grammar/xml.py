"""The grammar of Qwen3-Coder's parameters, in which a string is bare text and any other value is JSON."""

import json
from collections.abc import Callable

import llguidance

from tokenmill.errors import InvalidRequestError
from tokenmill.text.grammar.schemas import refusal, rule, within
from tokenmill.text.schema import COMBINERS, DEFINITIONS, Json, Path, branches, kinds, resolve
from tokenmill.text.tools.calls import spell_json

Define = Callable[[str, str], str]
"""Takes a rule's body and the first letter of its name, and returns the name."""

_END = json.dumps("\n</parameter>\n")
_UNCLOSED = r"/(?s:.*)/ & ~/(?s:.*)<\/parameter>(?s:.*)/"
ANY_PARAMETER = rf"/<parameter=[^<>\n]+>\n/ ({_UNCLOSED}) {_END}"
_NOTES = ("title", "description", "default", "examples", "nullable", "$schema", *DEFINITIONS)
_OF_OBJECTS = (*COMBINERS, "$ref", "enum", "const", "minProperties", "maxProperties", "patternProperties")


class XmlArguments:
    def __init__(self, schema: Json, field: str, subject: str, define: Define) -> None:
        self._schema = schema
        self._field = field
        self._subject = subject
        self._define = define

    def body(self) -> str:
        schema = self._schema
        # A recursive model's root is only a reference.
        if schema.keys() <= {"$ref", "type", *_NOTES} and (target := resolve(schema, schema)):
            schema = target[1]
        for keyword in schema.keys() & _OF_OBJECTS:
            raise self._refusal((keyword,), "arguments must be a plain list of properties")
        required = schema.get("required", [])
        properties = schema.get("properties", {})
        parts = []
        for key in [*properties, *(key for key in required if key not in properties)]:
            value = properties.get(key, schema.get("additionalProperties", True))
            if set(key) & set("<>\n"):
                raise self._refusal(("properties",), f"the name {key!r:.100} cannot be written in a tag")
            if value is not False:
                head = spell_json(f"<parameter={key}>\n")
                parts.append(
                    f"({head} {self._value(key, {} if value is True else value)}){'' if key in required else '?'}"
                )
        return " ".join([*parts, '"</function>"'])

    def _value(self, key: str, schema: Json) -> str:
        allowed, path = kinds(schema, self._schema), ("properties", key)
        nodes = branches(schema, self._schema)
        limits = [node for node in nodes if node.keys() - {"type", "$ref", *COMBINERS, *_NOTES}]
        if allowed and "string" not in allowed:
            return self._define(rule(within(schema, self._schema)), "j") + " " + _END
        # Bare text is read as a number or a list wherever it can be, and would then escape that type's limits.
        if limits and (not allowed or allowed - {"string", "null"}):
            keyword = next((keyword for keyword in (*COMBINERS, "$ref", "enum") if keyword in schema), "type")
            raise self._refusal((*path, keyword), "a value with limits must be either a string or no string")
        merged = [
            key for node in nodes for key in node.keys() & {"$ref", *COMBINERS} if node in limits or key == "allOf"
        ]
        if merged and len(limits) > 1:
            raise self._refusal((*path, merged[0]), "a string's limits cannot be merged")
        texts = [self._text(node, path) for node in limits or [{}] if kinds(node, self._schema) != {"null"}]
        null = ['"null"'] * ("null" in allowed)
        return self._define(f"({' | '.join(texts + null)}) {_END}", "T")

    def _text(self, schema: Json, path: Path) -> str:
        if "format" in schema:
            raise self._refusal((*path, "format"), "a string's format is not checked")
        parts = [_UNCLOSED]
        if "const" in schema or "enum" in schema:
            values = [schema["const"]] if "const" in schema else schema["enum"]
            parts.append(f"({' | '.join(spell_json(v) for v in values if isinstance(v, str))})")
        if "pattern" in schema:
            parts.append(f"/{llguidance.regex_to_lark(_unanchored(schema['pattern']), 'dw')}/")
        if schema.keys() & {"minLength", "maxLength"}:
            parts.append(f"/(?s:.){{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}/")
        return f"({' & '.join(parts)})"

    def _refusal(self, path: Path, reason: str) -> InvalidRequestError:
        return refusal(self._field, self._subject, path, f"in this model's XML calls, {reason}")


def _unanchored(pattern: str) -> str:
    """A schema's pattern may match anywhere, while a grammar's must match the whole."""
    starts, ends = pattern.startswith("^"), pattern.endswith("$") and not pattern.endswith("\\$")
    return f"{'' if starts else '(?s:.*)'}(?:{pattern[starts : len(pattern) - ends]}){'' if ends else '(?s:.*)'}"
