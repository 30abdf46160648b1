"""Decides which waiting items make up a pipeline's next batch. It has no clock and does no I/O."""

import bisect
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from tokenmill.pipelines.messages import Item


@dataclass(eq=False)
class Waiter:
    """One request's items."""

    items: Sequence[Item]
    caller: Hashable
    taken: int = 0
    due: int = 0


Own = TypeVar("Own", bound=Waiter)


class Queue(Generic[Own]):
    """Callers take turns. Of one caller's requests, the first is the one that would end first if it ran alone from
    its arrival: a small one passes a large one, but only for a while.
    """

    def __init__(self, most_items: int, most_cost: int) -> None:
        self._most_items, self._most_cost = most_items, most_cost
        self._callers: dict[Hashable, list[Own]] = {}
        self._items = self._cost = self._served = 0

    @property
    def waiters(self) -> list[Own]:
        return [waiter for own in self._callers.values() for waiter in own]

    @property
    def fills_a_batch(self) -> bool:
        return self._items >= self._most_items or self._cost >= self._most_cost

    def add(self, waiter: Own) -> None:
        cost = sum(item.cost for item in waiter.items)
        # What costs nothing delays nobody.
        waiter.due = cost and self._served + cost
        self._items, self._cost = self._items + len(waiter.items), self._cost + cost
        bisect.insort(self._callers.setdefault(waiter.caller, []), waiter, key=lambda each: each.due)

    def remove(self, waiter: Own) -> None:
        if waiter in (own := self._callers.get(waiter.caller, [])):
            left = waiter.items[waiter.taken :]
            self._items, self._cost = self._items - len(left), self._cost - sum(item.cost for item in left)
            own.remove(waiter)
            if not own:
                del self._callers[waiter.caller]

    def take(self) -> list[tuple[Own, int]]:
        """Each item as its waiter and its index there. One that is larger than a batch goes alone."""
        batch: list[tuple[Own, int]] = []
        room, group, turns = self._most_cost, None, list(self._callers)

        def fits(waiter: Own) -> bool:
            item = waiter.items[waiter.taken]
            return not batch or (item.cost <= room and item.group == group)

        for caller in turns:
            if len(batch) < self._most_items and (waiter := next(filter(fits, self._callers.get(caller, ())), None)):
                item = waiter.items[waiter.taken]
                batch.append((waiter, waiter.taken))
                waiter.taken, room, group = waiter.taken + 1, room - item.cost, item.group
                self._items, self._cost, self._served = (
                    self._items - 1,
                    self._cost - item.cost,
                    self._served + item.cost,
                )
                self._callers[caller] = self._callers.pop(caller)
                if waiter.taken == len(waiter.items):
                    self.remove(waiter)
                turns.append(caller)
        return batch
