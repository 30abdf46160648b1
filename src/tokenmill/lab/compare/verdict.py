"""Whether run B meets the workload's bars, and what could make the comparison mislead."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import msgspec

from tokenmill.errors import SettingsError
from tokenmill.lab.compare.changes import Change, changes
from tokenmill.lab.compare.differences import Difference, differences
from tokenmill.lab.report.wording import check_text, percent
from tokenmill.lab.runs.record import find_record, read_header
from tokenmill.lab.runs.run import Run, load_run, recorded_workload
from tokenmill.lab.workload.schema import Workload


class Bar(msgspec.Struct):
    """`met` is None if the run cannot decide it."""

    text: str
    met: bool | None


class Comparison(msgspec.Struct):
    version: int
    verdict: Literal["pass", "fail", "undecided"]
    bars: list[Bar]
    differences: list[Difference]
    changes: list[Change]
    warnings: list[str]


def _bars(b: Run, moved: list[Difference], most_regression: float | None) -> Iterator[Bar]:
    quality, named = b.workload.quality, {each.name: each for each in moved}
    if b.interrupted:
        yield Bar("B ran to its end", None)
    if b.header.kind == "sweep":
        yield Bar("Some load is served within target", b.capacity.value > 0 if b.capacity else None)
        if (capacity := named.get("capacity")) and most_regression is None:
            fell = capacity.b < capacity.a and (None if capacity.low is None else capacity.verdict == "worse")
            yield Bar("Capacity has not fallen beyond noise", None if fell is None else not fell)
    elif b.header.kind == "bench":
        checks = b.main[1].targets if b.main else []
        yield from (Bar(check_text(check), check.met) for check in checks)
        if not checks:
            yield Bar("B has a request to judge", None)
    if b.score and quality.min_score is not None:
        yield Bar(f"Quality at least {percent(quality.min_score)}: {percent(b.score.score)}", b.quality_met)
    if b.score and quality.max_drop is not None:
        drop = named["quality"].a - named["quality"].b if "quality" in named else None
        met = None if drop is None else drop <= quality.max_drop + 1e-9 and (not b.score.not_measured or None)
        yield Bar(f"Quality falls by at most {percent(quality.max_drop)}: {percent(drop and max(0, drop))}", met)
    if b.header.kind == "eval" and quality.min_score is None and quality.max_drop is None:
        known = "quality" in named and named["quality"].low is not None
        yield Bar("Quality has not fallen beyond noise", named["quality"].verdict != "worse" if known else None)
    if most_regression is not None:
        # A share is held to points, and anything else to a part of what it was.
        worse = [
            each.name
            for each in moved
            if each.verdict == "worse"
            and abs(each.b - each.a) > most_regression * (1 if each.unit == "share" else each.a)
        ]
        yield Bar(
            f"Nothing is over {percent(most_regression)} worse" + (f": {', '.join(worse)}" if worse else ""), not worse
        )


def _false_gains(a: Run, b: Run, moved: list[Difference]) -> Iterator[str]:
    if not a.main or not b.main:
        return
    stages = {"A": a.main[1], "B": b.main[1]}
    timed = [each for each in moved if each.unit == "ms"]
    for name, other, gain in (("B", "A", "better"), ("A", "B", "worse")):
        own, theirs = stages[name], stages[other]
        unsure = [each for each in timed if each.low is None and (each.b < each.a) == (name == "B")]
        if not unsure and not any(each.verdict == gain for each in timed):
            continue
        if own.error_rate > theirs.error_rate + 0.005:
            yield (
                f"{name} refused or failed {percent(own.error_rate)} of its requests, against {other}'s "
                f"{percent(theirs.error_rate)}. Its lower latencies are of the rest only, so compare goodput."
            )
        if own.output_tokens and theirs.output_tokens and own.output_tokens.mean < 0.8 * theirs.output_tokens.mean:
            yield f"{name}'s replies were {percent(1 - own.output_tokens.mean / theirs.output_tokens.mean)} shorter."
        if (own.cache_hit_share or 0) > (theirs.cache_hit_share or 0) + 0.1 and theirs.cache_hit_share is not None:
            own_hits, their_hits = percent(own.cache_hit_share), percent(theirs.cache_hit_share)
            yield f"{name} had {own_hits} of its prompt tokens cached, and {other} {their_hits}."


def _warnings(a: Run, b: Run, moved: list[Difference], changed: list[Change]) -> Iterator[str]:
    if len(changed) > 1:
        names = ", ".join(change.setting for change in changed)
        yield f"More than one setting changed ({names}), so a difference cannot be put down to any one."
    if a.cache != b.cache and b.header.kind != "eval":
        yield f"A is a {a.cache} run and B a {b.cache} one. Give both the same --warmup."
    yield from _false_gains(a, b, moved)
    quality = b.workload.quality
    if not b.answers and (quality.min_score is not None or quality.max_drop is not None):
        yield "B has no answers, so the verdict leaves out the quality bar. Compare eval runs too, or use --eval."
    for name, run in (("A", a), ("B", b)):
        yield from (f"{name}: {warning}" for warning in run.warnings)
        if run.score and run.score.not_measured:
            yield f"{name}: {run.score.not_measured} of {len(run.answers)} answers were not measured."


def compare(first: Path, second: Path, bars: Workload | None, most_regression: float | None) -> Comparison:
    """Both are judged by `bars`, or else by the second's own workload."""
    first, second = find_record(first), find_record(second)
    kinds = [read_header(path).kind for path in (first, second)]
    if kinds[0] != kinds[1]:
        raise SettingsError(f"{first} is a run of {kinds[0]} and {second} of {kinds[1]}. Compare two of one kind.")
    if bars and kinds[0] == "sweep":
        raise SettingsError("A sweep is steered by its own targets, so it cannot be judged by another workload.")
    bars = bars or recorded_workload(second)
    a, b = load_run(first, bars), load_run(second, bars)
    if a.capacity and b.capacity and a.capacity.unit != b.capacity.unit:
        raise SettingsError(f"One sweep is of {a.capacity.unit} and the other of {b.capacity.unit}.")
    moved, changed = differences(a, b), changes(a, b)
    judged = list(_bars(b, moved, most_regression))
    met = {bar.met for bar in judged}
    verdict: Literal["pass", "fail", "undecided"] = "fail" if False in met else "undecided" if None in met else "pass"
    return Comparison(1, verdict, judged, moved, changed, list(_warnings(a, b, moved, changed)))
