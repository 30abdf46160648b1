"""Keeps watch on one replica: what it serves, its metrics, and whether it really generates."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable
from typing import Any, cast

import msgspec

from tokenmill.gateway.asked import PATHS
from tokenmill.gateway.relay.faults import message_of
from tokenmill.gateway.relay.readers import read_whole
from tokenmill.gateway.relay.reading import BrokenError
from tokenmill.gateway.routing.replica import Replica
from tokenmill.net import client
from tokenmill.net.listening import first_of
from tokenmill.settings.fleet import Api, Engine
from tokenmill.telemetry.engine_names import ENGINES
from tokenmill.telemetry.engines import Scrape, parse_samples

_POLL, _LISTING, _HOSTED_LISTING, _POLL_TIMEOUT = 1, 10, 300, 10
_MOST_MODELS, _LONGEST_NAME = 1000, 256
_SOONEST_RETEST = 0.5
_GREETING = [{"role": "user", "content": "Hi"}]


def _engine_of(card: dict[str, Any]) -> Engine:
    if (owner := str(card.get("owned_by"))) in ENGINES:
        return cast(Engine, ENGINES[owner])
    if card.get("type") == "model" and "object" not in card:
        return "anthropic"
    return "openai" if owner in ("openai", "system", "openai-internal") else "other"


class Watcher:
    def __init__(self, replica: Replica, on_models: Callable[[], None]) -> None:
        self._replica, self._on_models = replica, on_models
        self._listed, self._has_metrics, self._work = -math.inf, True, 0.0
        self.tested = asyncio.Event()
        self._task = asyncio.create_task(self._run())

    def stop(self) -> None:
        self._task.cancel()

    async def _run(self) -> None:
        await first_of(self._poll(), self._keep_testing())

    async def _get(self, path: str) -> bytes | None:
        """Raises OSError if nothing answers."""
        replica = self._replica
        status, body = await replica.origin.fetch(replica.request(path), _POLL_TIMEOUT)
        replica.heard, replica.is_silent = time.monotonic(), False
        if status in (401, 403) and path != "/metrics":
            raise client.HttpError(f"it answered {status}, so its api_key is missing or wrong")
        return body if status == 200 else None

    async def _list(self) -> None:
        replica, self._listed, self._has_metrics = self._replica, time.monotonic(), True
        try:
            listed = msgspec.json.decode(await self._get("/v1/models") or b"")["data"][:_MOST_MODELS]
            cards = [card for card in listed if isinstance(card["id"], str) and 0 < len(card["id"]) <= _LONGEST_NAME]
        except (ValueError, TypeError, KeyError, RecursionError):
            return
        contexts = [card.get("max_model_len") or card.get("max_input_tokens") for card in cards]
        models = {card["id"]: n if type(n) is int else None for card, n in zip(cards, contexts, strict=True)}
        replica.found_engine = _engine_of(cards[0]) if cards else replica.found_engine
        if models != replica.models:
            replica.models = models
            self._on_models()

    async def _scrape(self) -> None:
        replica, page = self._replica, await self._get("/metrics")
        self._has_metrics = bool(samples := parse_samples(page.decode(errors="replace")) if page else {})
        if samples:
            replica.scrape, replica.scraped = Scrape(samples), time.monotonic()
            signals = replica.scrape.signals(("kv_usage", "output_tokens"))
            replica.kv_usage, self._work = min(signals.get("kv_usage", 0), 1), signals.get("output_tokens", 0)

    async def _poll(self) -> None:
        replica = self._replica
        await self.tested.wait()
        while True:
            try:
                if time.monotonic() - self._listed > (_HOSTED_LISTING if replica.is_hosted else _LISTING):
                    await self._list()
                if self._has_metrics and not replica.is_hosted:
                    await self._scrape()
            except OSError:
                replica.suspect.set()
            # An unstreamed reply may take any time, but not from a server that answers nothing else either.
            quiet = time.monotonic() - replica.heard
            if not replica.is_hosted and quiet > replica.timeouts.idle + (_POLL if self._has_metrics else _LISTING):
                replica.is_silent = True
                for abort in list(replica.aborts):
                    abort(f"it has answered nothing for {quiet:.0f} s")
            await asyncio.sleep(_POLL)

    async def _keep_testing(self) -> None:
        replica, pause = self._replica, _SOONEST_RETEST
        while True:
            # A hosted API charges for each test, so it gets one only after it has failed.
            is_idle = not replica.is_hosted and time.monotonic() - replica.generated >= replica.health.interval
            if is_idle or replica.failures or not replica.is_healthy:
                await self._test()
            self.tested.set()
            pause = _SOONEST_RETEST if replica.is_healthy else min(1.5 * pause, replica.health.interval)
            await asyncio.sleep(min(pause, replica.health.interval))
            if replica.is_healthy and not replica.failures:
                await self._rest()

    async def _rest(self) -> None:
        replica = self._replica
        left = replica.generated + replica.health.interval - time.monotonic()
        replica.suspect.clear()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(replica.health.interval if replica.is_hosted or left <= 0 else left):
                await replica.suspect.wait()
                if not replica.is_hosted:
                    replica.generated = min(replica.generated, time.monotonic() - replica.health.interval)

    async def _test(self) -> None:
        replica, began, work = self._replica, time.monotonic(), self._work
        try:
            if not replica.is_healthy:
                replica.lacks.clear()
                await self._list()
            if replica.is_hosted and not replica.failures:
                return replica.succeeded()
            status, fault = await self._generate()
        except OSError as error:
            status, fault = 0, client.why(error)
            if client.is_our_limit(error):
                return None
            is_gone = not isinstance(error, TimeoutError)
        else:
            is_gone = False
        if not fault:
            replica.succeeded()
        # One that is making tokens for others is only busy.
        elif is_gone or status not in (0, 429, 503, 529) or (replica.generated < began and self._work == work):
            replica.failed(fault, is_certain=not status)
        return None

    async def _generate(self) -> tuple[int, str | None]:
        """The status, and what is wrong if anything is."""
        replica = self._replica
        model = replica.asked_model or replica.settings.model or next(iter(replica.models or ()), None)
        limit = {"max_completion_tokens": 16} if replica.engine == "openai" else {"max_tokens": 1}
        bodies: dict[Api, dict[str, object]] = {
            "chat": {"messages": _GREETING, **limit},
            "messages": {"messages": _GREETING, "max_tokens": 1},
            "completions": {"prompt": "Hi", "max_tokens": 1},
            "responses": {"input": "Hi", "max_output_tokens": 16},
        }
        first: tuple[int, str] | None = None
        for api in filter(replica.speaks, bodies):
            request = replica.request(
                PATHS[api], msgspec.json.encode(bodies[api] | ({"model": model} if model else {}))
            )
            status, body = await replica.origin.fetch(request, replica.health.timeout)
            replica.heard = time.monotonic()
            if status == 200:
                try:
                    read_whole(api, body)
                except BrokenError as error:
                    return status, replica.censor(str(error).encode()).decode()
                return status, None
            said = "" if status in (401, 403) else f": {message_of(replica.censor(body))}"
            first = first or (status, f"a test request got {status}{said}")
            # A base model has no chat template.
            if status not in (400, 404, 405, 501):
                break
        return first or (0, "it speaks no API")
