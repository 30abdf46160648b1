"""Counts each caller's requests, tokens and open requests: in this process, or in Valkey for several."""

import asyncio
import contextlib
import itertools
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from tokenmill.errors import UnavailableError
from tokenmill.gateway.store.threads import StoreThreads
from tokenmill.settings.fleet import Allowance

_MINUTE, _UPKEEP_SECONDS = 60, 10


@dataclass(slots=True)
class Lease:
    """An admitted request's share of its caller's limits."""

    caller: str
    allowance: Allowance
    tokens: int
    """Those that it has been charged."""
    name: str = ""


class Rates(Protocol):
    async def admit(self, lease: Lease) -> tuple[str, float] | None:
        """Charges it, or else returns the limit that is reached and the seconds to wait."""

    async def settle(self, lease: Lease, tokens: int) -> None: ...

    async def run(self) -> None: ...


@dataclass(slots=True)
class _Account:
    """A bucket that holds a minute's worth is the time at which it will be full again."""

    requests: float = 0
    tokens: float = 0
    open: int = 0


class LocalRates:
    def __init__(self) -> None:
        self._accounts: dict[str, _Account] = {}

    async def admit(self, lease: Lease) -> tuple[str, float] | None:
        account = self._accounts.get(lease.caller) or self._accounts.setdefault(lease.caller, _Account())
        now, allowance = time.monotonic(), lease.allowance
        each = _MINUTE / allowance.requests_per_minute if allowance.requests_per_minute else 0
        requests = max(account.requests, now) + each
        if each and requests - now > _MINUTE + 0.001:
            return "requests_per_minute", requests - now - _MINUTE
        # A request of any size passes while there is a token left, and its debt is waited off.
        if allowance.tokens_per_minute and account.tokens - now >= _MINUTE:
            return "tokens_per_minute", account.tokens - now - _MINUTE
        if allowance.concurrency and account.open >= allowance.concurrency:
            return "concurrency", 1
        account.requests, account.open = requests, account.open + 1
        self._charge(account, allowance, lease.tokens)
        return None

    async def settle(self, lease: Lease, tokens: int) -> None:
        account = self._accounts[lease.caller]
        account.open -= 1
        self._charge(account, lease.allowance, tokens - lease.tokens)

    @staticmethod
    def _charge(account: _Account, allowance: Allowance, tokens: int) -> None:
        if allowance.tokens_per_minute:
            account.tokens = max(account.tokens, time.monotonic()) + _MINUTE * tokens / allowance.tokens_per_minute

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_UPKEEP_SECONDS)
            now, accounts = time.monotonic(), self._accounts.items()
            self._accounts = {name: own for name, own in accounts if own.open or max(own.requests, own.tokens) > now}


class SharedStore(Protocol):
    def admit(self, caller: str, limits: Sequence[int], tokens: int, lease: str) -> tuple[str, float] | None: ...

    def settle(self, caller: str, tokens_per_minute: int, more_tokens: int, lease: str) -> None: ...

    def renew(self, leases: dict[str, str]) -> None: ...


class SharedRates:
    def __init__(self, threads: StoreThreads, store: SharedStore) -> None:
        self._threads, self._store = threads, store
        self._gateway, self._numbers = secrets.token_hex(8), itertools.count()
        self._open: dict[str, str] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def admit(self, lease: Lease) -> tuple[str, float] | None:
        allowance, lease.name = lease.allowance, f"{self._gateway}/{next(self._numbers)}"
        limits = [
            each or 0 for each in (allowance.requests_per_minute, allowance.tokens_per_minute, allowance.concurrency)
        ]
        asking = asyncio.create_task(
            self._threads.ask(self._store.admit, lease.caller, limits, lease.tokens, lease.name)
        )
        try:
            reached = await asyncio.shield(asking)
        except asyncio.CancelledError:
            # The client left, but the store may admit it all the same.
            asking.add_done_callback(partial(self._give_back, lease))
            raise
        if not reached and allowance.concurrency:
            self._open[lease.name] = lease.caller
        return reached

    async def settle(self, lease: Lease, tokens: int) -> None:
        self._open.pop(lease.name, None)
        if lease.allowance.concurrency or lease.allowance.tokens_per_minute:
            await asyncio.shield(self._free(lease, tokens))

    def _give_back(self, lease: Lease, asking: asyncio.Task[tuple[str, float] | None]) -> None:
        if not asking.cancelled() and not asking.exception() and not asking.result():
            self._free(lease, 0)

    def _free(self, lease: Lease, tokens: int) -> asyncio.Task[None]:
        async def tell() -> None:
            rate = lease.allowance.tokens_per_minute or 0
            with contextlib.suppress(UnavailableError):
                await self._threads.ask(self._store.settle, lease.caller, rate, tokens - lease.tokens, lease.name)

        self._tasks.add(task := asyncio.create_task(tell()))
        task.add_done_callback(self._tasks.discard)
        return task

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_UPKEEP_SECONDS)
            with contextlib.suppress(UnavailableError):
                if self._open:
                    await self._threads.ask(self._store.renew, dict(self._open))
