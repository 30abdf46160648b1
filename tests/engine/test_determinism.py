"""A request's tokens and logprobs are bit-identical however it is run."""

import pytest
from support.programs import random_tokens

from tokenmill import LLM, SamplingParams
from tokenmill.backends.cpu import instruction_sets
from tokenmill.scheduler.seats import Seats

# The reply crosses the second of attention's spans, which are 256 tokens long.
PROMPT = random_tokens(490)
KV_BYTES_PER_TOKEN = {"auto": 256, "int8": 160}


@pytest.fixture
def preempted(monkeypatch):
    """The length of each sequence that gets preempted."""
    lengths, preempt = [], Seats._preempt
    monkeypatch.setattr(
        Seats, "_preempt", lambda self, s, plan: (lengths.append(len(s.tokens)), preempt(self, s, plan))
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


def test_scoring_a_reply_gives_the_logprobs_that_it_was_drawn_with(tiny):
    llm = LLM(tiny, max_num_batched_tokens=50)
    [drawn] = llm.generate(PROMPT, SamplingParams(max_tokens=40, ignore_eos=True, logprobs=2, seed=1))[0].choices
    [scored] = llm.generate(PROMPT + drawn.token_ids, SamplingParams(max_tokens=0, echo=True, logprobs=2))[0].choices
    assert [(x.logprob, x.top) for x in scored.logprobs[-40:]] == [(x.logprob, x.top) for x in drawn.logprobs]
