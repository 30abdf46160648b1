"""A prefill and a decode server, behind a gateway and called as it calls them."""

import contextlib
import json
import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import checkpoints
from support.programs import random_tokens
from support.servers import CHAT, COMPLETIONS, INSTANT, MESSAGES, RESPONSES, Reply, Server, eventually, free_port

from tokenmill.ipc.link import Link, Refused, decoder
from tokenmill.kv.transfer.wire import Heading, Want
from tokenmill.protocol.handoff import FIELD, HEADER, unseal

KEY = "a key that both roles have"
PREFILL, DECODE = (("--role", role, "--kv-transfer-key", KEY) for role in ("prefill", "decode"))
BLOCK_BYTES = 16 * 256
SAMPLED = {"max_tokens": 24, "ignore_eos": True, "seed": 5, "logprobs": 3}
TEXT = "The quick brown fox asks a question. " * 40


@pytest.fixture(scope="module")
def alone(tiny, tmp_path_factory):
    with Server(tiny, tmp_path_factory.mktemp("alone")) as server:
        yield server


def prefilled(prefill, body):
    return prefill.request(COMPLETIONS, body, {HEADER: "1"}).json


def transfers(decode, outcome):
    return decode.metric("tokenmill:kv_transfers_total", outcome=outcome)


def computed(server):
    """Less the drafts that were not accepted, whose number depends on the clock."""
    drafted, accepted = (server.metric(f"vllm:spec_decode_num_{kind}_tokens_total") for kind in ("draft", "accepted"))
    return server.metric("vllm:iteration_tokens_total_sum") - (drafted - accepted)


def behind(gateway, prefills, decodes, **rules):
    deployments = {
        "prefill": {"endpoints": [each.url for each in prefills]},
        "decode": {"endpoints": [each.url for each in decodes], "prefill": {"deployment": "prefill", **rules}},
    }
    return gateway(deployments=deployments, settings={"health": {"interval": "10m"}})


class Wire:
    """Stands on one loopback address for a prefill engine on another, and meddles once some blocks have passed."""

    def __init__(self, port, meddle):
        self._listener, self._port, self._meddle = socket.create_server(("127.0.0.2", port)), port, meddle
        threading.Thread(target=self._run, daemon=True).start()

    def close(self):
        self._listener.close()

    def _run(self):
        with (
            contextlib.suppress(OSError),
            self._listener.accept()[0] as near,
            socket.create_connection(("127.0.0.1", self._port)) as far,
        ):
            threading.Thread(target=self._pass, args=(near, far, None), daemon=True).start()
            self._pass(far, near, int(5.5 * BLOCK_BYTES))
            near.shutdown(socket.SHUT_RDWR)

    def _pass(self, source, target, left):
        with contextlib.suppress(OSError):
            while data := source.recv(min(left or 512, 512)):
                if left and not (left := left - len(data)) and (data := self._meddle(data)) is None:
                    return
                target.sendall(data)


def test_only_lacking_blocks_are_pulled_and_the_bits_are_one_engines(serve, alone):
    prefill, decode = serve(*PREFILL), serve(*DECODE)
    first = random_tokens(330)
    for prompt, blocks, cached, more in (
        (first, 20, 0, {}),
        (first + random_tokens(160, 1), 10, 320, {"n": 3, "presence_penalty": 0.5}),
        (first[:320], 0, 304, {"stream": True, "stream_options": {"include_usage": True}}),
        (random_tokens(100, 2), 6, 0, {"structured_outputs": {"regex": "[a-f ]{30}"}, "ignore_eos": False}),
    ):
        body = {"prompt": prompt, **SAMPLED, **more}
        pulled, before = decode.metric("tokenmill:kv_transfer_bytes_total"), computed(decode)
        reply, expected = decode.request(COMPLETIONS, body | prefilled(prefill, body)), alone.request(COMPLETIONS, body)
        if "stream" in more:
            assert reply.content == expected.content
        else:
            assert reply.json["choices"] == expected.json["choices"]
        assert (reply.events or [reply.json])[-1]["usage"]["prompt_tokens_details"]["cached_tokens"] == cached
        assert decode.metric("tokenmill:kv_transfer_bytes_total") - pulled == blocks * BLOCK_BYTES
        assert computed(decode) - before < 100 * more.get("n", 1)
    assert (transfers(decode, "pulled"), prefill.metric("vllm:generation_tokens_total")) == (4, 6)
    assert prefill.metric("tokenmill:length_stops_total") == 0
    explained = decode.request(f"/v1/requests/{reply.json['id']}").json
    assert explained["transfer"] == {"outcome": "pulled", "tokens": 96, "bytes": 6 * BLOCK_BYTES}
    assert (explained["cache"]["outcome"], explained["phases_ms"]["transfer"] > 0) == ("handed", True)

    body = {"prompt": random_tokens(200, 3), **SAMPLED, "max_tokens": 1}
    reply = decode.request(COMPLETIONS, body | prefilled(prefill, body))
    assert (reply.json["choices"], transfers(decode, "pulled")) == (alone.request(COMPLETIONS, body).json["choices"], 4)
    for unfit in ({"echo": True}, {"prompt": ["a", "b"]}, {"service_tier": "flex"}):
        assert prefilled(prefill, body | unfit) == {FIELD: None}
    eventually(lambda: prefill.is_idle() and decode.is_idle())
    assert KEY not in prefill.request("/server_info").text + prefill.stderr


@pytest.mark.parametrize(
    ("family", "prefills", "decodes"),
    [("llama", ("-pp", 2), ()), ("gemma3_text", ("-pp", 2), ("-pp", 2)), ("qwen2", ("-tp", 2), ("-tp", 2))],
)
def test_it_combines_with_ranks_and_windows_under_load(serve, tmp_path, family, prefills, decodes):
    model = checkpoints.save(tmp_path / "model", family, **checkpoints.FAMILIES[family])
    small = "--max-num-batched-tokens", 64, *(("--dtype", "float32") if "-tp" in decodes else ())
    prefill, decode = serve(*PREFILL, *prefills, *small, model=model), serve(*DECODE, *decodes, *small, model=model)
    bodies = [{"prompt": random_tokens(200 + 31 * n, n % 3), **SAMPLED, "max_tokens": 12} for n in range(8)]
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda body: decode.request(COMPLETIONS, body | prefilled(prefill, body)), bodies))
    assert (transfers(decode, "pulled"), computed(decode) < 8 * 50) == (8, True)
    for body, reply in zip(bodies, replies, strict=True):
        [actual], [expected] = (
            reply.json["choices"],
            decode.request(COMPLETIONS, body | {"cache_salt": "new"}).json["choices"],
        )
        # PyTorch's sums depend on the batch.
        assert actual["text"] == expected["text"] if "-tp" in decodes else actual == expected


@pytest.mark.parametrize("fault", ["killed", "stalled", "damaged", "abandoned"])
def test_a_transfer_that_breaks_in_the_middle_falls_back_and_frees_its_blocks(serve, alone, fault):
    port, stalled, over = free_port(), threading.Event(), threading.Event()
    prefill = serve(*PREFILL, "--kv-transfer-port", port, "--kv-transfer-address", "127.0.0.2")
    decode = serve(*DECODE, "--kv-transfer-timeout", 3)

    def meddle(data):
        if fault == "damaged":
            return data[:-1] + bytes([data[-1] ^ 1])
        if fault == "killed":
            return os.killpg(prefill.process.pid, signal.SIGKILL)
        stalled.set()
        return over.wait(60) and None

    body = {"prompt": random_tokens(500, 7), **SAMPLED}
    with contextlib.closing(Wire(port, meddle)), contextlib.ExitStack() as stack:
        stack.callback(over.set)
        handed = body | prefilled(prefill, body)
        if fault == "abandoned":
            with contextlib.closing(decode.open(COMPLETIONS, handed | {"stream": True})) as connection:
                # The first token does not wait for the KV, and nor do other requests' steps.
                assert json.loads(next(line for line in connection.getresponse() if b"choices" in line)[6:])["choices"]
                assert stalled.wait(30)
                assert decode.complete("hello", max_tokens=5).status == 200
            eventually(lambda: decode.is_idle() and transfers(decode, "cancelled") == 1)
            assert computed(decode) < 100
            return
        reply = decode.request(COMPLETIONS, handed)
    assert reply.json["choices"] == alone.request(COMPLETIONS, body).json["choices"]
    assert transfers(decode, {"killed": "failed", "stalled": "slow", "damaged": "mismatched"}[fault]) == 1
    # The five blocks that did arrive are used.
    assert decode.metric("vllm:external_prefix_cache_hits_total") == 80
    assert "so it is computed here" in decode.stderr
    eventually(lambda: decode.is_idle() and (fault == "killed" or prefill.is_idle()))


def test_prompts_that_queue_are_pulled_when_their_turn_comes_and_so_never_evicted(serve):
    prefill, decode = serve(*PREFILL), serve(*DECODE, "--kv-cache-memory-bytes", 100 * BLOCK_BYTES, "--max-num-seqs", 2)
    bodies = [{"prompt": random_tokens(400, 20 + n), "max_tokens": 100, "ignore_eos": True} for n in range(16)]
    handed = [body | prefilled(prefill, body) for body in bodies]
    with ThreadPoolExecutor(16) as pool:
        assert {reply.status for reply in pool.map(lambda body: decode.request(COMPLETIONS, body), handed)} == {200}
    assert (transfers(decode, "pulled"), computed(decode) < 16 * 100 + 400) == (16, True)


def test_another_model_key_request_or_an_evicted_prompt_is_computed_locally(serve, alone, tmp_path):
    tuned = checkpoints.save(tmp_path / "tuned")
    checkpoints.edit_tensors(tuned, lambda tensors: tensors["model.layers.0.mlp.up_proj.weight"].mul_(2))
    decode, small = serve(*DECODE), serve(*PREFILL, "--kv-cache-memory-bytes", 24 * BLOCK_BYTES)
    others = serve(*PREFILL, model=tuned), serve(*PREFILL[:-1], "some other key of enough length")
    body = {"prompt": random_tokens(300, 9), **SAMPLED}
    evicted, for_another = prefilled(small, body), prefilled(small, body | {"prompt": random_tokens(360, 10)})
    expected = alone.request(COMPLETIONS, body).json["choices"]
    for handoff in (evicted, for_another, *(prefilled(other, body) for other in others), {FIELD: "é"}, {FIELD: 7}):
        assert decode.request(COMPLETIONS, body | handoff).json["choices"] == expected
    assert [transfers(decode, outcome) for outcome in ("evicted", "mismatched", "pulled")] == [1, 5, 0]
    assert alone.request(COMPLETIONS, body | evicted).headers["X-Tokenmill-Ignored-Fields"] == FIELD
    assert "--role prefill" in prefilled(alone, body)["error"]["message"]

    source = unseal(evicted[FIELD], KEY.encode()).source
    assert source[0] == "127.0.0.1"
    with pytest.raises(Refused):
        Link.connect(source, b"a guess", 5)
    with pytest.raises(OSError, match="not an address"):
        Link.connect(("a..b", 1), b"", 5)
    with contextlib.closing(Link.connect(source, KEY.encode(), 5)) as link:
        link.send(Want([bytes(32)], BLOCK_BYTES))
        assert link.receive(decoder(Heading)) is None
    eventually(lambda: decode.is_idle() and small.is_idle())


def test_the_gateway_hands_off_long_new_prompts_on_every_api_and_outlives_the_prefill_pool(serve, gateway, alone):
    prefill, decode = serve(*PREFILL), serve(*DECODE)
    front = behind(gateway, [prefill], [decode], min_tokens=64)

    def asked(path, body):
        reply = front.request(path, body)
        assert reply.status == 200, reply.text
        return reply, "X-Tokenmill-Prefill" in reply.headers

    chat = {"messages": [{"role": "user", "content": TEXT}], "max_tokens": 20, "seed": 1, "ignore_eos": True}
    longer = chat | {"messages": [{"role": "user", "content": TEXT + TEXT[:100]}]}
    for body, handed in ((chat | {"stream": True}, True), (chat, False), (longer, False)):
        reply, was_handed = asked(CHAT, body)
        assert (reply.content, was_handed) == (alone.request(CHAT, body).content, handed)
    assert [front.total("handoffs_total", outcome=each) for each in ("handed", "short", "cached")] == [1, 1, 1]
    assert asked(MESSAGES, {"model": "tiny", "messages": [{"role": "user", "content": "1" + TEXT}], "max_tokens": 9})[1]
    assert asked(RESPONSES, {"input": "2" + TEXT, "max_output_tokens": 16, "stream": True})[1]
    assert (transfers(decode, "pulled"), transfers(decode, "mismatched")) == (3, 0)
    assert front.request(CHAT, chat | {FIELD: "mine"}).status == 400
    assert front.complete(TEXT * 9).json["error"]["code"] == "context_length_exceeded"

    os.killpg(prefill.process.pid, signal.SIGKILL)
    for start in "34":
        body = {"prompt": start + TEXT, **SAMPLED}
        reply, was_handed = asked(COMPLETIONS, body)
        assert (reply.json["choices"], was_handed) == (alone.request(COMPLETIONS, body).json["choices"], False)
    eventually(lambda: front.total("replica_healthy", deployment="prefill") == 0)
    before = front.total("handoffs_total", outcome="no_replica")
    assert not asked(COMPLETIONS, {"prompt": "5" + TEXT, **SAMPLED})[1]
    assert front.total("handoffs_total", outcome="no_replica") == before + 1


def test_the_pools_scale_apart_and_a_hung_or_misplaced_prefill_replica_costs_only_time(serve, gateway):
    prefills, decode = [serve(*PREFILL, *INSTANT) for _ in range(2)], serve(*DECODE, *INSTANT)
    front = behind(gateway, prefills[:1], [decode], min_tokens=64, timeout="1s")
    front.fleet["deployments"]["prefill"]["endpoints"].append(prefills[1].url)
    front.reload()
    used = {front.complete(f"{n}{TEXT}").headers["X-Tokenmill-Prefill"] for n in range(8)}
    assert (len(used), transfers(decode, "pulled")) == (2, 8)

    for each in prefills:
        each.engine.suspend()
    assert (front.complete("a" + TEXT).status, front.total("handoffs_total", outcome="slow")) == (200, 1)
    front.fleet["deployments"]["prefill"]["endpoints"] = [serve(*INSTANT).url]
    front.reload()
    assert front.complete("b" + TEXT).status == 200
    assert "does not run with --role prefill" in front.stderr


def test_a_handed_stream_resumes_on_another_decode_replica(serve, gateway, alone):
    prefill, decodes = serve(*PREFILL), [serve(*DECODE) for _ in range(2)]
    front = behind(gateway, [prefill], decodes, min_tokens=16)
    body = {"prompt": TEXT[:200], "max_tokens": 900, "n": 8, "ignore_eos": True, "seed": 3, "stream": True}
    with contextlib.closing(front.open(COMPLETIONS, body)) as connection:
        response = connection.getresponse()
        [victim] = [each for each in decodes if response.headers["X-Tokenmill-Backend"].endswith(str(each.port))]
        os.killpg(victim.process.pid, signal.SIGKILL)
        assert Reply(response).content == alone.request(COMPLETIONS, body).content
    assert (front.total("retries_total", kind="resumed"), front.total("handoffs_total")) == (1, 1)
