"""vLLM's utility routes, and a `max_tokens` that is only a ceiling, through the gateway."""

import json

import pytest
from support.endpoints import refusal
from support.gateways import Gateway, fine
from support.servers import CHAT, HELLO, INSTANT, MESSAGES, RESPONSES, Server

from tokenmill.gateway.parsed_request import ParsedRequest
from tokenmill.version import __version__

pytestmark = pytest.mark.slow

CONTEXT = 128
ABOVE_CONTEXT = "max_tokens=32000 cannot be greater than max_model_len=4096."
TOO_MANY = (
    "maximum context length is 4096 tokens. You requested 32100 tokens (100 in the messages, 32000 in the completion)"
)


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    flags = *INSTANT, "--max-model-len", CONTEXT
    with Server(tiny, tmp_path_factory.mktemp("server"), *flags, script=[{"text": "~" * 500}], key="k") as running:
        yield running


@pytest.fixture(scope="module")
def front(server, tmp_path_factory):
    """It translates Messages and Responses into chat. Its caller's budget is far below what the tests ask for."""
    main = {"api_key": {"env": "KEY"}, "apis": "chat"}
    callers = {"ada": {"tokens_per_minute": 5000}}
    with Gateway(tmp_path_factory.mktemp("gateway"), server, main=main, env={"KEY": "k"}, callers=callers) as running:
        running.lock()
        yield running


def test_a_huge_ceiling_is_within_a_small_quota_and_only_what_is_made_is_billed(front):
    chat = front.request(CHAT, {"messages": HELLO, "max_tokens": 10**6})
    assert (chat.json["choices"][0]["finish_reason"], chat.json["usage"]["total_tokens"]) == ("length", CONTEXT)
    message = front.request(MESSAGES, {"messages": HELLO, "max_tokens": 10**6, "stream": True})
    assert message.events[-2]["delta"]["stop_reason"] == "model_context_window_exceeded"
    response = front.request(RESPONSES, {"input": "hello", "max_output_tokens": 10**6})
    assert response.json["status"] == "incomplete"
    assert [each["input_tokens"] + each["output_tokens"] for each in front.usage(3)[-3:]] == [CONTEXT] * 3


@pytest.mark.parametrize("place", ["server", "front"])
def test_the_utility_routes_answer_only_with_a_key(place, request):
    target = request.getfixturevalue(place)
    for path, body in (("/version", None), ("/load", None), ("/tokenizer_info", None), ("/ping", None), ("/ping", {})):
        assert target.request(path, body, headers={}).status == 401
        assert target.request(path, body).status == 200
    assert target.request("/version").json == {"version": __version__}
    assert target.request("/load").json == {"server_load": 0}
    assert target.request("/tokenizer_info?model=other").status == 404

    info = target.request("/tokenizer_info").json
    end = target.request("/tokenize", {"prompt": info["eos_token"], "add_special_tokens": False}).json["tokens"]
    assert len(end) == 1
    assert target.request("/detokenize", {"tokens": end}).json["prompt"] == info["eos_token"]
    assert "messages" in info["chat_template"]
    assert info["model_max_length"] == CONTEXT


def test_a_cut_prompt_is_reported_to_the_gateways_caller(front):
    reply = front.chat("~" * 300, truncate_prompt_tokens=20, max_tokens=1, return_token_ids=True)
    assert (reply.headers["X-Tokenmill-Truncated-Inputs"], len(reply.json["prompt_token_ids"])) == ("1", 20)


@pytest.mark.parametrize(("words", "fitting"), [(TOO_MANY, 3996), (ABOVE_CONTEXT, 4096)], ids=["room", "context"])
def test_another_engine_that_refuses_the_ceiling_is_asked_for_what_fits(gateway, backend, words, fitting):
    asked = []

    def answer(body, number):
        asked.append(body["max_tokens"])
        return refusal(400, words) if body["max_tokens"] > fitting else fine(body, number)

    front = gateway(backend(answer), main={"apis": "chat"}, settings={"retries": 0})
    for path in (CHAT, MESSAGES):
        for stream in (False, True):
            reply = front.request(path, {"messages": HELLO, "max_tokens": 32000, "stream": stream})
            assert (reply.status, "error" in reply.text) == (200, False)
    assert asked == [32000, fitting] * 4
    assert [each["output_tokens"] for each in front.usage(4)] == [5] * 4


@pytest.mark.parametrize(
    ("fields", "max_tokens", "max_choices"),
    [
        ({"max_tokens": 2.0, "n": 3.0}, 2, 3),
        ({"n_predict": 1}, None, 1),
        ({"max_tokens": 1, "n_predict": 900}, 900, 1),
        ({"max_tokens": 1, "n_predict": -1}, None, 1),
        ({"n_cmpl": 8}, None, 8),
    ],
)
def test_a_spelling_that_only_some_engines_read_never_lowers_a_reservation(fields, max_tokens, max_choices):
    parsed = ParsedRequest("chat", json.dumps(fields).encode())
    assert (parsed.max_tokens, parsed.max_choices) == (max_tokens, max_choices)


@pytest.mark.parametrize(("queries", "repeats"), [("query", 2), (["query"], 2), (["a", "b", "c"], 0)])
def test_a_lone_query_is_reserved_for_once_for_each_document(queries, repeats):
    parsed = ParsedRequest("score", json.dumps({"text_1": queries, "text_2": ["a", "b", "c"]}).encode())
    assert parsed.repeated_bytes == repeats * len(json.dumps(queries))
