"""A matrix as a checkpoint stores it. Rows are read on demand, so no tensor need ever be in memory whole."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from tokenmill.arrays import Array, to_float32

Rows = NDArray[np.intp]

_SLAB_WEIGHTS = 8 << 20
# The sixteen four-bit floats, doubled.
MXFP4_LEVELS = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], np.float32)
_IQ4_LEVELS = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.float32)


@dataclass(frozen=True)
class Codebook:
    """The runs of weights that one of GGUF's IQ1, IQ2 and IQ3 types chooses from.

    A run's bytes of codes are one little-endian number: its index, and from bit 16 on, its flags.
    """

    gguf_type: str
    is_signed: bool = True
    """If so, each weight has a flag, which is its sign. If not, a run's one flag moves it down an eighth, not up."""

    @cached_property
    def _grid(self) -> tuple[Array, Array]:
        """The distinct values, and each entry's places among them."""
        # Only these types need the package, which is slow to import.
        from gguf import quants

        kind = getattr(quants, self.gguf_type)
        kind.init_grid()
        grid = kind.grid.reshape(kind.grid_shape)
        values = np.unique(grid)
        return values, np.searchsorted(values, grid).astype(np.uint8)

    @property
    def entries(self) -> Array:
        """A row of codes for each index."""
        return self._grid[1]

    @property
    def levels(self) -> Array:
        """The whole number that `code + 8 * flag` stands for."""
        values = np.resize(self._grid[0], 8).astype(np.int8)
        if self.is_signed:
            return np.concatenate([values, -values])
        return np.concatenate([8 * values + 1, 8 * values - 1])

    def look_up(self, codes: NDArray[np.uint8]) -> Array:
        num_entries, width = self.entries.shape
        runs = np.ascontiguousarray(codes).view(f"<u{width}")
        flags = (runs >> 16).astype(np.uint8)[..., None]
        if self.is_signed:
            flags = np.unpackbits(flags, axis=-1, count=width, bitorder="little")
        picked = self.entries[runs & (num_entries - 1)] | (flags & 1) << 3
        return np.asarray(self.levels.astype(np.float32)[picked.reshape(codes.shape)])


@dataclass(frozen=True)
class Scheme:
    """How codes become weights."""

    bits: int
    """The least precision that holds it as it is."""
    formula: Callable[..., Array]
    """Takes the codes, or their levels if it has those, and then each field spread over its columns."""
    levels: Array | None = None
    codebook: Codebook | None = None

    def levels_of(self, codes: NDArray[np.uint8]) -> Array:
        if self.codebook:
            return self.codebook.look_up(codes)
        if self.levels is not None:
            return np.asarray(self.levels[codes])
        return codes.astype(np.float32)


def _codebook_scheme(bits: int, codebook: Codebook, divisor: int) -> Scheme:
    return Scheme(bits, lambda level, scale, unit: unit * (2 * scale + 1) / divisor * level, codebook=codebook)


SCHEMES = {
    "int4": Scheme(4, lambda code, scale: scale * (code - 8)),
    "int5": Scheme(5, lambda code, scale: scale * (code - 16)),
    "int8": Scheme(8, lambda code, scale: scale * (code - 128)),
    **{f"int{bits}_offset": Scheme(bits, lambda code, scale, offset: scale * code + offset) for bits in (4, 5)},
    **dict.fromkeys(("int4_zero", "int4_zero128"), Scheme(4, lambda code, scale, zero: scale * (code - zero))),
    **{
        f"nested{bits}": Scheme(bits, lambda code, scale, offset, unit, shift: unit * scale * code + shift * offset)
        for bits in (2, 4, 5)
    },
    "nested3": Scheme(3, lambda code, scale, unit: unit * scale * (code - 4)),
    "nested6": Scheme(6, lambda code, scale, unit: unit * scale * (code - 32)),
    "mxfp4": Scheme(4, lambda level, scale: scale * level, MXFP4_LEVELS),
    "nvfp4": Scheme(4, lambda level, scale, row_scale: scale * row_scale * level, MXFP4_LEVELS),
    "iq4_nl": Scheme(4, lambda level, scale: scale * level, _IQ4_LEVELS),
    "iq4_xs": Scheme(4, lambda level, scale, unit: unit * scale * level, _IQ4_LEVELS),
    "iq3_s": _codebook_scheme(3, Codebook("IQ3_S"), divisor=1),
    "iq3_xxs": _codebook_scheme(3, Codebook("IQ3_XXS"), divisor=4),
    "iq2_s": _codebook_scheme(2, Codebook("IQ2_S"), divisor=8),
    "iq2_xs": _codebook_scheme(2, Codebook("IQ2_XS"), divisor=8),
    "iq2_xxs": _codebook_scheme(2, Codebook("IQ2_XXS"), divisor=8),
    "iq1_m": _codebook_scheme(1, Codebook("IQ1_M", is_signed=False), divisor=8),
    "iq1_s": _codebook_scheme(1, Codebook("IQ1_S", is_signed=False), divisor=8),
}


@dataclass(frozen=True)
class Coded:
    """Quantized rows: a byte for each weight, and fields that each have a number for a run of columns."""

    scheme: str
    codes: NDArray[np.uint8]
    fields: tuple[Array, ...]

    def cut(self, columns: range) -> Self:
        """A field that covers more than the cut allows is repeated for narrower runs, so no weight changes."""

        def of(field: Array) -> Array:
            width = self.codes.shape[1] // field.shape[1]
            run = math.gcd(width, columns.start, columns.stop)
            return field.repeat(width // run, axis=1)[:, columns.start // run : columns.stop // run]

        return replace(self, codes=self.codes[:, columns.start : columns.stop], fields=tuple(map(of, self.fields)))

    def floats(self) -> NDArray[np.float32]:
        spread = (to_float32(field).repeat(self.codes.shape[1] // field.shape[1], axis=1) for field in self.fields)
        scheme = SCHEMES[self.scheme]
        with np.errstate(all="ignore"):
            return scheme.formula(scheme.levels_of(self.codes), *spread)


def mxfp4(codes: NDArray[np.uint8], exponents: NDArray[np.uint8]) -> Coded:
    # The two lowest would be subnormal, which is slow and as good as zero.
    return Coded(
        scheme="mxfp4", codes=codes, fields=(((exponents.clip(1).astype(np.uint32) - 1) << 23).view(np.float32),)
    )


def nvfp4(codes: NDArray[np.uint8], scales: Array, row_scales: Array) -> Coded:
    """`scales` has one for every 16 columns. Each is an E4M3 number, and none is negative."""
    # The levels are doubled.
    return Coded(scheme="nvfp4", codes=codes, fields=(scales, row_scales.astype(np.float32).reshape(-1, 1) / 2))


def _e4m3_values() -> Array:
    exponent, fraction = np.divmod(np.arange(128), 8)
    size = np.ldexp(fraction + 8.0 * (exponent > 0), np.maximum(exponent, 1) - 10)
    size[-1] = np.nan
    return np.concatenate([size, -size]).astype(np.float32)


E4M3 = _e4m3_values()
"""The value of each byte, as an eight-bit float."""


@dataclass(frozen=True)
class Stored:
    name: str
    """In its file."""
    rows: int
    columns: int
    scheme: str
    """What `read` gives: one of `SCHEMES`, or a type of float."""
    read: Callable[[Rows], Array | Coded]
    origin: str = ""
    """The quantization that it has been through, if any."""
    modules: tuple[str, ...] = ()
    """Its names in the shared decoder, which are the same for every family and format."""

    def select(self, rows: Rows) -> Self:
        return replace(self, rows=len(rows), read=lambda wanted: self.read(rows[wanted]))

    def cut(self, columns: range) -> Self:
        def read(rows: Rows) -> Array | Coded:
            piece = self.read(rows)
            if isinstance(piece, Coded):
                return piece.cut(columns)
            return piece[:, columns.start : columns.stop]

        return replace(self, columns=len(columns), read=read)

    def split(self, *sizes: int) -> list[Self]:
        return [self.select(rows) for rows in np.split(np.arange(self.rows), np.cumsum(sizes)[:-1])]

    def floats(self, rows: Rows | None = None) -> NDArray[np.float32]:
        piece = self.read(np.arange(self.rows) if rows is None else rows)
        if isinstance(piece, Coded):
            return piece.floats()
        return to_float32(piece)


def slabs(rows: int, columns: int) -> Iterator[Rows]:
    """Runs of rows that take little memory even as floats. Each starts at a multiple of 32."""
    size = max(1, _SLAB_WEIGHTS // columns // 32) * 32
    return (np.arange(start, min(start + size, rows)) for start in range(0, rows, size))
