"""OpenAI's embeddings, Cohere's and Jina's rerank, and vLLM's classify and score: their requests and replies."""

import base64
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

import numpy as np

from tokenmill.arrays import Array
from tokenmill.errors import InvalidRequestError
from tokenmill.protocol.body import Body


@dataclass(frozen=True)
class Inputs:
    field: str
    items: list[Any]
    """Texts, or lists of token ids."""
    limit: int
    truncates: bool
    prompt_name: str | None
    activated: bool
    max_query_tokens: int | None
    max_document_tokens: int | None


def read_inputs(body: Body, name: str, context: int, max_inputs: int, truncates_by_default: bool) -> Inputs:
    body.optional("user", str)
    field = body.path(name)
    given = body.take(name)
    if given is None:
        raise InvalidRequestError("is required", field)
    if isinstance(given, list) and not (given and type(given[0]) is int):
        items = given
    else:
        items = [given]
    if len(items) > max_inputs:
        raise InvalidRequestError(f"has {len(items):,} entries, but the limit is {max_inputs:,} (--max-inputs)", field)
    if name == "documents":
        items = [item.get("text") if isinstance(item, dict) else item for item in items]
    if not items or not any(
        all(isinstance(item, kind) for item in items) for kind in (str, list)[: 1 + (field == "input")]
    ):
        if field == "input":
            kinds = "text, a list of token ids, or a list of either"
        else:
            kinds = "a list of at least one text"
        raise InvalidRequestError(f"should be {kinds}", field)
    cut = body.number("truncate_prompt_tokens", -1, context, whole=True)
    if cut == 0:
        raise InvalidRequestError(f"should be -1, or from 1 to {context:,}", "truncate_prompt_tokens")
    limit = cut if cut and cut > 0 else context
    if isinstance(body.peek("truncate"), str):
        truncates = body.choice("truncate", ("END", "NONE")) == "END"
    else:
        truncates = body.flag("truncate", truncates_by_default)
    return Inputs(
        field=field,
        items=items,
        limit=limit,
        truncates=truncates or bool(cut),
        prompt_name=body.optional("prompt_name", str),
        activated=body.flag("use_activation", True),
        max_query_tokens=body.number("max_tokens_per_query", 1, 1 << 31, whole=True),
        max_document_tokens=body.number("max_tokens_per_doc", 1, 1 << 31, whole=True),
    )


def read_queries(body: Body, documents: Inputs) -> list[str]:
    field = body.path("queries")
    given = body.take("queries")
    if given is None:
        raise InvalidRequestError("is required", field)
    queries = given if isinstance(given, list) else [given]
    if not all(isinstance(query, str) for query in queries):
        raise InvalidRequestError("should be text, or a list of texts", field)
    if len(queries) not in (1, len(documents.items)):
        reason = f"has {len(queries):,} texts, but should have one, or as many as {documents.field}"
        raise InvalidRequestError(reason, field)
    return queries


def mark_truncated(reply: dict[str, Any], indexes: Container[int]) -> None:
    for entry in reply.get("data") or reply.get("results") or ():
        if entry["index"] in indexes:
            entry["truncated"] = True


def usage(tokens: int) -> dict[str, int]:
    return {"prompt_tokens": tokens, "total_tokens": tokens}


def embeddings(vectors: Array, normalized: bool, as_base64: bool) -> dict[str, Any]:
    if normalized:
        vectors = _normalized(vectors)
    if as_base64:
        spelled = [base64.b64encode(row.astype("<f4").tobytes()).decode() for row in vectors]
    else:
        spelled = _short(vectors)
    data = [{"object": "embedding", "index": index, "embedding": each} for index, each in enumerate(spelled)]
    return {"object": "list", "data": data}


def _normalized(vectors: Array) -> Array:
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12))


def cosines(queries: Array, documents: Array) -> Array:
    """There is one query, or one for each document."""
    return np.asarray((_normalized(queries) * _normalized(documents)).sum(axis=1))


def scores(values: Array) -> dict[str, Any]:
    data = [{"object": "score", "index": index, "score": score} for index, score in enumerate(values.tolist())]
    return {"object": "list", "data": data}


def probabilities(logits: Array, exclusive: bool) -> Array:
    logits = logits.astype(float)
    if exclusive:
        total = np.logaddexp.reduce(logits, 1, keepdims=True)
    else:
        total = np.logaddexp(logits, 0)
    return np.asarray(np.exp(logits - total))


def classes(scores: Array, labels: list[str]) -> dict[str, Any]:
    data = [
        {"index": index, "label": labels[row.argmax()], "probs": row.tolist(), "num_classes": len(labels)}
        for index, row in enumerate(scores)
    ]
    return {"object": "list", "data": data}


def ranking(logits: Array, scores: Array, documents: list[str] | None, top: int | None) -> dict[str, Any]:
    results = [
        {"index": index, "relevance_score": float(scores[index])}
        | ({"document": {"text": documents[index]}} if documents else {})
        for index in np.argsort(-logits, kind="stable")[:top].tolist()
    ]
    return {"results": results}


def _short(vectors: Array) -> Any:
    """Nine digits give the same 32-bit float back, in half the text of a double's."""
    wide = vectors.astype(float)
    scale = 10.0 ** (8 - np.floor(np.log10(np.maximum(np.abs(wide), 1e-13))))
    return ((wide * scale).round() / scale).tolist()
