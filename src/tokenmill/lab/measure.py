"""What bench and eval share: an endpoint, a record, and an end by Ctrl-C that keeps what was measured."""

import asyncio
import contextlib
import os
import re
import resource
import secrets
import signal
import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import Literal

import uvloop

from tokenmill.errors import EndpointError, SettingsError, TokenmillError
from tokenmill.lab.client.discover import discover
from tokenmill.lab.client.endpoint import Endpoint
from tokenmill.lab.client.session import Session
from tokenmill.lab.runs.record import RecordWriter
from tokenmill.lab.runs.rows import (
    VERSION,
    ConversationRow,
    EndRow,
    HeaderRow,
    NoteRow,
    RandomWeightsRow,
    RequestRow,
    Row,
    ServerInfo,
    SimulatedRow,
)
from tokenmill.lab.runs.run import RecordedRun
from tokenmill.lab.workload.file import PRESET_OF
from tokenmill.lab.workload.schema import Workload
from tokenmill.settings.lab import AccessSettings, EndpointSettings, RunSettings
from tokenmill.settings.tasks import NOUNS, ROUTES
from tokenmill.sizing.host import describe_machine
from tokenmill.version import __version__


def key_of(settings: AccessSettings) -> str | None:
    return settings.api_key or os.environ.get("TOKENMILL_API_KEY")


def open_session(url: str, settings: EndpointSettings, fallback_key: str | None = None) -> Session:
    key = key_of(settings) or fallback_key
    api = None if settings.api == "auto" else settings.api
    return Session(Endpoint.parse(url, api, key, settings.header), settings.timeout, settings.ca_file)


def _labels(pairs: list[str]) -> dict[str, str]:
    for pair in pairs:
        if not re.fullmatch(r"[^=]+=.+", pair) or not pair.isprintable():
            raise SettingsError(f"--label {pair!r}: write it like gpu=H100.")
    return dict(pair.split("=", 1) for pair in pairs)


def _allow_many_sockets() -> None:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


class Measurement:
    """`work` emits rows, and is cancelled by SIGINT or SIGTERM, or at `ends` on the monotonic clock."""

    def __init__(self, url: str, settings: RunSettings, workload: Workload, fallback_key: str | None = None) -> None:
        self.session = open_session(url, settings, fallback_key)
        self.workload = workload
        self._settings = settings
        self._labels = _labels(settings.label)
        self.server: ServerInfo
        self.run: RecordedRun
        self.recorder: RecordWriter

    def emit(self, row: Row) -> None:
        self.recorder.write(row)
        self.run.add(row)
        if self.session.saw_simulated_reply and not self.run.simulated:
            self.emit(SimulatedRow())
        if self.session.saw_random_weights and not self.run.random_weights:
            self.emit(RandomWeightsRow())
        # A load test flushes its many rows on a timer.
        if not isinstance(row, RequestRow | ConversationRow):
            self.recorder.flush()

    def note(self, text: str) -> None:
        self.emit(NoteRow(text))

    def perform(
        self,
        kind: Literal["bench", "sweep", "eval"],
        work: Callable[[], Awaitable[None]],
        trace: str | None = None,
        suite: str | None = None,
        ends: float | None = None,
    ) -> RecordedRun:
        async def main() -> None:
            async with self.session:
                self.server = await discover(self.session, self._settings.model, self.workload.model)
                self._check_task()
                header = HeaderRow(
                    version=VERSION,
                    kind=kind,
                    started=datetime.now(UTC).isoformat(timespec="seconds"),
                    tokenmill=__version__,
                    workload=self.workload.dump(),
                    server=self.server,
                    client={**describe_machine()},
                    labels=self._labels,
                    trace=trace,
                    suite=suite,
                    id=secrets.token_hex(8),
                )
                name: str = kind
                if kind != "eval" and self.workload.name:
                    name = self.workload.name
                self.recorder = RecordWriter(self._settings.record, name)
                with contextlib.closing(self.recorder):
                    self.run = RecordedRun(self.recorder.path, header, self.workload)
                    self.emit(header)
                    await self._work(work, ends)

        _allow_many_sockets()
        on_terminate = signal.getsignal(signal.SIGTERM)
        try:
            uvloop.run(main())
        except* TokenmillError as group:
            first: BaseException = group
            while isinstance(first, BaseExceptionGroup):
                first = first.exceptions[0]
            raise first from None
        finally:
            signal.signal(signal.SIGTERM, on_terminate)
        return self.run

    def _check_task(self) -> None:
        served = self.server.task
        wanted = self.workload.task
        own = next((task for task in ROUTES if task == served), None)
        if own and ROUTES[wanted][0] not in ROUTES[own]:
            presets = f"Try `tokenmill bench --workload {PRESET_OF[own]}`."
            raise EndpointError(
                f"{self.server.model} is {NOUNS[own]}, but the workload is for {NOUNS[wanted]}. {presets}"
            )

    async def _work(self, work: Callable[[], Awaitable[None]], ends: float | None) -> None:
        planned = self.workload.revision
        served = self.server.revision
        if planned and served and re.fullmatch(r"[0-9a-f]{7,40}", planned) and not served.startswith(planned):
            self.note(f"The workload is for revision {planned}, but the endpoint serves {served}.")
        loop = asyncio.get_running_loop()
        task = asyncio.ensure_future(work())
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, task.cancel)
        if ends is not None:
            loop.call_later(ends - time.monotonic(), task.cancel)
        await asyncio.wait([task])
        if not task.cancelled():
            task.result()
        refused = sorted(self.session.refused - {"max_tokens", "continuous_usage_stats"})
        if refused:
            self.note(f"The endpoint refused {' and '.join(refused)}, so requests were sent again without.")
        self.emit(EndRow(task.cancelled()))
