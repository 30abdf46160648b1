"""Reads Qwen3-Coder's calls, whose values are bare text that only the tool's schema can give a type."""

import ast
import contextlib
import re
import warnings
from collections.abc import Callable

from tokenmill.params import Tool
from tokenmill.text.scanner import Malformed, Parsing, Scanner
from tokenmill.text.schema import Json, kind_of, kinds, part
from tokenmill.text.tools.calls import Calls, parse_json, spell_json
from tokenmill.text.tools.definitions import NAME

_KEY = re.compile(r"[^<>\n]*")
_PLAIN = re.compile(r"[^<\n]*")
_CLOSERS = ("\n</parameter>", "</parameter>")
_MAX_DEPTH = 64
# Python's parser is slow, and runs between other streams' tokens.
_MAX_PYTHON_LENGTH = 1 << 14


def read_function(scan: Scanner, calls: Calls) -> Parsing[None]:
    yield from scan.expect("<function=")
    tool = calls.tool((yield from scan.run(NAME)))
    yield from scan.expect(">")
    calls.begin(tool)
    declared = tool.schema.get("properties")
    declared_keys = set(declared if isinstance(declared, dict) else ())
    seen: set[str] = set()
    while (yield from scan.expect("<parameter=", "</function>")) == "<parameter=":
        key = yield from scan.run(_KEY)
        yield from scan.expect(">")
        yield from scan.take("\n")
        if key in seen:
            raise Malformed
        calls.write(f"{', ' if seen else '{'}{spell_json(key)}: ")
        seen.add(key)
        # These show that a value's closing tag was left out, and would else be taken for part of the value.
        overruns = [
            *(f"\n<parameter={other}>" for other in sorted(declared_keys - seen)),
            "\n</function>\n</tool_call>",
            "\n</tool_call>\n<tool_call>\n<function=",
            "\n</tool_call>\n<think>",
        ]
        yield from _read_argument(scan, calls, tool, key, overruns)
    calls.finish("}" if seen else "{}")


def _read_argument(scan: Scanner, calls: Calls, tool: Tool, key: str, overruns: list[str]) -> Parsing[None]:
    schema = part(tool.schema, tool.schema, key)
    allowed = kinds(schema, tool.schema)
    if allowed == {"string"}:
        calls.write('"')
        yield from _read_text(scan, lambda piece: calls.write(spell_json(piece)[1:-1]), _CLOSERS, overruns)
        calls.write('"')
        return
    # A grammar's JSON may hold the tag in a string, but never after a bare newline.
    is_json = tool.strict and bool(allowed) and "string" not in allowed
    pieces: list[str] = []
    yield from _read_text(scan, pieces.append, _CLOSERS[:1] if is_json else _CLOSERS, overruns)
    text = "".join(pieces)
    calls.write(spell_json(parse_json(text) if is_json else typed_value(text, schema, tool.schema)))


def _read_text(
    scan: Scanner, write: Callable[[str], None], closers: tuple[str, ...], overruns: list[str]
) -> Parsing[None]:
    while True:
        piece = yield from scan.some(_PLAIN)
        if not piece:
            start = scan.at
            # A file that is being written may itself hold the closing tag.
            if (yield from scan.take(*closers)):
                yield from scan.space()
                if (yield from scan.ahead("<parameter=", "</function>")):
                    return
                scan.at = start
            elif (yield from scan.ahead("\n<")) and (yield from scan.ahead(*overruns)):
                raise Malformed
            piece = yield from scan.next()
        write(piece)


def typed_value(text: str, schema: Json, root: Json, depth: int = 0) -> object:
    """Text that does not fit its schema stays text, for the caller's own validation to report."""
    allowed = kinds(schema, root)
    try:
        value = _literal(text.strip())
    except Malformed:
        return text
    if isinstance(value, float) and value.is_integer() and "integer" in allowed and "number" not in allowed:
        value = int(value)
    if isinstance(value, str) or (allowed and kind_of(value) not in allowed):
        return text
    try:
        return _retyped(value, schema, root, depth)
    except Malformed:
        return text


def _literal(text: str) -> object:
    """Some templates print values as Python does, and so their models do too."""
    with contextlib.suppress(Malformed):
        return parse_json(text)
    if len(text) > _MAX_PYTHON_LENGTH or not text.startswith(("{", "[", "True", "False", "None")):
        raise Malformed
    try:
        with warnings.catch_warnings(action="error"):
            return parse_json(spell_json(ast.literal_eval(text)))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise Malformed from None


def _retyped(value: object, schema: Json, root: Json, depth: int) -> object:
    """Unquotes inner values where the schema has no room for a string."""
    if depth > _MAX_DEPTH:
        raise Malformed
    if isinstance(value, dict):
        return {key: _retyped(item, part(schema, root, key), root, depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        return [_retyped(item, part(schema, root, index), root, depth + 1) for index, item in enumerate(value)]
    if isinstance(value, str) and (allowed := kinds(schema, root)) and "string" not in allowed:
        return typed_value(value, schema, root, depth + 1)
    return value
