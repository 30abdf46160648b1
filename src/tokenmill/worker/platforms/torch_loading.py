"""Brings models onto the torch backend, and sizes the KV cache from what a GPU has left after the worst step."""

import gc
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from tokenmill.backends.ops import Forward
from tokenmill.backends.step import Step, StepTooLarge
from tokenmill.backends.torch.backend import TorchBackend
from tokenmill.backends.torch.distributed import TPGroup
from tokenmill.backends.torch.forms import Forms
from tokenmill.backends.torch.host_tier import HostTier
from tokenmill.backends.torch.program import TorchProgram, is_out_of_memory
from tokenmill.errors import SettingsError
from tokenmill.ipc.messages import DeviceUse
from tokenmill.models.decoder import Decoder
from tokenmill.models.drafters.base import DraftNetwork, Target
from tokenmill.models.spec import ModelSpec
from tokenmill.sizing.limits import Limits
from tokenmill.sizing.memory import format_bytes
from tokenmill.telemetry.kernel_check import KernelCheck
from tokenmill.telemetry.progress import Progress
from tokenmill.worker.config import EngineConfig
from tokenmill.worker.model_config import ModelConfig
from tokenmill.worker.platforms.base import LoadedModels
from tokenmill.worker.platforms.torch import TorchPlatform
from tokenmill.worker.probes import GPU_PROBES, PROBES, check_finite, probe_steps, time_probes, trial_steps
from tokenmill.worker.speculation.loaded import LoadedDrafter

# CUDA's context exists before anything can be measured.
_CUDA_CONTEXT_BYTES = 512 << 20
# For fragmentation, and for kernels that are loaded later.
_HEADROOM_BYTES = 512 << 20
_MAX_BLOCKS = 1 << 22
_MEMORY_SAMPLE_SECONDS = 1


@dataclass(frozen=True)
class _Weights:
    """A model that is on the device, but has no KV cache yet."""

    model_spec: ModelSpec
    backend: TorchBackend
    forward: Forward
    draft_network: DraftNetwork | None = None


def load(platform: TorchPlatform, config: EngineConfig, on_progress: Progress) -> LoadedModels:
    take_device(platform, config.threads)
    models = TorchModels(platform, config, on_progress)
    target = models.programs[0]
    check_finite(target.run, models.limits, config.model.path)
    probes = time_probes(target.run, models.limits, probes=GPU_PROBES if platform.is_gpu else PROBES)
    return LoadedModels(
        model_specs=models.model_specs,
        programs=models.programs,
        limits=models.limits,
        weight_bytes=models.weight_bytes,
        probes=probes,
        kernel_check=models.kernel_check,
        offload_tier=_host_tier(target, platform.kv_host_bytes),
        use=models.use,
        drafter=models.drafter,
    )


def _host_tier(program: TorchProgram, num_bytes: int) -> HostTier | None:
    if not num_bytes:
        return None
    try:
        return HostTier(program.cache, num_bytes)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise SettingsError("--kv-host-bytes is more than this machine lets the GPU's driver pin.") from None


def take_device(platform: TorchPlatform, threads: int, gpu_index: int | None = None) -> None:
    if not platform.is_gpu:
        torch.set_num_threads(threads)
    elif not torch.cuda.is_available():
        raise SettingsError(
            f"PyTorch {torch.__version__} cannot use this GPU's driver, so update one or pass --device cpu."
        )
    elif gpu_index is not None:
        torch.cuda.set_device(gpu_index)


class TorchModels:
    """The target model, or a rank's part of it, and then any draft model."""

    def __init__(
        self, platform: TorchPlatform, config: EngineConfig, on_progress: Progress, tp_group: TPGroup | None = None
    ) -> None:
        self.weight_bytes = 0
        self.kernel_check: KernelCheck | None = None
        self.drafter: LoadedDrafter | None = None
        self._platform = platform
        self._config = config
        self._tp_group = tp_group
        self._free_bytes_at_start = 0
        self._free_and_total_bytes = (0, 0)
        self._memory_sampled_at = 0.0
        try:
            self._free_bytes_at_start = self._empty_cache()
            self._start(on_progress)
        except (RuntimeError, StepTooLarge) as error:
            if isinstance(error, RuntimeError) and not is_out_of_memory(error):
                raise
            free = format_bytes(self._free_bytes_at_start)
            raise SettingsError(
                f"The model and one step do not fit the {free} that was free on the GPU, "
                "so free some, or lower --quantization, --max-num-batched-tokens or --kv-cache-memory-bytes."
            ) from None

    def use(self, busy_seconds: float) -> DeviceUse | None:
        if not self._platform.is_gpu:
            return None
        if time.monotonic() > self._memory_sampled_at + _MEMORY_SAMPLE_SECONDS:
            self._free_and_total_bytes = torch.cuda.mem_get_info()
            self._memory_sampled_at = time.monotonic()
        free_bytes, total_bytes = self._free_and_total_bytes
        return DeviceUse(used_bytes=total_bytes - free_bytes, total_bytes=total_bytes, busy_seconds=busy_seconds)

    def _start(self, on_progress: Progress) -> None:
        platform = self._platform
        config = self._config
        models = [self._load_weights(model, on_progress) for model in (config.model, config.draft) if model]
        self.model_specs = [model.model_spec for model in models]
        # Before KV is sized, so that the memory which is measured is that of the kernels which will serve.
        fused = platform.fused and self._check_kernels(models)
        for model in models:
            model.backend.fused = fused

        def compile_all(limits: Limits) -> list[TorchProgram]:
            programs = [self._compile(model, limits) for model in models]
            # Plain kernels wait for the device, so they cannot be captured.
            if platform.graphs and fused:
                for program in programs:
                    program.capture()
            return programs

        self.limits = config.limits
        if platform.gpu_memory_utilization:
            self.limits = self._profile_memory(compile_all, platform.gpu_memory_utilization)
        self.programs = compile_all(self.limits)
        if platform.is_gpu:
            self._warm_up()

    def _compile(self, model: _Weights, limits: Limits) -> TorchProgram:
        """A drafter's passes take hidden states from the host, so they always run eagerly."""
        network = model.draft_network
        if not network:
            return model.backend.compile(model.forward, limits, self._tp_group)
        program, *passes = model.backend.compile_together([model.forward, *network.passes.values()], limits)
        self.drafter = LoadedDrafter.of(model.model_spec, network, passes, limits)
        return program

    def _load_weights(self, model: ModelConfig, on_progress: Progress) -> _Weights:
        platform = self._platform
        checkpoint = model.open()
        model_spec = model.read_spec(checkpoint, self._config.limits.max_model_len)

        def on_loaded(num_bytes: int) -> None:
            self.weight_bytes += num_bytes
            on_progress(min(1, self.weight_bytes / max(1, self._config.weight_bytes)))

        forms = Forms(model.precision, model.patterns, platform.has_fp8)
        backend = TorchBackend(forms, platform.device, platform.dtype, platform.kv_dtype, platform.fused, on_loaded)
        part = self._tp_group.part if self._tp_group else None
        forward = Decoder(model_spec, checkpoint.weights(), backend, part)
        network = None
        if model.drafter:
            forms = Forms(model.drafter.precision, (), platform.has_fp8)
            own = TorchBackend(forms, platform.device, platform.dtype, platform.kv_dtype, platform.fused, on_loaded)
            network = model.load_drafter(Target(model_spec=model_spec, checkpoint=checkpoint, decoder=forward), own)
        return _Weights(model_spec=model_spec, backend=backend, forward=forward, draft_network=network)

    def _check_kernels(self, models: list[_Weights]) -> bool:
        """Returns whether the Triton kernels are to serve."""
        started_at = time.monotonic()
        verdicts: list[str | None] = []
        for model in models:
            verdicts += model.backend.check_kernels(model.forward, self._config.limits)
        faults = [fault for fault in verdicts if fault]
        self.kernel_check = KernelCheck(comparisons=len(verdicts), faults=faults, seconds=time.monotonic() - started_at)
        if faults and not self._platform.may_fall_back:
            raise SettingsError(
                f"The Triton kernels failed the start-up check ({'; '.join(faults)}), "
                "so leave out --kernels triton to serve on plain PyTorch."
            )
        # What the check allocated must not count as taken.
        self._empty_cache()
        if self._tp_group:
            # Ranks capture their graphs together, so they all fall back or none does.
            return bool(self._tp_group.least(int(not faults)))
        return not faults

    def _profile_memory(self, compile_all: Callable[[Limits], list[TorchProgram]], utilization: float) -> Limits:
        """Gives the KV cache `min(utilization * total - used, free) - headroom`."""
        limits = self._config.limits
        block_bytes, free_bytes, total_bytes = self._run_largest_steps(compile_all)
        # Its programs would keep the trial's cache alive.
        self.drafter = None
        gc.collect()
        torch.cuda.empty_cache()

        # The vision encoder starts after this.
        free_bytes -= self._config.vision_bytes
        used_bytes = self._free_bytes_at_start - free_bytes + _CUDA_CONTEXT_BYTES
        kv_bytes = max(0, min(int(utilization * total_bytes) - used_bytes, free_bytes) - _HEADROOM_BYTES)
        num_blocks = min(kv_bytes // block_bytes, _MAX_BLOCKS)
        max_tokens = limits.cache.max_tokens(num_blocks, limits.max_model_len, limits.max_step_tokens)
        if max_tokens < limits.max_model_len:
            shorten = f"set --max-model-len {max_tokens}, " if max_tokens else ""
            raise SettingsError(
                f"After {format_bytes(used_bytes)} for the weights and the largest step, the GPU has "
                f"{format_bytes(kv_bytes)} for KV, which holds {max_tokens:,} of {limits.max_model_len:,} tokens of "
                f"context, so {shorten}lower --max-num-batched-tokens, raise --gpu-memory-utilization or free memory "
                "that others hold."
            )
        if self._tp_group:
            num_blocks = self._tp_group.least(num_blocks)
        return replace(limits, blocks=num_blocks)

    def _run_largest_steps(self, compile_all: Callable[[Limits], list[TorchProgram]]) -> tuple[int, int, int]:
        """With next to no KV cache. Returns the bytes of a block, and the GPU's free and total bytes afterwards."""
        limits = replace(self._config.limits, blocks=self._config.limits.cache.min_blocks)
        # Graphs are captured first, since capturing empties the allocator.
        programs = compile_all(limits)
        for step in trial_steps(limits):
            for program in programs:
                self._dummy_run(program, step)
            if self.drafter:
                self.drafter.rehearse(step)
        free_bytes, total_bytes = torch.cuda.mem_get_info()
        return sum(program.cache.block_bytes for program in programs), free_bytes, total_bytes

    def _warm_up(self) -> None:
        """Whatever is compiled or allocated now does not stall a request later."""
        for program in self.programs:
            for step in trial_steps(self.limits):
                self._dummy_run(program, step)
            for step, _ in probe_steps(self.limits, GPU_PROBES):
                self._dummy_run(program, step)

    def _dummy_run(self, program: TorchProgram, step: Step) -> None:
        if self._tp_group:
            self._tp_group.expect(step)
        program.run(step)

    def _empty_cache(self) -> int:
        """Returns the GPU's free bytes."""
        if not self._platform.is_gpu:
            return 0
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info()[0]
