"""vLLM's routes for pairs of texts, and inputs that are cut, on a server and through a gateway."""

import numpy as np
import pytest
from openai.types import CreateEmbeddingResponse
from support import media
from support.gateways import Gateway
from support.sdk_replies import check, check_error
from support.servers import Server

pytestmark = pytest.mark.slow

EMBEDDINGS = "/v1/embeddings"
TRUNCATED = "X-Tokenmill-Truncated-Inputs"
TEXTS = ["the quick fox", "a lazy dog sleeps", "fox"]
LONG = "fox " * 400


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedder")
    with Server(media.save_pooled(folder / "model"), folder, "--truncate-inputs") as running:
        yield running


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reranker")
    with Server(media.save_pooled(folder / "model", labels=1), folder) as running:
        yield running


@pytest.fixture(scope="module")
def front(reranker, tmp_path_factory):
    with Gateway(tmp_path_factory.mktemp("gateway"), reranker) as running:
        running.lock()
        yield running


def scores(server, path="/score", **body):
    reply = server.request(path, body)
    assert reply.status == 200, reply.text
    assert [(each["index"], each["object"]) for each in reply.json["data"]] == [
        (index, "score") for index in range(len(reply.json["data"]))
    ]
    return [each["score"] for each in reply.json["data"]]


def ranked(server, path, query):
    results = server.request(path, {"query": query, "documents": TEXTS}).json["results"]
    return [each["relevance_score"] for each in sorted(results, key=lambda each: each["index"])]


@pytest.mark.parametrize("place", ["reranker", "front", "embedder"])
def test_every_path_and_spelling_gives_the_same_scores(place, request):
    server = request.getfixturevalue(place)
    expected = ranked(server, "/v1/rerank", "fox")
    assert len(set(expected)) == 3
    assert ranked(server, "/rerank", "fox") == ranked(server, "/v2/rerank", "fox") == expected
    for first, second in (("text_1", "text_2"), ("data_1", "data_2"), ("queries", "documents"), ("queries", "items")):
        assert scores(server, **{first: "fox", second: TEXTS}) == expected
    paired = scores(server, "/v1/score", text_1=["fox", "dog", "fox"], text_2=TEXTS)
    assert paired == [expected[0], *scores(server, text_1="dog", text_2=TEXTS[1]), expected[2]]


def test_an_embedder_scores_by_cosine(embedder):
    vectors = np.array([each["embedding"] for each in embedder.request(EMBEDDINGS, {"input": TEXTS}).json["data"]])
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    np.testing.assert_allclose(scores(embedder, text_1=TEXTS[2], text_2=TEXTS), vectors @ vectors[2], atol=1e-5)


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"text_2": "a"}, "queries"),
        ({"text_1": ["a", "b"], "text_2": TEXTS}, "text_1"),
        ({"text_1": [5], "text_2": "a"}, "text_1"),
        ({"text_1": "a", "text_2": [[5]]}, "text_2"),
        ({"text_1": "a", "text_2": ["a", LONG]}, "text_2[1]"),
        ({"text_1": "a", "text_2": "b", "documents": "c"}, "text_2"),
    ],
)
def test_a_bad_pair_names_its_field(body, param, front):
    reply = front.request("/score", body)
    check_error("/score", reply.json)
    assert (reply.status, reply.json["error"]["param"]) == (400, param)


def test_the_operator_can_have_long_inputs_cut_and_each_cut_is_reported(embedder):
    reply = embedder.request(EMBEDDINGS, {"input": ["fox", LONG], "encoding_format": "float"})
    check(CreateEmbeddingResponse, reply.json)
    assert [each.get("truncated") for each in reply.json["data"]] == [None, True]
    assert reply.headers[TRUNCATED] == "1"
    assert embedder.log_line(reply.headers["X-Request-Id"])["truncated_inputs"] == 1
    assert embedder.request(EMBEDDINGS, {"input": [[0, *[5] * 299, 1]] * 2}).headers[TRUNCATED] == "2"
    assert TRUNCATED not in embedder.request(EMBEDDINGS, {"input": "fox"}).headers
    assert embedder.request(EMBEDDINGS, {"input": LONG, "truncate": False}).status == 400


def test_by_default_a_long_input_is_refused_with_both_remedies(front):
    body = {"query": "fox", "documents": ["fox", LONG]}
    message = front.request("/v2/rerank", body).json["error"]["message"]
    assert "truncate_prompt_tokens" in message
    assert "--truncate-inputs" in message
    for cut in ({"truncate": True}, {"truncate": "END"}, {"truncation": True}, {"max_tokens_per_doc": 20}):
        reply = front.request("/v2/rerank", body | cut)
        assert [each["index"] for each in reply.json["results"] if each.get("truncated")] == [1]
        assert reply.headers[TRUNCATED] == "1"


def test_the_gateway_guards_and_bills_every_path(reranker, gateway):
    front = gateway(reranker)
    front.lock()
    counted = []
    for path in ("/rerank", "/v2/rerank", "/score", "/v1/score"):
        body = {"query" if "rerank" in path else "queries": "fox", "documents": TEXTS}
        assert front.request(path, body, headers={}).status == 401
        counted.append(front.request(path, body).json["usage"]["prompt_tokens"])
    assert [record["input_tokens"] for record in front.usage(4)] == counted
