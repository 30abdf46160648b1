"""The CPU backend: packed weights and native kernels."""

import importlib
from collections.abc import Sequence
from types import ModuleType

import numpy as np

from tokenmill.arrays import Array, to_float32, type_name
from tokenmill.backends.cpu.program import CpuProgram
from tokenmill.backends.ops import Forward, Matrix, Norm
from tokenmill.errors import SettingsError
from tokenmill.settings import KvDtype, Quantization
from tokenmill.sizing.limits import Limits
from tokenmill.sizing.shape import Shape
from tokenmill.telemetry.profile import Ceilings


def load_kernels(instruction_set: str) -> ModuleType:
    return importlib.import_module(f"{__name__}._{instruction_set}")


def instruction_sets() -> list[str]:
    """The builds that this processor can run, fastest first."""
    return list(load_kernels("portable").instruction_sets())


def choose_instruction_set(wanted: str) -> str:
    usable = instruction_sets()
    if wanted != "auto" and wanted not in usable:
        raise SettingsError(f"--instruction-set is {wanted}, but this processor runs only {', '.join(usable)}.")
    return usable[0] if wanted == "auto" else wanted


def measure_ceilings(instruction_set: str, threads: int, test_bytes: int) -> Ceilings:
    kernels = load_kernels(instruction_set)
    return Ceilings(*kernels.ceilings(kernels.Pool(threads), test_bytes))


class CpuBackend:
    def __init__(
        self, quantization: Quantization, threads: int, instruction_set: str, kv_dtype: KvDtype = "float16"
    ) -> None:
        self.instruction_set = instruction_set
        self._kv_dtype = kv_dtype
        self._quantization = quantization
        self._kernels = load_kernels(instruction_set)
        self._pool = self._kernels.Pool(threads)
        self._arena = self._kernels.Arena()

    def matrix(
        self, parts: Sequence[Array], biases: Sequence[Array] = (), *, name: str = "", sensitive: bool = False
    ) -> Matrix:
        widen = sensitive and self._quantization == "int4"
        return self._pack(parts, biases, "int8" if widen else self._quantization, name, gated=False)

    def gated_matrix(self, gate_up: Sequence[Array], biases: Sequence[Array] = (), *, name: str = "") -> Matrix:
        return self._pack(gate_up, biases, self._quantization, name, gated=True)

    def norm(self, weight: Array, epsilon: float) -> Norm:
        return self._kernels.Norm(to_float32(weight).tolist(), epsilon)

    def compile(self, forward: Forward, shape: Shape, limits: Limits) -> CpuProgram:
        sizes = limits.blocks, shape.layers, shape.kv_heads, shape.head_size
        cache = self._kernels.KvCache(*sizes, self._kv_dtype == "int8")
        return CpuProgram(self._kernels, self._pool, cache, forward, shape, limits, self._quantization != "none")

    def _pack(self, parts: Sequence[Array], biases: Sequence[Array], precision: str, name: str, gated: bool) -> Matrix:
        formats = self._kernels.Format
        if precision == "none":
            stored = {type_name(part) for part in parts}
            precision = stored.pop() if len(stored) == 1 else "float32"
        sources = [(np.ascontiguousarray(part).view(np.uint8), formats[type_name(part)]) for part in parts]
        bias = [value for part in biases for value in to_float32(part).tolist()]
        conditioning = self._kernels.Conditioning[{"int8": "rotate", "int4": "balance"}.get(precision, "none")]
        matrix = self._kernels.Matrix(self._pool, self._arena, sources, bias, formats[precision], gated, conditioning)
        matrix.name = name
        return matrix
