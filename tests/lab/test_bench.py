"""Timing here is checked only by bounds that a slow machine cannot break. benchmarks/generator.py has the accuracy."""

import asyncio
import json
import os
import signal
import socket
import ssl
import threading
import time

import pytest
import trustme
from aiohttp import web
from support.endpoints import DONE, DROP, event, refusal, rows, tokens, usage, words_of
from support.servers import INSTANT, eventually, free_port

WORD = event({"content": " word"})


def test_a_closed_loop_sends_just_what_was_asked(lab, mock):
    endpoint = mock(lambda body, _: tokens(body, 0.05, 0.002))
    result = lab.bench(endpoint, "--requests 12 --concurrency 3 --input-tokens 1k --output-tokens 10")
    assert (result["succeeded"], result["failed"], len(endpoint.seen)) == (12, 0, 12)
    assert endpoint.peak <= 3 == result["peak_in_flight"]
    assert {(len(words_of(each.body)), each.body["max_tokens"], each.body["model"]) for each in endpoint.seen} == {
        (1000, 10, "mock")
    }
    assert 49 <= result["ttft_ms"]["min"] <= result["ttft_ms"]["p99"] <= result["e2e_ms"]["max"]
    assert result["gap_ms"]["count"] == 12 * 9
    assert result["output_tokens_per_s"] == pytest.approx(120 / result["duration_s"], rel=0.01)


def test_waiting_in_the_client_counts_as_latency(lab, mock):
    endpoint = mock(lambda body, _: tokens(body, 0.2))
    result = lab.bench(endpoint, "--requests 10 --rate 20 --arrivals even --max-concurrency 1 --output-tokens 1")
    last = rows(result)[-1]
    assert last["start_s"] == pytest.approx(0.45, abs=0.002)
    # On an idle machine the mock's own figure is 1,550 ms.
    assert 1535 < 1000 * (endpoint.seen[-1].ended - endpoint.seen[0].arrived) - 450 < last["e2e_ms"] + 250
    assert last["e2e_ms"] > 1535
    assert result["rate_missed"]
    assert "The rate was missed: 20 requests/s were due" in result["printed"]


def test_an_open_loop_does_not_wait_for_replies(lab, mock):
    everyone = asyncio.Barrier(20)
    endpoint = mock(lambda body, _: [everyone.wait, *tokens(body)])
    assert lab.bench(endpoint, "--requests 20 --rate 100")["succeeded"] == endpoint.peak == 20


def test_a_second_run_does_not_measure_the_prefix_cache(lab, mock):
    earlier = []

    def caching(body, _):
        words = words_of(body)
        cached = max((len(os.path.commonprefix([words, other])) for other in earlier), default=0)  # noqa: RUF071
        earlier.append(words)
        return tokens(body, cached=cached)

    endpoint, flags = mock(caching), "--requests 30 --concurrency 1 --input-tokens 200-400 --output-tokens 2-9"
    first, second = lab.bench(endpoint, flags), lab.bench(endpoint, flags)
    lengths = [[(row["input_tokens"], row["output_tokens"]) for row in rows(each)] for each in (first, second)]
    assert lengths[0] == lengths[1]
    for result in (first, second):
        assert (result["cache"], result["cache_hit_share"] < 0.01) == ("cold", True)
        assert "Cache hits" in result["printed"]

    flags = "--requests 4 --concurrency 1 --input-tokens 100 --set traffic.prefix_tokens=300"
    cold, warm = lab.bench(endpoint, flags), lab.bench(endpoint, f"{flags} --warmup 2")
    assert cold["cache_hit_share"] == pytest.approx(0.75 * 3 / 4, abs=0.01)
    assert (cold["ttft_cached_ms"]["count"], cold["ttft_uncached_ms"]["count"]) == (3, 1)
    assert (warm["cache"], warm["succeeded"], warm["warmup"]["succeeded"]) == ("warm", 4, 2)
    assert warm["cache_hit_share"] == pytest.approx(0.75, abs=0.01)


@pytest.mark.parametrize(("owner", "num_salts"), [("tokenmill", 4), ("tokenmill-gateway", 4), ("openai", 0)])
def test_no_run_or_pass_over_a_trace_can_draft_from_anothers_replies(lab, mock, owner, num_salts):
    endpoint = mock(routes={"/v1/models": {"object": "list", "data": [{"id": "mock", "owned_by": owner}]}})
    turns = [{"from": "human", "value": "Why is the sky blue?"}, {"from": "gpt", "value": "Air scatters blue light."}]
    trace = lab.write("chats.json", json.dumps([{"conversations": turns}] * 2))
    for _ in range(2):
        lab.bench(endpoint, f"--trace {trace} --concurrency 1 --requests 4")
    salts = [each.body.get("cache_salt") for each in endpoint.seen]
    assert len(salts) == 8
    assert salts[::2] == salts[1::2]
    assert len(set(salts) - {None}) == num_salts


def test_a_role_chunk_and_reasoning_are_timed_apart(lab, mock):
    def bundled(body, _):
        steps = [event({"role": "assistant"}), 0.2]
        for n in range(10):
            steps += [0.1, event({"reasoning" if n < 4 else "content": "x" * 20}, usage=usage(body, 5 * n + 5))]
        return [*steps, event(finish="length"), DONE]

    [row] = rows(lab.bench(mock(bundled), "--requests 1 --output-tokens 50"))
    assert row["ttft_ms"] > 295
    assert row["first_visible_ms"] > 695
    assert row["first_visible_ms"] - row["ttft_ms"] == pytest.approx(sum(row["gaps_ms"][:4]), abs=0.1)
    assert row["tpot_ms"] == pytest.approx(sum(row["gaps_ms"]) / 45, abs=0.01)


@pytest.mark.parametrize("users", [250, 1000])
def test_the_client_has_no_cap_of_its_own(lab, mock, users):
    everyone = asyncio.Barrier(users)
    endpoint = mock(lambda body, _: [everyone.wait, *tokens(body)])
    assert lab.bench(endpoint, f"--concurrency {users} --output-tokens 2")["succeeded"] == 2 * users
    assert endpoint.peak == users


def test_a_run_that_the_client_holds_up_says_so(lab, mock):
    endpoint = mock(lambda body, _: tokens(body, 0.1))
    with lab.start("bench", endpoint.url, "--requests", 20, "--concurrency", 2, "--json", "-") as process:
        eventually(lambda: endpoint.seen)
        process.send_signal(signal.SIGSTOP)
        time.sleep(1)
        process.send_signal(signal.SIGCONT)
        out, err = process.communicate()
    assert json.loads(out)["client_limited"]
    assert "This run is client-limited" in err


FAULTS = {
    "503": (refusal(503, "busy"), "refused"),
    "500": (refusal(500, "boom"), "error"),
    "redirect": (web.Response(status=307, headers={"Location": "/v1/chat/completions"}), "error"),
    "dropped": ([WORD, DROP], "cut"),
    "dropped before its end mark": ([WORD, event(finish="stop"), DROP], "cut"),
    "ended early": ([WORD], "cut"),
    "closed politely": ([WORD, DONE], "cut"),
    "not a stream": (web.Response(text="<html>"), "cut"),
    "error event": ([WORD, {"error": {"message": "engine died"}}, DONE], "error"),
    "aborted": ([WORD, event(finish="abort"), DONE], "error"),
    "filtered": ([WORD, event(finish="content_filter"), DONE], "refused"),
    "declined": ([event({"refusal": "No."}, "stop"), DONE], "refused"),
    "garbled": ([WORD, b"data: {oops\n\n", event(finish="stop"), DONE], "error"),
    "empty": ([event(finish="stop"), DONE], "error"),
    "silent": ([WORD, 60], "timeout"),
}


def test_each_way_to_fail_counts_against_the_target(lab, mock):
    faults = list(FAULTS.values())
    endpoint = mock(lambda body, n: faults[n][0] if n < len(faults) else tokens(body))
    result = lab.bench(endpoint, "--requests 22 --concurrency 1 --timeout 2 --set targets.error_rate=100%")
    assert [row["outcome"] for row in rows(result)] == [outcome for _, outcome in faults] + ["ok"] * 7
    assert (result["succeeded"], result["failed"], result["good_share"] <= 0.35) == (7, 15, True)
    assert result["ttft_ms"]["count"] == 7
    assert (result["targets_met"], result["targets"][0]["value"]) == (False, None)


def test_nothing_succeeding_is_an_exit_status(lab, mock):
    result = lab.bench(mock(lambda *_: refusal(400, "maximum context length \x1b[2J is 10")), "--requests 2", status=3)
    assert "--length-scale" in result["printed"]
    assert "\x1b" not in result["printed"]


def test_an_endpoint_that_is_absent_or_not_http_is_named(lab):
    assert "connection refused" in lab.run("bench", f"127.0.0.1:{free_port()}", status=1)
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def greet():
            with listener.accept()[0] as connection:
                connection.recv(4096)
                connection.sendall(b"SSH-2.0\r\n")

        threading.Thread(target=greet).start()
        assert "not HTTP" in lab.run("bench", f"127.0.0.1:{listener.getsockname()[1]}", status=1)
    assert not (lab.folder / "runs").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_run_that_is_stopped_keeps_what_it_had(lab, mock, number):
    endpoint = mock(lambda body, n: tokens(body, 60 if n >= 5 else 0))
    record = lab.folder / "run.jsonl"
    with lab.start("bench", endpoint.url, "--concurrency", 1, "--record", record, "--json", "-") as process:
        eventually(lambda: len(endpoint.seen) == 6 and record.read_text().count('"row":"request"') == 5)
        process.send_signal(number)
        out, _ = process.communicate()
    if number != signal.SIGKILL:
        result = json.loads(out)
        assert process.returncode == 130
        assert [result[name] for name in ("succeeded", "failed", "unfinished", "interrupted")] == [5, 0, 1, True]
    assert "cut short" in lab.run("compare", record, record, status=4)


def test_conversations_resend_their_history_and_are_costed_whole(lab, mock):
    endpoint = mock(lambda body, n: refusal(503, "busy") if n == 4 else tokens(body, cached=10))
    workload = """
traffic: {input_tokens: 100, output_tokens: 10, turns: 3, think_time: 50ms}
load: {requests: 6}
prices: {hour: 3600, input: 1, cached_input: 0.5, output: 10}
"""
    result = lab.bench(endpoint, f"--workload {lab.write('w.yaml', workload)}")
    assert [len(words_of(each.body)) for each in endpoint.seen] == [100, 210, 320] * 2
    assert endpoint.seen[2].body["messages"][:3] == endpoint.seen[1].body["messages"]
    assert endpoint.seen[1].body["messages"][1] == {"role": "assistant", "content": " word" * 10}
    talks, (by_hour, by_token) = result["conversations"], result["cost"]
    assert (talks["succeeded"], talks["failed"]) == (1, 1)
    assert talks["seconds"]["p50"] > 0.095
    assert by_token["per_conversation"] == pytest.approx((600 + 30 * 0.5 + 30 * 10) / 1e6)
    assert by_token["per_successful_request"] == pytest.approx((1000 + 50 * 0.5 + 50 * 10) / 5e6)
    assert by_hour["per_million_tokens"] == pytest.approx(result["duration_s"] / 1100e-6, rel=0.01)


def test_tenants_have_their_own_keys_fields_and_habits(lab, mock):
    endpoint = mock(lambda body, _: [*tokens(body)[:6], 60] if body["user"] == "leaving" else tokens(body))
    workload = """
traffic:
  output_tokens: 10
  tenants:
    - {name: urgent, request: {priority: -1}, api_key_env: URGENT_KEY, targets: {e2e: {p50: 0.001ms}}}
    - {name: slow, read_rate: 50/s}
    - {name: leaving, cancel_after: 3}
load: {requests: 24, concurrency: 8}
targets: {e2e: {p95: 1min}}
"""
    flags = f"--workload {lab.write('w.yaml', workload)} --api-key shared-key"
    assert "URGENT_KEY, which is not set" in lab.run("bench", endpoint.url, *flags.split(), status=1)
    result = lab.bench(endpoint, flags, env={"URGENT_KEY": "urgent-key"})
    assert {(s.body["user"], s.body.get("priority"), s.headers["authorization"]) for s in endpoint.seen} == {
        ("urgent", -1, "Bearer urgent-key"),
        ("slow", None, "Bearer shared-key"),
        ("leaving", None, "Bearer shared-key"),
    }
    assert 0 < result["cancelled"] == result["tenants"]["leaving"]["cancelled"] == 24 - result["succeeded"]
    assert all(row["e2e_ms"] >= 199 for row in rows(result) if row["tenant"] == "slow")
    assert result["tenants"]["slow"]["tpot_ms"] is None
    assert [check["tenant"] for check in result["targets"] if check["met"] is False] == ["urgent"]
    eventually(lambda: not endpoint.open)


def test_a_slow_reader_holds_the_server_back(lab, mock):
    endpoint = mock(lambda body, _: [*[event({"content": "x" * 100_000})] * 200, event(finish="stop"), DONE])
    lab.bench(endpoint, "--requests 1 --set traffic.read_rate=100/s")
    assert endpoint.seen[0].ended - endpoint.seen[0].arrived > 0.5


def test_fields_that_a_hosted_api_refuses_are_given_up(lab, mock):
    def strict(body, _):
        for name in ("ignore_eos", "continuous_usage_stats"):
            if name in json.dumps(body):
                return refusal(400, f"Unknown parameter: '{name}'.")
        if "max_tokens" in body:
            return refusal(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
        return tokens({**body, "max_tokens": 5})

    result = lab.bench(mock(strict), "--requests 8")
    assert (result["succeeded"], result["failed"]) == (8, 0)
    assert "refused ignore_eos" in result["printed"]
    assert "only 8% of the tokens asked for" in result["printed"]


def test_no_secret_reaches_the_record_or_another_host(lab, mock):
    metrics = mock(lambda *_: refusal(500, ""), {"/metrics": 'sglang:num_running_reqs{a="b c"} 3.0\n'})
    routes = {
        "/v1/models": {"data": [{"id": "m", "owned_by": "sglang"}]},
        "/server_info": {"version": "1.2", "tp_size": 2, "api_key": "their-secret", "port": 1},
    }
    endpoint = mock(lambda *_: refusal(403, "bad key my-secret-key"), routes)
    flags = f"--requests 1 --api-key my-secret-key --header X-Team:team-secret --metrics-url {metrics.url}/metrics"
    result = lab.bench(endpoint, flags, status=3)
    assert endpoint.seen[0].headers["x-team"] == "team-secret"
    assert (result["server"]["version"], result["server"]["settings"]) == ("1.2", {"tp_size": 2})
    assert rows(result, "metrics")[0]["samples"] == {'sglang:num_running_reqs{a="b c"}': 3}
    assert "secret" not in result["printed"] + json.dumps(rows(result) + rows(result, "header")).replace(
        str(lab.folder), ""
    )
    assert "authorization" not in metrics.last_headers


def test_tls_is_verified(lab, mock):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    endpoint = mock(tls=context)
    assert "TLS failed" in lab.run("bench", endpoint.url, status=1)
    trusted = {"SSL_CERT_FILE": str(lab.write("ca.pem", authority.cert_pem.bytes()))}
    assert lab.bench(endpoint, "--requests 9 --set traffic.read_rate=10000", env=trusted)["succeeded"] == 9


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--rate 2 --concurrency 2", "--rate: give a concurrency or a rate, not both"),
        ("--requests 0", "--requests: input should be greater than 0"),
        ("--input-tokens many", "--input-tokens: 'many' is not a whole number"),
        ("--arrivals replay --rate 1", "replay needs a trace"),
        ("--trace absent.csv", "absent.csv: No such file"),
        ("--repeats 5", "no effect without --sweep"),
        ("--json .", "it is a folder"),
        ("--record w.yaml", "File exists"),
        ("--workload w.yaml", "The workload is for other, but the endpoint lists mock"),
        ("--workload w.yaml --sweep", "needs a latency target"),
        ("--metrics-url URL/absent", "gave no Prometheus metrics"),
    ],
)
def test_bad_flags_are_refused_before_any_load(lab, mock, flags, message):
    endpoint = mock()
    lab.write("w.yaml", "model: other")
    assert message in lab.run("bench", endpoint.url, *flags.replace("URL", endpoint.url).split(), status=1)
    assert not endpoint.seen


@pytest.mark.parametrize("api", ["chat", "completions", "messages"])
def test_against_our_server_the_record_has_its_settings_and_metrics(lab, serve, api):
    server = serve(*INSTANT, "--max-num-seqs", 7, key="a-key")
    assert "Give --api-key" in lab.run("bench", server.url, status=1)
    result = lab.bench(server, f"--requests 10 --api {api} --label rack=7", env={"TOKENMILL_API_KEY": "a-key"})
    assert (result["succeeded"], result["output_tokens"]["mean"], result["labels"]) == (10, 64, {"rack": "7"})
    assert result["input_tokens"]["mean"] == pytest.approx(256, rel=0.08)
    found = result["server"]
    assert (found["engine"], found["context"], found["settings"]["max_num_seqs"]) == ("tokenmill", 1024, 7)
    assert found["hardware"]["cores"] >= 1
    assert "a-key" not in server.request("/server_info").text
    [generated] = [v for name, v in rows(result, "metrics")[-1]["samples"].items() if "generation_tokens_total" in name]
    assert generated == 640


def test_a_duration_ends_the_sending(lab, mock):
    result = lab.bench(
        mock(), "--rate 20 --arrivals even --duration 0.5 --set traffic.turns=2 --set traffic.think_time=1h"
    )
    assert (result["succeeded"], result["conversations"]) == (5, None)


@pytest.mark.parametrize("turns", [1, 3])
def test_a_user_who_is_thinking_at_the_end_sends_no_more(lab, mock, turns):
    flags = f"--concurrency 2 --duration 20 --set traffic.turns={turns} --set traffic.think_time=1h"
    assert lab.bench(mock(), flags)["succeeded"] == 2
