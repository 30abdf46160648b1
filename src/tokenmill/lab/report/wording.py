"""Figures as text."""

import math

from tokenmill.lab.runs.capacity import Capacity, held, load_of
from tokenmill.lab.runs.judge import TargetCheck
from tokenmill.lab.runs.summary import Summary
from tokenmill.lab.workload.schema import LATENCIES

_LABELS = {f"{name}_ms": label.capitalize() for name, label in LATENCIES.items()}


def simulated_text(subject: str = "The server") -> str:
    return f"{subject} was simulated: no model ran, so answers and speeds are made up, and nothing is priced."


def random_weights_text(subject: str = "The server") -> str:
    return f"{subject} had random weights (--load-format dummy): speeds are real, but answers are noise."


def figure(value: float | None) -> str:
    """Three significant digits, and never an exponent."""
    if value is None or not math.isfinite(value):
        return "-"
    if abs(value) > 1e-12:
        return f"{value:,.{max(0, 2 - math.floor(math.log10(abs(value))))}f}"
    return "0"


def percent(share: float | None) -> str:
    if share is None:
        return "-"
    return f"{share * 100:.{2 if 0 < abs(share) < 0.01 else 1}f}".removesuffix(".0") + "%"


def check_text(check: TargetCheck) -> str:
    whose = f" for {check.tenant}" if check.tenant else ""
    if check.name == "error_rate":
        return f"Error rate{whose} within {percent(check.limit)}: {percent(check.value)}"
    name, _, percentile = check.name.partition(".")
    if check.value is not None:
        found = f"{figure(check.value)} ms"
    else:
        found = f"only {percent(check.within)} were"
    if check.met is None:
        found = "not measured"
    return f"{_LABELS[name]} {percentile}{whose} within {check.limit:,.10g} ms: {found}"


def load_text(stage: Summary) -> str:
    users = stage.load.get("concurrency")
    if users:
        return f"{users:,} user{'s' * (users > 1)}"
    return f"{figure(load_of(stage))} requests/s"


def outcome_text(stage: Summary) -> str:
    """Of a sweep's stage."""
    if stage.interrupted:
        return "cut short"
    missed = dict.fromkeys(check.name.replace("_ms.", " ") for check in stage.targets if check.met is False)
    broke = ", ".join(missed) or ("queue growing" if stage.falling_behind else "no answers")
    text = "held" if held(stage) else f"broke: {broke}"
    if stage.client_limited:
        text += " (client-limited)"
    return text


def capacity_text(capacity: Capacity | None) -> str:
    if not capacity:
        return "Capacity was not found."
    if not capacity.value:
        return "Capacity: none. The targets were missed at every load tried."
    amount = f"{figure(capacity.value)} {capacity.unit}"
    if capacity.at_least:
        if capacity.client_limited:
            cause = "The client reached its own limit"
        else:
            cause = "No target broke"
        return f"Capacity: at least {amount}. {cause}."
    if capacity.low is None or capacity.high is None:
        return f"Capacity: {amount}, from too few searches for an interval."
    ends = f"{figure(capacity.low)} to {figure(capacity.high)}"
    return f"Capacity: {amount} (95% interval {ends}, from {len(capacity.repeats)} searches)."
