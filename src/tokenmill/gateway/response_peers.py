"""Finds the stored responses that a fleet's other gateways hold.

A response stays in the memory of the gateway that answered it. A gateway that lacks one asks them all.
"""

import asyncio
import contextlib
import logging
import secrets
from typing import TYPE_CHECKING, Literal

import msgspec

from tokenmill.errors import InvalidRequestError, UnavailableError
from tokenmill.gateway.store.base import StoreError
from tokenmill.protocol.response_store import Item, NotStoredError, ResponseStore, StoredResponse
from tokenmill.protocol.responses_turn import Borrowed, References

if TYPE_CHECKING:
    from tokenmill.gateway.store.valkey_channels import Channels

log = logging.getLogger(__name__)

Action = Literal["continue", "get", "delete"]

_QUESTIONS = "responses"
_TIMEOUT_SECONDS = 3
_RECONNECT_SECONDS = 1
# A question goes to every gateway, so a caller cannot make it large.
_MAX_ITEM_IDS = 10_000
_MAX_ID_LENGTH = 200


class _Question(msgspec.Struct, kw_only=True):
    id: str
    answer_channel: str
    tenant: str
    action: Action
    response_id: str | None
    item_ids: list[str]
    max_item_bytes: int


class _Answer(msgspec.Struct, kw_only=True):
    question_id: str
    response: StoredResponse | None = None
    items: list[Item] = []


class ResponsePeers:
    def __init__(self, store: ResponseStore, channels: "Channels") -> None:
        self._store = store
        self._channels = channels
        self._answer_channel = f"{_QUESTIONS}:{secrets.token_hex(8)}"
        self._answers: dict[str, asyncio.Queue[_Answer]] = {}
        """For each open question, by its id."""
        self._is_failing = False

    async def run(self) -> None:
        handlers = {_QUESTIONS: self._on_question, self._answer_channel: self._on_answer}
        while True:
            try:
                await self._channels.listen(handlers, self._on_subscribed)
            except StoreError as error:
                if not self._is_failing:
                    log.warning("Stored responses are not shared with other gateways for now. %s", error)
                self._is_failing = True
            await asyncio.sleep(_RECONNECT_SECONDS)

    async def close(self) -> None:
        await self._channels.close()

    async def borrow(self, tenant: str, references: References, max_item_bytes: int) -> Borrowed:
        """Whichever of them this gateway lacks and another has."""
        previous_id = references.previous_id
        if previous_id is not None and self._store.has_response(tenant, previous_id):
            previous_id = None
        item_ids = [item_id for item_id in references.item_ids if not self._store.has_item(tenant, item_id)]
        return await self._ask(tenant, "continue", previous_id, item_ids, max_item_bytes)

    async def get(self, tenant: str, response_id: str) -> bytes | None:
        found = await self._ask(tenant, "get", response_id, item_ids=[], max_item_bytes=0)
        return found.response.data if found.response else None

    async def delete(self, tenant: str, response_id: str) -> bool:
        """Returns whether any gateway had it."""
        found = await self._ask(tenant, "delete", response_id, item_ids=[], max_item_bytes=0)
        return found.response is not None

    async def _ask(
        self, tenant: str, action: Action, response_id: str | None, item_ids: list[str], max_item_bytes: int
    ) -> Borrowed:
        if not self._store.max_bytes or len(response_id or "") > _MAX_ID_LENGTH:
            return Borrowed()
        question = _Question(
            id=secrets.token_hex(8),
            answer_channel=self._answer_channel,
            tenant=tenant,
            action=action,
            response_id=response_id,
            item_ids=[item_id for item_id in item_ids[:_MAX_ITEM_IDS] if len(item_id) <= _MAX_ID_LENGTH],
            max_item_bytes=max_item_bytes,
        )
        self._answers[question.id] = asyncio.Queue()
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                return await self._collect(question)
        except (StoreError, TimeoutError):
            # To say that it does not exist could be false, and after a DELETE would pass for success.
            reason = "Another gateway may hold that stored response, but not all of them could be asked."
            raise UnavailableError(reason, "store_unavailable") from None
        finally:
            del self._answers[question.id]

    async def _collect(self, question: _Question) -> Borrowed:
        """Waits until all is found, or until every gateway has answered. This one answers too."""
        found = Borrowed()
        num_gateways = await self._channels.publish(_QUESTIONS, msgspec.msgpack.encode(question))
        for _ in range(num_gateways):
            answer = await self._answers[question.id].get()
            found.response = found.response or answer.response
            found.items |= {item.id: item for item in answer.items if item.id}
            lacks_response = question.response_id is not None and found.response is None
            if not lacks_response and len(found.items) == len(question.item_ids):
                break
        return found

    def _on_subscribed(self) -> None:
        if self._is_failing:
            log.info("Stored responses are shared again.")
        self._is_failing = False

    async def _on_answer(self, message: bytes) -> None:
        answer = msgspec.msgpack.decode(message, type=_Answer)
        answers = self._answers.get(answer.question_id)
        if answers:
            answers.put_nowait(answer)

    async def _on_question(self, message: bytes) -> None:
        question = msgspec.msgpack.decode(message, type=_Question)
        answer = _Answer(
            question_id=question.id, response=self._own_response(question), items=self._own_items(question)
        )
        await self._channels.publish(question.answer_channel, msgspec.msgpack.encode(answer))

    def _own_response(self, question: _Question) -> StoredResponse | None:
        """Only the part of it that the action needs."""
        if question.response_id is None:
            return None
        try:
            response = self._store.response(question.tenant, question.response_id)
            if question.action == "delete":
                self._store.delete(question.tenant, question.response_id)
        except NotStoredError:
            return None
        return StoredResponse(
            data=response.data if question.action == "get" else b"",
            items=response.items if question.action == "continue" else [],
        )

    def _own_items(self, question: _Question) -> list[Item]:
        items = []
        num_bytes = 0
        for item_id in question.item_ids:
            with contextlib.suppress(InvalidRequestError):
                item = self._store.item(question.tenant, item_id, "input")
                items.append(item)
                num_bytes += len(item.data)
            if num_bytes > question.max_item_bytes:
                break
        return items
