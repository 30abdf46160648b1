"""The server's end of an engine that runs in its own process."""

import asyncio
import contextlib
import logging
import time

from tokenmill.engine import ENGINE_MODULE
from tokenmill.engine.profiler import HttpProfiler
from tokenmill.errors import TokenmillError
from tokenmill.frontend.output_processor import OutputProcessor
from tokenmill.frontend.supervisor import Supervisor
from tokenmill.ipc.async_channel import AsyncChannel
from tokenmill.ipc.messages import Admitted, AskProfile, Command, DeviceUse, EngineLoad, EngineOutputs, Ready
from tokenmill.ipc.process import ChildProcess
from tokenmill.kv.disk import FLUSH_SECONDS
from tokenmill.telemetry.metrics import Metrics
from tokenmill.telemetry.profile import Profile
from tokenmill.telemetry.progress import Progress
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.worker.config import EngineConfig

log = logging.getLogger(__name__)


class EngineClient(Supervisor):
    def __init__(self, config: EngineConfig, tokenizer: Tokenizer, stall_timeout: float, metrics: Metrics) -> None:
        # An engine that is told to stop first saves its last blocks to disk.
        grace_seconds = FLUSH_SECONDS + 1 if config.disk_folder else 0
        super().__init__("engine", stall_timeout, metrics, grace_seconds)
        self.output_processor = OutputProcessor(tokenizer, self._send, metrics)
        self.ready = Ready(config.limits.blocks, None)
        """What the engine reported when it last started."""
        self._config = config
        self._metrics = metrics
        self._profiler: HttpProfiler | None = None
        self._forget_process()

    def _forget_process(self) -> None:
        self._load = EngineLoad()
        self._num_sent_commands = 0
        self._num_taken_commands = 0
        self._profiles: asyncio.Queue[Profile] = asyncio.Queue()

    async def start(self, on_progress: Progress = lambda _: None, process: ChildProcess | None = None) -> None:
        self._forget_process()
        process = process or ChildProcess(ENGINE_MODULE)
        self._channel = AsyncChannel(process, Ready | EngineOutputs | Admitted | Profile, self._on_message)
        self.ready = await self._channel.start(self._config, on_progress)
        self.state = "ready"

        parallel = self._config.parallel
        self._metrics.sized(self.ready.blocks)
        self._metrics.ranks.started(self.ready.rank_weights, parallel.split.tp_size if parallel else 1)
        if self.ready.device:
            self._record_device(self.ready.device)
        # At every start, since an engine that restarts checks again.
        for line in self.ready.notices:
            log.info("%s", line)
        if self.ready.kernel_check:
            self.ready.kernel_check.log()
            self._metrics.checked_kernels(len(self.ready.kernel_check.faults))
        # A profile covers one engine's life.
        self._profiler = HttpProfiler() if self._config.profile_bytes else None

    @property
    def has_work(self) -> bool:
        has_requests = self._load.num_running + self._load.num_waiting > 0
        return has_requests or self._num_sent_commands > self._num_taken_commands

    def load(self) -> EngineLoad:
        """Requests that the engine has yet to take in, because it is busy with a step, count as waiting."""
        if self.state != "ready":
            return EngineLoad()
        num_not_running = self.output_processor.num_unfinished - self._load.num_running
        return EngineLoad(
            num_running=self._load.num_running,
            num_waiting=max(self._load.num_waiting, num_not_running),
            num_used_blocks=self._load.num_used_blocks,
        )

    async def profile(self) -> Profile | None:
        """None if the engine is down."""
        if self._profiler and self.state == "ready":
            self._channel.send(AskProfile())
            with contextlib.suppress(TimeoutError):
                return self._profiler.add_to(await asyncio.wait_for(self._profiles.get(), self._stall_timeout))
        return None

    def fail_all(self, error: TokenmillError) -> None:
        self.output_processor.abort_all(error)

    def _send(self, command: Command) -> None:
        # Scrapes and probes of an idle server belong to no step.
        if self._profiler and not self.has_work:
            self._profiler.mark()
        self._send_work(command)
        self._num_sent_commands += 1

    def _on_message(self, outputs: EngineOutputs | Admitted | Profile) -> None:
        """Runs once for every step, so it calls nothing that has no work to do."""
        if not isinstance(outputs, EngineOutputs):
            if isinstance(outputs, Admitted):
                self.output_processor.process_admitted(outputs)
            else:
                self._profiles.put_nowait(outputs)
            return
        self._load = outputs.load
        self._num_taken_commands = outputs.num_commands
        self._progressed_at = time.monotonic()
        self.output_processor.process_outputs(outputs)

        metrics = self._metrics
        if outputs.device:
            self._record_device(outputs.device)
        if outputs.ranks:
            for rank, use in enumerate(outputs.ranks):
                metrics.ranks.used(rank, use.seconds, use.expert_tokens)
        metrics.stepped(outputs.num_tokens, len(outputs.events.preempted) if outputs.events else 0)
        metrics.timed(outputs.started_at, outputs.ended_at, outputs.model_seconds, outputs.load.num_running > 0)
        if self._profiler:
            self._profiler.stepped(outputs)

    def _record_device(self, use: DeviceUse) -> None:
        self._metrics.used_gpu(use.used_bytes, use.total_bytes, use.busy_seconds)
