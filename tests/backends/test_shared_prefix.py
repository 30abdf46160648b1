"""Sequences whose contexts begin with the same blocks attend together."""

import numpy as np
import pytest
from support.attention import self_attention
from support.composed import ROPE, VOCAB_SIZE, attention_layer, tokens_of
from support.instruction_sets import INSTRUCTION_SETS
from support.products import normal
from support.programs import linear

from tokenmill.backends.cpu import CpuBackend
from tokenmill.backends.step import Chunk, Sampling
from tokenmill.kv.spec import BLOCK_SIZE, FullAttentionSpec
from tokenmill.sizing.limits import Limits

pytestmark = pytest.mark.parametrize("isa", INSTRUCTION_SETS)

SPAN = 256
NUM_BLOCKS = 600


class Sequences:
    """One attention layer, and the prefilled contexts of sequences that fork from each other."""

    def __init__(self, isa, threads=1, kv_dtype="float16", window=None):
        backend = CpuBackend("none", threads, isa, kv_dtype)
        layer = attention_layer(0, 6, 2, 16, window=window, sinks=normal(6))
        table = backend.matrix(linear([normal(VOCAB_SIZE, layer.qkv_width)]))

        def forward(ops):
            return ops.select_logit_rows(self_attention(ops, ops.embed(table), ROPE, layer))

        self.program = backend.compile(forward, Limits(1400, 64, 1400, 200, NUM_BLOCKS))
        self._free = np.random.default_rng(0).permutation(NUM_BLOCKS).tolist()

    def add(self, length, parent=None, shared=0, new=1):
        """The next chunk of a sequence, whose first `shared` tokens are in its parent's blocks."""
        tokens = parent.tokens[:shared] if parent else []
        blocks = parent.blocks[: shared // BLOCK_SIZE] if parent else []
        end = length + new
        tokens += tokens_of(end - shared, seed=len(self._free))
        while len(blocks) * BLOCK_SIZE < end:
            blocks.append(self._free.pop())
        sampling = Sampling(temperature=0)
        if length > shared:
            self.program.run([Chunk(0, tokens, end, shared, length, 1, blocks, sampling)])
        return Chunk(0, tokens, end, length, end, new, blocks, sampling)

    def run(self, chunks):
        self.program.run(chunks)
        return self.program.logits()


@pytest.mark.parametrize("threads", [1, 2, 16])
@pytest.mark.parametrize(("kv_dtype", "window"), [("float16", None), ("float16", 530), ("int8", None)])
def test_sharing_a_prefix_changes_no_bit(isa, threads, kv_dtype, window):
    sequences = Sequences(isa, threads, kv_dtype, window)
    root = sequences.add(800)
    branch = sequences.add(1100, root, shared=304, new=3)
    chunks = [
        sequences.add(790, root, shared=784, new=5),
        branch,
        sequences.add(300),
        root,
        sequences.add(1030, branch, shared=1024),
        # One crosses the end of a span, and one starts there.
        sequences.add(510, root, shared=496, new=4),
        sequences.add(512, root, shared=512),
        # Too long to join the others.
        sequences.add(768, root, shared=768, new=40),
        # More tokens than one item holds.
        *(sequences.add(768 + index, root, shared=768, new=7) for index in range(5)),
    ]
    alone = np.concatenate([sequences.run([chunk]) for chunk in chunks])
    assert np.isfinite(alone).all()
    assert np.array_equal(sequences.run(chunks), alone)


def test_a_span_is_shared_only_if_all_its_blocks_are(isa):
    sequences = Sequences(isa)
    first, second = sequences.add(600), sequences.add(600)
    second.blocks[:32] = [*first.blocks[:5], second.blocks[5], *first.blocks[6:32]]
    alone = np.concatenate([sequences.run([first]), sequences.run([second])])
    assert np.array_equal(sequences.run([first, second]), alone)


@pytest.mark.parametrize("threads", [1, 2])
def test_shared_spans_are_read_once(isa, threads):
    sequences = Sequences(isa, threads)
    root = sequences.add(800)
    chunks = [
        sequences.add(800, root, shared=3 * SPAN),
        sequences.add(800),
        sequences.add(800, root, shared=SPAN + BLOCK_SIZE),
        root,
    ]
    names = [name for name, _ in sequences.program.start_timing()]
    sequences.run(chunks)
    num_bytes = sequences.program.timings()[names.index("attention"), 3]
    bytes_per_token = FullAttentionSpec(num_kv_heads=2, head_size=16).bytes_per_token("float16")
    assert num_bytes == (4 * 801 - 3 * SPAN - SPAN) * bytes_per_token
