"""How far a quantized model's predictions are from the unquantized model's."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from tokenmill.arrays import Array
from tokenmill.backends.cpu import choose_instruction_set
from tokenmill.backends.step import Chunk, Sampling
from tokenmill.checkpoint import read_model_spec
from tokenmill.checkpoint.source import Source
from tokenmill.errors import CheckpointError, SettingsError
from tokenmill.frontend.calibration import with_calibration
from tokenmill.kv.layout import CacheConfig, StateBlocks
from tokenmill.kv.spec import blocks_for
from tokenmill.lab.corpus import default_text, read_text
from tokenmill.settings import KvDtype, QualitySettings
from tokenmill.sizing.host import free_memory, usable_threads
from tokenmill.sizing.limits import Limits
from tokenmill.sizing.memory import format_bytes
from tokenmill.sizing.model_bytes import calibration_bytes, kv_bytes_per_token
from tokenmill.telemetry.progress import progress_bar
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.worker.model_config import ModelConfig
from tokenmill.worker.platforms.cpu import check_cpu_precisions
from tokenmill.worker.platforms.cpu_loading import load, measure

_STEP_TOKENS = 64
# Characters to tokenize for each token wanted, so that a huge file is not read whole. Prose has about 4.
_CHARACTERS_A_TOKEN = 64


@dataclass(frozen=True)
class QuantizationQuality:
    """KL divergence is in nats, from the unquantized model's distribution to the quantized one's."""

    quantization: str
    chunks: int
    tokens: int
    kl_mean: float
    kl_mean_error: float
    kl_median: float
    kl_p99: float
    kl_p999: float
    kl_max: float
    same_top_token: float
    perplexity: float
    unquantized_perplexity: float
    weight_bytes: int
    unquantized_weight_bytes: int


def _chunks(settings: QualitySettings, tokenizer: Tokenizer) -> list[list[int]]:
    size = settings.context
    characters = _CHARACTERS_A_TOKEN * size * settings.chunks
    if settings.text:
        text = read_text(settings.text, characters)
    else:
        text = default_text()
    tokens = tokenizer.encode(text, add_special_tokens=True)
    start = tokenizer.encode("", add_special_tokens=True)[:1]
    if len(tokens) < size:
        raise SettingsError(f"The text has {len(tokens):,} tokens, fewer than one --context of {size:,}.")
    starts = range(0, len(tokens) - size + 1, size)[: settings.chunks]
    # A model that expects a first token gets it in every chunk.
    return [start + tokens[at + len(start) : at + size] for at in starts]


class Scorer:
    """A loaded model that predicts one text at a time."""

    def __init__(self, model: ModelConfig, settings: QualitySettings, kv_dtype: KvDtype = "float16") -> None:
        cache_specs = read_model_spec(model.open()).cache_specs
        cache = CacheConfig.of(cache_specs, settings.context, kv_dtype, use_windows=False)
        self._limits = Limits(
            max_model_len=settings.context,
            max_seqs=1,
            max_step_tokens=_STEP_TOKENS,
            max_logit_rows=_STEP_TOKENS,
            blocks=cache.max_blocks(settings.context),
            cache=cache,
        )
        threads = settings.threads or usable_threads().amount
        instruction_set = choose_instruction_set(settings.instruction_set)
        with progress_bar("Loading weights") as show:
            loaded = load(model, self._limits, threads, instruction_set, kv_dtype, show)
        self._program = loaded.program
        self.weight_bytes = loaded.weight_bytes

    def log_probabilities(self, tokens: list[int], first: int) -> Iterator[tuple[Array, list[int]]]:
        """Predictions and the tokens that they predict, from position `first` on."""
        blocks = list(range(blocks_for(len(tokens))))
        # The rest hold any recurrent state.
        state_blocks = list(range(len(blocks), self._limits.blocks))
        for start in range(0, len(tokens) - 1, _STEP_TOKENS):
            end = min(start + _STEP_TOKENS, len(tokens) - 1)
            rows = max(0, end - max(start, first))
            chunk = Chunk(
                request_id=0,
                tokens=tokens,
                prompt_length=len(tokens),
                start=start,
                end=end,
                logit_rows=rows,
                blocks=blocks,
                sampling=Sampling(),
            )
            if state_blocks:
                chunk.state = StateBlocks(read=state_blocks if start else [], write=state_blocks)
            draws = self._program.run([chunk])
            if any(token < 0 for token, _, _ in draws):
                raise CheckpointError("The model gives logits that are not finite numbers.")
            if rows:
                logits = self._program.logits().astype(np.float64)
                logits -= logits.max(axis=1, keepdims=True)
                yield logits - np.log(np.exp(logits).sum(axis=1, keepdims=True)), tokens[end - rows + 1 : end + 1]


def measure_quality(settings: QualitySettings) -> QuantizationQuality:
    check_cpu_precisions(settings)
    instruction_set = choose_instruction_set(settings.instruction_set)
    source = Source(settings.model, settings.revision)
    checkpoint = source.checkpoint
    architecture = read_model_spec(checkpoint)
    if settings.context > architecture.max_model_len:
        raise SettingsError(
            f"--context is {settings.context:,}, but the model supports {architecture.max_model_len:,}."
        )
    tokenizer = Tokenizer(checkpoint)
    chunks = _chunks(settings, tokenizer)
    source.fetch_weights()

    chosen = ModelConfig.of(source, settings.precision(bool(checkpoint.quantization)))
    chosen = replace(chosen, patterns=settings.patterns)
    if settings.calibrate:
        chosen = with_calibration(chosen, architecture, tokenizer)
    models = [ModelConfig.of(source, "exact"), chosen]
    sizes = [measure(model, checkpoint, architecture, instruction_set).num_bytes for model in models]
    kv_bytes = settings.context * kv_bytes_per_token(architecture)
    needed = sum(sizes) + 2 * kv_bytes + 48 * _STEP_TOKENS * architecture.vocab_size
    if chosen.calibration:
        needed += calibration_bytes(architecture, sum(map(len, chosen.calibration)))
    free = free_memory()
    if needed > free.amount:
        raise SettingsError(
            f"Holding both models needs {format_bytes(needed)}, but {format_bytes(free.amount)} is {free.reason}."
        )

    scorers = [Scorer(models[0], settings), Scorer(models[1], settings, settings.kv_dtype)]
    columns = []
    with progress_bar("Scoring", len(chunks)) as show:
        for done, tokens in enumerate(chunks, 1):
            # The half of a chunk that has the other as context.
            predictions = [scorer.log_probabilities(tokens, first=len(tokens) // 2) for scorer in scorers]
            for (exact, targets), (rough, _) in zip(*predictions, strict=True):
                divergence = (np.exp(exact) * (exact - rough)).sum(axis=1)
                at = (np.arange(len(targets)), targets)
                columns.append([divergence, exact.argmax(axis=1) == rough.argmax(axis=1), exact[at], rough[at]])
            show(done)
    kl, same_top, exact_scores, rough_scores = np.concatenate(columns, axis=1)
    median, p99, p999 = np.percentile(kl, [50, 99, 99.9]).tolist()
    return QuantizationQuality(
        quantization=models[1].form,
        chunks=len(chunks),
        tokens=len(kl),
        kl_mean=float(kl.mean()),
        kl_mean_error=float(kl.std() / np.sqrt(len(kl))),
        kl_median=median,
        kl_p99=p99,
        kl_p999=p999,
        kl_max=float(kl.max()),
        same_top_token=float(same_top.mean()),
        perplexity=float(np.exp(-rough_scores.mean())),
        unquantized_perplexity=float(np.exp(-exact_scores.mean())),
        weight_bytes=sizes[1],
        unquantized_weight_bytes=sizes[0],
    )
