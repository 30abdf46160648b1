"""A run's figures as tables of text, which the terminal and the page both show."""

from collections.abc import Iterator

from tokenmill.lab.report.wording import (
    capacity_text,
    check_text,
    figure,
    load_text,
    outcome_text,
    percent,
    random_weights_text,
    simulated_text,
)
from tokenmill.lab.runs.capacity import load_of
from tokenmill.lab.runs.rows import AgreementRow
from tokenmill.lab.runs.run import RecordedRun
from tokenmill.lab.runs.samples import Percentiles
from tokenmill.lab.runs.scores import by_group
from tokenmill.lab.runs.summary import Summary
from tokenmill.settings.tasks import POOLED, Task
from tokenmill.table import Table

MARKS = {True: "met", False: "MISSED", None: "unknown"}
_COLUMNS = ("p50", "p90", "p95", "p99", "mean", "max")
_FAULTS_SHOWN = 20
_TTFT_LABELS: dict[Task, str] = {"speak": "First audio"}
_OUTPUT_NOUNS: dict[Task, str] = {"image": "an image", "video": "a video"}


def spread(head: str, rows: dict[str, Percentiles | None]) -> Table:
    lines = [[name, *(figure(getattr(row, column)) for column in _COLUMNS)] for name, row in rows.items() if row]
    return Table([head, *_COLUMNS], lines, figures=True)


def _p95(values: Percentiles | None) -> str:
    return figure(values.p95 if values else None)


def _latencies(stage: Summary, task: Task) -> Table:
    both = stage.ttft_cached_ms and stage.ttft_uncached_ms
    rows = {
        _TTFT_LABELS.get(task, "First token"): stage.ttft_ms,
        "  mostly cached": both and stage.ttft_cached_ms,
        "  mostly not": both and stage.ttft_uncached_ms,
        "First visible token": stage.first_visible_ms,
        "Gap between events": stage.gap_ms,
        "Time a token": stage.tpot_ms,
        "End to end": stage.e2e_ms,
        "Wait in the client": stage.wait_ms if stage.rate_missed else None,
    }
    if stage.units:
        for name, each in stage.units.stages_ms.items():
            rows[f"  server's {name}{' to the first audio' * (task == 'speak')}"] = each
    return spread("Milliseconds", rows)


def _throughput(stage: Summary, task: Task) -> str:
    rates: dict[str, float | None] = {"requests/s": stage.requests_per_s}
    if task == "generate":
        rates |= {"output tokens/s": stage.output_tokens_per_s, "tokens/s in all": stage.total_tokens_per_s}
    elif stage.units and task in POOLED:
        rates |= {"inputs/s": stage.units.inputs_per_s, "tokens/s": stage.total_tokens_per_s}
    elif stage.units:
        rates |= {
            "s of audio/s": stage.units.audio_s_per_s,
            "images/s": stage.units.inputs_per_s if task == "image" else None,
        }
    return ", ".join(f"{figure(rate)} {unit}" for unit, rate in rates.items() if rate is not None)


def _totals(stage: Summary, task: Task) -> Table:
    counts = {"cancelled": stage.cancelled, "unfinished": stage.unfinished}
    others = "".join(f", {count:,} {name}" for name, count in counts.items() if count)
    if stage.cache_hit_share is None:
        hits = "not reported"
    else:
        hits = f"{percent(stage.cache_hit_share)} of prompt tokens"
    rows = [
        ["Load", f"{load_text(stage)}, {stage.load.get('arrivals', 'closed loop')}, for {figure(stage.duration_s)} s"],
        ["Requests", f"{stage.succeeded:,} succeeded, {stage.failed:,} failed{others}"],
        ["Throughput", _throughput(stage, task)],
        ["Goodput", f"{figure(stage.goodput_per_s)} requests/s; {percent(stage.good_share)} were within target"],
    ]
    if task == "generate":
        rows.append(["Cache hits", hits])
    if stage.input_tokens and stage.output_tokens and task == "generate":
        rows.append(["Mean tokens", f"{figure(stage.input_tokens.mean)} in, {figure(stage.output_tokens.mean)} out"])
    for cost in stage.cost:
        parts = {
            "a million tokens": cost.per_million_tokens,
            "a million output tokens": cost.per_million_output_tokens,
            "a successful request": cost.per_successful_request,
            "a conversation": cost.per_conversation,
            "in all": cost.total,
        }
        text = ", ".join(f"{figure(value)} {name}" for name, value in parts.items() if value is not None)
        rows.append([f"Cost by the {cost.basis}", f"{cost.currency} {text}"])
    return Table([], rows)


def _of_stage(stage: Summary, task: Task) -> Iterator[Table]:
    yield _totals(stage, task)
    yield _latencies(stage, task)
    units = stage.units
    if units:
        each = {}
        if task in _OUTPUT_NOUNS:
            each = {f"Seconds {_OUTPUT_NOUNS[task]}": units.seconds_an_input}
        yield spread("", {"Real-time factor": units.real_time_factor, **each})
    conversations = stage.conversations
    if conversations:
        head = f"Conversations, s ({conversations.succeeded:,} whole, {conversations.failed:,} failed)"
        yield spread(head, {"Start to end": conversations.seconds, "Waiting for replies": conversations.waited_seconds})
    rows = [
        [
            name,
            f"{each.succeeded:,}",
            f"{each.failed:,}",
            _p95(each.ttft_ms),
            _p95(each.tpot_ms),
            percent(each.good_share),
        ]
        for name, each in stage.tenants.items()
    ]
    yield Table(["Tenant", "Succeeded", "Failed", "First token p95", "A token p95", "In target"], rows, figures=True)
    rows = [
        [
            f"{each.outcome} {each.status if each.status not in (None, 200) else ''}",
            f"{each.count:,}",
            each.example or "",
        ]
        for each in stage.failures
    ]
    yield Table(["Failure", "Count", "For example"], rows)
    marks = (
        (check_text(check).replace("First token", _TTFT_LABELS.get(task, "First token")), MARKS[check.met])
        for check in stage.targets
    )
    yield Table(["Target", ""], [[text, mark] for text, mark in marks])


def stage_row(stage: Summary) -> list[str]:
    return [
        f"{stage.repeat or 'rough'}",
        load_text(stage),
        figure(stage.goodput_per_s),
        _p95(stage.ttft_ms),
        _p95(stage.e2e_ms if stage.units else stage.tpot_ms),
        outcome_text(stage),
    ]


def _of_answers(run: RecordedRun) -> Iterator[Table]:
    assert run.score
    groups = by_group(run.answers)
    rows = [
        [
            name,
            *(f"{count:,}" for count in (each.right, each.wrong, each.not_measured)),
            percent(each.score),
            "-" if each.score is None else f"{percent(each.low)} to {percent(each.high)}",
        ]
        for name, each in [*(groups.items() if len(groups) > 1 else ()), ("All cases", run.score)]
    ]
    yield Table(["Quality", "Right", "Wrong", "Not measured", "Score", "95% interval"], rows, figures=True)
    faults = list({(a.case, a.result): a for a in run.answers if a.result != "right"}.values())
    rows = [[each.case, each.result.replace("_", " "), each.reason or ""] for each in faults[:_FAULTS_SHOWN]]
    if len(faults) > _FAULTS_SHOWN:
        rows.append(["...", "", f"and {len(faults) - _FAULTS_SHOWN} more in the record"])
    yield Table(["Case", "Result", "Why"], rows)
    bar = run.workload.quality.min_score
    if bar is not None:
        yield Table(
            ["Quality bar", ""], [[f"At least {percent(bar)}: {percent(run.score.score)}", MARKS[run.quality_met]]]
        )


def _of_agreement(found: AgreementRow) -> Table:
    if found.method == "text":
        source = "of one text"
    else:
        source = "of the reference's greedy replies"
    ends = f"{percent(found.same_top_token_low)} to {percent(found.same_top_token_high)}"
    rows = [
        ["Reference", f"{found.reference.model} at {found.reference.url}"],
        ["Tokens scored", f"{found.tokens:,}, {source}"],
        ["Same top token", f"{percent(found.same_top_token)} (95% interval {ends})"],
        ["Perplexity", f"{found.perplexity:.3f}, against the reference's {found.reference_perplexity:.3f}"],
    ]
    return Table([], rows)


def unreal_notice(run: RecordedRun) -> str | None:
    """For a run that did not measure the real model."""
    if run.simulated:
        return simulated_text()
    if run.agreement and run.agreement.reference.simulated:
        return "The reference was simulated: no model ran there, so the agreement with it means nothing."
    if run.random_weights:
        return random_weights_text()
    if run.agreement and run.agreement.reference.random_weights:
        return "The reference had random weights, so the agreement with it means nothing."
    return None


def title(run: RecordedRun) -> str:
    server = run.header.server
    kind = run.header.kind
    if kind == "eval":
        what = (run.header.suite or "").rpartition(" ")[0]
    else:
        what = f"{run.workload.name}, {run.cache},"
    text = f"{what} on {server.model or 'the model'} at {server.url}"
    if server.engine:
        text += f" ({server.engine})"
    return text


def headline(run: RecordedRun) -> str | None:
    if run.header.kind == "sweep":
        return capacity_text(run.capacity)
    if not run.main or run.main.summary.targets_met is None:
        return None
    stage = run.main.summary
    if run.targets_met is False:
        if stage.targets_met:
            verdict = "the quality bar was missed"
        else:
            verdict = "the targets were missed"
    elif run.targets_met is None:
        verdict = "the quality bar is undecided"
    elif not stage.succeeded:
        verdict = "no reply was read to its end"
    elif any(check.met is None for check in stage.targets):
        verdict = "every measured target was met"
    else:
        verdict = "every target was met"
    if run.interrupted:
        opening = f"Until the run was cut short, {verdict}"
    else:
        opening = verdict.capitalize()
    return f"{opening}, with a goodput of {figure(stage.goodput_per_s)} requests/s."


def tables(run: RecordedRun) -> list[Table]:
    found: list[Table] = []
    warmups = [stage for stage in run.stages if stage.role == "warmup"]
    if run.header.kind == "sweep":
        stages = sorted((s for s in run.stages if s.role == "measure"), key=lambda s: (s.repeat, load_of(s)))
        task = run.workload.task
        last = "A token p95" if task == "generate" else "End to end p95"
        head = ["Search", "Load", "Goodput", f"{_TTFT_LABELS.get(task, 'First token')} p95", last, "Result"]
        found.append(Table(head, list(map(stage_row, stages))))
    elif warmups:
        warmup = warmups[0]
        label = f"Warm-up, ms ({warmup.succeeded:,} succeeded, {warmup.failed:,} failed)"
        found.append(spread(label, {"First token": warmup.ttft_ms, "End to end": warmup.e2e_ms}))
    if run.main:
        found += _of_stage(run.main.summary, run.workload.task)
    if run.score:
        found += _of_answers(run)
    if run.agreement:
        found.append(_of_agreement(run.agreement))
    return [table for table in found if table.rows]
