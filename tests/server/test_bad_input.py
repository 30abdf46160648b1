import gzip
import json
import random

import pytest
from support.servers import CHAT, COMPLETIONS, HELLO, eventually, finish

from tokenmill import SamplingParams
from tokenmill.protocol.fields.chat import CHAT as CHAT_FIELDS


def assert_refused(reply, status, param=None):
    assert reply.status == status, reply.text
    assert set(reply.json["error"]) == {"message", "type", "param", "code"}
    assert reply.json["error"]["param"] == param
    assert (param or "") in reply.json["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": None}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": ["hi"]}, "messages[0]"),
        ({"messages": [{"role": "robot", "content": "x"}]}, "messages[0].role"),
        ({"messages": [*HELLO, {"role": "user"}]}, "messages[1].content"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content[0]"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": "1"}, "temperature"),
        ({"top_p": 0}, "top_p"),
        ({"n": 65}, "n"),
        ({"n": True}, "n"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 1.5}, "max_tokens"),
        ({"max_completion_tokens": -1}, "max_completion_tokens"),
        ({"min_tokens": 5, "max_tokens": 4}, "min_tokens"),
        ({"min_tokens": 510}, "min_tokens"),
        ({"stop": [""]}, "stop[0]"),
        ({"stop_token_ids": [400]}, "stop_token_ids"),
        ({"logit_bias": {"400": 1}}, "logit_bias"),
        ({"logit_bias": {"3": 101}}, "logit_bias[3]"),
        ({"logprobs": 3}, "logprobs"),
        ({"top_logprobs": 3}, "top_logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"seed": 2**64}, "seed"),
        ({"tools": [{"type": "function"}]}, "tools[0]"),
        ({"best_of": 2}, "best_of"),
        ({"messages": [{"role": "assistant", "content": "", "prefix": True}]}, "messages[0].prefix"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"response_format": {"type": "yaml"}}, "response_format.type"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
        ({"stream": True, "stream_options": {"include_usage": 1}}, "stream_options.include_usage"),
    ],
    ids=str,
)
def test_an_invalid_chat_request_names_its_field(server, stream, fields, param):
    assert_refused(server.request(CHAT, {"messages": HELLO, "stream": stream} | fields), 400, param)


@pytest.mark.parametrize("prompt", [None, 5, [], [[]], [1, "a"], ["a", 1], [400], [-1], [True], [1.0], {}], ids=str)
def test_an_invalid_prompt_is_named(server, prompt):
    assert_refused(server.complete(prompt), 400, "prompt")


@pytest.mark.parametrize("stream", [False, True])
def test_an_over_long_prompt_is_refused_with_both_numbers(server, stream):
    overhead = server.request("/tokenize", {"messages": [{"role": "user", "content": ""}]}).json["count"]
    chat, raw = server.chat("~" * (513 - overhead), stream=stream), server.complete([5] * 513, stream=stream)
    for reply, param in ((chat, "messages"), (raw, "prompt")):
        assert_refused(reply, 400, param)
        assert reply.json["error"]["code"] == "context_length_exceeded"
        assert "512 tokens, but the prompt has 513" in reply.text
    assert_refused(server.complete("~" * 900_000, stream=stream), 400, "prompt")
    assert server.complete([5] * 511, max_tokens=1, stream=stream).status == 200


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"\xff", b'{"prompt": "\xff"}', b'{"prompt": "\\ud800"}', b'{"n": NaN}', b"[" * 100_000]
)
def test_a_body_that_is_not_a_json_object_is_refused(server, body):
    assert_refused(server.request(COMPLETIONS, body), 400)


def test_nesting_has_a_limit(server):
    def nested(levels):
        return server.complete("x", max_tokens=1, metadata=json.loads("[" * (levels - 1) + "]" * (levels - 1)))

    assert nested(64).status == 200
    assert_refused(nested(65), 400, "metadata")


def test_body_size_has_a_limit_however_the_body_is_sent(server):
    body = json.dumps({"prompt": "x", "user": "x" * (1 << 20)}).encode()
    assert_refused(server.request(COMPLETIONS, body), 413)
    assert_refused(server.request(COMPLETIONS, iter([body])), 413)
    assert_refused(server.request(COMPLETIONS, gzip.compress(body), {"Content-Encoding": "gzip"}), 413)


def test_punctuation_inside_text_does_not_count_as_values(server):
    assert server.complete("a", max_tokens=1, note='\\",' + "," * 600_000).status == 200


def test_malformed_http_is_not_copied_to_the_log(server):
    assert server.request("/v1/models", headers={"Authorization": "secret" * 2000}).status == 400
    assert "secret" not in server.stderr


def test_a_request_with_more_sequences_than_the_queue_holds_is_not_told_to_retry(server):
    assert_refused(server.complete(["a"] * 5, n=64), 400, "n")


def test_unknown_models_routes_and_methods(server):
    assert_refused(server.chat("x", model="other"), 404, "model")
    assert_refused(server.request("/v1/models/other"), 404, "model")
    assert_refused(server.request("/v1/nothing"), 404)
    assert_refused(server.request("/a%0Ab"), 404)
    assert_refused(server.request(CHAT), 405)
    assert_refused(server.request("/detokenize", {"tokens": [400]}), 400, "tokens")
    assert_refused(server.request("/tokenize", {}), 400, "prompt")


def test_random_values_in_every_field_never_fail_the_server_or_a_neighbour(serve):
    server, rng = serve("--default-max-tokens", 3), random.Random(0)
    neighbour = {"prompt": "hello", "max_tokens": 1000, "ignore_eos": True, "temperature": 0}
    expected, running = server.request(COMPLETIONS, neighbour).content, server.open(COMPLETIONS, neighbour)
    values = [0, 1, -1, 2, 10**40, 1e-320, 1e300, 0.5, True, False, "", "a", "\0", "9" * 5000]
    values += [[value] for value in values] + [{str(key): value} for key in values for value in (1, "a")]
    fields = [
        *SamplingParams.model_fields,
        *rng.sample(list(CHAT_FIELDS.rows), 6),
        "prompt",
        "messages",
        "stream",
        "stream_options",
    ]
    fields += ["top_logprobs", "chat_template_kwargs", "continue_final_message", "add_special_tokens", "tokens"]
    statuses = set()
    for field in fields:
        for value in values:
            path = rng.choice([CHAT, COMPLETIONS, CHAT, COMPLETIONS, "/tokenize", "/detokenize"])
            reply = server.request(
                path, {"messages": HELLO} | ({} if "ize" in path else {"prompt": "a"}) | {field: value}
            )
            statuses.add(reply.status)
            assert reply.status in (200, 400) or (field, reply.status) == ("timeout", 504), (path, field, value)
    assert statuses >= {200, 400}
    assert finish(running).content == expected
    eventually(server.is_idle)
    assert server.metric("tokenmill:engine_restarts_total") == 0
