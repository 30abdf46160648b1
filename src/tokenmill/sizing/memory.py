"""The memory budget, settled before anything is loaded so that what starts does not run out later."""

from collections.abc import Sequence
from dataclasses import dataclass

from tokenmill.errors import DoesNotFitError, InvalidRequestError, SettingsError
from tokenmill.kv.layout import CacheConfig, CacheLayout
from tokenmill.kv.spec import MAX_DRAFT_TOKENS, RecurrentStateSpec
from tokenmill.models.spec import ModelSpec
from tokenmill.settings import EngineSettings, KvDtype, ServeSettings
from tokenmill.sizing.gpu import Gpu
from tokenmill.sizing.host import Allowance
from tokenmill.sizing.limits import Limits
from tokenmill.sizing.model_bytes import gpu_step_bytes, working_bytes
from tokenmill.sizing.parallel import Part

MIB = 1 << 20

# Two interpreters with their libraries, attention's scratch, recent requests, a response store of the default size,
# and one large body being parsed.
PROCESS_BYTES = 256 * MIB
# What the two interpreters were measured to hold under load.
_USUAL_PROCESS_BYTES = 120 * MIB
# One more interpreter, for each rank of a parallel engine.
_RANK_BYTES = 96 * MIB
# What an open request holds. A token is a Python number in both processes, and then text; a log probability
# is Python objects, then a piece of JSON, then part of the joined body.
_BYTES_PER_TOKEN = 100
_BYTES_PER_LOGPROB = 400
# An estimate for a grammar's tables, and for the states that its lexer adds as a reply goes on.
_BYTES_PER_MATCHER = 256 << 10
_BYTES_PER_GRAMMAR_BYTE = 40
# An entry in the index of the disk tier.
_BYTES_PER_DISK_BLOCK = 250
# CUDA's context, its libraries' workspaces, graphs and headroom.
_CUDA_BYTES = 1536 * MIB
# The snapshots of a recurrent state that a conversation usually has: after its system prompt, where it forked,
# where the assistant's turn began, and at the reply's end.
_SNAPSHOTS_PER_CONVERSATION = 4
# A running request's log for drafts may take this share of its state's size, or else a size that hardly counts.
_LOG_SHARE = 1 / 4
_SMALL_LOG_BYTES = 8 * MIB
_MIN_DRAFT_TOKENS = 4
# By default, suffix drafts get this share of memory, up to what holds about three million tokens.
_SUFFIX_CACHE_SHARE = 1 / 256
_MAX_SUFFIX_CACHE_BYTES = 64 * MIB


@dataclass(frozen=True)
class MemoryPlan:
    limits: Limits
    budget: Allowance
    weights: int
    kv: int
    overhead: int
    requests: int
    """The part of the overhead that open requests share."""
    suffix_cache: int = 0
    """The part of it that holds earlier texts for suffix drafts. Beside a GPU, both are in the host's memory."""


def format_bytes(count: int) -> str:
    for unit, size in (("GiB", 1 << 30), ("MiB", MIB)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count / 1024:.0f} KiB"


def request_bytes(tokens: int, logprobs: int) -> int:
    return tokens * _BYTES_PER_TOKEN + logprobs * _BYTES_PER_LOGPROB


def grammar_bytes(source: int, choices: int) -> int:
    return (1 + choices) * (_BYTES_PER_MATCHER + _BYTES_PER_GRAMMAR_BYTE * source)


def check_request_bytes(size: int, room: int, has_logprobs: bool) -> None:
    if size > room:
        raise InvalidRequestError(
            f"the request could need {format_bytes(size)}, but all requests share {format_bytes(room)}. "
            "Ask for fewer tokens, choices or log probabilities",
            "logprobs" if has_logprobs else "max_tokens",
        )


def _logit_rows(settings: EngineSettings) -> int:
    # Scoring a prompt needs a row of logits for each token, so it is given some even with few sequences.
    return min(settings.max_num_batched_tokens, max(settings.max_num_seqs, 64))


def requests_bytes(budget: int) -> int:
    return min(budget // 16, 2048 * MIB)


def suffix_cache_bytes(settings: EngineSettings, budget: int, speculates: bool = True) -> int:
    if not speculates or settings.speculate in ("off", "ngram") or not settings.enable_prefix_caching:
        return 0
    if settings.suffix_cache_bytes is not None:
        return settings.suffix_cache_bytes
    return min(int(_SUFFIX_CACHE_SHARE * budget), _MAX_SUFFIX_CACHE_BYTES)


def _extra_response_store_bytes(settings: EngineSettings) -> int:
    """Beyond what `PROCESS_BYTES` covers."""
    if not isinstance(settings, ServeSettings) or not settings.store_responses:
        return 0
    default_bytes: int = ServeSettings.model_fields["response_store_bytes"].default
    return max(0, settings.response_store_bytes - default_bytes)


def running_seqs(settings: EngineSettings) -> int:
    """Each running request must be able to get a token in every step."""
    return min(settings.max_num_seqs, settings.max_num_batched_tokens)


def overhead_bytes(models: list[ModelSpec], settings: EngineSettings, budget: int, threads: int) -> int:
    """What is set aside beside weights and KV, for the worst that requests may ask."""
    step_tokens = settings.max_num_batched_tokens
    working = sum(working_bytes(model, step_tokens, _logit_rows(settings), threads) for model in models)
    return PROCESS_BYTES + working + requests_bytes(budget)


def usual_overhead_bytes(model: ModelSpec, settings: EngineSettings, num_requests: int, threads: int) -> int:
    """The part of that which ordinary requests really touch."""
    return _USUAL_PROCESS_BYTES + working_bytes(model, settings.max_num_batched_tokens, num_requests, threads)


def cache_config(
    model: ModelSpec, settings: EngineSettings, draft: ModelSpec | None = None, speculates: bool = True
) -> CacheConfig:
    """A `draft` model has its own part in every block of the one table, so none is freed behind a window."""
    cache = CacheConfig.of(
        model.cache_specs,
        _max_model_len(model, settings),
        settings.kv_dtype,
        max_draft_tokens=_max_draft_tokens(model) if speculates and settings.speculate != "off" else 0,
        use_windows=draft is None,
    )
    if draft and any(isinstance(spec, RecurrentStateSpec) for spec in draft.cache_specs):
        raise SettingsError(
            f"--speculate {settings.speculate}: a draft model cannot have recurrent state, as {draft.family} does. "
            "Use --speculate ngram, or a draft model with only attention layers."
        )
    if draft and not cache.full:
        raise SettingsError(f"A draft model needs attention layers in the {model.family} model. Use --speculate ngram.")
    return cache


def _max_draft_tokens(model: ModelSpec) -> int:
    states = [spec for spec in model.cache_specs if isinstance(spec, RecurrentStateSpec)]
    bytes_per_draft = sum(state.log_bytes_per_draft for state in states)
    if not bytes_per_draft:
        return MAX_DRAFT_TOKENS
    max_log_bytes = max(_SMALL_LOG_BYTES, _LOG_SHARE * sum(state.state_bytes for state in states))
    return min(MAX_DRAFT_TOKENS, max(_MIN_DRAFT_TOKENS, int(max_log_bytes / bytes_per_draft)))


def block_bytes_of(model: ModelSpec, cache: CacheConfig, settings: EngineSettings) -> int:
    """`model` may be a rank's part, or a draft model."""
    return CacheLayout.of(cache, model.cache_specs, settings.kv_dtype).block_bytes


def rank_bytes(
    model: ModelSpec, part: Part, cache: CacheConfig, settings: EngineSettings, threads: int
) -> tuple[int, int]:
    """What one rank on a CPU needs to run, and for each block."""
    own = part.spec(model)
    logit_rows = _logit_rows(settings) if part.is_last else 0
    working = working_bytes(own, settings.max_num_batched_tokens, logit_rows, threads)
    return _RANK_BYTES + working, block_bytes_of(own, cache, settings)


def memory_budget(settings: EngineSettings, free: Allowance) -> Allowance:
    if settings.max_memory_bytes and settings.max_memory_bytes <= free.amount:
        return Allowance(settings.max_memory_bytes, "set by --max-memory-bytes")
    return free


def plan_memory(
    model: ModelSpec,
    weights: int,
    settings: EngineSettings,
    free: Allowance,
    threads: int,
    *,
    draft: ModelSpec | None = None,
    speculates: bool = True,
    parts: Sequence[Part] = (),
    vision_bytes: int = 0,
) -> MemoryPlan:
    """Divides memory between weights, overhead and the cache, or says which setting to change.

    `weights` includes a draft model's. `parts` are those of a parallel engine that are in this memory.
    """
    budget = memory_budget(settings, free)
    cache = cache_config(model, settings, draft, speculates)
    if parts:
        ranks = [rank_bytes(model, part, cache, settings, threads) for part in parts]
        overhead = overhead_bytes([], settings, budget.amount, threads) + sum(running for running, _ in ranks)
        block_bytes = sum(block for _, block in ranks)
    else:
        models = [model, draft] if draft else [model]
        overhead = overhead_bytes(models, settings, budget.amount, threads)
        block_bytes = sum(block_bytes_of(each, cache, settings) for each in models)
    # A rank on a machine of its own may have no layer that keeps anything.
    block_bytes = max(1, block_bytes)
    if settings.kv_disk_path:
        overhead += settings.kv_disk_bytes // block_bytes_of(model, cache, settings) * _BYTES_PER_DISK_BLOCK
    suffix_cache = suffix_cache_bytes(settings, budget.amount, speculates)
    response_store = _extra_response_store_bytes(settings)
    overhead += vision_bytes + suffix_cache + response_store

    left = budget.amount - overhead - weights
    if left < block_bytes * cache.min_blocks:
        smaller = "" if settings.quantization == "int4" else "--quantization int4, "
        if settings.suffix_cache_bytes and suffix_cache:
            smaller += "a lower --suffix-cache-bytes, "
        if response_store:
            smaller += "a lower --response-store-bytes, "
        running = format_bytes(overhead + block_bytes * cache.min_blocks)
        raise DoesNotFitError(
            f"The weights need {format_bytes(weights)} and running needs {running}, but there is "
            f"{format_bytes(budget.amount)} ({budget.reason}).",
            f"Use {smaller}a smaller model or more memory.",
        )
    if settings.kv_cache_memory_bytes is None:
        num_blocks = _default_num_blocks(model, settings, cache, left // block_bytes)
    # A simulation holds no KV, so it may rehearse the cache of a bigger machine.
    elif settings.kv_cache_memory_bytes > left and not settings.simulate:
        raise DoesNotFitError(
            f"--kv-cache-memory-bytes is {format_bytes(settings.kv_cache_memory_bytes)}, but after weights and "
            f"overhead {format_bytes(left)} is left of {format_bytes(budget.amount)} ({budget.reason})."
        )
    else:
        num_blocks = settings.kv_cache_memory_bytes // block_bytes
    return MemoryPlan(
        limits=_fit_limits(model, settings, cache, num_blocks, block_bytes, narrow_dtype="int8"),
        budget=budget,
        weights=weights,
        kv=num_blocks * block_bytes,
        overhead=overhead,
        requests=requests_bytes(budget.amount),
        suffix_cache=suffix_cache,
    )


def check_calibration_fits(plan: MemoryPlan, bytes_per_process: int, num_ranks: int) -> None:
    """Calibration ends before the first request, so it may use the KV cache's memory. Ranks calibrate at once."""
    needed = PROCESS_BYTES + num_ranks * _RANK_BYTES + max(1, num_ranks) * bytes_per_process
    if plan.weights + needed > plan.budget.amount:
        raise DoesNotFitError(
            f"The weights need {format_bytes(plan.weights)} and calibrating them needs {format_bytes(needed)}, but "
            f"there is {format_bytes(plan.budget.amount)} ({plan.budget.reason}).",
            "Use --no-calibrate, a smaller model or more memory.",
        )


def plan_gpu_memory(
    model: ModelSpec,
    weights: int,
    settings: EngineSettings,
    gpu: Gpu,
    host: Allowance,
    *,
    draft: ModelSpec | None = None,
    speculates: bool = True,
    part: Part | None = None,
) -> MemoryPlan:
    """A cautious first plan, which settles the context. The engine sizes the cache once it has measured a step."""
    share = settings.gpu_memory_utilization
    budget = Allowance(int(share * gpu.memory), f"{share:.0%} of the {gpu.name}")
    if settings.kv_cache_memory_bytes:
        budget = Allowance(gpu.memory, f"all of the {gpu.name}")
    cache = cache_config(model, settings, draft, speculates)
    models = [part.spec(model) if part else model]
    if draft:
        models.append(draft)
    block_bytes = max(1, sum(block_bytes_of(each, cache, settings) for each in models))
    step_bytes = sum(gpu_step_bytes(each, settings.max_num_batched_tokens, _logit_rows(settings)) for each in models)
    overhead = _CUDA_BYTES + step_bytes

    left = budget.amount - weights - _CUDA_BYTES
    # A context or a cache that was asked for is left to the measurement to refuse.
    if not settings.max_model_len and not settings.kv_cache_memory_bytes:
        left -= step_bytes
    if left < max(block_bytes * cache.min_blocks, settings.kv_cache_memory_bytes or 0):
        asked = f", KV {format_bytes(settings.kv_cache_memory_bytes)}" if settings.kv_cache_memory_bytes else ""
        raise DoesNotFitError(
            f"The weights need {format_bytes(weights)}{asked} and running about {format_bytes(overhead)}, but there is "
            f"{format_bytes(budget.amount)} ({budget.reason}).",
            "Use a lower --quantization, a smaller model or a larger GPU.",
        )
    num_blocks = (settings.kv_cache_memory_bytes or left) // block_bytes
    host_bytes = memory_budget(settings, host).amount
    suffix_cache = suffix_cache_bytes(settings, host_bytes, speculates)
    if suffix_cache > host_bytes // 2:
        raise DoesNotFitError(
            f"--suffix-cache-bytes is {format_bytes(suffix_cache)}, which is over half of the host's "
            f"{format_bytes(host_bytes)}."
        )
    if _extra_response_store_bytes(settings) > host_bytes // 2:
        raise DoesNotFitError(f"--response-store-bytes is over half of the host's {format_bytes(host_bytes)}.")
    return MemoryPlan(
        limits=_fit_limits(model, settings, cache, num_blocks, block_bytes, narrow_dtype="fp8"),
        budget=budget,
        weights=weights,
        kv=num_blocks * block_bytes,
        overhead=overhead,
        requests=requests_bytes(host_bytes),
        suffix_cache=suffix_cache,
    )


def _max_model_len(model: ModelSpec, settings: EngineSettings) -> int:
    wanted = settings.max_model_len or model.max_model_len
    if wanted > model.max_model_len:
        raise SettingsError(f"--max-model-len is {wanted:,}, but the model supports {model.max_model_len:,} tokens.")
    return wanted


def _default_num_blocks(model: ModelSpec, settings: EngineSettings, cache: CacheConfig, num_available: int) -> int:
    """Leaves half of what is available to the rest of the machine, unless one conversation needs it."""
    max_model_len = _max_model_len(model, settings)
    share = max(num_available // 2, cache.max_blocks(max_model_len, settings.max_num_batched_tokens))
    # Blocks that a window has passed still cache prefixes, and so do snapshots.
    useful_per_request = cache.max_blocks(max_model_len, step_tokens=max_model_len)
    if cache.state:
        useful_per_request += _SNAPSHOTS_PER_CONVERSATION * cache.state.num_snapshot_blocks
    return min(share, num_available, running_seqs(settings) * useful_per_request)


def _fit_limits(
    model: ModelSpec,
    settings: EngineSettings,
    cache: CacheConfig,
    num_blocks: int,
    block_bytes: int,
    narrow_dtype: KvDtype,
) -> Limits:
    """Shortens the context to what the blocks hold, unless it was asked for."""
    if num_blocks < cache.min_blocks:
        what = "one request's recurrent state and one block," if cache.state else "one block of"
        raise SettingsError(
            f"--kv-cache-memory-bytes must hold at least {what} {block_bytes * cache.min_blocks:,} bytes."
        )
    wanted = _max_model_len(model, settings)
    step_tokens = settings.max_num_batched_tokens
    capacity = cache.max_tokens(num_blocks, wanted, step_tokens)
    if settings.max_model_len and wanted > capacity:
        needed_bytes = cache.max_blocks(wanted, step_tokens) * block_bytes
        halve = f", use --kv-cache-dtype {narrow_dtype}" if settings.kv_dtype == "float16" else ""
        raise DoesNotFitError(
            f"{wanted:,} tokens of context need {format_bytes(needed_bytes)} of KV "
            f"cache, but there is {format_bytes(num_blocks * block_bytes)}, which holds {capacity:,}.",
            f"Set --max-model-len {capacity}{halve} or give the cache more memory.",
        )
    return Limits(
        max_model_len=capacity,
        max_seqs=running_seqs(settings),
        max_step_tokens=step_tokens,
        max_logit_rows=_logit_rows(settings),
        blocks=num_blocks,
        num_microbatches=1 if settings.simulate else settings.pipeline_parallel_size,
        cache=cache,
    )
