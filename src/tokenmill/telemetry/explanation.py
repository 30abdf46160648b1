"""Says where a request's time went, and why the cache did not supply more of its prompt."""

import dataclasses
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tokenmill.telemetry.timeline import Timeline, milliseconds, summarize

# Snapshots lie up to this far before the forks that they are taken for, so such a shortfall is no miss.
_SNAPSHOT_SLACK_TOKENS = 32


@dataclass(slots=True)
class Trace:
    """What is kept of a request. The tokens are those of its first prompt and first choice."""

    id: str
    owner: str | None
    caller: tuple[str, str]
    cache_salt: str | None
    uses_cache: bool
    engine_life: int
    choices: int
    timelines: Sequence[Timeline]
    prompt: "array[int]"
    reply: "array[int]"
    error: str | None = None
    error_message: str | None = None


def explain(
    trace: Trace, earlier: Iterable[Trace], block_size: int, now: float, has_recurrent_state: bool
) -> dict[str, Any]:
    """`earlier` are the same owner's requests, oldest first."""
    slowest = max(trace.timelines, key=lambda timeline: timeline.ended or now)
    phases = _phases(slowest, now)
    dominant = max(phases, key=phases.__getitem__)
    cache = None
    if trace.timelines[0].scheduled is not None:
        cache = _cache(trace, earlier, block_size, has_recurrent_state)
    total = sum(phases.values())
    summary = f"Of {total:.2f} s, {phases[dominant]:.2f} s {_reason(dominant, slowest)}."
    transfer = trace.timelines[0].transfer
    if transfer and transfer.reason:
        summary += f" Its KV was not transferred, so it was computed here: {transfer.reason}."
    if trace.error_message:
        summary = f"{trace.error_message} {summary}"
    if cache:
        summary += " " + _CACHE_REASONS[cache["outcome"]].format_map(cache)
    return {
        "object": "request",
        "version": 1,
        "id": trace.id,
        "finish_reasons": [timeline.outcome for timeline in trace.timelines],
        "error": trace.error,
        "summary": summary,
        "dominant": dominant,
        "total_ms": milliseconds(total),
        "phases_ms": {name: milliseconds(seconds) for name, seconds in phases.items()},
        "timeline": dataclasses.asdict(summarize(trace.timelines, trace.choices)),
        "cache": cache,
        "transfer": transfer and {"outcome": transfer.outcome, "tokens": transfer.tokens, "bytes": transfer.size},
    }


def _phases(timeline: Timeline, now: float) -> dict[str, float]:
    """They add up to the whole, also for a request that is still open or was cut off."""
    end = timeline.ended or now
    timeline = dataclasses.replace(timeline)
    timeline.resume(end)
    scheduled = timeline.scheduled or end
    first_token_at = timeline.first_token or end
    decode = end - first_token_at - timeline.preempted_in_decode
    transfer = min(decode, timeline.transfer.seconds if timeline.transfer else 0)
    behind = min(decode - transfer, timeline.behind_prompts)
    phases = {}
    if timeline.looking:
        phases["images"] = timeline.looking
    phases["queue"] = scheduled - timeline.arrived - timeline.looking
    phases["prefill"] = first_token_at - scheduled - timeline.preempted_in_prefill
    phases["decode"] = decode - transfer - behind
    phases["other_prompts"] = behind
    phases["preempted"] = timeline.preempted_in_prefill + timeline.preempted_in_decode
    if timeline.transfer:
        phases["transfer"] = transfer
    return phases


def _reason(phase: str, timeline: Timeline) -> str:
    computed = timeline.prompt_tokens - timeline.cached_tokens
    others = max(0, timeline.engine_tokens - computed)
    shared = ""
    if others:
        shared = f", in steps shared with {others:,} tokens of other sequences"
    return {
        "queue": f"went to waiting for a first step, with {timeline.ahead:,} other sequences open at its arrival",
        "images": "went to fetching, decoding and encoding its images",
        "prefill": f"went to the prompt, of which {computed:,} tokens needed computing{shared}",
        "decode": f"went to generating {timeline.output_tokens:,} tokens",
        "other_prompts": "went to other requests' prompts, between its own tokens",
        "transfer": "went to fetching the prompt's KV from a prefill engine",
        "preempted": f"went to waiting after it was preempted ({timeline.preemptions:,} in all)",
    }[phase]


_CACHE_REASONS = {
    "off": "The prefix cache was not used: it is off, or the prompt was scored.",
    "hit": "The cache supplied {cached_tokens:,} of {prompt_tokens:,} tokens; the rest was new, or short of a block.",
    "handed": "A prefill engine computed the prompt, and had {cached_tokens:,} of {prompt_tokens:,} tokens cached.",
    "new": "No recent request of yours began like this one.",
    "diverged": "The prompt diverged from request {compared_with} at token {diverged_at:,}.",
    "no_snapshot": (
        "{lost_tokens:,} more tokens had their KV cached, but were computed again, because there was no snapshot of "
        "the recurrent state there: none had been taken, or it was evicted."
    ),
    "evicted": "{lost_tokens:,} tokens that request {compared_with} had computed were evicted from the cache.",
    "restarted": "{lost_tokens:,} tokens that request {compared_with} had computed were lost in an engine restart.",
}


def _cache(trace: Trace, earlier: Iterable[Trace], block_size: int, has_recurrent_state: bool) -> dict[str, Any]:
    timeline = trace.timelines[0]
    prompt = np.array(trace.prompt)
    cached = timeline.cached_tokens

    def verdict(outcome: str, other: Trace | None = None, at: int | None = None, lost: int = 0) -> dict[str, Any]:
        return {
            "outcome": outcome,
            "prompt_tokens": len(prompt),
            "cached_tokens": cached,
            "compared_with": other.id if other else None,
            "diverged_at": at,
            "lost_tokens": lost,
        }

    def reusable(tokens: int) -> int:
        # The last token always runs, since it gives the logits.
        return min(tokens, len(prompt) - 1) // block_size * block_size

    if not trace.uses_cache:
        return verdict("off")
    if timeline.was_handed:
        return verdict("handed")
    # Newest first, so that it wins a tie.
    matches = [(_common_prefix_len(prompt, other), other) for other in earlier if _comparable(other, trace)][::-1]
    common, closest = max(matches, key=lambda match: match[0], default=(0, None))
    diverged = closest and 0 < common < min(len(prompt), len(closest.prompt) + len(closest.reply)) and common >= cached
    at = common if diverged else None

    num_found = cached
    if has_recurrent_state:
        if timeline.matched_tokens - cached > _SNAPSHOT_SLACK_TOKENS:
            return verdict("no_snapshot", closest if common else None, at, lost=timeline.matched_tokens - cached)
        num_found = max(cached, timeline.matched_tokens)

    held = [(reusable(min(common, _num_computed_tokens(other, timeline))), other) for common, other in matches]
    num_reusable, holder = max(held, key=lambda match: match[0], default=(0, None))
    if holder and num_reusable > num_found:
        outcome = "evicted" if holder.engine_life == trace.engine_life else "restarted"
        return verdict(outcome, holder, at, lost=num_reusable - cached)
    if diverged:
        return verdict("diverged", closest, at)
    if common:
        return verdict("hit", closest)
    return verdict("hit" if cached else "new")


def _comparable(other: Trace, trace: Trace) -> bool:
    """A comparison tells of the other prompt token by token, so it never crosses callers or salts."""
    return (other.caller, other.cache_salt) == (trace.caller, trace.cache_salt) and bool(other.timelines[0].scheduled)


def _common_prefix_len(prompt: np.ndarray[Any, Any], other: Trace) -> int:
    tokens = np.array((other.prompt + other.reply)[: len(prompt)])
    different = np.flatnonzero(tokens != prompt[: len(tokens)])
    if len(different):
        return int(different[0])
    return len(tokens)


def _num_computed_tokens(other: Trace, timeline: Timeline) -> int:
    """How many of another request's tokens were surely in the cache before this one began."""
    theirs = other.timelines[0]
    began = timeline.scheduled or 0
    if theirs.first_token is None or theirs.first_token > began:
        return 0
    if theirs.last_token and theirs.last_token <= began:
        return len(other.prompt) + len(other.reply) - 1
    return len(other.prompt)
