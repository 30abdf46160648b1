"""Reads calls that are written in JSON, and passes their arguments on as they come."""

import re
from typing import Any

from tokenmill.params import Tool
from tokenmill.text.scanner import Malformed, Parsing, Scanner
from tokenmill.text.tools.calls import CALL_TAGS, Calls, declared_keys, parse_json, spell_json, squeezed
from tokenmill.text.tools.json_values import QUOTES, read_value

ARGUMENT_KEYS = ("arguments", "parameters")

# Other APIs' names. They count only after a marker, since an answer in JSON could have them too.
_OTHER_NAME_KEYS = ("tool", "tool_name", "function_name")
_OTHER_ARGUMENT_KEYS = ("args", "params", "input")
_ENVELOPE_KEYS = ("type", "id")
_BRACES_AND_BLANKS = re.compile(r"[} \t\r\n]*")
_NEXT_CALL = ('{"name"', '{"type"', '{"arguments"')


def heads(name: str) -> list[str]:
    """What comes before the arguments, less its spaces. A strict tool's grammar takes over from here."""
    return [f'"name":"{name}","{key}":' for key in ARGUMENT_KEYS]


def read_calls(
    scan: Scanner, calls: Calls, bare: bool = False, argument_keys: tuple[str, ...] = ARGUMENT_KEYS
) -> Parsing[None]:
    """A list of calls, or calls one after another."""
    yield from scan.space()
    is_list = yield from scan.take("[")
    yield from _Envelope(scan, calls, bare, argument_keys).read()
    while True:
        end = scan.at
        yield from scan.space()
        if is_list and (yield from scan.take("]")):
            return
        has_separator = yield from scan.take(",", ";")
        yield from scan.space()
        if is_list and (yield from scan.take("]")):
            return
        if not (is_list and has_separator) and not (yield from scan.ahead(*_NEXT_CALL)):
            scan.at = end
            return
        yield from _Envelope(scan, calls, bare, argument_keys).read()


def read_call(scan: Scanner, calls: Calls, bare: bool = False) -> Parsing[None]:
    """With no marker before it, a `bare` call could as well be an answer, so it must look like nothing else."""
    yield from _Envelope(scan, calls, bare, ARGUMENT_KEYS).read()


class _Envelope:
    """The object around a call's name and arguments."""

    def __init__(self, scan: Scanner, calls: Calls, is_bare: bool, argument_keys: tuple[str, ...]) -> None:
        self._scan = scan
        self._calls = calls
        self._is_bare = is_bare
        self._argument_keys = argument_keys
        self._start = scan.at
        self._tool: Tool | None = None
        self._unsent: str | None = None
        """The arguments, or their last brace once the rest has been passed on."""
        self._streamed: dict[str, Any] | None = None
        self._arguments_key = ""
        self._others: dict[str, Any] = {}
        self._num_outer_braces = 0

    def read(self) -> Parsing[None]:
        scan = self._scan
        yield from scan.expect("{")
        # Qwen2.5's first templates showed every brace doubled.
        if (yield from scan.take("{")):
            self._num_outer_braces += 1
        while True:
            key = parse_json((yield from read_value(scan)))
            yield from scan.expect(":")
            yield from scan.space()
            # OpenAI's own shape has the call one level down.
            if key == "function" and self._tool is None and not self._num_outer_braces and (yield from scan.take("{")):
                self._num_outer_braces += 1
                continue
            yield from self._member(key)
            if (yield from self._ends()):
                break
        yield from self._finish()
        for _ in range(self._num_outer_braces):
            yield from scan.skip("}", once=True)

    def _member(self, key: object) -> Parsing[None]:
        scan = self._scan
        tool = self._tool
        is_marked = not self._is_bare
        is_declared = tool is not None and key in declared_keys(tool)
        if tool is None and (key in ("name", "function") or (is_marked and key in _OTHER_NAME_KEYS)):
            self._tool = self._calls.tool(parse_json((yield from read_value(scan))))
        elif key in self._argument_keys or (is_marked and key in _OTHER_ARGUMENT_KEYS and not is_declared):
            if self._unsent is not None:
                raise Malformed
            self._arguments_key = str(key)
            yield from self._arguments()
        elif key in _ENVELOPE_KEYS or (is_marked and is_declared and self._unsent is None):
            self._others[str(key)] = parse_json((yield from read_value(scan)))
        else:
            # Any other key may hold arguments, and the call would run without them.
            raise Malformed

    def _arguments(self) -> Parsing[None]:
        scan = self._scan
        tool = self._tool
        is_guided = tool is not None and squeezed(scan.text[self._start : scan.at]).endswith(tuple(heads(tool.name)))
        if (yield from scan.ahead("{{")):
            scan.at += 1
            self._num_outer_braces += 1
        if tool and (is_guided or not tool.strict) and (yield from scan.ahead("{")):
            self._streamed = yield from stream_arguments(scan, self._calls, tool)
            self._unsent = "}"
        else:
            self._unsent = _as_object((yield from read_value(scan)))

    def _ends(self) -> Parsing[bool]:
        scan = self._scan
        yield from scan.space()
        # The arguments are whole, so the last brace adds nothing.
        if self._unsent is not None and ((yield from scan.ahead(CALL_TAGS[1], "]")) or (yield from scan.is_over())):
            if self._tool and self._streamed:
                _check_no_inner_brace_is_missing(self._streamed, self._tool)
            return True
        if (yield from scan.expect(",", "}")) == "}":
            return True
        yield from scan.space()
        return bool((yield from scan.take("}")))

    def _finish(self) -> Parsing[None]:
        tool = self._tool
        is_streamed = self._streamed is not None
        if tool is None or (tool.strict and not is_streamed) or (self._is_bare and self._unsent is None):
            raise Malformed
        declared = declared_keys(tool)
        if self._unsent is None:
            # The arguments stand beside the name, which then could also be one of them.
            arguments = {key: value for key, value in self._others.items() if key in declared}
            is_the_calls_own = arguments.get("type") == "function" or str(arguments.get("id")).startswith("call")
            if is_the_calls_own or (arguments and "name" in declared):
                raise Malformed
            self._unsent = spell_json(arguments)
        elif self._others.keys() - _ENVELOPE_KEYS or self._arguments_key in set(_OTHER_ARGUMENT_KEYS) & set(declared):
            raise Malformed
        yield from _check_no_more_arguments(self._scan, tool, _ENVELOPE_KEYS if self._num_outer_braces else ())
        if not is_streamed:
            _check_not_a_schema(parse_json(self._unsent), tool)
            self._calls.begin(tool)
        self._calls.finish(self._unsent)


def stream_arguments(scan: Scanner, calls: Calls, tool: Tool) -> Parsing[dict[str, Any]]:
    """Writes all of the object that comes next but its last brace."""
    calls.begin(tool)
    arguments: dict[str, Any] = parse_json((yield from read_value(scan, calls.write)))
    _check_not_a_schema(arguments, tool)
    return arguments


def read_lone_arguments(scan: Scanner, calls: Calls, tool: Tool) -> Parsing[None]:
    """For formats that name the tool outside the JSON."""
    yield from scan.space()
    if not (yield from scan.ahead("{")):
        raise Malformed
    yield from stream_arguments(scan, calls, tool)
    yield from _check_no_more_arguments(scan, tool)
    calls.finish("}")


def _check_no_more_arguments(scan: Scanner, tool: Tool, outer_keys: tuple[str, ...] = ()) -> Parsing[None]:
    """A brace too many ends a call early, and it must not run without the rest of its arguments."""
    if tool.strict:
        return
    end = scan.at
    declared = declared_keys(tool)
    yield from scan.run(_BRACES_AND_BLANKS)
    has_more = yield from scan.ahead("<parameter")
    if (yield from scan.take(",")):
        yield from scan.space()
        if not (yield from scan.ahead(*(spell_json(key) for key in outer_keys if key not in declared))):
            has_more = yield from scan.ahead(*QUOTES, *(f"{key}:" for key in declared))
    scan.at = end
    if has_more:
        raise Malformed


def _check_no_inner_brace_is_missing(arguments: dict[str, Any], tool: Tool) -> None:
    """An inner object that lost its brace has swallowed the arguments after it."""
    absent = set(declared_keys(tool)) - arguments.keys()
    last: object = arguments
    while isinstance(last, dict) and last and not tool.strict:
        if not absent.isdisjoint(last):
            raise Malformed
        last = next(reversed(last.values()))


def _check_not_a_schema(arguments: dict[str, Any], tool: Tool) -> None:
    """A model that lists its tools writes what looks like a call, with the schema under `parameters`."""
    is_schema = arguments.get("type") == "object" and isinstance(arguments.get("properties"), dict)
    declared = set(declared_keys(tool))
    if is_schema and not tool.strict and "properties" not in declared and arguments["properties"].keys() <= declared:
        raise Malformed


def _as_object(text: str) -> str:
    """Some models quote their arguments, as the API does."""
    value = parse_json(text)
    if isinstance(value, str):
        text = value.strip()
        value = parse_json(value.strip() or "null")
    if not isinstance(value, dict | None):
        raise Malformed
    if value is None:
        return "{}"
    return text
