"""A gateway's life: listen, follow its config, and drain on a signal."""

import asyncio
import contextlib
import gc
import logging
import signal

import uvloop

from tokenmill.errors import TokenmillError
from tokenmill.gateway.announce import announce
from tokenmill.gateway.app import GatewayApp
from tokenmill.gateway.app_state import AppState
from tokenmill.gateway.config import GatewayConfig, load_config
from tokenmill.gateway.control import ControlSocket
from tokenmill.gateway.observe.samples import CanarySamples
from tokenmill.gateway.view import stamp_of
from tokenmill.net.listening import FileWatch, Tls, first_of
from tokenmill.net.shell import event_for_signals, serving
from tokenmill.settings.gateway import GatewaySettings

log = logging.getLogger(__name__)

# Requests are freed by reference counting. At Python's default of 700, scanning the open ones took 3% of the time.
_GC_THRESHOLD_OBJECTS = 10_000


def run_gateway(flags: GatewaySettings) -> None:
    watch = FileWatch(filter(None, [flags.config]))
    stamp = stamp_of(flags.config)
    config = load_config(flags)
    uvloop.run(_run(flags, config, watch, stamp))


async def _run(flags: GatewaySettings, config: GatewayConfig, watch: FileWatch, stamp: int) -> None:
    stop = event_for_signals(signal.SIGINT, signal.SIGTERM)
    reload = event_for_signals(signal.SIGHUP)
    settings = config.fleet.gateway
    tls = None
    if settings.ssl_certfile:
        tls = Tls(settings.ssl_certfile, settings.ssl_keyfile)

    async with contextlib.AsyncExitStack() as stack:
        state = AppState(config)
        stack.push_async_callback(state.close)
        listener = serving(
            GatewayApp(state),
            settings.host,
            settings.port,
            tls,
            client_timeout=lambda: state.settings.timeouts.client,
            # One socket for its caller, and one for its backend.
            files_per_request=2,
        )
        address = await stack.enter_async_context(listener)
        if flags.control_socket:
            state.samples = CanarySamples()
        control = ControlSocket(state, address, stamp)
        await state.apply(config)
        await state.authenticator.watch.refresh()
        state.is_ready = True
        if flags.control_socket:
            control_server = await control.listen(flags.control_socket)
            stack.callback(control_server.close)
        await announce(state)
        # What exists by now lives as long as the process, so collections need not visit it.
        gc.freeze()
        gc.set_threshold(_GC_THRESHOLD_OBJECTS)
        log.info("Ready on %s", address)
        tasks = [
            _drain_when(stop, state),
            _reload_when(reload, watch, flags, state, control),
            state.members.follow_dns(),
            state.ledger.run(),
            state.billing.run(),
            state.ledger.prune(lambda: state.settings.usage_retention),
            state.limits.rates.run(),
            state.authenticator.watch.run(),
        ]
        if tls:
            tasks.append(tls.renew())
        if state.response_peers:
            tasks.append(state.response_peers.run())
        await first_of(*tasks)


async def _reload_when(
    reload: asyncio.Event, watch: FileWatch, flags: GatewaySettings, state: AppState, control: ControlSocket
) -> None:
    while True:
        watch.add(state.members.config.files)
        await first_of(reload.wait(), watch.changed())
        reload.clear()
        watch.settle()
        stamp = stamp_of(flags.config)
        try:
            await state.apply(load_config(flags))
        except TokenmillError as error:
            log.error("The old config stays in use. %s", error)
            state.metrics.config_is_current.set(0)
            control.stamp = stamp
            control.fault = str(error)
        else:
            state.metrics.config_is_current.set(1)
            control.stamp = stamp
            control.fault = ""
            await announce(state)
            log.info("Reloaded the config.")


async def _drain_when(stop: asyncio.Event, state: AppState) -> None:
    def expire_deadlines() -> None:
        for deadline in state.deadlines:
            if not deadline.expired():
                deadline.reschedule(0)

    await stop.wait()
    await state.open_requests.drain(stop, state.settings.timeouts.drain, expire_deadlines)
