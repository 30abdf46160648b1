"""A server's start, in an order that keeps two processes busy: the engine imports and loads while the server does."""

import contextlib
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

from tokenmill.engine import ENGINE_MODULE
from tokenmill.errors import SettingsError
from tokenmill.ipc.process import ChildProcess
from tokenmill.net.loopback import is_loopback
from tokenmill.settings import ServeSettings
from tokenmill.settings.tasks import Task

if TYPE_CHECKING:
    from tokenmill.checkpoint import Checkpoint
    from tokenmill.checkpoint.source import Source
    from tokenmill.net.listening import Tls

log = logging.getLogger(__name__)


def serve(settings: ServeSettings, for_model: Callable[["Checkpoint"], ServeSettings]) -> None:
    """`for_model` gives the final settings, once the model's small files are here."""
    check_exposure(settings)
    tls = None
    if settings.ssl_certfile:
        from tokenmill.net.listening import Tls

        tls = Tls(settings.ssl_certfile, settings.ssl_keyfile)
    if settings.profile:
        from tokenmill.telemetry.profile import check_trace_path

        # Checked now, so that no run is profiled in vain.
        check_trace_path(settings.profile_trace)
    # Most models are language models, whose engine has the most to import.
    with contextlib.closing(ChildProcess(ENGINE_MODULE)) as process:
        from tokenmill.checkpoint.source import Source
        from tokenmill.checkpoint.tasks import task_of

        source = Source(settings.model, settings.revision)
        settings = for_model(source.checkpoint)
        task = task_of(source.checkpoint, settings.convert)
        if task == "generate":
            return _serve_text(settings, source, tls, process)
    return _serve_pipeline(settings, source, task, tls)


def _serve_text(settings: ServeSettings, source: "Source", tls: "Tls | None", process: ChildProcess) -> None:
    from tokenmill.frontend.prepare import prepare_model

    model = prepare_model(settings, source)
    model.log_startup()
    process.send_config(model.engine_config)

    from tokenmill.server.routes import ROUTES
    from tokenmill.server.run import run
    from tokenmill.server.service import GenerationService

    run(lambda: GenerationService(settings, model, settings.names), ROUTES, tls, process)


def _serve_pipeline(settings: ServeSettings, source: "Source", task: Task, tls: "Tls | None") -> None:
    from tokenmill.pipelines import PIPELINE_MODULE
    from tokenmill.pipelines.setup import PipelineSetup

    with contextlib.closing(ChildProcess(PIPELINE_MODULE)) as process:
        setup = PipelineSetup(settings, source, task)
        for line in setup.describe():
            log.info("%s", line)
        process.send_config(setup.config)

        from tokenmill.server.run import run
        from tokenmill.server.work import routes_for
        from tokenmill.server.work.service import PipelineService

        run(lambda: PipelineService(setup), routes_for(setup), tls, process)


def check_exposure(settings: ServeSettings) -> None:
    if not is_loopback(settings.host) and not settings.api_key and not settings.allow_unauthenticated:
        raise SettingsError(
            f"--host {settings.host} would let other machines use the model with no key. "
            "Add --api-key KEY or set TOKENMILL_API_KEY, and give clients that key. "
            "To serve anyone who can reach the port, add --allow-unauthenticated."
        )
