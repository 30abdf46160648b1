"""Finds a form of each tool in which the chat template shows all its fields, types and descriptions.

A form is judged by rendering it alone, and counting its words in what the template writes.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tokenmill.errors import InvalidRequestError
from tokenmill.text import harmony
from tokenmill.text.budget import OverBudgetError
from tokenmill.text.jinja import Template
from tokenmill.text.memo import Memo
from tokenmill.text.schema import DEFINITIONS, Json
from tokenmill.text.tools import schemas
from tokenmill.text.tools.calls import spell_json
from tokenmill.text.tools.formats import HARMONY, CallFormat

_MEMO_BYTES = 4 << 20
_AS_SENT = b"as sent"
_QUESTION = [{"role": "user", "content": "904179"}]
_FIELD_DESCRIPTION = "904177"
_EMPTY_SCHEMA = {"type": "object", "properties": {}}
_EMPTY_TOOL = {"type": "function", "function": {"name": "_904178", "description": "", "parameters": _EMPTY_SCHEMA}}

_WORD = re.compile(r"\w+|\[\]")
_ESCAPE = re.compile(r"\\+(?:u([0-9a-f]{4})|[nrtbf])?")
# Templates name types as TypeScript or Python does.
_TYPE_NAMES = {
    **dict.fromkeys(("integer", "int", "float"), "number"),
    **dict.fromkeys(("list", "[]"), "array"),
    "str": "string",
    "bool": "boolean",
    "dict": "object",
    "none": "null",
}
_NAMED_SCHEMAS = ("properties", "patternProperties", *DEFINITIONS)
_VALUES = ("const", "default", "enum", "examples")
_UNSHOWN = ("$schema", "$id", "$comment", "required", "discriminator")
_PLAIN = frozenset(("type", "description"))


class ToolLister:
    def __init__(self, template: Template, form: CallFormat) -> None:
        self._template = template
        self._is_harmony = form is HARMONY
        self._forms = Memo(_MEMO_BYTES)

    def fit(self, tools: Sequence[Mapping[str, Any]], scope: bytes) -> list[Mapping[str, Any]] | None:
        """None if the template cannot show one of them in any form."""
        fitted = []
        boilerplate: Counter[str] | None = None
        for tool in tools:
            try:
                key = Memo.key(scope, json.dumps(tool).encode())
            except TypeError as error:
                raise InvalidRequestError(f"should be JSON: {error}", "tools") from None
            known = self._forms.get(key)
            if known is None:
                boilerplate = boilerplate or _words(self._render(_EMPTY_TOOL))
                found = self._find_form(tool, boilerplate)
                known = _AS_SENT if found is tool else json.dumps(found).encode()
                self._forms.put(key, known)
            form = tool if known == _AS_SENT else json.loads(known)
            if form is None:
                return None
            fitted.append(form)
        if self._is_harmony:
            fitted = harmony.renderable(fitted)
        return fitted

    def _find_form(self, tool: Mapping[str, Any], boilerplate: Counter[str]) -> Mapping[str, Any] | None:
        def missing_words(form: Mapping[str, Any], wanted: Json | None = None) -> Counter[str]:
            function = form["function"]
            text = self._render(form)
            if spell_json(function) in text:
                return Counter()
            facts = [function["name"], function.get("description", ""), *_root_facts(wanted or function["parameters"])]
            return _words("\n".join(facts)) - (_words(text) - boilerplate)

        if not missing_words(tool):
            return tool

        flat = schemas.inlined(tool["function"]["parameters"])
        rewritten = [schemas.with_type_lists(flat), schemas.without_type_lists(flat)]
        gaps = []
        for schema in rewritten:
            form = _with_schema(tool, schema)
            gaps.append(missing_words(form))
            if not gaps[-1]:
                return form

        # What is still missing goes in descriptions, which nearly all templates show.
        closest, gap = min(zip(rewritten, gaps, strict=True), key=lambda pair: pair[1].total())
        properties = _properties(closest)
        notes = {
            name: {"description": _describe(field)}
            for name, field in _properties(flat).items()
            if not _is_plain(field) and _words("\n".join(_facts(properties[name], name))) & gap
        }
        described = {name: properties[name] | note for name, note in notes.items()}
        form = _with_schema(tool, closest, properties | described)
        if not missing_words(form, {"properties": properties | notes}):
            return form

        # The template may fail on a property's schema itself, so it gets none.
        notes = {name: {"description": _describe(field)} for name, field in _properties(flat).items()}
        form = _with_schema(tool, flat, notes)
        if not missing_words(form):
            return form

        # Gemma 4's earlier templates skip a property that is named like a keyword, such as `description`.
        properties = _properties(flat)
        skipped = {name: field for name, field in properties.items() if not self._shows_property(name)}
        if not skipped or not self._shows_property("ordinary"):
            return None
        kept = {name: field for name, field in properties.items() if name not in skipped}
        function = tool["function"]
        description = f"{function.get('description') or ''} It also has these parameters: {spell_json(skipped)}"
        changes = {"description": description.lstrip(), "parameters": flat | {"properties": kept}}
        return self._find_form({**tool, "function": function | changes}, boilerplate)

    def _shows_property(self, name: str) -> bool:
        field = {"type": "string", "description": _FIELD_DESCRIPTION}
        return _FIELD_DESCRIPTION in self._render(_with_schema(_EMPTY_TOOL, {}, {name: field}))

    def _render(self, tool: Mapping[str, Any]) -> str:
        try:
            return self._template.render(_QUESTION, True, [harmony.renderable(tool) if self._is_harmony else tool])
        except OverBudgetError:
            raise
        except InvalidRequestError:
            return ""


def _properties(schema: Json) -> Json:
    properties = schema.get("properties")
    if not isinstance(properties, dict):
        return {}
    # The schema `true` takes any value, and `false` none.
    return {name: field if isinstance(field, dict) else {} for name, field in properties.items() if field is not False}


def _is_plain(field: Json) -> bool:
    return field.keys() <= _PLAIN and field.get("type") in (None, "string", "integer", "number", "boolean")


def _describe(field: Json) -> str:
    rest = {keyword: value for keyword, value in field.items() if keyword != "description"}
    return f"{field.get('description') or ''} JSON Schema: {spell_json(rest)}".lstrip()


def _with_schema(tool: Mapping[str, Any], schema: Json, properties: Json | None = None) -> Json:
    """Templates read little of a schema's top level but its properties, so the rest joins the tool's description."""
    kept = {"type": "object", "properties": properties or _properties(schema)}
    if "required" in schema:
        kept["required"] = schema["required"]
    rest = {keyword: value for keyword, value in schema.items() if keyword not in (*kept, "description")}
    texts = [tool["function"].get("description")]
    if schema.get("description") not in texts:
        texts.append(schema.get("description"))
    if any(_facts(rest, "")):
        texts.append(f"The JSON Schema of its arguments also has: {spell_json(rest)}")
    description = " ".join(str(text) for text in texts if text)
    return {**tool, "function": {**tool["function"], "description": description, "parameters": kept}}


def _root_facts(schema: Json) -> Iterator[str]:
    return _facts({keyword: value for keyword, value in schema.items() if keyword not in ("type", "title")}, "")


def _facts(schema: Any, name: str) -> Iterator[str]:
    """The texts in a schema that a model should see."""
    if isinstance(schema, list):
        for item in schema:
            yield from _facts(item, "")
    elif isinstance(schema, dict):
        for keyword, value in schema.items():
            if keyword in _NAMED_SCHEMAS and isinstance(value, dict):
                for child_name, child in value.items():
                    yield str(child_name)
                    yield from _facts(child, str(child_name))
            elif keyword in _VALUES:
                yield spell_json(value)
            elif keyword == "$ref":
                yield f"$ref {value}"
            elif keyword == "nullable" and value is True:
                yield "null"
            elif keyword not in _UNSHOWN and not _is_implied(schema, keyword, name):
                yield from _facts(value, "")
    elif schema is not None and not isinstance(schema, bool):
        yield str(schema)


def _is_implied(schema: Json, keyword: str, name: str) -> bool:
    if keyword == "title":
        return schemas.is_label(schema, name)
    if keyword == "type" and isinstance(schema["type"], str):
        return bool(schema.get("properties") or schema.get("enum"))
    return False


def _words(text: str) -> Counter[str]:
    """The same whether or not the text has been quoted as JSON."""
    unescaped = _ESCAPE.sub(lambda match: chr(int(match[1], 16)) if match[1] else " ", text)
    return Counter(_TYPE_NAMES.get(word, word) for word in _WORD.findall(unescaped.lower()))
