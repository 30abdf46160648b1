"""Bounds the sequences and the memory that open requests can hold, and keeps one caller from holding them all."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple, Self

from tokenmill.errors import InvalidRequestError, UnavailableError
from tokenmill.sizing.memory import format_bytes


class Account(NamedTuple):
    batch: bool
    tenant: str
    user: str | None
    """None for the tenant as a whole."""

    @property
    def whole(self) -> "Account":
        return Account(batch=self.batch, tenant=self.tenant, user=None)


class RequestAdmission:
    def __init__(self, max_sequences: int, max_bytes: int) -> None:
        self.max_sequences = max_sequences
        self.max_bytes = max_bytes
        self.sequences = 0
        self.bytes = 0
        self.claims: dict[Claim, None] = {}
        self.held: Counter[Account] = Counter()

    def check_size(self, prompts: int, choices: int) -> None:
        """Refuses a request that would not fit even into an empty queue."""
        if prompts * choices > self.max_sequences:
            raise InvalidRequestError(
                f"the request has {prompts * choices} sequences, but this server holds at most "
                f"{self.max_sequences} (--max-num-queued-reqs)",
                "n" if choices > 1 else "prompt",
            )

    def check_room(self, claim: "Claim", num_bytes: int, num_sequences: int) -> list["Claim"]:
        """Returns the waiting requests to shed to make room. It changes nothing, so any thread may call it."""
        missing_sequences = self.sequences + num_sequences - claim.sequences - self.max_sequences
        missing_bytes = self.bytes + num_bytes - claim.bytes - self.max_bytes
        if missing_sequences <= 0 and missing_bytes <= 0:
            return []
        held = self.held.copy()
        own = claim.account

        def must_yield(other: Account, num_yielded: int) -> bool:
            """Batch work yields to the rest. Otherwise a caller yields only if it would still hold no less."""
            if other.batch != own.batch:
                return other.batch
            needed = max(1, num_sequences)
            if other.tenant == own.tenant:
                return held[other] - num_yielded >= held[own] + needed
            return held[other.whole] - num_yielded >= held[own.whole] + needed

        accounts = {account for account in held if must_yield(account, 1)}
        candidates = [other for other in list(self.claims) if other.account in accounts and other.is_waiting()]
        candidates.sort(key=lambda other: (other.account.batch, held[other.account.whole], held[other.account]))
        shed = []
        # Batch work first, then the caller with the most, and of its requests the newest.
        for other in reversed(candidates):
            if not must_yield(other.account, other.sequences):
                continue
            shed.append(other)
            held[other.account] -= other.sequences
            held[other.account.whole] -= other.sequences
            missing_sequences -= other.sequences
            missing_bytes -= other.bytes
            if missing_sequences <= 0 and missing_bytes <= 0:
                return shed
        if missing_sequences > 0:
            raise UnavailableError(f"The queue is full, at {self.max_sequences} sequences.", "queue_full")
        raise UnavailableError("Open requests hold all the memory that is set aside for them.", "queue_full")


class Claim:
    """One request's part of what `RequestAdmission` bounds, given back on exit."""

    def __init__(self, admission: RequestAdmission, tenant: str) -> None:
        self.account = Account(batch=False, tenant=tenant, user="")
        """Must be settled before the claim holds a sequence."""
        self.is_waiting: Callable[[], bool] = bool
        self.give_way: Callable[[UnavailableError], None] = lambda _: None
        """Ends the request. It is called only while that waits."""
        self.sequences = 0
        self.bytes = 0
        self._admission = admission

    def check_size(self, size: int) -> None:
        """Refuses what would not fit even if no other request were open."""
        room = self._admission.max_bytes
        if size > room:
            reason = f"The request needs {format_bytes(size)}, but all requests share {format_bytes(room)}."
            raise InvalidRequestError(reason, code="body_too_large")

    def resize(self, size: int, sequences: int = 0) -> None:
        admission = self._admission
        for other in admission.check_room(self, size, sequences):
            other.resize(0)
            reason = "The queue is full, and this request gave way to a caller with fewer in it."
            other.give_way(UnavailableError(reason, "queue_full"))
        for account in (self.account, self.account.whole):
            admission.held[account] += sequences - self.sequences
            if not admission.held[account]:
                del admission.held[account]
        admission.sequences += sequences - self.sequences
        admission.bytes += size - self.bytes
        self.sequences = sequences
        self.bytes = size

    def __enter__(self) -> Self:
        self._admission.claims[self] = None
        return self

    def __exit__(self, *_: object) -> None:
        self.resize(0)
        del self._admission.claims[self]
