"""Messages among the gateways of one fleet. Valkey passes them on, and keeps none in its memory or on its disk."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import valkey.asyncio
from yarl import URL

from tokenmill.gateway.store.valkey import connection_options, database_of, failures_of
from tokenmill.settings.fleet import Storage

# An idle subscriber pings this often, and so finds out if its connection is gone.
_PING_SECONDS = 5


class Channels:
    """Its calls raise StoreError."""

    def __init__(self, storage: Storage, fleet: str) -> None:
        self._name = storage.valkey or ""
        # Unlike keys, channels are common to all of a server's databases.
        self._prefix = f"tokenmill:fleet:{fleet}:db{database_of(URL(self._name))}:"
        url, options = connection_options(storage)
        self._client: Any = valkey.asyncio.Valkey.from_url(url, health_check_interval=_PING_SECONDS, **options)
        # Or each open request could take a connection of its own.
        self._publishing = asyncio.Lock()

    async def publish(self, channel: str, message: bytes) -> int:
        """Returns how many gateways it reached."""
        with failures_of(self._name):
            async with self._publishing:
                return int(await self._client.publish(self._prefix + channel, message))

    async def listen(
        self, handlers: Mapping[str, Callable[[bytes], Awaitable[None]]], on_subscribed: Callable[[], None]
    ) -> None:
        """Runs until the connection fails. `handlers` are by channel."""
        by_full_name = {(self._prefix + channel).encode(): handler for channel, handler in handlers.items()}
        with failures_of(self._name):
            async with self._client.pubsub() as subscription:
                await subscription.subscribe(*by_full_name)
                while True:
                    message = await subscription.get_message(timeout=_PING_SECONDS)
                    if message and message["type"] == "message":
                        await by_full_name[message["channel"]](message["data"])
                    elif message and message["type"] == "subscribe":
                        on_subscribed()

    async def close(self) -> None:
        await self._client.aclose()
