"""What all requests share."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tokenmill.engine.client import EngineClient
from tokenmill.engine.setup import Setup
from tokenmill.errors import SettingsError, UnavailableError
from tokenmill.protocol.request import check_model
from tokenmill.server.admission import Admission
from tokenmill.server.history import History
from tokenmill.settings import ServerSettings
from tokenmill.sizing.limits import BLOCK_SIZE
from tokenmill.sizing.memory import format_bytes
from tokenmill.telemetry.metrics import Metrics
from tokenmill.telemetry.tracing import Tracing

Result = TypeVar("Result")

# Work on less than this many bytes takes a few milliseconds at most.
_LIGHT_BYTES = 16 << 10
_HEAVY_BYTES = 512 << 10

_UNAVAILABLE = {
    "loading": "The model is still loading.",
    "restarting": "The engine is restarting.",
    "draining": "The server is shutting down.",
}


class Service:
    def __init__(self, settings: ServerSettings, setup: Setup) -> None:
        self.settings = settings
        self.setup = setup
        self.names = settings.names
        self.created = int(time.time())
        blocks = setup.plan.limits.blocks
        cache_config = {
            "block_size": str(BLOCK_SIZE),
            "num_gpu_blocks": str(blocks),
            "cache_dtype": setup.spec.torch.kv_dtype if setup.spec.torch else settings.kv_dtype,
            "enable_prefix_caching": str(settings.enable_prefix_caching),
        }
        self.metrics = Metrics(self.names[0], setup.context, blocks, cache_config, settings.role == "decode")
        self.engine = EngineClient(setup.spec, setup.tokenizer, settings.stall_timeout, self.metrics)
        self.admission = Admission(settings.max_num_queued_reqs, setup.plan.requests, self.engine.tracker.close)
        if settings.max_body_bytes > setup.plan.requests:
            raise SettingsError(
                f"--max-body-bytes is {format_bytes(settings.max_body_bytes)}, but the memory budget leaves "
                f"{format_bytes(setup.plan.requests)} for all open requests."
            )
        self.history = History()
        endpoint = settings.otlp_traces_endpoint
        self.tracing = Tracing(endpoint, "tokenmill") if endpoint else None
        self.draining = False
        # One thread each, so that few bodies at a time are blown up into objects and huge ones delay no others.
        self._medium, self._heavy = ThreadPoolExecutor(1, "medium"), ThreadPoolExecutor(1, "heavy")
        self._grammars = ThreadPoolExecutor(2, "grammar")

    @property
    def state(self) -> str:
        return "draining" if self.draining else self.engine.state

    def check_ready(self, admitted: bool = False) -> None:
        """A request that was `admitted` before draining began may still finish."""
        state = self.engine.state if admitted else self.state
        if state != "ready":
            raise UnavailableError(_UNAVAILABLE[state], state)

    def check_model(self, name: str | None) -> None:
        check_model(name, self.names)

    async def compute(self, size: int, work: Callable[[], Result]) -> Result:
        """Runs work on `size` bytes, off the event loop if it would hold up other streams."""
        if size < _LIGHT_BYTES:
            return work()
        return await asyncio.get_running_loop().run_in_executor(
            self._medium if size < _HEAVY_BYTES else self._heavy, work
        )

    async def compile(self, work: Callable[[], Result]) -> Result:
        """Runs work that builds a grammar, which can be slow however short the request."""
        return await asyncio.get_running_loop().run_in_executor(self._grammars, work)

    def close(self) -> None:
        for executor in (self._medium, self._heavy, self._grammars):
            executor.shutdown(wait=False, cancel_futures=True)
        self.setup.checker.close()
        if self.tracing:
            self.tracing.close()
