"""Tests of the small ops, shared KV and recurrent state, which every backend must pass.

A subclass gives a `backend` fixture. Each result is compared with the reference's or with the plain formula.
"""

import numpy as np
import pytest

from support.attention import self_attention
from support.products import normal
from support.programs import linear, random_tokens, run_forward
from tokenmill.backends.ops import GELU, AttentionLayer, ConvLayer, UngatedActivation
from tokenmill.backends.reference import ReferenceBackend
from tokenmill.backends.step import Chunk, Sampling, StateBlocks
from tokenmill.kv.layout import CacheConfig
from tokenmill.kv.spec import FullAttentionSpec, RecurrentStateSpec
from tokenmill.models.rope import Rope
from tokenmill.sizing.limits import Limits

VOCAB_SIZE = 16
ROPE = Rope((10_000 ** -np.linspace(0, 1, 8)).astype(np.float32))
MAX_DRAFTS = 3


def tokens_of(count, seed=0):
    return random_tokens(count, seed, VOCAB_SIZE)


def attention_layer(cache_index, num_heads, num_kv_heads, head_size, **more):
    sizes = {"num_heads": num_heads, "num_kv_heads": num_kv_heads, "head_size": head_size}
    return AttentionLayer(cache_index=cache_index, scale=head_size**-0.5, **sizes, **more)


def small_ops(backend):
    """Every tensor has several readers, and widths are not whole groups."""
    table = backend.matrix(linear([normal(VOCAB_SIZE, 120)]), sensitive=True)
    first, second = (backend.matrix(linear([normal(48, 48, seed=seed) / 7])) for seed in (1, 2))
    wide_norm, head_norm = (backend.norm(1 + normal(width) / 4, 1e-6) for width in (48, 16))

    def forward(ops):
        a, _, b = ops.split(ops.embed(table), [48, 24, 48])
        normed = ops.add_norm(a, ops.zeros(48), wide_norm)
        gate = ops.activate(ops.linear(normed, first), GELU)
        mixed = ops.multiply(gate, ops.norm(ops.linear(normed, second), head_norm))
        mixed = ops.add(ops.add(mixed, a), ops.add(normed, ops.activate(b, UngatedActivation())))
        return ops.linear(ops.select_logit_rows(ops.norm(mixed, wide_norm)), first)

    return run_forward(backend, forward, tokens_of(9))


def mixed_attention(on):
    """Three layers with different heads, of which the last reads the first's KV."""
    norm = on.norm(1 + normal(16) / 4, 1e-6)
    layers = [
        attention_layer(0, 2, 1, 16),
        attention_layer(1, 2, 2, 48, window=9),
        attention_layer(0, 4, 1, 16, stores_kv=False, query_norm=norm),
    ]
    table = on.matrix(linear([normal(VOCAB_SIZE, sum(layer.qkv_width for layer in layers))]))
    outputs = [on.matrix(linear([normal(32, layer.query_width) / 8])) for layer in layers]

    def forward(ops):
        total = ops.zeros(32)
        pieces = ops.split(ops.embed(table), [layer.qkv_width for layer in layers])
        for qkv, layer, output in zip(pieces, layers, outputs, strict=True):
            total = ops.add(total, ops.linear(self_attention(ops, qkv, ROPE, layer), output))
        # Rotating must not have changed its input.
        return ops.select_logit_rows(ops.add(total, ops.split(pieces[0], [32, 32])[0]))

    return run_forward(on, forward, tokens_of(21), chunk_size=20)


class RecurrentModel:
    """A subclass gives `program`, `own_blocks` and `chunk`."""

    def run(self, *chunks):
        self.program.run(list(chunks))
        return self.program.logits()

    def in_chunks(self, tokens, ends):
        own = self.own_blocks()
        outputs = []
        for start, end in zip([0, *ends], ends, strict=False):
            outputs.append(self.run(self.chunk(tokens[:end], start, StateBlocks(own if start else [], own))))
        return np.concatenate(outputs)


class Hybrid(RecurrentModel):
    """Two convolutions and an attention layer. Each state spans several blocks, and its rows cross their ends."""

    WIDTH = 200
    NUM_BLOCKS = 120

    def __init__(self, backend):
        self.table = normal(VOCAB_SIZE, self.WIDTH)
        self.convs = [
            ConvLayer(taps=normal(k, self.WIDTH, seed=k), bias=normal(self.WIDTH, seed=k + 1)) for k in (3, 7)
        ]
        embedding = backend.matrix(linear([self.table]), sensitive=True)
        attention = attention_layer(0, 1, 1, 16)

        def forward(ops):
            x = ops.embed(embedding)
            for conv in self.convs:
                x = ops.causal_conv(x, conv)
            qkv, _ = ops.split(x, [48, self.WIDTH - 48])
            _, gate = ops.split(x, [self.WIDTH - 16, 16])
            if self.attends:
                x = ops.multiply(self_attention(ops, qkv, ROPE, attention), gate)
            return ops.select_logit_rows(x)

        row_bytes = 4 * self.WIDTH
        specs = [RecurrentStateSpec(state_bytes=(k - 1) * row_bytes, log_bytes_per_draft=row_bytes) for k in (3, 7)]
        specs.append(FullAttentionSpec(num_kv_heads=1, head_size=16))
        self.cache = CacheConfig.of(specs, 64, max_draft_tokens=MAX_DRAFTS)
        self._backend = backend
        self._forward = forward

    def start(self, attends=False):
        self.attends = attends
        self.program = self._backend.compile(self._forward, Limits(64, 4, 128, 128, self.NUM_BLOCKS, cache=self.cache))
        self._free = np.random.default_rng(0).permutation(self.NUM_BLOCKS).tolist()
        return self

    def take(self, count):
        return [self._free.pop() for _ in range(count)]

    def own_blocks(self):
        return self.take(self.cache.state.num_state_blocks)

    def snapshot_blocks(self):
        return self.take(self.cache.state.num_snapshot_blocks)

    def chunk(self, tokens, start, state, blocks=(0, 0, 0, 0)):
        end = len(tokens)
        return Chunk(0, tokens, end, start, end, end - start, list(blocks), Sampling(temperature=0), state=state)

    def formula(self, tokens):
        x = self.table[tokens].astype(np.float64)
        for conv in self.convs:
            padded = np.pad(x, [(conv.kernel_size - 1, 0), (0, 0)])
            x = conv.bias + sum(tap * padded[index : index + len(x)] for index, tap in enumerate(conv.taps))
        return x


class ComposedOpsTests:
    def assert_same(self, actual, expected):
        """Of two ways to compute the same thing on one backend."""
        np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=1e-4)

    def test_small_ops_match_the_reference(self, backend):
        np.testing.assert_allclose(small_ops(backend), small_ops(ReferenceBackend()), atol=1e-4)

    def test_layers_differ_in_heads_and_one_reads_anothers_kv(self, backend):
        np.testing.assert_allclose(mixed_attention(backend), mixed_attention(ReferenceBackend()), atol=3e-3)

    @pytest.mark.parametrize("ends", [[30], [1, 2, 3, 4, 30], [5, 7, 29, 30]], ids=str)
    def test_a_convolution_is_its_formula_however_it_is_chunked(self, backend, ends):
        model = Hybrid(backend).start()
        tokens = tokens_of(30)
        actual = model.in_chunks(tokens, ends)
        np.testing.assert_allclose(actual, model.formula(tokens), atol=1e-4)
        self.assert_same(actual, model.run(model.chunk(tokens, 0, None)))

    @pytest.mark.parametrize("rejected", range(MAX_DRAFTS + 1))
    def test_rejected_drafts_leave_no_trace_in_a_state(self, backend, rejected):
        model = Hybrid(backend).start()
        tokens = tokens_of(30)
        own = model.own_blocks()
        model.run(model.chunk(tokens[:20], 0, StateBlocks([], own)))
        accepted_end = 21 + MAX_DRAFTS - rejected
        model.run(model.chunk(tokens[:accepted_end] + [0] * rejected, 20, StateBlocks(own, own)))
        actual = model.run(model.chunk(tokens, accepted_end, StateBlocks(own, own)))
        self.assert_same(actual, model.in_chunks(tokens, [30])[accepted_end:])

    def test_requests_resume_together_from_snapshots_taken_in_passing(self, backend):
        model = Hybrid(backend).start()
        tokens = tokens_of(40)
        expected = model.in_chunks(tokens, [40])
        own = model.own_blocks()
        snapshots = [(position, model.snapshot_blocks()) for position in (16, 32)]
        model.run(model.chunk(tokens[:15], 0, StateBlocks([], own)))
        # The first needs inputs from before this chunk.
        model.run(model.chunk(tokens[:32], 15, StateBlocks(own, own, snapshots)))

        states = {position: StateBlocks(blocks, model.own_blocks()) for position, blocks in snapshots}
        first = model.run(*(model.chunk(tokens[: at + 1], at, state) for at, state in states.items()))
        self.assert_same(first, expected[[16, 32]])
        rest = [model.chunk(tokens, at + 1, StateBlocks(state.write, state.write)) for at, state in states.items()]
        self.assert_same(model.run(*rest), np.concatenate([expected[17:], expected[33:]]))

    def test_blocks_pass_between_kv_and_state_without_being_cleared(self, backend):
        model = Hybrid(backend).start(attends=True)
        tokens = tokens_of(19)
        kv_blocks = model.take(2)
        own = model.own_blocks()

        def run(kv_blocks, own):
            prefill = model.run(model.chunk(tokens[:18], 0, StateBlocks([], own), kv_blocks))
            return np.concatenate([prefill, model.run(model.chunk(tokens, 18, StateBlocks(own, own), kv_blocks))])

        expected = run(kv_blocks, own)
        assert np.isfinite(expected).all()
        self.assert_same(run(own[:2], kv_blocks + own[2:]), expected)
        if hasattr(model.program, "cache"):
            # These bytes are NaN in every type of float.
            for block in kv_blocks + own:
                model.program.cache.write(block, np.full(model.program.cache.block_bytes, 255, np.uint8))
            self.assert_same(run(kv_blocks, own), expected)

    def test_a_state_outside_the_cache_is_refused(self, backend):
        model = Hybrid(backend).start(attends=True)
        own = model.own_blocks()
        snapshot = model.snapshot_blocks()
        for state, message in (
            (StateBlocks(own[:1], own[:1]), "too few blocks"),
            (StateBlocks(snapshot[:1], own), "too few blocks"),
            (StateBlocks(own, own, [(16, snapshot[:1])]), "too few blocks"),
            (StateBlocks([-1, *snapshot], own), "outside the cache"),
            (StateBlocks(snapshot, [model.NUM_BLOCKS, *own]), "outside the cache"),
            (StateBlocks(own, own, [(16, [-1, *snapshot])]), "outside the cache"),
            (StateBlocks(own, own, [(10, snapshot)]), "outside its chunk"),
            (StateBlocks(own, own, [(21, snapshot)]), "outside its chunk"),
            (StateBlocks([], own), "no state to read"),
        ):
            with pytest.raises(ValueError, match=message):
                model.run(model.chunk(tokens_of(20), 10, state))
