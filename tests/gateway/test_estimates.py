"""What is billed when a backend that is not ours gives no count."""

import contextlib
import json
import random

import pytest
from aiohttp import web
from support import media
from support.endpoints import DONE, DROP, event, refusal
from support.gateways import Backend, whole
from support.servers import CHAT, COMPLETIONS, HELLO, eventually
from tokenizers import Tokenizer

PROSE = "The gateway counts what each caller has used, and it refuses those who have nothing left to spend. " * 100
BASE64 = "QUJD" * 25_000


class Anything(Backend):
    """Answers every route as it does chat."""

    async def _handle(self, request):
        if request.method == "POST" and "X-Request-Id" in request.headers:
            self.open += 1
            try:
                script = self.answer(await request.json(), 0)
                return script if isinstance(script, web.Response) else await self._play(request, script)
            finally:
                self.open -= 1
        return await super()._handle(request)


@pytest.fixture
def silent():
    with Anything(lambda *_: [600]) as running:
        yield running


def hang_up(front, backend, requests):
    """Returns the records, by the names of the requests."""
    with contextlib.ExitStack() as stack:
        for name, (path, body) in requests.items():
            stack.callback(front.open(path, body, {"X-Request-Id": name}).close)
        eventually(lambda: backend.open == len(requests))
    return {each["request_id"]: each for each in front.usage(len(requests))}


def chat(content, **fields):
    return CHAT, {"messages": [{"role": "user", "content": content}], **fields}


def test_each_kind_of_text_is_estimated_near_its_true_count(gateway, silent):
    tokenizer = Tokenizer.from_file(str(media.from_hub("HuggingFaceTB/SmolLM2-135M-Instruct") / "tokenizer.json"))
    rng = random.Random(1)
    honest = {
        "prose": PROSE,
        "code": 'def parse(line):\n    name, _, value = line.partition("=")\n    return {name: value.strip()}\n' * 99,
    }
    dense = {
        "digits": "".join(rng.choices("0123456789", k=9000)),
        "letters": " ".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=5000)),
        "marks": "".join(rng.choices("!#$%&()*+,-./:;<=>?@[]^_{|}~", k=9000)),
        "not-an-image": "data:image/png;base64," + "".join(rng.choices("ABCDEFGHabcdefgh0123", k=99_000)),
    }
    texts = honest | dense
    records = hang_up(gateway(silent), silent, {name: chat(text, stream=True) for name, text in texts.items()})
    ratios = {name: records[name]["input_tokens"] / len(tokenizer.encode(text).ids) for name, text in texts.items()}
    assert all(0.7 < ratios[name] < 1.2 for name in honest), ratios
    assert all(0.35 < ratios[name] < 1.2 for name in dense), ratios


def test_every_prompt_counts_and_no_file_counts_by_its_size(gateway, silent):
    silent.routes["/v1/models"] = {"data": [{"id": "mock", "max_model_len": 3000}]}
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BASE64}}
    result = {"type": "tool_result", "tool_use_id": "t", "content": [image, image]}
    document = {"type": "document", "source": {"type": "text", "data": "a" * 8000}}
    requests = {
        "one": (COMPLETIONS, {"prompt": PROSE}),
        "many": (COMPLETIONS, {"prompt": [PROSE] * 16}),
        "too-long": (COMPLETIONS, {"prompt": PROSE * 9}),
        "ids": (COMPLETIONS, json.dumps({"prompt": [[1] * 2000] * 4}, separators=(",", ":")).encode()),
        "decoy-ids": chat(PROSE, prompt=[1], input=[1]),
        "padded": (COMPLETIONS, b" " * 70_000 + json.dumps({"prompt": [PROSE] * 16}).encode()),
        "embed": ("/v1/embeddings", {"input": [PROSE] * 16}),
        "rerank": ("/v1/rerank", {"query": PROSE, "documents": ["a"] * 16}),
        "images": ("/v1/messages", {"messages": [{"role": "user", "content": [result]}]}),
        "text-file": ("/v1/messages", {"messages": [{"role": "user", "content": [document]}]}),
    }
    tokens = {name: each["input_tokens"] for name, each in hang_up(gateway(silent), silent, requests).items()}
    assert [tokens[name] for name in ("many", "embed", "rerank")] == [pytest.approx(16 * tokens["one"], rel=0.25)] * 3
    assert (tokens["too-long"], tokens["ids"]) == (3000, pytest.approx(8000, abs=9))
    assert tokens["decoy-ids"] >= tokens["one"]
    assert tokens["padded"] >= tokens["many"]
    assert [tokens["images"], tokens["text-file"]] == [pytest.approx(2050, abs=50)] * 2


@pytest.mark.parametrize(
    ("deployment", "expected"),
    [({"model": "google/gemma-4-31B-it"}, 280), ({"model": "gemma3:27b"}, 256), ({"image_tokens": 4096}, 4096)],
)
def test_an_image_counts_as_on_its_model(gateway, silent, deployment, expected):
    silent.routes["/v1/models"] = {"data": [{"id": deployment.get("model", "mock")}]}
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{BASE64}"}}
    file = {"type": "file", "file": {"file_data": BASE64}}
    records = hang_up(gateway(silent, main=deployment), silent, {"both": chat([image, file])})
    assert records["both"]["input_tokens"] == pytest.approx(expected + 1000, abs=22)


def test_an_unstreamed_reply_that_times_out_is_billed_at_the_backends_speed_up_to_its_limit(gateway, backend):
    quick = json.loads(whole().text) | {"usage": {"prompt_tokens": 1, "completion_tokens": 100_000}}
    one = backend(lambda _, number: [600] if number else web.json_response(quick))
    front = gateway(one, settings={"timeouts": {"whole": "1s"}})
    assert front.chat("x").status == 200
    assert front.chat("x", max_tokens=300, n=2).status == 504
    late = front.usage(2)[1]
    assert (late["output_tokens"], late["estimated"]) == (600, True)


@pytest.mark.parametrize("digits", [19, 400])
def test_an_absurd_number_of_choices_is_billed_and_the_gateway_goes_on(gateway, backend, digits):
    one = backend(lambda _, number: whole() if number else [600])
    front = gateway(one, main={"prices": {"input": 1, "output": 1}}, settings={"timeouts": {"whole": "1s"}})
    assert front.chat("x", n=10**digits).status == 504
    assert front.usage(1)[0]["output_tokens"] == 1 << 32
    assert front.chat("x").status == 200


@pytest.mark.parametrize(("reported", "billed"), [(0, len(PROSE) // 5), (7, 7)])
def test_a_count_of_zero_is_taken_for_none(gateway, backend, reported, billed):
    reply = json.loads(whole(PROSE).text) | {"usage": {"prompt_tokens": 0, "completion_tokens": reported}}
    front = gateway(backend(lambda *_: web.json_response(reply)))
    assert front.chat(PROSE).status == 200
    [record] = front.usage(1)
    assert (record["input_tokens"] > 1000, record["output_tokens"], record["estimated"]) == (True, billed, True)


def test_a_reply_with_no_usage_is_billed_by_its_length_however_it_is_cut_into_events(gateway, backend):
    def answer(body, _):
        if body.get("stream"):
            return [event({"content": PROSE}), event(finish="stop"), DONE]
        return web.json_response({"choices": json.loads(whole(PROSE).text)["choices"]})

    front = gateway(backend(answer))
    assert [front.chat("x", stream=each).content for each in (True, False)] == [PROSE] * 2
    assert [each["output_tokens"] for each in front.usage(2)] == [len(PROSE) // 5] * 2


def test_a_backends_own_failure_is_free_until_its_first_token_but_a_timeout_is_not(gateway, backend):
    scripts = [refusal(400, "no"), refusal(500, "broken"), [DROP], [event({"content": "a"}), 0.01, DROP], [600]]
    settings = {"retries": 0, "timeouts": {"first_token": "1s"}, "health": {"failures": 99}}
    front = gateway(backend(lambda _, number: scripts[number]), settings=settings)
    for _ in scripts:
        front.chat(PROSE, stream=True)
    billed = [(each["input_tokens"] > 1000, each["output_tokens"]) for each in front.usage(len(scripts))]
    assert billed == [(False, 0), (False, 0), (False, 0), (True, 1), (True, 0)]


def test_retries_at_another_engine_are_billed_once(gateway, backend):
    one = backend(lambda _, number: whole() if number else [0.01, DROP])
    front = gateway(one)
    assert front.request(CHAT, {"messages": HELLO}).headers["X-Tokenmill-Attempts"] == "2"
    assert [(each["input_tokens"], each["output_tokens"]) for each in front.usage(1)] == [(10, 5)]


def test_an_image_costs_the_same_streamed_or_not(gateway):
    usage = {"usage": {"input_tokens": 7, "output_tokens": 4000}}
    events = [{"b64_json": BASE64}, usage | {"b64_json": BASE64}]
    with Anything(lambda body, _: events if body["stream"] else web.json_response(usage)) as painter:
        front = gateway(painter)
        for stream in (True, False):
            assert front.request("/v1/images/generations", {"prompt": "a fox", "stream": stream}).status == 200
        assert [(each["input_tokens"], each["output_tokens"]) for each in front.usage(2)] == [(7, 4000)] * 2
