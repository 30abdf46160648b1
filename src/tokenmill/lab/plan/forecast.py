"""Predicts how a layout serves a demand, and how much more it could take."""

import math
import statistics
from dataclasses import dataclass
from typing import Literal

import msgspec

from tokenmill.kv.spec import BLOCK_SIZE
from tokenmill.lab.plan.demand import Demand
from tokenmill.lab.plan.formula import Formula
from tokenmill.lab.plan.layout import EngineModel, Layout
from tokenmill.lab.plan.simulation import Simulated, Simulation, Size
from tokenmill.lab.plan.steady import Steady
from tokenmill.lab.runs.capacity import held
from tokenmill.lab.runs.judge import TargetCheck
from tokenmill.lab.workload.schema import Load

Method = Literal["formula", "simulation"]

# Requests that one simulation measures, and the prompt tokens beyond which long ones make it fewer.
_USUAL_REQUESTS = 200
_MIN_REQUESTS = 40
_MAX_REQUESTS = 3000
_MAX_PROMPT_TOKENS = 4_000_000
_STEPS_PER_REQUEST = 2
# Near saturation a queue builds slowly, so the simulation is longer.
_NEAR_SATURATION = 0.8
_NEAR_SATURATION_LENGTH = 4
# A p95 of 200 requests moves a capacity by 20% from one draw of arrivals to another, and of 1,000 by 5%.
_SWEEP_REQUESTS = 1000
_SWEEP_EFFORT = 100_000
_SEARCHES = 3
_RESOLUTION = 1.05
_MIN_LOAD_SHARE = 1 / 64


@dataclass(frozen=True)
class Forecast:
    """Latencies are means by formula, and medians by simulation. Rates are of all replicas."""

    ttft_ms: float | None
    tpot_ms: float | None
    requests_per_s: float
    good_share: float
    checks: list[TargetCheck]
    utilization: float
    """An open loop's rate, over the most that could be served."""
    overloaded: bool
    mean: Steady
    simulated: Simulated | None = None

    @property
    def met(self) -> bool:
        abandoned = self.simulated and self.simulated.summary.abandoned
        return not self.overloaded and not abandoned and all(check.met is not False for check in self.checks)

    @property
    def method(self) -> Method:
        if self.simulated:
            return "simulation"
        return "formula"


class PredictedCapacity(msgspec.Struct):
    """The most requests a second that are served within target."""

    requests_per_s: float
    method: Method


class Forecaster:
    """For one engine, with any number of replicas."""

    def __init__(self, engine: EngineModel, layout: Layout, demand: Demand, network_ms: float) -> None:
        self._engine = engine
        self._layout = layout
        self._demand = demand
        self._network_s = network_ms / 1000
        self.formula = Formula(engine, layout, demand, self._network_s)

    def is_idle(self, replicas: int) -> bool:
        """Whether requests so seldom meet that more replicas could not help."""
        users = self._demand.users
        if users:
            return replicas * self._engine.num_microbatches >= users
        return (self._demand.rate or 0) / replicas < _MIN_LOAD_SHARE * self.formula.at(1).requests_per_s

    def by_formula(self, replicas: int) -> Forecast:
        demand = self._demand
        formula = self.formula
        mean = formula.at(formula.busy(replicas, demand.load))
        utilization = (demand.rate or 0) / formula.saturation / replicas
        tpot = None
        if demand.lengths.output > 1:
            tpot = 1000 * mean.tpot
        # A queue that grows without end has no latency to state.
        if utilization > 1:
            return Forecast(
                ttft_ms=None,
                tpot_ms=tpot,
                requests_per_s=formula.rate(replicas),
                good_share=0,
                checks=[],
                utilization=utilization,
                overloaded=True,
                mean=mean,
            )
        checks = formula.checks(mean)
        good = float(all(check.met for check in checks))
        return Forecast(
            ttft_ms=1000 * (self._network_s + mean.ttft),
            tpot_ms=tpot,
            requests_per_s=formula.rate(replicas),
            good_share=good,
            checks=checks,
            utilization=utilization,
            overloaded=False,
            mean=mean,
        )

    def _size(self, replicas: int, load: Load) -> Size:
        demand = self._demand
        busy = self.formula.busy(replicas, load)
        mean = self.formula.at(busy)
        turns = demand.source.mean_turns
        max_requests = max(_MIN_REQUESTS, min(_MAX_REQUESTS, _MAX_PROMPT_TOKENS // demand.lengths.prompt))
        if load.arrivals == "replay":
            return Size(
                lead=0,
                measured=min(
                    max_requests, math.ceil((demand.source.size or 0) / replicas / self._engine.num_microbatches)
                ),
                ramp=0,
            )
        cycle = busy / mean.requests_per_s + demand.think
        present = (load.concurrency or (load.rate or 0) * cycle) / replicas / self._engine.num_microbatches
        # Users who start within one conversation's time are spread over its turns once each has had about half.
        lead = math.ceil(max(present, min(present * (1 + turns) / 2, max_requests)))
        measured = max(_USUAL_REQUESTS, present)
        if _NEAR_SATURATION < (load.rate or 0) / replicas / self.formula.saturation <= 1:
            measured *= _NEAR_SATURATION_LENGTH
        return Size(lead=lead, measured=math.ceil(min(measured, max_requests)), ramp=cycle * turns)

    def _effort_per_request(self, replicas: int, load: Load) -> float:
        lengths = self._demand.lengths
        batch_size = min(self.formula.busy(replicas, load), self.formula.max_running) // self._engine.num_microbatches
        return min(_STEPS_PER_REQUEST * (batch_size + 10), lengths.output + 10) + lengths.prompt / BLOCK_SIZE

    def effort(self, replicas: int) -> int:
        """Foretells `Simulated.effort`."""
        load = self._demand.load
        size = self._size(replicas, load)
        return int((1.5 * size.lead + size.measured) * self._effort_per_request(replicas, load))

    def _simulate(self, replicas: int, load: Load, may_abandon: bool, sweeps: bool = False) -> Simulated:
        layout = msgspec.structs.replace(self._layout, replicas=replicas)
        size = self._size(replicas, load)
        if sweeps and load.arrivals != "replay":
            affordable = int(_SWEEP_EFFORT / self._effort_per_request(replicas, load))
            size = size._replace(measured=max(size.measured, min(_SWEEP_REQUESTS, affordable)))
        return Simulation(self._engine, layout, self._demand, load, size, self._network_s).run(may_abandon)

    def by_simulation(self, replicas: int, may_abandon: bool = False) -> Forecast:
        demand = self._demand
        formula = self.by_formula(replicas)
        simulated = self._simulate(replicas, demand.load, may_abandon)
        summary = simulated.summary
        rate = formula.requests_per_s
        if demand.users and summary.e2e_ms:
            rate = demand.users / (summary.e2e_ms.mean / 1000 + demand.think)

        served = 1 - summary.error_rate
        overloaded = formula.overloaded or summary.falling_behind
        if served and not formula.overloaded:
            good = (summary.good_share or 0) / served
        else:
            good = 0
        return Forecast(
            ttft_ms=summary.ttft_ms.p50 if summary.ttft_ms else None,
            tpot_ms=summary.tpot_ms.p50 if summary.tpot_ms else None,
            requests_per_s=rate * served,
            good_share=good,
            checks=summary.targets,
            utilization=formula.utilization,
            overloaded=overloaded,
            mean=formula.mean,
            simulated=simulated,
        )

    def capacity(self, replicas: int, simulates: bool) -> PredictedCapacity:
        """A simulation sends arrivals as `bench --sweep` does."""
        demand = self._demand
        ceiling = self.formula.capacity * replicas
        if not ceiling or not simulates:
            return PredictedCapacity(ceiling, "formula")
        arrivals = demand.load.arrivals or ("replay" if demand.source.timed else "poisson")

        def holds(rate: float, seed: int) -> bool:
            if rate > self.formula.saturation * replicas:
                return False
            load = {"concurrency": None, "rate": rate, "arrivals": arrivals, "seed": demand.load.seed + seed}
            return held(self._simulate(replicas, demand.load.model_copy(update=load), True, sweeps=True).summary)

        found = []
        start = 0.7 * ceiling
        step = 1.4
        for seed in range(_SEARCHES):
            low = 0.0
            high = math.inf
            rate = start
            while high > _RESOLUTION * low and rate > _MIN_LOAD_SHARE * ceiling:
                if holds(rate, seed):
                    low = rate
                else:
                    high = rate
                if low:
                    rate = min(low * step, math.sqrt(low * high))
                else:
                    rate /= step
            found.append(low)
            start = low or start
            step = _RESOLUTION**2
        return PredictedCapacity(statistics.fmean(found), "simulation")
