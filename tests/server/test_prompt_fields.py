"""`max_tokens` as a ceiling, and vLLM's fields that cut, score or return the prompt, on a real tiny model."""

import pytest
from support.servers import CHAT, COMPLETIONS, HELLO, MESSAGES, RESPONSES, Server, eventually

pytestmark = pytest.mark.slow

CONTEXT = 64
PROMPT = list(range(5, 25))
ENDLESS = {"ignore_eos": True, "temperature": 0}
TRUNCATED = "X-Tokenmill-Truncated-Inputs"


@pytest.fixture(scope="module")
def real(tiny, tmp_path_factory):
    with Server(tiny, tmp_path_factory.mktemp("real"), "--max-model-len", CONTEXT, "--threads", 1) as running:
        yield running


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("excess", [-1, 0, 1, 32000, 10**30])
def test_a_reply_stops_at_the_contexts_end_and_says_so(real, stream, excess):
    room = CONTEXT - real.request("/tokenize", {"messages": HELLO}).json["count"]
    body = ENDLESS | {"messages": HELLO, "max_tokens": room + excess, "stream": stream}
    num_tokens = room + min(excess, 0)

    chat = real.request(CHAT, body | {"stream_options": {"include_usage": True}})
    [choice] = (chat.events[-2] if stream else chat.json)["choices"]
    assert (choice["finish_reason"], choice.get("fills_context", False)) == ("length", excess > 0)
    assert (chat.events[-1] if stream else chat.json)["usage"]["completion_tokens"] == num_tokens

    message = real.request(MESSAGES, body)
    ending = message.events[-2]["delta"] if stream else message.json
    assert ending["stop_reason"] == ("model_context_window_exceeded" if excess > 0 else "max_tokens")

    reply = real.request(RESPONSES, ENDLESS | {"input": "hello", "max_output_tokens": room + excess, "stream": stream})
    response = reply.events[-1]["response"] if stream else reply.json
    assert (response["status"], response["usage"]["output_tokens"]) == ("incomplete", num_tokens)


def test_admission_counts_the_room_and_not_the_ceiling(real):
    reply = real.complete([PROMPT, PROMPT * 3], n=32, max_tokens=10**9, logprobs=20, **ENDLESS)
    assert reply.json["usage"]["completion_tokens"] == 32 * (2 * CONTEXT - 4 * len(PROMPT))
    eventually(real.is_idle)


def test_a_message_with_no_tokens_fills_the_prefix_cache(real):
    body = {"messages": [{"role": "user", "content": "^" * 30}]}
    warm = real.request(MESSAGES, body | {"max_tokens": 0}).json
    assert (warm["content"], warm["stop_reason"], warm["usage"]["output_tokens"]) == ([], "max_tokens", 0)
    assert real.request(MESSAGES, body | {"max_tokens": 1}).json["usage"]["cache_read_input_tokens"] >= 16


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_token_ids_are_those_that_were_read_and_sampled(real, path, stream):
    prompt = {"messages": HELLO} if path == CHAT else {"prompt": "hello"}
    prompt_ids = real.request("/tokenize", prompt).json["tokens"]
    spelled = real.complete(prompt_ids, max_tokens=6, logprobs=0, return_tokens_as_token_ids=True, **ENDLESS)
    expected = [int(each.removeprefix("token_id:")) for each in spelled.json["choices"][0]["logprobs"]["tokens"]]

    reply = real.request(path, prompt | ENDLESS | {"max_tokens": 6, "return_token_ids": True, "stream": stream})
    bodies = reply.events or [reply.json]
    choices = [choice for body in bodies for choice in body["choices"]]
    assert [token for choice in choices for token in choice.get("token_ids", ())] == expected
    assert (bodies if path == CHAT else choices)[0]["prompt_token_ids"] == prompt_ids
    assert reply.text.count("prompt_token_ids") == 1


@pytest.mark.parametrize("alternatives", [0, 3])
def test_prompt_logprobs_are_those_of_an_echo(real, alternatives):
    prompt = real.request("/tokenize", {"messages": HELLO}).json["tokens"]
    options = {"max_tokens": 2, "return_tokens_as_token_ids": True, "prompt_logprobs": alternatives} | ENDLESS
    [choice] = real.complete(prompt, echo=True, logprobs=1, **options).json["choices"]
    first, *scored = choice["prompt_logprobs"]
    own = [entry[str(token)]["logprob"] for token, entry in zip(prompt[1:], scored, strict=True)]
    assert [first, *own] == choice["logprobs"]["token_logprobs"][: len(prompt)]
    for entry, top in zip(scored, choice["logprobs"]["top_logprobs"][1:], strict=False):
        ranked = sorted((each["rank"], each["logprob"]) for each in entry.values() if each["rank"])
        assert [rank for rank, _ in ranked] == list(range(1, alternatives + 1))
        assert len(top) <= 2
        assert not ranked or ranked[0][1] == max(top.values())

    chat = real.request(CHAT, {"messages": HELLO} | options).json
    assert chat["prompt_logprobs"] == choice["prompt_logprobs"]
    assert chat["choices"][0]["logprobs"] is None
    assert chat["usage"]["completion_tokens"] == 2


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({"truncate_prompt_tokens": 7}, slice(-7, None)),
        ({"truncate_prompt_tokens": 7, "truncation_side": "right"}, slice(7)),
        ({"truncate_prompt_tokens": -1, "max_tokens": 4}, slice(4 - CONTEXT, None)),
        ({"truncate_prompt_tokens": -1, "max_tokens": 32000}, slice(-CONTEXT // 2, None)),
    ],
)
def test_a_prompt_is_cut_only_on_request_and_the_cut_is_reported(real, fields, kept):
    long = PROMPT * 5
    reply = real.complete([long, PROMPT[:3]], **{"max_tokens": 1, "return_token_ids": True} | fields)
    assert [choice["prompt_token_ids"] for choice in reply.json["choices"]] == [long[kept], PROMPT[:3]]
    assert reply.headers[TRUNCATED] == "1"
    assert TRUNCATED not in real.complete(PROMPT[:3], **fields).headers
    assert real.complete(long).json["error"]["code"] == "context_length_exceeded"


def test_an_echo_shows_the_prompt_as_it_was_cut(real):
    assert real.complete("^^^^~~", truncate_prompt_tokens=2, echo=True, max_tokens=0).content == "~~"
