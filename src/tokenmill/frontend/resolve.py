"""Turns settings and a budget into an engine's config. It does no I/O, so the same inputs give the same config."""

from dataclasses import dataclass

import xxhash

from tokenmill.frontend.calibration import MAX_CALIBRATION_TOKENS, why_uncalibrated
from tokenmill.kv.transfer.config import KVTransferConfig
from tokenmill.models.spec import ModelSpec
from tokenmill.scheduler.targets import LatencyTargets
from tokenmill.settings import EngineSettings, ServeSettings
from tokenmill.sizing.memory import MemoryPlan, check_calibration_fits, rank_bytes
from tokenmill.sizing.model_bytes import calibration_bytes
from tokenmill.sizing.parallel import Part
from tokenmill.sizing.pipelines import vision_gpu_bytes
from tokenmill.version import RANDOM_WEIGHTS, __version__
from tokenmill.worker.config import EngineConfig, ParallelConfig, RankMemory
from tokenmill.worker.model_config import ModelConfig
from tokenmill.worker.platforms.base import Budget, MemoryDemand, Platform

_MAX_PROFILE_BYTES = 1 << 30


@dataclass(frozen=True)
class ModelInfo:
    """What has been read from the checkpoints."""

    config: ModelConfig
    model_spec: ModelSpec
    parts: list[Part]
    """One for each rank. Empty for an engine of one process."""
    weight_bytes: list[int]
    """For each rank or for the one process, with any draft model's."""
    draft_config: ModelConfig | None = None
    draft_spec: ModelSpec | None = None
    vision_bytes: int = 0


def resolve(
    settings: EngineSettings, budget: Budget, platform: Platform, model: ModelInfo
) -> tuple[EngineConfig, MemoryPlan]:
    """Raises `SettingsError` if the model does not fit."""
    plan = _plan_memory(settings, budget, platform, model)

    target_ttft_ms = None
    profile_bytes = 0
    kv_transfer = None
    if isinstance(settings, ServeSettings):
        target_ttft_ms = settings.target_ttft_ms
        kv_transfer = _kv_transfer_config(settings)
        if settings.profile:
            # The bandwidth test runs before the weights load, in memory that the plan has set aside for later.
            profile_bytes = min(_MAX_PROFILE_BYTES, plan.weights + plan.kv)

    config = EngineConfig(
        model=model.config,
        platform=platform,
        threads=budget.threads.amount,
        fingerprint=_fingerprint(settings, platform, model, plan.limits.max_model_len),
        limits=plan.limits,
        prefix_caching=settings.enable_prefix_caching,
        targets=LatencyTargets(_seconds(settings.target_itl_ms), _seconds(target_ttft_ms)),
        ngram=settings.speculate == "ngram",
        suffix=platform.speculates(settings) and settings.speculate != "ngram",
        suffix_cache_bytes=plan.suffix_cache,
        max_draft_tokens=settings.max_draft_tokens,
        draft=model.draft_config,
        disk_bytes=settings.kv_disk_bytes,
        profile_bytes=profile_bytes,
        weight_bytes=plan.weights,
        vision_bytes=_vision_bytes(settings, platform, model),
        parallel=_parallel_config(settings, budget, model, plan),
        role=kv_transfer,
    )
    return config, plan


def _plan_memory(settings: EngineSettings, budget: Budget, platform: Platform, model: ModelInfo) -> MemoryPlan:
    """If each rank has a memory of its own, this is the plan for the fullest."""
    calibrates = model.config.asks_for_int4 and not why_uncalibrated(settings, model.config, platform.name)

    def plan_for(weight_bytes: int, parts: list[Part]) -> MemoryPlan:
        demand = MemoryDemand(
            model_spec=model.model_spec,
            draft_spec=model.draft_spec,
            weight_bytes=weight_bytes,
            parts=parts,
            vision_bytes=_vision_bytes(settings, platform, model),
        )
        plan = platform.plan_memory(settings, budget, demand)
        if calibrates and platform.has_weights:
            check_calibration_fits(plan, _calibration_bytes(model), num_ranks=len(parts))
        return plan

    ranks_share_memory = not platform.is_gpu and settings.distributed_executor_backend != "ray"
    if ranks_share_memory or not model.parts:
        return plan_for(sum(model.weight_bytes), model.parts)
    plans = [plan_for(size, [part]) for part, size in zip(model.parts, model.weight_bytes, strict=True)]
    return min(plans, key=lambda plan: plan.limits.blocks)


def _calibration_bytes(model: ModelInfo) -> int:
    """A draft model is calibrated after the target."""
    model_specs = filter(None, (model.model_spec, model.draft_spec))
    return max(calibration_bytes(model_spec, MAX_CALIBRATION_TOKENS) for model_spec in model_specs)


def _vision_bytes(settings: EngineSettings, platform: Platform, model: ModelInfo) -> int:
    if model.vision_bytes and platform.is_gpu and isinstance(settings, ServeSettings):
        return vision_gpu_bytes(model.vision_bytes, settings)
    return model.vision_bytes


def _fingerprint(settings: EngineSettings, platform: Platform, model: ModelInfo, max_model_len: int) -> str:
    """Names every setting that changes what the model computes."""
    if not platform.has_weights:
        return f"tokenmill-{__version__}-simulated"
    words = ["tokenmill", __version__, model.config.precision]
    if model.config.patterns:
        words.append(xxhash.xxh32_hexdigest(model.config.form.encode(errors="replace")))
    if model.config.calibration:
        words.append(f"cal{model.config.calibration_digest}")
    words += platform.fingerprint()
    if settings.kv_dtype != "float16":
        words.append("kv8")
    if model.model_spec.uses_long_rope(max_model_len):
        words.append("long")
    # Sums across ranks round differently.
    if settings.tensor_parallel_size > 1:
        kind = "ep" if settings.enable_expert_parallel else "tp"
        words.append(f"{kind}{settings.tensor_parallel_size}")
    if settings.hf_overrides:
        words.append(f"hf{xxhash.xxh32_hexdigest(settings.hf_overrides.encode())}")
    if settings.has_random_weights:
        words.append(RANDOM_WEIGHTS)
    return "-".join(words)


def _parallel_config(
    settings: EngineSettings, budget: Budget, model: ModelInfo, plan: MemoryPlan
) -> ParallelConfig | None:
    if not model.parts:
        return None
    needs = []
    for part, weight_bytes in zip(model.parts, model.weight_bytes, strict=True):
        running, block = rank_bytes(model.model_spec, part, plan.limits.cache, settings, budget.threads.amount)
        needs.append(RankMemory(weights=weight_bytes, running=running, block=block))
    return ParallelConfig(
        split=model.parts[0].split,
        needs=needs,
        on_ray=settings.distributed_executor_backend == "ray",
        timeout=settings.rank_timeout,
        threads=settings.threads,
    )


def _kv_transfer_config(settings: ServeSettings) -> KVTransferConfig | None:
    if not (settings.role and settings.kv_transfer_key):
        return None
    return KVTransferConfig(
        name=settings.role,
        key=settings.kv_transfer_key.encode(errors="replace"),
        host=settings.host,
        port=settings.kv_transfer_port,
        timeout=settings.kv_transfer_timeout,
    )


def _seconds(milliseconds: float | None) -> float | None:
    return None if milliseconds is None else milliseconds / 1000
