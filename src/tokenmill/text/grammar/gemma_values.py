"""The grammar of Gemma 4's arguments, which have bare keys in sorted order, and a token for a quote.

llguidance compiles a schema only into JSON, so the structure is written out here. A value with a keyword that is not
handled here is left to llguidance, as JSON, which the reader also takes. So any schema that is enforced for other
models is enforced for Gemma too.
"""

from tokenmill.text import gemma
from tokenmill.text.grammar.members import NOTES, Define, Member, separated, text_without
from tokenmill.text.grammar.schemas import fault_of, pattern_terminal, rule, schema_fault, within
from tokenmill.text.schema import ALL_KINDS, Json, kind_of, resolve
from tokenmill.text.tools.calls import spell_json

_QUOTE = spell_json(gemma.QUOTE)
_TEXT = text_without(gemma.QUOTE, gemma.CALL_END)
_ANNOTATIONS = {*NOTES, "deprecated", "readOnly", "writeOnly", "$comment"}
_OF_NUMBERS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "format"}
_OF_STRINGS = {"minLength", "maxLength", "pattern"}
_OF_ARRAYS = {"items", "minItems", "maxItems"}
_OF_OBJECTS = {"properties", "required", "additionalProperties"}
_HANDLED = {"type", *_OF_NUMBERS, *_OF_STRINGS, *_OF_ARRAYS, *_OF_OBJECTS}
_ANY_VALUE = "any_value"


class GemmaValues:
    def __init__(self, root: Json, define: Define, named_rules: dict[str, str]) -> None:
        """Rules that may refer to themselves need a name before they have a body, and go in `named_rules`."""
        self._root = root
        self._define = define
        self._named_rules = named_rules
        self._name_of_target: dict[int, str] = {}

    def arguments(self) -> str:
        return self._value(self._root)

    def _value(self, schema: Json | bool) -> str:
        """The name of a rule."""
        if not isinstance(schema, dict):
            return self._any_value()
        keywords = {key for key in schema if key not in _ANNOTATIONS and not key.startswith("x-")}
        if not keywords:
            return self._any_value()
        body = None
        if keywords <= {"$ref", "type"} and "$ref" in keywords:
            body = self._reference(schema)
        elif keywords in ({"anyOf"}, {"oneOf"}) or (keywords == {"allOf"} and len(schema["allOf"]) == 1):
            # llguidance has accepted the schema, so the branches of a oneOf do not overlap.
            [keyword] = keywords
            body = " | ".join(self._value(branch) for branch in schema[keyword] if branch is not False)
        elif keywords - {"type"} in ({"const"}, {"enum"}):
            body = _constants(schema)
        elif keywords <= _HANDLED and keywords & {"type", "properties"}:
            body = " | ".join(self._of_kind(kind, schema) for kind in _kinds(schema, default=["object"]))
        if not body:
            return self._json(schema)
        return self._define(body, "r")

    def _json(self, schema: Json) -> str:
        return self._define(rule(within(schema, self._root), allows_blanks=False), "j")

    def _any_value(self) -> str:
        if _ANY_VALUE not in self._named_rules:
            self._named_rules[_ANY_VALUE] = ""
            self._named_rules[_ANY_VALUE] = self._value({"type": sorted(ALL_KINDS - {"integer"})})
        return _ANY_VALUE

    def _reference(self, schema: Json) -> str | None:
        found = resolve(schema, self._root)
        if found is None:
            return None
        target = found[1]
        if "type" in schema and schema["type"] != target.get("type"):
            return None
        if id(target) not in self._name_of_target:
            name = f"ref{len(self._named_rules)}"
            self._name_of_target[id(target)] = name
            self._named_rules[name] = ""
            self._named_rules[name] = self._value(target)
        return self._name_of_target[id(target)]

    def _of_kind(self, kind: str, schema: Json) -> str:
        body: str | None
        match kind:
            case "null":
                body = '"null"'
            case "boolean":
                body = '"true" | "false"'
            case "string":
                body = self._string(schema)
            case "array":
                body = self._array(schema)
            case "object":
                body = self._object(schema)
            case _:
                limits = {key: value for key, value in schema.items() if key in _OF_NUMBERS}
                return self._json(limits | {"type": kind})
        return body or self._json(schema | {"type": kind})

    def _string(self, schema: Json) -> str | None:
        if "format" in schema:
            return None
        parts = [_TEXT]
        if "pattern" in schema:
            parts.append(pattern_terminal(schema["pattern"]))
            # Limits that nothing meets would lead the model into a dead end.
            limits = {key: value for key, value in schema.items() if key in _OF_STRINGS}
            if fault_of(f"start: {parts[-1]}") or schema_fault(limits | {"type": "string"}):
                return None
        if schema.keys() & {"minLength", "maxLength"}:
            if schema.get("minLength", 0) > schema.get("maxLength", float("inf")):
                return None
            parts.append(f"/(?s:.){{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}/")
        return self._define(f"{_QUOTE} ({' & '.join(parts)}) {_QUOTE}", "T")

    def _array(self, schema: Json) -> str | None:
        items = schema.get("items", True)
        min_items = schema.get("minItems", 0)
        max_items = schema.get("maxItems")
        if items is False or isinstance(items, list) or (max_items is not None and max_items < max(min_items, 1)):
            return None
        item = self._value(items)
        listed = item
        if max_items != 1:
            most = "" if max_items is None else max_items - 1
            listed += f' ("," {item}){{{max(min_items - 1, 0)},{most}}}'
        return f'"[" ({listed}){"" if min_items else "?"} "]"'

    def _object(self, schema: Json) -> str | None:
        required = schema.get("required", [])
        others = schema.get("additionalProperties", True)
        properties = dict.fromkeys(required, others) | schema.get("properties", {})
        if any(map(_has_marker, properties)) or any(properties[key] is False for key in required):
            return None

        members = []
        for key in gemma.sorted_keys(properties):
            if properties[key] is not False:
                body = f"{spell_json(gemma.spell_key(key) + ':')} {self._value(properties[key])}"
                members.append(Member(body=body, is_required=key in required))
        other = None
        if others is not False:
            other = f"{self._other_key(list(properties))} {self._value(others)}"
        inside = separated(members, other, '","', self._define)
        return f'"{{" {inside} "}}"'

    def _other_key(self, listed: list[str]) -> str:
        unlisted = ""
        if listed:
            unlisted = f" & ~({' | '.join(map(spell_json, listed))})"
        return self._define(f'((/{gemma.BARE_KEY}/{unlisted}) | {_QUOTE} ({_TEXT}{unlisted}) {_QUOTE}) ":"', "T")


def _kinds(schema: Json, default: list[str]) -> list[str]:
    named = schema.get("type", default)
    return named if isinstance(named, list) else [named]


def _constants(schema: Json) -> str | None:
    values = [schema["const"]] if "const" in schema else schema["enum"]
    kinds = set(_kinds(schema, default=list(ALL_KINDS)))
    if "number" in kinds:
        kinds.add("integer")
    values = [value for value in values if kind_of(value) in kinds]
    if any(map(_has_marker, values)):
        return None
    return " | ".join(spell_json(gemma.spell_value(value)) for value in values)


def _has_marker(value: object) -> bool:
    """Such text cannot stand between quote tokens."""
    if isinstance(value, dict):
        return any(map(_has_marker, [*value, *value.values()]))
    if isinstance(value, list):
        return any(map(_has_marker, value))
    return isinstance(value, str) and (gemma.QUOTE in value or gemma.CALL_END in value)
