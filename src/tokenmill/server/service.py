"""What all requests to a language model share."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tokenmill.errors import InvalidRequestError
from tokenmill.frontend.engine_client import EngineClient
from tokenmill.frontend.served_model import ServedModel
from tokenmill.frontend.supervisor import Supervisor
from tokenmill.ipc.process import ChildProcess
from tokenmill.kv.spec import BLOCK_SIZE
from tokenmill.params import Conversation, Prompt
from tokenmill.pipelines.client import PipelineClient
from tokenmill.protocol.ollama.models import ModelFacts
from tokenmill.protocol.request import ImageSupport
from tokenmill.protocol.response_store import ResponseStore
from tokenmill.server.admission import RequestAdmission
from tokenmill.server.base import BaseService, Result
from tokenmill.server.history import History
from tokenmill.settings import ServerSettings
from tokenmill.sizing.anatomy import Anatomy
from tokenmill.telemetry.metrics import Metrics
from tokenmill.telemetry.profile import write_trace
from tokenmill.telemetry.progress import Progress
from tokenmill.text.messages import check_messages
from tokenmill.text.pictures import Picture

if TYPE_CHECKING:
    from tokenmill.server.multimodal import MultimodalProcessor

log = logging.getLogger(__name__)


class GenerationService(BaseService):
    task = "generate"
    metrics: Metrics
    engine: EngineClient

    def __init__(self, settings: ServerSettings, model: ServedModel, names: list[str]) -> None:
        self.model = model
        self.engine_settings = model.settings
        self.context = model.max_model_len
        self.commit = model.commit
        self.metrics = _create_metrics(settings, model, names[0])
        self.engine = EngineClient(model.engine_config, model.tokenizer, settings.stall_timeout, self.metrics)
        admission = RequestAdmission(settings.max_num_queued_reqs, model.plan.requests)
        vision = model.vision_support.vision
        super().__init__(settings, names, admission, reads_media=bool(vision))
        self.history = History()
        store_bytes = settings.response_store_bytes if settings.store_responses else 0
        self.responses = ResponseStore(store_bytes, settings.response_ttl)
        self.image_support = ImageSupport.ALL if vision else ImageSupport.NONE
        if model.vision_support.refusal:
            # A user's image is read, so that `pictures_in` can say why it is refused.
            self.image_support = ImageSupport.USERS
        self.multimodal = self._create_multimodal() if vision else None
        self._grammar_threads = ThreadPoolExecutor(2, "grammar")

    def _create_multimodal(self) -> "MultimodalProcessor":
        # It needs the media extra.
        from tokenmill.server.multimodal import MultimodalProcessor, encoder_config

        encoder = PipelineClient(encoder_config(self.model), self.settings.stall_timeout, self.metrics)
        return MultimodalProcessor(self, self.model, encoder)

    @property
    def workers(self) -> list[Supervisor]:
        return [self.engine, self.multimodal.encoder] if self.multimodal else [self.engine]

    async def start(self, on_progress: Progress, process: ChildProcess) -> None:
        """One after the other, since the engine times its first steps."""
        self.responses.sweep_periodically()
        await self.engine.start(on_progress, process)
        if self.multimodal:
            await self.multimodal.encoder.start()

    def model_facts(self, name: str) -> ModelFacts:
        model = self.model
        return replace(
            super().model_facts(name),
            thinks=model.template.dialect.thought is not None,
            sees=self.multimodal is not None,
            family=model.model_spec.family,
            num_parameters=Anatomy.of(model.model_spec).num_parameters,
            quantization=str(model.engine_config.model.form),
            weight_bytes=model.weight_bytes,
            is_on_gpu=model.engine_config.platform.is_gpu,
        )

    def pictures_in(self, prompt: Prompt) -> list[Picture]:
        found: list[Picture] = []
        refusal = self.model.vision_support.refusal
        if (self.multimodal or refusal) and isinstance(prompt, Conversation):
            check_messages(prompt.messages, found)
        if found and refusal:
            raise InvalidRequestError(f"images are refused, as {refusal}", found[0].field, "unsupported_parameter")
        return found

    def metrics_text(self) -> bytes:
        load = self.engine.load()
        num_encoding = sum(self.multimodal.encoder.load()) if self.multimodal else 0
        return self.metrics.render(load.num_running, load.num_waiting + num_encoding, load.num_used_blocks)

    def resolved_settings(self) -> dict[str, Any]:
        config = self.model.engine_config
        return {"threads": config.threads, **config.platform.resolved_settings(self.engine.ready.kernel_check)}

    def describe_ready(self) -> list[str]:
        lines = self.model.describe_loaded(self.engine.ready.blocks)
        if self.multimodal:
            lines.append(f"Images: encoded with {self.multimodal.encoder.ready.device}")
        return lines

    async def report(self) -> None:
        if not self.settings.profile:
            return
        profile = await self.engine.profile()
        if profile is None:
            log.error("The profile was lost with the engine.")
            return
        for line in profile.table().splitlines():
            log.info("%s", line)
        write_trace(self.settings.profile_trace, profile.chrome_trace())
        log.info("The trace is in %s; open it in Perfetto or chrome://tracing.", self.settings.profile_trace)

    async def compile(self, work: Callable[[], Result]) -> Result:
        """Runs work that builds a grammar, which can be slow however short the request."""
        return await asyncio.get_running_loop().run_in_executor(self._grammar_threads, work)

    def close(self) -> None:
        self._grammar_threads.shutdown(wait=False, cancel_futures=True)
        self.model.grammar_checker.close()
        super().close()


def _create_metrics(settings: ServerSettings, model: ServedModel, name: str) -> Metrics:
    num_blocks = model.plan.limits.blocks
    cache_config = {
        "block_size": str(BLOCK_SIZE),
        "num_gpu_blocks": str(num_blocks),
        "cache_dtype": model.engine_config.platform.kv_dtype,
        "enable_prefix_caching": str(model.settings.enable_prefix_caching),
    }
    metrics = Metrics(name, model.max_model_len, num_blocks, cache_config, settings.role == "decode")
    metrics.simulated.set(model.settings.simulate)
    return metrics
