"""Times this machine's kernels on a slice of a model's shape, with random weights, and remembers the result."""

import contextlib
import logging
import math
import statistics
import time
from dataclasses import replace

import msgspec
import numpy as np
import xxhash

from tokenmill.backends.cpu import CpuBackend, choose_instruction_set
from tokenmill.backends.step import Chunk, Sampling, Step
from tokenmill.checkpoint.dummy.forms import DeclaredForms
from tokenmill.checkpoint.dummy.weights import RandomWeights
from tokenmill.checkpoint.packed import Tally
from tokenmill.files import cache_folder, write_whole
from tokenmill.json_config import Config
from tokenmill.kv.layout import CacheConfig
from tokenmill.kv.spec import blocks_for
from tokenmill.models.decoder import Decoder
from tokenmill.models.spec import ModelSpec
from tokenmill.settings import EngineSettings
from tokenmill.sizing.anatomy import Anatomy
from tokenmill.sizing.cost import StepCost, Work
from tokenmill.sizing.cost_fit import CostFit
from tokenmill.sizing.host import describe_machine
from tokenmill.sizing.limits import Limits
from tokenmill.sizing.model_bytes import weight_bytes
from tokenmill.version import __version__

log = logging.getLogger(__name__)

# More than a processor's caches hold, so that the slice is read from memory as the whole would be.
_SLICE_BYTES = 128 << 20
# Sequences, each one's tokens, and their context.
_PROBES = (
    *((1, 1, 128), (1, 1, 2048), (2, 1, 256), (4, 1, 256), (8, 1, 256), (16, 1, 256), (8, 1, 1024), (32, 1, 256)),
    *((1, 32, 128), (1, 128, 128), (1, 256, 256), (1, 64, 2048)),
)
_LIMITS = Limits(max_model_len=2048, max_seqs=32, max_step_tokens=256, max_logit_rows=32, blocks=blocks_for(8192))
# Shared machines change speed within seconds, so every probe is repeated over at least this long.
_SECONDS = 2.5
_LEAST_ROUNDS = 3


class _Timing(msgspec.Struct):
    version: int
    cost: StepCost


class _Slice(Decoder):
    """Unlike a whole model, it skips no part of its last layer, which stands for many."""

    trims_early = False


def _probe(sequences: int, tokens: int, end: int) -> tuple[Step, Work]:
    step = []
    work = Work()
    held = blocks_for(end)
    for index in range(sequences):
        blocks = list(range(index * held, (index + 1) * held))
        step.append(
            Chunk(
                request_id=index,
                tokens=[(index + at) % 32 for at in range(end)],
                prompt_length=end,
                start=end - tokens,
                end=end,
                logit_rows=1,
                blocks=blocks,
                sampling=Sampling(),
            )
        )
        work.add(end - tokens, end, 1)
    return step, work


def _first_layers(whole: ModelSpec, settings: EngineSettings) -> ModelSpec:
    """Enough of them to fill `_SLICE_BYTES`, and to have each kind of mixer."""
    whole = replace(whole, tie_word_embeddings=True)
    num_layers = math.ceil(whole.num_layers * _SLICE_BYTES / weight_bytes(whole, settings.precision()))
    kinds = [type(layer.mixer) for layer in whole.layers]
    for kind in set(kinds):
        num_layers = max(num_layers, kinds.index(kind) + 1)
    layers = whole.layers[:num_layers]
    # The vocabulary shrinks with the depth, so that every cost shrinks alike.
    vocab_size = max(32, round(whole.vocab_size * len(layers) / whole.num_layers))
    return replace(whole, layers=layers, vocab_size=vocab_size)


def _measure(
    whole: ModelSpec, config: Config, settings: EngineSettings, threads: int, instruction_set: str
) -> StepCost:
    model = _first_layers(whole, settings)
    part = model.num_layers / whole.num_layers
    backend = CpuBackend(settings.precision(), threads, instruction_set, settings.kv_dtype)
    cache = CacheConfig.of(model.cache_specs, _LIMITS.max_model_len, settings.kv_dtype, use_windows=False)
    program = backend.compile(
        _Slice(model, RandomWeights(model, DeclaredForms(config)), backend), replace(_LIMITS, cache=cache)
    )
    # Memory that was never written is one shared page of zeros, which would be read from the cache.
    for block in range(_LIMITS.blocks):
        program.cache.write(block, np.zeros(program.cache.block_bytes, np.uint8))

    probes = [_probe(*sizes) for sizes in _PROBES]
    rounds: list[list[float]] = []
    deadline = time.monotonic() + _SECONDS
    while len(rounds) < _LEAST_ROUNDS or time.monotonic() < deadline:
        rounds.append([])
        for step, _ in probes:
            started = time.monotonic()
            program.run(step)
            rounds[-1].append((time.monotonic() - started) / part)
    medians = map(statistics.median, zip(*rounds, strict=True))
    return CostFit(zip((work for _, work in probes), medians, strict=True)).cost


def packed_bytes(model: ModelSpec, config: Config, settings: EngineSettings) -> int:
    """A dry run of loading, since a pre-quantized model has a form for each matrix."""
    tally = Tally()
    backend = CpuBackend(settings.precision(), 1, choose_instruction_set("auto"), memory=tally)
    Decoder(model, RandomWeights(model, DeclaredForms(config)), backend)
    return tally.used


def step_cost(architecture: ModelSpec, settings: EngineSettings, threads: int, again: bool, config: Config) -> StepCost:
    instruction_set = choose_instruction_set("auto")
    facts = __version__, describe_machine(), instruction_set, threads, settings.precision(), settings.kv_dtype
    key = xxhash.xxh3_64_hexdigest(
        repr((facts, Anatomy.of(architecture), config.values.get("quantization_config"))).encode()
    )
    path = cache_folder() / "timings" / f"{key}.json"
    with contextlib.suppress(OSError, ValueError):
        if not again:
            kept = msgspec.json.decode(path.read_bytes(), type=_Timing)
            if kept.version == 1:
                return kept.cost
    log.info("Timing this machine's %s kernels on the model's shape, once.", settings.precision())
    cost = _measure(architecture, config, settings, threads, instruction_set)
    try:
        write_whole(path, msgspec.json.encode(_Timing(1, cost)))
    except OSError as error:
        log.warning("Cannot keep the timing in %s (%s), so it will be taken again.", path.parent, error.strerror)
    return cost
