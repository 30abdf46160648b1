"""Decides how the torch backend holds each matrix, and what that takes. The server does this too, without torch."""

from collections.abc import Sequence
from typing import Literal

from tokenmill.arrays import Array
from tokenmill.backends.ops import Linear
from tokenmill.backends.precision import Patterns, Precision, Precisions
from tokenmill.models.spec import SILU, Activation
from tokenmill.stored import Stored

Form = Literal["dense", "fp8", "int4", "mxfp4"]

SPAN = 64
"""A byte of four-bit codes holds two columns that lie half of this apart, so each half has one scale."""
HELD_AS_INT4 = ("int4", "int4_zero", "int4_zero128")
_WIDEST_LAST = ("int4", "fp8", "none")
# The scaled matmul takes only whole tiles.
_FP8_MULTIPLE = 16


class Forms(Precisions):
    advice = ""
    tables = "; the embedding and lm_head stay floats on this backend"

    def __init__(self, default: Precision, patterns: Patterns, has_fp8: bool) -> None:
        super().__init__(default, patterns)
        self._has_fp8 = has_fp8
        self._widened: set[str] = set()

    def form(self, linears: Sequence[Linear], table: bool) -> Form:
        """Rows of a table are looked up, so it is always dense."""
        if table:
            return "dense"
        parts = [part for linear in linears for part in linear.parts]
        wanted = max((self.wanted(part, False) for part in parts), key=_WIDEST_LAST.index)
        schemes = {part.scheme for part in parts}
        origins = {part.origin for part in parts}
        if schemes == {"mxfp4"}:
            return "mxfp4"
        if schemes <= set(HELD_AS_INT4):
            return "int4"
        if wanted == "none" and origins == {"FP8"} and self._has_fp8:
            wanted = "fp8"
        tiled = all(size % _FP8_MULTIPLE == 0 for part in parts for size in (part.rows, part.columns))
        if wanted == "none" or (wanted == "fp8" and not tiled):
            self._widened.update(part.origin for part in parts if part.origin)
            return "dense"
        self.note_rounded(parts, wanted)
        return "int4" if wanted == "int4" else "fp8"

    def notices(self) -> list[str]:
        notices = super().notices()
        if self._widened:
            formats = ", ".join(sorted(self._widened))
            notices.append(f"Widened: {formats} weights have no GPU kernel here, so they are held as floats")
        return notices


def size_of(form: Form, parts: Sequence[Stored], float_bytes: int) -> int:
    rows = sum(part.rows for part in parts)
    columns = parts[0].columns
    num_spans = -(-columns // SPAN)
    # A span is two groups. Each has a 16-bit scale, and under int4 a byte for its zero point.
    row_bytes = {
        "dense": columns * float_bytes,
        "fp8": columns + 4,
        "int4": num_spans * (SPAN // 2 + 2 * 3),
        "mxfp4": num_spans * (SPAN // 2 + 2 * 2),
    }
    return rows * row_bytes[form]


class Counting:
    """Takes a backend's place while a model is built, and only adds up."""

    def __init__(self, forms: Forms, float_bytes: int) -> None:
        self.used = 0
        self._forms = forms
        self._float_bytes = float_bytes

    def matrix(self, weights: Linear, name: str = "", sensitive: bool = False) -> None:
        self._add([weights], sensitive)

    def lookup_table(self, weights: Linear, name: str = "") -> None:
        self._add([weights], True)

    def gated_matrix(self, gate_up: Linear, activation: Activation = SILU, name: str = "") -> None:
        self._add([gate_up], False)

    def expert_matrices(
        self, router: Linear, gate_ups: Sequence[Linear], downs: Sequence[Linear], activation: Activation
    ) -> tuple[None, None, None]:
        self.used += size_of("dense", router.parts, self._float_bytes)
        self._add(gate_ups, False)
        self._add(downs, False)
        return None, None, None

    def norm(self, weight: Array, epsilon: float) -> None:
        self.used += 4 * len(weight)

    def _add(self, copies: Sequence[Linear], table: bool) -> None:
        self.used += len(copies) * size_of(self._forms.form(copies, table), copies[0].parts, self._float_bytes)
