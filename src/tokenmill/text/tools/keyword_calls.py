"""Reads calls that are a name and then keywords with values: Gemma 4's f{a:1}, and LFM2's f(a=1).

Gemma drifts into JSON and Python, even within one call, so one reader takes all three spellings. It mends only slips
that can be read in one way.
"""

import re
from collections.abc import Callable, Mapping

from tokenmill.params import Tool
from tokenmill.text import gemma
from tokenmill.text.gemma import QUOTE
from tokenmill.text.scanner import BLANKS, UNMARKED, Malformed, Parsing, Scanner
from tokenmill.text.schema import Json, kind_of, kinds, part
from tokenmill.text.tools.calls import Calls, Unguided, declared_keys, parse_json, spell_json, squeezed
from tokenmill.text.tools.definitions import NAME
from tokenmill.text.tools.json_calls import read_calls
from tokenmill.text.tools.json_values import CONSTANTS, read_string
from tokenmill.text.tools.xml_calls import typed_value

LFM2_TAGS = ("<|tool_call_start|>", "<|tool_call_end|>")
LFM2_HEAD = f"{LFM2_TAGS[0]}["
"""If any tool is strict, a grammar takes over from here."""
PYTHON_KEY = "[A-Za-z_][A-Za-z0-9_-]*"

_MAX_DEPTH = 64
_CLOSER_OF = {"{": "}", "(": ")", "[": "]"}
_KEY = re.compile(r"[^:=,{}\[\]()<\n]*")
_WORD = re.compile(r"[^,{}\[\]()<\n]*")
_STRING_OPENERS = ('"""', "'''", '"', "'", 'r"""', "r'''", 'r"', "r'")
_LOOSE_NUMBER = re.compile(r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)")
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")


def read_gemma_call(scan: Scanner, calls: Calls) -> Parsing[None]:
    """The opening marker or the word `call` may be missing."""
    start = scan.at
    is_marked = yield from scan.ahead(gemma.CALL_START)
    while (yield from scan.take(gemma.CALL_START)):
        yield from scan.space()
    yield from scan.take(gemma.CALL_PREFIX, ":")
    yield from scan.space()
    tool = _find_tool(calls, (yield from scan.run(NAME)))
    opener = yield from scan.expect("{", "(")
    head = scan.text[start : scan.at]
    # With no marker, a head such as `call: f(` is as likely to be prose.
    if not is_marked and (opener != "{" or head != squeezed(head)):
        raise Malformed
    is_guided = squeezed(head).endswith(gemma.call_head(tool.name))
    if tool.strict and not is_guided:
        raise Malformed
    yield from _ArgumentReader(scan, calls, tool, gemma.CALL_END).read(_CLOSER_OF[opener])


def read_lfm2_calls(scan: Scanner, calls: Calls) -> Parsing[None]:
    yield from scan.expect(LFM2_TAGS[0])
    yield from scan.space()
    if (yield from scan.ahead("{", "[{")):
        yield from read_calls(scan, Unguided(calls))
    elif (yield from scan.ahead("[")):
        yield from read_python_calls(scan, calls)
    else:
        yield from read_python_calls(scan, Unguided(calls))


def read_python_calls(scan: Scanner, calls: Calls) -> Parsing[None]:
    """A list of calls, or one with no list around it."""
    is_list = yield from scan.take("[")
    while True:
        yield from scan.space()
        tool = _find_tool(calls, (yield from scan.run(NAME)))
        yield from scan.expect("(")
        yield from _ArgumentReader(scan, calls, tool, LFM2_TAGS[1]).read(")")
        if not is_list or (yield from scan.expect(",", "]", LFM2_TAGS[1])) != ",":
            return
        yield from scan.space()
        if (yield from scan.take("]")):
            return


def spell_keyword(key: str) -> str:
    if re.fullmatch(PYTHON_KEY, key):
        return f"{key}="
    return f"{spell_json(key)}="


def spell_python_call(name: str, arguments: Mapping[str, object]) -> str:
    keywords = [spell_keyword(key) + spell_json(value) for key, value in arguments.items()]
    return f"{name}({', '.join(keywords)})"


def _find_tool(calls: Calls, name: str) -> Tool:
    try:
        return calls.tool(name)
    except Malformed:
        # Gemma may put a namespace of its own before the name, and Llama writes its built-in tools as name.call.
        return Unguided(calls).tool(name.rpartition(":")[2].removesuffix(".call"))


class _ArgumentReader:
    """Passes a call's arguments on as JSON, as they come."""

    def __init__(self, scan: Scanner, calls: Calls, tool: Tool, end_marker: str) -> None:
        self._scan = scan
        self._calls = calls
        self._tool = tool
        self._end_marker = end_marker
        self._declared_keys = declared_keys(tool)
        self._searched_until = 0
        """No lone quote token comes before this position. Searching again would take quadratic time."""

    def read(self, closer: str) -> Parsing[None]:
        """Starts after the opening bracket."""
        self._calls.begin(self._tool)
        self._calls.write("{")
        # A grammar has already given a strict tool's values their types.
        yield from self._members(closer, {} if self._tool.strict else self._tool.schema, depth=0)
        self._calls.finish("}")

    def _members(self, closer: str, schema: Json, depth: int) -> Parsing[None]:
        count = 0
        while not (yield from self._takes_closer(closer, depth)):
            if count:
                yield from self._comma()
                if (yield from self._takes_closer(closer, depth)):
                    return
                self._calls.write(", ")
            key: str | int = count
            if closer == "}" or depth == 0:
                is_quoted = yield from self._scan.ahead('"', "'")
                key = yield from self._key(depth)
                # A string with no keyword can only be for a tool's one parameter.
                may_be_value = is_quoted and not count and len(self._declared_keys) == 1 and closer == ")"
                if may_be_value and (yield from self._scan.take(")")):
                    self._calls.write(f"{spell_json(self._declared_keys[0])}: {spell_json(key)}")
                    return
                yield from self._scan.expect(":", "=")
                self._calls.write(f"{spell_json(key)}: ")
            yield from self._value(part(schema, self._tool.schema, key), depth)
            count += 1
        # With no comma, parentheses make no tuple.
        if closer == ")" and depth and count == 1:
            raise Malformed

    def _comma(self) -> Parsing[None]:
        if not (yield from self._scan.take(",")):
            self._scan.skip_stump(self._end_marker)
            raise Malformed

    def _takes_closer(self, closer: str, depth: int) -> Parsing[bool]:
        yield from self._scan.space()
        if (yield from self._scan.take(closer)):
            return True
        # The end marker shows that the call is whole, even without its last bracket.
        return depth == 0 and bool((yield from self._scan.ahead(self._end_marker)))

    def _key(self, depth: int) -> Parsing[str]:
        scan = self._scan
        quote = yield from scan.take(QUOTE, '"', "'")
        if quote == QUOTE:
            return (yield from self._quoted_text())
        if quote:
            return (yield from self._escaped_string(quote))
        # The template lists a key such as filter[name] bare, so the model writes it so.
        for key in self._declared_keys if depth == 0 else ():
            if key and not _KEY.fullmatch(key) and (yield from scan.ahead(f"{key}:", f"{key}=")):
                scan.at += len(key)
                return key
        key = (yield from scan.run(_KEY)).strip(BLANKS)
        if not key:
            scan.skip_stump(QUOTE)
            raise Malformed
        return key

    def _value(self, schema: Json, depth: int) -> Parsing[None]:
        """Gemma may quote a number, or leave a string of digits bare, so the schema settles those types."""
        write = self._calls.write
        allowed = kinds(schema, self._tool.schema)
        yield from self._scan.space()
        # In Gemma's calls, a parenthesis more likely starts a string that has lost its quote.
        containers = "{[" if self._end_marker == gemma.CALL_END else "{[("
        opener = yield from self._scan.take(QUOTE, *_STRING_OPENERS, *containers)
        if opener == QUOTE and allowed and "string" not in allowed:
            write(spell_json(typed_value((yield from self._quoted_text()), schema, self._tool.schema)))
        elif opener == QUOTE:
            yield from self._stream_string()
        elif opener in _STRING_OPENERS:
            write('"')
            yield from self._escaped_string(opener, write)
            write('"')
            # Gemma may close such a string twice.
            yield from self._scan.take(QUOTE)
        elif opener:
            if depth == _MAX_DEPTH:
                raise Malformed
            # A tuple is a list.
            brackets = "{}" if opener == "{" else "[]"
            write(brackets[0])
            yield from self._members(_CLOSER_OF[opener], schema, depth + 1)
            write(brackets[1])
        else:
            write((yield from self._unquoted_value(allowed)))

    def _quoted_text(self) -> Parsing[str]:
        """Starts after the opening quote token."""
        scan = self._scan
        start = scan.at
        yield from self._skip_to_marker()
        text = scan.text[start : scan.at]
        yield from scan.expect(QUOTE)
        return text

    def _stream_string(self) -> Parsing[None]:
        """Nothing is escaped between quote tokens."""
        scan = self._scan
        self._calls.write('"')
        while not (yield from scan.take(QUOTE)):
            # With its closing quote missing, a string could end before any of its commas.
            if (yield from scan.ahead(self._end_marker)):
                raise Malformed
            piece = (yield from scan.some(UNMARKED)) or (yield from scan.next())
            self._calls.write(spell_json(piece)[1:-1])
        self._calls.write('"')

    def _escaped_string(self, opener: str, write: Callable[[str], None] = lambda _: None) -> Parsing[str]:
        """As JSON or Python writes it, but for a quote token at its end."""
        quote = opener.removeprefix("r")
        closers = (quote, QUOTE) if self._end_marker == gemma.CALL_END else (quote,)
        body = yield from read_string(self._scan, closers, write, is_raw=quote != opener)
        return str(parse_json(f'"{body}"'))

    def _unquoted_value(self, allowed: frozenset[str]) -> Parsing[str]:
        """Returns it as JSON."""
        scan = self._scan
        start = scan.at
        word = (yield from scan.run(_WORD)).rstrip(BLANKS)
        word_end = scan.at
        if not (yield from scan.ahead(QUOTE)) and (word in CONSTANTS or _NUMBER.fullmatch(word)):
            literal = CONSTANTS.get(word, word)
            # This also refuses a number that is too large for JSON's readers.
            kind = kind_of(parse_json(literal))
            if "string" in allowed and kind not in allowed and kind != "null":
                return spell_json(word)
            return literal
        if "integer" in allowed and "string" not in allowed and _LOOSE_NUMBER.fullmatch(word) and len(word) < 32:
            return spell_json(float(word) if "." in word else int(word))
        # Its value would depend on variables.
        if word.startswith(("f'", 'f"')):
            raise Malformed
        if word_end >= self._searched_until:
            text = yield from self._text_before_lone_quote(start)
            if text is not None:
                return spell_json(text)
        scan.at = word_end
        if not word:
            scan.skip_stump(QUOTE)
            raise Malformed
        return spell_json(word)

    def _text_before_lone_quote(self, start: int) -> Parsing[str | None]:
        """Gemma often leaves out a string's opening quote, and still writes the closing one."""
        scan = self._scan
        yield from self._skip_to_marker()
        self._searched_until = scan.at
        text = scan.text[start : scan.at]
        opens_a_string = text.rstrip(BLANKS).endswith((":", "=", ",", "[", "{"))
        has_another_key = any(f",{key}:" in squeezed(text) for key in self._declared_keys)
        if opens_a_string or has_another_key or not (yield from scan.take(QUOTE)):
            return None
        return text

    def _skip_to_marker(self) -> Parsing[None]:
        scan = self._scan
        while (yield from scan.peek()) and not (yield from scan.ahead(QUOTE, self._end_marker)):
            if not (yield from scan.run(UNMARKED)):
                yield from scan.next()
