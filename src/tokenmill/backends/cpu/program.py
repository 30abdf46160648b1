"""Records a forward pass once, so that each step replays it in one native call."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.cache_map import CacheMap
from tokenmill.backends.cpu.packing import Memory
from tokenmill.backends.cpu.recorder import CpuTensor, NativeCall, Recorder
from tokenmill.backends.ops import AttentionLayer, BlockMemory, Forward
from tokenmill.backends.step import SampledToken, Step
from tokenmill.kv.spec import BLOCK_SIZE, FullAttentionSpec
from tokenmill.settings import KvDtype
from tokenmill.sizing.limits import Limits

# As in the kernels.
_NUM_PASSED_SLOTS = 2


def allocate_cache(kernels: ModuleType, cache_map: CacheMap, kv_dtype: KvDtype) -> BlockMemory:
    def tile_bytes(layer: AttentionLayer[Any]) -> int:
        """Of one head's keys in a block."""
        return BLOCK_SIZE * FullAttentionSpec(num_kv_heads=1, head_size=layer.head_size).bytes_per_token(kv_dtype) // 2

    cache: BlockMemory = kernels.KvCache(
        cache_map.num_blocks, cache_map.block_bytes, cache_map.stripe_bytes(tile_bytes), kv_dtype == "int8"
    )
    return cache


class CpuProgram:
    def __init__(
        self,
        kernels: ModuleType,
        pool: Any,
        memories: Sequence[Memory],
        forward: Forward,
        limits: Limits,
        cache_map: CacheMap,
        cache: BlockMemory,
    ) -> None:
        """`memories` hold the weights that `forward` reads."""
        self.cache = cache
        self._native = kernels.Program(
            pool, self.cache, cache_map.num_tables, limits.max_step_tokens, limits.max_logit_rows
        )
        self._memories = memories
        self.around_step: Callable[[], AbstractContextManager[None]] = nullcontext
        """Entered by the calling thread while the kernels run."""

        recorder = Recorder(kernels, cache_map, limits)
        logits = forward(recorder)
        self._bind(kernels, recorder.finish(logits))
        self._mapped_tables = recorder.mapped_tables
        self._logits_shape = (0, logits.width if logits else 0)
        self._sent_width = recorder.sent_width
        self._receives = recorder.receives
        self._passed: NDArray[np.float32] | None = None

    def _bind(self, kernels: ModuleType, calls: list[NativeCall]) -> None:
        """A buffer is reused once its tensor is dead, so all layers work in the same few, which stay in cache."""
        last_user = {tensor: call for call in calls for tensor in call.tensors}
        buffers: dict[CpuTensor, Any] = {}
        spare: dict[tuple[int, int, bool], list[Any]] = defaultdict(list)
        for call in calls:
            for tensor in call.tensors:
                if tensor in buffers:
                    continue
                fitting = spare[tensor.layout]
                buffers[tensor] = fitting.pop() if fitting else kernels.Buffer(*tensor.layout)
                if tensor.quantized_for:
                    buffers[tensor] = buffers[tensor].input_of(tensor.quantized_for)
            arguments = [buffers[each] if isinstance(each, CpuTensor) else each for each in call.arguments]
            getattr(self._native, call.method)(*arguments)
            for tensor in dict.fromkeys(call.tensors):
                if last_user[tensor] is call:
                    spare[tensor.layout].append(buffers[tensor])

    def run(self, step: Step, passed: NDArray[np.float32] | None = None) -> list[SampledToken]:
        """A pipeline's stage reads `passed`, which is [slot, token, column], and leaves its own there."""
        looked_up = [table.rows_for(step) for table in self._mapped_tables]
        # Before, since a file that was cut would kill the process, and after, so that no wrong draw is returned.
        self._check_weights()
        if passed is None and self._sent_width and not self._receives:
            num_tokens = sum(chunk.end - chunk.start for chunk in step)
            passed = np.empty((_NUM_PASSED_SLOTS, num_tokens, self._sent_width), np.float32)
        self._passed = passed
        with self.around_step():
            draws: list[SampledToken] = self._native.run(step, passed, looked_up)
        self._check_weights()
        self._logits_shape = (len(draws), self._logits_shape[1])
        return draws

    def logits(self) -> NDArray[np.float32]:
        logits = np.empty(self._logits_shape, np.float32)
        self._native.copy_logits(logits)
        return logits

    def sent(self) -> NDArray[np.float32] | None:
        if self._passed is None or not self._sent_width:
            return None
        rows: NDArray[np.float32] = self._passed.reshape(-1, self._sent_width)
        return rows

    def _check_weights(self) -> None:
        for memory in self._memories:
            memory.check()

    def start_timing(self) -> list[tuple[str, str]]:
        """Times every later step. Returns each operation's name, and the arithmetic that bounds it."""
        return list(self._native.start_timing())

    def timings(self) -> NDArray[np.float64]:
        """The last step, with a row for each operation: start, seconds, waiting, bytes, multiply-adds, items."""
        return np.frombuffer(self._native.timings()).reshape(-1, 6)

    @property
    def native_cpu_seconds(self) -> float:
        """The calling thread's share of the last step."""
        return float(self._native.cpu_seconds)
