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
        return Account(self.batch, self.tenant, None)


class Admission:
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

    def check_room(self, claim: "Claim", size: int, sequences: int) -> list["Claim"]:
        """Returns the waiting requests that would have to give way. It changes nothing, so any thread may call it."""
        lacks_sequences = self.sequences + sequences - claim.sequences - self.max_sequences
        lacks_bytes = self.bytes + size - claim.bytes - self.max_bytes
        if lacks_sequences <= 0 and lacks_bytes <= 0:
            return []
        held, own, displaced = self.held.copy(), claim.account, []

        def yields(other: Account, its_sequences: int) -> bool:
            if other.batch != own.batch:
                return other.batch
            theirs, ours = (other, own) if other.tenant == own.tenant else (other.whole, own.whole)
            return held[theirs] - its_sequences >= held[ours] + max(1, sequences)

        rivals = {account for account in held if yields(account, 1)}
        claims = [other for other in list(self.claims) if other.account in rivals and other.is_waiting()]
        # Batch work first, then the caller with the most, and of its requests the newest.
        for other in sorted(claims, key=lambda c: (c.account.batch, held[c.account.whole], held[c.account]))[::-1]:
            if yields(other.account, other.sequences):
                displaced.append(other)
                held.subtract(dict.fromkeys((other.account, other.account.whole), other.sequences))
                lacks_sequences, lacks_bytes = lacks_sequences - other.sequences, lacks_bytes - other.bytes
                if lacks_sequences <= 0 and lacks_bytes <= 0:
                    return displaced
        if lacks_sequences > 0:
            raise UnavailableError(f"The queue is full, at {self.max_sequences} sequences.", "queue_full")
        raise UnavailableError("Open requests hold all the memory that is set aside for them.", "queue_full")


class Claim:
    """One request's part of what `Admission` bounds, given back on exit."""

    def __init__(self, admission: Admission, tenant: str) -> None:
        self.account = Account(False, tenant, "")
        """Must be settled before the claim holds a sequence."""
        self.is_waiting: Callable[[], bool] = bool
        self.give_way: Callable[[UnavailableError], None] = lambda _: None
        """Ends the request. It is called only while that waits."""
        self.sequences = 0
        self.bytes = 0
        self._admission = admission

    def check_size(self, size: int) -> None:
        """Refuses what would not fit even if no other request were open."""
        if size > (room := self._admission.max_bytes):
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
        self.sequences, self.bytes = sequences, size

    def __enter__(self) -> Self:
        self._admission.claims[self] = None
        return self

    def __exit__(self, *_: object) -> None:
        self.resize(0)
        del self._admission.claims[self]
