"""Qwen3.5 and Gemma 4 through the whole engine on the torch backend, and their decode steps as graphs."""

import numpy as np
import pytest
import torch
from support import checkpoints, gemma_checkpoints, qwen_checkpoints
from support.devices import DEVICE, ON_GPU, QUIET, backend
from support.programs import model_logits, random_tokens

from tokenmill import LLM, SamplingParams
from tokenmill.backends.step import Chunk, ImageSpan, Sampling, StateBlocks
from tokenmill.backends.torch.ops import TorchOps
from tokenmill.backends.torch.program import TorchProgram
from tokenmill.checkpoint import open_checkpoint, read_model_spec
from tokenmill.kv.layout import CacheConfig
from tokenmill.models.decoder import Decoder
from tokenmill.scheduler.speculation import SpeculationBudget
from tokenmill.sizing.limits import Limits
from tokenmill.worker.speculation.chooser import Chooser

pytestmark = QUIET

CONFIGS = qwen_checkpoints.FAMILIES | gemma_checkpoints.FAMILIES
PROMPTS = [random_tokens(length, seed=length) for length in (1, 16, 50, 97)]
GREEDY = SamplingParams(max_tokens=24, temperature=0, logprobs=0, ignore_eos=True)


@pytest.fixture(scope="module", params=["qwen3_5", "gemma4"])
def folder(request, tmp_path_factory):
    # A near tie between experts would make rounding look like a fault.
    config = CONFIGS[request.param] | ({"top_k_experts": 8} if request.param == "gemma4" else {})
    return checkpoints.save(tmp_path_factory.mktemp(request.param), request.param, **config)


@pytest.fixture
def steps(monkeypatch):
    """For each chunk that runs: its pending row, its drafts, and the drafts that it replays."""
    seen = []
    forward = TorchProgram.forward

    def recording(self, step):
        seen.extend((chunk.pending_row, chunk.drafted, chunk.num_replayed) for chunk in step)
        forward(self, step)

    monkeypatch.setattr(TorchProgram, "forward", recording)
    return seen


def engine(folder, **settings):
    sizes = {"threads": 1, "max_num_seqs": 4, "max_num_batched_tokens": 64, "max_model_len": 256}
    return LLM(
        folder, backend="torch", device=DEVICE, dtype="float32", kv_cache_memory_bytes="16MiB", **sizes | settings
    )


def generate_and_check(llm, folder, prompts):
    """Each token must have the log probability that transformers gives it."""
    results = llm.generate(prompts, GREEDY, progress=False)
    for prompt, result in zip(prompts, results, strict=True):
        [choice] = result.choices
        logits = checkpoints.expected_logits(folder, prompt + choice.token_ids)[len(prompt) - 1 : -1]
        expected = torch.tensor(logits).log_softmax(1)[range(len(logits)), choice.token_ids]
        assert [each.logprob for each in choice.logprobs] == pytest.approx(expected.tolist(), abs=0.02)
    return results


def test_async_scheduling_and_cache_hits_match_transformers(folder, steps):
    llm = engine(folder)
    results = generate_and_check(llm, folder, PROMPTS)
    assert sum(pending_row >= 0 for pending_row, _, _ in steps) > 60
    longer = PROMPTS[2] + results[2].choices[0].token_ids + [5, 6, 7]
    [result] = generate_and_check(llm, folder, [longer])
    # Beyond the first prompt, so a decode wrote it.
    assert result.usage.cached_tokens == 64


def test_drafts_that_are_accepted_in_part_match_transformers(folder, steps, monkeypatch):
    prompt = PROMPTS[2]
    truth = prompt + engine(folder).generate(prompt, GREEDY)[0].choices[0].token_ids

    def propose(self, slots, budget):
        for proposal in budget.open(budget.chunks):
            num_right = proposal.position % 4
            for depth, token in enumerate(truth[proposal.position :][:4]):
                if not budget.offer(proposal, token if depth < num_right else token ^ 1, chance=1, source="test"):
                    break

    # What a draft costs depends on the clock, and with a model this small none would pay.
    monkeypatch.setattr(SpeculationBudget, "price", lambda self, seconds: -1e-9)
    monkeypatch.setattr(SpeculationBudget, "seconds_left", 1e9)
    monkeypatch.setattr(Chooser, "propose", propose)
    [result] = generate_and_check(engine(folder, speculate="ngram"), folder, [prompt])
    assert prompt + result.choices[0].token_ids == truth
    assert 0 < result.timeline.accepted_tokens < result.timeline.draft_tokens
    assert any(num_replayed for _, _, num_replayed in steps) == (folder.name.startswith("qwen"))


def test_in_bfloat16_only_the_logits_are_float32(folder, monkeypatch):
    """A wider activation would need kernels that were never checked, and would not fit a pipeline's next stage."""
    dtypes = []
    linear = TorchOps.linear

    def recording(self, x, weights):
        out = linear(self, x, weights)
        dtypes.extend([x.dtype, out.dtype])
        return out

    monkeypatch.setattr(TorchOps, "linear", recording)
    logits = model_logits(backend(False, "bfloat16", kv="bfloat16"), folder, PROMPTS[2])
    assert dtypes == [torch.bfloat16] * (len(dtypes) - 1) + [torch.float32]
    expected = checkpoints.expected_logits(folder, PROMPTS[2])
    assert np.median(np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1)) < 0.1


def test_a_padded_decode_after_an_image_matches_an_eager_one(folder):
    checkpoint = open_checkpoint(folder)
    model_spec = read_model_spec(checkpoint)
    on = backend(ON_GPU)
    cache = CacheConfig.of(model_spec.cache_specs, 32)
    per_request = cache.max_blocks(32, 32)
    limits = Limits(32, 4, 96, 4, 1 + 3 * per_request, cache=cache)
    model = Decoder(model_spec, checkpoint.weights(), on)
    eager, padded = (on.compile(model, limits) for _ in range(2))
    padded.capture()

    def chunk(request, start, end):
        blocks = list(range(1 + request * per_request, 1 + (request + 1) * per_request))
        own = blocks[2 * cache.num_tables :]
        return Chunk(
            request_id=request,
            tokens=random_tokens(32, request)[:end],
            prompt_length=20,
            start=start,
            end=end,
            logit_rows=1,
            blocks=blocks[: 2 * cache.num_tables],
            sampling=Sampling(temperature=0),
            images=[ImageSpan(start=2, length=12, grid_width=4)] * (request == 1),
            state=StateBlocks(read=own if start else [], write=own) if own else None,
        )

    for start, end, order in [(0, 20, [0, 1, 2]), (20, 21, [0, 1, 2]), (21, 22, [1, 2, 0])]:
        step = [chunk(request, start, end) for request in order]
        assert padded._graph_size(step) == (4 if start else 0)
        eager.run(step)
        padded.run(step)
        np.testing.assert_allclose(padded.logits(), eager.logits(), atol=2e-3)
