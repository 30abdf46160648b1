"""Bounds the work and memory that open requests can hold."""

import contextlib
from collections.abc import Iterator

from tokenmill.errors import InvalidRequestError, UnavailableError


class Admission:
    def __init__(self, max_sequences: int, max_logprobs: int) -> None:
        self._max_sequences = max_sequences
        self._max_logprobs = max_logprobs
        self._sequences = 0
        self._logprobs = 0

    def check_size(self, prompts: int, choices: int) -> None:
        """Refuses a request that would not fit even into an empty queue."""
        if prompts * choices > self._max_sequences:
            raise InvalidRequestError(
                f"the request has {prompts * choices} sequences, but this server holds at most "
                f"{self._max_sequences} (--max-num-queued-reqs)",
                "n" if choices > 1 else "prompt",
            )

    @contextlib.contextmanager
    def hold(self, sequences: int = 0, logprobs: int = 0) -> Iterator[None]:
        if logprobs > self._max_logprobs:
            raise InvalidRequestError(
                f"the reply could hold {logprobs:,} log probabilities, but there is memory for "
                f"{self._max_logprobs:,}. Ask for fewer alternatives, choices or tokens",
                "logprobs",
            )
        if self._sequences + sequences > self._max_sequences:
            raise UnavailableError(f"The queue is full, at {self._max_sequences} sequences.", "queue_full")
        if self._logprobs + logprobs > self._max_logprobs:
            raise UnavailableError("The memory for log probabilities is in use.", "queue_full")
        self._sequences += sequences
        self._logprobs += logprobs
        try:
            yield
        finally:
            self._sequences -= sequences
            self._logprobs -= logprobs
