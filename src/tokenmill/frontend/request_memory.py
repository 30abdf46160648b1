"""Fits a request into the memory that open requests share."""

from collections.abc import Iterable
from dataclasses import replace

from tokenmill.frontend.input_processor import ProcessedRequest
from tokenmill.sizing.memory import check_request_bytes, request_bytes

# A lower ceiling would cut ordinary replies short, so the request is refused instead.
_MIN_LOWERED_MAX_TOKENS = 1024
# A request whose ceiling is lowered leaves the rest of the memory to others.
_LOWERED_SHARE = 1 / 4


def collect_within(max_bytes: int, prompts: Iterable[ProcessedRequest]) -> list[ProcessedRequest]:
    """Lowers a `max_tokens` that could never fit. If that is not enough, refuses before the rest are processed."""
    collected = []
    least_bytes = 0
    for prompt in prompts:
        num_optional_tokens = prompt.engine_request.max_tokens - _least_max_tokens(prompt)
        least_bytes += prompt.max_bytes - num_optional_tokens * _bytes_per_output_token(prompt)
        check_request_bytes(least_bytes, max_bytes, bool(prompt.max_logprobs))
        collected.append(prompt)
    if sum(prompt.max_bytes for prompt in collected) <= max_bytes:
        return collected

    spare_bytes = max(0, int(max_bytes * _LOWERED_SHARE) - least_bytes)
    num_spare_tokens = spare_bytes // sum(map(_bytes_per_output_token, collected))
    return [_lowered(prompt, _least_max_tokens(prompt) + num_spare_tokens) for prompt in collected]


def _least_max_tokens(prompt: ProcessedRequest) -> int:
    max_tokens = prompt.engine_request.max_tokens
    # Such a request wants every token, so its limit is no mere ceiling.
    if prompt.params.ignore_eos:
        return max_tokens
    return min(max_tokens, max(prompt.params.min_tokens, _MIN_LOWERED_MAX_TOKENS))


def _bytes_per_output_token(prompt: ProcessedRequest) -> int:
    params = prompt.params
    num_logprobs = 0 if params.logprobs is None else params.logprobs + 1
    return params.n * request_bytes(1, num_logprobs)


def _lowered(prompt: ProcessedRequest, max_tokens: int) -> ProcessedRequest:
    request = prompt.engine_request
    is_limited_by_context = prompt.is_limited_by_context and request.max_tokens <= max_tokens
    request.max_tokens = min(request.max_tokens, max_tokens)
    ignored_fields = [*prompt.ignored_fields, "max_tokens"]
    return replace(prompt, is_limited_by_context=is_limited_by_context, ignored_fields=ignored_fields)
