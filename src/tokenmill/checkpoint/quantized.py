"""Safetensors that were quantized by AWQ, GPTQ, FP8, compressed-tensors, ModelOpt or MXFP4."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tokenmill.arrays import Array, to_float32
from tokenmill.checkpoint.weights import FLOATS, Entry, Weights
from tokenmill.json_config import Config
from tokenmill.stored import E4M3, Coded, Rows, Stored, mxfp4, nvfp4

_FP8 = "F8_E4M3"
_WORDS = ("I32",)
# Where in a word AWQ puts each of eight neighbouring rows.
_AWQ_SHIFTS = 4 * np.array([0, 4, 1, 5, 2, 6, 3, 7], np.uint32)
# Some checkpoints have an engine's name for ModelOpt's algorithm.
_MODELOPT_METHODS = ("modelopt", "modelopt_fp4", "modelopt_fp8", "modelopt_mixed")
_METHODS = ("awq", "gptq", "fp8", "fbgemm_fp8", "compressed-tensors", *_MODELOPT_METHODS, "mxfp4")
_COMPRESSED = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mixed-precision",
    "dense",
)
# Those with AWQ or a rotation in them change the activations too.
_MODELOPT = ("NVFP4", "W4A16_NVFP4", "FP8", "FP8_PER_CHANNEL_PER_TOKEN")
_NVFP4_GROUP = 16
# A negative scale becomes NaN, which loading reports as damage.
_NVFP4_SCALES = np.where(E4M3 >= 0, np.abs(E4M3), np.float32(np.nan))

Reader = Callable[[Rows], Array]


@dataclass(frozen=True)
class Method:
    name: str
    read: Callable[[Weights, str, int, int], Stored | None]
    """Takes a module and its shape. None if it was left unquantized."""


def read_method(model: Config) -> Method | None:
    if "quantization_config" not in model:
        return None
    config = model.section("quantization_config")

    def require(section: Config, key: str, default: object, *allowed: object) -> object:
        value = section.values[key] if key in section else default
        is_allowed = value in allowed or (isinstance(value, str) and value.lower() in allowed)
        if not is_allowed:
            raise section.unsupported(key, f"is {value!r}; supported: {', '.join(map(str, allowed))}")
        return value

    require(config, "quant_method", None, *_METHODS)
    if config.values.get("transform_config"):
        raise config.unsupported("transform_config", "is set, and rotated weights are not supported")
    match config.text("quant_method").lower():
        case "awq":
            require(config, "bits", 4, 4)
            require(config, config.either("version", "format"), "gemm", "gemm")
            require(config, "zero_point", True, True)
            if config.text("backend", "").lower() == "llm-awq":
                raise config.unsupported("backend", "is 'llm-awq', whose layout is not supported")
            return Method("AWQ", _awq)
        case "gptq":
            require(config, "bits", None, 4, 8)
            require(config, "is_marlin_format", False, False)
            form = require(config, config.either("checkpoint_format", "format"), "gptq", *_GPTQ)
            return Method("GPTQ", partial(_gptq, _GPTQ[str(form).lower()]))
        case "compressed-tensors":
            form = require(config, "format", None, *_COMPRESSED)
            require(config.section("sparsity_config"), "format", "dense", "dense")
            groups = config.section("config_groups")
            block: list[int] = []
            for group in map(groups.section, groups.values):
                require(group, "format", form, *_COMPRESSED)
                weights = group.section("weights")
                if form == "dense" and weights.values:
                    raise config.unsupported("format", "is 'dense', so its weights have scales but are not compressed")
                kind = require(weights, "type", "int", "int", "float")
                if kind == "int":
                    require(weights, "num_bits", 8, 4, 8)
                elif require(weights, "num_bits", 8, 4, 8) == 4:
                    require(weights, "group_size", _NVFP4_GROUP, _NVFP4_GROUP)
                block = _block(weights, "block_structure") or block
            return Method("compressed-tensors", partial(_compressed, block))
        case method if method in _MODELOPT_METHODS:
            require(config, "quant_algo", None, *_MODELOPT, "MIXED_PRECISION")
            require(config, "has_zero_point", False, False)
            require(config, "pre_quant_scale", False, False)
            layers = config.section("quantized_layers")
            for layer in map(layers.section, layers.values):
                require(layer, "quant_algo", None, *_MODELOPT)
            return Method(f"ModelOpt {config.text('quant_algo')}", partial(_compressed, []))
        case "mxfp4":
            return Method("MXFP4", lambda *_: None)
        case _:
            require(config, "fmt", "e4m3", "e4m3")
            require(config, "expert_dtype", "fp8", "fp8")
            return Method("FP8", partial(_compressed, _block(config, "weight_block_size")))


# The first version stores each zero point less one.
_GPTQ = {"gptq": 1, "gptq_v2": 0}


def _block(config: Config, key: str) -> list[int]:
    sizes = config.items(key)
    if sizes and (len(sizes) != 2 or any(type(size) is not int or size < 1 for size in sizes)):
        raise config.fault(key, "should be two sizes")
    return sizes


def _unpack(words: Array, bits: int, count: int) -> Array:
    """The codes in each row's words, lowest bits first."""
    data = np.ascontiguousarray(words).view(np.uint8)
    if bits == 4:
        # Spreads each byte over two, which is much faster than interleaving two arrays.
        wide = data.astype("<u2")
        data = ((wide | wide << 4) & 0x0F0F).view(np.uint8)
    return data[:, :count]


def _bits(entry: Entry, words: int, codes: int) -> int:
    for bits in (4, 8):
        if words == math.ceil(codes * bits / 32):
            return bits
    raise entry.fault(f"is {entry.shape}, which is not {codes} codes of 4 or 8 bits")


@dataclass(frozen=True)
class _Integers:
    """weight = scale * (code - zero), with a scale and a zero for each row and group of columns."""

    bits: int
    codes: Reader
    scales: Reader
    zeros: Array
    order: Array | None = None
    """Each column's group, if they are not in runs."""

    def stored(self, entry: Entry, columns: int, origin: str) -> Stored:
        rows, groups = self.zeros.shape
        span = columns // groups
        name = entry.name.rpartition(".")[0]
        if self.order is None and columns % groups:
            raise entry.fault(f"has {columns} columns, which its {groups} scales do not divide")
        runs = np.arange(columns) // max(1, span)
        order = runs if self.order is None else self.order
        if order.max() >= groups:
            raise entry.fault(f"refers to more than its {groups} groups")

        def floats(at: Rows) -> Array:
            with np.errstate(all="ignore"):
                levels = self.codes(at) - self.zeros[at].astype(np.float32)[:, order]
                return np.asarray(levels * to_float32(self.scales(at))[:, order])

        def coded(scheme: str, width: int, at: Rows) -> Coded:
            fields = [self.scales(at)]
            if self.bits == 4:
                fields.append(self.zeros[at])
            return Coded(
                scheme=scheme,
                codes=self.codes(at),
                fields=tuple(field.repeat(span // width, axis=1) for field in fields),
            )

        if not np.array_equal(order, runs):
            return Stored(
                name=name,
                rows=rows,
                columns=columns,
                scheme="float32",
                read=floats,
                origin=f"{origin} in activation order",
            )
        if span % 32 or (self.bits == 8 and (self.zeros != 128).any()):
            return Stored(name=name, rows=rows, columns=columns, scheme="float32", read=floats, origin=origin)
        if self.bits == 8:
            scheme = "int8"
            width = 32
        elif span % 128:
            scheme = "int4_zero"
            width = 32
        else:
            scheme = "int4_zero128"
            width = 128
        return Stored(
            name=name, rows=rows, columns=columns, scheme=scheme, read=partial(coded, scheme, width), origin=origin
        )


def _awq(weights: Weights, module: str, rows: int, columns: int) -> Stored | None:
    if f"{module}.qweight" not in weights:
        return None

    def nibbles(entry: Entry, at: Rows) -> Array:
        return np.asarray(entry.map()[:, at // 8] >> _AWQ_SHIFTS[at % 8] & 15).astype(np.uint8).T

    words = math.ceil(rows / 8)
    codes = weights.entry(f"{module}.qweight", _WORDS, columns, words)
    scales = weights.entry(f"{module}.scales", FLOATS, 0, rows)
    zeros = nibbles(weights.entry(f"{module}.qzeros", _WORDS, scales.shape[0], words), np.arange(rows))
    integers = _Integers(bits=4, codes=partial(nibbles, codes), scales=lambda at: scales.map().T[at], zeros=zeros)
    return integers.stored(codes, columns, "AWQ")


def _gptq(lost: int, weights: Weights, module: str, rows: int, columns: int) -> Stored | None:
    if f"{module}.qweight" not in weights:
        return None
    codes = weights.entry(f"{module}.qweight", _WORDS, 0, rows)
    bits = _bits(codes, codes.shape[0], columns)
    scales = weights.entry(f"{module}.scales", FLOATS, 0, rows)
    packed = weights.entry(f"{module}.qzeros", _WORDS, scales.shape[0], math.ceil(rows * bits / 32))
    zeros = (_unpack(packed.map(), bits, rows).T + np.uint8(lost)) & ((1 << bits) - 1)
    name = f"{module}.g_idx"
    order = None
    if name in weights:
        order = weights.entry(name, _WORDS, columns).map().copy()
    # Some writers give every linear layer a bias of zeros, whether or not the model has one.
    name = f"{module}.bias"
    if name in weights and not to_float32(weights.peek(name).map()).any():
        weights.entry(name, FLOATS)
    read = _Integers(
        bits=bits,
        codes=lambda at: _unpack(codes.map().T[at], bits, columns),
        scales=lambda at: scales.map().T[at],
        zeros=zeros,
        order=order,
    )
    return read.stored(codes, columns, "GPTQ")


def _compressed(block: list[int], weights: Weights, module: str, rows: int, columns: int) -> Stored | None:
    """Also reads plain FP8 and ModelOpt's checkpoints, whose tensors are alike. Each module's own types decide."""
    scale = f"{module}.weight_scale"
    if scale not in weights:
        scale = f"{module}.weight_scale_inv"
    if scale not in weights:
        return None
    packed = f"{module}.weight_packed" in weights
    if weights.peek(f"{module}.weight_packed" if packed else f"{module}.weight").kind == "U8":
        return _nvfp4(weights, module, rows, columns)
    if packed:
        codes = weights.entry(f"{module}.weight_packed", _WORDS, rows, 0)
        name = f"{module}.weight_shape"
        if name in weights:
            shape = weights.entry(name, ("I32", "I64"), 2)
            if shape.map().tolist() != [rows, columns]:
                raise shape.fault(f"is {shape.map().tolist()}, but the model's config implies {[rows, columns]}")
    else:
        codes = weights.entry(f"{module}.weight", ("I8", _FP8), rows, columns)
    scales = weights.entry(scale, FLOATS)
    high, wide = (*scales.shape, 1, 1)[:2]
    by_blocks = bool(block) and (high, wide) == (math.ceil(rows / block[0]), math.ceil(columns / block[1]))
    if len(scales.shape) > 2 or not (by_blocks or (high in (1, rows) and columns % wide == 0)):
        raise scales.fault(f"is {scales.shape}, which does not fit {rows} x {columns} weights")
    if by_blocks:
        height, width = block
    else:
        height = rows // high
        width = columns // wide
    order = np.arange(columns) // width

    def scale_rows(at: Rows) -> Array:
        return scales.map().reshape(high, wide)[at // height]

    if codes.kind == _FP8:

        def floats(at: Rows) -> Array:
            with np.errstate(all="ignore"):
                spread = to_float32(scale_rows(at))
                if wide > 1:
                    spread = spread[:, order]
                return np.asarray(E4M3[codes.map()[at]] * spread)

        return Stored(name=module, rows=rows, columns=columns, scheme="float32", read=floats, origin="FP8")

    bits = _bits(codes, codes.shape[1], columns) if packed else 8
    zeros = np.broadcast_to(np.uint8(1 << (bits - 1)), (rows, wide))
    name = f"{module}.weight_zero_point"
    if name in weights:
        if weights.peek(name).kind == "I32":
            words = weights.entry(name, _WORDS, math.ceil(rows * bits / 32), wide)
            zeros = _unpack(words.map().T, bits, rows).T
        else:
            signed = weights.entry(name, ("I8",), *scales.shape).map().reshape(high, wide)
            zeros = zeros + signed[np.arange(rows) // height]
    name = f"{module}.weight_g_idx"
    if name in weights:
        order = weights.entry(name, _WORDS, columns).map().copy()

    def code_rows(at: Rows) -> Array:
        if packed:
            return _unpack(codes.map()[at], bits, columns)
        return np.asarray(codes.map()[at] ^ 128)

    integers = _Integers(bits=bits, codes=code_rows, scales=scale_rows, zeros=zeros, order=order)
    return integers.stored(codes, columns, f"{bits}-bit integers")


def _nvfp4(weights: Weights, module: str, rows: int, columns: int) -> Stored:
    """weight = E2M1 code * the E4M3 scale of its 16 columns * the tensor's scale."""
    is_modelopt = f"{module}.weight_packed" not in weights
    if is_modelopt:
        codes_name, tensor_scale_name = "weight", "weight_scale_2"
    else:
        codes_name, tensor_scale_name = "weight_packed", "weight_global_scale"
    codes = weights.entry(f"{module}.{codes_name}", ("U8",), rows, math.ceil(columns / 2))
    if columns % _NVFP4_GROUP:
        raise codes.fault(f"has {columns} columns, which are not whole groups of {_NVFP4_GROUP}")
    scales = weights.entry(f"{module}.weight_scale", (_FP8,), rows, columns // _NVFP4_GROUP)
    tensor_scale = weights.entry(f"{module}.{tensor_scale_name}", FLOATS)
    if math.prod(tensor_scale.shape) != 1:
        raise tensor_scale.fault(f"is {tensor_scale.shape}, but should be one number")

    def coded(at: Rows) -> Coded:
        [value] = weights.numbers(f"{module}.{tensor_scale_name}").flat
        # compressed-tensors divides by it.
        if not is_modelopt:
            if value <= 0:
                raise tensor_scale.fault(f"is damaged: it is {value}, and should be above zero")
            value = 1 / value
        return nvfp4(_unpack(codes.map()[at], 4, columns), _NVFP4_SCALES[scales.map()[at]], np.full(len(at), value))

    stored = Stored(name=module, rows=rows, columns=columns, scheme="nvfp4", read=coded, origin="NVFP4")
    if columns % 32:
        return replace(stored, scheme="float32", read=stored.floats)
    return stored


def mxfp4_matrices(weights: Weights, name: str, copies: int, rows: int, columns: int) -> list[Stored]:
    blocks = weights.entry(f"{name}_blocks", ("U8",), copies, rows, math.ceil(columns / 32), 16)
    scales = weights.entry(f"{name}_scales", ("U8",), *blocks.shape[:3])
    if columns % 32:
        raise blocks.fault(f"cannot hold {columns} columns")

    def read(at: Rows) -> Coded:
        codes, exponents = (entry.map().reshape(copies * rows, -1)[at] for entry in (blocks, scales))
        return mxfp4(_unpack(codes, 4, columns), exponents)

    stacked = Stored(name=name, rows=copies * rows, columns=columns, scheme="mxfp4", read=read, origin="MXFP4")
    return stacked.split(*[rows] * copies)
