"""Whole models and the whole engine on the torch backend."""

import importlib.util
import json

import numpy as np
import pytest
import torch
from support import checkpoints, skips
from support.devices import DEVICE, KERNELS, NARROW, ON_GPU, QUIET, backend, few_splits  # noqa: F401
from support.programs import assert_logits, model_logits, random_tokens

from tokenmill import LLM, CheckpointError, SamplingParams, SettingsError
from tokenmill.backends.step import Chunk, Sampling
from tokenmill.backends.torch.batch import buckets
from tokenmill.backends.torch.program import TorchProgram
from tokenmill.checkpoint import open_checkpoint, read_model_spec
from tokenmill.kv.layout import CacheConfig
from tokenmill.models.decoder import Decoder
from tokenmill.sizing.limits import Limits
from tokenmill.worker.torch_runner import TorchRunner

pytestmark = [QUIET, pytest.mark.usefixtures("few_splits")]

# A bare source tree has none.
HAS_NATIVE_KERNELS = importlib.util.find_spec("tokenmill.backends.cpu._portable") is not None
TOKENS = random_tokens(81)
PROMPTS = [random_tokens(length, seed=length) for length in (1, 15, 16, 40, 97, 200)]
SIZES = {"threads": 1, "max_num_seqs": 8, "max_num_batched_tokens": 64}


def engine(folder, **settings):
    return LLM(
        folder,
        **{"backend": "torch", "device": DEVICE, "dtype": "float32", "kv_cache_memory_bytes": "8MiB"}
        | SIZES
        | settings,
    )


def replies(llm, prompts=PROMPTS, **fields):
    params = [
        SamplingParams(**{"max_tokens": 30 + n, "seed": n, "ignore_eos": True} | fields) for n in range(len(prompts))
    ]
    return [[choice.token_ids for choice in result.choices] for result in llm.generate(prompts, params, progress=False)]


def in_step(llm):
    """Stops it from planning ahead."""
    llm._engine._runners[0].fills_pending_tokens = False
    llm._engine._core = llm._engine._start()
    return llm


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    return checkpoints.save(tmp_path_factory.mktemp("windowed"), "qwen2", **checkpoints.FAMILIES["qwen2"])


@KERNELS
@pytest.mark.parametrize("family", checkpoints.FAMILIES)
def test_every_family_matches_transformers(tmp_path, fused, family):
    folder = checkpoints.save(tmp_path, family, **checkpoints.FAMILIES[family])
    # The interpreter is slow, so it gets little more than the longest window.
    tokens = TOKENS[:51] if fused and not ON_GPU else TOKENS
    expected = checkpoints.expected_logits(folder, tokens)
    assert_logits(model_logits(backend(fused), folder, tokens, len(tokens) - 1), expected, folder)
    for dtype in NARROW if ON_GPU else [] if fused else ["bfloat16", "float16"]:
        errors = model_logits(backend(fused, dtype, kv=dtype), folder, tokens, 40) - expected
        assert np.median(np.linalg.norm(errors, axis=1) / np.linalg.norm(expected, axis=1)) < (
            0.1 if dtype[0] == "b" else 0.02
        )


@KERNELS
def test_padded_steps_change_nothing_and_reuse_their_buffers(windowed, fused):
    architecture, ours = read_model_spec(checkpoint := open_checkpoint(windowed)), backend(fused)
    limits = Limits(64, 7, 64, 64, 64, cache=CacheConfig.of(architecture.cache_specs, 64))
    model = Decoder(architecture, checkpoint.weights(), ours)
    eager, padded = (ours.compile(model, limits) for _ in range(2))
    if ON_GPU and not fused:
        pytest.skip(skips.expected("plain kernels wait for the device, so they are never captured"))
    padded.capture()
    assert buckets(7) == [1, 2, 4, 7]

    def chunk(sequence, start, end):
        blocks = list(range(8 * sequence, 8 * sequence + 8))
        return Chunk(sequence, random_tokens(64, sequence)[:end], end, start, end, 1, blocks, Sampling(temperature=0))

    ends, addresses = [30, 1, 15, 16, 2, 3, 4], set()
    steps = [
        [chunk(sequence, 0, end) for sequence, end in enumerate(ends[:4])],
        [chunk(s, 0, ends[s]) for s in (4, 5, 6)],
    ]
    for members in (range(7), [0, 2, 3], [1], range(5), [6, 0]):
        steps.append([chunk(sequence, ends[sequence], ends[sequence] + 1) for sequence in members])
        ends = [end + (sequence in members) for sequence, end in enumerate(ends)]
    for step in steps:
        assert padded.run(step) == eager.run(step)
        np.testing.assert_allclose(padded.logits(), eager.logits(), atol=2e-3)
        addresses.add(padded._logits.data_ptr() if step[0].start else None)
    assert len(addresses - {None}) == 1
    # Block 0 has what was stored while capturing.
    torch.testing.assert_close(
        *(each.cache.stripes[:, 1:].view(torch.float16) for each in (padded, eager)), atol=5e-3, rtol=0
    )


@pytest.mark.parametrize(
    "fields", [{}, {"top_p": 0.8, "n": 2}, {"ignore_eos": False, "stop_token_ids": list(range(3, 30))}], ids=str
)
def test_planning_ahead_gives_the_tokens_of_the_cpu_backend(windowed, monkeypatch, fields):
    ahead, submit = [], TorchRunner.forward
    monkeypatch.setattr(
        TorchRunner,
        "forward",
        lambda self, step: (ahead.extend(c.pending_row for c in step.chunks), submit(self, step)),
    )
    llm = engine(windowed)
    drawn = replies(llm, **fields)
    assert sum(row >= 0 for row in ahead) > len(ahead) / 2
    assert drawn == replies(in_step(engine(windowed)), **fields)
    if not ON_GPU and HAS_NATIVE_KERNELS:
        # This build attends in float32, as the torch engine does. 16-bit integers would tip a rare near tie.
        assert drawn == replies(LLM(windowed, quantization="none", instruction_set="portable"), **fields)
    # What was computed while its token was still unknown is found again.
    longer = PROMPTS[3] + replies(llm, PROMPTS[3:4], max_tokens=42)[0][0]
    assert llm.generate(longer, SamplingParams(max_tokens=1))[0].usage.cached_tokens == 80


def test_grammars_penalties_scores_and_aborts_mix_with_steps_planned_ahead(windowed):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    params = [
        SamplingParams(max_tokens=60, seed=1, ignore_eos=True, logprobs=2),
        SamplingParams(max_tokens=9, seed=2, frequency_penalty=2, repetition_penalty=1.5, min_tokens=9),
        SamplingParams(max_tokens=200, seed=3, structured_outputs={"json": schema}),
        SamplingParams(max_tokens=0, echo=True, logprobs=1),
        SamplingParams(max_tokens=300, seed=5, stop=["e"]),
        SamplingParams(max_tokens=1, seed=6),
    ]
    ours, plain = (llm.generate(PROMPTS, params) for llm in (engine(windowed), in_step(engine(windowed))))
    assert [each.text for each in ours] == [each.text for each in plain]
    assert type(json.loads(ours[2].text)["ok"]) is bool
    expected = torch.tensor(checkpoints.expected_logits(windowed, PROMPTS[3])).log_softmax(1)[range(39), PROMPTS[3][1:]]
    assert [each.logprob for each in ours[3].choices[0].logprobs[1:]] == pytest.approx(expected.tolist(), abs=0.02)


@pytest.mark.parametrize("limit", [40, 3])
def test_running_out_of_memory_preempts_and_retries_smaller(windowed, monkeypatch, caplog, limit):
    llm, prompts = engine(windowed, enforce_eager=True), [*PROMPTS, PROMPTS[-1][:150]]
    expected, compute = replies(engine(windowed), prompts), TorchProgram._compute

    def cramped(self, batch):
        if len(batch.tokens) > limit:
            raise torch.OutOfMemoryError
        return compute(self, batch)

    monkeypatch.setattr(TorchProgram, "_compute", cramped)
    assert replies(llm, prompts) == expected
    assert 0 < caplog.text.count("ran out of memory") < 15


def test_a_passing_lack_of_memory_fails_no_one_and_steps_grow_back(windowed, monkeypatch):
    llm, compute, sizes = engine(windowed, enforce_eager=True), TorchProgram._compute, []
    expected = replies(engine(windowed), PROMPTS[:1])

    def flaky(self, batch):
        sizes.append(len(batch.tokens))
        if len(sizes) in (5, 6):
            raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED")
        return compute(self, batch)

    monkeypatch.setattr(TorchProgram, "_compute", flaky)
    assert replies(llm, PROMPTS[:1]) == expected
    replies(llm, PROMPTS[-1:])
    assert max(sizes) == 64


def test_a_step_that_fails_takes_its_drafts_back_from_a_grammar(windowed, monkeypatch):
    llm, compute, failed = engine(windowed, enforce_eager=True, speculate="ngram"), TorchProgram._compute, []

    def flaky(self, batch):
        if len(failed) < 2 and 1 < len(batch.tokens) < 30:
            failed.append(batch)
            raise torch.OutOfMemoryError
        return compute(self, batch)

    monkeypatch.setattr(TorchProgram, "_compute", flaky)
    params = SamplingParams(
        max_tokens=200, temperature=0, structured_outputs={"choice": [text := "q1w2e3r4t5y6u7" * 4]}
    )
    assert (llm.generate(text, params)[0].text, len(failed)) == (text, 2)


def test_a_pattern_for_a_table_is_refused(windowed):
    with pytest.raises(SettingsError, match="stay floats"):
        engine(windowed, layer_quantization="lm_head=int4")


@pytest.mark.parametrize("tier", ["kv_host_bytes", "kv_disk_path"])
def test_evicted_blocks_come_back_from_a_colder_tier(windowed, tmp_path, tier):
    llm = engine(windowed, kv_cache_memory_bytes=40 * 2048, **{tier: tmp_path if "disk" in tier else "1MiB"})
    [first] = llm.generate(PROMPTS[-1], params := SamplingParams(max_tokens=5, seed=1))
    for seed in range(12):
        llm.generate(random_tokens(300, seed), params)
    cold, loads = llm._engine._runners[0].offload_tier, []
    cold.load = lambda *given, load=cold.load: (loads.append(given), load(*given))[1]
    [again] = llm.generate(PROMPTS[-1], params)
    assert len(loads) >= 12
    assert (again.usage.cached_tokens, again.text) == (192, first.text)


@pytest.mark.parametrize("drafts", ["ngram", "model"])
def test_speculation_changes_nothing(windowed, drafts):
    fast = engine(windowed, speculate=drafts if drafts == "ngram" else str(windowed))
    assert replies(fast, PROMPTS[3:4], temperature=0) == replies(engine(windowed), PROMPTS[3:4], temperature=0)


def test_a_weight_beyond_the_type_is_named(windowed, tmp_path):
    folder = checkpoints.copy(windowed, tmp_path)
    checkpoints.edit_tensors(folder, lambda tensors: tensors["model.layers.1.mlp.up_proj.weight"][0].fill_(1e6))
    with pytest.raises(CheckpointError, match=r"up_proj is damaged: .* float16"):
        engine(folder, dtype="float16")


@pytest.mark.skipif(not ON_GPU, reason=skips.expected("needs a GPU"))
@pytest.mark.filterwarnings("ignore:Synchronization debug mode is a prototype feature")
@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_a_step_never_waits_for_the_gpu(tmp_path, family):
    program = engine(checkpoints.save(tmp_path, family, **checkpoints.FAMILIES[family]))._engine._runners[0].program
    sampling, blocks = (
        Sampling(top_k=5, top_p=0.9, logprobs=2, presence_penalty=1, logit_bias=((1, 1),)),
        list(range(8)),
    )
    try:
        torch.cuda.set_sync_debug_mode("error")
        pending = []
        for start, end in ((0, 30), (30, 31)):
            step = [Chunk(0, TOKENS[:end], 30, start, end, 1, blocks, sampling)]
            program.forward(step)
            pending.append(program.sample(step))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(each.wait()[0][0][0] >= 0 for each in pending)
