"""Writes the tables of docs/reference/fields.md from the table of request fields."""

import json
from collections.abc import Iterator, Mapping

from tokenmill.protocol.fields.catalog import BY_ROUTE, SHARED
from tokenmill.protocol.fields.rules import Fate, Rule, Shape


def link(shape: Shape) -> str:
    anchor = "".join(each for each in shape.title.lower() if each.isalnum() or each in "_ -").replace(" ", "-")
    return f"[{shape.title}](#{anchor})"


def describe(rule: Rule) -> tuple[str, str]:
    """The cells for its fate and its notes."""
    notes = []
    if rule.read_as:
        notes.append(f"read as `{rule.read_as}`")
    if rule.note:
        notes.append(rule.note)
    if rule.neutral:
        values = " or ".join(f"`{json.dumps(value)}`" for value in rule.neutral)
        notes.append(f"{values} counts as absent")
    if rule.shape:
        notes.append(f"see {link(rule.shape)}")
    return rule.fate.value, " ".join(f"{note[0].upper()}{note[1:]}." for note in notes)


def grouped(rules: Mapping[str, Rule]) -> Iterator[tuple[str, Rule]]:
    """Names whose rows would read alike share one, in the order of the fates."""
    groups: dict[object, tuple[list[str], Rule]] = {}
    for name, rule in rules.items():
        key = name if rule.values else describe(rule)
        groups.setdefault(key, ([], rule))[0].append(f"`{name}`")
    for names, rule in sorted(groups.values(), key=lambda group: list(Fate).index(group[1].fate)):
        yield ", ".join(names), rule


def rows(rules: Mapping[str, Rule]) -> Iterator[tuple[str, str, str]]:
    for names, rule in grouped(rules):
        if not rule.values or describe(rule)[1]:
            yield names, *describe(rule)
        for words, word_rule in grouped(rule.values):
            yield f"{names}: {words}", *describe(word_rule)
        if rule.otherwise:
            yield f"{names}: any other", *describe(rule.otherwise)


def section(shape: Shape) -> str:
    own = dict(shape.rows)
    lines = []
    routes = [f"`{route}`" for route, each in BY_ROUTE.items() if each is shape]
    if routes:
        lines.append(f"For {' and '.join(routes)}.")
    for shared in SHARED if shape not in SHARED else ():
        same = [name for name, rule in shared.rows.items() if own.get(name) is rule]
        if all(name in own for name in shared.rows) and same:
            lines.append(f"It also takes the fields of {link(shared)}.")
            own = {name: rule for name, rule in own.items() if name not in same}
    if shape.keeps_others:
        lines.append("Any other field is passed to the chat template.")
    opening = f"{' '.join(lines)}\n\n" if lines else ""
    table = "".join(f"| {' | '.join(cells)} |\n" for cells in rows(own))
    return f"\n## {shape.title}\n\n{opening}| Field | Fate | Notes |\n|---|---|---|\n{table}"


def field_tables() -> list[str]:
    shapes = list(dict.fromkeys([*SHARED, *BY_ROUTE.values()]))
    # The list grows as inner shapes are found.
    for shape in shapes:
        for rule in shape.rows.values():
            if rule.shape and rule.shape not in shapes:
                shapes.append(rule.shape)
    titles = [shape.title for shape in shapes]
    repeated = {title for title in titles if titles.count(title) > 1}
    if repeated:
        raise SystemExit(f"Shapes need titles of their own, for links: {', '.join(sorted(repeated))}")
    return [section(shape) for shape in shapes]
