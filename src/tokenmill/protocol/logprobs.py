"""Log probabilities, in the form that the chat, Responses and Ollama APIs share."""

from collections.abc import Mapping, Sequence
from typing import Any

from tokenmill.results import TokenLogprob


def spell_token(piece: bytes) -> str:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def spell_logprobs(logprobs: Sequence[TokenLogprob], pieces: Mapping[int, bytes]) -> list[dict[str, Any]]:
    def entry(token: int, logprob: float | None) -> dict[str, Any]:
        return {"token": spell_token(pieces[token]), "logprob": logprob, "bytes": tuple(pieces[token])}

    return [
        {**entry(item.token_id, item.logprob), "top_logprobs": [entry(*other) for other in item.top]}
        for item in logprobs
    ]
