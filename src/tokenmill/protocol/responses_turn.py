"""One request's use of the response store: its history is put into its input, and its response is saved.

The process that the client calls does this, be it a server or a gateway. What lies behind it sees a whole conversation
and stores nothing, so any replica of any engine can take any turn.
"""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from tokenmill.errors import InvalidRequestError
from tokenmill.protocol.response_store import Item, ResponseStore, StoredResponse

Json = dict[str, Any]

PREFIX = "resp_"
# Each takes microseconds on a gateway's event loop.
MAX_ITEMS = 50_000
_PREVIOUS = "previous_response_id"
_ENDED = ("completed", "incomplete")


class _ItemHead(msgspec.Struct, gc=False):
    type: str | None = None
    role: str | None = None
    id: Any = None

    @property
    def is_reference(self) -> bool:
        """Its type is optional."""
        return self.type == "item_reference" or (self.id is not None and not self.type and not self.role)


class References(NamedTuple):
    """What a request needs from a store."""

    previous_id: str | None
    item_ids: list[str]
    """Each once."""


@dataclass
class Borrowed:
    """What came from the store of another process."""

    response: StoredResponse | None = None
    items: dict[str, Item] = field(default_factory=dict)


_decode_head = msgspec.json.Decoder(_ItemHead).decode
_encode = msgspec.json.Encoder().encode


def unguessable(request_id: str) -> str:
    """For a request whose id its client chose, and so may have used before."""
    return f"{request_id[:100]}.{secrets.token_hex(8)}"


def deleted(response_id: str) -> Json:
    return {"id": response_id, "object": "response", "deleted": True}


def check_retrieval(query: Mapping[str, str]) -> None:
    if query.get("stream", "false").lower() != "false":
        reason = "is not supported: a stored response is returned whole"
        raise InvalidRequestError(reason, "stream", "unsupported_parameter")


def _field(fields: Mapping[str, Raw], name: str, kind: type, noun: str) -> Any:
    try:
        return msgspec.json.decode(fields.get(name, b"null"), type=kind | None)
    except ValueError:
        raise InvalidRequestError(f"should be {noun}", name) from None


def _head_of(item: Raw) -> _ItemHead:
    """A malformed item refers to nothing."""
    try:
        return _decode_head(item)
    except ValueError:
        return _ItemHead()


def references_in(fields: Mapping[str, Raw]) -> References:
    try:
        items = msgspec.json.decode(fields.get("input", b"[]"), type=list[Raw])
    except ValueError:
        items = []
    heads = map(_head_of, items[:MAX_ITEMS])
    item_ids = dict.fromkeys(head.id for head in heads if head.is_reference and isinstance(head.id, str))
    return References(previous_id=_field(fields, _PREVIOUS, str, "text"), item_ids=list(item_ids))


class Turn:
    def __init__(
        self,
        store: ResponseStore,
        tenant: str,
        request_id: str,
        fields: Mapping[str, Raw],
        max_body_bytes: int,
        borrowed: Borrowed | None = None,
    ) -> None:
        """`request_id` must be unique, and `fields` are the request's own."""
        borrowed = borrowed or Borrowed()
        self._store = store
        self._tenant = tenant
        self.request_id = request_id
        self._previous_id: str | None = _field(fields, _PREVIOUS, str, "text")
        wants_store: bool | None = _field(fields, "store", bool, "true or false")
        self._has_history = self._previous_id is not None
        self._items: list[Item] = []
        if self._previous_id is not None:
            previous = borrowed.response or store.response(tenant, self._previous_id, _PREVIOUS)
            self._items += previous.items
        self._add_input(fields.get("input", Raw(b"null")), borrowed.items)

        self._body: bytes | None = None
        if self._has_history:
            self._body = self._whole_body(fields, max_body_bytes)
        self.is_stored = wants_store is not False and len(self._items) <= MAX_ITEMS and store.fits(self._items)
        self.ignored = ["store"] if wants_store and not self.is_stored else []
        if not self.is_stored:
            self._items = []

    @property
    def response_id(self) -> str:
        return PREFIX + self.request_id

    @property
    def changes_response(self) -> bool:
        return self.is_stored or self._previous_id is not None

    @property
    def held_bytes(self) -> int:
        return sum(len(item.data) for item in self._items)

    def take_body(self) -> bytes | None:
        """The request with its whole conversation, or None if it referred to nothing stored."""
        body = self._body
        self._body = None
        return body

    def stamp(self, response: Json) -> Json:
        """Gives a response what only the store knows. One that has ended is saved, before its client can ask for it."""
        status = response.get("status")
        response = response | {"id": self.response_id, _PREVIOUS: self._previous_id, "store": self.is_stored}
        if status == "failed":
            response["store"] = False
        elif self.is_stored and status in _ENDED:
            response["store"] = self._save(response)
        return response

    def _save(self, response: Json) -> bool:
        output = response.get("output")
        if not isinstance(output, list) or not all(isinstance(item, dict) for item in output):
            return False
        items = self._items.copy()
        for item in output:
            # It was cut short, so no result will follow it.
            if "call_id" in item and item.get("status") == "incomplete":
                continue
            item_id = item.get("id")
            items.append(Item(data=_encode(item), id=item_id if isinstance(item_id, str) else None))
        return self._store.save(self._tenant, self.response_id, _encode(response), items)

    def _add_input(self, given: Raw, borrowed_items: Mapping[str, Item]) -> None:
        """What is malformed is passed on as it is, for the request's reader to name."""
        first = memoryview(given)[0]
        if first == ord('"'):
            self._items.append(Item(b'{"type":"message","role":"user","content":%b}' % bytes(given)))
            return
        if first == ord("n"):
            return
        if first != ord("["):
            raise InvalidRequestError("should be text or a list of at least one item", "input")
        items = msgspec.json.decode(given, type=list[Raw])
        if len(items) > MAX_ITEMS:
            raise InvalidRequestError(f"may have at most {MAX_ITEMS:,} items", "input", "body_too_large")
        for index, raw in enumerate(items):
            head = _head_of(raw)
            if not head.is_reference:
                self._items.append(Item(bytes(raw)))
                continue
            param = f"input[{index}].id"
            if not isinstance(head.id, str):
                raise InvalidRequestError("should be text", param)
            self._items.append(borrowed_items.get(head.id) or self._store.item(self._tenant, head.id, param))
            self._has_history = True

    def _whole_body(self, fields: Mapping[str, Raw], max_body_bytes: int) -> bytes:
        others = {name: value for name, value in fields.items() if name not in (_PREVIOUS, "input")}
        # Before it is built, since a short request can name a long item many times.
        size = self.held_bytes + sum(map(len, others.values()))
        if size > max_body_bytes:
            reason = f"With its stored items the request has {size:,} bytes, but a body may have {max_body_bytes:,}."
            raise InvalidRequestError(reason, code="body_too_large")
        return _encode(others | {"input": [Raw(item.data) for item in self._items]})
