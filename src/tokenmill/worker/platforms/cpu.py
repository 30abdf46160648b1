"""The CPU platform: our native kernels, with no PyTorch."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar, Self

from tokenmill.backends.cpu import choose_instruction_set
from tokenmill.backends.cpu.builds import build_of
from tokenmill.backends.cpu.extensions import arithmetic_of
from tokenmill.checkpoint import Checkpoint
from tokenmill.errors import SettingsError
from tokenmill.models.spec import ModelSpec
from tokenmill.settings import EngineSettings, KvDtype, ModelSettings, ServeSettings
from tokenmill.settings.cpu_lists import cpus_of_ranks
from tokenmill.sizing.anatomy import Anatomy
from tokenmill.sizing.parallel import Part
from tokenmill.sizing.topology import Binding, automatic_binding, named_binding, read_topology
from tokenmill.telemetry.kernel_check import KernelCheck
from tokenmill.telemetry.progress import Progress
from tokenmill.worker.model_config import ModelConfig
from tokenmill.worker.platforms import cpu_loading
from tokenmill.worker.platforms.base import LoadedModels, Platform, WeightSize, first_flag, flag_asking_for
from tokenmill.worker.probes import check_finite, time_probes

if TYPE_CHECKING:
    from tokenmill.worker.config import EngineConfig
    from tokenmill.worker.ranks.context import RankContext
    from tokenmill.worker.ranks.stages import Stage


class CpuPlatform(Platform, frozen=True, kw_only=True):
    name: ClassVar[str] = "cpu"
    quantizes_by_default: ClassVar[bool] = True
    speculates_by_default: ClassVar[bool] = True

    instruction_set: str
    kv_dtype: KvDtype = "float16"
    threads_bind: str = "auto"

    @classmethod
    def required_by(cls, settings: EngineSettings) -> str | None:
        flags = {
            "--backend cpu": settings.backend == "cpu",
            "--instruction-set": settings.instruction_set != "auto",
            "--cpu-threads-bind": bool(settings.bound_cpus),
            "--profile": isinstance(settings, ServeSettings) and settings.profile,
        }
        return first_flag(flags) or flag_asking_for(settings, "int8")

    @classmethod
    def select(cls, settings: EngineSettings, reason: str) -> Self:
        instruction_set = choose_instruction_set(settings.instruction_set)
        # A CPU that we may not use is refused before any download.
        if settings.distributed_executor_backend != "ray":
            for cpus in settings.bound_cpus:
                named_binding(read_topology(), cpus)
        return cls(
            reason=reason,
            instruction_set=instruction_set,
            kv_dtype=settings.kv_dtype,
            threads_bind=settings.cpu_threads_bind,
        )

    def measure(
        self, model: ModelConfig, checkpoint: Checkpoint, model_spec: ModelSpec, part: Part | None = None
    ) -> WeightSize:
        return cpu_loading.measure(model, checkpoint, model_spec, self.instruction_set, part)

    def fingerprint(self) -> list[str]:
        return [arithmetic_of(self.instruction_set)]

    def describe(self, threads: str) -> list[str]:
        return [f"Backend: cpu, as {self.reason}", f"{threads}, running {self.instruction_set} kernels"]

    def resolved_settings(self, kernel_check: KernelCheck | None) -> dict[str, str]:
        return {"device": self.device, "instruction_set": self.instruction_set}

    def load(self, config: "EngineConfig", on_progress: Progress) -> LoadedModels:
        binding = self._binding(config.threads)
        target = self._load_one(config, config.model, binding, on_progress)
        check_finite(target.program.run, config.limits, config.model.path)
        timing_key = None
        if config.model.cached:
            timing_key = (config.model, config.fingerprint, config.threads, Anatomy.of(target.model_spec))
        probes = time_probes(target.program.run, config.limits, timing_key)

        models = [target]
        if config.draft:
            models.append(self._load_one(config, config.draft, binding, on_progress))
        return LoadedModels(
            model_specs=[model.model_spec for model in models],
            programs=[model.program for model in models],
            limits=config.limits,
            weight_bytes=sum(model.weight_bytes for model in models),
            probes=probes,
            notices=[f"Placement: {target.placement}"] if target.placement else [],
            drafter=target.drafter,
        )

    def load_stage(self, rank: "RankContext", on_progress: Progress) -> "Stage":
        from tokenmill.worker.ranks.stages import CpuStage

        # This may be another machine than the one that selected the kernels.
        choose_instruction_set(build_of(self.instruction_set))
        rank.store_listener.close()
        next_stage = rank.connect_to_next_stage()
        binding = self._binding(rank.config.threads, rank.part.rank, [host for host, _ in rank.addresses])
        model = self._load_one(rank.config, rank.config.model, binding, on_progress, rank.part)
        return CpuStage(model, rank.config.limits, rank.part, rank.activations, next_stage)

    def identity(self) -> bytes:
        kernels = cpu_loading.kernel_file(self.instruction_set).read_bytes()
        return kernels + arithmetic_of(self.instruction_set).encode()

    def _binding(self, threads: int, rank: int = 0, hosts: Sequence[str] = ("",)) -> Binding:
        """`hosts` has that of each rank."""
        if self.threads_bind == "nobind":
            return Binding(why_not="--cpu-threads-bind is nobind")
        if self.threads_bind != "auto":
            return named_binding(read_topology(), cpus_of_ranks(self.threads_bind)[rank])
        return automatic_binding(
            read_topology(),
            threads,
            local_rank=hosts[:rank].count(hosts[rank]),
            num_local_ranks=hosts.count(hosts[rank]),
        )

    def _load_one(
        self,
        config: "EngineConfig",
        model: ModelConfig,
        binding: Binding,
        on_progress: Progress,
        part: Part | None = None,
    ) -> cpu_loading.CpuModel:
        threads = len(binding.cores) or config.threads
        return cpu_loading.load(
            model, config.limits, threads, self.instruction_set, self.kv_dtype, on_progress, part, binding
        )


def check_cpu_precisions(settings: ModelSettings) -> None:
    """For work that always runs on the CPU backend."""
    flag = flag_asking_for(settings, "fp8")
    if flag:
        raise SettingsError(f"{flag} needs the torch backend, and this runs on the cpu backend.")
