"""Tokenmill's own engine on this machine, with the memory plan that `serve` would make."""

from dataclasses import replace
from functools import cache

from tokenmill.lab.plan.layout import EngineModel, Layout, MemoryBreakdown
from tokenmill.lab.plan.speculation import Drafts
from tokenmill.lab.plan.subject import Subject
from tokenmill.models.drafters.mtp import mtp_spec_of
from tokenmill.settings import EngineSettings
from tokenmill.settings.lab import PlanSettings
from tokenmill.sizing.cost import StepCost, Work
from tokenmill.sizing.host import free_memory, usable_threads
from tokenmill.sizing.memory import (
    block_bytes_of,
    cache_config,
    overhead_bytes,
    plan_memory,
    running_seqs,
    suffix_cache_bytes,
    usual_overhead_bytes,
)
from tokenmill.sizing.model_bytes import kv_bytes_per_token, step_weight_bytes, weight_bytes

QUANTIZATIONS = ("int8", "int4", "none")
SHARED_SETTINGS = ("kv_cache_dtype", "max_num_seqs", "max_num_batched_tokens", "threads")
# The largest error in capacity or throughput that benchmarks/planner.py found.
CAPACITY_ERROR = 0.21
# Outside the kernels: Python in each step, HTTP for each stream's token, and a new request's template and tokenizer.
_STEP_SECONDS = 300e-6
_STREAM_SECONDS = 100e-6
_REQUEST_SECONDS = 3e-3


def threads_of(settings: PlanSettings) -> int:
    return settings.threads or usable_threads().amount


def cpu_engine(subject: Subject, layout: Layout, settings: PlanSettings) -> EngineModel:
    model = subject.served
    assert not isinstance(model, str)
    threads = threads_of(settings)
    free = free_memory()
    given = {name: getattr(settings, name) for name in SHARED_SETTINGS if getattr(settings, name)}
    own = EngineSettings.parse({"model": subject.name, "quantization": layout.quantization, **given})
    plain_bytes = weight_bytes(model, own.precision(), subject.stored_width)
    weights = plain_bytes
    if subject.is_quantized:
        # Imported here, since a plan for GPUs has no use for the kernels.
        from tokenmill.lab.plan.machine import packed_bytes

        weights = packed_bytes(model, subject.config, own)
    target_bytes = weights
    per_token = kv_bytes_per_token(model, own.kv_dtype)
    head = mtp_spec_of(model) if subject.has_mtp_head else None
    if head:
        # Most quantized checkpoints leave the head as it was.
        precision = own.precision(as_stored=subject.is_quantized)
        weights += head.weight_bytes(precision, subject.stored_width)
        per_token += kv_bytes_per_token(head.model, own.kv_dtype)
    seqs = running_seqs(own)
    context = settings.max_model_len or model.max_model_len

    stretched = replace(model, max_model_len=context, drafter=head)
    groups = cache_config(stretched, own)
    block_bytes = block_bytes_of(stretched, groups, own)
    min_kv_bytes = block_bytes * groups.min_blocks

    suffix_cache = suffix_cache_bytes(own, free.amount)
    overhead = overhead_bytes([stretched], own, free.amount, threads) + suffix_cache
    kv = free.amount - weights - overhead
    if kv >= min_kv_bytes:
        asked = settings.kv_cache_memory_bytes and max(min(settings.kv_cache_memory_bytes, kv), min_kv_bytes)
        sized = own.model_copy(update={"kv_cache_memory_bytes": asked})
        kv = plan_memory(stretched, weights, sized, free, threads).kv
        overhead = usual_overhead_bytes(model, own, seqs, threads)

    @cache
    def cost() -> StepCost:
        from tokenmill.lab.plan.machine import step_cost

        return step_cost(model, own, threads, settings.remeasure, subject.config)

    def step_seconds(work: Work) -> float:
        return cost().step(work) + _STEP_SECONDS + work.logit_rows * _STREAM_SECONDS

    def step_bytes(tokens: float) -> int:
        return step_weight_bytes(model, tokens, own.precision(), subject.stored_width) * target_bytes // plain_bytes

    drafts = None
    if settings.draft_acceptance is not None:
        drafts = Drafts(
            acceptance=settings.draft_acceptance, cost=settings.draft_cost, max_tokens=groups.max_draft_tokens
        )
    return EngineModel(
        memory=MemoryBreakdown(total=free.amount, weights=weights, overhead=overhead, kv=kv),
        weights_bytes=weights,
        kv_bytes_per_token=per_token,
        conversation_bytes=lambda tokens: groups.max_blocks(tokens, own.max_num_batched_tokens) * block_bytes,
        step_seconds=step_seconds,
        step_bytes=step_bytes,
        handover_seconds=lambda _: 0,
        context=context,
        max_seqs=seqs,
        max_step_tokens=own.max_num_batched_tokens,
        request_seconds=_REQUEST_SECONDS,
        drafts=drafts,
    )
