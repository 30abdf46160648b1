"""Timelines, and why a request was slow."""

import contextlib

import pytest
from support.programs import random_tokens
from support.servers import CHAT, COMPLETIONS, HELLO, INSTANT, eventually, finish

ENDLESS = {"prompt": "a", "ignore_eos": True, "max_tokens": 1000}


def ask(server, reply, **headers):
    return server.request(f"/v1/requests/{reply.headers['X-Request-Id']}", headers=headers or None).json


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_carries_its_timeline_when_asked(server, stream):
    def timeline(**fields):
        reply = server.chat(f"timeline {stream} " * 5, stream=stream, **fields)
        return (reply.events[-1] if stream else reply.json).get("timeline")

    assert timeline() is None
    times = timeline(include_timeline=True)
    assert times["cached_tokens"] >= 16
    assert times["queue_ms"] + times["prefill_ms"] == pytest.approx(times["first_token_ms"], abs=0.2)
    assert (times["preemptions"], times["draft_tokens"], times["decode_ms"] > 0) == (0, 0, True)


def test_draft_acceptance_shows_in_the_reply_and_the_metrics(serve):
    server = serve("--simulate", "--simulate-output-tokens", 200, "--speculate", "ngram")
    reply = server.complete("a", include_timeline=True, stream=True)
    times, name = reply.events[-1]["timeline"], "vllm:spec_decode_num_%s_total"
    assert reply.content.startswith(" This reply is simulated, and no model wrote it." * 4)
    assert server.metric(name % "draft_tokens") == times["draft_tokens"] >= times["accepted_tokens"]
    assert server.metric(name % "accepted_tokens") == times["accepted_tokens"] > 100
    assert server.metric(name % "drafts") >= server.metric(name % "accepted_tokens_per_pos", position="0") > 0


def test_a_miss_is_explained(serve):
    server = serve(
        *INSTANT, "--kv-cache-memory-bytes", 256 * 256, "--simulate-output-tokens", 20, script=[{"tokens": [7] * 20}]
    )
    prompt = [399, *random_tokens(99)]

    def cache(tokens, **fields):
        reply = server.complete(tokens, **fields)
        explanation = ask(server, reply)
        return explanation["cache"] | {"id": explanation["id"], "summary": explanation["summary"]}

    first = cache(prompt)
    assert (first["outcome"], first["compared_with"]) == ("new", None)
    turn = cache([*prompt, *[7] * 20, 1, *random_tokens(30, 1)])
    assert (turn["outcome"], turn["cached_tokens"], turn["compared_with"]) == ("hit", 112, first["id"])
    edited = cache([*prompt[:37], 398, *prompt[38:]])
    assert (edited["outcome"], edited["diverged_at"], edited["cached_tokens"]) == ("diverged", 37, 32)
    assert f"diverged from request {turn['id']} at token 37" in edited["summary"]
    for stranger in (cache(prompt, cache_salt="mine"), cache([*prompt[:5], 398], user="another")):
        assert (stranger["outcome"], stranger["compared_with"]) == ("new", None)
    assert cache(prompt, echo=True, logprobs=0)["outcome"] == "off"
    cache(random_tokens(255, 2))
    evicted = cache(prompt)
    assert (evicted["outcome"], evicted["lost_tokens"], evicted["diverged_at"]) == ("evicted", 96, None)
    server.engine.kill()
    eventually(lambda: server.metric("tokenmill:engine_restarts_total") and server.request("/health").status == 200)
    assert cache(prompt)["outcome"] == "restarted"


def test_the_dominant_phase_is_named(serve):
    script = [{"match": "think", "stall_seconds": 1}, {"match": "pause", "stall_after": 3, "stall_seconds": 1}]
    flags = ("--simulate", "--simulate-step-ms", 5, "--simulate-token-ms", 0, "--max-num-seqs", 1)
    server = serve(*flags, script=script)

    def state(name):
        return server.request(f"/v1/requests/{name}").json

    assert ask(server, server.complete("think", max_tokens=2))["dominant"] == "prefill"
    assert ask(server, server.complete("pause"))["dominant"] == "decode"
    with contextlib.closing(server.open(COMPLETIONS, ENDLESS, {"X-Request-Id": "victim"})):
        eventually(lambda: server.load() == (1, 0))
        queued = server.open(COMPLETIONS, {"prompt": "a", "max_tokens": 1}, {"X-Request-Id": "queued"})
        with contextlib.closing(server.open(COMPLETIONS, ENDLESS | {"priority": -1})):
            eventually(lambda: state("victim")["dominant"] == "preempted")
            victim, waiting = state("victim"), eventually(lambda: state("queued").get("phases_ms") and state("queued"))
    assert (victim["timeline"]["preemptions"], victim["finish_reasons"]) == (1, [None])
    assert sum(victim["phases_ms"].values()) == pytest.approx(victim["total_ms"], abs=0.5)
    assert (waiting["dominant"], waiting["cache"]) == ("queue", None)
    assert finish(queued).status == 200


def test_time_lost_to_the_prompts_of_others_is_told_apart(serve):
    server = serve("--simulate", "--simulate-step-ms", 5, "--simulate-token-ms", 5, "--target-itl-ms", 100)
    with contextlib.closing(server.open(COMPLETIONS, ENDLESS, {"X-Request-Id": "stream"})):
        eventually(lambda: server.metric("vllm:generation_tokens_total"))
        long = ask(server, server.complete(random_tokens(500), max_tokens=1))
        assert server.request("/v1/requests/stream").json["phases_ms"]["other_prompts"] > 2000
    assert "500 tokens needed computing, in steps shared with" in long["summary"]


def test_only_its_owner_learns_of_a_request_or_shares_its_cache(serve):
    server = serve(*INSTANT, "--api-key", "alice", "bob")
    body = {"messages": HELLO * 10}
    first, other, again = (server.request(CHAT, body, bearer(key)) for key in ("alice", "bob", "alice"))
    cached = [reply.json["usage"]["prompt_tokens_details"]["cached_tokens"] > 0 for reply in (first, other, again)]
    assert cached == [False, False, True]
    path = f"/v1/requests/{first.json['id']}"
    assert [server.request(path, headers=bearer(key)).status for key in ("alice", "bob", "eve")] == [200, 404, 401]
    assert ask(server, other, **bearer("bob"))["cache"]["compared_with"] is None
    assert server.request("/v1/requests/nothing", headers=bearer("bob")).json["error"]["code"] == "request_not_found"
