"""Runs an embedder or a classifier on our own kernels. A batch's texts lie end to end, with no padding."""

import itertools
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from tokenmill.arrays import Array
from tokenmill.backends.cpu import CpuBackend
from tokenmill.backends.step import Chunk, Sampling, Step
from tokenmill.checkpoint import Checkpoint, open_checkpoint, packed
from tokenmill.errors import CheckpointError
from tokenmill.kv.layout import CacheConfig
from tokenmill.kv.spec import RecurrentStateSpec, blocks_for
from tokenmill.models.pooled import LoadedPooled, Pooled, read_pooled
from tokenmill.models.spec import ModelSpec
from tokenmill.pipelines.messages import PipelineConfig, PipelineReady, TextInput, Tick
from tokenmill.sizing.limits import Limits
from tokenmill.telemetry.progress import Progress
from tokenmill.worker.platforms.base import WeightSize
from tokenmill.worker.platforms.cpu_loading import region_for

_UNUSED = Sampling()


class _Stage(Protocol):
    def run(self, step: Step, passed: NDArray[np.float32] | None = None) -> object: ...


def limits_for(model: ModelSpec, context: int, tokens: int, texts: int) -> Limits:
    """Every text is computed whole in one step, so all layers use one layer's KV in turn."""
    tokens = max(tokens, context)
    states = [spec for spec in model.cache_specs if isinstance(spec, RecurrentStateSpec)]
    cache = CacheConfig.of([model.attentions[0].cache_spec, *states], context, use_windows=False)
    return Limits(
        max_model_len=context,
        max_seqs=texts,
        max_step_tokens=tokens,
        max_logit_rows=1,
        blocks=blocks_for(tokens) + texts,
        cache=cache,
    )


def compute(program: _Stage, built: LoadedPooled, width: int, texts: list[TextInput]) -> list[Array]:
    lengths = [len(text.tokens) for text in texts]
    blocks = itertools.count()
    step = [
        Chunk(
            request_id=0,
            tokens=text.tokens,
            prompt_length=length,
            start=0,
            end=length,
            logit_rows=0,
            blocks=list(itertools.islice(blocks, blocks_for(length))),
            sampling=_UNUSED,
        )
        for text, length in zip(texts, lengths, strict=True)
    ]
    passed = np.empty((2, sum(lengths), width), np.float32)
    if built.embeddings:
        tokens = [token for text in texts for token in text.tokens]
        built.embeddings(tokens, lengths, [text.second for text in texts], passed[0])
    program.run(step, passed)
    starts = [0, *itertools.accumulate(lengths)]
    return [
        built.pooler(passed[0, start : start + _unpadded(text.tokens, built.padding)])
        for start, text in zip(starts, texts, strict=False)
    ]


def _unpadded(tokens: list[int], padding: int | None) -> int:
    return next((end for end in range(len(tokens), 1, -1) if tokens[end - 1] != padding), 1)


def measure(config: PipelineConfig, checkpoint: Checkpoint, model: Pooled) -> WeightSize:
    """A rehearsal of loading, which checks every tensor's name and shape but packs nothing."""
    tally = packed.Tally()
    backend = CpuBackend(
        config.model.precision, 1, config.instruction_set, patterns=config.model.patterns, memory=tally
    )
    model.build(checkpoint.weights(), backend, config.context, tally)
    backend.precisions.check_patterns()
    notices = backend.precisions.notices()
    if config.model.asks_for_int4:
        notices.append("Calibration of int4: none, as only models that generate text are calibrated")
    return WeightSize(tally.used, notices)


class PooledPipeline:
    def __init__(self, config: PipelineConfig, on_progress: Progress) -> None:
        checkpoint = open_checkpoint(Path(config.model.path))
        model = read_pooled(checkpoint, config.task)
        where = (config.threads, config.instruction_set)
        size = measure(config, checkpoint, model).num_bytes
        with region_for(config.model, checkpoint, size, *where, on_progress, " pooled") as region:
            backend = CpuBackend(config.model.precision, *where, patterns=config.model.patterns, memory=region)
            self._built = model.build(checkpoint.weights(), backend, config.context, region)
        self._region = region
        limits = limits_for(model.architecture, config.context, config.batch_cost, config.batch_items)
        self._program = backend.compile(self._built.forward, limits)
        self._width = model.architecture.hidden_size
        self.ready = PipelineReady(f"our own {config.instruction_set} kernels")
        if not np.isfinite(compute(self._program, self._built, self._width, [TextInput([0, 0], 2)])).all():
            raise CheckpointError(f"The model in {config.model.path} gives numbers that are not finite.")

    def run(self, items: list[TextInput], tick: Tick) -> list[bytes]:
        # Embeddings are read from the packed file before the program checks it.
        self._region.check()
        return [
            vector.astype(np.float32).tobytes() for vector in compute(self._program, self._built, self._width, items)
        ]
