"""A request's tokens and logprobs are bit-identical however it is run."""

import numpy as np
import pytest
from scipy.special import log_softmax
from support import checkpoints, gemma_checkpoints
from support.programs import random_tokens

from tokenmill import LLM, SamplingParams
from tokenmill.backends.cpu import instruction_sets
from tokenmill.scheduler.admission import Admission

# The reply crosses the second of attention's spans, which are 256 tokens long.
PROMPT = random_tokens(490)
KV_BYTES_PER_TOKEN = {"auto": 256, "int8": 160}


@pytest.fixture
def preempted(monkeypatch):
    """The length of each sequence that gets preempted."""
    lengths, preempt = [], Admission.preempt
    monkeypatch.setattr(
        Admission, "preempt", lambda self, s, *rest: (lengths.append(len(s.token_ids)), preempt(self, s, *rest))
    )
    return lengths


@pytest.mark.parametrize("isa", instruction_sets())
@pytest.mark.parametrize(
    ("quantization", "kv"), [("int8", "auto"), ("int4", "auto"), ("none", "auto"), ("int8", "int8")]
)
@pytest.mark.parametrize(
    "sampling", [{"temperature": 0}, {"temperature": 1, "seed": 7, "top_p": 0.9, "presence_penalty": 0.5}], ids=str
)
def test_alone_crowded_chunked_cached_preempted_and_on_any_threads(tiny, preempted, isa, quantization, kv, sampling):
    params = SamplingParams(max_tokens=40, ignore_eos=True, logprobs=3, **sampling)

    def engine(**settings):
        return LLM(tiny, quantization=quantization, kv_cache_dtype=kv, instruction_set=isa, **{"threads": 2} | settings)

    def among(llm, others):
        crowd = [random_tokens(5 + 3 * seed, seed + 1) for seed in range(others)]
        return llm.generate([*crowd, PROMPT], [SamplingParams(max_tokens=70, ignore_eos=True)] * others + [params])[-1]

    llm = engine()
    alone, cached = among(llm, 0), among(llm, 0)
    assert (alone.usage.cached_tokens, cached.usage.cached_tokens) == (0, 480)
    runs = {
        "cached": cached,
        "one thread": among(engine(threads=1), 0),
        "among 7": among(engine(), 7),
        "among 63": among(engine(), 63),
        "chunked": among(engine(max_num_batched_tokens=13), 2),
        "preempted": among(engine(kv_cache_memory_bytes=608 * KV_BYTES_PER_TOKEN[kv], speculate="off"), 3),
    }
    assert max(preempted) > len(PROMPT)
    assert len(set(alone.choices[0].token_ids)) > 5
    for name, run in runs.items():
        assert run.choices == alone.choices, name


@pytest.mark.parametrize("family", [*checkpoints.FAMILIES, "gemma4"])
def test_every_family_is_the_same_however_it_is_run(tmp_path, preempted, family):
    config = (checkpoints.FAMILIES | gemma_checkpoints.FAMILIES)[family]
    folder = checkpoints.save(tmp_path / "model", family, **config)
    params = SamplingParams(max_tokens=40, ignore_eos=True, logprobs=3, seed=3)
    crowd, others = (
        [random_tokens(30 + seed, seed + 1) for seed in range(7)],
        [SamplingParams(max_tokens=150, ignore_eos=True)] * 7,
    )
    llm = LLM(folder, threads=1, kv_disk_path=tmp_path / "disk")
    [alone], [cached] = llm.generate(PROMPT, params), llm.generate(PROMPT, params)
    llm.close()
    [restored] = LLM(folder, kv_disk_path=tmp_path / "disk").generate(PROMPT, params)
    plan = llm._model.plan
    cache = plan.limits.cache
    num_blocks = cache.max_blocks(530, 13) + 8 * cache.num_tables
    if cache.state:
        # So that the whole crowd starts, and then runs out of KV.
        num_blocks += (len(crowd) - 1) * cache.state.num_state_blocks
    memory = plan.kv // plan.limits.blocks * num_blocks
    tight = LLM(folder, kv_cache_memory_bytes=memory, max_num_batched_tokens=13)
    for run in (
        cached,
        restored,
        *(each.generate([*crowd, PROMPT], [*others, params])[-1] for each in (LLM(folder), tight)),
    ):
        assert run.choices == alone.choices
    assert preempted
    assert cached.usage.cached_tokens == restored.usage.cached_tokens == 480

    # Blocks are freed behind the window here, and nowhere in transformers.
    [exact] = LLM(folder, quantization="none", max_num_batched_tokens=50).generate(PROMPT, params)[0].choices
    logits = checkpoints.expected_logits(folder, PROMPT + exact.token_ids)[len(PROMPT) - 1 : -1]
    expected = log_softmax(logits, axis=1)[range(40), exact.token_ids]
    assert np.quantile(np.abs([each.logprob for each in exact.logprobs] - expected), 0.9) < 0.02


@pytest.mark.parametrize(("family", "options"), [("mistral", {}), ("gemma3_text", {"num_hidden_layers": 7})])
def test_a_windowed_model_reuses_a_prompt_that_is_resent_or_changed_at_its_end(tmp_path, family, options):
    """Case 37."""
    folder = checkpoints.save(tmp_path, family, sliding_window=64, **options)
    llm, cold, prompt = LLM(folder), LLM(folder, enable_prefix_caching=False), random_tokens(512)
    assert llm._model.plan.limits.cache.windowed
    params = SamplingParams(max_tokens=100, ignore_eos=True, logprobs=5, seed=1)
    for tokens, reused in ((prompt, 0), (prompt, 496), (prompt[:-10] + random_tokens(10, seed=1), 496)):
        [result] = llm.generate(tokens, params)
        assert result.usage.cached_tokens == reused
        assert result.choices == cold.generate(tokens, params)[0].choices


def test_a_draft_model_changes_nothing_for_a_windowed_model(tmp_path):
    folder, params = (
        checkpoints.save(tmp_path, "gpt_oss", **checkpoints.FAMILIES["gpt_oss"]),
        SamplingParams(max_tokens=60, seed=1),
    )
    assert (
        LLM(folder, speculate=str(folder)).generate(PROMPT, params)[0].choices
        == LLM(folder).generate(PROMPT, params)[0].choices
    )


def test_scoring_a_reply_gives_the_logprobs_that_it_was_drawn_with(tiny):
    llm = LLM(tiny, max_num_batched_tokens=50)
    [drawn] = llm.generate(PROMPT, SamplingParams(max_tokens=40, ignore_eos=True, logprobs=2, seed=1))[0].choices
    [scored] = llm.generate(PROMPT + drawn.token_ids, SamplingParams(max_tokens=0, echo=True, logprobs=2))[0].choices
    assert [(x.logprob, x.top) for x in scored.logprobs[-40:]] == [(x.logprob, x.top) for x in drawn.logprobs]
