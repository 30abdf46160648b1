"""Settles everything that can be settled before weights are read."""

from importlib.metadata import version

from tokenmill.backends.cpu import choose_instruction_set
from tokenmill.checkpoint.defaults import read_defaults
from tokenmill.checkpoint.source import Source
from tokenmill.checkpoint.weights import Weights
from tokenmill.engine.messages import Spec
from tokenmill.engine.script import read_simulation
from tokenmill.models.decoder import stores_one_table
from tokenmill.models.families import read_architecture
from tokenmill.settings import EngineSettings
from tokenmill.sizing.host import Allowance, free_memory, usable_threads
from tokenmill.sizing.memory import MemoryPlan, format_bytes, plan_memory, weight_bytes
from tokenmill.text.prompts import PromptEncoder
from tokenmill.text.template import ChatTemplate
from tokenmill.text.tokenizer import Tokenizer

_DEFAULT_MAX_TOKENS = 2048


class Setup:
    """A model's text side, its memory plan, and the spec from which its engine starts."""

    def __init__(self, settings: EngineSettings) -> None:
        self.settings = settings
        instruction_set = choose_instruction_set(settings.instruction_set)
        self._threads = Allowance(settings.threads, "set by --threads") if settings.threads else usable_threads()
        source = Source(settings.model, settings.revision)
        self._architecture = read_architecture(source.folder)
        self.vocabulary = self._architecture.shape.vocabulary
        self.tokenizer = Tokenizer(source.folder)
        template = ChatTemplate(source.folder, self.tokenizer, settings.chat_template)
        self.defaults = read_defaults(source.folder, self.tokenizer.eos_id, self.vocabulary)
        self.default_max_tokens = settings.default_max_tokens or self.defaults.max_tokens or _DEFAULT_MAX_TOKENS

        # Planned from the config first, so that a model which cannot fit is refused before it downloads.
        self.plan = self._plan(stored_bytes=2, tied=self._architecture.tied)
        simulation = None
        if settings.simulate:
            simulation = read_simulation(settings, self.tokenizer, self.vocabulary, self.defaults.end_tokens)
        else:
            source.fetch_weights()
            weights = Weights(source.folder)
            self.plan = self._plan(weights.stored_bytes, stores_one_table(weights))

        self.context = self.plan.limits.max_model_len
        self.encoder = PromptEncoder(self.tokenizer, template, self.vocabulary, self.context)
        kernels = "simulated" if simulation else f"{settings.quantization}-{instruction_set}"
        self.spec = Spec(
            folder=str(source.folder),
            quantization=settings.quantization,
            threads=self._threads.amount,
            instruction_set=instruction_set,
            fingerprint=f"tokenmill-{version('tokenmill')}-{kernels}",
            limits=self.plan.limits,
            prefix_caching=settings.enable_prefix_caching,
            simulation=simulation,
        )

    def _plan(self, stored_bytes: int, tied: bool) -> MemoryPlan:
        shape, settings = self._architecture.shape, self.settings
        weights = 0 if settings.simulate else weight_bytes(shape, settings.quantization, stored_bytes, tied)
        return plan_memory(shape, self._architecture.context, weights, settings, free_memory(), self._threads.amount)

    @property
    def context_warning(self) -> str | None:
        if self.settings.max_model_len or self.context == self._architecture.context:
            return None
        return (
            f"The model supports {self._architecture.context:,} tokens of context, but the KV cache holds "
            f"{self.context:,}, so that is the limit. Raise it with --kv-cache-memory-bytes or more memory."
        )

    def describe(self) -> list[str]:
        plan, settings = self.plan, self.settings
        weights = "simulated, with no weights" if settings.simulate else f"quantization {settings.quantization}"
        lengths = sorted({self.context, min(self.context, 2048)}, reverse=True)
        fits = " or ".join(f"{plan.kv_tokens // length:,} of {length:,} tokens" for length in lengths)
        return [
            f"Model: {settings.model}, {weights}, {self.context:,} tokens of context",
            f"Threads: {self._threads.amount} ({self._threads.reason}), running {self.spec.instruction_set} kernels",
            f"Memory: weights {format_bytes(plan.weights)}, KV cache {format_bytes(plan.kv)}, overhead "
            f"{format_bytes(plan.overhead)}, out of {format_bytes(plan.budget.amount)} ({plan.budget.reason})",
            f"Conversations that fit: {fits}; up to {plan.limits.max_seqs:,} run at once",
        ]
