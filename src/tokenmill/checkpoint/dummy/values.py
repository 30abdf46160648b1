"""Random matrices of any size and scheme, as fast as memory can be copied.

Each row is a window on one long row of random weights, at a place that depends only on the matrix's name and the
row's number. So every rank and every start gets the same model, however it reads the rows.
"""

import math
from collections.abc import Callable

import numpy as np
import xxhash
from numpy.lib.stride_tricks import sliding_window_view

from tokenmill.arrays import BFLOAT16, Array
from tokenmill.checkpoint.gguf.blocks import BLOCKS
from tokenmill.stored import SCHEMES, Coded, Rows

_POOL_WEIGHTS = 1 << 21
# No scheme has a longer block, so a window may start at any multiple of this.
_BLOCK_WEIGHTS = 256
_ZERO_POINT_GROUPS = {"int4_zero": 32, "int4_zero128": 128}
# Their levels are symmetric, and their scales cannot be negative.
_UNSIGNED_SCALES = ("mxfp4", "nvfp4")
# The odd constant of Fibonacci hashing.
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def seed_of(name: str) -> int:
    return xxhash.xxh3_64_intdigest(name.encode())


class RandomRows:
    def __init__(self) -> None:
        self._pools: dict[tuple[str, int], Array | Coded] = {}

    def reader(self, name: str, columns: int, scheme: str, deviation: float) -> Callable[[Rows], Array | Coded]:
        """For weights of mean zero, whose standard deviation is within a factor of 2 of `deviation`."""
        key = (scheme, round(math.log2(deviation)))
        seed = np.uint64(seed_of(name))

        def read(rows: Rows) -> Array | Coded:
            if key not in self._pools:
                self._pools[key] = _pool(scheme, 2.0 ** key[1])
            pool = self._pools[key]
            hashes = _scrambled(rows.astype(np.uint64) + seed)
            if not isinstance(pool, Coded):
                return _windows(pool, hashes % (_POOL_WEIGHTS - columns), columns)
            starts = hashes % ((_POOL_WEIGHTS - columns) // _BLOCK_WEIGHTS) * _BLOCK_WEIGHTS
            fields = tuple(_windows(field, starts, columns) for field in pool.fields)
            return Coded(scheme=scheme, codes=_windows(pool.codes, starts, columns), fields=fields)

        return read


def _scrambled(numbers: Array) -> Array:
    for _ in range(2):
        numbers = numbers * _GOLDEN
        numbers ^= numbers >> np.uint64(32)
    return numbers.astype(np.int64) & (1 << 62) - 1


def _windows(row: Array, starts: Array, columns: int) -> Array:
    """`row` may be a field, which has one number for a run of weights."""
    run = _POOL_WEIGHTS // row.shape[1]
    return np.asarray(sliding_window_view(row[0], -(-columns // run))[starts // run])


def _pool(scheme: str, deviation: float) -> Array | Coded:
    generator = np.random.default_rng(seed_of(scheme))
    if scheme not in SCHEMES:
        floats = generator.standard_normal((1, _POOL_WEIGHTS), np.float32) * np.float32(deviation)
        if scheme == "bfloat16":
            return (floats.view(np.uint32) >> 16).astype(np.uint16).view(BFLOAT16)
        return floats.astype(scheme)

    unit = _unit_pool(scheme, generator)
    # A power of two is exact in every type of scale.
    factor = np.float32(2.0 ** round(math.log2(deviation / unit.floats().std())))
    fields = [field * factor if field.dtype.kind == "f" else field for field in unit.fields]
    if scheme == "nvfp4":
        # The rows' scale is enough, and the groups' must stay an E4M3 number.
        fields[0] = unit.fields[0]
    return Coded(scheme=scheme, codes=unit.codes, fields=tuple(fields))


def _unit_pool(scheme: str, generator: np.random.Generator) -> Coded:
    """Random codes. Each float scale is 1 or -1, so that the mean is zero whatever the levels are."""
    if scheme in _ZERO_POINT_GROUPS:
        groups = (1, _POOL_WEIGHTS // _ZERO_POINT_GROUPS[scheme])
        codes = generator.integers(16, size=(1, _POOL_WEIGHTS), dtype=np.uint8)
        fields: tuple[Array, ...] = (np.ones(groups, np.float32), np.full(groups, 8, np.uint8))
        random = Coded(scheme=scheme, codes=codes, fields=fields)
    else:
        block = next(block for block in BLOCKS.values() if block.scheme == scheme)
        data = generator.integers(256, size=(1, _POOL_WEIGHTS // block.weights * block.size), dtype=np.uint8)
        with np.errstate(all="ignore"):
            random = block.decode(data)

    unit_fields = []
    scale = None
    for field in random.fields:
        if field.dtype.kind != "f":
            unit_fields.append(field)
        elif scheme in _UNSIGNED_SCALES:
            unit_fields.append(np.ones(field.shape, np.float32))
        elif scale is None:
            scale = generator.choice(np.array([-1, 1], np.float32), field.shape)
            unit_fields.append(scale)
        else:
            # An offset, which centres the codes.
            unit_fields.append(-scale * 2 ** (SCHEMES[scheme].bits - 1))
    return Coded(scheme=scheme, codes=random.codes, fields=tuple(unit_fields))
