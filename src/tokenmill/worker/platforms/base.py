"""The interface between the rest of the engine and a backend."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import msgspec

from tokenmill.checkpoint import Checkpoint
from tokenmill.ipc.messages import DeviceUse
from tokenmill.kv.offload import OffloadTier
from tokenmill.models.spec import ModelSpec
from tokenmill.settings import EngineSettings, ModelSettings
from tokenmill.sizing.cost_fit import Sample
from tokenmill.sizing.host import Allowance
from tokenmill.sizing.limits import Limits
from tokenmill.sizing.memory import MemoryPlan, plan_memory
from tokenmill.sizing.parallel import Part
from tokenmill.telemetry.kernel_check import KernelCheck
from tokenmill.telemetry.progress import Progress
from tokenmill.worker.model_config import ModelConfig
from tokenmill.worker.speculation.loaded import LoadedDrafter

if TYPE_CHECKING:
    from tokenmill.worker.config import EngineConfig
    from tokenmill.worker.ranks.context import RankContext
    from tokenmill.worker.ranks.stages import Stage
    from tokenmill.worker.runner import Runner


@dataclass(frozen=True)
class Budget:
    """What this machine lets an engine use."""

    threads: Allowance
    memory: Allowance


@dataclass(frozen=True)
class WeightSize:
    num_bytes: int
    notices: list[str]
    """Start-up lines about matrices that are not held at the precision that was asked for."""
    drafter_bytes: int = 0
    """The part of `num_bytes` that is the drafter's."""


@dataclass(frozen=True)
class MemoryDemand:
    """What one memory must hold besides the KV cache."""

    model_spec: ModelSpec
    draft_spec: ModelSpec | None
    weight_bytes: int
    parts: Sequence[Part]
    """The ranks that share this memory. Empty for an engine of one process."""
    vision_bytes: int


@dataclass(frozen=True)
class LoadedModels:
    """The target model and then any draft model, with their KV caches allocated and their kernels warm."""

    model_specs: list[ModelSpec]
    programs: list[Any]
    limits: Limits
    """The config's, with the number of blocks that were really allocated."""
    weight_bytes: int
    probes: list[Sample]
    """Timed steps of the target model, from which the cost model starts."""
    kernel_check: KernelCheck | None = None
    notices: Sequence[str] = ()
    """Start-up lines about what only loading could tell."""
    offload_tier: OffloadTier | None = None
    """Host memory for blocks that the device evicts."""
    use: Callable[[float], DeviceUse | None] = lambda _busy_seconds: None
    drafter: LoadedDrafter | None = None


class Platform(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    """A backend on a device. It is plain data, which the frontend selects and sends to the engine in its config.

    The server's process calls every method above `load`, so those must not import the backend's libraries.
    """

    name: ClassVar[str]
    """As `--backend` takes it."""
    has_weights: ClassVar[bool] = True
    quantizes_by_default: ClassVar[bool] = False
    """Whether `--quantization auto` rounds an unquantized checkpoint to int8."""
    speculates_by_default: ClassVar[bool] = False
    """Whether `--speculate auto` drafts from n-grams."""

    reason: str = ""
    """Why it was selected."""
    device: str = "cpu"
    dtype: str | None = None
    """Of activations, if the backend offers a choice."""
    kv_dtype: str = "float16"

    # Selection

    @classmethod
    @abstractmethod
    def required_by(cls, settings: EngineSettings) -> str | None:
        """The first flag that only this backend can honour."""

    @classmethod
    @abstractmethod
    def select(cls, settings: EngineSettings, reason: str) -> Self | str:
        """Looks at this machine. Returns the platform, or why the next one should be tried."""

    def with_defaults(self, settings: EngineSettings) -> EngineSettings:
        """Fills in the settings whose defaults depend on the device."""
        return settings

    def speculates(self, settings: EngineSettings) -> bool:
        if settings.speculate == "auto":
            return self.speculates_by_default
        return settings.speculate != "off"

    def for_model(self, model: ModelSpec, settings: EngineSettings) -> Self:
        """Adapts to a model family, or refuses it."""
        return self

    # Sizing

    @property
    def is_gpu(self) -> bool:
        """Whether each rank has a device, and so a memory, of its own."""
        return False

    @property
    def eight_bit_type(self) -> str | None:
        """The one that it has for weights and for KV, if any."""
        return "int8"

    @property
    def profiles_memory(self) -> bool:
        """Whether `load` sizes the KV cache from a measurement, so that the plan is only a first guess."""
        return False

    @abstractmethod
    def measure(
        self, model: ModelConfig, checkpoint: Checkpoint, model_spec: ModelSpec, part: Part | None = None
    ) -> WeightSize:
        """A dry run of loading, which checks every tensor's name and shape but reads none."""

    def plan_memory(self, settings: EngineSettings, budget: Budget, demand: MemoryDemand) -> MemoryPlan:
        """Divides memory among weights, overhead and KV cache. This default puts them all in host memory."""
        return plan_memory(
            model=demand.model_spec,
            weights=demand.weight_bytes,
            settings=settings,
            free=budget.memory,
            threads=budget.threads.amount,
            draft=demand.draft_spec,
            speculates=self.speculates(settings),
            parts=demand.parts,
            vision_bytes=demand.vision_bytes,
        )

    # Reporting

    @abstractmethod
    def fingerprint(self) -> list[str]:
        """The choices that change this platform's arithmetic, for `system_fingerprint`."""

    @abstractmethod
    def describe(self, threads: str) -> list[str]:
        """Start-up lines. `threads` is the line about CPU threads, for a platform that computes on them."""

    def resolved_settings(self, kernel_check: KernelCheck | None) -> dict[str, str]:
        """What became of the settings that were left at `auto`, for `/server_info`."""
        return {"device": self.device, "instruction_set": ""}

    # In the engine's process, or a rank's

    @abstractmethod
    def load(self, config: "EngineConfig", on_progress: Progress) -> LoadedModels: ...

    def create_runner(self, config: "EngineConfig", on_progress: Progress) -> "Runner":
        """For an engine of one process."""
        from tokenmill.worker.model_runner import ModelRunner

        return ModelRunner(config, on_progress)

    @abstractmethod
    def load_stage(self, rank: "RankContext", on_progress: Progress) -> "Stage":
        """Loads one rank's part of the model, and connects it to the other ranks."""

    @abstractmethod
    def identity(self) -> bytes:
        """Changes whenever the kernels do, so that stored or transferred KV is never mixed between builds."""


def first_flag(applies: Mapping[str, object]) -> str | None:
    return next((flag for flag, value in applies.items() if value), None)


def flag_asking_for(settings: ModelSettings, precision: str) -> str | None:
    return first_flag(
        {
            f"--quantization {precision}": settings.quantization == precision,
            f"--layer-quantization with {precision}": any(each == precision for _, each in settings.patterns),
            f"--kv-cache-dtype {precision}": settings.kv_cache_dtype == precision,
        }
    )
