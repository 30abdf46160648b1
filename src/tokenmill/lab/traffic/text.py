"""Turns planned blocks into text that no earlier run has sent."""

import secrets
from dataclasses import dataclass

import numpy as np

from tokenmill.lab.traffic.plan import Turn, block_id

# Common enough to be one token each, with a leading space, in any large vocabulary.
_WORDS = """
act add age air arm art bad bag ball bank bar base bed best big bill bird black block blue board body book box boy
call camp car card care case cat cell city class clear close club code cold color cook cost cup cut dark data date day
deal deep dog door draw dream drive drop dry earth east edge egg end eye face fact fair fall farm fast field file film
fine fire fish five flat floor flow food foot form four free front fruit full game gas gift glass goal gold good green
group hair half hall hand hard head heart heat high home hope hot hour house ice idea job key kind king land large
last law left leg level life light line list long low mail main map mark mind month moon music name net new news night
north note oil old open order page paper part path plan plant play point pool port post power price quick race rain
red rest rich right ring river road rock room root rule safe salt school sea seat seed shape ship shop short side sign
site size skin sky slow small snow soft song sound south space speed star state step stone store story street sun
table task team test text time tool top town track train tree trip type unit view voice walk wall warm water wave week
west wheel white wide wild wind wood word work world year young zone
"""
_TABLE = np.array([f" {word}".encode() for word in _WORDS.split()], dtype="S8").view(np.uint64)
# Enough words that two prompts almost never begin alike by chance.
_MARK_WORDS = 4
CHARACTERS_PER_TOKEN = 4


def made_up(blocks: list[int], words: list[int] | np.ndarray, key: int = 0) -> str:
    """Each word is a hash of its block and its place there, so equal blocks cost no memory to repeat."""
    counts = np.asarray(words)
    places = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    mixed = np.repeat(np.array(blocks, np.uint64) ^ np.uint64(key), counts)
    mixed += places.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        mixed = (mixed ^ (mixed >> np.uint64(31))) * np.uint64(multiplier)
    picks = ((mixed >> np.uint64(32)) * np.uint64(len(_TABLE))) >> np.uint64(32)
    return _TABLE.take(picks.view(np.int64)).tobytes().translate(None, b"\0")[1:].decode()


@dataclass(frozen=True)
class TokenCalibration:
    """How an endpoint counts our text. The defaults hold for the usual tokenizers, but for the template."""

    tokens_a_word: float = 1
    # The chat template's own tokens around one message, and around a system prompt and one message.
    template: int = 0
    template_with_system: int = 0


class PromptWriter:
    def __init__(self, gauge: TokenCalibration, length_scale: float) -> None:
        self.gauge = gauge
        self._scale = length_scale
        self._secret = secrets.randbits(64)

    def scaled(self, tokens: int) -> int:
        return max(1, round(tokens * self._scale))

    def cache_salt(self, salt: int) -> str:
        """Equal for just those conversations that may share text."""
        return f"{block_id(self._secret, salt):x}"

    def write_each(self, turn: Turn) -> list[str]:
        """Each block as a text of its own."""
        pairs = zip(turn.blocks, turn.lengths, strict=True)
        return [made_up([block], [self.scaled(length)], self._secret) for block, length in pairs]

    def write(self, turn: Turn, salt: int, template: int = 0, opens: bool = True) -> tuple[str, int]:
        """The text, and the tokens that it is meant to have with the `template` that comes before it."""
        key = block_id(self._secret, salt)
        if turn.text is not None:
            size = self.scaled(len(turn.text))
            text = (turn.text * (size // len(turn.text) + 1))[:size]
            if opens:
                text = f"({made_up([0], [_MARK_WORDS], key)}) {text}"
            return text, template + len(text) // CHARACTERS_PER_TOKEN
        # The template stands in for the first tokens, so that shared lengths stay what they were.
        # Rounding where each block ends, not its length, keeps long prompts from drifting.
        tokens = np.cumsum(turn.lengths) * self._scale
        ends = np.rint(np.maximum(tokens - template, 0) / self.gauge.tokens_a_word).astype(np.int64)
        ends[-1] = max(ends[-1], 1, min(_MARK_WORDS, round(tokens[-1] / self.gauge.tokens_a_word)))
        ends[1:] -= ends[:-1].copy()
        return made_up(turn.blocks, ends, key), max(1, round(tokens[-1]))
