"""Tests of the delta rule and its paged state, which every backend must pass.

A subclass gives a `backend` fixture, and `assert_same` for two ways to compute one thing on it.
"""

import numpy as np
import pytest

from support.attention import self_attention
from support.composed import ROPE, VOCAB_SIZE, RecurrentModel, attention_layer, tokens_of
from support.products import normal
from support.programs import linear
from tokenmill.backends.ops import ConvLayer, DeltaRuleLayer
from tokenmill.backends.step import Chunk, Sampling, StateBlocks
from tokenmill.kv.layout import CacheConfig
from tokenmill.kv.spec import FullAttentionSpec
from tokenmill.models.spec import delta_rule_state_spec
from tokenmill.sizing.limits import Limits

MAX_DRAFTS = 4
MAX_TOKENS = 160
EPSILON = 1e-5
# For each layer: the key head of each value head, and the two head sizes. The second has GGUF's order.
SHAPES = [((0, 0, 1, 1), 16, 32), ((0, 1, 0, 1, 0, 1), 32, 16)]


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


class DeltaNet(RecurrentModel):
    """Delta rules side by side, and an attention layer that sizes the blocks: 3 KiB, so their ends cut matrices."""

    def __init__(self, backend, shapes=SHAPES, max_drafts=MAX_DRAFTS, num_states=12):
        self.layers = []
        self.inputs = []
        self.norm_weights = []
        specs = [FullAttentionSpec(num_kv_heads=1, head_size=48)]
        for seed, (key_heads, key_size, value_size) in enumerate(shapes):
            num_heads = len(key_heads)
            num_key_heads = max(key_heads) + 1
            channels = 2 * num_key_heads * key_size + num_heads * value_size
            self.norm_weights.append(1 + normal(value_size, seed=seed) / 4)
            layer = DeltaRuleLayer(
                num_key_heads=num_key_heads,
                key_head_size=key_size,
                value_head_size=value_size,
                key_heads=key_heads,
                conv=ConvLayer(taps=normal(4, channels, seed=seed) / 2, bias=np.zeros(channels, np.float32)),
                # From a head that keeps hundreds of tokens to one that forgets nearly all at each.
                decay_rates=-np.geomspace(0.005, 16, num_heads, dtype=np.float32),
                decay_biases=normal(num_heads, seed=seed + 1),
                norm=backend.norm(self.norm_weights[-1], EPSILON),
            )
            self.layers.append(layer)
            qkvz = normal(VOCAB_SIZE, channels + layer.value_width, seed=seed + 2)
            self.inputs.append((qkvz, 2 * normal(VOCAB_SIZE, 2 * num_heads, seed=seed + 3)))
            specs.append(
                delta_rule_state_spec(
                    num_heads=num_heads,
                    key_head_size=key_size,
                    value_head_size=value_size,
                    conv_channels=channels,
                    kernel_size=4,
                )
            )
        self.cache = CacheConfig.of(specs, MAX_TOKENS, max_draft_tokens=max_drafts)
        num_blocks = 1 + num_states * self.cache.state.num_state_blocks
        limits = Limits(MAX_TOKENS, 4, 2 * MAX_TOKENS, 2 * MAX_TOKENS, num_blocks, cache=self.cache)
        self.program = backend.compile(self._forward(backend), limits)
        self._free = (1 + np.random.default_rng(0).permutation(num_blocks - 1)).tolist()

    def _forward(self, backend):
        tables = [[backend.matrix(linear([each]), sensitive=True) for each in pair] for pair in self.inputs]
        attention = attention_layer(0, 1, 1, 48)
        unused_qkv = backend.matrix(linear([normal(VOCAB_SIZE, attention.qkv_width)]), sensitive=True)
        self._mixes = [normal(64, layer.value_width, seed=9) / 8 for layer in self.layers]
        mixes = [backend.matrix(linear([each])) for each in self._mixes]

        def forward(ops):
            self_attention(ops, ops.embed(unused_qkv), ROPE, attention)
            total = ops.zeros(64)
            for layer, (qkvz, ba), mix in zip(self.layers, tables, mixes, strict=True):
                total = ops.add(total, ops.linear(ops.delta_rule(ops.embed(qkvz), ops.embed(ba), layer), mix))
            return ops.select_logit_rows(total)

        return forward

    def own_blocks(self):
        return [self._free.pop() for _ in range(self.cache.state.num_state_blocks)]

    def snapshot_blocks(self):
        return [self._free.pop() for _ in range(self.cache.state.num_snapshot_blocks)]

    def chunk(self, tokens, start, state, **more):
        end = len(tokens)
        blocks = [0] * (MAX_TOKENS // 16)
        return Chunk(0, tokens, end, start, end, end - start, blocks, Sampling(temperature=0), state=state, **more)

    def formula(self, tokens):
        """In float64, a head at a time, with the update written as a product of matrices."""
        total = 0
        for layer, (qkvz, ba), weight, mix in zip(
            self.layers, self.inputs, self.norm_weights, self._mixes, strict=True
        ):
            qkv, z = np.split(qkvz[tokens].astype(np.float64), [layer.conv.width], 1)
            padded = np.pad(qkv, [(3, 0), (0, 0)])
            x = sum(tap * padded[index : index + len(tokens)] for index, tap in enumerate(layer.conv.taps))
            q, k, v = np.split(x * sigmoid(x), [layer.key_width, 2 * layer.key_width], 1)
            q, k = (each.reshape(len(tokens), layer.num_key_heads, -1) for each in (q, k))
            q, k = (each / np.sqrt(np.square(each).sum(2, keepdims=True) + 1e-6) for each in (q, k))
            v = v.reshape(len(tokens), layer.num_heads, -1)
            b, a = np.split(ba[tokens].astype(np.float64), 2, 1)
            decays = np.exp(layer.decay_rates * np.log1p(np.exp(a + layer.decay_biases)))
            out = np.zeros_like(v)
            for head, key_head in enumerate(layer.key_heads):
                matrix = np.zeros((layer.key_head_size, layer.value_head_size))
                for at, key in enumerate(k[:, key_head]):
                    beta = sigmoid(b[at, head])
                    kept = decays[at, head] * (np.eye(len(key)) - beta * np.outer(key, key))
                    matrix = kept @ matrix + beta * np.outer(key, v[at, head])
                    out[at, head] = q[at, key_head] @ matrix / np.sqrt(len(key))
            out *= weight / np.sqrt(np.square(out).mean(2, keepdims=True) + EPSILON)
            total = total + (out.reshape(z.shape) * z * sigmoid(z)) @ mix.T
        return total


class DeltaRuleTests:
    @pytest.mark.parametrize("ends", [[150], [1, 2, 3, 4, 150], [5, 7, 71, 149, 150]], ids=str)
    def test_a_delta_rule_is_its_formula_however_it_is_chunked(self, backend, ends):
        model = DeltaNet(backend)
        tokens = tokens_of(150)
        actual = model.in_chunks(tokens, ends)
        np.testing.assert_allclose(actual, model.formula(tokens), atol=2e-4)
        self.assert_same(actual, model.run(model.chunk(tokens, 0, None)))

    def test_a_delta_rule_has_heads_of_the_real_size_and_needs_no_log(self, backend):
        model = DeltaNet(backend, shapes=[((0, 0, 0), 128, 128)], max_drafts=0, num_states=1)
        tokens = tokens_of(20)
        np.testing.assert_allclose(model.in_chunks(tokens, [18, 19, 20]), model.formula(tokens), atol=3e-4)

    @pytest.mark.parametrize("seed", range(3))
    def test_delta_rules_keep_only_the_accepted_drafts(self, backend, seed):
        """Three requests at once, each of which drafts, and has some accepted, at random in every step."""
        rng = np.random.default_rng(seed)
        model = DeltaNet(backend)
        texts = [tokens_of(70, seed=request) for request in range(3)]
        expected = [model.run(model.chunk(tokens, 0, None)) for tokens in texts]
        owns = [model.own_blocks() for _ in texts]
        starts = [0] * 3
        num_replayed = [0] * 3
        for _ in range(10):
            step = []
            for request, (tokens, own, start) in enumerate(zip(texts, owns, starts, strict=True)):
                drafted = int(rng.integers(MAX_DRAFTS + 1))
                accepted = int(rng.integers(drafted + 1))
                starts[request] += int(rng.choice([1, 1, 1, 3])) + accepted
                guessed = tokens[: starts[request]] + [0] * (drafted - accepted)
                state = StateBlocks(own if start else [], own)
                step.append(model.chunk(guessed, start, state, drafted=drafted, num_replayed=num_replayed[request]))
                num_replayed[request] = accepted
            actual = model.run(*step)
            for chunk, end, whole in zip(step, starts, expected, strict=True):
                self.assert_same(actual[: end - chunk.start], whole[chunk.start : end])
                actual = actual[chunk.logit_rows :]

    def test_delta_rules_resume_from_snapshots_taken_in_passing(self, backend):
        model = DeltaNet(backend)
        tokens = tokens_of(70)
        expected = model.in_chunks(tokens, [70])
        own = model.own_blocks()
        snapshots = [(position, model.snapshot_blocks()) for position in (16, 32, 48, 64)]
        model.run(model.chunk(tokens[:15], 0, StateBlocks([], own), drafted=2))
        # After replayed drafts, within a chunk, at the end of a decode, and after a draft.
        model.run(model.chunk(tokens[:47], 15, StateBlocks(own, own, snapshots[:2]), num_replayed=2))
        model.run(model.chunk(tokens[:48], 47, StateBlocks(own, own, snapshots[2:3])))
        model.run(model.chunk([*tokens[:64], 0], 48, StateBlocks(own, own, snapshots[3:]), drafted=3))
        last = model.run(model.chunk(tokens[:64], 63, StateBlocks(own, own), num_replayed=1))
        self.assert_same(last, expected[63:64])

        states = {position: StateBlocks(blocks, model.own_blocks()) for position, blocks in snapshots}
        first = model.run(*(model.chunk(tokens[: at + 1], at, state) for at, state in states.items()))
        self.assert_same(first, expected[list(states)])
        rest = [model.chunk(tokens, at + 1, StateBlocks(state.write, state.write)) for at, state in states.items()]
        self.assert_same(model.run(*rest), np.concatenate([expected[at + 1 :] for at in states]))

    def test_a_delta_rule_drafts_straight_from_a_snapshot_which_it_leaves_as_it_was(self, backend):
        model = DeltaNet(backend)
        tokens = tokens_of(24)
        snapshot = model.snapshot_blocks()
        expected = model.run(model.chunk(tokens, 0, StateBlocks([], model.own_blocks(), [(16, snapshot)])))
        for accepted in (0, MAX_DRAFTS):
            own = model.own_blocks()
            guessed = tokens[: 17 + accepted] + [0] * (MAX_DRAFTS - accepted)
            model.run(model.chunk(guessed, 16, StateBlocks(snapshot, own), drafted=MAX_DRAFTS))
            rest = model.run(model.chunk(tokens, 17 + accepted, StateBlocks(own, own), num_replayed=accepted))
            self.assert_same(rest, expected[17 + accepted :])

    def test_a_delta_rule_starts_from_zeros_whatever_its_blocks_held(self, backend):
        model = DeltaNet(backend)
        own = model.own_blocks()
        if hasattr(model.program, "cache"):
            not_numbers = np.full(model.program.cache.block_bytes, 0xFF, np.uint8)
            for block in own:
                model.program.cache.write(block, not_numbers)
        else:
            model.run(model.chunk(tokens_of(9, seed=1), 0, StateBlocks([], own), drafted=2))
        tokens = tokens_of(5)
        first = model.run(model.chunk(tokens[:2], 0, StateBlocks([], own), drafted=1))
        rest = model.run(model.chunk(tokens, 2, StateBlocks(own, own), num_replayed=1))
        self.assert_same(np.concatenate([first, rest]), model.run(model.chunk(tokens, 0, None)))

    @pytest.mark.parametrize("too_many", [{"drafted": MAX_DRAFTS + 1}, {"num_replayed": MAX_DRAFTS + 1}], ids=str)
    def test_a_delta_rule_refuses_more_drafts_than_it_logs(self, backend, too_many):
        model = DeltaNet(backend)
        own = model.own_blocks()
        with pytest.raises(ValueError, match="drafts"):
            model.run(model.chunk(tokens_of(20), 10, StateBlocks(own, own), **too_many))
