"""Fits JSON Schemas to llguidance, and finds the keyword to blame when one does not fit."""

import copy
import json
import time
from dataclasses import dataclass
from functools import cache

import llguidance

from tokenmill.errors import InvalidRequestError
from tokenmill.text.grammar.narrowing import cleaned, closed, inexact
from tokenmill.text.schema import DEFINITIONS, Json, Path, children, descendants, resolve, spell_path
from tokenmill.text.tools.calls import spell_json

# Unbounded, a model can fill a whole reply with blanks.
MAX_BLANKS = 8
_OPTIONS = {"whitespace_pattern": rf"[ \t\r\n]{{1,{MAX_BLANKS}}}"}
_SEARCH_SECONDS = 2
# Where keywords fail only together, these are the last to be blamed, since they say the most.
_STRUCTURAL = ("type", "properties", "required", "items")


@dataclass(frozen=True)
class Culprit:
    node_path: Path
    keyword: str | None
    """None if no one keyword of the node is at fault."""
    fault: str

    @property
    def path(self) -> Path:
        if self.keyword is None:
            return self.node_path
        return (*self.node_path, self.keyword)


@cache
def _bytes() -> llguidance.LLTokenizer:
    return llguidance.LLTokenizer("byte")


def fault_of(grammar: str) -> str:
    """Why a grammar cannot be enforced, or nothing."""
    limits = llguidance.LLParserLimits(verbose_errors=False)
    matcher = llguidance.LLMatcher(_bytes(), grammar, log_level=0, limits=limits)
    if not matcher.is_error():
        matcher.compute_bitmask()
    lines = [line.strip() for line in matcher.get_error().split("\n")]
    return " ".join([lines[0][:300], *(line[7:] for line in lines if line.startswith("error: "))]).strip()


def can_start_with(grammar: str, text: str) -> bool:
    return llguidance.LLMatcher(_bytes(), grammar, log_level=0).consume_tokens(list(text.encode()))


def schema_fault(schema: Json) -> str:
    return fault_of(llguidance.LLMatcher.grammar_from_json_schema(json.dumps(schema)))


def rule(schema: Json, allows_blanks: bool = True) -> str:
    options = _OPTIONS if allows_blanks else {"whitespace_flexible": False}
    return "%json " + spell_json(schema | {"x-guidance": options})


def pattern_terminal(pattern: str) -> str:
    """A schema's pattern may match anywhere, while a grammar's must match the whole."""
    starts = pattern.startswith("^")
    ends = pattern.endswith("$") and not pattern.endswith("\\$")
    regex = f"(?:{pattern[starts : len(pattern) - ends]})"
    if not starts:
        regex = "(?s:.*)" + regex
    if not ends:
        regex += "(?s:.*)"
    return f"/{llguidance.regex_to_lark(regex, 'dw')}/"


def enforceable(schema: Json, field: str, subject: str) -> Json:
    """The schema to enforce, every value of which is valid for the given one."""
    schema = cleaned(schema)
    path = inexact(schema)
    if path:
        raise refusal(field, subject, path, "whole numbers beyond 2^53 would be rounded")
    # Before it is closed, which can make the branches of a oneOf look as if they could not overlap.
    fault = schema_fault(schema)
    if fault:
        culprit = blame(schema, fault)
        raise refusal(field, subject, culprit.path, culprit.fault)
    return closed_if_possible(schema)


def closed_if_possible(schema: Json) -> Json:
    narrow = closed(schema)
    if schema_fault(narrow):
        return schema
    return narrow


def refusal(field: str, subject: str, path: Path, fault: str) -> InvalidRequestError:
    culprit = ""
    if path:
        culprit = f" because of the keyword {path[-1]!s:.100}"
    reason = f"{subject} cannot be enforced{culprit}: {fault}"
    return InvalidRequestError(reason, field + spell_path(path), "unsupported_schema")


def within(schema: Json, root: Json) -> Json:
    """A part of `root` as a schema of its own."""
    if not any("$ref" in node for node in descendants(schema)):
        return schema
    moved = copy.deepcopy({**schema, "$defs": {"root": {k: v for k, v in root.items() if k != "$id"}}})
    for node in {id(node): node for node in descendants(moved)}.values():
        reference = node.get("$ref")
        if isinstance(reference, str) and f"{reference}/".startswith("#/"):
            node["$ref"] = "#/$defs/root" + reference[1:]
    return moved


def blame(root: Json, fault: str) -> Culprit:
    """Descends to the smallest part that fails by itself, and then to its keyword."""
    deadline = time.process_time() + _SEARCH_SECONDS
    # A part that nothing can satisfy is only a fault where it is required.
    harmless: tuple[str, ...]
    if fault.startswith("Unsatisfiable"):
        harmless = ()
    else:
        harmless = ("Unsatisfiable",)

    def test(node: Json) -> str:
        found = ""
        if time.process_time() < deadline:
            found = schema_fault(within(node, root))
        if found.startswith(harmless):
            return ""
        return found

    path: Path = ()
    node = root
    seen = {id(root)}
    while True:
        keywords = [keyword for keyword in node if keyword not in DEFINITIONS]
        parts = [(path + step, child) for step, child in children(node) if step[0] in keywords]
        parts += filter(None, [resolve(node, root)])
        # A part that leads back to a faulty ancestor fails too, so a node's own keywords are tried first.
        nested = {step[0] for step, _ in children(node)} | ({"$ref"} if resolve(node, root) else set())
        typed = {"type": node["type"]} if "type" in node else {}
        for keyword in [*typed, *(keyword for keyword in keywords if keyword not in nested)]:
            found = test(typed | {keyword: node[keyword]})
            if found:
                return Culprit(node_path=path, keyword=keyword, fault=found)
        for place, child in sorted(parts, key=lambda part: "$ref" in json.dumps(part[1])):
            if id(child) not in seen and (found := test(child)):
                path = place
                node = child
                fault = found
                seen.add(id(child))
                break
        else:
            keywords.sort(key=lambda name: name not in _STRUCTURAL)
            for keyword in reversed(keywords):
                if time.process_time() < deadline and not test({k: v for k, v in node.items() if k != keyword}):
                    return Culprit(node_path=path, keyword=keyword, fault=fault)
            return Culprit(node_path=path, keyword=None, fault=fault)
