"""Tests of the ops that Qwen3.5, Gemma 4 and images need, which every backend must pass against the reference.

A subclass gives a `backend` fixture.
"""

from dataclasses import replace

import numpy as np
import pytest

from support.attention import self_attention
from support.composed import ROPE, VOCAB_SIZE, attention_layer, tokens_of
from support.products import normal
from support.programs import linear, run_forward
from tokenmill.backends.ops import UNGATED_GELU_TANH, MoEWeights, Update
from tokenmill.backends.reference import ReferenceBackend
from tokenmill.backends.step import Chunk, ImageSpan, Sampling
from tokenmill.models.rope import Rope
from tokenmill.models.spec import GELU_TANH
from tokenmill.sizing.limits import Limits

# One lies across the 256th token, two touch, and they are wider or taller than square.
IMAGES = [ImageSpan(3, 12, grid_width=4), ImageSpan(15, 10, grid_width=2), ImageSpan(190, 81, grid_width=9)]
LENGTH = 280


def table_of(backend, width, seed=0):
    return backend.matrix(linear([normal(VOCAB_SIZE, width, seed=seed)]), sensitive=True)


def norm_of(backend, width, seed=0):
    return backend.norm(1 + normal(width, seed=seed) / 4, 1e-6)


def gates(backend):
    table = table_of(backend, 96)
    one_column = backend.matrix(linear([normal(1, 48, seed=1)]))
    norms = [norm_of(backend, 48, seed) for seed in range(3)]

    def forward(ops):
        x, gate = ops.split(ops.embed(table), [48, 48])
        residual = ops.zeros(48)
        gated = ops.sigmoid_gate(x, ops.scale(gate, 40))
        normed = ops.add_norm(gated, residual, norms[0], Update(scale=3, sum_scale=0.7))
        shared = ops.sigmoid_gate(ops.activate(normed, UNGATED_GELU_TANH), ops.linear(x, one_column))
        total = ops.add_norm(shared, residual, None, Update(norm=norms[1], sum_scale=-1.5))
        # The copy must not follow the residual.
        ops.add_norm(x, residual, norms[0])
        total = ops.add(total, ops.norm(residual, norms[2]))
        return ops.select_logit_rows(ops.add(ops.softcap(total, 3), ops.softcap(ops.scale(gate, 1000), 2)))

    return run_forward(backend, forward, tokens_of(9))


def routed_apart(backend):
    table = table_of(backend, 128)
    gate_ups = [linear([normal(32, 64, seed=2 * expert + part) / 8 for part in (0, 1)]) for expert in range(6)]
    downs = [linear([normal(64, 32, seed=expert) / 6]) for expert in range(6)]
    matrices = backend.expert_matrices(linear([normal(6, 64, seed=20) / 4]), gate_ups, downs, GELU_TANH)
    moe = MoEWeights(*matrices, active=2, normalized=True, expert_scales=(0.5, 2.0, 1.0, -1.0, 3.0, 0.1))

    def forward(ops):
        x, router_input = ops.split(ops.embed(table), [64, 64])
        return ops.select_logit_rows(ops.experts(x, moe, router_input))

    return run_forward(backend, forward, tokens_of(21), chunk_size=20)


def two_head_sizes(backend):
    """Gemma 4's two kinds of layer. The second turns a quarter of its pairs, and takes its values from its keys."""
    kinds = [(256, 2, {"window": 9}), (512, 1, {"k_equals_v": True})]
    layers = []
    for index, (size, num_kv_heads, more) in enumerate(kinds):
        norms = {name: norm_of(backend, size, seed) for seed, name in enumerate(["query_norm", "key_norm"])}
        value_norm = backend.norm(2 + normal(size, seed=2) / 4, 0.1)
        layers.append(attention_layer(index, 4, num_kv_heads, size, value_norm=value_norm, **norms, **more))
    ropes = [Rope((10_000 ** -np.linspace(0, 1, size // 2)).astype(np.float32)) for size, _, _ in kinds]
    ropes[1].frequencies[64:] = 0
    tables = [table_of(backend, layer.qkv_width) for layer in layers]
    outputs = [backend.matrix(linear([normal(32, layer.query_width) / 64])) for layer in layers]

    def forward(ops):
        total = ops.zeros(32)
        for layer, rope, table, output in zip(layers, ropes, tables, outputs, strict=True):
            total = ops.add(total, ops.linear(self_attention(ops, ops.embed(table), rope, layer), output))
        return ops.select_logit_rows(total)

    return run_forward(backend, forward, tokens_of(41), chunk_size=40)


def run_with_images(backend, forward, ends, logit_rows=LENGTH, embedding_width=0):
    """A request with `IMAGES`, chunk by chunk, and in each step before it a short one with only text."""
    program = backend.compile(forward, Limits(LENGTH, 2, 2 * LENGTH, 2 * LENGTH, 40))
    tokens = tokens_of(LENGTH)
    given = normal(LENGTH, embedding_width or 1, seed=7)
    outputs = []
    for start, end in zip([0, *ends], ends, strict=False):
        rows = min(logit_rows, end - start)
        text = Chunk(0, tokens, LENGTH, 0, min(end, 6), min(rows, end, 6), [0], Sampling(temperature=0))
        seeing = Chunk(1, tokens, LENGTH, start, end, rows, list(range(20, 40)), text.sampling, images=IMAGES)
        if embedding_width:
            spans = [(max(start, image.start), min(end, image.end)) for image in IMAGES]
            seeing.embeddings = [(first, given[first:stop].tobytes()) for first, stop in spans if first < stop]
            seeing.embedding_width = embedding_width
        program.run([text, seeing])
        outputs.append(program.logits())
    return np.concatenate(outputs)


def image_attention(backend, ends, axes=(), **options):
    layer = attention_layer(0, 4, 2, 32, **options)
    table = table_of(backend, layer.qkv_width)
    rope = replace(ROPE, axes=axes)

    def forward(ops):
        return ops.select_logit_rows(self_attention(ops, ops.embed(table), rope, layer))

    return run_with_images(backend, forward, ends)


def image_inputs(backend):
    table = table_of(backend, 32)
    per_layer = backend.lookup_table(linear([normal(VOCAB_SIZE, 32, seed=1)]))

    def forward(ops):
        total = ops.add(ops.embed(table), ops.scale(ops.lookup(per_layer), 3))
        for index in (1, 2):
            total = ops.add(total, ops.scale(ops.image_features(32 * index, 32), 1 + index))
        return ops.select_logit_rows(total)

    return run_with_images(backend, forward, [10, 11, 279, 280], embedding_width=96)


def shared_kv(backend, logit_rows, logit_rows_only):
    options = {"window": 100, "bidirectional_images": True}
    owner = attention_layer(0, 2, 2, 32, **options)
    reader = attention_layer(0, 4, 2, 32, stores_kv=False, logit_rows_only=logit_rows_only, **options)
    tables = table_of(backend, owner.qkv_width), table_of(backend, reader.qkv_width, seed=1)

    def forward(ops):
        angles = ops.rope_angles(ROPE)
        ops.rope_and_store(ops.embed(tables[0]), angles, owner)
        queries = ops.embed(tables[1])
        if logit_rows_only:
            queries = ops.select_logit_rows(queries)
            angles = ops.select_logit_rows(angles)
        out = ops.attend(ops.rope_and_store(queries, angles, reader), reader)
        return out if logit_rows_only else ops.select_logit_rows(out)

    # A prefill chunk may have no row of logits.
    program = backend.compile(forward, Limits(LENGTH, 2, LENGTH, 32, 20))
    assert program.run([Chunk(0, tokens_of(5), 5, 0, 5, 0, [0], Sampling())]) == []
    return run_with_images(backend, forward, [25, 26, 279, 280], logit_rows)


class GatesAndImagesTests:
    @pytest.mark.parametrize("compute", [gates, routed_apart, image_inputs], ids=lambda each: each.__name__)
    def test_ops_on_rows_match_the_reference(self, backend, compute):
        np.testing.assert_allclose(compute(backend), compute(ReferenceBackend()), atol=2e-4)

    def test_heads_of_256_and_512_norm_their_values(self, backend):
        np.testing.assert_allclose(two_head_sizes(backend), two_head_sizes(ReferenceBackend()), atol=3e-3)

    @pytest.mark.parametrize(
        ("ends", "options"),
        [
            ([9, 10, 200, 279, 280], {"axes": (0, 1, 2, 0, 1, 2, 0, 1)}),
            ([15, 279, 280], {"bidirectional_images": True}),
            ([2, 190, 271, 272], {"bidirectional_images": True, "window": 7}),
            ([9, 10, 264, 280], {"causal": False}),
            ([9, 10, 264, 280], {"causal": False, "window": 7}),
        ],
        ids=["M-RoPE", "bidirectional", "bidirectional in a window", "not causal", "not causal in a window"],
    )
    def test_images_change_attention_as_in_the_reference(self, backend, ends, options):
        expected = image_attention(ReferenceBackend(), ends, **options)
        np.testing.assert_allclose(image_attention(backend, ends, **options), expected, atol=3e-3)

    def test_a_chunk_may_not_end_inside_a_bidirectional_image(self, backend):
        with pytest.raises(ValueError, match="image"):
            image_attention(backend, [14], bidirectional_images=True)

    def test_a_layer_that_reads_anothers_kv_can_skip_rows_without_logits(self, backend):
        logit_rows = 11
        expected = shared_kv(ReferenceBackend(), logit_rows, logit_rows_only=False)
        np.testing.assert_allclose(shared_kv(backend, logit_rows, logit_rows_only=True), expected, atol=3e-3)
