"""Says what would let a model fit. Each remedy has passed the memory plan that refused the model."""

import bisect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tokenmill.errors import CheckpointError, SettingsError
from tokenmill.models.spec import ModelSpec
from tokenmill.settings import EngineSettings
from tokenmill.sizing.memory import MIB, MemoryPlan, format_bytes
from tokenmill.sizing.model_bytes import weight_bytes
from tokenmill.worker.platforms.base import Platform

Planner = Callable[[EngineSettings, int | None, int | None], MemoryPlan]
"""Plans for other settings, and if they are given, for other bytes of weights and of memory."""

# A remedy must leave room for this context, unless another was asked for.
_USEFUL_CONTEXT = 4096
_MAX_MEMORY_BYTES = 1 << 46
_RANK_COUNTS = (2, 3, 4, 8)
# Sizes are given in tenths of a GiB, or for a small model in MiB.
_GIB = 1 << 30


class _Layout(NamedTuple):
    changes: dict[str, Any]
    flags: str
    num_ranks: int


class Remedies:
    def __init__(self, settings: EngineSettings, platform: Platform, model: ModelSpec, plan: Planner) -> None:
        self._settings = settings
        self._model = model
        self._plan = plan
        self._is_gpu = platform.is_gpu
        self._eight_bits = platform.eight_bit_type
        self._context = settings.max_model_len or min(model.max_model_len, _USEFUL_CONTEXT)

    def describe(self, is_quantized: bool) -> str:
        found = [*self._context_and_kv(), *self._weights(is_quantized), *self._ranks(), *self._memory()]
        if not found:
            return "use a smaller model or more memory"
        return f"use any one of these, which would fit: {'; '.join(found)}"

    def _try(self, changes: dict[str, Any], weights: int | None = None, memory: int | None = None) -> MemoryPlan | None:
        try:
            plan = self._plan(self._settings.model_copy(update=changes), weights, memory)
        except (SettingsError, CheckpointError):
            return None
        context = changes.get("max_model_len", self._context)
        return plan if plan.limits.max_model_len >= context else None

    def _context_and_kv(self) -> Iterator[str]:
        settings = self._settings
        if settings.max_model_len:
            longest = _last(range(1, self._context), lambda tokens: self._try({"max_model_len": tokens}))
            if longest:
                yield f"--max-model-len {longest}"
        if self._eight_bits and self._try({"kv_cache_dtype": self._eight_bits}):
            yield f"--kv-cache-dtype {self._eight_bits}"
        if settings.kv_cache_memory_bytes:
            plan = self._try({"kv_cache_memory_bytes": None})
            if plan:
                yield f"no --kv-cache-memory-bytes (the cache then has {format_bytes(plan.kv)})"

    def _weights(self, is_quantized: bool) -> Iterator[str]:
        if self._settings.calibrate and self._try({"calibrate": False}) and not self._try({}):
            yield "--no-calibrate"
        choices: dict[str, dict[str, Any]] = {
            f"--quantization {quantization}": {"quantization": quantization}
            for quantization in filter(None, (self._eight_bits, "int4"))
        }
        if self._settings.calibrate and self._settings.quantization != "int4":
            choices["--quantization int4 --no-calibrate"] = {"quantization": "int4", "calibrate": False}
        for flags, changes in choices.items():
            plan = self._try(changes)
            if plan:
                again = ", rounded again," if is_quantized else ""
                weights = f"weights{again} of {format_bytes(plan.weights)}"
                yield f"{flags} ({weights}, {_context(plan)})"
                break
        num_mib = _last(range(1, _MAX_MEMORY_BYTES // MIB), lambda mib: self._try({}, weights=mib * MIB))
        # No one publishes a model at much under two bits a weight.
        if num_mib and num_mib * MIB >= weight_bytes(self._model, "none") // 8:
            size = _format_size(num_mib * MIB, is_limit=True)
            if self._settings.draft_model:
                size += ", less the draft model's"
            yield f"a GGUF or quantized copy with weights of up to {size} (for {self._context:,} tokens of context)"

    def _ranks(self) -> Iterator[str]:
        """Ranks on one machine share its memory, so on CPUs only more machines help."""
        if self._settings.draft_model or self._settings.kv_host_bytes or self._settings.simulate:
            return
        for changes, flags, num_ranks in sorted(self._layouts(), key=lambda layout: layout.num_ranks):
            plan = self._try(changes)
            if plan:
                devices = "GPUs" if self._is_gpu else "machines"
                yield f"{flags} (on {num_ranks} such {devices}, {_context(plan)})"
                return

    def _layouts(self) -> Iterator[_Layout]:
        """Each changes only the flags that it names, so a tensor-parallel size still multiplies a pipeline's."""
        settings = self._settings
        for size in _RANK_COUNTS:
            if self._is_gpu and size > settings.tensor_parallel_size:
                yield _Layout(
                    changes={"tensor_parallel_size": size},
                    flags=f"--tensor-parallel-size {size}",
                    num_ranks=size * settings.pipeline_parallel_size,
                )
        for size in _RANK_COUNTS:
            if size < settings.pipeline_parallel_size:
                continue
            changes: dict[str, Any] = {"pipeline_parallel_size": size, "pipeline_layers": None}
            flags = f"--pipeline-parallel-size {size}"
            if not self._is_gpu:
                changes["distributed_executor_backend"] = "ray"
                flags += " --distributed-executor-backend ray"
            if settings.pipeline_layers:
                flags += ", with no --pipeline-layers"
            yield _Layout(changes=changes, flags=flags, num_ranks=size * settings.tensor_parallel_size)

    def _memory(self) -> Iterator[str]:
        if self._is_gpu:
            return
        sizes = range(MIB, _MAX_MEMORY_BYTES, MIB)
        uncapped = {"max_memory_bytes": None}
        index = bisect.bisect_left(sizes, True, key=lambda size: bool(self._try(uncapped, memory=size)))
        if index == len(sizes):
            return
        remedy = f"{_format_size(sizes[index], is_limit=False)} of memory"
        cap = self._settings.max_memory_bytes
        if cap and cap < sizes[index]:
            remedy += ", with --max-memory-bytes raised to that"
        yield f"{remedy} (for {self._context:,} tokens of context)"


def _last(values: range, fits: Callable[[int], object]) -> int | None:
    """Of values that fit up to some point, and no further."""
    index = bisect.bisect_left(values, True, key=lambda value: not fits(value))
    return values[index - 1] if index else None


def _context(plan: MemoryPlan) -> str:
    return f"with {plan.limits.max_model_len:,} tokens of context"


def _format_size(num_bytes: int, is_limit: bool) -> str:
    """Rounded the safe way: a limit down, and a need up."""
    if num_bytes < _GIB:
        return f"{num_bytes // MIB} MiB"
    tenths = num_bytes * 10 // _GIB if is_limit else -(-num_bytes * 10 // _GIB)
    return f"{tenths / 10:.1f} GiB"
