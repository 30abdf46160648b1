"""Reads calls that lack their format's opening marker.

Such text could be an example. It is a call only if it is the whole answer, or if it ends the reply with the format's
closing marker. Markdown code never is.
"""

from collections.abc import Iterable

from tokenmill.text.scanner import Malformed, Parsing, Scanner
from tokenmill.text.tools.calls import Calls, Unguided
from tokenmill.text.tools.formats import LFM2, LLAMA, CallFormat
from tokenmill.text.tools.json_calls import read_calls
from tokenmill.text.tools.keyword_calls import read_python_calls
from tokenmill.text.tools.xml_calls import read_function

# Qwen2.5-Coder makes up a tag of its own.
_WRAPPERS = ("tools", "tool", "tool_calls", "function", "function_call", "function-call", "function_calls")
_OPENING_TAGS = tuple(f"<{name}>" for name in _WRAPPERS)
_CLOSING_TAGS = tuple(f"</{name}>" for name in _WRAPPERS)
_FUNCTION = "<function="


def unmarked_openers(form: CallFormat | None, tool_names: Iterable[str]) -> tuple[str, ...]:
    openers = ("{", "[", _FUNCTION, *_OPENING_TAGS)
    if form is not None and form.body == "named":
        return (*openers, *(f"{name}[ARGS]" for name in tool_names))
    return openers


def read_unmarked(scan: Scanner, calls: Calls, form: CallFormat, follows_text: bool) -> Parsing[None]:
    """Reads to the end of the reply, or raises `Malformed`."""
    calls = Unguided(calls)
    # Only these formats have a closing marker.
    if follows_text and form.tags[1] not in form.markers:
        raise Malformed
    while True:
        is_wrapped = yield from scan.take(*_OPENING_TAGS)
        yield from scan.space()
        yield from _read_body(scan, calls, form)
        yield from scan.space()
        has_marker = yield from scan.take(form.tags[1])
        if is_wrapped:
            yield from scan.skip(*_CLOSING_TAGS)
        if follows_text and not has_marker:
            raise Malformed
        yield from scan.space()
        if (yield from scan.is_over()):
            return
        # Later calls may have their marker.
        yield from scan.take(form.openers[0])


def _read_body(scan: Scanner, calls: Calls, form: CallFormat) -> Parsing[None]:
    start = scan.at
    is_list = yield from scan.take("[")
    yield from scan.space()
    is_json = yield from scan.ahead("{")
    scan.at = start
    if is_json:
        # A tool's definition has `parameters`, so a list of the tools would pass for calls.
        yield from read_calls(scan, calls, bare=True, argument_keys=("arguments",))
    elif is_list and form in (LLAMA, LFM2):
        yield from read_python_calls(scan, calls)
    elif (yield from scan.ahead(_FUNCTION)):
        yield from read_function(scan, calls)
    elif form.body == "named":
        yield from form.read(scan, calls)
    else:
        raise Malformed
