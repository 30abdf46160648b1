"""Random traffic through the real step loop and kernels, in a tiny pool. Each reply is what its request gets alone."""

import contextlib
import random
from collections import Counter, defaultdict

import msgspec
import numpy as np
import pytest
from support import checkpoints

from tokenmill import LLM
from tokenmill.backends.step import Sampling, StepTooLarge
from tokenmill.frontend.prepare import prepare_model
from tokenmill.ipc.messages import Abort, EngineRequest
from tokenmill.kv.block_pool import EvictionPriority
from tokenmill.scheduler.delta import Tile
from tokenmill.scheduler.speculation import SpeculationBudget
from tokenmill.settings import EngineSettings
from tokenmill.text.grammar.rules import GrammarSpec, Rules

MAX_MODEL_LEN = 192
STEP_TOKENS = 40
NUM_REQUESTS = 30
# Steps are sized by the clock, so a seed does not fix what happens. Several make every event sure to.
SEEDS = range(3)
TORCH = {"backend": "torch", "device": "cpu", "dtype": "float32"}
# Another order of float32 sums. Wrong KV or state moves log probabilities by far more.
TORCH_TOLERANCE = 2e-3
GRAMMAR = Rules(GrammarSpec('start: "0:" /(ab|cd|e){12,30}/', {}), None)
# With few tokens to choose from, drafts are often right and often wrong.
FEW_TOKENS = ((10, 30.0), (11, 29.0), (checkpoints.EOS, 25.0))


@pytest.fixture(scope="module", params=["lfm2", "gemma3_text"])
def model(request, tmp_path_factory):
    config = checkpoints.FAMILIES[request.param] | {"hidden_size": 128}
    return checkpoints.save(tmp_path_factory.mktemp(request.param), request.param, **config)


@pytest.fixture(autouse=True)
def free_drafts_and_retries(monkeypatch):
    monkeypatch.setattr(SpeculationBudget, "price", lambda self, seconds: -1e-9)
    monkeypatch.setattr(SpeculationBudget, "seconds_left", 1e9)
    monkeypatch.setattr("tokenmill.worker.speculation.draft_model._SAVING", 1e9)
    monkeypatch.setattr("tokenmill.engine.core._RETRY_SECONDS", 0)


def random_request(rng, first_id, stems):
    prompt = rng.choice(stems)[: rng.choice([1, 32, 49, 80, 120])] + rng.choices([10, 11], k=rng.choice([0, 1, 9]))
    tiles = []
    if len(prompt) > 30 and rng.random() < 0.2:
        image = rng.randrange(2)
        rows = np.random.default_rng(image).normal(size=(12, 128)).astype(np.float32)
        tiles.append(Tile(start=10, digest=bytes([image]) * 16, rows=rows.tobytes(), count=12, is_bidirectional=True))
    rules = rng.choice([None, None, None, GRAMMAR])
    max_tokens = rng.randint(1, 40)
    return EngineRequest(
        first_request_id=first_id,
        prompt_token_ids=prompt,
        sampling=Sampling(
            logit_bias=() if rules else FEW_TOKENS,
            frequency_penalty=rng.choice([0, 0, 0.1]),
            logprobs=0,
            prompt_logprobs=rng.choice([None] * 6 + [0]),
        ),
        seeds=[rng.getrandbits(60) for _ in range(rng.choice([1, 1, 1, 3]))],
        max_tokens=max_tokens,
        min_tokens=0 if rules else rng.choice([0, max_tokens // 2, max_tokens]),
        stop_token_ids=frozenset([checkpoints.EOS]),
        priority=rng.choice([0, 0, -1]),
        cache_salt=rng.choice([None] * 5 + ["salt"]),
        eviction_priority=rng.choice(list(EvictionPriority)),
        rules=rules,
        tiles=tiles,
        message_boundaries=sorted(rng.choices(range(len(prompt) + 1), k=rng.randrange(3))),
    )


def step(core, replies, counts):
    result = core.step()
    if result.events:
        counts["preempted"] += len(result.events.preempted)
        counts["reused"] += len(result.events.reused)
        counts["loaded"] += sum(loaded > 0 for _, _, loaded in result.events.reused)
    for output in result.outputs:
        assert output.finish_reason != "error"
        replies[output.request_id] += [(token, logprob) for token, logprob, _ in output.sampled]
        if output.num_draft_tokens:
            counts["accepted"] += len(output.sampled) - 1
            counts["rejected"] += output.num_draft_tokens + 1 - len(output.sampled)


def run_out_of_memory_at_times(owner, name, rng, counts):
    """After the call has done its work."""
    call = getattr(owner, name)

    def failing(*arguments):
        result = call(*arguments)
        if rng.random() < 0.01:
            counts["failed"] += 1
            raise StepTooLarge
        return result

    object.__setattr__(owner, name, failing)


def run_traffic(core, rng, counts):
    requests, replies, aborted = [], defaultdict(list), set()
    stems = [rng.choices(range(3, 300), k=120) for _ in range(2)]
    next_id = 0
    while len(requests) < NUM_REQUESTS or core.busy:
        # Bursts bring preemptions, and lulls bring drafts.
        arrival_rate = 0.4 if len(requests) % 10 < 4 else 0.02
        if len(requests) < NUM_REQUESTS and rng.random() < arrival_rate:
            request = random_request(rng, next_id, stems)
            next_id += len(request.seeds)
            requests.append(request)
            core.take(request)
            earlier = rng.choice(requests)
            if earlier.sampling.prompt_logprobs is None:
                stems.append(earlier.prompt_token_ids + [token for token, _ in replies[earlier.first_request_id]])
        if next_id and rng.random() < 0.02:
            victim = rng.randrange(max(0, next_id - 5), next_id)
            aborted.add(victim)
            core.take(Abort([victim]))
        step(core, replies, counts)
    assert core.step().load.num_used_blocks == 0
    return requests, replies, aborted


def check_traffic(model, seed, backend, *, fails=False, **settings):
    """Returns counts of what happened."""
    rng, counts = random.Random(seed), Counter()
    common = {"threads": 1, "max_model_len": MAX_MODEL_LEN, "speculate": "off"} | backend
    alone = LLM(model, enable_prefix_caching=False, **common)
    settings = common | settings | {"max_num_batched_tokens": STEP_TOKENS}
    plan = prepare_model(EngineSettings.parse({"model": model} | settings | {"kv_disk_path": None})).plan
    num_blocks = 3 * plan.limits.cache.max_blocks(MAX_MODEL_LEN, STEP_TOKENS) // 2
    pool_bytes = plan.kv // plan.limits.blocks * num_blocks
    with contextlib.closing(LLM(model, kv_cache_memory_bytes=pool_bytes, **settings)) as llm:
        core = llm._engine._core
        if fails:
            run_out_of_memory_at_times(core._runner, "forward", rng, counts)
            if backend:
                run_out_of_memory_at_times(core._runner.program, "sample", rng, counts)
            elif core._runner.chooser and core._runner.chooser.drafters[-1].name == "draft_model":
                run_out_of_memory_at_times(core._runner.chooser.drafters[-1]._model, "run", rng, counts)
        requests, replies, aborted = run_traffic(core, rng, counts)
        assert not core._runner.slots

    core = alone._engine._core
    for request in requests:
        for request_id, choice_seed in zip(request.request_ids, request.seeds, strict=True):
            expected = defaultdict(list)
            core.take(msgspec.structs.replace(request, first_request_id=request_id, seeds=[choice_seed]))
            while core.busy:
                step(core, expected, Counter())
            reply = replies[request_id]
            wanted = expected[request_id][: len(reply) if request_id in aborted else None]
            np.testing.assert_allclose(reply, wanted, rtol=0, atol=TORCH_TOLERANCE if backend else 0)
    return counts


def test_drafts_and_the_disk_tier(model, tmp_path):
    options = {"fails": True, "speculate": "ngram", "kv_disk_path": tmp_path}
    counts = sum((check_traffic(model, seed, {}, **options) for seed in SEEDS), Counter())
    assert counts.keys() == {"preempted", "reused", "loaded", "accepted", "rejected", "failed"}


def test_a_draft_model(model, tiny):
    counts = sum((check_traffic(model, seed, {}, fails=True, speculate=str(tiny)) for seed in SEEDS), Counter())
    assert counts.keys() == {"preempted", "reused", "accepted", "rejected", "failed"}


@pytest.mark.slow
def test_an_mtp_head(tmp_path):
    # A small state, so that several requests run at once.
    sizes = {"hidden_size": 128, "linear_num_key_heads": 1, "linear_num_value_heads": 1, "linear_value_head_dim": 16}
    model = checkpoints.save(tmp_path / "model", "qwen3_5", **checkpoints.FAMILIES["qwen3_5"] | sizes)
    options = {"fails": True, "speculate": "mtp", "kv_disk_path": tmp_path / "kv"}
    counts = sum((check_traffic(model, seed, {}, **options) for seed in SEEDS), Counter())
    assert counts.keys() >= {"reused", "accepted", "rejected", "failed"}


def test_pipeline_stages(model, tmp_path):
    options = {"pipeline_parallel_size": 2, "speculate": "suffix", "kv_disk_path": tmp_path}
    counts = sum((check_traffic(model, seed, {}, **options) for seed in SEEDS), Counter())
    assert counts.keys() == {"preempted", "reused", "loaded", "accepted", "rejected"}


def test_async_scheduling(model):
    counts = check_traffic(model, 3, TORCH, fails=True)
    assert min(counts[name] for name in ("preempted", "reused", "failed")) > 0
