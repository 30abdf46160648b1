"""A model's tokens as llguidance and masks need them."""

import bisect
import itertools
from collections.abc import Iterable, Iterator
from functools import lru_cache
from types import SimpleNamespace

import llguidance
import numpy as np

from tokenmill.text.grammar.rules import SPECIAL, Lexicon
from tokenmill.text.scanner import BLANKS

BLANK_BYTES = BLANKS.encode()
# Whatever a guide watches for ends in one of these.
_LAST_BYTES = frozenset(b":<>[]{")


class GrammarVocabulary:
    def __init__(self, lexicon: Lexicon) -> None:
        self.end_tokens = frozenset(lexicon.end_tokens)
        pieces = lexicon.pieces
        self._pieces = pieces
        self._mask_bytes = 4 * -(-len(pieces) // 32)
        self._of_byte = {piece[0]: token for token, piece in enumerate(pieces) if len(piece) == 1}
        marks = [token for token, piece in enumerate(pieces) if not _LAST_BYTES.isdisjoint(piece)]
        self._marks = sorted((self.text(token).translate(None, BLANK_BYTES), token) for token in marks)
        self.without = lru_cache(64)(self._without)
        source = _TokenizerSource(
            eos_token_id=lexicon.end_tokens[0], bos_token_id=None, tokens=pieces, spell=self.spell
        )
        self.tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(source), eos_token=lexicon.end_tokens)

    def text(self, token: int) -> bytes:
        piece = self._pieces[token]
        if piece.startswith(SPECIAL):
            return b""
        return piece

    def spell(self, text: bytes) -> list[int]:
        """A token for each byte. One that the vocabulary lacks becomes an end token, which no grammar takes midway."""
        return [self._of_byte.get(byte, min(self.end_tokens)) for byte in text]

    def starting_with(self, squeezed: bytes) -> Iterator[int]:
        """Among the tokens that could end a marker, those that start so once their blanks are left out."""
        rest = itertools.islice(self._marks, bisect.bisect_left(self._marks, (squeezed,)), None)
        return (token for _, token in itertools.takewhile(lambda mark: mark[0].startswith(squeezed), rest))

    def only(self, tokens: Iterable[int], also: bytes = b"") -> bytes:
        bits = int.from_bytes(also, "little")
        for token in tokens:
            bits |= 1 << token
        return bits.to_bytes(max(self._mask_bytes, len(also)), "little")

    def allowed(self, mask: bytes, limit: int) -> list[int]:
        """The tokens that a mask allows, or none if they are more than `limit`."""
        words = np.frombuffer(mask, "<u4")
        if np.count_nonzero(words) > limit:
            return []
        [indices] = words.nonzero()
        rows, bits = np.unpackbits(words[indices].view(np.uint8), bitorder="little").reshape(-1, 32).nonzero()
        tokens: list[int] = (32 * indices[rows] + bits).tolist()
        return tokens if len(tokens) <= limit else []

    def _without(self, tokens: frozenset[int]) -> bytes:
        bits = int.from_bytes(self.only(tokens), "little") ^ ((1 << len(self._pieces)) - 1)
        return bits.to_bytes(self._mask_bytes, "little")


class _TokenizerSource(SimpleNamespace):
    def __call__(self, text: bytes) -> list[int]:
        return list(self.spell(text))
