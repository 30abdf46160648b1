"""Runs forward passes on a backend directly, with no scheduler."""

import numpy as np

from tokenmill.arrays import type_name
from tokenmill.backends.cpu.program import CpuProgram
from tokenmill.backends.ops import Linear
from tokenmill.backends.step import Chunk, Sampling, StateBlocks
from tokenmill.checkpoint import open_checkpoint, read_model_spec
from tokenmill.kv.layout import CacheConfig
from tokenmill.models.decoder import Decoder
from tokenmill.sizing.limits import Limits
from tokenmill.stored import Stored

# transformers keeps keys and values in float32, and we in float16.
TOLERANCE = 0.02


def run_forward(backend, forward, tokens, chunk_size=None, whole=True, cache=None):
    """The logits at every position, over blocks in a scrambled order.

    A `whole` chunk scores its own tokens, so their ids must lie within the output's width.
    """
    cache = cache or CacheConfig()
    num_blocks = cache.max_blocks(len(tokens)) + 3
    blocks = np.random.default_rng(0).permutation(num_blocks).tolist()
    state_blocks = [blocks.pop() for _ in range(cache.state.num_state_blocks if cache.state else 0)]
    size = chunk_size or len(tokens)
    program = backend.compile(forward, Limits(len(tokens), 1, size, size, num_blocks, cache=cache))
    rows = []
    for start in range(0, len(tokens), size):
        end = min(start + size, len(tokens))
        pieces = [(start, end)] if whole else [(at, at + 1) for at in range(start, end)]
        step = [Chunk(0, tokens[:b], b, a, b, b - a, blocks, Sampling(temperature=0)) for a, b in pieces]
        if state_blocks:
            [chunk] = step
            chunk.state = StateBlocks(read=state_blocks if start else [], write=state_blocks)
        program.run(step)
        rows.append(program.logits())
        # A program's first six steps of a few tokens read its weights in every way, and must give the same bits.
        if isinstance(program, CpuProgram) and not start and size <= 6:
            ways = {program._native.reading.name}
            for _ in range(5):
                program.run(step)
                ways.add(program._native.reading.name)
                assert np.array_equal(program.logits(), rows[0], equal_nan=True)
            assert size > 2 or ways == {"ahead", "streams", "near"}
    return np.concatenate(rows)


def model_logits(backend, folder, tokens, chunk_size=None):
    architecture = read_model_spec(checkpoint := open_checkpoint(folder)).for_context(len(tokens))
    cache = CacheConfig.of(architecture.cache_specs, len(tokens), use_windows=False)
    return run_forward(backend, Decoder(architecture, checkpoint.weights(), backend), tokens, chunk_size, cache=cache)


def assert_logits(actual, expected, model):
    """Where two experts all but tie, rounding may choose the other, which changes that token's logits."""
    worst = np.abs(actual - expected).max(axis=1)
    ties = 2 * bool(read_model_spec(open_checkpoint(model)).moes)
    assert (~(worst <= TOLERANCE)).sum() <= ties, worst


def linear(parts, biases=()):
    def stored(part):
        return Stored("", *part.shape, type_name(part), lambda rows: part[rows])

    return Linear([part if isinstance(part, Stored) else stored(part) for part in parts], list(biases))


def random_tokens(count, seed=0, vocabulary=300):
    return np.random.default_rng(seed).integers(3, vocabulary, count).tolist()


def logits_of_prompts(backend, path, num_tokens=24):
    """Of several prompts. A tiny random model can blow one prompt's rounding error up twofold."""
    return np.concatenate([model_logits(backend, path, random_tokens(num_tokens, seed)) for seed in range(8)])
