"""A server's start, in an order that keeps two processes busy: the engine imports and loads while the server does."""

import contextlib
import logging

from tokenmill.engine.process import EngineProcess
from tokenmill.errors import SettingsError
from tokenmill.net.loopback import is_loopback
from tokenmill.settings import ServerSettings

log = logging.getLogger(__name__)


def serve(settings: ServerSettings) -> None:
    check_exposure(settings)
    tls = None
    if settings.ssl_certfile:
        from tokenmill.net.listening import Tls

        tls = Tls(settings.ssl_certfile, settings.ssl_keyfile)
    if settings.profile:
        from tokenmill.telemetry.profile import write_trace

        # Tried now, so that no run is profiled in vain.
        write_trace(settings.profile_trace, "ab", b"")
    with contextlib.closing(EngineProcess()) as process:
        from tokenmill.engine.messages import frame
        from tokenmill.engine.setup import Setup

        setup = Setup(settings)
        for line in setup.describe():
            log.info("%s", line)
        if setup.context_warning:
            log.warning("%s", setup.context_warning)
        process.send_spec(frame(setup.spec))

        from tokenmill.server.run import run

        run(settings, setup, tls, process)


def check_exposure(settings: ServerSettings) -> None:
    if not is_loopback(settings.host) and not settings.api_key and not settings.allow_unauthenticated:
        raise SettingsError(
            f"--host {settings.host} would let other machines use the model with no key. "
            "Set --api-key or TOKENMILL_API_KEY, or pass --allow-unauthenticated."
        )
