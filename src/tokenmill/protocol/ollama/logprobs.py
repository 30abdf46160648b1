"""Reads the log probabilities in a backend's chat or completion reply, for a gateway's reply in Ollama's API."""

import msgspec
from msgspec import Raw

from tokenmill.protocol.errors import BrokenReplyError


class _Logprobs(msgspec.Struct, gc=False):
    content: list[Raw] | None = None
    """The chat API's form, which is also Ollama's. The other fields are those of the completions API."""
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float] | None] | None = None


class _Choice(msgspec.Struct, gc=False):
    logprobs: _Logprobs | None = None


class _Reply(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None


def logprobs_in(data: bytes, num_alternatives: int) -> list[object]:
    """One for each token of an event or a whole reply. Raises BrokenReplyError."""
    if b'"logprobs"' not in data:
        return []
    try:
        choices = msgspec.json.decode(data, type=_Reply).choices
    except (ValueError, RecursionError):
        raise BrokenReplyError("its log probabilities are not in the API's form") from None
    given = choices[0].logprobs if choices else None
    if not given:
        return []
    if given.content:
        return list(given.content)

    tokens = given.tokens or []
    tops = given.top_logprobs or [None] * len(tokens)
    entries: list[object] = []
    for token, logprob, top in zip(tokens, given.token_logprobs or (), tops, strict=False):
        # That API also lists the token itself, however unlikely it is.
        likeliest = sorted((top or {}).items(), key=lambda pair: -pair[1])[:num_alternatives]
        alternatives = [{"token": other, "logprob": value} for other, value in likeliest]
        entries.append({"token": token, "logprob": logprob, "top_logprobs": alternatives})
    return entries
