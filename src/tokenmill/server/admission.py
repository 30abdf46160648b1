"""Bounds the sequences and the memory that open requests can hold."""

from typing import Self

from tokenmill.errors import InvalidRequestError, UnavailableError
from tokenmill.sizing.memory import format_bytes


class Admission:
    def __init__(self, max_sequences: int, max_bytes: int) -> None:
        self.max_sequences = max_sequences
        self.max_bytes = max_bytes
        self.sequences = 0
        self.bytes = 0

    def check_size(self, prompts: int, choices: int) -> None:
        """Refuses a request that would not fit even into an empty queue."""
        if prompts * choices > self.max_sequences:
            raise InvalidRequestError(
                f"the request has {prompts * choices} sequences, but this server holds at most "
                f"{self.max_sequences} (--max-num-queued-reqs)",
                "n" if choices > 1 else "prompt",
            )

    def check_memory(self, size: int, field: str | None) -> None:
        if size > self.max_bytes:
            raise InvalidRequestError(
                f"the request could need {format_bytes(size)}, but all requests share {format_bytes(self.max_bytes)}. "
                "Ask for fewer tokens, choices or log probabilities",
                field,
            )

    def check_room(self, sequences: int) -> None:
        if self.sequences + sequences > self.max_sequences:
            raise UnavailableError(f"The queue is full, at {self.max_sequences} sequences.", "queue_full")


class Claim:
    """One request's part of what `Admission` bounds, given back on exit."""

    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self._sequences = 0
        self._bytes = 0

    def resize(self, size: int, sequences: int = 0) -> None:
        admission = self._admission
        admission.check_room(sequences - self._sequences)
        if admission.bytes + size - self._bytes > admission.max_bytes:
            raise UnavailableError("Open requests hold all the memory that is set aside for them.", "queue_full")
        admission.sequences += sequences - self._sequences
        admission.bytes += size - self._bytes
        self._sequences, self._bytes = sequences, size

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.resize(0)
