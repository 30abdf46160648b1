"""Runs an engine in its own process, and replaces it if it dies or stalls."""

import asyncio
import contextlib
import logging
import signal
import time
from collections.abc import Callable
from typing import Literal

from tokenmill.engine.disk import FLUSH_SECONDS
from tokenmill.engine.generation import Tracker
from tokenmill.engine.messages import (
    AskProfile,
    Command,
    DeviceUse,
    Failed,
    Frames,
    Load,
    Loading,
    Notice,
    Ready,
    Report,
    Spec,
    frame,
)
from tokenmill.engine.process import EngineProcess
from tokenmill.engine.profiler import HttpProfiler
from tokenmill.errors import EngineError
from tokenmill.telemetry.metrics import Metrics
from tokenmill.telemetry.profile import Profile
from tokenmill.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_LONGEST_PAUSE = 30


class _Worker(asyncio.Protocol):
    """One engine process, from start to end."""

    def __init__(self, on_report: Callable[[Report], None], on_progress: Callable[[float], None]) -> None:
        self.load = Load()
        self.started = Ready(0, None)
        self.ready = asyncio.Event()
        self.gone = asyncio.Event()
        self._on_report = on_report
        self._on_progress = on_progress
        self._frames: Frames[Notice] = Frames(Notice)
        self._failure: str | None = None
        self._profiles: asyncio.Queue[Profile] = asyncio.Queue()
        self._sent = self._taken = 0
        self._progressed = 0.0

    async def start(self, spec: Spec, process: EngineProcess) -> None:
        """Returns once the engine is warm."""
        self._process = process.child
        self._transport, _ = await asyncio.get_running_loop().create_unix_connection(lambda: self, sock=process.link)
        if not process.has_spec:
            self._transport.write(frame(spec))
        try:
            await self.ready.wait()
        except asyncio.CancelledError:
            await self.stop()
            raise
        if self.gone.is_set():
            raise EngineError(await self.stop())

    async def stop(self, patience: float = 0) -> str:
        """Ends the process if it has not ended itself after `patience` seconds, and says why it ended."""
        patience = max(patience, self.gone.is_set())
        self._transport.abort()
        deadline = time.monotonic() + patience
        while (status := self._process.poll()) is None:
            if time.monotonic() >= deadline:
                self._process.kill()
            await asyncio.sleep(0.005)
        if status == -signal.SIGKILL:
            return self._failure or "its process was killed, perhaps for lack of memory"
        return self._failure or f"its process ended with status {status}"

    def send(self, command: Command) -> None:
        if not self.owes_progress:
            self._progressed = time.monotonic()
        self._sent += 1
        if not self._transport.is_closing():
            self._transport.write(frame(command))

    async def profile(self) -> Profile:
        self._transport.write(frame(AskProfile()))
        return await self._profiles.get()

    @property
    def owes_progress(self) -> bool:
        return self._sent > self._taken or self.load.running + self.load.waiting > 0

    @property
    def silent_for(self) -> float:
        """Seconds with work but no finished step."""
        return time.monotonic() - self._progressed if self.owes_progress else 0

    def data_received(self, data: bytes) -> None:
        for notice in self._frames.feed(data):
            if isinstance(notice, Report):
                self.load, self._taken, self._progressed = notice.load, notice.commands, time.monotonic()
                self._on_report(notice)
            elif isinstance(notice, Loading):
                self._on_progress(notice.share)
            elif isinstance(notice, Profile):
                self._profiles.put_nowait(notice)
            elif isinstance(notice, Failed):
                self._failure = notice.reason
            else:
                self.started = notice
                self.ready.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.gone.set()
        self.ready.set()


class EngineClient:
    def __init__(self, spec: Spec, tokenizer: Tokenizer, stall_timeout: float, metrics: Metrics) -> None:
        self.state: Literal["loading", "ready", "restarting"] = "loading"
        self.blocks = spec.limits.blocks
        self.life = 0
        """How many engines, each with its own cache in memory, came before this one."""
        self.tracker = Tracker(tokenizer, self._send, metrics)
        self._spec = spec
        self._profiler: HttpProfiler | None = None
        self._stall_timeout = stall_timeout
        self._metrics = metrics
        self._worker = _Worker(self._on_report, lambda _: None)

    @property
    def started(self) -> Ready:
        return self._worker.started

    def load(self) -> Load:
        """Sequences that the engine has yet to take in, because it is busy with a step, count as waiting."""
        if self.state != "ready":
            return Load()
        load = self._worker.load
        return Load(load.running, max(load.waiting, self.tracker.open_sequences - load.running), load.blocks)

    async def start(
        self, on_progress: Callable[[float], None] = lambda _: None, process: EngineProcess | None = None
    ) -> None:
        self._worker = _Worker(self._on_report, on_progress)
        await self._worker.start(self._spec, process or EngineProcess())
        self.state, self.blocks = "ready", self._worker.started.blocks
        self._metrics.sized(self.blocks)
        self._metrics.ranks.started(
            self.started.rank_weights, self._spec.parallel.split.ways if self._spec.parallel else 1
        )
        self._note(self._worker.started.device)
        # A profile covers one engine's life.
        self._profiler = HttpProfiler() if self._spec.profile_bytes else None

    async def profile(self) -> Profile | None:
        """None if the engine is down."""
        if self._profiler and self.state == "ready":
            with contextlib.suppress(TimeoutError):
                return self._profiler.add_to(await asyncio.wait_for(self._worker.profile(), self._stall_timeout))
        return None

    async def supervise(self) -> None:
        """Keeps an engine running until this is cancelled."""
        while True:
            # An engine that is told to stop first saves its last blocks.
            patience = FLUSH_SECONDS + 1 if self._spec.disk_folder else 0
            try:
                stalled = await self._wait_for_fault()
                self.state, patience = "restarting", 0
                self.life += 1
                fault = f"made no progress for {self._stall_timeout:g} s" if stalled else "stopped unexpectedly"
                self.tracker.close_all(EngineError(f"The engine {fault}, and is being restarted."))
            finally:
                cause = await self._worker.stop(patience)
            log.error("The engine %s. Restarting it.", fault if stalled else f"stopped: {cause}")
            self._metrics.restarted()
            await self._restart()

    async def _wait_for_fault(self) -> bool:
        """Returns whether the engine stalled rather than died."""
        while (left := self._stall_timeout - self._worker.silent_for) > 0:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._worker.gone.wait(), left)
                return False
        return True

    async def _restart(self) -> None:
        pause = 1
        while self.state != "ready":
            try:
                await self.start()
            except (EngineError, OSError) as error:
                log.error("The engine did not start, and will be tried again in %d s: %s", pause, error)
                await asyncio.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)
        log.info("The engine is ready again.")

    def _send(self, command: Command) -> None:
        # Scrapes and probes of an idle server belong to no step.
        if self._profiler and not self._worker.owes_progress:
            self._profiler.mark()
        self._worker.send(command)

    def _on_report(self, report: Report) -> None:
        self.tracker.deliver(report)
        self._note(report.device)
        for rank, use in enumerate(report.ranks):
            self._metrics.ranks.used(rank, use.seconds, use.expert_tokens)
        self._metrics.stepped(report.tokens, len(report.events.preempted) if report.events else 0)
        self._metrics.timed(report.started, report.ended, report.computing, bool(report.load.running))
        if self._profiler:
            self._profiler.stepped(report)

    def _note(self, use: DeviceUse | None) -> None:
        if use:
            self._metrics.used_gpu(use.used_bytes, use.total_bytes, use.busy_seconds)
