"""A server's life: listen, warm up, serve, and drain on a signal."""

import asyncio
import contextlib
import gc
import logging
import signal

import uvloop
from aiohttp import web

from tokenmill.engine.process import EngineProcess
from tokenmill.engine.setup import Setup
from tokenmill.errors import UnavailableError
from tokenmill.net.connections import http_logger
from tokenmill.net.listening import Tls, first_of, listen
from tokenmill.server.app import App
from tokenmill.server.service import Service
from tokenmill.settings import ServerSettings
from tokenmill.telemetry.access_log import AccessLog
from tokenmill.telemetry.profile import write_trace
from tokenmill.telemetry.progress import progress_bar

log = logging.getLogger(__name__)

# Time for the last error events to reach their clients.
_GRACE = 1


def run(settings: ServerSettings, setup: Setup, tls: Tls | None, process: EngineProcess) -> None:
    uvloop.run(_serve(settings, setup, tls, process))


async def _serve(settings: ServerSettings, setup: Setup, tls: Tls | None, process: EngineProcess) -> None:
    signalled = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signalled.set)

    async with contextlib.AsyncExitStack() as stack:
        service = Service(settings, setup)
        stack.callback(service.close)
        access_log = AccessLog(settings.access_log, service.metrics.log_lines_lost.inc)
        stack.callback(access_log.close)
        app = App(service, access_log)
        runner = web.AppRunner(
            app.application, handler_cancellation=True, access_log=None, logger=http_logger(), shutdown_timeout=_GRACE
        )
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        address = await listen(runner, settings.host, settings.port, tls)

        with progress_bar("Loading weights") as show:
            await first_of(service.engine.start(show, process), signalled.wait())
        if service.state != "ready":
            return
        # What exists by now lives as long as the process, so collections need not visit it.
        gc.freeze()
        if setup.is_measured:
            log.info("%s", setup.describe_cache(service.engine.blocks))
        log.info("Ready on %s", address)
        assert runner.server is not None
        sweep = app.silent.sweep(runner.server, settings.client_timeout)
        renewal = [tls.renew()] if tls else []
        await first_of(service.engine.supervise(), sweep, _drain_when(signalled, service, app), *renewal)


async def _drain_when(signalled: asyncio.Event, service: Service, app: App) -> None:
    await signalled.wait()
    signalled.clear()
    service.draining = True
    limit = service.settings.drain_timeout
    if not app.idle.is_set():
        log.info("Draining: open requests have %g s to finish. A second signal stops them now.", limit)
    await first_of(app.idle.wait(), signalled.wait(), asyncio.sleep(limit))
    service.engine.tracker.close_all(UnavailableError("The server shut down before the reply ended.", "draining"))
    await first_of(app.idle.wait(), asyncio.sleep(_GRACE))
    if service.settings.profile:
        await _report_profile(service)


async def _report_profile(service: Service) -> None:
    profile = await service.engine.profile()
    if profile is None:
        log.error("The profile was lost with the engine.")
        return
    log.info("%s", profile.table())
    write_trace(service.settings.profile_trace, "wb", profile.chrome_trace())
    log.info("The trace is in %s; open it in Perfetto or chrome://tracing.", service.settings.profile_trace)
