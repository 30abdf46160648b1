"""Reads text that is still arriving. A reader is a generator that yields whenever it must wait for more."""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

Result = TypeVar("Result")
Parsing = Generator[None, None, Result]

BLANKS = " \t\r\n"
_SPACE = re.compile(f"[{BLANKS}]*")
UNMARKED = re.compile("[^<]*")


class Malformed(Exception):
    """The text is not what the reader needs."""


class Scanner:
    """Only `some` can tell how the text was split, so a reader that treats its results alike is the same at
    every split. Patterns are runs of one class of character.
    """

    def __init__(self) -> None:
        self.text = ""
        self.at = 0
        self.ended = False
        self.is_cut = False
        """Whether something other than the model ended the text."""

    def peek(self) -> Parsing[str]:
        """The next character, or nothing at the end."""
        while self.at == len(self.text) and not self.ended:
            yield
        return self.text[self.at : self.at + 1]

    def is_over(self) -> Parsing[bool]:
        """Whether the model chose to end the text here."""
        return not (yield from self.peek()) and not self.is_cut

    def next(self) -> Parsing[str]:
        character = yield from self.peek()
        if not character:
            raise Malformed
        self.at += 1
        return character

    def ahead(self, *words: str) -> Parsing[str]:
        """The first of `words` that comes next, or nothing."""
        for word in words:
            while len(self.text) - self.at < len(word) and not self.ended and word.startswith(self.text[self.at :]):
                yield
            if self.text.startswith(word, self.at):
                return word
        return ""

    def take(self, *words: str) -> Parsing[str]:
        word = yield from self.ahead(*words)
        self.at += len(word)
        return word

    def expect(self, *words: str) -> Parsing[str]:
        """Takes one of `words`, after any space."""
        yield from self.space()
        word = yield from self.take(*words)
        if not word:
            self.skip_stump(*words)
            raise Malformed
        return word

    def skip_stump(self, *words: str) -> bool:
        """Goes to the end, if the text ends partway through one of `words`."""
        stump = self.ended and any(word.startswith(self.text[self.at :]) for word in words)
        if stump:
            self.at = len(self.text)
        return stump

    def skip(self, *words: str, once: bool = False) -> Parsing[None]:
        """For words that a call is whole without, which models both leave out and repeat."""
        while True:
            end = self.at
            yield from self.space()
            if not (yield from self.take(*words)):
                break
            if once:
                return
        if not self.skip_stump(*words):
            self.at = end

    def some(self, pattern: re.Pattern[str]) -> Parsing[str]:
        """As much of a run as has arrived. It is empty only where the run ends."""
        yield from self.peek()
        match = pattern.match(self.text, self.at)
        assert match is not None
        self.at = match.end()
        return match[0]

    def run(self, pattern: re.Pattern[str]) -> Parsing[str]:
        start = self.at
        while (yield from self.some(pattern)):
            pass
        return self.text[start : self.at]

    def space(self) -> Parsing[str]:
        return self.run(_SPACE)

    def bounded(self, read: "Callable[[Scanner], Parsing[None]]", *ends: str) -> Parsing[None]:
        """Runs a reader that sees the text as ending before any of `ends`, each of which starts with a <."""
        start = self.at
        inner = Scanner()
        try:
            for _ in read(inner):
                if not (yield from self.peek()) or (yield from self.ahead(*ends)):
                    inner.ended = True
                else:
                    inner.text += (yield from self.some(UNMARKED)) or (yield from self.next())
        finally:
            self.at = start + inner.at
