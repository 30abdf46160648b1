"""Embeds, reranks and classifies."""

from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np

from tokenmill.arrays import Array
from tokenmill.errors import EngineError, InvalidRequestError
from tokenmill.pipelines.messages import TextInput
from tokenmill.protocol import pooling
from tokenmill.protocol.body import Body
from tokenmill.protocol.pooling import Inputs
from tokenmill.server.work.service import WorkRequest
from tokenmill.text.prompts import check_token_ids

# A token is a Python number, and a reply's number is one too and then text.
_TOKEN_BYTES = 40
_NUMBER_BYTES = 56

Write = Callable[[Array], dict[str, Any]]


async def embed(work: WorkRequest) -> None:
    model = work.service.setup.pooled

    def read(body: Body) -> tuple[list[TextInput], Write]:
        inputs = _inputs(work, body, "input")
        as_base64 = body.choice("encoding_format", ("float", "base64")) == "base64"
        width = body.number("dimensions", 1, model.width, whole=True) or model.dimensions
        return _texts(work, inputs), lambda rows: pooling.embeddings(
            rows[:, :width], model.pooling.normalized and inputs.activated, as_base64
        )

    await _pool(work, "embd", read)


async def classify(work: WorkRequest) -> None:
    model = work.service.setup.pooled

    def read(body: Body) -> tuple[list[TextInput], Write]:
        inputs = _inputs(work, body, "input")
        return _texts(work, inputs), lambda logits: pooling.classes(
            logits if model.is_regression else _scores(work, inputs, logits), model.labels
        )

    await _pool(work, "classify", read)


async def rerank(work: WorkRequest) -> None:
    def read(body: Body) -> tuple[list[TextInput], Write]:
        query = body.required("query", str)
        inputs = _inputs(work, body, "documents")
        top = body.number("top_n", 0, 1 << 31, whole=True) or None
        shown = inputs.items if body.flag("return_documents", True) else None
        return _texts(work, inputs, query), lambda logits: pooling.ranking(
            logits[:, 0], _scores(work, inputs, logits)[:, 0], shown, top
        )

    await _pool(work, "rerank", read)


def _inputs(work: WorkRequest, body: Body, field: str) -> Inputs:
    return pooling.read_inputs(body, field, work.service.setup.config.context, work.settings.max_inputs)


def _scores(work: WorkRequest, inputs: Inputs, logits: Array) -> Array:
    return pooling.probabilities(logits, work.service.setup.pooled.exclusive) if inputs.activated else logits


def _texts(work: WorkRequest, inputs: Inputs, query: str | None = None) -> list[TextInput]:
    setup = work.service.setup
    limit = inputs.limit
    if isinstance(inputs.items[0], str):
        prompt = setup.passages.prompt(inputs.prompt_name)
        return [
            TextInput(*each)
            for each in setup.passages.encode(inputs.items, inputs.field, limit, inputs.truncates, prompt, query)
        ]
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
        texts.append(TextInput(*passage))
    return texts


async def _pool(work: WorkRequest, prefix: str, read: Callable[[Body], tuple[list[TextInput], Write]]) -> None:
    texts, write = await work.read(read)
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
        return msgspec.json.encode(about | {"model": service.names[0]} | write(rows) | {"usage": pooling.usage(tokens)})

    data = await work.compute("postprocess", numbers, reply)
    work.count(len(texts), tokens)
    await work.send(data)
