"""Ranks as real processes."""

import contextlib
import os
import signal
import socket
import time

import numpy as np
import psutil
import pytest
from scipy.special import log_softmax
from support import checkpoints, ggufs, qwen_checkpoints
from support.programs import assert_logits, random_tokens
from support.servers import COMPLETIONS, eventually, finish, refusal

from tokenmill import LLM, EngineError, SamplingParams
from tokenmill.backends.step import Sampling
from tokenmill.frontend.prepare import prepare_model
from tokenmill.ipc.link import Link, Refused
from tokenmill.kv.block_tables import TableChanges
from tokenmill.scheduler.delta import NewRequest, ScheduledChunk, StepDelta
from tokenmill.settings import EngineSettings
from tokenmill.worker.factory import create_runner

TOKENS = random_tokens(70)
FOREVER = {"prompt": "hello", "max_tokens": 1000, "ignore_eos": True, "n": 16}
PP2, TP2 = {"pipeline_parallel_size": 2}, {"tensor_parallel_size": 2}
EP2 = TP2 | {"enable_expert_parallel": True}


def is_gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def log_softmax_of(folder, **layout):
    """Of every token at every position, from two steps that are in flight together and then a step of one token."""
    settings = EngineSettings(
        model=str(folder), backend="torch", dtype="float32", kv_cache_memory_bytes="4MiB", **layout
    )
    with contextlib.closing(create_runner(prepare_model(settings).engine_config, lambda _: None)) as runner:
        request = NewRequest(request_id=0, num_prompt_tokens=70, sampling=Sampling(logprobs=400, prompt_logprobs=400))
        tables = [list(range(5 * table, 5 * table + 5)) for table in range(runner.limits.cache.num_tables)]
        chunks = [ScheduledChunk(0, a, b, b - a, samples=b == 70) for a, b in ((0, 40), (40, 69), (69, 70))]
        chunks[0].new_token_ids, chunks[0].table_changes = TOKENS, [TableChanges(0, tables)]
        steps, draws = [StepDelta(chunks=[chunk]) for chunk in chunks], []
        steps[0].new_requests = [request]
        for batch in [steps[:2], steps[2:]] if layout else [[step] for step in steps]:
            for step in batch:
                runner.update_slots(step)
                runner.forward(step)
                runner.sample({})
            draws += [draw for _ in batch for draw in runner.collect().sampled]
        return np.array([[value for _, value in sorted(top)] for _, _, top in draws])


@pytest.mark.parametrize(
    ("family", "layout"),
    [("llama", TP2), ("llama", PP2), ("granitemoe", EP2), ("qwen2", TP2 | PP2), ("gpt_oss", EP2 | PP2)],
    ids=["tp2", "pp2", "ep2", "tp2-pp2", "ep2-pp2"],
)
def test_ranks_match_one_process_within_rounding(tmp_path, family, layout):
    folder = checkpoints.save(tmp_path, family, **checkpoints.FAMILIES[family])
    actual, expected = log_softmax_of(folder, **layout), log_softmax_of(folder)
    assert actual.shape == (70, 400)
    assert_logits(actual, expected, folder)
    assert np.median(np.abs(actual - expected).max(axis=1)) < 1e-3
    assert not [child for child in psutil.Process().children() if "rank" in " ".join(child.cmdline())]


def test_ranks_keep_recurrent_state_and_its_snapshots_from_a_gguf_file(tmp_path):
    folder = checkpoints.save(tmp_path, "qwen3_5_moe", **qwen_checkpoints.FAMILIES["qwen3_5_moe"])
    path = tmp_path / "model.gguf"
    ggufs.write(folder, path)
    params = SamplingParams(max_tokens=12, ignore_eos=True, logprobs=1, seed=0)
    with contextlib.closing(LLM(path, dtype="float32", kv_cache_memory_bytes="8MiB", **EP2 | PP2)) as llm:
        [first] = llm.generate(TOKENS, params)
        [again] = llm.generate(TOKENS, params)
    assert again.usage.cached_tokens == 64
    for result in (first, again):
        [choice] = result.choices
        logits = checkpoints.expected_logits(folder, TOKENS + choice.token_ids)[len(TOKENS) - 1 : -1]
        expected = log_softmax(logits, axis=1)[range(12), choice.token_ids]
        assert np.quantile(np.abs([each.logprob for each in choice.logprobs] - expected), 0.9) < 0.02


@pytest.mark.parametrize(("family", "layers"), [("llama", "1,1"), ("gemma3_text", "1,4,2"), ("granitemoe", "1,1")])
def test_a_cpu_pipeline_is_bit_identical_crowded_preempted_constrained_and_from_disk(tmp_path, family, layers):
    folder = checkpoints.save(tmp_path / "model", family, **checkpoints.FAMILIES[family])
    kinds = [
        {"temperature": 0, "ignore_eos": True},
        {"presence_penalty": 0.5, "n": 2, "min_tokens": 60},
        {"echo": True},
        {"structured_outputs": {"regex": "(hello world, ){4,}[a-z ]+"}, "temperature": 0},
    ]
    prompts = [random_tokens(20 + 23 * seed, seed % 3) for seed in range(8)]
    params = [SamplingParams(max_tokens=90, seed=n, logprobs=2, **kinds[n % 4]) for n in range(8)]
    with contextlib.closing(LLM(folder, speculate="off")) as llm:
        expected = [result.choices for result in llm.generate(prompts, params)]
        kv = llm._model.plan.kv // llm._model.plan.limits.blocks * llm._model.plan.limits.cache.max_blocks(400, 48)
    layout = {"pipeline_parallel_size": layers.count(",") + 1, "pipeline_layers": layers, "max_num_batched_tokens": 48}
    for tight in (True, False):
        sizes = (
            {"kv_cache_memory_bytes": 4 * kv if family == "gemma3_text" else kv, "max_model_len": 300} if tight else {}
        )
        with contextlib.closing(LLM(folder, **layout, **sizes, kv_disk_path=tmp_path / "kv")) as llm:
            results = llm.generate(prompts, params)
        assert [result.choices for result in results] == expected
        assert any(result.timeline.preemptions for result in results) == tight
        assert tight or any(result.timeline.disk_tokens for result in results)


def test_ranks_listen_on_loopback_and_only_to_their_driver(serve):
    server = serve("-tp", 2, "-pp", 2)
    ranks = server.engine.children()
    listening = [each.laddr for rank in ranks for each in rank.net_connections() if each.status == psutil.CONN_LISTEN]
    assert (len(ranks), {address.ip for address in listening}) == (4, {"127.0.0.1"})
    [own] = [each.laddr for each in ranks[0].net_connections() if each.fd == int(ranks[0].cmdline()[-3])]
    with pytest.raises(Refused, match="another key"):
        Link.connect(own, b"a guess", 5)
    with socket.create_connection(own) as stranger:
        stranger.sendall(b"GET / HTTP/1.1\r\n" * 10)
    assert server.complete("hello", max_tokens=3, ignore_eos=True).json["usage"]["completion_tokens"] == 3
    assert all(server.metric("tokenmill:rank_busy_seconds_total", rank=str(rank)) > 0 for rank in range(4))


@pytest.mark.parametrize(
    ("flags", "rank", "fault", "cause"),
    [
        (("-pp", 2), 0, signal.SIGKILL, "rank 0 ended"),
        (("-pp", 2, "--rank-timeout", 3), 1, signal.SIGSTOP, "rank 1 was silent for 3 s"),
        (("-tp", 2), 1, signal.SIGKILL, "rank 1 ended"),
    ],
    ids=["dead", "hung", "dead in a collective"],
)
def test_a_lost_rank_fails_its_requests_leaves_no_orphan_and_the_group_restarts(serve, flags, rank, fault, cause):
    server = serve(*flags)
    before, ranks = (
        server.complete("hello", temperature=0, max_tokens=8).content,
        sorted(server.engine.children(), key=lambda p: p.pid),
    )
    waiting = server.open(COMPLETIONS, FOREVER)
    eventually(lambda: server.load()[0])
    ranks[rank].send_signal(fault)
    reply = finish(waiting)
    assert (reply.status, "is being restarted" in reply.text) == (500, True)
    eventually(lambda: "ready again" in server.stderr, 120)
    assert cause in server.stderr
    assert all(map(is_gone, ranks))
    assert server.complete("hello", temperature=0, max_tokens=8).content == before
    assert server.is_idle()


def test_an_idle_group_is_watched_and_ranks_end_with_a_killed_engine_or_server(serve):
    server = serve("-pp", 2)
    server.engine.children()[1].kill()
    eventually(lambda: server.stderr.count("ready again") == 1)
    for victim in (server.engine, psutil.Process(server.process.pid)):
        ranks = server.engine.children()
        ranks[0].suspend()
        victim.kill()
        eventually(lambda ranks=ranks: all(map(is_gone, ranks)))
        eventually(lambda victim=victim: victim.pid == server.process.pid or server.stderr.count("ready again") == 2)


def test_open_requests_finish_after_a_signal_to_the_whole_process_group(serve):
    server = serve("-pp", 2)
    ranks, waiting = server.engine.children(), server.open(COMPLETIONS, FOREVER)
    eventually(lambda: server.load()[0])
    os.killpg(server.process.pid, signal.SIGTERM)
    assert finish(waiting).json["usage"]["completion_tokens"] == 16_000
    assert server.process.wait(30) == 0
    eventually(lambda: all(map(is_gone, ranks)))


def test_the_python_api_starts_new_ranks_after_losing_one(tiny):
    params = SamplingParams(max_tokens=5, temperature=0)
    with contextlib.closing(LLM(tiny, **PP2, rank_timeout=1.5)) as llm:
        # Time in which nobody listens is not silence.
        time.sleep(2)
        before = llm.generate("hello", params)[0].choices
        next(child for child in psutil.Process().children() if "rank" in " ".join(child.cmdline())).kill()
        with pytest.raises(EngineError, match="rank 0 ended"):
            llm.generate("hello", params)
        assert llm.generate("hello", params)[0].choices == before


def test_a_rank_that_cannot_load_says_why(tiny, tmp_path):
    folder = checkpoints.copy(tiny, tmp_path)
    checkpoints.edit_tensors(folder, lambda tensors: tensors["model.layers.1.mlp.up_proj.weight"].fill_(float("nan")))
    assert "rank 1 failed: Tensor model.layers.1.mlp.gate_proj or" in refusal(folder, "-pp", 2, "--port", 0)
