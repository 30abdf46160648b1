"""Runs a text through a model one op at a time, and rounds each int4 matrix once its inputs are known.

The model that runs is a stand-in at int8, of which only the matrices of the current op are in memory. What an int4
matrix sees therefore does not depend on how the others were rounded, or on which rank holds them.
"""

import contextlib
import itertools
import mmap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.cache_map import CacheMap
from tokenmill.backends.cpu import CpuBackend
from tokenmill.backends.cpu.builds import build_of
from tokenmill.backends.cpu.packing import NativeMatrix, Packer, Stack, Unfilled, modules_of
from tokenmill.backends.cpu.recorder import CpuTensor, NativeCall, Recorder
from tokenmill.backends.cpu.rounding import NativeBuffer, Rounder
from tokenmill.backends.ops import Forward, Linear
from tokenmill.backends.precision import Precision
from tokenmill.backends.step import Chunk, Sampling, Step
from tokenmill.kv.layout import CacheConfig
from tokenmill.kv.spec import BLOCK_SIZE, FullAttentionSpec, blocks_for
from tokenmill.sizing.limits import Limits
from tokenmill.sizing.parallel import GROUP
from tokenmill.telemetry.progress import Progress

Blame = Callable[[Iterable[Linear]], contextlib.AbstractContextManager[None]]
"""Names the tensors whose values the packer refuses."""

# As fast as int4 on a batch, and quick to pack.
_STAND_IN_PRECISION: Precision = "int8"
_TABLES = {"model.embed_tokens", "lm_head"}


class _TransientMemory:
    """Takes no real memory until it is written, or after it is released."""

    filled = False

    def __init__(self) -> None:
        self._mappings: dict[int, mmap.mmap] = {}

    def take(self, size: int) -> NDArray[np.uint8]:
        try:
            mapping = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        except OSError:
            raise MemoryError from None
        # Faulting small pages in would take as long as the packing.
        with contextlib.suppress(AttributeError, OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
        memory = np.frombuffer(mapping, np.uint8)
        self._mappings[memory.ctypes.data] = mapping
        return memory

    def release(self, memory: NDArray[np.uint8]) -> None:
        self._mappings[memory.ctypes.data].madvise(mmap.MADV_DONTNEED)

    def check(self) -> None:
        """Nothing outside this process can change them."""


class _LazyPacker(Packer):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.stacks: dict[NativeMatrix, list[Unfilled]] = {}
        """By each one's first matrix."""

    def _fill_stack(self, segments: list[Unfilled]) -> None:
        self.stacks[segments[0].matrix] = segments


class Calibration(CpuBackend):
    """The backend that the stand-in is built with. Its vocabulary is only the tokens of the text."""

    def __init__(self, target: CpuBackend, sequences: Sequence[Sequence[int]], blame: Blame) -> None:
        # A matrix extension has its own arithmetic, but shares its build's packed weights.
        super().__init__(_STAND_IN_PRECISION, 1, build_of(target.instruction_set))
        self._target = target.packer
        self._blame = blame
        self._transient = _TransientMemory()
        self._pool = target.packer.pool
        self._lazy = _LazyPacker(self._kernels, self._pool, self._transient, self._extension_plan)
        self._packer = self._lazy
        self._rounder = Rounder(self._kernels, target.packer)
        self._vocabulary = np.unique(np.concatenate(sequences))
        self._step = _one_step([np.searchsorted(self._vocabulary, tokens).tolist() for tokens in sequences])
        self._num_tokens = sum(map(len, sequences))

    def matrix(self, weights: Linear, name: str = "", sensitive: bool = False) -> Stack:
        if _TABLES.intersection(modules_of([weights])):
            weights = self._rows_in_text(weights)
        return super().matrix(weights, name, sensitive)

    def lookup_table(self, weights: Linear, name: str = "") -> Stack:
        return super().lookup_table(self._rows_in_text(weights), name)

    def run(self, forward: Forward, cache_config: CacheConfig, on_progress: Progress) -> None:
        """Fills all of the target's deferred matrices. `forward` must keep every token's row through all layers."""
        limits = Limits(
            max_model_len=self._num_tokens,
            max_seqs=1,
            max_step_tokens=self._num_tokens,
            max_logit_rows=1,
            blocks=self._step[-1].blocks[-1] + 1,
            cache=cache_config,
        )
        cache_map = _overlaid(CacheMap(forward, limits))
        cache = self._kernels.KvCache(limits.blocks, cache_map.block_bytes, cache_map.block_bytes, False)
        recorder = Recorder(self._kernels, cache_map, limits)
        forward(recorder)
        calls = self._needed(recorder.finish(None))
        tables = iter(recorder.mapped_tables)

        last_user = {tensor: call for call in calls for tensor in call.tensors}
        buffers: dict[CpuTensor, NativeBuffer] = {}
        for index, call in enumerate(calls):
            for tensor in call.tensors:
                if tensor not in buffers:
                    buffers[tensor] = self._buffer_for(tensor)
            looked_up = [next(tables).rows_for(self._step)] if call.method == "looked_up" else []
            self._run_call(call, buffers, cache, looked_up)
            self._round_matrices(call, buffers)
            for tensor in set(call.tensors):
                if last_user[tensor] is call:
                    del buffers[tensor]
            on_progress((index + 1) / len(calls))

        # A matrix that no op read must not be left as zeros.
        for modules in list(self._target.deferred):
            self._round(modules, inputs=None, num_rows=0)

    def _rows_in_text(self, table: Linear) -> Linear:
        return Linear([part.select(self._vocabulary) for part in table.parts])

    def _stacks_of(self, call: NativeCall) -> list[list[Unfilled]]:
        # A stack is passed as its segments, or as the only one.
        arguments = [each[0] if isinstance(each, list) and each else each for each in call.arguments]
        matrices = [each for each in arguments if isinstance(each, self._kernels.Matrix)]
        return [self._lazy.stacks[matrix] for matrix in matrices if matrix in self._lazy.stacks]

    def _needed(self, calls: list[NativeCall]) -> list[NativeCall]:
        """Up to the last that has a deferred matrix."""
        count = 0
        for index, call in enumerate(calls):
            if any(_modules(stack) in self._target.deferred for stack in self._stacks_of(call)):
                count = index + 1
        return calls[:count]

    def _buffer_for(self, tensor: CpuTensor) -> NativeBuffer:
        buffer = self._kernels.Buffer(*tensor.layout)
        if tensor.quantized_for:
            return buffer.input_of(tensor.quantized_for)
        return buffer

    def _run_call(
        self, call: NativeCall, buffers: dict[CpuTensor, NativeBuffer], cache: Any, looked_up: list[NDArray[np.float32]]
    ) -> None:
        segments = [segment for stack in self._stacks_of(call) for segment in stack]
        for segment in segments:
            with self._blame(segment.copies):
                for copy in range(len(segment.copies)):
                    self._lazy.fill(segment, copy)
        program = self._kernels.Program(self._pool, cache, 1, self._num_tokens, 1)
        arguments = [buffers[each] if isinstance(each, CpuTensor) else each for each in call.arguments]
        getattr(program, call.method)(*arguments)
        program.run(self._step, None, looked_up)
        for segment in segments:
            self._transient.release(segment.memory)

    def _round_matrices(self, call: NativeCall, buffers: dict[CpuTensor, NativeBuffer]) -> None:
        stacks = [_modules(stack) for stack in self._stacks_of(call)]
        if call.method == "linear":
            self._round(stacks[0], buffers[call.tensors[0]], self._num_tokens)
        elif call.method == "experts":
            gate_up, down = stacks
            x, scores, _, inner, *_ = call.tensors
            num_active = inner.rows // x.rows
            self._round(gate_up, buffers[x], self._num_tokens, num_active)
            if deferred := self._target.deferred.pop(down, None):
                rows_by_expert = self._rows_by_expert(buffers[scores], scores.width, num_active)
                with self._blame(deferred.weights.copies):
                    self._rounder.round_each(deferred, buffers[inner], rows_by_expert)

    def _round(self, modules: tuple[str, ...], inputs: NativeBuffer | None, num_rows: int, num_active: int = 1) -> None:
        if deferred := self._target.deferred.pop(modules, None):
            copies = deferred.weights.copies
            with self._blame(copies):
                self._rounder.round(deferred, inputs, num_rows, tokens_per_copy=num_rows * num_active // len(copies))

    def _rows_by_expert(self, scores: NativeBuffer, num_experts: int, num_active: int) -> list[range]:
        """The kernels sort the experts' rows by expert. In a tie, the first is chosen."""
        values = np.empty((self._num_tokens, num_experts + -num_experts % GROUP), np.float32)
        self._kernels.read_rows(scores, values)
        chosen = np.argsort(-values[:, :num_experts], axis=1, kind="stable")[:, :num_active]
        ends = np.bincount(chosen.ravel(), minlength=num_experts).cumsum().tolist()
        return [range(start, end) for start, end in itertools.pairwise([0, *ends])]


def _modules(stack: list[Unfilled]) -> tuple[str, ...]:
    return tuple(module for segment in stack for module in modules_of(segment.copies))


def _one_step(sequences: list[list[int]]) -> Step:
    """Each sequence is a whole chunk, so no recurrent state has to be kept."""
    step: Step = []
    first_block = 0
    for tokens in sequences:
        blocks = range(first_block, first_block + blocks_for(len(tokens)))
        first_block = blocks.stop
        chunk = Chunk(
            request_id=len(step),
            tokens=tokens,
            prompt_length=len(tokens),
            start=0,
            end=len(tokens),
            logit_rows=0,
            blocks=list(blocks),
            sampling=Sampling(),
        )
        step.append(chunk)
    return step


def _overlaid(cache_map: CacheMap) -> CacheMap:
    """Layers take turns in one place in the cache, but for those whose KV a later layer reads."""
    layers = list(cache_map.kv_places)
    shared = sorted({layer.cache_index for layer in layers if not layer.stores_kv})
    specs = [FullAttentionSpec(num_kv_heads=layer.num_kv_heads, head_size=layer.head_size) for layer in layers]
    place_bytes = BLOCK_SIZE * max((spec.bytes_per_token("float16") for spec in specs), default=4)
    for layer in layers:
        slot = 1 + shared.index(layer.cache_index) if layer.cache_index in shared else 0
        cache_map.kv_places[layer] = replace(cache_map.kv_places[layer], table=0, offset_bytes=slot * place_bytes)
    cache_map.block_bytes = (1 + len(shared)) * place_bytes
    return cache_map
