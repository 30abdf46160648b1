"""What the grammars share that write out a call's arguments one by one, where JSON's are left to llguidance."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tokenmill.text.schema import COMBINERS, DEFINITIONS, Json, Path, resolve

Define = Callable[[str, str], str]
"""Takes a rule's body and the first letter of its name, and returns the name."""
GiveUp = Callable[[Path, str], None]
"""Takes a keyword that cannot be enforced, and why. Unless it raises, the keyword is left out."""

NOTES = ("title", "description", "default", "examples", "nullable", "$schema", *DEFINITIONS)
_OF_OBJECTS = (*COMBINERS, "$ref", "enum", "const", "minProperties", "maxProperties", "patternProperties")


@dataclass(frozen=True)
class PropertyList:
    path: Path
    """Of the object that has the properties."""
    properties: dict[str, Json]
    required: list[str]
    takes_others: bool


@dataclass(frozen=True)
class Member:
    body: str
    """The grammar of a key and its value."""
    is_required: bool


def text_without(*markers: str) -> str:
    """A terminal for any text that has none of the markers, each of which has a < at its start and nowhere else.

    A complement would be shorter. But joined with a string's limits, it can exhaust llguidance partway through a reply.
    """
    return f"/[^<]*(<{_not_starting_with([marker[1:] for marker in markers])})*/"


def _not_starting_with(words: list[str]) -> str:
    """A pattern for a text with no <, that starts with none of the words."""
    escaped = {word[0]: re.escape(word[0]).replace("/", r"\/") for word in words}
    ways = [f"[^<{''.join(escaped.values())}][^<]*"]
    for first, pattern in escaped.items():
        rests = [word[1:] for word in words if word[0] == first]
        if all(rests):
            ways.append(pattern + _not_starting_with(rests))
    return f"({'|'.join(ways)})?"


def list_properties(schema: Json, give_up: GiveUp, strict: bool) -> PropertyList:
    path: Path = ()
    # A recursive model's root is only a reference.
    if schema.keys() <= {"$ref", "type", *NOTES}:
        target = resolve(schema, schema)
        if target:
            path, schema = target
    of_objects = [keyword for keyword in _OF_OBJECTS if keyword in schema]
    for keyword in of_objects:
        give_up((*path, keyword), "arguments must be a plain list of properties")
    required = schema.get("required", [])
    listed = schema.get("properties", {})
    others = schema.get("additionalProperties", True)
    properties = {}
    for key in [*listed, *required]:
        value = listed.get(key, others)
        if value is not False:
            properties[key] = {} if value is True else value

    # Arguments that the schema names in some other way, or not at all, must still be possible.
    named_elsewhere = any(keyword not in ("minProperties", "maxProperties") for keyword in of_objects)
    takes_others = not strict and (named_elsewhere or (not listed and others is not False))
    if takes_others and isinstance(others, dict) and others:
        give_up((*path, "additionalProperties"), "only listed properties have limits")
    return PropertyList(path=path, properties=properties, required=required, takes_others=takes_others)


def separated(members: Sequence[Member], other: str | None, comma: str, define: Define) -> str:
    """The members in order, and then any number of `other`, with `comma` between any two."""
    # Built backwards: the ways to start at this member or a later one, and what may follow a member.
    starts = []
    rest = ""
    if other:
        rest = f"({comma} {other})*"
        starts = [f"{other} {rest}"]
    for member in reversed(members):
        if member.is_required:
            starts = [f"{member.body} {rest}"]
            rest = define(f"{comma} {member.body} {rest}", "r")
        else:
            starts.append(f"{member.body} {rest}")
            rest = define(f"({comma} {member.body})? {rest}", "r")
    if not starts:
        return ""
    if any(member.is_required for member in members):
        return f"({' | '.join(starts)})"
    return f"({' | '.join(starts)})?"
