"""Requests that wait while a deployment has no replica."""

from concurrent.futures import ThreadPoolExecutor

from support.gateways import Backend
from support.servers import eventually


def empty(gateway, hold, **fleet):
    return gateway(deployments={"main": {"endpoints": [], "model": "mock", "hold": hold}}, **fleet)


def test_requests_wait_for_a_replica_up_to_the_queues_size(gateway):
    front = empty(gateway, "60s", settings={"queue": {"size": 2}})
    assert front.request("/health").status == 200
    with ThreadPoolExecutor() as pool, Backend() as backend:
        replies = [pool.submit(front.chat, "hello", stream=each) for each in (True, False)]
        eventually(lambda: front.total("queued_requests") == 2)
        assert front.chat("hello").json["error"]["code"] == "queue_full"
        front.fleet["deployments"]["main"]["endpoints"] = [backend.url]
        front.reload()
        assert [each.result().content for each in replies] == ["fine", "fine"]
    assert (front.total("arrivals_total"), front.total("queued_requests")) == (3, 0)


def test_a_request_that_waits_in_vain_is_told_so(gateway):
    reply = empty(gateway, "1s").chat("hello")
    assert reply.status == 503
    assert "after 1 s of waiting" in reply.json["error"]["message"]


def test_a_fallback_answers_at_once_and_the_request_still_counts_to_wake_the_deployment(gateway):
    with Backend() as backend:
        front = gateway(
            deployments={"asleep": {"endpoints": [], "hold": "1h"}, "spare": {"endpoints": backend.url}},
            services={"chat": {"deployments": "asleep", "fallback": "other"}, "other": {"deployments": "spare"}},
        )
        assert front.chat("hello", model="chat").content == "fine"
    assert front.total("arrivals_total", deployment="asleep") == 1
