"""The routes, mostly through the official SDK."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.servers import CHAT, HELLO

GREET = {"model": "tiny", "messages": [{"role": "user", "content": "greet"}]}
GREETING = "Hello there, world."


def test_chat(client, server):
    reply = client.chat.completions.create(**GREET)
    [choice] = reply.choices
    assert (reply.object, reply.model, reply.id) == ("chat.completion", "tiny", f"chatcmpl-{reply._request_id}")
    assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", GREETING, "stop")
    assert reply.usage.prompt_tokens == server.request("/tokenize", GREET).json["count"]
    assert reply.usage.total_tokens == reply.usage.prompt_tokens + reply.usage.completion_tokens


def test_the_sdks_stream_helper_rebuilds_the_unstreamed_reply(client):
    options = {**GREET, "n": 2, "logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**options)
    with client.chat.completions.stream(**options, stream_options={"include_usage": True}) as stream:
        folded = stream.get_final_completion()
    assert [(c.message.content, c.logprobs) for c in folded.choices] == [(GREETING, c.logprobs) for c in whole.choices]
    assert folded.usage.completion_tokens == whole.usage.completion_tokens
    assert b"".join(bytes(item.bytes) for item in whole.choices[1].logprobs.content) == f"{GREETING}</s>".encode()
    assert {len(item.top_logprobs) for item in whole.choices[0].logprobs.content} == {2}


def test_a_stream_carries_usage_only_as_asked(server):
    plain = server.chat("greet", stream=True)
    assert plain.headers["Content-Type"].startswith("text/event-stream")
    assert plain.text.endswith("data: [DONE]\n\n")
    assert not any("usage" in event for event in plain.events)
    *chunks, last = server.chat("greet", stream=True, stream_options={"include_usage": True}).events
    assert (last["choices"], {chunk["usage"] for chunk in chunks}) == ([], {None})
    events = server.chat("greet", stream=True, stream_options={"continuous_usage_stats": True}).events
    assert events[-1]["usage"]["completion_tokens"] == last["usage"]["completion_tokens"]


def test_completions_take_a_batch_and_index_its_choices(client):
    reply = client.completions.create(model="org/alias", prompt=["greet", "other"], n=2, max_tokens=30)
    assert [(choice.index, choice.text == GREETING) for choice in reply.choices] == list(enumerate([1, 1, 0, 0]))
    assert client.completions.create(model="tiny", prompt=[[5, 6], [7]], n=2, max_tokens=1).usage.prompt_tokens == 3


def test_echo_with_logprobs_scores_a_prompt(client):
    [choice] = client.completions.create(model="tiny", prompt=[80, 81], max_tokens=0, echo=True, logprobs=3).choices
    scores = choice.logprobs
    assert ("".join(scores.tokens), scores.text_offset) == (choice.text, [0, 1])
    assert (scores.token_logprobs[0], scores.top_logprobs[0], len(scores.top_logprobs[1])) == (None, None, 3)


def test_cached_tokens_are_reported(client):
    def cached(**extra):
        usage = client.completions.create(model="tiny", prompt=[9] * 100, max_tokens=1, extra_body=extra).usage
        return usage.prompt_tokens_details.cached_tokens

    assert [cached(), cached(), cached(cache_salt="other")] == [0, 96, 0]


def test_characters_split_over_tokens_arrive_whole_in_parallel_streams(server):
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda _: server.chat("bytes", stream=True), range(4)))
    assert [reply.content for reply in replies] == ["鬱蒼 🧑‍🚀 żółć"] * 4
    assert len(replies[0].events) > len("鬱蒼 🧑‍🚀 żółć".encode())
    cut = [server.chat("bytes", stream=stream, max_tokens=4).content for stream in (True, False)]
    assert cut == ["鬱\ufffd"] * 2


def test_models(client):
    assert [(card.id, card.max_model_len) for card in client.models.list()] == [
        (n, 512) for n in ("tiny", "org/alias", "third")
    ]
    assert client.models.retrieve("org/alias").id == "org/alias"


def test_tokenize_and_detokenize(server):
    body = server.request("/tokenize", {"prompt": "żółć", "return_token_strs": True}).json
    assert (body["count"], body["max_model_len"], body["token_strs"][0]) == (len(body["tokens"]), 512, "<s>")
    assert server.request("/detokenize", {"tokens": body["tokens"]}).json == {"prompt": "<s>żółć"}


def test_nulls_and_harmless_values_are_accepted_and_unknown_fields_are_reported(server):
    harmless = {"stop": None, "n": None, "tools": [], "response_format": {"type": "text"}, "top_k": 10**30}
    reply = server.chat("greet", **harmless, user="u", **{"tempera\nture": 0})
    assert (reply.content, reply.headers["X-Tokenmill-Ignored-Fields"]) == (GREETING, "tempera?ture")


def test_max_completion_tokens_beats_max_tokens(server):
    assert server.chat("x", max_tokens=9, max_completion_tokens=2).json["usage"]["completion_tokens"] == 2


@pytest.mark.parametrize(("given", "kept"), [("trace-1", True), ("has space", False), ("x" * 200, False)])
def test_a_sane_request_id_is_kept(server, given, kept):
    returned = server.request(CHAT, {"messages": HELLO}, {"X-Request-Id": given}).headers["X-Request-Id"]
    assert (returned == given) == kept
    assert server.log_line(returned)["status"] == 200


def test_a_stream_to_an_http_1_0_client_is_not_chunked(serve):
    server = serve("--simulate", "--simulate-step-ms", 5, "--simulate-output-tokens", 9)
    body = b'{"prompt": "a", "stream": true}'
    with socket.create_connection(("127.0.0.1", server.port)) as link, link.makefile("rb") as reader:
        link.sendall(b"POST /v1/completions HTTP/1.0\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
        events = reader.read().partition(b"\r\n\r\n")[2].split(b"\n\n")
    assert [event[:6] for event in events] == [b"data: "] * 11 + [b""]
