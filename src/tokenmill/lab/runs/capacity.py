"""The most load that a sweep found to be served within target."""

import statistics
from collections.abc import Sequence

import msgspec

from tokenmill.lab.runs.intervals import margin
from tokenmill.lab.runs.tally import Summary


class Capacity(msgspec.Struct):
    """`high` is None if no target broke, and `low` if there was no repeat to give an interval."""

    value: float
    low: float | None
    high: float | None
    unit: str
    repeats: list[float]
    at_least: bool
    client_limited: bool


def load_of(stage: Summary) -> float:
    return float(stage.load.get("concurrency") or stage.load.get("rate") or stage.offered_per_s or 0)


def held(stage: Summary) -> bool:
    """A short run can meet its targets while its queue grows, and a longer one would not."""
    return bool(stage.targets_met) and not stage.falling_behind and not stage.abandoned


def capacity(stages: Sequence[Summary], interrupted: bool) -> Capacity | None:
    stages = [stage for stage in stages if stage.role == "measure" and not stage.interrupted]
    brackets = []
    for repeat in sorted({stage.repeat for stage in stages}):
        own = [stage for stage in stages if stage.repeat == repeat]
        best = max((load_of(stage) for stage in own if held(stage)), default=0)
        broken = min((stage for stage in own if not held(stage)), key=load_of, default=None)
        brackets.append((best, broken))
    # A search that was cut short before it had both ends says less than those that ended.
    if interrupted and brackets and (not brackets[-1][0] or (len(brackets) > 1 and not brackets[-1][1])):
        brackets.pop()
    if not brackets:
        return None

    users = bool(stages[0].load.get("concurrency"))
    bests = [best for best, _ in brackets]
    limited = any(broken and broken.client_limited for _, broken in brackets)
    at_least = limited or not all(broken for _, broken in brackets)
    value, low, high = statistics.fmean(bests), None, None
    if len(brackets) > 1:
        low = max(0, value - margin(bests))
    if len(brackets) > 1 and not at_least:
        # Capacity lies anywhere below the load that broke, so repeats that agree still leave that much doubt.
        tops = [load_of(broken) - users for _, broken in brackets if broken]
        high = statistics.fmean(tops) + margin(tops)
    return Capacity(value, low, high, "users" if users else "requests/s", bests, at_least, limited)
