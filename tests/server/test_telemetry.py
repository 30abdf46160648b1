import errno
import json
import os
from types import SimpleNamespace

import psutil
import pytest
from support.programs import random_tokens
from support.servers import INSTANT, eventually, refusal

from tokenmill.telemetry import access_log


def test_metrics_count_what_happened_under_vllms_names(serve):
    server = serve("--simulate", "--simulate-step-ms", 2, "--simulate-output-tokens", 9)
    server.complete(random_tokens(40))
    server.complete(random_tokens(40), max_tokens=4, stream=True)
    expected = {
        "prompt_tokens_total": 80,
        "generation_tokens_total": 14,
        "prefix_cache_queries_total": 80,
        "prefix_cache_hits_total": 32,
        "num_preemptions_total": 0,
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 12,
        "request_generation_tokens_sum": 14,
        "iteration_tokens_total_sum": 40 + 8 + 12,
    }
    assert {name: server.metric(f"vllm:{name}", model_name="tiny", engine="0") for name in expected} == expected
    assert [server.metric("vllm:request_success_total", finished_reason=r) for r in ("stop", "length")] == [1, 1]
    assert server.metric("vllm:cache_config_info", block_size="16") == 1

    phases = [server.metric(f"vllm:request_{phase}_time_seconds_sum") for phase in ("queue", "prefill", "decode")]
    assert min(phases) > 0
    assert sum(phases) == pytest.approx(server.metric("vllm:e2e_request_latency_seconds_sum"))


def test_drafts_accepted_with_the_first_token_do_not_shorten_tpot(serve):
    flags = ("--simulate", "--simulate-step-ms", 5, "--simulate-token-ms", 0, "--speculate", "suffix")
    server = serve(*flags, script=[{"tokens": list(range(100, 160))}])

    def totals():
        names = ("request_decode_time_seconds_sum", "request_time_per_output_token_seconds_sum")
        return [server.metric(f"vllm:{name}") for name in names]

    server.complete(random_tokens(40), max_tokens=60)
    before = totals()
    options = {"include_usage": True, "continuous_usage_stats": True}
    events = server.complete(random_tokens(40), max_tokens=60, stream=True, stream_options=options).events
    num_first = next(count for event in events if (count := event["usage"]["completion_tokens"]))
    decode_seconds, tpot_seconds = (now - then for now, then in zip(totals(), before, strict=True))
    assert num_first > 1
    assert tpot_seconds == pytest.approx(decode_seconds / (60 - num_first))


def test_the_access_log_has_lengths_and_times_but_no_text(server):
    reply = server.chat("greet my private friend " * 9, stop=["hidden"], cache_salt="pepper")
    line = server.log_line(reply.headers["X-Request-Id"])
    assert (line["v"], line["route"], line["status"], line["finish_reasons"]) == (
        1,
        "/v1/chat/completions",
        200,
        ["stop"],
    )
    assert all(line[name] == reply.json["usage"][name] for name in ("prompt_tokens", "completion_tokens"))
    assert 0 <= line["queue_ms"] <= line["first_token_ms"] <= line["total_ms"]
    refused = [server.chat("x", model="private"), server.request("/private?private")]
    lines = [line, *(server.log_line(other.headers["X-Request-Id"]) for other in refused)]
    assert not [word for word in ("private", "hidden", "pepper", "Hello") if word in json.dumps(lines)]


def test_prefix_hashes_agree_just_as_far_as_prompts_do_and_only_within_a_salt(server, serve):
    def hashes(running, prompt, **fields):
        reply = running.complete(prompt, max_tokens=1, **fields)
        return running.log_line(reply.headers["X-Request-Id"])["prefix_hashes"][0]

    prompt = random_tokens(200, 5)
    base, branch = hashes(server, prompt), hashes(server, [*prompt[:100], 2, *prompt[101:]])
    assert [a == b for a, b in zip(base, branch, strict=True)] == [True, False, False]
    assert not set(base) & {*hashes(server, prompt, cache_salt="a"), *hashes(serve(*INSTANT), prompt)}


def test_a_log_file_can_be_rotated(serve, tiny, tmp_path):
    assert "Cannot write the access log" in refusal(tiny, "--access-log", tmp_path / "no" / "log")
    path = tmp_path / "access.log"
    server = serve(*INSTANT, "--access-log", path)
    for _ in range(2):
        request_id = server.complete("a").headers["X-Request-Id"]
        assert json.loads(eventually(lambda: path.exists() and path.read_text()))["request_id"] == request_id
        path.rename(tmp_path / "old.log")


@pytest.mark.parametrize("to_file", [True, False])
def test_a_full_disk_costs_whole_lines_of_the_log(serve, tmp_path, to_file):
    path = tmp_path / "access.jsonl"
    server = serve(*INSTANT, *["--access-log", path] * to_file)

    def text():
        return path.read_text() if to_file else server.stdout

    def send(name, room):
        psutil.Process(server.process.pid).rlimit(psutil.RLIMIT_FSIZE, (room, psutil.RLIM_INFINITY))
        server.request("/v1/models", headers={"X-Request-Id": name})

    send("first", psutil.RLIM_INFINITY)
    eventually(lambda: text().endswith("\n"))
    send("lost", len(text()) + 20)
    eventually(lambda: server.metric("tokenmill:access_log_lost_total") == 1)
    send("last", psutil.RLIM_INFINITY)
    eventually(lambda: "last" in text())
    assert [json.loads(line)["request_id"] for line in text().splitlines()] == ["first", "last"]


def test_a_cut_line_is_not_taken_back_over_another_writers(tmp_path, monkeypatch):
    path, write = tmp_path / "both.log", os.write

    def fill(descriptor, data):
        if not path.stat().st_size:
            return write(descriptor, data[:3])
        write(descriptor, b"a warning\n")
        raise OSError(errno.ENOSPC, "No space")

    with path.open("ab") as file, monkeypatch.context() as patch:
        patch.setattr(access_log, "os", SimpleNamespace(**vars(os) | {"write": fill}))
        with pytest.raises(OSError, match="No space"):
            access_log._write_whole(file.fileno(), b"a whole line\n")
    assert path.read_text() == "a wa warning\n"
