"""Limits, budgets and usage, in SQLite and in Valkey."""

import json
import os
import signal
import time

import pytest
from support.gateways import Gate, fine, streamed
from support.servers import CHAT, HELLO, RESPONSES, eventually, finish
from valkey import Valkey

PRICES = {"prices": {"input": 100_000, "cached_input": 50_000, "output": 200_000}}
CALLERS = {
    "default": {"requests_per_minute": 1000},
    "chatty": {"requests_per_minute": 3},
    "wordy": {"tokens_per_minute": 20},
    "greedy": {"concurrency": 2},
    "costly": {"monthly_budget": 4},
    "hungry": {"daily_tokens": 30},
}


@pytest.fixture(params=["sqlite", "valkey"])
def fronts(request, gateway, backend):
    """Two gateways on Valkey, or one on SQLite twice, and their backend."""
    one, options = backend(), {"main": PRICES, "callers": CALLERS}
    if request.param == "sqlite":
        return [gateway(one, **options)] * 2, one
    valkey = request.getfixturevalue("valkey")
    return [gateway(one, **options, settings={"store": valkey.store}, env=valkey.env) for _ in range(2)], one


def test_each_limit_holds_for_its_caller_alone(fronts):
    (first, second), one = fronts
    keys = {name: first.new_key(name) for name in (*list(CALLERS)[1:], "other")}
    second.new_key("unused")

    def statuses(name, count):
        return [(first, second)[n % 2].ask(keys[name]).status for n in range(count)]

    assert statuses("chatty", 5) == [200, 200, 200, 429, 429]
    refused = first.ask(keys["chatty"])
    assert ("3 requests a minute" in refused.text, 0 < int(refused.headers["Retry-After"]) <= 20) == (True, True)
    assert statuses("wordy", 4) == [200, 200, 429, 429]

    # Each request is of 15 tokens, and costs 1.8.
    for name, allowed in (("costly", 3), ("hungry", 2)):
        for _ in range(allowed):
            eventually(lambda name=name: first.ask(keys[name]).status == 200)
        spent = first.ask(keys[name])
        assert (spent.json["error"]["code"], spent.headers["X-Should-Retry"]) == ("insufficient_quota", "false")
    first.usage(10)
    assert (second.ask(keys["costly"]).status, statuses("other", 2)) == (429, [200, 200])

    gate, headers = Gate(), {"Authorization": f"Bearer {keys['greedy']}"}
    one.answer = lambda body, _: streamed(gate, "a") if body.get("stream") else fine(body, _)
    opened = [each.open(CHAT, {"messages": HELLO, "stream": True}, headers) for each in (first, second)]
    eventually(lambda: one.open == 2)
    assert statuses("greedy", 2) == [429, 429]
    opened[0].close()
    eventually(lambda: second.ask(keys["greedy"]).status == 200)
    assert statuses("greedy", 20) == [200] * 20
    gate.is_open = True
    finish(opened[1])


def test_usage_adds_up_and_holds_no_text(fronts):
    (first, second), _ = fronts
    ada, bo = first.new_key("ada"), second.new_key("bo", "--tenant", "blue")
    for front, key in ((first, ada), (second, ada), (second, bo)):
        front.ask(key, "private words")
    assert "private" not in json.dumps(first.usage(3))
    found = json.loads(second.run("usage", "--json", "-", "--since", "1h", "--by", "tenant"))
    assert [(row["tenant"], row["requests"], row["output_tokens"]) for row in found["rows"]] == [
        ("ada", 2, 10),
        ("blue", 1, 5),
    ]
    assert found["total"]["cost"] == pytest.approx(5.4)
    assert "ada" not in first.run("usage", "--caller", "bo")
    assert "has no such usage" in first.run("usage", "--until", "1h")
    assert "give one of caller" in first.run("usage", "--by", "colour", status=1)
    second.run("keys", "revoke", "ada")
    assert first.ask(ada).status == 401


def test_a_killed_gateway_loses_no_key_and_at_most_a_second_of_usage(gateway, backend, tmp_path):
    options = {"settings": {"store": str(tmp_path / "kept.db")}, "callers": {"ada": {"daily_tokens": 300}}}
    front = gateway(one := backend(), **options)
    key = front.lock()
    assert {front.chat("x").status for _ in range(20)} == {200}
    time.sleep(1)
    newest = front.new_key("bo")
    os.kill(front.process.pid, signal.SIGKILL)
    again = gateway(one, **options)
    assert (len(again.usage(1)), again.ask(key).status, again.ask(newest).status) == (20, 429, 200)


def test_old_records_go_but_their_budget_stays_spent(gateway, backend):
    front = gateway(backend(), settings={"usage_retention": "2s"}, callers={"default": {"monthly_tokens": 15}})
    assert front.chat("x").status == 200
    time.sleep(0.5)
    eventually(lambda: not front.run("usage", "--records"))
    assert front.chat("x").status == 429


def test_while_valkey_is_down_nobody_gets_in_and_no_usage_is_lost(gateway, backend, valkey):
    gate = Gate()
    one = backend(lambda body, _: streamed("a", gate) if body.get("stream") else fine(body, _))
    front = gateway(one, settings={"store": valkey.store}, env=valkey.env, callers={"ada": {"concurrency": 9}})
    key, stream = front.lock(), front.open(CHAT, {"messages": HELLO, "stream": True})
    eventually(lambda: one.open)
    valkey.stop()
    eventually(lambda: front.request("/v1/models").status == 503)
    assert front.ask(None).status == 401
    gate.is_open = True
    assert finish(stream).text.endswith("[DONE]\n\n")
    eventually(lambda: "kept in memory" in front.stderr)
    valkey.start()
    eventually(lambda: front.ask(key).status == 200)
    assert (len(front.usage(2)), "valkey-secret" in front.stderr) == (2, False)


def test_a_store_that_takes_no_usage_is_shown_as_down(gateway, backend, valkey):
    front = gateway(backend(), settings={"store": valkey.store}, env=valkey.env)
    front.lock()
    with Valkey.from_url(valkey.store["valkey"], password=valkey.env["VALKEY_PASSWORD"]) as client:
        client.config_set("maxmemory", 1)
        assert front.chat("x").status == 200
        eventually(lambda: not front.total("store_up"))
        assert "no such usage" in front.run("usage")
        client.config_set("maxmemory", 0)
    assert (len(front.usage(1)), front.total("store_up")) == (1, 1)


def test_limits_that_can_do_nothing_are_warned_of(gateway, backend):
    deployments = {"free": {"endpoints": backend().url}, "paid": {"endpoints": backend().url, **PRICES}}
    front = gateway(deployments=deployments, callers={"adaa": {"daily_budget": 1}})
    assert "free has no prices" in front.stderr
    assert "callers.adaa applies to nobody" in front.stderr
    assert front.request(RESPONSES, {"input": "x", "background": True}).json["error"]["param"] == "background"
