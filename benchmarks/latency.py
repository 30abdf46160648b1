"""Streams beside a long prompt, goodput under overload, and a light caller beside a flood."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncIterator, Coroutine, Iterable
from statistics import median
from typing import Any

import aiohttp
from trial import Reply, Table, Trial, percentile, send

from tokenmill.sizing.host import usable_threads

GAP, FIRST_TOKEN = 0.15, 1.5
# These prompts are not real text, and their replies would be too easy to guess.
PLAIN = ("--speculate", "off")
PACED = (*PLAIN, "--target-itl-ms", 1000 * GAP)
SHEDDING = (*PACED, "--target-ttft-ms", 1000 * FIRST_TOKEN)
WARM_UP, WINDOW = 5, 30


@contextlib.asynccontextmanager
async def meanwhile(work: Iterable[Coroutine[Any, Any, object]]) -> AsyncIterator[None]:
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(each) for each in work]
        yield
        for task in tasks:
            task.cancel()
    # Time for the server to notice the hang-ups.
    await asyncio.sleep(1)


async def _beside_streams(trial: Trial, session: aiohttp.ClientSession) -> tuple[float, ...]:
    alone, streams = await send(session, trial.filler(4000, 1)), [Reply() for _ in range(4)]
    async with meanwhile(send(session, trial.filler(100, 3000), stream) for stream in streams):
        while min(len(stream.times) for stream in streams) < 20:
            await asyncio.sleep(0.05)
        long = await send(session, trial.filler(4000, 1))
        while min(stream.times[-1] for stream in streams) < long.times[0]:
            await asyncio.sleep(0.05)
    pairs = (pair for stream in streams for pair in itertools.pairwise(stream.times))
    gaps = [later - earlier for earlier, later in pairs if later > long.sent and earlier < long.times[0]]
    return percentile(gaps, 0.99), max(gaps), alone.first_token, long.first_token, long.first_token / alone.first_token


async def long_prompt(trial: Trial) -> Table:
    servers = {"`--target-itl-ms 150`": trial.serve(*PACED), "No target": trial.serve(*PLAIN)}
    if trial.peer:
        flags = f"-t {usable_threads().amount} -np 8 -c 65536 -fa on".split()
        servers["llama.cpp, `-fa on`"] = trial.run(*trial.peer, *flags)
    table = [["Server", "p99 gap", "Worst gap", "TTFT alone", "TTFT beside streams", "Ratio"]]
    for name, server in servers.items():
        async with server as (session, _):
            rounds = [await _beside_streams(trial, session) for _ in range(3)]
        p99, worst, alone, beside, ratio = map(median, zip(*rounds, strict=True))
        table.append(
            [
                name,
                f"{p99 * 1e3:,.0f} ms",
                f"{worst * 1e3:,.0f} ms",
                f"{alone:.1f} s",
                f"{beside:.1f} s",
                f"{ratio:.2f}x",
            ]
        )
    return table


def _chat(trial: Trial) -> dict[str, Any]:
    return trial.filler(trial.random.randint(64, 192), 48)


async def _open_loop(trial: Trial, session: aiohttp.ClientSession, rate: float) -> tuple[float, float, float]:
    """Goodput, and the shares that were good and shed, of the arrivals in a window that has load on either side."""
    start, end, replies = time.perf_counter() + WARM_UP, WARM_UP + WINDOW, list[Reply]()

    async def arrive(delay: float) -> None:
        # Timed from when it was due, so that a busy client hides no waiting.
        reply = Reply(time.perf_counter() + delay)
        await asyncio.sleep(delay)
        replies.append(reply)
        await send(session, _chat(trial), reply)

    # Poisson arrivals, but with exactly the nominal number in the window.
    spans = [(0, WARM_UP), (WARM_UP, end), (end, end + 10)]
    delays = [trial.random.uniform(low, high) for low, high in spans for _ in range(round(rate * (high - low)))]
    async with meanwhile(map(arrive, delays)):
        await asyncio.sleep(end + FIRST_TOKEN + 48 * GAP)
    counted = [reply for reply in replies if start <= reply.sent < start + WINDOW]
    good = sum(r.done and r.first_token <= FIRST_TOKEN and r.seconds - r.first_token <= 47 * GAP for r in counted)
    return good / WINDOW, good / len(counted), sum(r.retry_after is not None for r in counted) / len(counted)


async def overload(trial: Trial) -> Table:
    async with trial.serve(*PLAIN) as (session, _):
        started = time.perf_counter()
        await asyncio.gather(*(send(session, _chat(trial)) for _ in range(64)))
        capacity = 64 / (time.perf_counter() - started)
    async with trial.serve(*SHEDDING) as (session, _):
        results = {rate: await _open_loop(trial, session, rate) for rate in (capacity * x for x in (0.6, 0.8, 1, 1.2))}
        sustainable = max((rate for rate, (_, good, _) in results.items() if good >= 0.9), default=min(results))
        results[2 * sustainable] = await _open_loop(trial, session, 2 * sustainable)
    rows = [("Targets", rate, result) for rate, result in sorted(results.items())]
    async with trial.serve(*PLAIN) as (session, _):
        rows.append(("No targets", 2 * sustainable, await _open_loop(trial, session, 2 * sustainable)))
    peak = max(goodput for goodput, _, _ in results.values())
    return [["Server", "Arrivals/s", "Of sustainable", "Good", "Shed", "Goodput/s", "Of peak"]] + [
        [
            name,
            f"{rate:.1f}",
            f"{rate / sustainable:.2f}x",
            f"{good:.0%}",
            f"{shed:.0%}",
            f"{goodput:.2f}",
            f"{goodput / peak:.0%}",
        ]
        for name, rate, (goodput, good, shed) in rows
    ]


async def _light_caller(trial: Trial, session: aiohttp.ClientSession, others: int) -> float:
    async def other() -> None:
        while True:
            await asyncio.sleep((await send(session, trial.filler(128, 96) | {"user": "other"})).retry_after or 0)

    times = []
    async with meanwhile(other() for _ in range(others)):
        await asyncio.sleep(WARM_UP)
        for _ in range(40):
            await asyncio.sleep(trial.random.uniform(0.5, 1.5))
            reply = await send(session, trial.filler(128, 2) | {"user": "light"})
            times.append(reply.first_token if reply.done else float("inf"))
    return percentile(times, 0.95)


async def flood(trial: Trial) -> Table:
    table = [["Server", "Beside one user", "Beside 300 at once", "Ratio"]]
    for name, flags in {"No targets": PLAIN, "Targets": SHEDDING}.items():
        async with trial.serve(*flags) as (session, _):
            one, many = [await _light_caller(trial, session, others) for others in (1, 300)]
        table.append([name, f"{one * 1e3:,.0f} ms", f"{many * 1e3:,.0f} ms", f"{many / one:.2f}x"])
    return table
