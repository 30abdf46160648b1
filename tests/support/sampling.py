"""What every sampler must do. A test class inherits these, and gives them a `sample` fixture."""

import numpy as np
import pytest

from tokenmill.backends.reference.sampling import draw
from tokenmill.backends.step import Chunk, Sampling


def chunk_of(tokens=(1, 2, 3, 3, 4, 4, 4), banned=(), **sampling):
    return Chunk(0, list(tokens), min(3, len(tokens)), 0, len(tokens), 1, [], Sampling(**sampling), banned)


class SamplerTests:
    seeds = 40

    @pytest.mark.parametrize("vocabulary", [5, 1003])
    @pytest.mark.parametrize(
        "options",
        [
            {"temperature": 0},
            {},
            {"temperature": 0.3},
            {"temperature": 5, "top_k": 3},
            {"top_p": 0.6},
            {"top_k": 1001, "top_p": 0.99},
            {"top_p": 1e-9},
            {"min_p": 0.2},
            {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "min_p": 0.02},
            {"top_p": 0.9, "min_p": 0.05},
            {"repetition_penalty": 3, "logit_bias": ((1, 6.0), (4, 6.0))},
            {"presence_penalty": 2, "logit_bias": ((2, 7.0), (3, 7.0))},
            {"frequency_penalty": -2, "temperature": 0},
            {"banned": (0, 1, 2), "logit_bias": ((0, 100.0),)},
        ],
        ids=str,
    )
    def test_draws_and_logprobs_match_the_reference(self, sample, vocabulary, options):
        for seed in range(self.seeds):
            logits = (np.random.default_rng(seed).standard_normal(vocabulary) * 2).astype(np.float32)
            chunk = chunk_of(seed=seed * 2**58, logprobs=4, **options)
            (token, logprob, top), expected = sample(logits, chunk), draw(logits, chunk, chunk.end)
            assert (token, [other for other, _ in top]) == (expected[0], [other for other, _ in expected[2]])
            np.testing.assert_allclose(
                [logprob, *dict(top).values()], [expected[1], *dict(expected[2]).values()], atol=1e-5
            )

    def test_ties_go_to_the_lowest_token(self, sample):
        token, _, top = sample(np.zeros(49_155), chunk_of(temperature=0, logprobs=3))
        assert (token, [other for other, _ in top]) == (0, [0, 1, 2])

    def test_the_last_token_of_an_odd_vocabulary_can_be_drawn(self, sample):
        logits = np.full(49_155, -30.0)
        logits[-1] = -1
        assert {sample(logits, chunk_of(**options))[0] for options in ({}, {"top_k": 2}, {"temperature": 0})} == {
            49_154
        }

    @pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
    def test_logits_that_are_not_finite_are_reported(self, sample, value):
        assert sample([0, 1, 2, 3, value], chunk_of())[0] == -1

    @pytest.mark.parametrize("options", [{}, {"temperature": 0}, {"top_k": 2}])
    def test_a_draw_with_every_token_banned_is_reported(self, sample, options):
        assert sample(np.zeros(5), chunk_of(banned=(0, 1, 2, 3, 4), **options))[0] == -1

    @pytest.mark.parametrize("options", [{"temperature": 0}, {}, {"top_k": 3, "logit_bias": ((0, 100.0),)}], ids=str)
    @pytest.mark.parametrize("mask_bytes", [1, 125, 126, 140])
    def test_a_mask_limits_the_draw_and_not_the_logprobs(self, sample, options, mask_bytes):
        for seed in range(self.seeds // 2):
            random = np.random.default_rng(seed)
            logits = random.standard_normal(1003).astype(np.float32)
            allowed = random.random(8 * mask_bytes) < 0.05
            allowed[[0, 5]] = False, True
            chunk = chunk_of(seed=seed, logprobs=2, **options)
            chunk.masks = [np.packbits(allowed, bitorder="little").tobytes()]
            (token, _, top), expected = sample(logits, chunk), draw(logits, chunk, chunk.end)
            assert allowed[token]
            assert (token, top[0][0]) == (expected[0], logits.argmax())
