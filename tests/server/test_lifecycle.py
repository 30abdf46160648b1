"""Start, health, engine faults and shutdown."""

import contextlib
import os
import signal
import socket

import openai
import psutil
import pytest
from support import checkpoints
from support.programs import random_tokens
from support.servers import COMPLETIONS, INSTANT, eventually, finish, free_port, refusal

PACED = ("--simulate", "--simulate-step-ms", 20, "--simulate-token-ms", 0)
ENDLESS = {"prompt": "a", "ignore_eos": True, "max_tokens": 1000, "stream": True}


def health(server):
    with contextlib.suppress(ConnectionError):
        reply = server.request("/health")
        return reply.status, reply.json["status"]


def test_health_and_requests_wait_for_the_warm_up(serve):
    server = serve("--port", port := free_port(), wait=False)
    server.port = port
    server.engine.suspend()
    assert eventually(lambda: health(server)) == (503, "loading")
    assert server.complete("a").headers["Retry-After"] == "1"
    server.engine.resume()
    eventually(lambda: health(server) == (200, "ready"))
    for part in ("weights", "KV cache", "overhead", "Conversations that fit", "Threads: "):
        assert part in server.stderr


def test_a_killed_engine_fails_open_requests_and_comes_back(serve):
    server = serve(*PACED)
    unstreamed = server.open(COMPLETIONS, ENDLESS | {"stream": False})
    with server.sdk() as client:
        stream = client.completions.create(model="tiny", prompt="a", stream=True, extra_body=ENDLESS)
        eventually(lambda: server.load() == (2, 0))
        server.engine.kill()
        with pytest.raises(openai.APIError, match="stopped unexpectedly"):
            list(stream)
    assert finish(unstreamed).status == 500
    eventually(lambda: health(server) == (200, "ready"))
    assert server.complete("a", max_tokens=2).status == 200
    assert server.metric("tokenmill:engine_restarts_total") == 1
    eventually(server.is_idle)


def test_a_crash_ends_a_stream_with_an_error_and_no_done(serve):
    reply = serve(*INSTANT, script=[{"crash_after": 3}]).complete("a", stream=True)
    assert [event.get("error", {}).get("code") for event in reply.events] == [None, None, None, "engine_error"]
    assert "[DONE]" not in reply.text


def test_a_restart_that_fails_is_tried_again(serve, tiny, tmp_path):
    folder = checkpoints.copy(tiny, tmp_path)
    server = serve(model=folder)
    (folder / "model.safetensors").rename(folder / "away")
    server.engine.kill()
    eventually(lambda: "model.safetensors is missing" in server.stderr)
    assert health(server) == (503, "restarting")
    (folder / "away").rename(folder / "model.safetensors")
    eventually(lambda: health(server) == (200, "ready"))


def test_health_follows_progress(serve):
    script = [{"match": "freeze", "stall_seconds": 600}]
    server = serve(*PACED, "--stall-timeout", 1.5, "--max-num-batched-tokens", 1, script=script)
    # Three seconds of prefill with no token, but in many steps.
    assert server.complete(random_tokens(150), max_tokens=1).status == 200
    assert (health(server), server.metric("tokenmill:engine_restarts_total")) == ((200, "ready"), 0)

    reply = server.complete("freeze")
    assert (reply.status, "no progress for 1.5 s" in reply.text) == (500, True)
    assert health(server) == (503, "restarting")
    eventually(lambda: health(server) == (200, "ready"))


def test_a_frozen_engine_is_replaced_even_after_its_clients_have_left(serve):
    server = serve(*INSTANT, "--stall-timeout", 0.5)
    server.engine.suspend()
    assert server.complete("a", timeout=0.05).status == 504
    eventually(lambda: server.metric("tokenmill:engine_restarts_total") == 1)


def test_sigterm_lets_open_streams_finish_and_refuses_new_ones(serve):
    server = serve(*PACED)
    engine, stream = server.engine, server.open(COMPLETIONS, ENDLESS | {"max_tokens": 30})
    eventually(lambda: server.load() == (1, 0))
    engine.suspend()
    os.killpg(server.process.pid, signal.SIGTERM)
    eventually(lambda: health(server) == (503, "draining"))
    assert server.complete("a").json["error"]["code"] == "draining"
    engine.resume()
    assert finish(stream).text.endswith("[DONE]\n\n")
    assert server.process.wait(30) == 0
    assert not engine.is_running()


def test_streams_that_outlast_the_drain_get_an_error(serve):
    server = serve(*PACED, "--drain-timeout", 0.2)
    stream = server.open(COMPLETIONS, ENDLESS)
    eventually(lambda: server.load() == (1, 0))
    server.process.terminate()
    reply = finish(stream)
    assert reply.events[-1]["error"]["code"] == "draining"
    assert server.process.wait(30) == 0
    assert server.log_line(reply.headers["X-Request-Id"])["error"] == "draining"


def test_the_engine_does_not_outlive_a_killed_server(serve):
    server = serve()
    engine = server.engine
    server.process.kill()

    def ended():
        try:
            return engine.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert eventually(ended)


def test_a_port_in_use_is_explained(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in refusal(tiny, "--port", taken.getsockname()[1])
