"""Puts the answer together."""

from collections.abc import Iterator
from typing import Literal

import msgspec

from tokenmill.lab.diagnose.baseline import checks
from tokenmill.lab.diagnose.causes import Cause, Hypothesis, weigh
from tokenmill.lab.diagnose.experiments import Experiment, experiments
from tokenmill.lab.diagnose.facts import Facts
from tokenmill.lab.report.wording import check_text, percent
from tokenmill.lab.runs.judge import TargetCheck

_ENOUGH_REQUESTS = 10
_SHOWN_EXPERIMENTS = 8
_GONE: dict[Cause, str] = {
    "queueing": "The queue empties between bursts, and nothing is turned away.",
    "kv_pressure": "Nothing is preempted, and nothing waits for KV.",
    "lost_cache": "Cache hits come close to the share of prompts that repeats.",
    "collapsed_drafts": "Over half of the drafts are accepted, or there are none.",
    "timeouts": "Failures no longer gather at a round duration.",
}


class Diagnosis(msgspec.Struct, kw_only=True):
    version: int = 1
    simulated: bool
    random_weights: bool = False
    source: str
    engine: str | None
    verdict: Literal["faults", "healthy", "unknown"]
    reason: str
    assumptions: list[str]
    missing: list[str]
    targets: list[TargetCheck]
    hypotheses: list[Hypothesis]
    also_seen: list[str]
    experiments: list[Experiment]
    acceptance: list[str]


def _assumptions(facts: Facts) -> Iterator[str]:
    window = facts.window
    if facts.client and window.has("ttft"):
        yield "The engine served nothing but this run."
    if facts.client and facts.client.served and not (window.has("ttft") or window.has("prefill_seconds")):
        yield "The fastest first token had no queue, and prefill grows in proportion to the prompt."
    if not facts.client and window.counters.get("aborted"):
        yield "Aborted requests were cut off, not cancelled by their users."
    if not facts.client and window.histograms:
        yield "Latencies are the engine's own, to the edge of a histogram's bucket."


def _missing(facts: Facts) -> Iterator[str]:
    window = facts.window
    if not facts.client:
        yield "The client's side: the network, proxies, and when failures happen. Diagnose a run of bench for those."
    if not window.has("running") and not window.counters and not window.histograms:
        yield "The engine's metrics. llama.cpp needs --metrics, and SGLang --enable-metrics."
        return
    for signals, text in (
        (("queue", "waiting"), "Queue time or length"),
        (("kv_usage", "preemptions"), "KV use and preemptions, so KV pressure cannot be seen"),
        (("draft_tokens", "draft_acceptance"), "Draft acceptance, if the engine speculates"),
        (
            ("host_seconds", "sm_active", "graphics_active"),
            "SM activity (--dcgm), so host overhead may look like slow decode",
        ),
    ):
        if not any(map(window.has, signals)):
            yield f"{text}."
    if window.last and "DCGM_FI_DEV_GPU_UTIL" in window.last.metrics and not window.has("sm_active"):
        yield "DCGM_FI_PROF_SM_ACTIVE, which the exporter must enable. GPU_UTIL is full whenever any kernel runs."
    if facts.hit_share is None:
        yield "Cache hits."
    elif facts.reusable_share is None:
        yield "How much of the prompts should be cached. Give --workload."
    if not facts.client and not window.has("first_visible"):
        yield "The first visible token, so reasoning cannot be seen."


def _doubt(facts: Facts, judged: list[TargetCheck]) -> str | None:
    """Why it cannot be called healthy, though no cause was found."""
    if facts.doubts:
        return facts.doubts[0]
    if not facts.requests and not facts.window.counters.get("output_tokens"):
        return "no request was seen."
    if facts.window.seconds and facts.window.counters.get("restarts"):
        return "the engine restarted."
    if any(check.met is False for check in judged):
        return "a target is missed, but what was measured does not show why."
    undecided = [check.name.replace("_ms.", " ").replace("_", " ") for check in judged if check.met is None]
    if undecided:
        return f"the measurements do not decide {', '.join(undecided)}."
    if all(check.name == "error_rate" for check in judged):
        return "the workload has no latency target."
    if (facts.requests or 0) < _ENOUGH_REQUESTS:
        return f"{facts.requests or 0:.0f} requests are too few to judge by."
    summary = facts.client.summary if facts.client else None
    if summary and (summary.client_limited or summary.falling_behind or summary.interrupted):
        return "the targets held, but the run was cut short or client-limited, or its queue was growing."
    return None


def _acceptance(facts: Facts, judged: list[TargetCheck], top: Cause) -> Iterator[str]:
    quality = facts.workload.quality
    yield from (
        f"{check_text(check).rpartition(': ')[0]}, under the same load." for check in judged if check.met is False
    )
    if top in _GONE:
        yield _GONE[top]
    yield "Every other target stays met, and `tokenmill compare` shows the gain beyond noise, with one setting changed."
    bars = []
    if quality.min_score is not None:
        bars.append(f"is at least {percent(quality.min_score)}")
    if quality.max_drop is not None:
        bars.append(f"falls by at most {percent(quality.max_drop)}")
    held = " and ".join(bars) or "does not fall beyond noise"
    yield f"If answers may change, the score from `tokenmill eval` {held}."


def diagnose(facts: Facts) -> Diagnosis:
    judged = checks(facts)
    hypotheses, also_seen = weigh(facts)
    verdict: Literal["faults", "healthy", "unknown"]
    acceptance = []
    if hypotheses:
        verdict = "faults"
        top_cause = hypotheses[0].cause
        reason = f"most likely {top_cause.replace('_', ' ')}."
        if facts.doubts:
            reason += f" Also, {facts.doubts[0]}"
        acceptance = list(_acceptance(facts, judged, top_cause))
    else:
        doubt = _doubt(facts, judged)
        verdict = "unknown" if doubt else "healthy"
        reason = doubt or "every target is met."
    return Diagnosis(
        simulated=facts.simulated,
        random_weights=facts.random_weights,
        source=facts.source,
        engine=facts.engine,
        verdict=verdict,
        reason=reason,
        assumptions=[*facts.assumptions, *_assumptions(facts)],
        missing=[*facts.missing, *_missing(facts)],
        targets=judged,
        hypotheses=hypotheses,
        also_seen=also_seen,
        experiments=experiments(hypotheses, facts)[:_SHOWN_EXPERIMENTS],
        acceptance=acceptance,
    )
