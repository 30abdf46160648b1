"""Embeds, reranks, scores and classifies."""

from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
import numpy as np

from tokenmill.arrays import Array
from tokenmill.errors import EngineError, InvalidRequestError
from tokenmill.pipelines.messages import TextInput
from tokenmill.protocol import pooling
from tokenmill.protocol.body import Body
from tokenmill.protocol.fields.pooling import CLASSIFY, EMBEDDINGS, RERANK, SCORE
from tokenmill.protocol.ollama.replies import Route as OllamaRoute
from tokenmill.protocol.pooling import Inputs
from tokenmill.server import ollama
from tokenmill.server.work.service import WorkRequest
from tokenmill.text.passages import Passage
from tokenmill.text.prompts import check_token_ids

# A token is a Python number, and a reply's number is one too and then text.
_TOKEN_BYTES = 40
_NUMBER_BYTES = 56

Write = Callable[[Array], dict[str, Any]]
Score = Callable[[Array], tuple[Array, Array]]
"""From the model's rows to each pair's raw score, by which it is ranked, and the score that is shown."""


async def embed(work: WorkRequest) -> None:
    model = work.service.setup.pooled

    def read(body: Body) -> tuple[list[Passage], Write]:
        body.screen(EMBEDDINGS)
        inputs = _inputs(work, body, "input")
        as_base64 = body.choice("encoding_format", ("float", "base64")) == "base64"
        width = body.number("dimensions", 1, model.width, whole=True) or model.dimensions
        return _texts(work, inputs), lambda rows: pooling.embeddings(
            rows[:, :width], model.pooling.normalized and inputs.activated, as_base64
        )

    await _pool(work, "embd", read)


async def embed_for_ollama(route: OllamaRoute, work: WorkRequest) -> None:
    work.convert = partial(ollama.convert_request, route, work.service, work.exchange)
    await ollama.answer_if_idle(work.service, work.exchange, embed(work))


async def classify(work: WorkRequest) -> None:
    model = work.service.setup.pooled

    def read(body: Body) -> tuple[list[Passage], Write]:
        body.screen(CLASSIFY)
        inputs = _inputs(work, body, "input")
        return _texts(work, inputs), lambda logits: pooling.classes(
            logits if model.is_regression else _scores(work, inputs, logits), model.labels
        )

    await _pool(work, "classify", read)


async def rerank(work: WorkRequest) -> None:
    def read(body: Body) -> tuple[list[Passage], Write]:
        body.screen(RERANK)
        query = body.required("query", str)
        inputs = _inputs(work, body, "documents")
        top = body.number("top_n", 0, 1 << 31, whole=True) or None
        shown = inputs.items if body.flag("return_documents", True) else None
        passages, score_pairs = _pairs(work, inputs, [query], "query")
        return passages, lambda rows: pooling.ranking(*score_pairs(rows), shown, top)

    await _pool(work, "rerank", read)


async def score(work: WorkRequest) -> None:
    def read(body: Body) -> tuple[list[Passage], Write]:
        body.screen(SCORE)
        inputs = _inputs(work, body, "documents")
        queries = pooling.read_queries(body, inputs)
        passages, score_pairs = _pairs(work, inputs, queries, body.path("queries"))
        return passages, lambda rows: pooling.scores(score_pairs(rows)[1])

    await _pool(work, "score", read)


def _inputs(work: WorkRequest, body: Body, field: str) -> Inputs:
    settings = work.settings
    context = work.service.setup.config.context
    return pooling.read_inputs(body, field, context, settings.max_inputs, settings.truncate_inputs)


def _scores(work: WorkRequest, inputs: Inputs, logits: Array) -> Array:
    return pooling.probabilities(logits, work.service.setup.pooled.exclusive) if inputs.activated else logits


def _pairs(work: WorkRequest, inputs: Inputs, queries: list[str], query_field: str) -> tuple[list[Passage], Score]:
    """There is one query, or one for each input. A reranker reads a pair together, and an embedder each text alone."""
    setup = work.service.setup
    passages = setup.passages
    prompt = passages.prompt(inputs.prompt_name)
    query_texts = passages.read(queries, query_field, inputs.limit, prompt, inputs.max_query_tokens)
    if setup.task == "rerank":
        documents = passages.read(inputs.items, inputs.field, inputs.limit, "", inputs.max_document_tokens)
        pairs = passages.frame_pairs(list(query_texts), documents, inputs.field, inputs.limit, inputs.truncates)
        return pairs, lambda logits: (logits[:, 0], _scores(work, inputs, logits)[:, 0])

    def score_pairs(rows: Array) -> tuple[Array, Array]:
        vectors = rows[:, : setup.pooled.dimensions]
        cosines = pooling.cosines(vectors[len(inputs.items) :], vectors[: len(inputs.items)])
        return cosines, cosines

    documents = passages.read(
        inputs.items, inputs.field, inputs.limit, passages.prompt(None), inputs.max_document_tokens
    )
    texts = passages.frame(documents, inputs.field, inputs.limit, inputs.truncates)
    return texts + passages.frame(query_texts, query_field, inputs.limit, inputs.truncates), score_pairs


def _texts(work: WorkRequest, inputs: Inputs) -> list[Passage]:
    setup = work.service.setup
    limit = inputs.limit
    if isinstance(inputs.items[0], str):
        prompt = setup.passages.prompt(inputs.prompt_name)
        return setup.passages.encode(inputs.items, inputs.field, limit, inputs.truncates, prompt)
    if inputs.prompt_name is not None:
        raise InvalidRequestError("cannot be combined with token ids", "prompt_name")
    texts = []
    for index, tokens in enumerate(inputs.items):
        field = f"{inputs.field}[{index}]"
        if not tokens:
            raise InvalidRequestError("has no tokens", field)
        # First, since foreign ids are often out of range too, and this error has the remedy.
        passage = setup.passages.from_token_ids(tokens, field, limit, inputs.truncates, work.settings.allow_token_ids)
        check_token_ids(tokens, setup.pooled.architecture.vocab_size, field)
        texts.append(passage)
    return texts


async def _pool(work: WorkRequest, prefix: str, read: Callable[[Body], tuple[list[Passage], Write]]) -> None:
    passages, write = await work.read(read)
    texts = [TextInput(passage.tokens, passage.second) for passage in passages]
    truncated = {index for index, passage in enumerate(passages) if passage.is_truncated}
    work.exchange.report_truncated(len(truncated))
    service = work.service
    tokens = sum(text.cost for text in texts)
    numbers = len(texts) * service.setup.pooled.width
    work.hold(work.size + _TOKEN_BYTES * tokens + _NUMBER_BYTES * numbers)
    results = await work.run(texts)

    def reply() -> bytes:
        rows = np.frombuffer(b"".join(results), np.float32).reshape(len(texts), -1)
        if not np.isfinite(rows).all():
            raise EngineError("The model gave numbers that are not finite.")
        about = {"id": f"{prefix}-{work.exchange.id}", "created": int(work.exchange.record.wall_time)}
        body = write(rows)
        pooling.mark_truncated(body, truncated)
        return msgspec.json.encode(about | {"model": service.names[0]} | body | {"usage": pooling.usage(tokens)})

    data = await work.compute("postprocess", numbers, reply)
    work.count(len(texts), tokens)
    await work.send(data)
