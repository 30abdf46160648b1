"""Reads strings and JSON values as models write them, and passes them on as valid JSON while they arrive."""

import re
from collections.abc import Callable

from tokenmill.text.scanner import Malformed, Parsing, Scanner
from tokenmill.text.tools.calls import spell_json

Write = Callable[[str], None]

CONSTANTS = {"true": "true", "false": "false", "null": "null", "True": "true", "False": "false", "None": "null"}
QUOTES = ('"', "'")

_IN_STRING = re.compile(r"""[^"'\\<\x00-\x1f]*""")
_WORD = re.compile(r"[\w.+-]*")
_BLANKS_AND_COLONS = re.compile(r"[ \t\r\n:]*")
_HEX_DIGITS = frozenset("0123456789abcdefABCDEF")
_CONTROL_ESCAPES = frozenset("bfnrt")
_NO_ESCAPE = ""
_BACKSLASH = "\\\\"


def _discard(_: str) -> None:
    pass


def read_string(scan: Scanner, closers: tuple[str, ...], write: Write = _discard, is_raw: bool = False) -> Parsing[str]:
    """Starts after the opening quote. Returns what JSON would have between its quotes.

    A bare newline is escaped, and a backslash that begins no escape, as in `\\d+`, stands for itself.
    """
    pieces = []
    escapes: set[str] = set()
    has_bare_apostrophe = False
    while not (yield from scan.take(*closers)):
        piece = yield from scan.some(_IN_STRING)
        if not piece:
            character = yield from scan.next()
            if character != "\\":
                piece = spell_json(character)[1:-1]
                has_bare_apostrophe |= character == "'"
            elif is_raw:
                piece = spell_json(character + (yield from scan.next()))[1:-1]
            else:
                piece = yield from _read_escape(scan)
                escapes.add(piece)
                piece = piece or _BACKSLASH
        pieces.append(piece)
        write(piece)
    # Beside a stray backslash, as in C:\dir\new or \\host\dir, any other may stand for itself too.
    if _NO_ESCAPE in escapes and escapes - {_NO_ESCAPE, "'", '\\"'}:
        raise Malformed
    # In print('it\'s'), the backslash may be the code's own.
    if has_bare_apostrophe and "'" in escapes:
        raise Malformed
    return "".join(pieces)


def _read_escape(scan: Scanner) -> Parsing[str]:
    """Starts after the backslash. If no escape follows, it takes and returns nothing."""
    start = scan.at
    letter = yield from scan.next()
    if letter == "'":
        return letter
    if letter in '"\\/' or letter in _CONTROL_ESCAPES:
        return f"\\{letter}"
    num_digits = {"u": 4, "x": 2, "U": 8}.get(letter)
    if num_digits and (yield from _takes_hex_digits(scan, num_digits)):
        if letter == "u":
            return f"\\{scan.text[start : scan.at]}"
        # This is either Python's escape, or source code that has one.
        raise Malformed
    scan.at = start
    return _NO_ESCAPE


def _takes_hex_digits(scan: Scanner, count: int) -> Parsing[bool]:
    for _ in range(count):
        if (yield from scan.peek()) not in _HEX_DIGITS:
            return False
        scan.at += 1
    return True


def read_value(scan: Scanner, write: Write = _discard) -> Parsing[str]:
    """Finds where a value ends, which does not make it valid. `write` gets all but its last character.

    It mends Python's and JavaScript's spellings: single quotes, True and None, bare keys and trailing commas.
    """
    yield from scan.space()
    if not (yield from scan.ahead("{", "[", *QUOTES)):
        return (yield from _read_word(scan))
    pieces: list[str] = []

    def emit(piece: str) -> None:
        pieces.append(piece)
        write(piece)

    depth = 0
    while True:
        piece = yield from scan.take("{", "[", "}", "]", ",", *QUOTES)
        if piece in QUOTES:
            emit('"')
            yield from read_string(scan, (piece,), emit)
            piece = '"'
        elif piece == ",":
            blanks = yield from scan.space()
            is_trailing = yield from scan.ahead("}", "]")
            piece = blanks if is_trailing else piece + blanks
        elif piece:
            depth += 1 if piece in "{[" else -1
        else:
            piece = (yield from scan.run(_BLANKS_AND_COLONS)) or (yield from _read_word(scan))
        if not depth:
            return "".join(pieces) + piece
        emit(piece)


def _read_word(scan: Scanner) -> Parsing[str]:
    word = yield from scan.run(_WORD)
    if word.isidentifier() and (yield from scan.ahead(":")):
        return spell_json(word)
    if word in CONSTANTS:
        return CONSTANTS[word]
    if not word or word[0] not in "-0123456789":
        raise Malformed
    return word
