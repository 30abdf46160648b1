"""A language model as the frontend sees it. `prepare_model` makes one, and the server or `LLM` is handed it."""

import logging
import random
from dataclasses import dataclass

from tokenmill.checkpoint.defaults import Defaults
from tokenmill.frontend.grammar_checker import GrammarChecker
from tokenmill.frontend.vision_support import VisionSupport
from tokenmill.kv.disk_folder import DiskFolder
from tokenmill.models.spec import ModelSpec
from tokenmill.settings import EngineSettings
from tokenmill.sizing.host import Allowance
from tokenmill.sizing.memory import MemoryPlan, format_bytes
from tokenmill.text.prompts import PromptEncoder
from tokenmill.text.template import ChatTemplate
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.worker.config import EngineConfig

log = logging.getLogger(__name__)

# Besides the longest, start-up says how many conversations of this length fit.
_SHORT_CONVERSATION_TOKENS = 2048


@dataclass(frozen=True)
class ServedModel:
    settings: EngineSettings
    """With the platform's defaults filled in."""
    engine_config: EngineConfig
    plan: MemoryPlan
    threads: Allowance

    model_spec: ModelSpec
    commit: str | None
    checkpoint_quantization: str | None
    weight_bytes: int
    """Of the whole target model, however it is divided among ranks."""
    weight_notices: list[str]

    tokenizer: Tokenizer
    template: ChatTemplate
    encoder: PromptEncoder
    defaults: Defaults
    seeds: random.Random
    """For requests that have no seed."""
    grammar_checker: GrammarChecker

    vision_support: VisionSupport
    disk_folder: DiskFolder | None

    @property
    def max_model_len(self) -> int:
        return self.plan.limits.max_model_len

    @property
    def vocab_size(self) -> int:
        return self.model_spec.vocab_size

    def log_startup(self) -> None:
        for line in self.describe():
            log.info("%s", line)
        if not self.settings.max_model_len and self.max_model_len != self.model_spec.max_model_len:
            log.warning(
                "The model supports %s tokens of context, but the KV cache holds %s, so that is the limit. "
                "Raise it with --kv-cache-memory-bytes or more memory.",
                f"{self.model_spec.max_model_len:,}",
                f"{self.max_model_len:,}",
            )

    def describe(self) -> list[str]:
        """What is known before the weights load."""
        settings = self.settings
        lines = [
            f"Model: {settings.model}, {self._describe_weights()}, {self.max_model_len:,} tokens of context",
            *self._describe_changes(),
            *self.model_spec.describe_context(),
            *self.weight_notices,
            *self.engine_config.platform.describe(self._describe_threads()),
            *self._describe_ranks(),
            *self._describe_memory(),
            *self.template.describe(),
            *self.vision_support.describe(),
        ]
        if settings.draft_model:
            lines.append(f"Drafts: {settings.draft_model}, included in the memory above")
        if self.disk_folder:
            lines.append(f"Disk cache: up to {format_bytes(settings.kv_disk_bytes)} in {self.disk_folder.path}")
        return lines

    def describe_loaded(self, num_blocks: int) -> list[str]:
        """What is known only once the engine has allocated its KV cache."""
        if not self.engine_config.platform.profiles_memory:
            return []
        kv_bytes = self.plan.kv // self.plan.limits.blocks * num_blocks
        return [f"Conversations that fit in {format_bytes(kv_bytes)} of KV cache: {self._describe_fit(num_blocks)}"]

    def _describe_weights(self) -> str:
        if not self.engine_config.platform.has_weights:
            return "simulated, with no weights"
        quantization = f"quantization {self.engine_config.model.form}"
        if self.checkpoint_quantization:
            return f"{self.checkpoint_quantization}, {quantization}"
        return quantization

    def _describe_changes(self) -> list[str]:
        lines = []
        if self.settings.has_random_weights:
            lines.append("Weights: RANDOM, by --load-format dummy. Speed and memory are real, and replies are noise")
        if self.settings.hf_overrides:
            lines.append(f"Config: changed by --hf-overrides {self.settings.hf_overrides}")
        return lines

    def _describe_threads(self) -> str:
        line = f"Threads: {self.threads.amount} ({self.threads.reason})"
        if not self.engine_config.parallel:
            return line
        if self.settings.threads:
            return f"{line} for each rank"
        return f"{line}, shared among a machine's ranks"

    def _describe_ranks(self) -> list[str]:
        parallel = self.engine_config.parallel
        if not parallel:
            return []
        where = "on Ray" if parallel.on_ray else "on this machine"
        weights = ", ".join(format_bytes(need.weights) for need in parallel.needs)
        line = f"Ranks: {len(parallel.needs)} {where}, with {parallel.split}; their weights take {weights}"
        if parallel.on_ray or self.engine_config.platform.is_gpu:
            line += "; the memory below is the fullest one's"
        return [line]

    def _describe_memory(self) -> list[str]:
        plan = self.plan
        weights = f"weights {format_bytes(plan.weights)}"
        budget = f"out of {format_bytes(plan.budget.amount)} ({plan.budget.reason})"
        if self.engine_config.platform.profiles_memory:
            return [f"Memory: {weights}, the rest to be measured, {budget}"]
        return [
            f"Memory: {weights}, KV cache {format_bytes(plan.kv)}, overhead {format_bytes(plan.overhead)}, {budget}",
            f"Conversations that fit: {self._describe_fit(plan.limits.blocks)}",
        ]

    def _describe_fit(self, num_blocks: int) -> str:
        limits = self.plan.limits
        lengths = [self.max_model_len]
        if self.max_model_len > _SHORT_CONVERSATION_TOKENS:
            lengths.append(_SHORT_CONVERSATION_TOKENS)
        counts = [f"{num_blocks // limits.cache.max_blocks(length):,} of {length:,} tokens" for length in lengths]
        return f"{' or '.join(counts)}; up to {limits.max_seqs:,} run at once"
