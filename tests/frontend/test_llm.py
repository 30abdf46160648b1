"""The Python API, on a real model's kernels."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import checkpoints
from support.programs import random_tokens
from support.servers import HELLO

from tokenmill import LLM, EngineError, InvalidRequestError, SamplingParams, SettingsError
from tokenmill.worker.model_runner import ModelRunner


def greedy(**fields):
    return SamplingParams(**{"temperature": 0, "max_tokens": 12, "ignore_eos": True} | fields)


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(tiny, quantization="none", default_max_tokens=30)


def tokens_of(llm, params):
    return llm.generate("hello", params)[0].choices[0].token_ids


def test_a_batch_comes_back_in_order_with_its_own_params(llm):
    results = llm.generate(["hello", [5, 6, 7], "world"], [greedy(max_tokens=n) for n in (9, 1, 4)])
    assert [result.usage.completion_tokens for result in results] == [9, 1, 4]
    assert results[1].prompt_token_ids == [5, 6, 7]
    assert results[2].choices == llm.generate("world", greedy(max_tokens=4))[0].choices
    assert llm.generate([]) == []


def test_chat_takes_one_conversation_or_several(llm):
    [one], [first, _] = llm.chat(HELLO, greedy()), llm.chat([HELLO, HELLO * 2], greedy())
    assert one.choices == first.choices
    assert llm.detokenize(one.prompt_token_ids) == "<s><|turn|>user\nhello</s><|turn|>assistant\n"


def test_streams_interleave_and_join_to_the_batch_result(tiny):
    # Accepted drafts come several to a delta.
    llm = LLM(tiny, quantization="none", speculate="off")
    pairs = list(zip(llm.stream("hello", greedy()), llm.stream(HELLO, greedy()), strict=True))
    assert "".join(delta.text for delta, _ in pairs) == llm.generate("hello", greedy())[0].text
    assert "".join(delta.text for _, delta in pairs) == llm.chat(HELLO, greedy())[0].text
    assert [delta.finish_reason for delta, _ in pairs] == [None] * 11 + ["length"]


def test_leaving_a_stream_cancels_it(llm):
    for _ in llm.stream("hello", greedy(max_tokens=900)):
        break
    llm.generate("x", greedy(max_tokens=1))
    assert not llm._engine._core.busy


def test_threads_can_share_an_engine(llm):
    prompts = [random_tokens(20, seed) for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda prompt: llm.generate(prompt, greedy())[0].choices, prompts))
    assert results == [result.choices for result in llm.generate(prompts, greedy())]


def test_an_interrupt_leaves_no_uncomputed_block_in_the_cache(tiny, monkeypatch):
    llm, prompt = LLM(tiny), random_tokens(100)
    other = llm.stream("x", greedy())
    next(other)
    with monkeypatch.context() as patch:
        patch.setattr(ModelRunner, "collect", lambda _: (_ for _ in ()).throw(KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            llm.generate(prompt, greedy())
    with pytest.raises(EngineError, match="interrupted"):
        list(other)
    assert llm.generate(prompt, greedy()) == LLM(tiny).generate(prompt, greedy())


def test_choices_differ_but_repeat_with_their_seed(llm):
    def texts(**fields):
        return [tuple(c.token_ids) for c in llm.generate("hello", greedy(temperature=1, n=3, **fields))[0].choices]

    assert texts(seed=1) == texts(seed=1)
    assert len({*texts(seed=1), *texts(seed=2), *texts(), *texts(), *texts(seed=-1), *texts(seed=-1)}) == 18


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}, {"temperature": 1e-40}], ids=str)
def test_the_narrowest_filters_are_greedy(llm, narrow):
    assert tokens_of(llm, greedy(**{"temperature": 2} | narrow)) == tokens_of(llm, greedy())


@pytest.mark.parametrize("penalty", [{"repetition_penalty": 50}, {"presence_penalty": 2}, {"frequency_penalty": 2}])
def test_a_penalty_breaks_a_loop(llm, penalty):
    def repeats(**fields):
        return tokens_of(llm, greedy(max_tokens=60, logit_bias={77: 4}, **fields)).count(77)

    assert repeats(**penalty) < repeats()


def test_logit_bias_forces_and_forbids(llm):
    assert tokens_of(llm, greedy(logit_bias={77: 100})) == [77] * 12
    first = tokens_of(llm, greedy())[0]
    assert first not in tokens_of(llm, greedy(logit_bias={first: -100}))


def test_min_tokens_holds_back_the_end(llm):
    eager = {"logit_bias": {checkpoints.EOS: 100, 9: 90}, "ignore_eos": False, "stop_token_ids": [9]}
    assert tokens_of(llm, greedy(**eager)) == [checkpoints.EOS]
    tokens = tokens_of(llm, greedy(min_tokens=5, **eager))
    assert (len(tokens), tokens.index(checkpoints.EOS), 9 in tokens) == (6, 5, False)


def test_the_default_cap_gives_way_to_the_context_and_to_min_tokens(llm):
    assert len(tokens_of(llm, greedy(max_tokens=None))) == 30
    assert len(tokens_of(llm, greedy(max_tokens=None, min_tokens=40))) == 40
    assert llm.generate(random_tokens(1020), greedy(max_tokens=None))[0].usage.completion_tokens == 4


def test_echo_scores_the_prompt_as_transformers_does_even_when_it_is_cached(llm, tiny):
    prompt = random_tokens(200)
    llm.generate(prompt, greedy())
    [choice] = llm.generate(prompt, greedy(max_tokens=0, echo=True, logprobs=1))[0].choices
    logits = checkpoints.expected_logits(tiny, prompt)[:-1]
    expected = (logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))[range(199), prompt[1:]]
    assert (choice.logprobs[0].logprob, choice.token_ids) == (None, [])
    np.testing.assert_allclose([item.logprob for item in choice.logprobs[1:]], expected, atol=0.01)


def test_sampling_defaults_come_from_the_model(tiny, tmp_path, llm):
    folder = checkpoints.copy(tiny, tmp_path)
    checkpoints.edit_json(folder / "generation_config.json", do_sample=True, top_k=1, max_new_tokens=12)
    tuned = LLM(folder, quantization="none")
    assert tokens_of(tuned, SamplingParams(ignore_eos=True)) == tokens_of(llm, greedy())
    assert tokens_of(tuned, SamplingParams(ignore_eos=True, top_k=0, seed=0)) != tokens_of(llm, greedy())


def test_the_cache_can_be_salted_or_switched_off(llm, tiny):
    def cached(engine, **fields):
        return engine.generate(random_tokens(40, 99), greedy(**fields))[0].usage.cached_tokens

    assert [cached(llm, cache_salt=salt) for salt in ("a", "b", None, "a")] == [0, 0, 0, 32]
    uncached = LLM(tiny, enable_prefix_caching=False)
    assert [cached(uncached), cached(uncached)] == [0, 0]


def test_bad_arguments_are_named(llm, tiny):
    with pytest.raises(InvalidRequestError, match=r"prompt: 400 is not a token id .* item 1"):
        llm.generate(["fine", [400]])
    with pytest.raises(InvalidRequestError, match="params: "):
        llm.generate(["a", "b"], [greedy()])
    with pytest.raises(InvalidRequestError, match="temperature: "):
        SamplingParams(temperature=-1)
    with pytest.raises(InvalidRequestError, match="max_token: "):
        SamplingParams(max_token=1)
    with pytest.raises(SettingsError, match="Did you mean quantization"):
        LLM(tiny, quantisation="int4")


def test_generating_imports_neither_torch_nor_transformers(tiny):
    program = (
        f"import sys, tokenmill; tokenmill.LLM({str(tiny)!r}).generate('a', tokenmill.SamplingParams(max_tokens=1));"
        "print({'torch', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_a_cut_prompt_is_flagged(llm, caplog):
    results = llm.generate([[5, 6, 7], [5, 6]], greedy(max_tokens=1, truncate_prompt_tokens=2))
    assert [(result.prompt_token_ids, result.is_truncated) for result in results] == [([6, 7], True), ([5, 6], False)]
    assert "cut 1 of 2 prompts" in caplog.text
