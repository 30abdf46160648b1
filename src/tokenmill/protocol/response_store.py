"""Stored responses. They live in one process's memory, bounded in size and age, and each belongs to one tenant."""

import asyncio
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tokenmill.errors import InvalidRequestError

# What Python's objects and tables add to the text, rounded up.
_ITEM_BYTES = 400
_RESPONSE_BYTES = 1000
_POINTER_BYTES = 8
_SWEEP_SECONDS = 10


class NotStoredError(InvalidRequestError):
    """The tenant has no such response or item in this store."""


class Item(NamedTuple):
    data: bytes
    """As JSON."""
    id: str | None = None
    """Only a model's output has one here, since a client may give any id to its own items."""


class StoredResponse(NamedTuple):
    data: bytes
    """The response, as JSON."""
    items: Sequence[Item]
    """The whole conversation, with this response's output last."""

    @property
    def own_bytes(self) -> int:
        return _RESPONSE_BYTES + len(self.data) + _POINTER_BYTES * len(self.items)


@dataclass(slots=True)
class _SharedItem:
    item: Item
    num_holders: int = 0


@dataclass
class _TenantStore:
    """Each turn repeats the items of the turn before, so responses share equal items."""

    responses: OrderedDict[str, StoredResponse] = field(default_factory=OrderedDict)
    items: dict[Item, _SharedItem] = field(default_factory=dict)
    items_by_id: dict[str, list[Item]] = field(default_factory=dict)
    num_bytes: int = 0

    def add(self, response_id: str, response: StoredResponse) -> None:
        self.responses[response_id] = response._replace(items=[self._hold(item) for item in response.items])
        self.num_bytes += response.own_bytes

    def remove(self, response_id: str) -> None:
        response = self.responses.pop(response_id)
        self.num_bytes -= response.own_bytes
        for item in response.items:
            self._release(item)

    def _hold(self, item: Item) -> Item:
        shared = self.items.get(item)
        if shared is None:
            shared = _SharedItem(item)
            self.items[item] = shared
            self.num_bytes += _item_bytes(item)
            if item.id:
                self.items_by_id.setdefault(item.id, []).append(item)
        shared.num_holders += 1
        return shared.item

    def _release(self, item: Item) -> None:
        shared = self.items[item]
        shared.num_holders -= 1
        if shared.num_holders:
            return
        del self.items[item]
        self.num_bytes -= _item_bytes(item)
        if item.id:
            self.items_by_id[item.id].remove(item)
            if not self.items_by_id[item.id]:
                del self.items_by_id[item.id]


def _item_bytes(item: Item) -> int:
    return _ITEM_BYTES + len(item.data)


class ResponseStore:
    """Any thread may call it. To a tenant, another's responses do not exist."""

    def __init__(self, max_bytes: int, ttl_seconds: float, clock: Callable[[], float] = time.monotonic) -> None:
        """With no bytes, it is turned off."""
        self.max_bytes = max_bytes
        self.num_bytes = 0
        self._ttl_seconds = ttl_seconds
        self._clock = clock
        self._tenants: dict[str, _TenantStore] = {}
        self._oldest_first: OrderedDict[tuple[str, str], float] = OrderedDict()
        """By tenant and id, when each response was saved."""
        self._lock = threading.Lock()

    def configure(self, max_bytes: int, ttl_seconds: float) -> None:
        """The new limits also hold for what is stored."""
        with self._lock:
            self.max_bytes = max_bytes
            self._ttl_seconds = ttl_seconds
            self._sweep()
            self._make_room()

    def sweep_periodically(self) -> None:
        """So that an idle process forgets too."""
        with self._lock:
            self._sweep()
        asyncio.get_running_loop().call_later(_SWEEP_SECONDS, self.sweep_periodically)

    def fits(self, items: Sequence[Item], response_bytes: int = 0) -> bool:
        size = _RESPONSE_BYTES + response_bytes + sum(_POINTER_BYTES + _item_bytes(item) for item in items)
        return size <= self.max_bytes

    def save(self, tenant: str, response_id: str, data: bytes, items: Sequence[Item]) -> bool:
        """Returns whether it is stored."""
        if not self.fits(items, len(data)):
            return False
        with self._lock:
            self._sweep()
            if (tenant, response_id) in self._oldest_first:
                self._remove(tenant, response_id)
            own = self._tenants.setdefault(tenant, _TenantStore())
            bytes_before = own.num_bytes
            own.add(response_id, StoredResponse(data=data, items=items))
            self.num_bytes += own.num_bytes - bytes_before
            self._oldest_first[tenant, response_id] = self._clock()
            self._make_room()
            return (tenant, response_id) in self._oldest_first

    def has_response(self, tenant: str, response_id: str) -> bool:
        with self._lock:
            self._sweep()
            return (tenant, response_id) in self._oldest_first

    def has_item(self, tenant: str, item_id: str) -> bool:
        with self._lock:
            self._sweep()
            return tenant in self._tenants and item_id in self._tenants[tenant].items_by_id

    def response(self, tenant: str, response_id: str, param: str | None = None) -> StoredResponse:
        """`param` is the request's field that names it, if any."""
        with self._lock:
            return self._find(tenant, response_id, param)

    def delete(self, tenant: str, response_id: str) -> None:
        with self._lock:
            self._find(tenant, response_id, None)
            self._remove(tenant, response_id)

    def item(self, tenant: str, item_id: str, param: str) -> Item:
        with self._lock:
            self._sweep()
            own = self._tenants.get(tenant)
            found = own.items_by_id.get(item_id, []) if own else []
            if len(found) == 1:
                return found[0]
        if found:
            reason = f"the backend gave the id {item_id[:200]!r} to several items, so send the item itself"
            raise InvalidRequestError(reason, param)
        raise self._not_found("item", item_id, param, "item_not_found")

    def _find(self, tenant: str, response_id: str, param: str | None) -> StoredResponse:
        self._sweep()
        if (tenant, response_id) not in self._oldest_first:
            code = "previous_response_not_found" if param else "response_not_found"
            raise self._not_found("response", response_id, param, code)
        return self._tenants[tenant].responses[response_id]

    def _not_found(self, noun: str, given_id: str, param: str | None, code: str) -> NotStoredError:
        if self.max_bytes:
            cause = f"One is kept for up to {self._ttl_seconds:g} s, in the memory of the process that answered"
        else:
            cause = "The operator has turned stored responses off"
        reason = (
            f"No stored {noun} of yours has the id {given_id[:200]!r}. {cause}. "
            "To do without, set store to false and send the whole conversation."
        )
        return NotStoredError(reason, param, code)

    def _sweep(self) -> None:
        now = self._clock()
        while self._oldest_first:
            key, saved_at = next(iter(self._oldest_first.items()))
            if saved_at + self._ttl_seconds > now:
                return
            self._remove(*key)

    def _make_room(self) -> None:
        """The tenant that holds the most gives way, so that none can push out the others' conversations."""
        while self.num_bytes > self.max_bytes:
            tenant = max(self._tenants, key=lambda name: self._tenants[name].num_bytes)
            self._remove(tenant, next(iter(self._tenants[tenant].responses)))

    def _remove(self, tenant: str, response_id: str) -> None:
        own = self._tenants[tenant]
        bytes_before = own.num_bytes
        own.remove(response_id)
        self.num_bytes -= bytes_before - own.num_bytes
        del self._oldest_first[tenant, response_id]
        if not own.responses:
            del self._tenants[tenant]
