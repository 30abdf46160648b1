"""A quota is checked before any work, open requests count towards it, and no body costs much to refuse."""

import contextlib
import gzip
import json
import socket
import zlib

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.gateways import Gate, fine, streamed
from support.servers import CHAT, COMPLETIONS, HELLO, MESSAGES, eventually, finish

from tokenmill.errors import InvalidRequestError
from tokenmill.gateway.routes import KINDS, method_of

GZIP = {"Content-Encoding": "gzip"}
PRICES = {"prices": {"input": 1e6, "output": 1e6}}


def cpu_seconds(front):
    return sum(psutil.Process(front.process.pid).cpu_times()[:2])


def begin(front, path, length):
    """Sends a request's head, but none of its body."""
    connection = socket.create_connection(("127.0.0.1", front.port), timeout=5)
    head = f"{method_of(path)} {path} HTTP/1.1\r\nHost: localhost\r\n"
    head += f"Content-Length: {length}\r\nExpect: 100-continue\r\n\r\n"
    connection.sendall(head.encode())
    return connection


@pytest.mark.parametrize(
    "limit", [{"daily_tokens": 1}, {"monthly_budget": 1}, {"requests_per_minute": 1}, {"tokens_per_minute": 1}]
)
def test_a_caller_with_nothing_left_is_refused_on_every_route_before_it_sends_its_body(gateway, backend, limit):
    front = gateway(backend(), main=PRICES, callers={"default": limit})
    assert front.chat("x").status == 200
    for path in KINDS:
        with begin(front, path, 1000) as connection:
            assert connection.recv(12) == b"HTTP/1.1 429", path


def test_a_body_on_its_way_counts_as_an_open_request(gateway, backend):
    front = gateway(backend(), callers={"default": {"concurrency": 1}})
    with begin(front, CHAT, 1000) as connection:
        assert connection.recv(12) == b"HTTP/1.1 100"
        assert front.chat("x").status == 429
    eventually(lambda: front.chat("x").status == 200)
    assert [front.request(CHAT, b"[").status, front.chat("x").status] == [400, 200]


@pytest.mark.parametrize("store", ["sqlite", "valkey"])
@pytest.mark.parametrize("name", ["daily_tokens", "monthly_budget", "tokens_per_minute"])
def test_a_burst_cannot_all_pass_on_what_is_left_for_a_few(request, gateway, backend, name, store):
    gate = Gate()
    one = backend(lambda *_: streamed(gate, "a"))
    options = {}
    if store == "valkey":
        valkey = request.getfixturevalue("valkey")
        options = {"settings": {"store": valkey.store}, "env": valkey.env}
    front = gateway(one, main=PRICES, callers={"default": {name: 800}}, **options)
    opened = [front.open(CHAT, {"messages": HELLO, "max_tokens": 300, "stream": True}) for _ in range(20)]
    eventually(lambda: one.open + front.total("requests_total", outcome="limited") == 20)
    gate.is_open = True
    refused = [reply for reply in map(finish, opened) if reply.status != 200]
    assert len(refused) == 17
    assert {(each.json["error"]["code"], "Retry-After" in each.headers) for each in refused} == {
        ("rate_limit_exceeded", True)
    }
    # They used far less than they had reserved.
    assert front.chat("x", stream=True).status == 200


def test_what_an_open_stream_has_used_counts_towards_the_rate(gateway, backend):
    one = backend(lambda body, _: streamed("word " * 9000, 600) if body.get("stream") else fine(body, _))
    front = gateway(one, callers={"default": {"tokens_per_minute": 3000}})
    with contextlib.closing(front.open(CHAT, {"messages": HELLO, "stream": True})):
        eventually(lambda: front.request(CHAT, b"[").status == 429)


def many_fields(count):
    return b"{" + b",".join(b'"%x":0' % number for number in range(count)) + b"}"


def test_a_body_with_too_many_values_is_refused_for_little(gateway, backend):
    front = gateway(one := backend())
    empty_prompts = b'{"prompt":[' + b'"",' * 10_000_000 + b'""]}'
    bodies = [
        (many_fields(2_500_000), {}, "500,000 values"),
        (many_fields(400_000), {}, "1,000 top-level fields"),
        (gzip.compress(empty_prompts), GZIP, "500,000 values"),
        (gzip.compress(bytes(1 << 29), 1), GZIP, "max_body_bytes"),
    ]
    before = cpu_seconds(front)
    for body, headers, cause in bodies:
        reply = front.request(COMPLETIONS, body, headers)
        assert (reply.status, cause in reply.text) == (413, True)
    assert cpu_seconds(front) - before < 2
    assert not one.seen


def test_the_server_has_the_same_limit_on_fields(serve):
    reply = serve("--simulate").request(COMPLETIONS, b'{"prompt":"a",' + many_fields(400_000)[1:])
    assert (reply.status, "1,000 top-level fields" in reply.text) == (413, True)


def test_a_compressed_body_is_read_whole_or_refused(gateway, backend):
    front = gateway(one := backend())
    text = "".join(map(str, range(200_000)))
    body = json.dumps({"messages": [{"role": "user", "content": text}]}).encode()
    packed = gzip.compress(body)
    assert front.request(CHAT, packed, GZIP).status == 200
    assert front.request(CHAT, zlib.compress(body), {"Content-Encoding": "deflate"}).status == 200
    assert [each.body["messages"][0]["content"] for each in one.seen] == [text] * 2
    for broken in (packed[:-9], packed + b"more", body):
        assert "encoding is broken" in front.request(CHAT, broken, GZIP).text
    assert "Send gzip" in front.request(CHAT, packed, {"Content-Encoding": "zstd"}).text


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"messages": [{"role": "user", "content": "a " * 1_500_000}]}),
        (MESSAGES, {"messages": [{"role": role, "content": "ab"} for role in ("assistant", "user")] * 10_000}),
    ],
    ids=["passed on", "translated"],
)
def test_open_requests_hold_no_more_memory_than_is_set_aside(gateway, backend, path, fields):
    one = backend(lambda *_: [600])
    front = gateway(one, main={"apis": "chat"}, settings={"max_held_bytes": "64MiB"})
    process = psutil.Process(front.process.pid)
    before = process.memory_info().rss
    body = json.dumps(fields | {"max_tokens": 1}).encode()
    with contextlib.ExitStack() as stack:
        while not front.total("requests_total", outcome="overloaded"):
            count = one.open
            stack.callback(front.open(path, body).close)
            eventually(lambda count=count: one.open > count or front.total("requests_total", outcome="overloaded"))
        assert one.open > 1
        assert process.memory_info().rss - before < 1.5 * (64 << 20)


TEXTS = st.text('\\",[{a', max_size=9)
VALUES = st.recursive(
    TEXTS | st.none(), lambda inner: st.lists(inner, min_size=1) | st.dictionaries(TEXTS, inner, min_size=1)
)


def count_values(value):
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return sum(1 + count_values(each) for each in inner)


@given(st.lists(VALUES, min_size=2), st.integers(1, 9))
def test_values_are_counted_exactly_wherever_the_slices_end(value, slice_bytes):
    from tokenmill.protocol import json_limits

    data = json.dumps(value).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_limits, "SLICE_BYTES", slice_bytes)
        patch.setattr(json_limits, "MAX_VALUES", count_values(value))
        assert list(json_limits.check_value_count(data))[-1] == count_values(value)
        patch.setattr(json_limits, "MAX_VALUES", count_values(value) - 1)
        with pytest.raises(InvalidRequestError):
            list(json_limits.check_value_count(data))
