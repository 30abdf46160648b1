"""Drafts never change what a request gets."""

import random

import pytest
import torch
from support import checkpoints
from support.programs import random_tokens

from tokenmill import LLM, CheckpointError, SamplingParams, SettingsError
from tokenmill.scheduler.speculation import SpeculationBudget
from tokenmill.worker.speculation.ngram import LongestMatch
from tokenmill.worker.speculation.suffix import SuffixDrafter

PROMPT = random_tokens(90)
# With so few tokens to choose from, the text repeats itself often, but not always.
FEW = dict.fromkeys([10, 11, 12], 12)


@pytest.fixture(autouse=True)
def free_drafts(monkeypatch):
    """What a draft costs depends on the clock, and with a model this small none would pay."""
    monkeypatch.setattr(SpeculationBudget, "price", lambda self, seconds: -1e-9)
    monkeypatch.setattr(SpeculationBudget, "seconds_left", 1e9)
    monkeypatch.setattr("tokenmill.worker.speculation.draft_model._SAVING", 1e9)


@pytest.fixture(scope="module")
def similar(tiny, tmp_path_factory):
    """The tiny model with a little noise, so that it often agrees."""
    folder = checkpoints.copy(tiny, tmp_path_factory.mktemp("similar"))
    torch.manual_seed(1)
    checkpoints.edit_tensors(folder, lambda tensors: [t.add_(0.015 * torch.randn_like(t)) for t in tensors.values()])
    return folder


@pytest.mark.parametrize("drafter", ["ngram", "suffix", "model"])
@pytest.mark.parametrize(
    "sampling",
    [
        {"temperature": 0, "logit_bias": FEW},
        {"temperature": 1, "top_p": 0.9, "logit_bias": FEW, "n": 3},
        {"logit_bias": FEW, "frequency_penalty": 0.05, "presence_penalty": 1, "repetition_penalty": 1.05},
        {"logit_bias": FEW | {13: 10}, "stop_token_ids": [13], "min_tokens": 70, "n": 4},
        {"logit_bias": FEW, "stop": ["((("], "min_tokens": 60, "n": 4},
    ],
    ids=["greedy", "sampled", "penalties", "stop token", "stop string"],
)
@pytest.mark.parametrize("settings", [{}, {"kv_cache_memory_bytes": 256 * 512, "max_num_batched_tokens": 7}], ids=str)
def test_output_is_identical_with_and_without_drafts(tiny, similar, drafter, sampling, settings):
    params = SamplingParams(max_tokens=150, logprobs=2, seed=3, **sampling)
    [plain] = LLM(tiny, speculate="off").generate(PROMPT, params)
    llm = LLM(tiny, speculate=similar if drafter == "model" else drafter, **settings)
    [drafted], [cached] = llm.generate(PROMPT, params), llm.generate(PROMPT, params)
    assert drafted.choices == cached.choices == plain.choices
    assert drafted.usage.completion_tokens == plain.usage.completion_tokens
    assert plain.timeline.draft_tokens == 0
    assert 0 < drafted.timeline.accepted_tokens < drafted.timeline.draft_tokens


@pytest.mark.parametrize(
    "fields",
    [
        {"frequency_penalty": 0.3, "repetition_penalty": 1.1},
        {"stop_token_ids": [13], "min_tokens": 6, "logit_bias": {13: 100}},
        {"stop": [chr(code) for code in range(48, 123, 8)], "min_tokens": 3},
        {"structured_outputs": {"regex": "[a-z]{12}"}},
        {"max_tokens": 3},
    ],
    ids=["penalties", "min_tokens", "stop string", "grammar", "max_tokens"],
)
def test_drafts_in_the_step_that_ends_a_prompt_change_nothing(tiny, fields):
    params = SamplingParams(**{"max_tokens": 40, "logprobs": 2, "seed": 3} | fields)
    [plain] = LLM(tiny, speculate="off").generate(PROMPT, params)
    llm = LLM(tiny, speculate="suffix")
    llm.generate(PROMPT, params)
    assert llm.generate(PROMPT, params)[0].choices == plain.choices
    assert len(next(llm.stream(PROMPT, params)).token_ids) > 1


def test_the_cache_holds_no_rejected_draft(tiny, similar):
    params = SamplingParams(max_tokens=100, ignore_eos=True, logprobs=0, seed=1)
    llm = LLM(tiny, speculate=similar)
    longer = PROMPT + llm.generate(PROMPT, params)[0].choices[0].token_ids
    [warm], [cold] = llm.generate(longer, params), LLM(tiny, speculate="off").generate(longer, params)
    assert (warm.usage.cached_tokens, warm.choices) == (176, cold.choices)


@pytest.mark.parametrize("settings", [{}, {"kv_cache_memory_bytes": 320 * 512, "max_num_batched_tokens": 20}], ids=str)
def test_a_model_that_drafts_for_itself_is_always_right(tiny, settings, monkeypatch):
    """This holds only if it shares the noise, and its cache is right through hits and preemptions."""
    monkeypatch.setattr(SuffixDrafter, "can_guess", lambda *_: False)
    llm, params = LLM(tiny, speculate=tiny, **settings), SamplingParams(max_tokens=120, ignore_eos=True, n=3)
    for prompt in (PROMPT, PROMPT[:70], random_tokens(150, 1), PROMPT):
        timeline = llm.generate(prompt, params)[0].timeline
        assert timeline.accepted_tokens == timeline.draft_tokens > 20


def test_a_draft_model_may_have_another_padding_and_a_shorter_context(tiny, tmp_path):
    params = SamplingParams(max_tokens=80, ignore_eos=True, seed=1, logit_bias={399: 2}, presence_penalty=0.1)
    [plain] = LLM(tiny, speculate="off").generate(PROMPT, params)
    for name, config in {
        "narrow": {"vocab_size": 340},
        "wide": {"vocab_size": 900},
        "short": {"max_position_embeddings": 128},
    }.items():
        [drafted] = LLM(tiny, speculate=checkpoints.save(tmp_path / name, **config)).generate(PROMPT, params)
        assert drafted.choices == plain.choices


def test_a_draft_model_that_cannot_work_is_refused(tiny, tiny_sentencepiece):
    with pytest.raises(SettingsError, match=r"own tokenizer, but token \d+ differs"):
        LLM(tiny, speculate=tiny_sentencepiece)
    with pytest.raises(CheckpointError, match="--speculate takes auto, off, ngram, suffix, mtp or a draft model"):
        LLM(tiny, speculate="./n-gram")


def test_a_match_is_the_longest_earlier_stretch():
    rng = random.Random(0)
    for _ in range(300):
        tokens, match = [rng.randrange(1, 4) for _ in range(rng.randint(1, 60))], LongestMatch()
        match.follow(tokens)
        lengths = [n for n in range(2, 33) for end in range(n, len(tokens)) if tokens[end - n : end] == tokens[-n:]]
        assert match.length == max(lengths, default=0)
        assert tokens[match.source - match.length : match.source] == tokens[len(tokens) - match.length :]
