"""What all requests to a server share, whatever its model does."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from tokenmill.errors import SettingsError, UnavailableError
from tokenmill.frontend.supervisor import Supervisor
from tokenmill.ipc.process import ChildProcess
from tokenmill.net.shell import OpenRequests
from tokenmill.protocol.ollama.models import ModelFacts
from tokenmill.protocol.request import check_model
from tokenmill.server.admission import RequestAdmission
from tokenmill.server.exchange import Exchange
from tokenmill.settings import EngineSettings, ServerSettings
from tokenmill.settings.tasks import Task
from tokenmill.sizing.memory import format_bytes
from tokenmill.telemetry.progress import Progress
from tokenmill.telemetry.serving import ServerMetrics
from tokenmill.telemetry.tracing import Tracing
from tokenmill.text.budget import SlowRenderError, on_event_loop

Result = TypeVar("Result")
Handler = Callable[[Any, Exchange], Awaitable[None]]
"""Takes the service first."""
Route = tuple[str, str, Handler]

# Work on less than this many bytes takes a few milliseconds at most.
LIGHT_BYTES = 16 << 10
_HEAVY_BYTES = 512 << 10
_MEDIA_BODY_BYTES = 32 << 20

_UNAVAILABLE = {
    "loading": "The model is still loading.",
    "restarting": "The engine is restarting.",
    "draining": "The server is shutting down.",
}


class BaseService(ABC):
    task: Task
    context: int | None
    commit: str | None
    engine_settings: EngineSettings
    metrics: ServerMetrics
    engine: Supervisor

    def __init__(
        self, settings: ServerSettings, names: list[str], admission: RequestAdmission, reads_media: bool
    ) -> None:
        """`names` are those under which the model is served."""
        if reads_media and "max_body_bytes" not in settings.model_fields_set:
            size = max(settings.max_body_bytes, min(_MEDIA_BODY_BYTES, admission.max_bytes))
            settings = settings.model_copy(update={"max_body_bytes": size})
        if settings.max_body_bytes > admission.max_bytes:
            raise SettingsError(
                f"--max-body-bytes is {format_bytes(settings.max_body_bytes)}, but the memory budget leaves "
                f"{format_bytes(admission.max_bytes)} for all open requests."
            )
        self.settings = settings
        self.admission = admission
        self.names = names
        self.created = int(time.time())
        endpoint = settings.otlp_traces_endpoint
        self.tracing = Tracing(endpoint, "tokenmill") if endpoint else None
        self.open_requests = OpenRequests()
        # One thread each, so that few bodies at a time are blown up into objects and huge ones delay no others.
        self._medium = ThreadPoolExecutor(1, "medium")
        self._heavy = ThreadPoolExecutor(1, "heavy")

    @abstractmethod
    def metrics_text(self) -> bytes: ...

    @abstractmethod
    def resolved_settings(self) -> dict[str, Any]:
        """The settings that were left to the server, as it settled them."""

    @abstractmethod
    def describe_ready(self) -> list[str]:
        """What is known only once the model has loaded."""

    def model_facts(self, name: str) -> ModelFacts:
        return ModelFacts(name=name, created=self.created, task=self.task, context=self.context, commit=self.commit)

    @property
    def workers(self) -> list[Supervisor]:
        return [self.engine]

    @property
    def state(self) -> str:
        if self.open_requests.is_draining:
            return "draining"
        return "loading" if any(worker.state == "loading" for worker in self.workers) else self.engine.state

    async def start(self, on_progress: Progress, process: ChildProcess) -> None:
        await self.engine.start(on_progress, process)

    async def report(self) -> None:  # noqa: B027  (most have nothing to say)
        """After draining."""

    def check_ready(self, admitted: bool = False) -> None:
        """A request that was `admitted` before draining began may still finish."""
        state = self.engine.state if admitted else self.state
        if state != "ready":
            raise UnavailableError(_UNAVAILABLE[state], state)

    def check_model(self, name: str | None) -> None:
        check_model(name, self.names)

    async def compute(self, size: int, work: Callable[[], Result]) -> Result:
        """Runs work on `size` bytes, off the event loop if it would hold up other streams.

        Work that renders a chat template may be started twice.
        """
        if size < LIGHT_BYTES:
            token = on_event_loop.set(True)
            try:
                return work()
            except SlowRenderError:
                size = _HEAVY_BYTES
            finally:
                on_event_loop.reset(token)
        return await asyncio.get_running_loop().run_in_executor(
            self._medium if size < _HEAVY_BYTES else self._heavy, work
        )

    def close(self) -> None:
        for executor in (self._medium, self._heavy):
            executor.shutdown(wait=False, cancel_futures=True)
        if self.tracing:
            self.tracing.close()
