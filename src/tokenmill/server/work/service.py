"""What all requests to a pipeline share, and the path that each takes through it."""

import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

from tokenmill.pipelines.client import PipelineCall, PipelineClient
from tokenmill.pipelines.messages import Item, TextInput
from tokenmill.pipelines.setup import PipelineSetup
from tokenmill.protocol import form
from tokenmill.protocol.body import Body
from tokenmill.protocol.metering import Tokens
from tokenmill.protocol.ollama.requests import Conversion
from tokenmill.protocol.request import renaming
from tokenmill.server.admission import Account, Claim, RequestAdmission
from tokenmill.server.base import BaseService, Result
from tokenmill.server.exchange import Exchange, deadline
from tokenmill.telemetry.progress import Progress
from tokenmill.telemetry.serving import ServerMetrics
from tokenmill.telemetry.stages import Stage, Stages
from tokenmill.telemetry.tracing import request_attributes, span_name


class PipelineService(BaseService):
    engine: PipelineClient

    def __init__(self, setup: PipelineSetup) -> None:
        settings = setup.settings
        self.setup = setup
        self.task = setup.task
        self.context = setup.config.context or None
        self.commit = setup.commit
        self.engine_settings = settings
        self.metrics = ServerMetrics(settings.names[0])
        self.engine = PipelineClient(setup.config, settings.stall_timeout, self.metrics)
        admission = RequestAdmission(settings.max_num_queued_reqs, setup.requests)
        super().__init__(settings, settings.names, admission, reads_media=self.task == "transcribe")

    def metrics_text(self) -> bytes:
        return self.metrics.text(*self.engine.load())

    def resolved_settings(self) -> dict[str, Any]:
        config = self.setup.config
        resolved: dict[str, Any] = {"threads": config.threads}
        if config.instruction_set:
            resolved["instruction_set"] = config.instruction_set
        return resolved

    def describe_ready(self) -> list[str]:
        return [f"Running with {self.engine.ready.device}"]


class WorkRequest:
    """One request or job. It holds a place in the queue, and its stages are timed apart."""

    def __init__(self, service: PipelineService, exchange: Exchange) -> None:
        self.service = service
        self.exchange = exchange
        self.settings = service.settings
        self.stages = Stages()
        self.claim = Claim(service.admission, exchange.tenant)
        self.claim.account = Account(batch=False, tenant=exchange.tenant, user=exchange.caller)
        self.ignored: list[str] = []
        self.convert: Callable[[Body], Conversion] | None = None
        """For a request in Ollama's API."""
        self._conversion: Conversion | None = None
        self.size = 0
        """Of its body."""

    async def read(self, read: Callable[[Body], Result], is_form: bool = False) -> Result:
        """Parses the body, and reports the fields that `read` leaves."""
        data = await self.exchange.read(self.claim)
        self.size = len(data)
        kind = self.exchange.request.headers.get("Content-Type", "")
        self.hold(self.size)

        def parse() -> tuple[Result, list[str]]:
            body = Body(form.fields(data, kind)) if is_form else Body.parse(data)
            ignored: list[str] = []
            field_names: dict[str, str] = {}
            if self.convert:
                self._conversion = self.convert(body)
                body = Body(self._conversion.take_fields())
                ignored = self._conversion.ignored
                field_names = self._conversion.field_names
            self.service.check_model(body.optional("model", str))
            with renaming(field_names):
                return read(body), ignored + body.unread()

        request, self.ignored = await self.compute("preprocess", self.size, parse)
        self.exchange.report_ignored(self.ignored)
        return request

    def hold(self, size: int) -> None:
        self.claim.check_size(size)
        self.claim.resize(size, 1)

    async def compute(self, stage: Stage, size: int, work: Callable[[], Result]) -> Result:
        """Waiting for a thread counts as queueing."""

        def timed() -> Result:
            with self.stages.timing(stage):
                return work()

        began = time.monotonic()
        before = self.stages.seconds[stage]
        result = await self.service.compute(size, timed)
        self.stages.seconds["queue"] += max(0, time.monotonic() - began - (self.stages.seconds[stage] - before))
        return result

    async def run(
        self, items: Sequence[Item], stage: Stage = "model", on_progress: Progress = lambda _: None
    ) -> list[Any]:
        return await self.service.engine.run(items, self.claim.account, self.stages, stage, on_progress, self._queued)

    def _queued(self, call: PipelineCall) -> None:
        """It may lose its place in a full queue only until the model has begun on it."""
        if isinstance(call.items[0], TextInput):
            self.exchange.count_tokens = lambda: Tokens(prompt=sum(text.cost for text in call.items[: call.taken]))
        if not self.stages.seconds["model"]:
            self.claim.is_waiting = call.is_waiting
            self.claim.give_way = partial(self.service.engine.end, call)

    def count(self, inputs: int, tokens: int = 0, audio_seconds: float = 0, images: int = 0) -> None:
        """Once the work has succeeded."""
        metrics = self.service.metrics
        record = self.exchange.record
        self.service.engine.metrics.answered(self.stages, inputs, audio_seconds, images)
        metrics.prompt_tokens.inc(tokens)
        metrics.total.observe(time.monotonic() - record.arrived)
        metrics.queue.observe(self.stages.seconds["queue"])
        units = {"inputs": inputs, "input_tokens": tokens, "audio_seconds": round(audio_seconds, 3), "images": images}
        record.details |= {name: value for name, value in units.items() if value}

    async def send(self, data: bytes, content_type: str = "application/json") -> None:
        if self._conversion:
            data = self._conversion.embedding_reply(data)
        self.exchange.response.headers["Server-Timing"] = self.stages.header()
        await self.exchange.send(data, content_type)


async def answer(
    handler: Callable[[WorkRequest], Awaitable[None]], service: PipelineService, exchange: Exchange
) -> None:
    service.check_ready()
    work = WorkRequest(service, exchange)
    error = None
    try:
        with work.claim:
            async with deadline(service.settings.request_timeout, exchange.record.arrived):
                await handler(work)
    except BaseException as raised:
        error = getattr(raised, "code", None) or type(raised).__name__
        raise
    finally:
        record = exchange.record
        name = service.names[0]
        record.details |= {"model": name, **work.stages.details()}
        tracing = service.tracing
        if tracing:
            span = tracing.start(span_name(record.route, name), exchange.request.headers, record.arrived, "SERVER")
            own = {f"tokenmill.{key}": value for key, value in record.details.items() if isinstance(value, int | float)}
            tracing.end(span, time.monotonic(), {**request_attributes(record.route, name, exchange.id), **own}, error)
