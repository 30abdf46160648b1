"""Runs one stage of load: an open loop, where requests come when they are due, or a closed one, of waiting users."""

import asyncio
import gc
import itertools
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Literal, Protocol

from tokenmill.lab.bench.caller import ConversationSender, StageContext
from tokenmill.lab.bench.scrape import Scraper
from tokenmill.lab.bench.watch import StallMonitor
from tokenmill.lab.measure import Measurement
from tokenmill.lab.runs.rows import StageEndRow, StageRow
from tokenmill.lab.runs.summary import Summary
from tokenmill.lab.runs.tally import StageStats
from tokenmill.lab.traffic.plan import PlannedConversation, TrafficSource
from tokenmill.lab.traffic.schedule import schedule
from tokenmill.lab.traffic.text import PromptWriter, TokenCalibration
from tokenmill.lab.workload.schema import Load

Role = Literal["warmup", "probe", "measure"]
Numbered = Iterator[tuple[int, PlannedConversation]]


class StageProgress(Protocol):
    def update(self, tally: StageStats, seconds: float, in_flight: int) -> None: ...

    def say(self, text: str) -> None: ...

    def stage_ended(self, stage: Summary) -> None: ...


async def _closed_loop(context: StageContext, conversations: Numbered, users: int) -> None:
    async def user() -> None:
        scale = 0.0
        while entry := next(conversations, None):
            number, conversation = entry
            ready = await context.wait_until(perf_counter() + conversation.pause * scale)
            if not ready or not await ConversationSender(context, conversation, number).run(None):
                return
            scale = context.workload.load.time_scale
            # A conversation that failed at once, or sent nothing, must not starve the others.
            await asyncio.sleep(0)

    async with asyncio.TaskGroup() as group:
        for _ in range(users):
            group.create_task(user())
            # One at a time, so that the first replies are read while the last users connect.
            await asyncio.sleep(0)


async def _open_loop(context: StageContext, conversations: Numbered, cap: int | None) -> None:
    slots = asyncio.Semaphore(cap or 1 << 62)
    async with asyncio.TaskGroup() as group:
        for number, conversation in conversations:
            # Waiting here, and not in a task each, keeps a backlog from filling memory. The due time stands.
            due = context.began + (conversation.start or 0)
            await slots.acquire()
            if not await context.wait_until(due):
                return
            task = group.create_task(ConversationSender(context, conversation, number).run(due))
            task.add_done_callback(lambda _: slots.release())
            await asyncio.sleep(0)


class Driver:
    def __init__(
        self,
        measurement: Measurement,
        source: TrafficSource,
        gauge: TokenCalibration,
        keys: list[str | None],
        scraper: Scraper,
        progress: StageProgress,
    ) -> None:
        self._measurement = measurement
        self._gauge = gauge
        self._keys = keys
        self._scraper = scraper
        self._progress = progress
        self.source = source

    async def run(
        self,
        load: Load,
        role: Role = "measure",
        repeat: int = 0,
        may_abandon: bool = False,
        on_start: Callable[[], object] = lambda: None,
    ) -> Summary:
        """Each call writes new text, so that none finds an earlier one's prompts in a cache."""
        writer = PromptWriter(self._gauge, load.length_scale)
        if load.warmup and role == "measure":
            users = min(load.concurrency or 4, load.warmup)
            warmup = Load(concurrency=users, requests=load.warmup, seed=load.seed)
            await self._stage(StageRow("warmup", _described(warmup), repeat), warmup, writer, False, lambda: None)
        return await self._stage(StageRow(role, _described(load), repeat), load, writer, may_abandon, on_start)

    async def _stage(
        self, stage: StageRow, load: Load, writer: PromptWriter, may_abandon: bool, on_start: Callable[[], object]
    ) -> Summary:
        measurement = self._measurement
        planned = enumerate(schedule(self.source, load, stage.role == "warmup"))
        # The first may take long to plan, which must not count as the run's time.
        conversations = itertools.chain(list(itertools.islice(planned, 1)), planned)
        measurement.emit(stage)
        tally = measurement.run.tallies[-1]
        await self._scraper.begin()
        # Left to it, the collector would stop the loop to walk every object that was ever imported.
        gc.collect()
        gc.freeze()
        context = StageContext(
            session=measurement.session,
            workload=measurement.workload,
            writer=writer,
            keys=self._keys,
            emit=measurement.emit,
            engine=measurement.server.engine,
        )
        context.deadline = context.began + (load.duration or context.deadline)
        monitor = StallMonitor()
        abandoned = False
        interrupted = True

        def beat() -> None:
            nonlocal abandoned
            measurement.recorder.flush()
            self._progress.update(tally, perf_counter() - context.began, context.in_flight)
            if may_abandon and load.requests and tally.judge.lost(load.requests):
                context.deadline = 0
                abandoned = True

        try:
            async with asyncio.TaskGroup() as group:
                background = [group.create_task(monitor.run(beat)), group.create_task(self._scraper.run(context.began))]
                on_start()
                if load.concurrency:
                    await _closed_loop(context, conversations, min(load.concurrency, load.requests or load.concurrency))
                else:
                    await _open_loop(context, conversations, load.max_concurrency)
                for task in background:
                    task.cancel()
            interrupted = False
        finally:
            gc.unfreeze()
            end = StageEndRow(
                peak_in_flight=context.peak_in_flight,
                strain=monitor.finish(),
                abandoned=abandoned,
                interrupted=interrupted,
            )
            measurement.emit(end)
        await self._scraper.scrape(context.began, timeout=2)
        summary = tally.summary()
        self._progress.stage_ended(summary)
        return summary


def _described(load: Load) -> dict[str, object]:
    return load.model_dump(mode="json", exclude_none=True)
