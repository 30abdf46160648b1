"""Runs each kernel in Triton and in plain PyTorch, on the model's own weights and seeded random inputs."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from types import ModuleType

import torch
from torch import Tensor

from tokenmill.backends.ops import AttentionLayer, Forward, MoEWeights, Update
from tokenmill.backends.step import Chunk, ImageSpan, Sampling
from tokenmill.backends.torch import plain
from tokenmill.backends.torch.batch import Batch, Extras, Staging
from tokenmill.backends.torch.cache import KvCache, PagedAttention
from tokenmill.backends.torch.check.tolerance import Mismatch, compare
from tokenmill.backends.torch.program import prompt_tile_tokens
from tokenmill.backends.torch.sampler import sample
from tokenmill.backends.torch.weights import Matrix, Norm, to_fp8
from tokenmill.kv.spec import blocks_for
from tokenmill.sizing.limits import Limits

# Tokens in a step, beside the largest step's. Matmuls change their tile above 32, and split columns for few tokens.
_TOKEN_COUNTS = (1, 31, 33)
# The reference computes only so many of a step's rows, which keeps it quick and small.
_COMPARED_ROWS = 256
# Enough that a lone token's context is split the most ways, with several tiles of keys in some splits.
_LONG_CONTEXT = 4500
# The standard deviation of attention scores. A few keys then dominate, so one that is wrongly seen or missed shows.
_SCORE_SPREAD = 2
# Each cut removes most of the probability, so that ignoring it changes most draws.
_SAMPLINGS = (
    Sampling(temperature=0),
    Sampling(),
    Sampling(temperature=2, top_p=0.3),
    Sampling(temperature=3, top_k=5),
    Sampling(temperature=3, min_p=0.5),
    Sampling(temperature=1.5, top_k=40, top_p=0.5, min_p=0.02),
)


class Cases:
    """Each public method raises `Mismatch` if the two differ, and lists the roundings that its kernel makes."""

    def __init__(
        self, fused: ModuleType, forward: Forward, limits: Limits, like: Tensor, kv_dtype: torch.dtype
    ) -> None:
        self._fused = fused
        self._cache = KvCache(forward, replace(limits, blocks=1), kv_dtype, like.device)
        self._limits = limits
        self._device = like.device
        self._dtype = like.dtype
        self._kv_dtype = kv_dtype
        self._generator = torch.Generator(like.device).manual_seed(0)

    def add_norm(self, norm: Norm, update: Update[Norm]) -> None:
        if update.sum_scale != 1:
            # One case stands for every layer's, and this layer's may be too near 1 to show.
            update = replace(update, sum_scale=0.5)
        for tokens, rows in self._steps():
            x = self._normal(tokens, len(norm.weight))
            residual = self._normal(*x.shape, dtype=torch.float32)
            expected_residual = residual[rows]
            expected = plain.add_norm(x[rows].float(), expected_residual, norm, update)
            # The output.
            compare(self._fused.add_norm(x, residual, norm, update)[rows], expected, 1, self._dtype)
            compare(residual[rows], expected_residual, 0, torch.float32)

    def activate(self, gate_up: Matrix) -> None:
        for tokens, rows in self._steps():
            # Wide enough to reach gpt-oss's limit of 7.
            both = self._normal(tokens, gate_up.outputs).mul_(4)
            expected = plain.activate(both[rows].float(), gate_up.activation)
            # The output.
            compare(self._fused.activate(both, gate_up.activation)[rows], expected, 1, self._dtype)

    def linear(self, matrix: Matrix) -> None:
        def products(tokens: int, rows: Tensor) -> tuple[Tensor, Tensor]:
            x = self._normal(tokens, matrix.columns)
            if matrix.form == "fp8":
                # Only the Triton path rounds activations to FP8, so it gets ones that FP8 holds exactly.
                x = to_fp8(x)[0].to(self._dtype).div_(128)
            return self._fused.linear(x, matrix)[rows], plain.linear(x[rows].float(), matrix)

        if matrix.form == "fp8":
            # The tensor cores' short accumulator, the product, which is always bfloat16, and its sum with a bias.
            self._compare_products(products, 3, torch.bfloat16)
        else:
            # The dequantized weights and the output.
            self._compare_products(products, 2, self._dtype)

    def experts(self, moe: MoEWeights[Matrix]) -> None:
        count = len(moe.gate_up.values)
        scales = None
        if moe.expert_scales:
            scales = torch.linspace(0.5, 2, count, device=self._device)

        def products(tokens: int, rows: Tensor) -> tuple[Tensor, Tensor]:
            x = self._normal(tokens, moe.gate_up.columns)
            # Distinct scores, since the two may break a tie differently.
            scores = self._normal(tokens, count, dtype=torch.float32).argsort(1) * (4 / count)
            actual = self._fused.experts(x, moe, scores, scales)[rows]
            return actual, plain.experts(x[rows].float(), moe, scores[rows], scales)

        # Two matrices' weights, the gate, the up projection, their product, each expert's output and the sum.
        self._compare_products(products, 7, self._dtype)

    def rope_and_store(self, layer: AttentionLayer[Norm], rotary_size: int) -> None:
        for batch, own in self._attention_steps(layer):
            tokens = len(batch.tokens)
            qkv = self._normal(tokens, layer.qkv_width)
            if own.value_norm:
                # Far from the size that the norm gives, or leaving that out would change little.
                qkv.mul_(4)
            turns = self._normal(tokens, rotary_size // 2, dtype=torch.float32)
            angles = torch.cat([turns.cos(), turns.sin()], 1)
            reference = replace(own, keys=own.keys.clone(), values=own.values.clone())
            expected = plain.rope_and_store(qkv.float(), angles, reference, batch)
            # The queries.
            compare(self._fused.rope_and_store(qkv, angles, own, batch), expected, 1, self._dtype)
            # Both sides round what they store. The whole cache is compared, so that a stray write shows.
            compare(own.keys, reference.keys, 2, self._kv_dtype)
            compare(own.values, reference.values, 2, self._kv_dtype)

    def attend(self, layer: AttentionLayer[Norm]) -> None:
        heads = layer.num_heads
        size = layer.head_size
        for batch, own in self._attention_steps(layer):
            queries = self._normal(len(batch.tokens), heads, size).mul_(_SCORE_SPREAD / (layer.scale * math.sqrt(size)))
            expected = plain.attend(queries.float(), own, batch)
            actual = self._fused.attend(queries, own, batch)
            # The values, the probabilities and the output; and the keys, whose error grows with the scores.
            compare(actual.view(-1, size), expected.view(-1, size), 3 + _SCORE_SPREAD, self._dtype)

    def sampling(self, vocab_size: int) -> None:
        """Both draw the same noise, so they must draw the same tokens."""
        samplings = _SAMPLINGS * 4
        step = [_chunk(0, position + 1, [], sampling) for position, sampling in enumerate(samplings)]
        logits = self._normal(len(step), vocab_size, dtype=torch.float32).mul_(3)
        # The end of the vocabulary is a ragged tile.
        logits[0, -1] = 100
        actual = sample(logits, step, self._fused.draw).tokens
        expected = sample(logits, step, plain.draw).tokens
        wrong = int((actual != expected).sum())
        if wrong:
            raise Mismatch(f"it drew other tokens in {wrong} of {len(step)} rows")

    def _normal(self, *sizes: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(sizes, generator=self._generator, device=self._device, dtype=dtype or self._dtype)

    def _steps(self) -> Iterator[tuple[int, Tensor]]:
        """Numbers of tokens, each with the rows to compare, which include the first and the last."""
        most = self._limits.max_step_tokens
        for tokens in sorted({min(count, most) for count in (*_TOKEN_COUNTS, most)}):
            rows = torch.linspace(0, tokens - 1, min(tokens, _COMPARED_ROWS)).round().long()
            yield tokens, rows.to(self._device)

    def _compare_products(
        self, products: Callable[[int, Tensor], tuple[Tensor, Tensor]], roundings: int, dtype: torch.dtype
    ) -> None:
        actual, expected = zip(*itertools.starmap(products, self._steps()), strict=True)
        compare(torch.cat(actual), torch.cat(expected), roundings, dtype, pooled=True)

    def _attention_steps(self, layer: AttentionLayer[Norm]) -> Iterator[tuple[Batch, PagedAttention]]:
        """A lone decode at a long context, the fullest decode step, and prefills mixed with a decode."""
        limits = self._limits
        tile = prompt_tile_tokens(self._fused, self._cache, self._dtype)
        context = limits.max_model_len
        window = layer.window if layer.window and layer.window < context else 0
        end = min(context, max(_LONG_CONTEXT, window + 4 * tile))
        # Two whole tiles and a ragged one.
        prefill = min(2 * tile + 3, end)
        short = min(end, 40)
        steps = [
            [(end - 1, end)],
            [(sequence % short, sequence % short + 1) for sequence in range(max(1, limits.max_seqs - 1))],
            [(0, prefill), (short - 1, short), (end - prefill, end)],
        ]
        # With room for the steps above, however small the engine's own are.
        roomy = replace(
            limits,
            max_model_len=end,
            max_seqs=limits.max_seqs + 3,
            max_step_tokens=limits.max_seqs + 2 * prefill + 3,
            blocks=1,
        )
        staging = Staging(roomy, tile, self._device, extras=Extras(visible_ends=layer.bidirectional_images))
        template = self._cache.attention(layer)
        for spans in steps:
            yield self._staged(spans, staging, template)

    def _staged(
        self, spans: list[tuple[int, int]], staging: Staging, layer: PagedAttention
    ) -> tuple[Batch, PagedAttention]:
        """A step over a cache of one layer, full of noise. Other layers' tables point to block 0."""
        count = 1 + sum(blocks_for(end) for _, end in spans)
        scrambled = iter((1 + torch.randperm(count - 1, generator=torch.Generator().manual_seed(0))).tolist())
        step = []
        for start, end in spans:
            block_table = [0] * blocks_for(end) * layer.tables
            block_table[layer.table :: layer.tables] = itertools.islice(scrambled, blocks_for(end))
            step.append(_chunk(start, end, block_table, Sampling()))
            if layer.bidirectional_images:
                # In a prefill, it reaches across a tile's end, and text follows it.
                step[-1].images = [ImageSpan(start=start + (end - start) // 8, length=(end - start) * 3 // 4)]
        keys, values = (self._normal(count, *layer.keys.shape[1:]).to(self._kv_dtype) for _ in range(2))
        # A graph pads a decode step with rows that must store nothing.
        padded_to = len(step) + 1 if len(step) > 1 else 0
        return staging.stage(step, padded_to), replace(layer, keys=keys, values=values)


def _chunk(start: int, end: int, block_table: list[int], sampling: Sampling) -> Chunk:
    return Chunk(
        request_id=0,
        tokens=[0] * end,
        prompt_length=end,
        start=start,
        end=end,
        logit_rows=1,
        blocks=block_table,
        sampling=sampling,
    )
