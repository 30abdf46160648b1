"""Runs a forward pass eagerly, or a decode step as a CUDA graph, without waiting for the device."""

import bisect
import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from types import ModuleType

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenmill.backends.ops import Forward
from tokenmill.backends.step import SampledToken, Step, StepTooLarge, dummy_chunk
from tokenmill.backends.torch.batch import Batch, Extras, Staging, buckets
from tokenmill.backends.torch.cache import KvCache
from tokenmill.backends.torch.distributed import TorchParallelOps, TPGroup
from tokenmill.backends.torch.ops import TorchOps
from tokenmill.backends.torch.sampler import DeviceSamples, sample
from tokenmill.backends.torch.states import StateStaging
from tokenmill.backends.tracing import head_of
from tokenmill.sizing.limits import Limits


def is_out_of_memory(error: Exception) -> bool:
    """cuBLAS, Triton and the driver have no type for it."""
    return isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error) or "ALLOC_FAILED" in str(error)


def prompt_tile_tokens(kernels: ModuleType, cache: KvCache, dtype: torch.dtype) -> int:
    """All layers get the same tiles of a prompt, and one with less room divides them. 0 if there is no attention."""
    layers = cache.map.kv_places
    sizes = [kernels.tile_tokens(layer.num_heads // layer.num_kv_heads, layer.head_size, dtype) for layer in layers]
    return int(max(sizes, default=0))


@contextlib.contextmanager
def _reporting_out_of_memory() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise StepTooLarge from None
        raise


class _StepTimer:
    """Times a step on a GPU by its events, and elsewhere by the host's time inside `running`.

    What passes between the forward pass and sampling, such as a wait for masks or for the next stage, is left out.
    """

    def __init__(self, is_cuda: bool) -> None:
        self._is_cuda = is_cuda
        self._events: list[torch.cuda.Event] = []
        self._host_seconds = 0.0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        started_at = time.monotonic()
        yield
        self._host_seconds += time.monotonic() - started_at

    def mark(self) -> None:
        """At the start and the end of the forward pass, and then of sampling."""
        if self._is_cuda:
            self._events.append(torch.cuda.Event(enable_timing=True))  # type: ignore[no-untyped-call]
            self._events[-1].record()

    def wait(self) -> float:
        if not self._is_cuda:
            return self._host_seconds
        forward_start, forward_end, sample_start, sample_end = self._events
        sample_end.synchronize()
        return float(forward_start.elapsed_time(forward_end) + sample_start.elapsed_time(sample_end)) / 1000


@dataclass(frozen=True)
class PendingStep:
    samples: DeviceSamples | None
    timer: _StepTimer

    def wait(self) -> tuple[list[SampledToken], float]:
        """What it sampled, and the seconds that the device spent on it."""
        seconds = self.timer.wait()
        if self.samples is None:
            return [], seconds
        return self.samples.read(), seconds


class TorchProgram:
    def __init__(
        self,
        kernels: ModuleType,
        cache: KvCache,
        forward: Forward,
        limits: Limits,
        like: Tensor,
        tp_group: TPGroup | None = None,
    ) -> None:
        """`like` has the activations' device and type."""
        self.cache = cache
        self._kernels = kernels
        self._forward = forward
        self._limits = limits
        self._is_cuda = like.device.type == "cuda"
        tile_tokens = prompt_tile_tokens(kernels, cache, like.dtype) or limits.max_step_tokens
        states = StateStaging(cache.map, limits, like.device) if cache.map.conv_places else None
        self._staging = Staging(limits, tile_tokens, like.device, states, Extras.of(forward))
        self._last_sampled = like.new_zeros(limits.max_logit_rows, dtype=torch.int32)
        """The last step's tokens, from which the next takes those that were pending."""
        self._ops: TorchOps
        if tp_group:
            self._ops = TorchParallelOps(kernels, cache, self._last_sampled, like.dtype, head_of(forward), tp_group)
        else:
            self._ops = TorchOps(kernels, cache, self._last_sampled, like.dtype, head_of(forward))
        self._samples = not tp_group or tp_group.part.samples
        self._timer = _StepTimer(self._is_cuda)
        self._buckets: list[int] = []
        self._replays: dict[int, Callable[[], object]] = {}
        self._graph_sent: dict[int, Tensor | None] = {}
        """Where each graph leaves what it sends."""
        self._graph_logits = like.new_zeros(0, 0, dtype=torch.float32)
        self._logits = self._graph_logits

    @torch.no_grad()
    def capture(self) -> None:
        """Makes a graph for each size of decode step. Elsewhere than on a GPU, a padded step runs in its place.

        It writes only to block 0, which must hold nothing yet.
        """
        sizes = buckets(self._limits.max_seqs)
        step = [dummy_chunk(self._limits.cache.num_tables, end=1)]
        self._graph_logits = self._compute(self._staging.stage(step, sizes[-1]))
        pool = torch.cuda.graph_pool_handle() if self._is_cuda else None
        # The largest comes first, so that the others fit in its memory.
        for size in reversed(sizes):
            run = partial(self._compute_into, self._staging.stage(step, size))
            if not self._is_cuda:
                self._replays[size] = run
                continue
            # Kernels are compiled in a first run, which cannot be captured.
            run()
            graph = torch.cuda.CUDAGraph()
            # NCCL's watchdog makes calls of its own meanwhile.
            with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
                run()
            self._replays[size] = graph.replay
            self._graph_sent[size] = self._ops.sent
        self._buckets = sizes

    @torch.no_grad()
    def forward(self, step: Step) -> None:
        """Queues the forward pass. `sample` must follow, before the next."""
        self._timer = _StepTimer(self._is_cuda)
        # The last step's logits are freed first.
        self._logits = self._graph_logits[:0]
        with self._timer.running(), _reporting_out_of_memory():
            for chunk in step:
                if chunk.images:
                    self.cache.map.check_images(chunk)
            graph_size = self._graph_size(step)
            batch = self._staging.stage(step, graph_size)
            self._timer.mark()
            if graph_size:
                self._replays[graph_size]()
                logits = self._graph_logits
                self._ops.sent = self._graph_sent.get(graph_size, self._ops.sent)
            else:
                logits = self._compute(batch)
            self._logits = logits[: sum(chunk.logit_rows for chunk in step)]
        self._timer.mark()

    @torch.no_grad()
    def sample(self, step: Step) -> PendingStep:
        """Queues sampling from the last forward pass. Only now are the step's masks and penalties read."""
        samples = None
        self._timer.mark()
        with self._timer.running(), _reporting_out_of_memory():
            if self._samples and len(self._logits):
                samples = sample(self._logits, step, self._kernels.draw)
                self._last_sampled[: len(self._logits)] = samples.tokens.clamp(min=0)
        self._timer.mark()
        return PendingStep(samples=samples, timer=self._timer)

    def run(self, step: Step) -> list[SampledToken]:
        self.forward(step)
        sampled, _ = self.sample(step).wait()
        return sampled

    def logits(self) -> NDArray[np.float32]:
        return self._logits.cpu().numpy().copy()

    def sent(self) -> NDArray[np.float32] | None:
        if self._ops.sent is None:
            return None
        return self._ops.sent.cpu().float().numpy()

    def _graph_size(self, step: Step) -> int:
        """Of the smallest graph that can run the step, or 0 if it must run eagerly."""
        index = bisect.bisect_left(self._buckets, len(step))
        if index < len(self._buckets) and self._staging.fits_graph(step):
            return self._buckets[index]
        return 0

    def _compute(self, batch: Batch) -> Tensor:
        self._ops.batch = batch
        logits: Tensor | None = self._forward(self._ops)
        return self._graph_logits if logits is None else logits.float()

    def _compute_into(self, batch: Batch) -> None:
        self._graph_logits[: len(batch.tokens)] = self._compute(batch)
