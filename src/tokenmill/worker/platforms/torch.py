"""The torch platform: PyTorch and Triton on a GPU, or plain PyTorch on the CPU. This module never imports torch."""

import importlib.metadata
import importlib.util
import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Self

import msgspec

from tokenmill.backends.torch.forms import Counting, Forms
from tokenmill.checkpoint import Checkpoint
from tokenmill.errors import SettingsError
from tokenmill.models.decoder import Decoder
from tokenmill.models.drafters.base import Target
from tokenmill.models.spec import ModelSpec
from tokenmill.settings import EngineSettings
from tokenmill.sizing.gpu import Gpu, find_gpu
from tokenmill.sizing.host import Allowance
from tokenmill.sizing.memory import MemoryPlan, block_bytes_of, format_bytes, plan_gpu_memory
from tokenmill.sizing.parallel import Part
from tokenmill.telemetry.kernel_check import KernelCheck
from tokenmill.telemetry.progress import Progress
from tokenmill.worker.model_config import ModelConfig
from tokenmill.worker.platforms.base import (
    Budget,
    LoadedModels,
    MemoryDemand,
    Platform,
    WeightSize,
    first_flag,
    flag_asking_for,
)

if TYPE_CHECKING:
    from tokenmill.worker.config import EngineConfig
    from tokenmill.worker.ranks.context import RankContext
    from tokenmill.worker.ranks.stages import Stage
    from tokenmill.worker.runner import Runner

_INSTALL = 'run `pip install ".[torch]"`'
_GPU_DEFAULTS = {"max_num_seqs": 256, "max_num_batched_tokens": 8192}


class TorchPlatform(Platform, frozen=True, kw_only=True):
    """It does not speculate by default, since drafts would cost the CUDA graphs and async scheduling."""

    name: ClassVar[str] = "torch"

    dtype: str = "bfloat16"
    gpu: Gpu | None
    fused: bool
    """Whether the Triton kernels run, if they pass the start-up check."""
    may_fall_back: bool
    """Whether plain PyTorch serves if they fail it."""
    graphs: bool
    gpu_memory_utilization: float | None
    """None if the size of the KV cache is settled already."""
    kv_host_bytes: int

    @classmethod
    def required_by(cls, settings: EngineSettings) -> str | None:
        return _flag_needing_gpu(settings) or _flag_needing_torch(settings)

    @classmethod
    def select(cls, settings: EngineSettings, reason: str) -> Self | str:
        if settings.device == "cpu" and not cls.required_by(settings):
            return "--device cpu asks for it"

        gpu = "--device is cpu" if settings.device == "cpu" else _usable_gpu()
        if isinstance(gpu, Gpu):
            _check_gpu(settings, gpu)
            reason = "--device cuda asks for it" if settings.device == "cuda" else "a GPU is usable"
            return cls._create(settings, gpu, reason)

        why_no_gpu = gpu
        gpu_flag = _flag_needing_gpu(settings)
        if gpu_flag:
            raise SettingsError(f"{gpu_flag} needs a GPU, but {why_no_gpu}.")
        torch_flag = _flag_needing_torch(settings)
        if not torch_flag:
            return why_no_gpu
        # PyTorch is slow on a CPU, so it must be asked for by name, or by a layout that only it can run.
        if settings.backend != "torch" and settings.tensor_parallel_size == 1:
            raise SettingsError(f"{torch_flag} needs a GPU or --backend torch, but {why_no_gpu}.")
        if not importlib.util.find_spec("torch"):
            raise SettingsError(f"{torch_flag} needs PyTorch, so {_INSTALL}.")
        return cls._create(settings, None, f"{torch_flag} asks for it and {why_no_gpu}")

    @classmethod
    def _create(cls, settings: EngineSettings, gpu: Gpu | None, reason: str) -> Self:
        dtype: str = settings.dtype
        if dtype == "auto":
            dtype = "float16" if gpu and not gpu.has_bfloat16 else "bfloat16"
        kv_dtype: str = settings.kv_dtype
        if settings.kv_cache_dtype == "auto" and dtype != "float32":
            kv_dtype = dtype
        fused = _uses_triton(settings, gpu)
        # Dispatching tokens to experts needs their counts on the host, and a stage's input arrives outside any graph.
        is_eager = settings.enforce_eager or settings.enable_expert_parallel or settings.pipeline_parallel_size > 1
        profiles_memory = gpu is not None and not settings.kv_cache_memory_bytes
        return cls(
            reason=reason,
            device="cuda" if gpu else "cpu",
            dtype=dtype,
            kv_dtype=kv_dtype,
            gpu=gpu,
            fused=fused,
            may_fall_back=settings.kernels == "auto",
            graphs=fused and not is_eager,
            gpu_memory_utilization=settings.gpu_memory_utilization if profiles_memory else None,
            kv_host_bytes=settings.kv_host_bytes or 0,
        )

    def with_defaults(self, settings: EngineSettings) -> EngineSettings:
        if not self.gpu:
            return settings
        unset = {name: value for name, value in _GPU_DEFAULTS.items() if name not in settings.model_fields_set}
        return settings.model_copy(update=unset)

    def for_model(self, model: ModelSpec, settings: EngineSettings) -> Self:
        """For a family that overflows in float16, float32 replaces it as the default, and asking for it is refused."""
        family = model.family
        if not model.overflows_float16 or self.dtype != "float16":
            return self
        if settings.dtype == "float16":
            raise SettingsError(f"{family} overflows in float16, so leave out --dtype, which then takes a wider type.")
        reason = f"{self.reason}, but it has no bfloat16 and {family} overflows in float16"
        # KV stays in 16 bits: keys and values are projections of normalized inputs, which are small.
        return msgspec.structs.replace(self, dtype="float32", reason=reason)

    @property
    def is_gpu(self) -> bool:
        return self.gpu is not None

    @property
    def has_fp8(self) -> bool:
        return self.gpu is None or self.gpu.has_fp8

    @property
    def eight_bit_type(self) -> str | None:
        return "fp8" if self.has_fp8 else None

    @property
    def profiles_memory(self) -> bool:
        return self.gpu_memory_utilization is not None

    def measure(
        self, model: ModelConfig, checkpoint: Checkpoint, model_spec: ModelSpec, part: Part | None = None
    ) -> WeightSize:
        forms = Forms(model.precision, model.patterns, self.has_fp8)
        counting = Counting(forms, 4 if self.dtype == "float32" else 2)
        decoder = Decoder(model_spec, checkpoint.weights(), counting, part)
        # One rank's part may hold no matrix that a pattern matches.
        if not part:
            forms.check_patterns()
        drafter_bytes = 0
        if model.drafter:
            own = Counting(Forms(model.drafter.precision, (), self.has_fp8), 4 if self.dtype == "float32" else 2)
            model.load_drafter(Target(model_spec=model_spec, checkpoint=checkpoint, decoder=decoder), own)
            drafter_bytes = own.used
        return WeightSize(num_bytes=counting.used + drafter_bytes, notices=forms.notices(), drafter_bytes=drafter_bytes)

    def plan_memory(self, settings: EngineSettings, budget: Budget, demand: MemoryDemand) -> MemoryPlan:
        host_memory = self._less_pinned(budget.memory, settings)
        model_spec = demand.model_spec
        if self.gpu:
            plan = plan_gpu_memory(
                model=model_spec,
                draft=demand.draft_spec,
                speculates=self.speculates(settings),
                weights=demand.weight_bytes + demand.vision_bytes,
                settings=settings,
                gpu=self.gpu,
                host=host_memory,
                part=demand.parts[0] if demand.parts else None,
            )
            # As on a CPU, the vision encoder is reported as overhead.
            plan = replace(plan, weights=demand.weight_bytes, overhead=plan.overhead + demand.vision_bytes)
        else:
            plan = super().plan_memory(settings, replace(budget, memory=host_memory), demand)
        block_bytes = block_bytes_of(model_spec, plan.limits.cache, settings)
        if 0 < self.kv_host_bytes < block_bytes:
            raise SettingsError(f"--kv-host-bytes must hold at least one block of {format_bytes(block_bytes)}.")
        return plan

    def _less_pinned(self, free: Allowance, settings: EngineSettings) -> Allowance:
        pinned = self.kv_host_bytes
        if not pinned:
            return free
        if pinned > min(free.amount, settings.max_memory_bytes or pinned):
            raise SettingsError(f"--kv-host-bytes is {format_bytes(pinned)}, more than is allowed or {free.reason}.")
        return Allowance(free.amount - pinned, f"{free.reason}, less --kv-host-bytes")

    def fingerprint(self) -> list[str]:
        return [self.device, self.dtype, self.kv_dtype]

    def describe(self, threads: str) -> list[str]:
        kernels = "Triton kernels" if self.fused else "plain PyTorch kernels"
        if self.graphs:
            kernels += " and CUDA graphs"
        device = self.gpu.name if self.gpu else "the CPU"
        backend = f"Backend: torch on {device}, in {self.dtype} with {kernels}, as {self.reason}"
        return [backend] if self.gpu else [backend, threads]

    def resolved_settings(self, kernel_check: KernelCheck | None) -> dict[str, str]:
        runs_triton = kernel_check is not None and not kernel_check.faults
        return super().resolved_settings(kernel_check) | {"kernels": "triton" if runs_triton else "plain"}

    def load(self, config: "EngineConfig", on_progress: Progress) -> LoadedModels:
        from tokenmill.worker.platforms.torch_loading import load

        return load(self, config, on_progress)

    def create_runner(self, config: "EngineConfig", on_progress: Progress) -> "Runner":
        from tokenmill.worker.torch_runner import TorchRunner

        return TorchRunner(config, on_progress)

    def load_stage(self, rank: "RankContext", on_progress: Progress) -> "Stage":
        from tokenmill.worker.ranks.torch_stage import TorchStage

        return TorchStage(self, rank, on_progress)

    def identity(self) -> bytes:
        return importlib.metadata.version("torch").encode()


def _flag_needing_gpu(settings: EngineSettings) -> str | None:
    return first_flag(
        {
            "--device cuda": settings.device == "cuda",
            "--gpu-memory-utilization": "gpu_memory_utilization" in settings.model_fields_set,
        }
    )


def _flag_needing_torch(settings: EngineSettings) -> str | None:
    flags = {
        "--backend torch": settings.backend == "torch",
        f"--dtype {settings.dtype}": settings.dtype != "auto",
        f"--kernels {settings.kernels}": settings.kernels != "auto",
        "--kv-host-bytes": settings.kv_host_bytes,
        "--tensor-parallel-size": settings.tensor_parallel_size > 1,
    }
    return first_flag(flags) or flag_asking_for(settings, "fp8")


def _usable_gpu() -> Gpu | str:
    """The GPU, or why there is none."""
    gpu = find_gpu()
    if isinstance(gpu, str):
        return gpu
    torch = importlib.util.find_spec("torch")
    if not torch or not torch.origin:
        return f"PyTorch is not installed (to use the {gpu.name}, {_INSTALL})"
    if not Path(torch.origin).with_name("lib").joinpath("libtorch_cuda.so").exists():
        return f"this PyTorch is built without CUDA (to use the {gpu.name}, install a CUDA build)"
    return gpu


def _check_gpu(settings: EngineSettings, gpu: Gpu) -> None:
    if settings.distributed_executor_backend == "mp" and settings.ranks > gpu.count:
        raise SettingsError(
            f"The layout has {settings.ranks} ranks, which need a GPU each, but this machine shows {gpu.count}, "
            "so lower the parallel sizes or pass --distributed-executor-backend ray."
        )
    actual = f"but the {gpu.name} has {gpu.capability[0]}.{gpu.capability[1]}"
    if settings.dtype == "bfloat16" and not gpu.has_bfloat16:
        raise SettingsError(f"--dtype bfloat16 needs a GPU of compute capability 8.0 or more, {actual}.")
    fp8_flag = flag_asking_for(settings, "fp8")
    if fp8_flag and not gpu.has_fp8:
        raise SettingsError(f"{fp8_flag} needs a GPU of compute capability 8.9 or more, {actual}.")


def _uses_triton(settings: EngineSettings, gpu: Gpu | None) -> bool:
    is_installed = importlib.util.find_spec("triton") is not None
    if settings.kernels != "triton":
        return settings.kernels == "auto" and is_installed and gpu is not None and gpu.has_bfloat16
    if not is_installed:
        raise SettingsError(f"--kernels triton needs Triton, so {_INSTALL}.")
    if gpu and not gpu.has_bfloat16:
        raise SettingsError(f"--kernels triton needs compute capability 8.0 or more, which the {gpu.name} lacks.")
    if not gpu and os.environ.get("TRITON_INTERPRET") != "1":
        raise SettingsError("--kernels triton needs a GPU, or for tests on the CPU, TRITON_INTERPRET=1.")
    return True
