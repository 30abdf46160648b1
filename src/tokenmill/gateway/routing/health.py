"""Keeps watch on one replica: what it serves, its metrics, and whether it really generates."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, cast

import msgspec

from tokenmill.gateway.parsed_request import GENERATING, PATHS, RequestKind
from tokenmill.gateway.relay.faults import code_of
from tokenmill.gateway.relay.reply_state import ReplyState
from tokenmill.gateway.routing.replica import Replica
from tokenmill.net import client
from tokenmill.net.listening import first_of
from tokenmill.protocol.errors import BrokenReplyError
from tokenmill.protocol.reply_reader import error_message
from tokenmill.protocol.trials import CHEAP, trial
from tokenmill.settings.fleet import Api, Engine
from tokenmill.settings.tasks import ROUTES
from tokenmill.telemetry.engine_names import ENGINES
from tokenmill.telemetry.engines import Scrape, parse_samples

log = logging.getLogger(__name__)

_POLL_SECONDS = 1
_LISTING_SECONDS = 10
_HOSTED_LISTING_SECONDS = 300
_POLL_TIMEOUT_SECONDS = 10
# Pages are read on the event loop, so a longer one would hold every stream up.
_MAX_PAGE_BYTES = 4 << 20
_MAX_MODELS = 1000
_MAX_NAME_LENGTH = 256
_MIN_RETEST_SECONDS = 0.5
_MAX_MODELS_TRIED = 8
# llama.cpp counts a reply's tokens only once it has ended.
_COUNT_LIVE = ("tokenmill", "vllm", "sglang")
_UNSUPPORTED_STATUSES = (400, 404, 405, 501)
_GREETING = [{"role": "user", "content": "Hi"}]


def _engine_of(card: dict[str, Any]) -> Engine:
    owner = str(card.get("owned_by"))
    if owner in ENGINES:
        return cast(Engine, ENGINES[owner])
    if card.get("type") == "model" and "object" not in card:
        return "anthropic"
    if owner in ("openai", "system", "openai-internal"):
        return "openai"
    return "other"


def _max_model_len(card: dict[str, Any]) -> int | None:
    length = card.get("max_model_len") or card.get("max_input_tokens")
    if type(length) is not int:
        return None
    return length


class HealthChecker:
    def __init__(self, replica: Replica, on_models: Callable[[], None]) -> None:
        self._replica = replica
        self._on_models = on_models
        self._listed_at = -math.inf
        self._has_metrics = True
        self._is_retired = False
        self._num_output_tokens: float | None = None
        self._last_output_at = -math.inf
        """When that count last changed."""
        self._unanswered_since = -math.inf
        """When the polls that it has not answered began."""
        self._working_model: str | None = None
        self._oversized_paths: set[str] = set()
        self.tested = asyncio.Event()
        self.task = asyncio.create_task(self._run())

    def retire(self) -> None:
        """It goes on for as long as the replica has open requests, which it may yet have to end."""
        self._is_retired = True

    async def _run(self) -> None:
        await first_of(self._poll(), self._keep_testing())

    async def _get(self, path: str) -> bytes | None:
        """Raises OSError if nothing answers."""
        replica = self._replica
        status, body = await replica.origin.fetch(
            replica.request(path), _POLL_TIMEOUT_SECONDS, max_bytes=_MAX_PAGE_BYTES
        )
        replica.last_heard_at = time.monotonic()
        replica.is_silent = False
        if len(body) >= _MAX_PAGE_BYTES and path not in self._oversized_paths:
            self._oversized_paths.add(path)
            log.warning("%s's %s is ignored, since it is over %d MiB.", replica.name, path, _MAX_PAGE_BYTES >> 20)
        if status == 200 and len(body) < _MAX_PAGE_BYTES:
            return body
        return None

    async def _list_models(self) -> None:
        replica = self._replica
        self._listed_at = time.monotonic()
        self._has_metrics = True
        replica.missing_apis.clear()
        try:
            listed = msgspec.json.decode(await self._get("/v1/models") or b"")["data"][:_MAX_MODELS]
            cards = [card for card in listed if isinstance(card["id"], str) and 0 < len(card["id"]) <= _MAX_NAME_LENGTH]
        except (ValueError, TypeError, KeyError, RecursionError):
            return
        models = {card["id"]: _max_model_len(card) for card in cards}
        replica.tasks = {card["id"]: card["task"] for card in cards if card.get("task") in tuple(ROUTES)}
        replica.simulated_models = {card["id"] for card in cards if card.get("simulated") is True}
        replica.random_models = {card["id"] for card in cards if card.get("random_weights") is True}
        if cards:
            replica.detected_engine = _engine_of(cards[0])
        if models != replica.models:
            replica.models = models
            self._on_models()

    async def _scrape(self) -> None:
        replica = self._replica
        page = await self._get("/metrics")
        samples = {}
        if page:
            samples = parse_samples(page.decode(errors="replace"))
        self._has_metrics = bool(samples)
        if samples:
            replica.scrape = Scrape(samples)
            replica.scraped_at = time.monotonic()
            signals = replica.scrape.signals(("kv_usage", "output_tokens", "running", "waiting"))
            replica.signals = signals
            if "video" in replica.tasks.values():
                replica.jobs = round(signals.get("running", 0) + signals.get("waiting", 0))
            replica.kv_usage = min(signals.get("kv_usage", 0), 1)
            num_output_tokens = signals.get("output_tokens")
            if num_output_tokens != self._num_output_tokens:
                self._num_output_tokens = num_output_tokens
                self._last_output_at = replica.scraped_at

    async def _poll(self) -> None:
        replica = self._replica
        await self.tested.wait()
        while not self._is_retired or replica.in_flight:
            began = time.monotonic()
            listing_interval = _LISTING_SECONDS
            if replica.is_hosted and not replica.in_flight:
                listing_interval = _HOSTED_LISTING_SECONDS
            try:
                if began - self._listed_at > listing_interval:
                    await self._list_models()
                if self._has_metrics and not replica.is_hosted:
                    await self._scrape()
            except OSError:
                if replica.last_heard_at > self._unanswered_since:
                    self._unanswered_since = began
                replica.suspect.set()
            reason = self._hang_reason()
            if reason:
                for abort in list(replica.aborts):
                    abort(reason)
            await asyncio.sleep(_POLL_SECONDS)

    def _hang_reason(self) -> str | None:
        """An unstreamed reply may take any time, but not from a server that shows no sign of life."""
        replica = self._replica
        limit = self._replica.timeouts.idle
        since = time.monotonic() - limit
        if replica.last_heard_at < self._unanswered_since < since:
            replica.is_silent = True
            return f"it has answered nothing for {limit:g} s"
        counts_live = replica.engine in _COUNT_LIVE and self._num_output_tokens is not None
        if counts_live and not replica.is_healthy and max(replica.last_generated_at, self._last_output_at) < since:
            return f"it has generated nothing for {limit:g} s"
        return None

    async def _keep_testing(self) -> None:
        replica = self._replica
        pause = _MIN_RETEST_SECONDS
        while True:
            # A hosted API charges for each test, so it gets one only after it has failed.
            is_idle = not replica.is_hosted and time.monotonic() - replica.last_generated_at >= replica.health.interval
            if is_idle or replica.failures or not replica.is_healthy:
                await self._test()
            self.tested.set()
            if replica.is_healthy:
                pause = _MIN_RETEST_SECONDS
            else:
                pause = min(1.5 * pause, replica.health.interval)
            await asyncio.sleep(min(pause, replica.health.interval))
            if replica.is_healthy and not replica.failures:
                await self._wait_until_due()

    async def _wait_until_due(self) -> None:
        replica = self._replica
        seconds_left = replica.last_generated_at + replica.health.interval - time.monotonic()
        if replica.is_hosted or seconds_left <= 0:
            seconds_left = replica.health.interval
        replica.suspect.clear()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds_left):
                await replica.suspect.wait()
                if not replica.is_hosted:
                    replica.last_generated_at = min(
                        replica.last_generated_at, time.monotonic() - replica.health.interval
                    )

    async def _test(self) -> None:
        replica = self._replica
        began = time.monotonic()
        try:
            if not replica.is_healthy:
                await self._list_models()
            if replica.is_hosted and not replica.failures:
                return replica.succeeded()
            status, fault = await self._generate_any()
        except OSError as error:
            status = 0
            fault = client.describe_os_error(error)
            if client.is_local_limit(error):
                return None
            is_gone = not isinstance(error, TimeoutError)
        else:
            is_gone = False
        if not fault:
            replica.succeeded()
        # One that is making tokens for others is only busy.
        elif (
            is_gone or status not in (0, 429, 503, 529) or max(replica.last_generated_at, self._last_output_at) < began
        ):
            replica.failed(fault, is_certain=not status)
        return None

    async def _generate_any(self) -> tuple[int, str | None]:
        """The status, and what is wrong if anything is. Of several listed models, some may not be for chat."""
        replica = self._replica
        listed = list(self._replica.models or ())[:_MAX_MODELS_TRIED]
        named = replica.requested_model or replica.settings.model
        found = []
        models = [named]
        if listed and not named:
            models = [*sorted(listed, key=lambda each: each != self._working_model)]
        for model in models:
            found.append(await self._try(model))
            if found[-1][0] not in _UNSUPPORTED_STATUSES:
                self._working_model = model
                return found[-1]
        return found[0]

    async def _try(self, model: str | None) -> tuple[int, str | None]:
        """Each kind of work that the model may do, until one is not refused as unfit."""
        replica = self._replica
        first = None
        for kind, request in self._trials(model):
            status, body = await replica.origin.fetch(request, replica.health.timeout)
            replica.last_heard_at = time.monotonic()
            if status == 200:
                try:
                    if kind in GENERATING:
                        ReplyState().read_whole(cast(Api, kind), body)
                except BrokenReplyError as error:
                    return status, replica.censor(str(error).encode()).decode()
                return status, None
            # LongRoPE's long factors take only prompts of thousands of tokens, which is too much work for a test.
            if status == 400 and code_of(body) == "prompt_too_short":
                status, body = await replica.origin.fetch(replica.request("/health"), replica.health.timeout)
                if status != 200:
                    return status, f"its /health got {status}"
                return status, None
            if status in (401, 403):
                detail = ", so its api_key is missing or wrong"
            else:
                detail = f": {error_message(replica.censor(body))}"
            first = first or (status, f"a test request got {status}{detail}")
            # A base model has no chat template.
            if status not in _UNSUPPORTED_STATUSES:
                break
        return first or (0, "it speaks no API")

    def _trials(self, model: str | None) -> Iterator[tuple[RequestKind, bytes]]:
        replica = self._replica
        task = self._replica.task_of(model)
        if replica.engine == "openai":
            limit = {"max_completion_tokens": 16}
        else:
            limit = {"max_tokens": 1}
        bodies: dict[Api, dict[str, object]] = {
            "chat": {"messages": _GREETING, **limit},
            "messages": {"messages": _GREETING, "max_tokens": 1},
            "completions": {"prompt": "Hi", "max_tokens": 1},
            "responses": {"input": "Hi", "max_output_tokens": 16},
        }
        if task in (None, "generate"):
            for api in filter(replica.supports, bodies):
                if model:
                    bodies[api]["model"] = model
                yield api, replica.request(PATHS[api], msgspec.json.encode(bodies[api]))
        # One that is declared to speak some APIs is a language model.
        if not replica.settings.apis:
            for other in CHEAP:
                if task in (None, other) and replica.supports(other):
                    body, kind = trial(other, model)
                    yield other, replica.request(PATHS[other], body, {"content-type": kind})
        if task in ("image", "video"):
            yield task, replica.request("/health" if replica.engine == "tokenmill" else "/v1/models")
