"""Reads Qwen3-Coder's calls, whose values are bare text that only the tool's schema can give a type."""

import ast
import contextlib
import re
import warnings
from collections.abc import Callable

from tokenmill.params import Tool
from tokenmill.text.scanner import Malformed, Parsing, Scanner
from tokenmill.text.schema import Json, kind_of, kinds, part
from tokenmill.text.tools.calls import CALL_TAGS, Calls, declared_keys, parse_json, spell_json, squeezed
from tokenmill.text.tools.definitions import NAME
from tokenmill.text.tools.json_calls import read_lone_arguments
from tokenmill.text.tools.json_values import QUOTES

_KEY = re.compile(r"[^<>\n]*")
_PLAIN = re.compile(r"[^<\n]*")
_LAST_TAG = re.compile(r"</([^<>\s]+)\s*>\s*\Z")
_CLOSERS = ("\n</parameter>", "</parameter>")
_PARAMETER = "<parameter="
_FUNCTION_END = "</function>"
_BENT_PARAMETERS = ("<parameter name=", "<parameter =")
_NEXT_CALL = (CALL_TAGS[0], "<function=")
# A value that has one of these is about calls or is XML, so a tag in it may be its own.
_OWN_MARKUP = ("<function", "<param", CALL_TAGS[0])
_LATER_TEXT = (
    "\n</function>\n</tool_call>",
    "\n</tool_call>\n<tool_call>\n<function=",
    "\n</tool_call>\n<think>",
)
_MAX_DEPTH = 64
# Python's parser is slow, and runs between other streams' tokens.
_MAX_PYTHON_LENGTH = 1 << 14


def read_function(scan: Scanner, calls: Calls) -> Parsing[None]:
    tool = yield from _read_head(scan, calls)
    yield from scan.space()
    if not tool.strict and (yield from scan.ahead("{")):
        yield from read_lone_arguments(scan, calls, tool)
        yield from scan.skip(_FUNCTION_END)
        return

    calls.begin(tool)
    seen: set[str] = set()
    while True:
        yield from scan.space()
        # The function's closing tag may be missing. But a head that is only repeated is no call.
        ends = (CALL_TAGS[1], *_NEXT_CALL) if seen else CALL_TAGS[1:]
        if not tool.strict and (yield from scan.ahead(*ends)):
            break
        opener = yield from scan.expect(_PARAMETER, _FUNCTION_END, *_BENT_PARAMETERS)
        if opener == _FUNCTION_END:
            break
        key = yield from _read_key(scan, tool)
        if key in seen:
            raise Malformed
        calls.write(f"{', ' if seen else '{'}{spell_json(key)}: ")
        seen.add(key)
        yield from _read_argument(scan, calls, tool, key, seen, is_bent=opener != _PARAMETER)
    calls.finish("}" if seen else "{}")


def _read_head(scan: Scanner, calls: Calls) -> Parsing[Tool]:
    start = scan.at
    opener = yield from scan.expect("<function=", "<function name=", "<function>")
    yield from scan.space()
    quote = yield from scan.take(*QUOTES)
    tool = calls.tool((yield from scan.run(NAME)))
    if quote:
        yield from scan.expect(quote)
    if opener == "<function>":
        # Here the tag only closes the name.
        yield from scan.expect(_FUNCTION_END, ">")
    elif not (yield from scan.ahead("\n<", _FUNCTION_END)):
        yield from scan.expect(">")
    if tool.strict and squeezed(scan.text[start : scan.at]) != f"<function={tool.name}>":
        raise Malformed
    return tool


def _read_key(scan: Scanner, tool: Tool) -> Parsing[str]:
    key = yield from scan.run(_KEY)
    declared = declared_keys(tool)
    if key not in declared and not tool.strict:
        key = key.strip(" \"'")
    if key not in declared or not (yield from scan.ahead("\n")):
        yield from scan.expect(">")
    yield from scan.take("\n")
    return key


def _read_argument(scan: Scanner, calls: Calls, tool: Tool, key: str, seen: set[str], is_bent: bool) -> Parsing[None]:
    schema = part(tool.schema, tool.schema, key)
    allowed = kinds(schema, tool.schema)
    # A grammar's JSON may hold the tag in a string, but never after a bare newline.
    is_json = tool.strict and bool(allowed) and "string" not in allowed
    reader = _ValueReader(scan, tool, key, seen, _CLOSERS[:1] if is_json else _CLOSERS, is_bent)
    if allowed == {"string"}:
        calls.write('"')
        yield from reader.read(lambda piece: calls.write(spell_json(piece)[1:-1]))
        calls.write('"')
        return
    pieces: list[str] = []
    yield from reader.read(pieces.append)
    text = "".join(pieces)
    calls.write(spell_json(parse_json(text) if is_json else typed_value(text, schema, tool.schema)))


class _ValueReader:
    """Finds where a value ends. Nothing in it is escaped, so only what follows a tag shows that the tag is markup."""

    def __init__(
        self, scan: Scanner, tool: Tool, key: str, seen: set[str], closers: tuple[str, ...], is_bent: bool
    ) -> None:
        """`is_bent` is whether the value's own tag was misspelled, as the next may then be."""
        self._scan = scan
        self._start = scan.at
        self._closers = closers
        self._own_markup = (*_OWN_MARKUP, f"<{key}")
        self._bent_closers = (f"</{key}>", f"</parameter={key}>", "</parameters>", "</param>", "</parameter")
        self._may_mend = not tool.strict

        others = [other for other in declared_keys(tool) if other not in seen]
        as_attributes = [f'<parameter name="{other}">' for other in others]
        self._next_parameters = [f"{_PARAMETER}{other}>" for other in others]
        self._next_bent_parameters = list(_BENT_PARAMETERS) if is_bent else as_attributes
        if is_bent:
            self._next_parameters += as_attributes
        self._overruns = [*(f"\n{opener}" for opener in self._next_parameters), *_LATER_TEXT]
        # A model that puts no newline after a tag puts none before the next.
        if scan.text[scan.at - 1] != "\n" and not tool.strict:
            self._overruns += self._next_parameters

    def read(self, write: Callable[[str], None]) -> Parsing[None]:
        scan = self._scan
        while True:
            piece = yield from scan.some(_PLAIN)
            if not piece:
                if (yield from scan.ahead("<", "\n<")) and (yield from self._takes_end()):
                    return
                piece = yield from scan.next()
            write(piece)

    def _takes_end(self) -> Parsing[bool]:
        scan = self._scan
        start = scan.at
        # A file that is being written may itself hold the closing tag.
        if (yield from scan.take(*self._closers)):
            yield from scan.space()
            if (yield from scan.ahead(_PARAMETER, _FUNCTION_END)):
                return True
            scan.at = start
        if self._may_mend and (yield from self._takes_bent_end()):
            has_closer = bool(scan.text[start : scan.at].strip())
            if not has_closer and _ends_with_stray_tag(scan.text[self._start : start]):
                raise Malformed
            return True
        scan.at = start
        # The value's end was lost, and these would else be taken for part of it.
        if (yield from scan.ahead(*self._overruns)):
            raise Malformed
        if self._may_mend and (yield from scan.ahead(*self._own_markup)):
            self._may_mend = False
        return False

    def _takes_bent_end(self) -> Parsing[bool]:
        """The closing tag is missing or misspelled, or the function's is missing."""
        scan = self._scan
        starts_line = yield from scan.take("\n")
        closer = yield from scan.take(_CLOSERS[1], *self._bent_closers)
        yield from scan.space()
        end = scan.at
        if (closer or starts_line) and (yield from scan.ahead(*self._next_parameters)):
            return True
        if closer == _CLOSERS[1] and (yield from scan.ahead(*self._next_bent_parameters, *_NEXT_CALL)):
            return True
        closes_function = yield from scan.take(_FUNCTION_END)
        yield from scan.space()
        closes_call = yield from scan.take(CALL_TAGS[1])
        yield from scan.space()
        if not closes_function and not (closes_call and (closer or starts_line)):
            return False
        # Text after the call could as well be more of the value.
        is_last = (yield from scan.ahead(*_NEXT_CALL)) or (yield from scan.is_over())
        scan.at = end
        return bool(is_last)


def _ends_with_stray_tag(value: str) -> bool:
    """Such a tag may be the value's own, or a made-up closing tag."""
    match = _LAST_TAG.search(value)
    return match is not None and f"<{match[1]}" not in value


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
