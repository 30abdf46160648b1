"""What the closed form says of one replica under a demand. It sees means, and so no bursts."""

import math
from collections.abc import Callable, Iterator
from functools import cache, cached_property

from tokenmill.lab.plan.demand import Demand, TargetGroup
from tokenmill.lab.plan.layout import EngineModel, Layout
from tokenmill.lab.plan.roofline import FITTED
from tokenmill.lab.plan.steady import Lengths, Steady, max_running, steady
from tokenmill.lab.runs.judge import TargetCheck
from tokenmill.lab.runs.samples import rank
from tokenmill.lab.workload.schema import LATENCIES, Load, share_of

_MAX_USERS = 1 << 16
# A search leaves an open loop this far below capacity. Any closer, and queues build for longer than it simulates.
SAFE_UTILIZATION = 0.9


def _largest(holds: Callable[[int], bool], most: int) -> int:
    """The largest count up to `most` for which something holds that only gets harder, or 0."""
    low = 0
    high = most + 1
    while high - low > 1:
        middle = min(2 * low + 1, (low + high) // 2)
        if holds(middle):
            low = middle
        else:
            high = middle
    return low


class Formula:
    def __init__(self, engine: EngineModel, layout: Layout, demand: Demand, network: float) -> None:
        self._demand = demand
        self._network_s = network
        # Requests bunch up only where users start together and never pause. That is so on any hardware.
        bunching = FITTED.bunching if demand.users and not demand.think else 0
        self.at: Callable[[int], Steady] = cache(lambda busy: steady(engine, layout, demand.lengths, busy, bunching))
        self._alone: Callable[[Lengths], Steady] = cache(lambda lengths: steady(engine, layout, lengths, 1))
        self.max_running = max_running(engine, demand.lengths) * engine.num_microbatches * sum(layout.split or (1,))

    @property
    def _pause(self) -> float:
        return self._demand.think + self._network_s

    @property
    def saturation(self) -> float:
        """Requests a second, however long they wait."""
        return self.at(_MAX_USERS).requests_per_s

    def busy(self, replicas: int, load: Load) -> int:
        """Requests that are open at one replica, by Little's law."""
        if load.concurrency:
            users = math.ceil(load.concurrency / replicas)
            return max(1, _largest(lambda busy: busy + self.at(busy).requests_per_s * self._pause <= users, users))
        rate = min((load.rate or self._demand.rate or 0) / replicas, 0.999 * self.saturation)
        return 1 + _largest(lambda busy: self.at(busy).requests_per_s < rate, _MAX_USERS)

    def rate(self, replicas: int) -> float:
        """Requests a second that all replicas complete."""
        users = self._demand.users
        if not users:
            return min(self._demand.rate or 0, self.saturation * replicas)
        busy = self.busy(replicas, self._demand.load)
        return min(users / (busy / self.at(busy).requests_per_s + self._pause), self.saturation * replicas)

    def _checks(self, mean: Steady, group: TargetGroup) -> Iterator[TargetCheck]:
        extra_prefill_s = self._alone(group.lengths).prefill - self._alone(self._demand.lengths).prefill
        ttft = self._network_s + mean.ttft + extra_prefill_s
        gaps = group.lengths.output - 1
        values = {"ttft": ttft, "first_visible": ttft, "tpot": gaps and mean.tpot, "e2e": ttft + gaps * mean.tpot}
        for latency in LATENCIES:
            if values[latency]:
                for name, limit in group.targets.limits(latency).items():
                    value = values[latency]
                    yield TargetCheck(
                        name=f"{latency}_ms.{name}",
                        limit=1000 * limit,
                        value=1000 * value,
                        within=None,
                        met=value <= limit,
                        tenant=group.tenant,
                    )

    def checks(self, mean: Steady) -> list[TargetCheck]:
        return [check for group in self._demand.groups for check in self._checks(mean, group)]

    @cached_property
    def _most_busy(self) -> int:
        return _largest(lambda busy: all(check.met for check in self.checks(self.at(busy))), _MAX_USERS)

    @property
    def capacity(self) -> float:
        """Requests a second within target."""
        if not self._most_busy:
            return 0
        return self.at(self._most_busy).requests_per_s

    def _is_prompt_too_slow(self) -> bool:
        """Whether the prompt at a target's percentile would miss it even on an idle engine."""
        return any(
            self._network_s + self._alone(group.by_work[rank(len(group.by_work), share_of(name)) - 1]).ttft > limit
            for group in self._demand.groups
            for name, limit in group.targets.ttft.items()
        )

    def fewest_replicas(self) -> int | None:
        """More may be needed. None if no number would do."""
        if not self.capacity or self._is_prompt_too_slow():
            return None
        users = self._demand.users
        if users:
            return math.ceil(users / math.floor(self._most_busy + self.capacity * self._pause))
        return math.ceil((self._demand.rate or 0) / min(self.capacity, SAFE_UTILIZATION * self.saturation))
