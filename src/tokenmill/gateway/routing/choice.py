"""Chooses among replicas by what each would cost the request, in bytes of prompt to compute."""

import time

from tokenmill.gateway.routing.affinity import Prints
from tokenmill.gateway.routing.replica import Replica

# An open request slows another about as much as this much prompt does.
_REQUEST = 1024
# Computing a prompt again also stalls the replica's streams, and evicts from its cache.
_MISS = 3
_KV_PRESSED, _KV_FRESH_SECONDS = 0.8, 5
_CROWDING = 0.1


class Seat:
    """A request's place on a replica."""

    __slots__ = ("_key", "_new", "_unread", "replica", "uncached")

    def __init__(self, replica: Replica, prints: Prints | None, streams: bool, depth: int = 0) -> None:
        self.replica, self._key, self._unread = replica, None, 0
        self.uncached = 0
        """Bytes of its prompt that the replica has not seen."""
        self._new = prints.keys[depth:] if prints else []
        replica.in_flight += 1
        if not prints:
            return
        self.uncached = uncached = prints.size - (prints.ends[depth - 1] if depth else 0)
        # Of an unstreamed request, nobody can tell when its prompt has been read.
        self._unread = uncached * streams
        replica.unread_bytes += self._unread
        replica.intake(time.monotonic(), uncached)
        replica.index.add(prints.keys)
        if depth:
            self._key = prints.keys[depth - 1]
            replica.sharing[self._key] += 1

    def started(self) -> None:
        """The backend has read the prompt."""
        self.replica.unread_bytes -= self._unread
        self._unread, self._new = 0, []

    def leave(self) -> None:
        replica = self.replica
        # It never read this prompt, but another open request may have the same start.
        if replica.in_flight == 1:
            replica.index.remove(self._new)
        self.started()
        replica.in_flight -= 1
        if self._key is not None:
            replica.sharing[self._key] -= 1
            if not replica.sharing[self._key]:
                del replica.sharing[self._key]
        if replica.settings.max_in_flight:
            replica.changed()


def choose(replicas: list[Replica], prints: Prints | None, streams: bool) -> Seat:
    """Work in flight is counted here and now, since a poll of it would send a whole burst to one replica."""
    if len(replicas) == 1 or not prints:
        best = min(replicas, key=lambda each: each.in_flight + each.jobs)
        return Seat(best, prints, streams, best.index.depth(prints.keys) if prints else 0)
    now = time.monotonic()
    least_intake, choices = min(each.intake(now) for each in replicas), []
    for number, each in enumerate(replicas):
        depth = each.index.depth(prints.keys)
        held = prints.ends[depth - 1] if depth else 0
        # A prefix that many use at once is worth having on more replicas.
        gain = (_MISS * held) >> min(each.sharing.get(prints.keys[depth - 1], 0), 62) if depth else 0
        cost = _REQUEST * each.in_flight + each.unread_bytes - float(gain)
        if each.kv_usage > _KV_PRESSED and now - each.scraped < _KV_FRESH_SECONDS:
            cost += (each.kv_usage - _KV_PRESSED) / (1 - _KV_PRESSED) * (2 * _REQUEST + prints.size - held)
        # New conversations go where the cache is least crowded, or one shared prefix would draw them all.
        if prints.previous is None:
            cost += min(_CROWDING * (each.intake(now) - least_intake), gain + 1.5 * _REQUEST)
        choices.append((each.shunned_until > now, cost, number, depth))
    _, _, number, depth = min(choices)
    return Seat(replicas[number], prints, streams, depth)
