"""Builds a model on a PyTorch device."""

import importlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from types import ModuleType

import torch

from tokenmill.arrays import Array, to_float32
from tokenmill.backends.ops import Backend, Forward, Linear
from tokenmill.backends.torch import plain
from tokenmill.backends.torch.cache import KvCache
from tokenmill.backends.torch.check import check_kernels
from tokenmill.backends.torch.distributed import TPGroup
from tokenmill.backends.torch.forms import Form, Forms
from tokenmill.backends.torch.program import TorchProgram
from tokenmill.backends.torch.weights import FP8, Matrix, Norm, make_matrix, upload
from tokenmill.backends.tracing import together
from tokenmill.models.spec import SILU, Activation
from tokenmill.sizing.limits import Limits

_TYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32, "fp8": FP8}


class TorchBackend(Backend[Matrix, Norm]):
    def __init__(
        self,
        forms: Forms,
        device: str,
        dtype: str,
        kv_dtype: str,
        fused: bool,
        on_loaded: Callable[[int], None] = lambda _: None,
    ) -> None:
        """`on_loaded` gets the bytes of each matrix."""
        self.forms = forms
        self._like = torch.zeros(0, dtype=_TYPES[dtype], device=device)
        self._kv_dtype = _TYPES[kv_dtype]
        self.fused = fused
        """Whether programs compiled from now on use the Triton kernels. Weights are held alike either way."""
        self._on_loaded = on_loaded

    def matrix(self, weights: Linear, name: str = "", sensitive: bool = False) -> Matrix:
        return self._make([weights], self.forms.form([weights], sensitive), exact=sensitive)

    def gated_matrix(self, gate_up: Linear, activation: Activation = SILU, name: str = "") -> Matrix:
        matrix = self._make([gate_up], self.forms.form([gate_up], False), activation)
        return replace(matrix, gated=True)

    def expert_matrices(
        self, router: Linear, gate_ups: Sequence[Linear], downs: Sequence[Linear], activation: Activation
    ) -> tuple[Matrix, Matrix, Matrix]:
        gate_up, down = (self._make(copies, self.forms.form(copies, False), activation) for copies in (gate_ups, downs))
        return self._make([router], "dense", exact=True), gate_up, down

    def norm(self, weight: Array, epsilon: float) -> Norm:
        return Norm(upload(to_float32(weight), self._like.device), epsilon)

    def check_kernels(self, forward: Forward, limits: Limits) -> Iterator[str | None]:
        return check_kernels(forward, limits, self._like, self._kv_dtype)

    def compile(self, forward: Forward, limits: Limits, tp_group: TPGroup | None = None) -> TorchProgram:
        return self.compile_together([forward], limits, tp_group)[0]

    def compile_together(
        self, forwards: Sequence[Forward], limits: Limits, tp_group: TPGroup | None = None
    ) -> list[TorchProgram]:
        """Programs that share one cache."""
        cache = KvCache(together(forwards), limits, self._kv_dtype, self._like.device)
        kernels: ModuleType = plain
        if self.fused:
            # Only now, since Triton may not be installed.
            kernels = importlib.import_module(f"{__package__}.fused")
        return [TorchProgram(kernels, cache, forward, limits, self._like, tp_group) for forward in forwards]

    def _make(self, copies: Sequence[Linear], form: Form, activation: Activation = SILU, exact: bool = False) -> Matrix:
        matrix = make_matrix(copies, form, self._like.device, self._like.dtype, activation, exact)
        self._on_loaded(matrix.values.nbytes)
        return matrix
