"""Searches for the load at which a target first breaks."""

import math
from collections.abc import Awaitable, Callable

from tokenmill.lab.bench.driver import Driver
from tokenmill.lab.runs.capacity import held
from tokenmill.lab.runs.tally import Summary
from tokenmill.lab.workload.schema import Load

# A search ends when the load that held and the load that broke are this close.
_RESOLUTION = 1.06
_FIRST_STEP, _LATER_STEP = 2.0, 1.12
_LOWEST, _MOST_STAGES = 1 / 8, 30
_PROBES = 4
_LEAST_REQUESTS, _LEAST_SECONDS = 60, 10
# A stage must outlast this many conversations, or it would end before its load had built up.
_LIVES = 4

# Whether a load held, and whether it was the client that broke.
Attempt = Callable[[float], Awaitable[tuple[bool, bool]]]


async def search(attempt: Attempt, start: float, step: float, whole: bool) -> float:
    """Steps out until one load holds and another breaks, then halves the gap. Returns the best that held, or 0."""
    low, high, load = 0.0, math.inf, start
    for _ in range(_MOST_STAGES):
        ok, client_limited = await attempt(load)
        low, high = (load, high) if ok else (low, load)
        if (client_limited and not ok and low) or high <= low * _RESOLUTION or (whole and high - low <= 1):
            break
        if low and high < math.inf:
            load = math.sqrt(low * high)
        else:
            load, step = load * step if ok else load / step, min(step * step, _FIRST_STEP)
        if whole:
            load = min(max(round(load), low + 1), high - 1)
        elif load < start * _LOWEST:
            break
    return low


def _lifetime(stage: Summary) -> float:
    """How long a conversation takes."""
    if stage.conversations and stage.conversations.seconds:
        return stage.conversations.seconds.mean
    return stage.e2e_ms.mean / 1000 if stage.e2e_ms else 0


async def sweep(driver: Driver, load: Load, by_users: bool, repeats: int, note: Callable[[str], None]) -> None:
    """`load` has the start, if any, and the size of each stage, if any."""
    turns = driver.source.mean_turns
    alone = {"concurrency": 1, "rate": None, "arrivals": None, "burstiness": None, "max_concurrency": None}
    probe = await driver.run(
        load.model_copy(update=alone | {"requests": max(_PROBES, math.ceil(2 * turns)), "duration": None}), "probe"
    )
    if not probe.succeeded and not probe.cancelled:
        note(f"Nothing was swept, since even single requests fail: {probe.failures[0].example}")
        return
    lifetime = _lifetime(probe) or probe.duration_s / _PROBES
    start = load.concurrency or load.rate or min(1 / (probe.e2e_ms.mean / 1000 if probe.e2e_ms else lifetime), 100)
    too_short = False

    for repeat in range(repeats):

        async def attempt(amount: float, repeat: int = repeat) -> tuple[bool, bool]:
            nonlocal lifetime, too_short
            point = {"concurrency": int(amount)} if by_users else {"rate": amount}
            if by_users:
                enough = max(amount * turns * _LIVES, amount * turns * _LEAST_SECONDS / lifetime)
            else:
                enough = amount * max(_LEAST_SECONDS, _LIVES * lifetime)
            requests = None if load.duration else load.requests or max(_LEAST_REQUESTS, math.ceil(enough))
            update = point | {"requests": requests, "seed": load.seed + repeat}
            stage = await driver.run(load.model_copy(update=update), repeat=repeat, may_abandon=True)
            if held(stage):
                lifetime = _lifetime(stage) or lifetime
                too_short |= stage.duration_s < 2.5 * lifetime and not (
                    by_users and requests and requests >= 2 * amount * turns
                )
            return held(stage), stage.client_limited

        best = await search(attempt, start, _LATER_STEP if repeat else _FIRST_STEP, by_users)
        if not best and not repeat:
            break
        start = best or start
    if too_short:
        note(
            "Some stages ended before their load had built up, so capacity may be less. Raise --requests or --duration."
        )
