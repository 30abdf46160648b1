"""Decides the form in which each matrix is held."""

from collections import Counter
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Literal

from tokenmill.errors import SettingsError
from tokenmill.settings import Quantization
from tokenmill.stored import SCHEMES, Stored

Patterns = Sequence[tuple[str, Quantization]]
Precision = Quantization | Literal["exact"]
"""Where `none` falls back to int8, `exact` falls back to float32."""

_BITS = {"int4": 4, "int8": 8, "none": 32, "exact": 32}


class Precisions:
    advice = ", which `tokenmill quality` can measure"
    tables = ", or lm_head"

    def __init__(self, default: Precision, patterns: Patterns = ()) -> None:
        self._default = default
        self._patterns = patterns
        self._matched: set[str] = set()
        self._rounded: Counter[tuple[str, str]] = Counter()

    def choose(self, copies: Sequence[Sequence[Stored]], sensitive: bool, may_differ: bool) -> list[str]:
        """A scheme for each part of a stack, which is the same in all its copies, such as experts."""
        parts = [part for copy in copies for part in copy]
        places = list(zip(*copies, strict=True))
        wanted = max((self.wanted(part, sensitive) for part in parts), key=_BITS.__getitem__)
        target = "int8" if wanted == "none" else wanted
        if wanted == "exact" or (wanted == "none" and not any(part.origin or part.scheme in SCHEMES for part in parts)):
            return [unrounded(parts)] * len(places)

        if _can_keep_codes(places, wanted):
            stored = [place[0].scheme for place in places]
            if len(set(stored)) == 1:
                return stored
            kept = [_beside_codes(place[0], wanted) for place in places]
            if may_differ and len(set(kept)) > 1:
                self.note_rounded([part for part in parts if part.scheme not in SCHEMES], target)
                return kept
            # Only narrow matrices have parts that cannot be held apart, so floats cost little.
            if not may_differ and wanted == "none":
                return ["float32"] * len(places)
        self.note_rounded(parts, target)
        return [target] * len(places)

    def note_rounded(self, parts: Sequence[Stored], target: str) -> None:
        self._rounded.update((part.origin, target) for part in parts if part.origin)

    def notices(self) -> list[str]:
        return [
            f"Rounded again: {count:,} matrices from {origin} to {target}{self.advice}"
            for (origin, target), count in self._rounded.items()
        ]

    def check_patterns(self) -> None:
        for pattern, _ in self._patterns:
            if pattern not in self._matched:
                raise SettingsError(
                    f"--layer-quantization {pattern} is the first match for no matrix. Names are like "
                    f"model.layers.0.self_attn.q_proj or model.layers.0.mlp.down_proj{self.tables}."
                )

    def wanted(self, part: Stored, sensitive: bool) -> Precision:
        for pattern, precision in self._patterns:
            if any(fnmatchcase(module, pattern) for module in part.modules):
                self._matched.add(pattern)
                return precision
        if sensitive and self._default == "int4":
            return "int8"
        return self._default


def _can_keep_codes(places: Sequence[Sequence[Stored]], wanted: Precision) -> bool:
    """Whether some parts are quantized, none more finely than is wanted, and all copies alike."""
    schemes = [{part.scheme for part in place} for place in places]
    bits = [SCHEMES[scheme].bits for scheme in set().union(*schemes) if scheme in SCHEMES]
    return bool(bits) and max(bits) <= _BITS[wanted] and all(len(each) == 1 for each in schemes)


def _beside_codes(part: Stored, wanted: Precision) -> str:
    """The scheme of a part whose stack keeps its codes."""
    if part.scheme in SCHEMES:
        return part.scheme
    if wanted != "none":
        return wanted
    return "int8" if part.origin else part.scheme


def unrounded(parts: Sequence[Stored]) -> str:
    """The narrowest type of float that holds them all."""
    [first, *others] = {part.scheme for part in parts}
    if others or first in SCHEMES:
        return "float32"
    return first
