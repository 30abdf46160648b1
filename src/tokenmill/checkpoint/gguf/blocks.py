"""GGUF's types of tensor, taken apart into codes and scales with no arithmetic on either."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tokenmill.arrays import Array
from tokenmill.stored import E4M3, Coded, mxfp4, nvfp4

_FIRST = "F32 F16 Q4_0 Q4_1 - - Q5_0 Q5_1 Q8_0 Q8_1 Q2_K Q3_K Q4_K Q5_K Q6_K Q8_K IQ2_XXS IQ2_XS IQ3_XXS IQ1_S IQ4_NL"
TYPE_NAMES = {number: name for number, name in enumerate(_FIRST.split()) if name != "-"}
TYPE_NAMES |= {21: "IQ3_S", 22: "IQ2_S", 23: "IQ4_XS", 29: "IQ1_M", 30: "BF16", 34: "TQ1_0", 35: "TQ2_0", 39: "MXFP4"}
TYPE_NAMES |= {24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64", 40: "NVFP4", 41: "Q1_0", 42: "Q2_0", 43: "F8_E4M3"}
# So few that the arrays in between stay in the processor's cache.
_WEIGHTS_AT_ONCE = 1 << 18


def _words(data: Array, kind: str) -> Array:
    return np.ascontiguousarray(data).view(kind)


def _half(blocks: Array, at: int) -> Array:
    return _words(blocks[:, at : at + 2], "<f2")


def _planes(data: Array, run: int, bits: int) -> Array:
    """Each `run` of bytes holds several runs of codes, the first in its lowest bits."""
    # NumPy is slow over short axes, so this shifts whole arrays, and moves each run as one item.
    whole = np.ascontiguousarray(data)
    planes = [(whole >> shift & (1 << bits) - 1).view(f"V{run}") for shift in range(0, 8, bits)]
    return np.stack(planes, axis=-1).view(np.uint8).reshape(len(data), -1)


def _bit_fields(words: Array, bits: int, count: int) -> Array:
    """The first `count` numbers in each word, lowest bits first."""
    fields = [words >> (bits * index) & (1 << bits) - 1 for index in range(count)]
    return np.stack(fields, axis=-1).reshape(len(words), -1)


def _small(halves: int, fifth: bool) -> Callable[[Array], list[Array]]:
    def split(blocks: Array) -> list[Array]:
        codes = _planes(blocks[:, -16:], 16, 4)
        if fifth:
            codes |= np.unpackbits(blocks[:, -20:-16], axis=1, bitorder="little") << 4
        return [codes, *(_half(blocks, 2 * index) for index in range(halves))]

    return split


def _nested(blocks: Array) -> list[Array]:
    """Eight scales and eight offsets of six bits share twelve bytes."""
    a = blocks[:, 4:8]
    b = blocks[:, 8:12]
    c = blocks[:, 12:16]
    scales = np.hstack([a & 63, c & 15 | a >> 6 << 4])
    offsets = np.hstack([b & 63, c >> 4 | b >> 6 << 4])
    codes = _planes(blocks[:, -128:], 32, 4)
    if blocks.shape[1] > 144:
        codes |= _planes(blocks[:, 16:48], 32, 1) << 4
    return [codes, scales, offsets, _half(blocks, 0), -_half(blocks, 2)]


def _nested6(blocks: Array) -> list[Array]:
    codes = _planes(blocks[:, :128], 64, 4) | _planes(blocks[:, 128:192], 32, 2) << 4
    return [codes, blocks[:, 192:208].view(np.int8), _half(blocks, 208)]


def _nested2(blocks: Array) -> list[Array]:
    both = blocks[:, :16]
    return [_planes(blocks[:, 16:80], 32, 2), both & 15, both >> 4, _half(blocks, 80), -_half(blocks, 82)]


def _nested3(blocks: Array) -> list[Array]:
    codes = _planes(blocks[:, 32:96], 32, 2) | _planes(blocks[:, :32], 32, 1) << 2
    scales = _planes(blocks[:, 96:104], 8, 4) | _planes(blocks[:, 104:108], 4, 2) << 4
    return [codes, scales.view(np.int8) - 32, _half(blocks, 108)]


def _iq4_xs(blocks: Array) -> list[Array]:
    scales = _bit_fields(blocks[:, 4:8], 4, 2) | _bit_fields(blocks[:, 2:4], 2, 4) << 4
    return [_planes(blocks[:, 8:], 16, 4), scales.view(np.int8) - 32, _half(blocks, 0)]


def _runs(width: int, low: Array, high: Array | None, flags: Array) -> Array:
    """Codes as `Codebook` takes them, from each run's low byte of index, its high bits and its flags."""
    codes = np.zeros((*low.shape, width), np.uint8)
    codes[..., 0] = low
    if high is not None:
        codes[..., 1] = high
    codes[..., 2] = flags
    return codes


def _with_parity(signs: Array) -> Array:
    """Seven signs are stored, and the eighth makes the number of minuses even."""
    seven = signs.astype(np.uint8)
    return np.asarray(seven | np.bitwise_count(seven) << 7)


def _iq3_s(blocks: Array) -> list[Array]:
    high = np.unpackbits(blocks[:, 66:74], axis=1, bitorder="little")
    codes = _runs(4, blocks[:, 2:66], high, _bit_fields(blocks[:, 74:106], 4, 2))
    return [codes, _bit_fields(blocks[:, 106:], 4, 2), _half(blocks, 0)]


def _iq3_xxs(blocks: Array) -> list[Array]:
    """Each group has a word of four times seven signs, and then its scale."""
    words = _words(blocks[:, 66:], "<u4")
    signs = _bit_fields(_with_parity(_bit_fields(words, 7, 4)), 4, 2)
    return [_runs(4, blocks[:, 2:66], None, signs), words >> 28, _half(blocks, 0)]


def _iq2_s(blocks: Array) -> list[Array]:
    codes = _runs(8, blocks[:, 2:34], _bit_fields(blocks[:, 66:74], 2, 4), blocks[:, 34:66])
    return [codes, _bit_fields(blocks[:, 74:], 4, 2), _half(blocks, 0)]


def _iq2_xs(blocks: Array) -> list[Array]:
    """Each run has nine bits of index and seven signs."""
    upper = blocks[:, 3:66:2]
    codes = _runs(8, blocks[:, 2:66:2], upper & 1, _with_parity(upper >> 1))
    return [codes, _bit_fields(blocks[:, 66:], 4, 2), _half(blocks, 0)]


def _iq2_xxs(blocks: Array) -> list[Array]:
    """Each group has a word of four indices, and then a word as in IQ3_XXS."""
    words = _words(blocks[:, 2:], "<u4")
    signs = _with_parity(_bit_fields(words[:, 1::2], 7, 4))
    return [_runs(8, _words(words[:, ::2], "u1"), None, signs), words[:, 1::2] >> 28, _half(blocks, 0)]


def _iq1_s(blocks: Array) -> list[Array]:
    """Each group has 16 bits: three for each of four indices, three of scale, and one flag."""
    words = _words(blocks[:, 34:], "<u2")
    codes = _runs(8, blocks[:, 2:34], _bit_fields(words, 3, 4), (words >> 15).repeat(4, axis=1))
    return [codes, words >> 12 & 7, _half(blocks, 0)]


def _iq1_m(blocks: Array) -> list[Array]:
    """Each of the last four words has four scales, and then a nibble of the block's unit."""
    nibbles = _bit_fields(blocks[:, 32:48], 4, 2)
    words = _words(blocks[:, 48:], "<u2")
    unit = np.bitwise_or.reduce(words >> 12 << np.arange(0, 16, 4, dtype=np.uint16), axis=1)
    return [_runs(8, blocks[:, :32], nibbles & 7, nibbles >> 3), _bit_fields(words, 3, 4), unit.view("<f2")]


def _nvfp4(blocks: Array) -> list[Array]:
    """The scales have no sign, and llama.cpp reads E4M3's NaN as zero."""
    return [_planes(blocks[:, 4:], 8, 4), np.nan_to_num(E4M3)[blocks[:, :4] & 127]]


@dataclass(frozen=True)
class Block:
    weights: int
    size: int
    scheme: str
    split: Callable[[Array], list[Array]]

    def decode(self, rows: Array, row_scales: Array | None = None) -> Coded:
        """Only NVFP4 has `row_scales`, from a tensor of their own."""
        blocks = rows.reshape(-1, self.size)
        step = _WEIGHTS_AT_ONCE // self.weights
        pieces = [self.split(blocks[start : start + step]) for start in range(0, len(blocks), step)]
        codes, *fields = (np.concatenate(parts).reshape(len(rows), -1) for parts in zip(*pieces, strict=True))
        if self.scheme == "mxfp4":
            return mxfp4(codes, *fields)
        if self.scheme == "nvfp4":
            return nvfp4(codes, fields[0], np.ones(len(rows)) if row_scales is None else row_scales)
        return Coded(scheme=self.scheme, codes=codes, fields=tuple(fields))


BLOCKS = {
    "Q8_0": Block(weights=32, size=34, scheme="int8", split=lambda blocks: [blocks[:, 2:] ^ 128, _half(blocks, 0)]),
    "Q4_0": Block(weights=32, size=18, scheme="int4", split=_small(1, False)),
    "Q4_1": Block(weights=32, size=20, scheme="int4_offset", split=_small(2, False)),
    "Q5_0": Block(weights=32, size=22, scheme="int5", split=_small(1, True)),
    "Q5_1": Block(weights=32, size=24, scheme="int5_offset", split=_small(2, True)),
    "Q2_K": Block(weights=256, size=84, scheme="nested2", split=_nested2),
    "Q3_K": Block(weights=256, size=110, scheme="nested3", split=_nested3),
    "Q4_K": Block(weights=256, size=144, scheme="nested4", split=_nested),
    "Q5_K": Block(weights=256, size=176, scheme="nested5", split=_nested),
    "Q6_K": Block(weights=256, size=210, scheme="nested6", split=_nested6),
    "IQ4_NL": Block(weights=32, size=18, scheme="iq4_nl", split=_small(1, False)),
    "IQ4_XS": Block(weights=256, size=136, scheme="iq4_xs", split=_iq4_xs),
    "IQ3_S": Block(weights=256, size=110, scheme="iq3_s", split=_iq3_s),
    "IQ3_XXS": Block(weights=256, size=98, scheme="iq3_xxs", split=_iq3_xxs),
    "IQ2_S": Block(weights=256, size=82, scheme="iq2_s", split=_iq2_s),
    "IQ2_XS": Block(weights=256, size=74, scheme="iq2_xs", split=_iq2_xs),
    "IQ2_XXS": Block(weights=256, size=66, scheme="iq2_xxs", split=_iq2_xxs),
    "IQ1_M": Block(weights=256, size=56, scheme="iq1_m", split=_iq1_m),
    "IQ1_S": Block(weights=256, size=50, scheme="iq1_s", split=_iq1_s),
    "NVFP4": Block(weights=64, size=36, scheme="nvfp4", split=_nvfp4),
    "MXFP4": Block(
        weights=32, size=17, scheme="mxfp4", split=lambda blocks: [_planes(blocks[:, 1:], 16, 4), blocks[:, :1]]
    ),
}
FP8 = "F8_E4M3"
SCALED_TYPES = ("NVFP4", FP8)
"""A matrix of these may have a `.scale` tensor, with a factor for the whole or for each expert."""
SIZES = {
    "F32": (1, 4),
    "F16": (1, 2),
    "BF16": (1, 2),
    FP8: (1, 1),
    **{name: (block.weights, block.size) for name, block in BLOCKS.items()},
}
"""Weights and bytes in a block, for each supported type."""
