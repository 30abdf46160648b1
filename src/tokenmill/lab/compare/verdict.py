"""Whether run B meets the workload's bars, and what could make the comparison mislead."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import msgspec

from tokenmill.errors import SettingsError
from tokenmill.lab.compare.changes import Change, changes
from tokenmill.lab.compare.differences import Difference, differences
from tokenmill.lab.report.wording import check_text, percent
from tokenmill.lab.runs.mismatches import mismatches
from tokenmill.lab.runs.record import find_record, read_header
from tokenmill.lab.runs.run import RecordedRun, load_run, recorded_workload
from tokenmill.lab.workload.schema import Workload


class Bar(msgspec.Struct):
    """`met` is None if the run cannot decide it."""

    text: str
    met: bool | None


class Comparison(msgspec.Struct):
    version: int
    simulated: list[str]
    """Which of A and B are."""
    random_weights: list[str]
    """Which of A and B had them."""
    verdict: Literal["pass", "fail", "undecided"]
    bars: list[Bar]
    differences: list[Difference]
    changes: list[Change]
    warnings: list[str]


def _capacity_bars(b: RecordedRun, capacity: Difference | None) -> Iterator[Bar]:
    yield Bar("Some load is served within target", b.capacity.value > 0 if b.capacity else None)
    if not capacity:
        return
    met: bool | None
    if capacity.b >= capacity.a:
        met = True
    elif capacity.low is None:
        met = None
    else:
        met = capacity.verdict != "worse"
    yield Bar("Capacity has not fallen beyond noise", met)


def _quality_bars(a: RecordedRun, b: RecordedRun, paired: Difference | None) -> Iterator[Bar]:
    """`paired` is the change of score, if enough cases were in both runs."""
    quality = b.workload.quality
    if b.score and quality.min_score is not None:
        yield Bar(f"Quality at least {percent(quality.min_score)}: {percent(b.score.score)}", b.quality_met)
    if b.score and quality.max_drop is not None:
        drop = None
        met = None
        if paired:
            drop = max(0, paired.a - paired.b)
            met = drop <= quality.max_drop + 1e-9
        yield Bar(f"Quality falls by at most {percent(quality.max_drop)}: {percent(drop)}", met)
    if (b.header.kind == "eval" or (a.score and b.score)) and quality.min_score is None and quality.max_drop is None:
        yield Bar("Quality has not fallen beyond noise", paired.verdict != "worse" if paired else None)


def _bars(a: RecordedRun, b: RecordedRun, moved: list[Difference], max_regression: float | None) -> Iterator[Bar]:
    by_name = {each.name: each for each in moved}
    if a.simulated != b.simulated:
        yield Bar("A and B are both real or both simulated", None)
    if a.random_weights != b.random_weights:
        yield Bar("A and B both have real weights or both random ones", None)
    if b.interrupted:
        yield Bar("B ran to its end", None)
    if b.header.kind == "sweep":
        # --max-regression takes the place of the test against noise.
        yield from _capacity_bars(b, by_name.get("capacity") if max_regression is None else None)
    elif b.header.kind == "bench":
        checks = b.main.summary.targets if b.main else []
        yield from (Bar(check_text(check), check.met) for check in checks)
        if not checks:
            yield Bar("B has a request to judge", None)
    paired = by_name.get("quality")
    if paired and paired.low is None:
        paired = None
    yield from _quality_bars(a, b, paired)
    if max_regression is not None:
        yield _regression(a, moved, max_regression)


def _regression(a: RecordedRun, moved: list[Difference], max_regression: float) -> Bar:
    def beyond(each: Difference) -> bool:
        # A share is held to points, and anything else to a part of what it was.
        loss = each.a - each.b if each.higher_is_better else each.b - each.a
        if each.unit == "share":
            return loss > max_regression
        return loss > max_regression * each.a

    text = f"Nothing is over {percent(max_regression)} worse"
    worse = [each.name for each in moved if each.verdict == "worse" and beyond(each)]
    if worse:
        return Bar(f"{text}: {', '.join(worse)}", False)
    # A p99 needs hundreds of requests, and a shorter run is judged without it.
    doubts = [each.name for each in moved if each.low is None and beyond(each) and not each.name.endswith("p99")]
    if doubts:
        return Bar(f"{text}: too little was measured to judge {', '.join(doubts)}", None)
    if not moved or (a.header.kind == "bench" and not (a.main and a.main.summary.succeeded)):
        return Bar(f"{text}: A has no figures", None)
    return Bar(text, True)


def _false_gains(a: RecordedRun, b: RecordedRun, moved: list[Difference]) -> Iterator[str]:
    if not a.main or not b.main:
        return
    stages = {"A": a.main.summary, "B": b.main.summary}
    timed = [each for each in moved if each.unit == "ms" or each.name == "capacity"]
    for name, other, gain in (("B", "A", "better"), ("A", "B", "worse")):
        own = stages[name]
        theirs = stages[other]
        unsure = [
            each for each in timed if each.low is None and ((each.b > each.a) == each.higher_is_better) == (name == "B")
        ]
        if not unsure and not any(each.verdict == gain for each in timed):
            continue
        if own.error_rate > theirs.error_rate + 0.005:
            yield (
                f"{name} refused or failed {percent(own.error_rate)} of its requests, against {other}'s "
                f"{percent(theirs.error_rate)}. Its gain may come from that, so compare goodput."
            )
        if own.output_tokens and theirs.output_tokens and own.output_tokens.mean < 0.8 * theirs.output_tokens.mean:
            yield f"{name}'s replies were {percent(1 - own.output_tokens.mean / theirs.output_tokens.mean)} shorter."
        if (own.cache_hit_share or 0) > (theirs.cache_hit_share or 0) + 0.1 and theirs.cache_hit_share is not None:
            own_hits = percent(own.cache_hit_share)
            their_hits = percent(theirs.cache_hit_share)
            yield f"{name} had {own_hits} of its prompt tokens cached, and {other} {their_hits}."


def _warnings(a: RecordedRun, b: RecordedRun, moved: list[Difference], changed: list[Change]) -> Iterator[str]:
    if len(changed) > 1:
        names = ", ".join(change.setting for change in changed)
        yield f"More than one setting changed ({names}), so a difference cannot be put down to any one."
    if a.cache != b.cache and b.header.kind != "eval":
        yield f"A is a {a.cache} run and B a {b.cache} one. Give both the same --warmup."
    yield from _false_gains(a, b, moved)
    if a.path.samefile(b.path):
        yield "A and B are the same run."
    # A sweep's own targets steered it, so no others can judge it.
    yield from mismatches({"A": a, "B": b}, judged_alike=b.header.kind != "sweep")
    for name, run in (("A", a), ("B", b)):
        yield from (f"{name}: {warning}" for warning in run.warnings)


def compare(first: Path, second: Path, bars: Workload | None, max_regression: float | None) -> Comparison:
    """Both are judged by `bars`, or else by the second's own workload."""
    first = find_record(first)
    second = find_record(second)
    kinds = [read_header(path).kind for path in (first, second)]
    if kinds[0] != kinds[1]:
        raise SettingsError(f"{first} is a run of {kinds[0]} and {second} of {kinds[1]}. Compare two of one kind.")
    if bars and kinds[0] == "sweep":
        raise SettingsError("A sweep is steered by its own targets, so it cannot be judged by another workload.")
    bars = bars or recorded_workload(second)
    a = load_run(first, bars)
    b = load_run(second, bars)
    if a.workload.task != b.workload.task:
        raise SettingsError(f"One run's task is {a.workload.task} and the other's {b.workload.task}.")
    if a.capacity and b.capacity and a.capacity.unit != b.capacity.unit:
        raise SettingsError(f"One sweep is of {a.capacity.unit} and the other of {b.capacity.unit}.")
    moved = differences(a, b)
    changed = changes(a, b)
    judged = list(_bars(a, b, moved, max_regression))
    met = {bar.met for bar in judged}
    verdict: Literal["pass", "fail", "undecided"] = "pass"
    if False in met:
        verdict = "fail"
    elif None in met:
        verdict = "undecided"
    return Comparison(
        version=1,
        simulated=[name for name, run in (("A", a), ("B", b)) if run.simulated],
        random_weights=[name for name, run in (("A", a), ("B", b)) if run.random_weights],
        verdict=verdict,
        bars=judged,
        differences=moved,
        changes=changed,
        warnings=list(_warnings(a, b, moved, changed)),
    )
