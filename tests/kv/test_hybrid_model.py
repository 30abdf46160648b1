"""LFM2, whose convolutions keep a recurrent state, gives the same output however the cache comes into it."""

import contextlib

import numpy as np
import pytest
from scipy.special import log_softmax
from support import checkpoints
from support.programs import random_tokens
from support.servers import COMPLETIONS

from tokenmill import LLM, SamplingParams, SettingsError
from tokenmill.kv.spec import MAX_DRAFT_TOKENS
from tokenmill.protocol.handoff import HEADER
from tokenmill.scheduler.speculation import SpeculationBudget
from tokenmill.worker.speculation.chooser import Chooser

CONFIG = {"num_hidden_layers": 5, "full_attn_idxs": [2], "block_auto_adjust_ff_dim": False}
KEY = "a key that both roles have"
PROMPT = random_tokens(150)
# Greedy, since the torch backend's rounding depends on the batch, and could tip a draw that is nearly even.
GREEDY = SamplingParams(max_tokens=40, ignore_eos=True, logprobs=3, temperature=0)
BACKENDS = {"cpu": {}, "torch": {"backend": "torch", "device": "cpu", "dtype": "float32"}}
# Another order of float32 sums, through five layers. A wrong state moves log probabilities by far more.
TORCH_TOLERANCE = 2e-3


@pytest.fixture(scope="module")
def lfm2(tmp_path_factory):
    return checkpoints.save(tmp_path_factory.mktemp("lfm2"), "lfm2", **CONFIG)


@pytest.fixture
def free_drafts(monkeypatch):
    """What a draft costs depends on the clock, and with a model this small none would pay."""
    monkeypatch.setattr(SpeculationBudget, "price", lambda self, seconds: -1e-9)
    monkeypatch.setattr(SpeculationBudget, "seconds_left", 1e9)
    monkeypatch.setattr("tokenmill.worker.speculation.draft_model._SAVING", 1e9)


class Engines:
    def __init__(self, folder, backend):
        self._folder, self._backend = folder, backend
        self._plain = self.open(enable_prefix_caching=False)

    def open(self, **settings):
        return LLM(self._folder, **{"threads": 1, "speculate": "off"} | BACKENDS[self._backend] | settings)

    def check(self, result, prompt, params=GREEDY):
        """Against the prompt alone, in one chunk, with no cache and no drafts."""
        is_chat = isinstance(prompt[0], dict)
        [plain] = self._plain.chat(prompt, params) if is_chat else self._plain.generate(prompt, params)
        assert plain.usage.cached_tokens == 0
        if self._backend == "cpu":
            assert result.choices == plain.choices
            return
        assert result.choices[0].token_ids == plain.choices[0].token_ids
        np.testing.assert_allclose(logprobs(result), logprobs(plain), atol=TORCH_TOLERANCE)


def logprobs(result):
    return [each.logprob for each in result.choices[0].logprobs]


@pytest.fixture(scope="module", params=BACKENDS)
def engines(request, lfm2):
    return Engines(lfm2, request.param)


def test_a_cache_hit_and_decoding_match_transformers(lfm2):
    llm = LLM(lfm2, quantization="none", threads=1)
    llm.generate(PROMPT, GREEDY)
    [result] = llm.generate(PROMPT, GREEDY)
    reply = result.choices[0].token_ids
    logits = checkpoints.expected_logits(lfm2, PROMPT + reply)[len(PROMPT) - 1 : -1]
    assert result.usage.cached_tokens == 144
    np.testing.assert_allclose(logprobs(result), log_softmax(logits, axis=1)[range(len(reply)), reply], atol=0.02)


def test_hits_at_a_prompts_end_a_replys_end_and_a_fork(engines):
    llm = engines.open()
    [first] = llm.generate(PROMPT, GREEDY)
    forks = [PROMPT[:100] + random_tokens(20, seed) for seed in (1, 2)]
    # Exactly one new token, so that its convolutions read the snapshot alone.
    next_turn = (PROMPT + first.choices[0].token_ids)[:177]
    for prompt, cached in ((PROMPT, 144), (next_turn, 176), (forks[0], 0), (forks[1], 96)):
        [result] = llm.generate(prompt, GREEDY)
        assert result.usage.cached_tokens == cached
        engines.check(result, prompt)


def test_the_second_chat_reuses_the_system_prompt(engines):
    llm = engines.open()
    system = {"role": "system", "content": "The quick brown fox asks a question. " * 6}
    first, second = ([system, {"role": "user", "content": text * 9}] for text in ("one two ", "hello "))
    llm.chat(first, GREEDY)
    [result] = llm.chat(second, GREEDY)
    assert result.usage.cached_tokens >= 48
    engines.check(result, second)


def test_choices_share_one_prefill(engines):
    results = engines.open().generate([PROMPT] * 3, GREEDY)
    assert [result.usage.cached_tokens for result in results] == [0, 144, 144]
    for result in results:
        engines.check(result, PROMPT)


@pytest.mark.parametrize("step_tokens", [1, 13])
def test_chunked_prefill(engines, step_tokens):
    prompt = PROMPT[:50]
    llm = engines.open(max_num_batched_tokens=step_tokens)
    for cached in (0, 48):
        [result] = llm.generate(prompt, GREEDY)
        assert result.usage.cached_tokens == cached
        engines.check(result, prompt)


def test_hits_from_disk_after_a_restart(engines, tmp_path):
    # The second engine also has a log for drafts, which is no part of a snapshot.
    for speculate, disk_tokens in (("off", 0), ("ngram", 144)):
        with contextlib.closing(engines.open(kv_disk_path=tmp_path, speculate=speculate)) as llm:
            [result] = llm.generate(PROMPT, GREEDY)
        assert result.timeline.disk_tokens == disk_tokens
        engines.check(result, PROMPT)


def test_preemption(engines):
    roomy = engines.open()._model.plan
    num_blocks = roomy.limits.cache.max_blocks(190) + 2 * roomy.limits.cache.max_blocks(20) + 2
    llm = engines.open(kv_cache_memory_bytes=roomy.kv // roomy.limits.blocks * num_blocks)
    prompts = [random_tokens(10, 1), random_tokens(10, 2), PROMPT]
    results = llm.generate(prompts, GREEDY)
    assert sum(result.timeline.preemptions for result in results) > 0
    for result, prompt in zip(results, prompts, strict=True):
        engines.check(result, prompt)


@pytest.mark.parametrize("num_right", [0, 5, MAX_DRAFT_TOKENS - 1])
def test_accepted_and_rejected_drafts_and_a_hit_on_what_they_left(engines, free_drafts, monkeypatch, num_right):
    longer = SamplingParams(max_tokens=70, ignore_eos=True, logprobs=3, temperature=0)
    truth = PROMPT + engines.open().generate(PROMPT, longer)[0].choices[0].token_ids

    def propose(self, slots, budget):
        """As many drafts as the log can take back, of which the first few are right."""
        for proposal in budget.open(budget.chunks):
            for depth, token in enumerate(truth[proposal.position :]):
                if not budget.offer(proposal, token if depth < num_right else token ^ 1, chance=1, source="test"):
                    break

    monkeypatch.setattr(Chooser, "propose", propose)
    llm = engines.open(speculate="ngram")
    [result] = llm.generate(PROMPT, longer)
    engines.check(result, PROMPT, longer)
    assert result.timeline.draft_tokens - result.timeline.accepted_tokens >= 2
    assert result.timeline.accepted_tokens >= 2 * num_right

    [next_turn] = llm.generate(truth[:209], GREEDY)
    assert next_turn.usage.cached_tokens == 208
    engines.check(next_turn, truth[:209])


def test_a_draft_model_with_only_attention(engines, tiny, free_drafts):
    # With so few tokens to choose from, even an unrelated model is often right.
    params = SamplingParams(max_tokens=60, logprobs=2, seed=3, logit_bias=dict.fromkeys([10, 11], 30))
    llm = engines.open(speculate=str(tiny))
    for cached in (0, 144):
        [result] = llm.generate(PROMPT, params)
        engines.check(result, PROMPT, params)
        assert result.usage.cached_tokens == cached
        assert 0 < result.timeline.accepted_tokens < result.timeline.draft_tokens


def test_a_draft_model_with_recurrent_state_is_refused_by_name(tiny, lfm2):
    with pytest.raises(SettingsError, match="a draft model cannot have recurrent state, as lfm2 does"):
        LLM(tiny, speculate=str(lfm2))


@pytest.mark.parametrize("backend", BACKENDS)
def test_kv_transfer_brings_the_kv_and_one_snapshot(lfm2, serve, backend):
    flags = [word for name, value in BACKENDS[backend].items() for word in (f"--{name}", value)]
    flags += ["--speculate", "off"]
    prefill, decode = (
        serve("--role", role, "--kv-transfer-key", KEY, *flags, model=lfm2) for role in ("prefill", "decode")
    )
    plain = LLM(lfm2, enable_prefix_caching=False, speculate="off", **BACKENDS[backend])
    # The second ends on a block's edge, and the third is a cache hit for the prefill engine.
    for prompt in (PROMPT, random_tokens(96, 1), PROMPT[:147]):
        body = {"prompt": prompt, "max_tokens": 40, "ignore_eos": True, "temperature": 0, "logprobs": 3}
        handoff = prefill.request(COMPLETIONS, body, {HEADER: "1"}).json
        before = decode.metric("vllm:iteration_tokens_total_sum")
        reply = decode.request(COMPLETIONS, body | handoff).json
        assert decode.request(f"/v1/requests/{reply['id']}").json["transfer"]["outcome"] == "pulled"
        assert decode.metric("vllm:iteration_tokens_total_sum") - before == len(prompt) % 16 + 39
        expected = logprobs(plain.generate(prompt, GREEDY)[0])
        tolerance = 0 if backend == "cpu" else TORCH_TOLERANCE
        np.testing.assert_allclose(reply["choices"][0]["logprobs"]["token_logprobs"], expected, rtol=0, atol=tolerance)


def test_a_miss_for_lack_of_a_snapshot_is_explained_as_that(lfm2, serve):
    server = serve(model=lfm2)
    for prompt in (PROMPT, PROMPT[:100] + [PROMPT[100] ^ 1] * 20):
        reply = server.request(COMPLETIONS, {"prompt": prompt, "max_tokens": 1}).json
    explanation = server.request(f"/v1/requests/{reply['id']}").json
    cache = explanation["cache"]
    assert (cache["outcome"], cache["diverged_at"], cache["cached_tokens"]) == ("no_snapshot", 100, 0)
    assert "96 more tokens had their KV cached" in explanation["summary"]

    reply = server.request(COMPLETIONS, {"prompt": PROMPT[:100] + [PROMPT[100] ^ 2] * 20, "max_tokens": 1}).json
    cache = server.request(f"/v1/requests/{reply['id']}").json["cache"]
    assert (cache["outcome"], cache["diverged_at"], cache["cached_tokens"]) == ("diverged", 100, 96)


def test_pipeline_stages_share_snapshots_through_memory_and_disk(lfm2, tmp_path):
    """The first stage has no attention layer."""
    engines = Engines(lfm2, "cpu")
    for disk_tokens in (0, 144):
        with contextlib.closing(
            engines.open(pipeline_parallel_size=2, pipeline_layers="2,3", kv_disk_path=tmp_path)
        ) as llm:
            results = llm.generate([PROMPT] * 2, GREEDY)
        assert (results[0].timeline.disk_tokens, results[1].usage.cached_tokens) == (disk_tokens, 144)
        for result in results:
            engines.check(result, PROMPT)
