"""One question to the planner: a model, a demand, the hardware to choose from, and what flags have settled."""

import dataclasses
import math
from dataclasses import dataclass, field

from msgspec.structs import replace

from tokenmill.errors import SettingsError
from tokenmill.lab.plan import cpu_engine
from tokenmill.lab.plan.demand import Demand
from tokenmill.lab.plan.forecast import Forecaster
from tokenmill.lab.plan.gpu_engine import gpu_engine
from tokenmill.lab.plan.hardware import CPU, Catalogue
from tokenmill.lab.plan.layout import EngineModel, Layout
from tokenmill.lab.plan.subject import Subject
from tokenmill.settings.lab import PlanSettings

_GPU_ONLY = (
    *("tensor_parallel_size", "pipeline_parallel_size", "enable_expert_parallel", "prefill_decode"),
    *("gpu_memory_utilization", "free_windows"),
)
_CPU_ONLY = ("threads", "remeasure", "draft_acceptance", "draft_cost")
_SHORTEST_CONTEXT = 2048


@dataclass(frozen=True)
class Problem:
    subject: Subject
    demand: Demand
    catalogue: Catalogue
    settings: PlanSettings
    simulates: bool
    _engines: dict[Layout, EngineModel] = field(default_factory=dict, init=False)

    @property
    def context(self) -> int:
        """Unless it is set, the traffic's longest request rounded up, so that a slightly longer one is served."""
        roomy = max(_SHORTEST_CONTEXT, 1 << (self.demand.longest - 1).bit_length())
        return self.settings.max_model_len or min(roomy, self.subject.anatomy.max_model_len or roomy)

    def refusal(self, gpu: str) -> str | None:
        """Why the flags cannot apply to this kind of hardware, if they cannot."""
        settings = self.settings
        on_cpu = gpu == CPU
        for name in _GPU_ONLY if on_cpu else _CPU_ONLY:
            value = getattr(settings, name)
            if value != PlanSettings.model_fields[name].default and not (name.endswith("_size") and value == 1):
                return f"--{name.replace('_', '-')} applies only to {'GPUs' if on_cpu else '--gpu cpu'}."
        if settings.kv_cache_dtype == ("fp8" if on_cpu else "int8"):
            return "--kv-cache-dtype is fp8 on GPUs, and int8 on cpu."
        if on_cpu and self.quantization(gpu) not in cpu_engine.QUANTIZATIONS:
            return f"--quantization on cpu is one of {', '.join(cpu_engine.QUANTIZATIONS)}."
        if on_cpu and isinstance(self.subject.served, str):
            return f"Tokenmill's own engine cannot serve this model. {self.subject.served}"
        return None

    def quantization(self, gpu: str) -> str:
        """The one that was asked for, or the default."""
        asked = self.settings.quantization
        stored = self.subject.stored.name
        if gpu == CPU:
            if asked in ("bf16", "fp16"):
                return "none"
            return asked or ("none" if self.subject.is_quantized else "int8")
        # The two 4-bit float formats are often called by each other's name.
        if asked in (None, "none") or (asked.endswith("fp4") and stored.endswith("fp4")):
            return stored
        return {"fp16": "bf16", "awq": "int4", "gptq": "int4", "fp4": "nvfp4"}.get(asked, asked)

    def given_layout(self, gpu: str) -> Layout:
        settings = self.settings
        refusal = self.refusal(gpu)
        if refusal:
            raise SettingsError(refusal)
        return Layout(
            gpu=gpu,
            quantization=self.quantization(gpu),
            tensor_parallel_size=settings.tensor_parallel_size or 1,
            pipeline_parallel_size=settings.pipeline_parallel_size or 1,
            expert_parallel=settings.enable_expert_parallel,
            replicas=settings.replicas or 1,
            split=settings.prefill_decode,
        )

    def engine(self, layout: Layout) -> EngineModel:
        key = replace(layout, replicas=1, split=None)
        if key not in self._engines:
            if layout.gpu == CPU:
                self._engines[key] = cpu_engine.cpu_engine(self.subject, key, self.settings)
            else:
                self._engines[key] = self._gpu_engine(key)
        return self._engines[key]

    def _gpu_engine(self, layout: Layout) -> EngineModel:
        engine = gpu_engine(self.subject, self.catalogue.gpus[layout.gpu], layout, self.settings, self.context)
        # Engines refuse a context that they cannot hold, and a pipeline has no more batches than sequences.
        if engine.conversations(engine.context):
            context = engine.context
        else:
            context = self._least_context
        num_microbatches = max(
            1, min(engine.num_microbatches, engine.max_seqs, engine.conversations(self.conversation_tokens))
        )
        return dataclasses.replace(engine, context=context, num_microbatches=num_microbatches)

    @property
    def _least_context(self) -> int:
        return self.settings.max_model_len or self.conversation_tokens

    def forecaster(self, layout: Layout) -> Forecaster:
        return Forecaster(self.engine(layout), layout, self.demand, self.settings.network_ms)

    @property
    def conversation_tokens(self) -> int:
        return min(self.demand.longest, self.context)

    def loads(self, layout: Layout) -> bool:
        return self.engine(layout).conversations(self._least_context) > 0

    def shortfall(self, layout: Layout) -> int:
        """Bytes on each device. In a simulation conversations may wait their turn, and its figures show the cost."""
        engine = self.engine(layout)
        engines = layout.replicas * layout.decode_engines
        if self.simulates:
            at_once = 1
        else:
            at_once = math.ceil((self.demand.users or 1) / engines)
        needed = at_once * engine.conversation_bytes(self.conversation_tokens)
        return max(0, max(needed, engine.conversation_bytes(self._least_context)) - engine.memory.kv)

    def hour(self, layout: Layout) -> float | None:
        """At the catalogue's prices."""
        if layout.gpu == CPU:
            each = self.catalogue.core_hour
            if each is None:
                return None
            return each * cpu_engine.threads_of(self.settings) * layout.devices
        each = self.catalogue.gpus[layout.gpu].hour
        if each is None:
            return None
        return each * layout.devices
