"""The server's end of a pipeline: sends it one batch at a time, and hands each request its results."""

import asyncio
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from tokenmill.errors import EngineError, InvalidRequestError, TokenmillError, UnavailableError
from tokenmill.frontend.supervisor import Supervisor
from tokenmill.ipc.async_channel import AsyncChannel
from tokenmill.ipc.process import ChildProcess
from tokenmill.pipelines import PIPELINE_MODULE
from tokenmill.pipelines.messages import (
    BatchProgress,
    BatchResult,
    Cancel,
    Item,
    PipelineBatch,
    PipelineConfig,
    PipelineReady,
)
from tokenmill.pipelines.queue import BatchQueue, Waiter
from tokenmill.telemetry.progress import Progress
from tokenmill.telemetry.serving import ServerMetrics
from tokenmill.telemetry.stages import Stage, StageMetrics, Stages


class PipelineCall(Waiter):
    """One request's items, from when they are queued until it has all their results."""

    def __init__(self, items: Sequence[Item], caller: Hashable, on_progress: Progress) -> None:
        super().__init__(items, caller)
        self.on_progress = on_progress
        self.arrival_time = time.monotonic()
        self.results: list[Any] = []
        self.model_seconds = 0.0
        self.ended = asyncio.get_running_loop().create_future()

    def is_waiting(self) -> bool:
        return not self.taken and not self.ended.done()


class PipelineClient(Supervisor):
    def __init__(self, config: PipelineConfig, stall_timeout: float, metrics: ServerMetrics) -> None:
        is_vision_encoder = config.task == "generate"
        super().__init__("vision encoder" if is_vision_encoder else "engine", stall_timeout, metrics)
        self.metrics = StageMetrics(metrics, config.task)
        self.ready = PipelineReady("")
        """What the pipeline reported when it last started."""
        self._busy_seconds = None if is_vision_encoder else metrics.busy
        self._config = config
        self._queue: BatchQueue[PipelineCall] = BatchQueue(config.batch_items, config.batch_cost)
        self._in_flight: list[PipelineCall] = []
        """The call that each item of the running batch belongs to."""
        self._timer: asyncio.TimerHandle | None = None

    async def start(self, on_progress: Progress = lambda _: None, process: ChildProcess | None = None) -> None:
        self._in_flight = []
        process = process or ChildProcess(PIPELINE_MODULE)
        self._channel = AsyncChannel(process, PipelineReady | BatchProgress | BatchResult, self._on_message)
        self.ready = await self._channel.start(self._config, on_progress)
        self.state = "ready"

    @property
    def has_work(self) -> bool:
        return bool(self._in_flight)

    def load(self) -> tuple[int, int]:
        """The number of requests that are running, and of those that wait."""
        running = {call for call in self._in_flight if not call.ended.done()}
        return len(running), len(set(self._queue.waiters) - running)

    def fail_all(self, error: TokenmillError) -> None:
        for call in {*self._in_flight, *self._queue.waiters}:
            self.end(call, error)

    async def run(
        self,
        items: Sequence[Item],
        caller: Hashable,
        stages: Stages,
        stage: Stage = "model",
        on_progress: Progress = lambda _: None,
        on_queued: Callable[[PipelineCall], None] = lambda _: None,
    ) -> list[Any]:
        """The time of every batch that had one of the items counts towards `stage`, and the rest as queueing."""
        if self.state != "ready":
            raise UnavailableError(f"The {self._name} is {self.state}.", self.state)
        if not items:
            return []
        call = PipelineCall(items, caller, on_progress)
        self._queue.add(call)
        on_queued(call)
        self._dispatch()
        try:
            await call.ended
            return call.results
        finally:
            self._queue.remove(call)
            if call in self._in_flight and all(other.ended.done() for other in self._in_flight):
                self._channel.send(Cancel())
            stages.seconds[stage] += call.model_seconds
            stages.seconds["queue"] += max(0, time.monotonic() - call.arrival_time - call.model_seconds)

    def end(self, call: PipelineCall, error: TokenmillError | None) -> None:
        self._queue.remove(call)
        if call.ended.done():
            return
        if error:
            call.ended.set_exception(error)
        else:
            call.ended.set_result(None)

    def _dispatch(self, has_waited: bool = False) -> None:
        if self._timer:
            self._timer.cancel()
        waiters = self._queue.waiters
        if self._in_flight or self.state != "ready" or not waiters:
            return
        wait_seconds = min(call.arrival_time for call in waiters) + self._config.batch_wait - time.monotonic()
        if wait_seconds > 0 and not (has_waited or self._queue.fills_a_batch):
            self._timer = asyncio.get_running_loop().call_later(wait_seconds, self._dispatch, True)
            return
        batch = self._queue.take()
        self._send_work(PipelineBatch([call.items[index] for call, index in batch]))
        self._in_flight = [call for call, _ in batch]
        self.metrics.batch_size.observe(len(batch))
        self._report_progress(0)

    def _on_message(self, message: BatchProgress | BatchResult) -> None:
        self._progressed_at = time.monotonic()
        if isinstance(message, BatchProgress):
            self._report_progress(message.share)
        else:
            self._finish_batch(message)

    def _report_progress(self, share: float) -> None:
        for call in set(self._in_flight):
            call.on_progress((len(call.results) + share) / len(call.items))

    def _finish_batch(self, batch: BatchResult) -> None:
        calls = self._in_flight
        self._in_flight = []
        if self._busy_seconds:
            self._busy_seconds.inc(batch.seconds)
        # There are no results if the batch failed or was cancelled.
        for call, result in zip(calls, batch.results, strict=False):
            call.results.append(result)
        for call in dict.fromkeys(calls):
            call.model_seconds += batch.seconds
            if batch.refusal:
                self.end(call, InvalidRequestError(batch.refusal))
            elif batch.fault:
                self.end(call, EngineError(f"The model failed with {batch.fault}; the server's log has more."))
            elif len(call.results) == len(call.items):
                self.end(call, None)
        self._dispatch()
