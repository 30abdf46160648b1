"""Runs steps on the torch backend, and sizes the KV cache from what a GPU has left after the worst of them."""

import gc
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from tokenmill.backends.step import Draw, Step, StepTooLarge
from tokenmill.backends.torch.backend import TorchBackend
from tokenmill.backends.torch.forms import Forms
from tokenmill.backends.torch.host_tier import HostTier
from tokenmill.backends.torch.program import Pending, TorchProgram, is_out_of_memory
from tokenmill.checkpoint import open_checkpoint
from tokenmill.engine.disk import DiskTier
from tokenmill.engine.disk_folder import identity
from tokenmill.engine.loading import Model
from tokenmill.engine.messages import DeviceUse, Spec
from tokenmill.engine.placement import OnTorch
from tokenmill.engine.probes import GPU_PROBES, PROBES, check_finite, probe_steps, time_probes, trial_steps
from tokenmill.engine.speculation.drafts import Drafter
from tokenmill.engine.speculation.model import DraftModel, ModelDrafter
from tokenmill.errors import SettingsError
from tokenmill.models.decoder import Decoder
from tokenmill.models.families import read_architecture
from tokenmill.scheduler.cache import ColdTier
from tokenmill.sizing.limits import Limits
from tokenmill.sizing.memory import format_bytes

# CUDA's context is there before anything can be measured. Headroom is for fragments, and kernels loaded later.
_CONTEXT_BYTES, _HEADROOM = 512 << 20, 512 << 20
_MOST_BLOCKS = 1 << 22


class TorchRunner:
    def __init__(self, spec: Spec, on_progress: Callable[[float], None]) -> None:
        assert spec.torch is not None
        self._spec, self._on = spec, spec.torch
        self._is_gpu = self._on.device == "cuda"
        if self._is_gpu and not torch.cuda.is_available():
            raise SettingsError(
                f"PyTorch {torch.__version__} cannot use this GPU's driver, so update one or pass --device cpu."
            )
        if not self._is_gpu:
            torch.set_num_threads(spec.threads)
        self._free_at_start = 0
        try:
            self._free_at_start = self._free()
            self._start(on_progress)
        except (RuntimeError, StepTooLarge) as error:
            if isinstance(error, RuntimeError) and not is_out_of_memory(error):
                raise
            pinned = ", --kv-host-bytes" * bool(self._on.host_bytes)
            raise SettingsError(
                f"The model and one step do not fit the {format_bytes(self._free_at_start)} that was free on the GPU, "
                f"so free some, or lower --quantization, --max-num-batched-tokens{pinned} or --kv-cache-memory-bytes."
            ) from None
        self.seconds = 0.0
        self._pending: deque[Pending] = deque()
        self._use, self._measured = DeviceUse(0, 0, 0), 0.0

    def submit(self, step: Step) -> None:
        self._pending.clear()
        self.submit_ahead(step)

    def submit_ahead(self, step: Step) -> None:
        self._pending.append(self.program.submit(step))

    def collect(self) -> list[Draw]:
        draws, self.seconds = self._pending.popleft().wait()
        self._use.busy_seconds += self.seconds
        return draws

    def use(self) -> DeviceUse | None:
        if not self._is_gpu:
            return None
        use = self._use
        if time.monotonic() > self._measured + 1:
            (free, use.total_bytes), self._measured = torch.cuda.mem_get_info(), time.monotonic()
            use.used_bytes = use.total_bytes - free
        self._use = DeviceUse(use.used_bytes, use.total_bytes, 0)
        return use

    def drafter(self) -> Drafter | None:
        return ModelDrafter(self._draft, self._vocabulary) if self._draft else None

    def close(self) -> None:
        if isinstance(self.cold, DiskTier):
            self.cold.close()

    def _start(self, on_progress: Callable[[float], None]) -> None:
        spec, on = self._spec, self._on
        models = [model for model in (spec.model, spec.draft) if model]
        loaded = [_load(model, spec, on, on_progress) for model in models]

        def programs(limits: Limits) -> list[TorchProgram]:
            made = [backend.compile(decoder, decoder.architecture.shape, limits) for backend, decoder in loaded]
            for program in made if on.graphs else ():
                program.capture()
            return made

        self.limits = self._sized(programs, on.memory_share) if on.memory_share else spec.limits
        self.program, *drafts = made = programs(self.limits)
        for model, program in zip(models, made, strict=True):
            check_finite(program.run, self.limits, model.path)
            # Whatever is compiled or allocated now does not stall a request later.
            for step in trial_steps(self.limits) if self._is_gpu else ():
                program.run(step)
        probes = GPU_PROBES if self._is_gpu else PROBES
        for step, _ in probe_steps(self.limits, probes) if self._is_gpu else ():
            self.program.run(step)
        self.probes = time_probes(self.program.run, self.limits, probes=probes)

        self._vocabulary, self._draft = loaded[0][1].architecture.shape.vocabulary, None
        for program in drafts:
            small = loaded[1][1].architecture
            limits = replace(self.limits, max_model_len=min(small.context, self.limits.max_model_len))
            self._draft = DraftModel(program.run, time_probes(program.run, limits), limits, small.shape.vocabulary)
        self.identity = identity(spec) + torch.__version__ if spec.disk_folder else ""
        self.cold: ColdTier | None = HostTier(self.program.cache, on.host_bytes) if on.host_bytes else None
        if spec.disk_folder:
            self.cold = DiskTier(Path(spec.disk_folder), spec.disk_bytes, self.program.cache)

    def _sized(self, programs: Callable[[Limits], list[TorchProgram]], share: float) -> Limits:
        """Rehearses with next to no cache: graphs first, since capturing empties the allocator, then the worst step."""
        limits = self._spec.limits
        trials = programs(small := replace(limits, blocks=limits.paging.tables))
        block_bytes = sum(program.cache.block_bytes for program in trials)
        for step in trial_steps(small):
            for index in range(len(trials)):
                trials[index].run(step)
        free, total = torch.cuda.mem_get_info()
        taken = self._free_at_start - free + _CONTEXT_BYTES
        trials.clear()
        gc.collect()
        torch.cuda.empty_cache()

        left = max(0, min(int(share * total) - taken, free) - _HEADROOM)
        blocks = min(left // block_bytes, _MOST_BLOCKS)
        if (
            longest := limits.paging.longest(blocks, limits.max_model_len, limits.max_step_tokens)
        ) < limits.max_model_len:
            shorter = f"set --max-model-len {longest}, " if longest else ""
            raise SettingsError(
                f"After {format_bytes(taken)} for the weights and the largest step, the GPU has {format_bytes(left)} "
                f"for KV, which holds {longest:,} of {limits.max_model_len:,} tokens of context, so {shorter}lower "
                "--max-num-batched-tokens, raise --gpu-memory-utilization or free memory that others hold."
            )
        return replace(limits, blocks=blocks)

    def _free(self) -> int:
        if not self._is_gpu:
            return 0
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info()[0]


def _load(model: Model, spec: Spec, on: OnTorch, on_progress: Callable[[float], None]) -> tuple[TorchBackend, Decoder]:
    checkpoint, loaded = open_checkpoint(Path(model.path)), 0

    def count(size: int) -> None:
        nonlocal loaded
        loaded += size
        on_progress(min(1, loaded / max(1, spec.weight_bytes)))

    forms = Forms(model.precision, model.patterns, on.has_fp8)
    backend = TorchBackend(forms, on.device, on.dtype, on.kv_dtype, on.fused, count)
    return backend, Decoder(read_architecture(checkpoint).at(spec.limits.max_model_len), checkpoint.weights(), backend)
