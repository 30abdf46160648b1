"""Splits a latency target between the phases of a request."""

import statistics
from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from tokenmill.lab.plan.demand import Group
from tokenmill.lab.plan.forecast import Forecast
from tokenmill.lab.plan.simulation import Phases
from tokenmill.lab.runs.samples import rank
from tokenmill.lab.workload.schema import Percentile, share_of


class Budget(msgspec.Struct):
    """`budget_ms` is None where no target covers the phase."""

    phase: str
    predicted_ms: float
    budget_ms: float | None


class _Target(NamedTuple):
    share: float
    ms: float


def _highest(limits: Mapping[Percentile, float]) -> _Target | None:
    return max((_Target(share_of(name), 1000 * limit) for name, limit in limits.items()), default=None)


def _near(phases: list[Phases], share: float, parts: int) -> Phases:
    """The mean of the requests around a percentile of the first so many phases' sum."""
    ordered = sorted(phases, key=lambda each: sum(each[:parts]))
    place, reach = rank(len(ordered), share) - 1, len(ordered) // 50
    return Phases(*map(statistics.fmean, zip(*ordered[max(0, place - reach) : place + reach + 1], strict=True)))


def _shared_out(milliseconds: float, *needs: float) -> list[float | None]:
    return [need * max(0, milliseconds) / sum(needs) for need in needs]


def budgets(forecast: Forecast, group: Group, network_ms: float) -> list[Budget]:
    """The network keeps its time. The others share the rest as they need it, at the target's highest percentile."""
    targets, gaps, mean = group.targets, group.lengths.output - 1, forecast.mean
    phases = forecast.simulated.phases.get(group.tenant) if forecast.simulated else None
    phases = phases or [Phases(1000 * mean.queue, 1000 * mean.prefill, 1000 * gaps * mean.tpot)]
    first, whole, pace = map(_highest, (targets.ttft or targets.first_visible, targets.e2e, targets.tpot))
    limits: list[float | None] = [None] * 3
    if first:
        predicted = _near(phases, first.share, 2)._replace(decode=statistics.fmean(each.decode for each in phases))
        limits = [*_shared_out(first.ms - network_ms, *predicted[:2]), max(0, whole.ms - first.ms) if whole else None]
    else:
        predicted = _near(phases, whole.share if whole else 0.5, 3)
        limits = _shared_out(whole.ms - network_ms, *predicted) if whole else limits
    if pace and (limits[2] is None or gaps * pace.ms < limits[2]):
        limits[2] = gaps * pace.ms
    network = Budget("network", network_ms, network_ms if first or whole else None)
    return [network, *map(Budget, Phases._fields, predicted, limits)]
