"""Shedding, fair shares and the disk tier, over HTTP."""

import contextlib
import select
import signal

import pytest
from support.programs import random_tokens
from support.servers import COMPLETIONS, eventually, finish

SLOW = ("--simulate", "--simulate-step-ms", 50, "--simulate-token-ms", 0)
ENDLESS = {"prompt": "a", "ignore_eos": True, "max_tokens": 1000}


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_that_would_only_wait_and_miss_gets_a_status_to_retry(serve, stream):
    server = serve(*SLOW, "--max-num-seqs", 1, "--target-ttft-ms", 500)
    with contextlib.closing(server.open(COMPLETIONS, ENDLESS)):
        eventually(lambda: server.load() == (1, 0))
        patient = server.open(COMPLETIONS, {"prompt": "a", "max_tokens": 1, "service_tier": "flex"})
        reply = server.complete(["b", "c"], n=2, stream=stream)
        assert (reply.status, reply.json["error"]["code"], reply.headers["Retry-After"]) == (503, "overloaded", "1")
        eventually(lambda: server.metric("tokenmill:requests_shed_total", reason="overloaded") == 1)
        explanation = server.request(f"/v1/requests/{reply.headers['X-Request-Id']}").json
        assert (explanation["error"], "too busy" in explanation["summary"]) == ("overloaded", True)
    assert finish(patient).status == 200
    eventually(server.is_idle)


@pytest.mark.parametrize(
    ("flooder", "light"),
    [
        (lambda n: ("a", {"user": "flood"}), ("a", {"safety_identifier": "light"})),
        (lambda n: ("a", {"user": str(n), "priority": -1000}), ("b", {})),
        (lambda n: ("a", {"service_tier": "batch"}), ("a", {})),
    ],
    ids=["another user", "another key", "batch work"],
)
def test_a_caller_who_holds_every_place_gives_way(serve, flooder, light):
    server = serve(*SLOW, "--max-num-seqs", 2, "--max-num-queued-reqs", 5, "--api-key", "a", "b")

    def start(key, fields, body):
        return server.open(COMPLETIONS, body | fields, {"Authorization": f"Bearer {key}"})

    with contextlib.ExitStack() as stack:
        flood = [start(*flooder(n), ENDLESS | {"stream": n < 2}) for n in range(5)]
        for connection in flood:
            stack.callback(connection.close)
        eventually(lambda: server.load() == (2, 3))
        assert finish(start(*light, {"prompt": "a", "max_tokens": 2})).status == 200
        [displaced] = eventually(lambda: [c for c in flood[2:] if select.select([c.sock], [], [], 0)[0]])
        reply = finish(displaced)
        assert (reply.status, reply.headers["Retry-After"], "gave way" in reply.text) == (503, "1", True)
        assert server.metric("vllm:num_preemptions_total") == 1
    eventually(server.is_idle)


def test_a_prompt_comes_from_disk_after_a_restart_for_its_own_key_only(serve, tmp_path):
    flags = ("--kv-disk-path", tmp_path / "kv", "--api-key", "a", "b")
    body = {"prompt": random_tokens(900), "max_tokens": 3, "temperature": 0, "logprobs": 2, "include_timeline": True}

    def send(server, key):
        return server.request(COMPLETIONS, body, {"Authorization": f"Bearer {key}"}).json

    server = serve(*flags)
    cold = send(server, "a")
    server.process.send_signal(signal.SIGTERM)
    assert server.process.wait(60) == 0
    server = serve(*flags)
    other, warm = send(server, "b"), send(server, "a")
    assert [reply["timeline"]["disk_tokens"] for reply in (cold, other, warm)] == [0, 0, 896]
    assert warm["choices"] == cold["choices"]
    assert server.metric("vllm:external_prefix_cache_hits_total") == 896
