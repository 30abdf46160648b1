"""The memory that one replica needs, for placing it. Each function raises SettingsError if it cannot fit."""

from dataclasses import dataclass, replace

from tokenmill.checkpoint.options import LoadOptions
from tokenmill.checkpoint.source import Source
from tokenmill.errors import SettingsError
from tokenmill.lab.plan.gpu_engine import gpu_engine
from tokenmill.lab.plan.hardware import CatalogueGpu
from tokenmill.lab.plan.layout import Layout
from tokenmill.lab.plan.subject import Subject, stored_width_of
from tokenmill.models.families import read_spec
from tokenmill.models.pooled import read_pooled
from tokenmill.models.vision import planned_tower_bytes
from tokenmill.settings import ServeSettings
from tokenmill.settings.lab import PlanSettings
from tokenmill.settings.tasks import POOLED, Task
from tokenmill.sizing.host import Allowance
from tokenmill.sizing.memory import MIB, MemoryPlan, format_bytes, plan_memory, requests_bytes
from tokenmill.sizing.model_bytes import weight_bytes
from tokenmill.sizing.parallel import split_model
from tokenmill.sizing.pipelines import USUAL_CONTEXT, adapter_bytes, pooled_bytes, vision_bytes

_SIMULATED = 256 * MIB
_SLACK = 256 * MIB
_LEAST_KV = 1 << 30
_MOST_KV = 4 << 30
_PLENTY = 1 << 50
# For a plan whose budget is not yet known: the server would set aside this much for open requests under 4 GiB.
_REQUESTS = 256 * MIB


@dataclass(frozen=True)
class Footprint:
    memory: int
    """The host's, on each machine."""
    text: str
    kv: int | None = None
    """What our engine should be told to take, or it would take half of all that the machine has free."""


def on_cpus(source: Source, settings: ServeSettings, memory: int | None, nodes: int) -> Footprint:
    """For our own engine. `memory` is what it has been given on each machine, if anything."""
    source = source.loaded_with(LoadOptions(hf_overrides=settings.hf_overrides))
    config = source.checkpoint.config
    model = read_spec(config)
    if settings.simulate:
        return Footprint(memory or _SIMULATED, "simulated, with no weights")
    is_packed = bool(source.checkpoint.quantization)
    precision = settings.precision(is_packed)
    split = split_model(model, settings, is_packed or precision != "none")
    weights = weight_bytes(model, precision, stored_width_of(config))
    if is_packed and precision == "none":
        weights = source.weight_bytes() or weights

    tower_bytes = planned_tower_bytes(source, settings)
    beside = vision_bytes(tower_bytes, settings) if tower_bytes else 0

    def planned(budget: int, kv: int | None) -> MemoryPlan:
        sized = settings.model_copy(update={"kv_cache_memory_bytes": kv})
        # A longer context than the model's own is for the server to judge, since it may stretch the model.
        stretched = replace(model, max_model_len=max(model.max_model_len, settings.max_model_len or 0))
        free = Allowance(budget, "resources.memory")
        parts = split.parts if split else ()
        return plan_memory(stretched, weights, sized, free, settings.threads or 8, parts=parts, vision_bytes=beside)

    # On Ray, each rank is sized by itself, so the flag is for one rank's KV.
    shares = settings.ranks if nodes > 1 else 1
    kv = settings.kv_cache_memory_bytes and settings.kv_cache_memory_bytes * shares
    if memory:
        if shares > 1 and kv and kv > memory * nodes - weights - planned(_PLENTY, kv).overhead:
            raise SettingsError(
                f"kv_cache_memory_bytes is for each of {shares} ranks, and their {format_bytes(kv)} does not fit "
                f"beside the weights in resources.memory, which is {format_bytes(memory)} on each of {nodes} nodes."
            )
        plan = planned(memory * nodes, kv)
        most = planned(_PLENTY, None).kv
        kv = kv or max(plan.kv, min(most, int(0.9 * (memory * nodes - weights - plan.overhead))))
        overhead = plan.overhead
    else:
        plan = planned(_PLENTY, kv)
        one = plan.kv // plan.limits.max_seqs
        kv = kv or min(plan.kv, max(_LEAST_KV, one if settings.max_model_len else min(one, _MOST_KV)))
        overhead = plan.overhead - plan.requests + _REQUESTS
        memory = int(1.1 * (weights + overhead + kv) / nodes) + _SLACK * (nodes > 1)
    text = f"{format_bytes(weights)} of weights, {format_bytes(kv)} of KV and {format_bytes(overhead)} to run"
    return Footprint(memory=memory, text=text, kv=kv // shares)


def of_pipeline(source: Source, task: Task, settings: ServeSettings, memory: int | None) -> Footprint:
    """For our own server, with a model that is not a language model. Its files' size stands for its weights'."""
    weights = source.weight_bytes() or 0
    needed = adapter_bytes(task, weights)
    if task in POOLED:
        model = read_pooled(source.checkpoint, task).architecture
        tokens = max(settings.max_model_len or min(model.max_model_len, USUAL_CONTEXT), settings.max_num_batched_tokens)
        needed = pooled_bytes(model, weights, tokens, settings.threads or 8)
    if memory and memory < needed + requests_bytes(memory):
        raise SettingsError(f"It needs about {format_bytes(needed)}, but resources.memory is {format_bytes(memory)}.")
    text = f"{format_bytes(weights)} of weights and about {format_bytes(needed - weights)} to run"
    return Footprint(memory or int(1.1 * needed) + _REQUESTS, text)


def from_files(source: Source, memory: int | None) -> Footprint:
    """For another engine on CPUs, of whose needs only the weights are known."""
    size = source.weight_bytes()
    if not size:
        return Footprint(memory or 0, "not estimated, since the weights' size is unknown")
    if memory and memory < size:
        raise SettingsError(f"The weights are {format_bytes(size)}, but resources.memory is {format_bytes(memory)}.")
    return Footprint(memory or int(1.1 * size) + _LEAST_KV, f"{format_bytes(size)} of weights; KV is not estimated")


def on_gpus(
    subject: Subject, gpu: CatalogueGpu, layout: Layout, settings: PlanSettings, memory: int | None
) -> Footprint:
    context = settings.max_model_len or 1
    engine = gpu_engine(subject, gpu, layout, settings, context)
    own = engine.memory
    least = engine.conversation_bytes(context)
    parts = f"{format_bytes(own.weights)} of weights and {format_bytes(own.overhead)} to run"
    if own.kv < least:
        cache = ""
        if context > 1:
            cache = f", and {context:,} tokens need {format_bytes(least)} of KV"
        raise SettingsError(
            f"Each {layout.gpu} has {format_bytes(own.total)}, which is too little for {parts}{cache}. "
            "Use more ranks, a shorter max_model_len, a lower quantization or a larger GPU."
        )
    return Footprint(memory or 0, f"on each GPU, {parts}, which leaves {format_bytes(own.kv)} of KV")
