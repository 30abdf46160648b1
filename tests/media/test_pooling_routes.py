"""Embeddings, rerank and classify over HTTP."""

import base64
import json
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import ollama
import openai
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer
from support import media
from support.fleets import RunningFleet
from support.gateways import Backend
from support.servers import CHAT, HELLO, Server, eventually, finish

EMBEDDINGS, RERANK = "/v1/embeddings", "/v1/rerank"
QUERY = "How many people live in Berlin?"
TEXTS = [
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
    "Berlin is well known for its museums.",
    "def reverse(items): return items[::-1]",
    "Übersetze: 你好 🙂 [SEP]",
    "In 2014, the city state Berlin had 37,368 live births, a record number since 1991. " * 9,
    "New York City is famous for the Metropolitan Museum of Art.",
]


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return media.save_pooled(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="module")
def server(encoder, tmp_path_factory):
    with Server(encoder, tmp_path_factory.mktemp("server"), "--max-inputs", 50, key="k") as running:
        yield running


def embed(server, texts, **options):
    reply = server.sdk().embeddings.create(model="tiny", input=texts, **options)
    assert [each.index for each in reply.data] == list(range(len(reply.data)))
    return np.array([each.embedding for each in reply.data], np.float32)


@pytest.mark.parametrize(("quantization", "least"), [("none", 0.999), ("int8", 0.99)])
def test_real_embeddings_match_sentence_transformers(quantization, least, serve):
    oracle, texts = SentenceTransformer(str(media.from_hub(media.EMBEDDER)), device="cpu"), [*TEXTS, "", "word " * 999]
    server, cut = serve("--quantization", quantization, model=media.EMBEDDER), {"truncate_prompt_tokens": -1}
    for width in (384, 64):
        ours = embed(server, texts, dimensions=width, extra_body=cut)
        np.testing.assert_allclose(np.linalg.norm(ours, axis=1), 1, atol=1e-5)
        assert (ours * oracle.encode(texts, truncate_dim=width, normalize_embeddings=True)).sum(1).min() >= least


def test_real_rerank_order_matches_sentence_transformers(serve, lab):
    logits = CrossEncoder(str(media.from_hub(media.RERANKER)), device="cpu").predict([(QUERY, text) for text in TEXTS])
    sdk = (server := serve(model=media.RERANKER)).sdk()
    results = sdk.post("/rerank", body={"query": QUERY, "documents": TEXTS}, cast_to=object)["results"]
    assert [each["index"] for each in results] == np.argsort(-logits).tolist()
    assert [each["document"]["text"] for each in results] == [TEXTS[each["index"]] for each in results]
    np.testing.assert_allclose([each["relevance_score"] for each in results], 1 / (1 + np.exp(np.sort(-logits))), 0.15)

    asked = {"documents": [{"text": text} for text in TEXTS], "top_n": 1, "return_documents": False}
    [best] = sdk.post("/rerank", body=asked | {"query": QUERY, "use_activation": False}, cast_to=object)["results"]
    assert best == {"index": 0, "relevance_score": pytest.approx(logits[0], abs=0.1)}
    for preset in ("rerank", "classify"):
        assert "2 succeeded" in lab.run("bench", server.url, "--workload", preset, "--requests", 2)


@pytest.mark.parametrize("problem", ["single_label_classification", "multi_label_classification"])
def test_classify_names_the_label_and_gives_chances_of_the_right_kind(problem, serve, tmp_path):
    names = {"id2label": {0: "a", 1: "b", 2: "c"}, "problem_type": problem}
    server = serve(model=media.save_pooled(tmp_path / "model", labels=3, **names))
    [chances], [raw] = (
        server.request("/classify", {"input": "x", "use_activation": on}).json["data"] for on in (True, False)
    )
    odds = np.exp(raw["probs"])
    np.testing.assert_allclose(chances["probs"], odds / (odds.sum() if problem.startswith("single") else 1 + odds))
    assert (chances["label"], chances["num_classes"]) == ("abc"[odds.argmax()], 3)
    assert "is a classifier, with /classify" in server.request(RERANK, {}).json["error"]["message"]


def test_every_form_of_input_and_output_gives_the_same_bits(server):
    vectors = embed(server, TEXTS[:3])
    assert np.array_equal(embed(server, TEXTS[:3], encoding_format="float"), vectors)
    assert np.array_equal(embed(server, TEXTS[1]), vectors[1:2])
    assert np.array_equal(embed(server, [0, 1]), embed(server, [""]))
    reply = server.request(EMBEDDINGS, {"input": [[0, 1]] * 2, "encoding_format": "base64", "colour": 1})
    assert base64.b64decode(reply.json["data"][1]["embedding"]) == embed(server, "").tobytes()
    assert reply.json["usage"] == {"prompt_tokens": 4, "total_tokens": 4}
    assert reply.headers["X-Tokenmill-Ignored-Fields"] == "colour"


def test_another_tokenizers_ids_are_refused_unless_the_operator_allows_ids(server, serve, encoder):
    """The last is a question as LangChain sends it, in OpenAI's ids."""
    for tokens in ([5, 6], [0, 5], [5, 1], [0], [4438, 656, 358, 7738, 856, 3636, 30]):
        reply = server.request(EMBEDDINGS, {"input": [[0, 5, 1], tokens]})
        assert (reply.status, reply.json["error"]["param"]) == (400, "input[1]")
        assert "check_embedding_ctx_length=False" in reply.json["error"]["message"]
    assert embed(serve("--allow-token-ids", model=encoder), [[5, 6]]).shape == (1, 48)


def test_ids_that_are_cut_keep_their_closing_token(server):
    cut = embed(server, [[0, 5, 6, 7, 8, 1]], extra_body={"truncate_prompt_tokens": 4})
    assert np.array_equal(cut, embed(server, [[0, 5, 6, 1]]))


def test_long_input_is_refused_unless_truncation_is_asked_for(server):
    for long in ("fox " * 400, "fox " * 1_500_000, [0, *[5] * 299, 1]):
        with pytest.raises(openai.BadRequestError, match=r"input\[1\].*maximum context length is 300") as caught:
            embed(server, [long[:8] + long[-1:], long])
        assert caught.value.code == "context_length_exceeded"
        for limit, kept in ((-1, 300), (7, 7)):
            reply = server.request(EMBEDDINGS, {"input": [long], "truncate_prompt_tokens": limit})
            assert reply.json["usage"]["prompt_tokens"] == kept


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({}, "input"),
        ({"input": []}, "input"),
        ({"input": ["a", [1]]}, "input"),
        ({"input": 3}, "input"),
        ({"input": ["a"] * 51}, "input"),
        ({"input": [[]]}, "input[0]"),
        ({"input": [0, 400, 1]}, "input[0]"),
        ({"input": "a", "dimensions": 49}, "dimensions"),
        ({"input": "a", "dimensions": True}, "dimensions"),
        ({"input": "a", "encoding_format": "bytes"}, "encoding_format"),
        ({"input": "a", "truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ({"input": "a", "truncate_prompt_tokens": 2}, "truncate_prompt_tokens"),
        ({"input": "a", "truncate_prompt_tokens": 301}, "truncate_prompt_tokens"),
        ({"input": "a", "prompt_name": "query"}, "prompt_name"),
        ({"input": "a", "add_special_tokens": False}, "add_special_tokens"),
    ],
)
def test_a_bad_request_names_its_field(body, param, server):
    reply = server.request(EMBEDDINGS, body)
    assert (reply.status, reply.json["error"]["param"]) == (400, param)


def test_the_wrong_route_says_which_the_model_has(server, serve):
    reply = server.request(CHAT, {"messages": HELLO})
    assert reply.status == 404
    assert "tiny is an embedding model, with /v1/embeddings," in reply.json["error"]["message"]
    assert "is a language model, with /v1/chat/completions," in serve("--simulate").request(EMBEDDINGS, {}).text
    assert server.request("/v1/models").json["data"][0].items() >= {"task": "embed", "max_model_len": 300}.items()
    assert server.request(EMBEDDINGS, {"input": "a"}, headers={}).status == 401
    assert server.request(EMBEDDINGS, {"input": "a", "model": "other"}).json["error"]["code"] == "model_not_found"


def test_requests_share_a_batch_that_goes_as_soon_as_it_is_full(encoder, server, serve):
    patient = serve("--max-batch-wait-ms", 10_000, "--max-num-seqs", 4, model=encoder)
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda text: patient.request(EMBEDDINGS, {"input": text}), TEXTS[:4]))
    assert (patient.metric("tokenmill:batch_size_count"), patient.metric("tokenmill:inputs_total")) == (1, 4)
    assert np.array_equal(np.float32([each.json["data"][0]["embedding"] for each in replies]), embed(server, TEXTS[:4]))
    line = patient.log_line(replies[0].headers["X-Request-Id"])
    for stage in ("queue", "preprocess", "model", "postprocess"):
        assert f"{stage};dur=" in replies[0].headers["Server-Timing"]
        assert patient.metric("tokenmill:stage_seconds_sum", stage=stage) > 0
        assert line[f"{stage}_ms"] < 9_000
    assert (line["inputs"], line["input_tokens"]) == (1, replies[0].json["usage"]["prompt_tokens"])


def test_a_full_queue_a_hang_up_a_deadline_and_a_dead_engine_each_end_cleanly(encoder, serve):
    server = serve("--max-num-queued-reqs", 2, "--request-timeout", 3, model=encoder)
    server.engine.suspend()
    first, second = (server.open(EMBEDDINGS, {"input": ["a"] * 100}) for _ in range(2))
    eventually(lambda: server.load() == (1, 1))
    assert server.request(EMBEDDINGS, {"input": "a"}).json["error"]["code"] == "queue_full"
    second.close()
    assert finish(first).status == 504
    assert server.load() == (0, 0)
    server.engine.resume()
    expected = embed(server, "b")

    server.engine.suspend()
    doomed = server.open(EMBEDDINGS, {"input": "a"})
    eventually(lambda: server.load() == (1, 0))
    server.engine.kill()
    assert finish(doomed).json["error"]["code"] == "engine_error"
    eventually(lambda: server.request("/health").status == 200)
    assert np.array_equal(embed(server, "b"), expected)
    assert server.metric("tokenmill:engine_restarts_total") == 1
    server.process.send_signal(signal.SIGTERM)
    assert server.process.wait(20) == 0


def test_neither_process_loads_torch(server):
    embed(server, "a")
    for process in (server.engine, server.engine.parent()):
        assert not [each.path for each in process.memory_maps() if "torch" in each.path]


def test_a_gateway_finds_what_a_model_does_fails_over_and_charges_its_tokens(encoder, server, serve, gateway):
    doomed = serve(model=encoder, key="k")
    main = {"api_key": {"env": "OWN_KEY"}, "prices": {"input": 1e6, "output": 0}}
    front = gateway(doomed, server, main=main, env={"OWN_KEY": "k"})
    front.lock()
    assert front.request("/v1/models").json["data"][0]["task"] == "embed"
    doomed.process.kill()
    reply = front.request(EMBEDDINGS, {"input": TEXTS[:2]})
    assert reply.json["data"] == server.request(EMBEDDINGS, {"input": TEXTS[:2]}).json["data"]
    assert "model;dur=" in reply.headers["Server-Timing"]
    assert "X-Tokenmill-Ignored-Fields" not in reply.headers
    [record], tokens = front.usage(1), reply.json["usage"]["prompt_tokens"]
    assert (record["input_tokens"], record["cost"], record["estimated"]) == (tokens, tokens, False)
    assert "is an embedding model, with /v1/embeddings" in front.request(CHAT, {"messages": HELLO}).text
    assert front.request(EMBEDDINGS, {"input": "fox " * 400}).json["error"]["code"] == "context_length_exceeded"


def test_ollamas_api_embeds_the_same_and_is_charged(server, gateway):
    expected = server.request(EMBEDDINGS, {"input": TEXTS[:2]}).json
    vectors = [each["embedding"] for each in expected["data"]]
    front = gateway(server, main={"api_key": {"env": "OWN_KEY"}}, env={"OWN_KEY": "k"})
    for client in (server.ollama(), front.ollama()):
        reply = client.embed("tiny:latest", TEXTS[:2])
        assert (reply.embeddings, reply.prompt_eval_count) == (vectors, expected["usage"]["prompt_tokens"])
        assert client.embeddings("tiny", TEXTS[0]).embedding == vectors[0]
        assert len(client.embed("tiny", "fox " * 400, dimensions=8).embeddings[0]) == 8
        with pytest.raises(ollama.ResponseError, match=r"^input.*400"):
            client.embed("tiny", "fox " * 400, truncate=False)
        assert (client.embed("tiny", []).embeddings, client.show("tiny").capabilities) == ([], ["embedding"])
    assert front.usage(3)[0]["input_tokens"] == expected["usage"]["prompt_tokens"]


def test_another_engines_embedder_is_tested_by_embedding(gateway):
    answer = {"data": [{"embedding": [1.0]}], "usage": {"total_tokens": 7}}
    with Backend(routes={EMBEDDINGS: answer}, apis=["embeddings"]) as backend:
        front = gateway(backend)
        assert front.request("/health").status == 200
        assert front.request(EMBEDDINGS, {"input": "a"}).json["data"] == [{"embedding": [1.0]}]
        assert front.usage(1)[0]["input_tokens"] == 7


def test_bench_counts_inputs_and_its_runs_are_compared_and_reported(server, lab):
    flags = [server.url, "--api-key", "k", "--requests", 12, "--input-tokens", 20, "--set", "traffic.inputs=5"]
    before = server.metric("tokenmill:inputs_total")
    for name in "ab":
        printed = lab.run("bench", *flags, "--workload", "embeddings", "--record", name, "--json", f"{name}.json")
    assert server.metric("tokenmill:inputs_total") == before + 120
    result = json.loads((lab.folder / "b.json").read_text())
    assert result["units"]["inputs_per_s"] == pytest.approx(5 * result["requests_per_s"])
    assert list(result["units"]["stages_ms"]) == ["queue", "preprocess", "model", "postprocess"]
    assert (result["succeeded"], result["ttft_ms"]) == (12, None)
    assert "inputs/s" in printed
    assert "inputs/s" in lab.run("compare", "a", "b")
    lab.run("report", "a", "b")
    assert "inputs/s" in (lab.folder / "report.html").read_text()
    assert "--workload embeddings" in lab.run("bench", server.url, "--api-key", "k", status=1)
    assert "only `tokenmill bench`" in lab.run("plan", "any/model", "--workload", "embeddings", status=1)
    assert "use e2e" in lab.run("bench", *flags, "--workload", "rerank", "--set", "targets.ttft.p95=1s", status=1)
    assert lab.run("smoke", server.url, "--api-key", "k").count("passed") == 2


def test_a_fleet_sizes_starts_and_updates_an_embedder(encoder, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    with RunningFleet(tmp_path) as fleet:
        unfit = {"model": str(encoder), "settings": {"speculate": "ngram"}}
        assert "--speculate has no effect on an embedding model" in fleet.up(unfit, status=1)
        fleet.up({"model": str(encoder)})
        update = {"model": str(encoder), "settings": {"quantization": "none"}, "rollout": {"hold": 0}}
        fleet.up(update)
        with openai.OpenAI(base_url=f"{fleet.settled(1).gateway}/v1", api_key="none") as sdk:
            assert len(sdk.embeddings.create(model="chat", input="a").data[0].embedding) == 48
        assert [each.version for each in fleet.replicas()] == [2]


def test_saved_dimensions_are_the_default(serve, tmp_path):
    folder = media.save_pooled(tmp_path / "model")
    (folder / "config_sentence_transformers.json").write_text('{"truncate_dim": 8}')
    server = serve(model=folder)
    np.testing.assert_array_equal(embed(server, ["a"]), embed(server, ["a"], dimensions=20)[:, :8])


def test_a_regression_gives_its_own_numbers(serve, tmp_path):
    server = serve(model=media.save_pooled(tmp_path / "model", labels=3, problem_type="regression"))
    usual, raw = (server.request("/classify", {"input": "a", "use_activation": on}).json for on in (True, False))
    assert usual["data"] == raw["data"]


def test_a_text_with_a_long_run_of_blanks_is_read_past_it(serve):
    server = serve(model=media.from_hub(media.EMBEDDER))
    np.testing.assert_array_equal(*embed(server, ["title" + " " * 30_000 + "body", "title body"]))
