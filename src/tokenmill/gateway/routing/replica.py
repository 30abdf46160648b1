"""One backend server: how to reach it, what it is, and how it has been doing."""

import asyncio
import logging
import math
import re
import time
from collections import Counter
from collections.abc import Callable
from urllib.parse import quote

from yarl import URL

from tokenmill.gateway.config import GatewayConfig
from tokenmill.gateway.parsed_request import GENERATING, RequestKind
from tokenmill.gateway.routing.affinity import PrefixIndex
from tokenmill.net import client
from tokenmill.settings.fleet import Deployment, Engine
from tokenmill.settings.tasks import ROUTES, VIDEOS, Task
from tokenmill.telemetry.engines import Scrape

log = logging.getLogger(__name__)

HOSTED = ("openai", "anthropic")
_ANTHROPIC_VERSION = "2023-06-01"
_APIS: dict[str | None, tuple[str, ...]] = {"anthropic": ("messages",), "openai": ("chat", "completions", "responses")}
_INTAKE_SECONDS = 60


class Replica:
    def __init__(self, deployment: str, url: URL, address: str | None, config: GatewayConfig) -> None:
        self.deployment = deployment
        self._address = address
        path = url.path.rstrip("/")
        if not re.search(r"/v\d", path):
            path += "/v1"
        self._base = url.with_path(path).with_query(url.query)
        host: str | None
        if address:
            host = f"[{address}]" if ":" in address else address
        else:
            host = url.host_subcomponent
        self.address = f"{host}:{url.port}{url.raw_path.rstrip('/').removesuffix('/v1')}"
        self.name = f"{quote(deployment)}/{self.address}"
        self._urls: dict[str, URL] = {}

        self.detected_engine: Engine | None = None
        self.models: dict[str, int | None] | None = None
        """Those that it lists, each with its context. None until it has answered."""
        self.tasks: dict[str, Task] = {}
        """Of those that say."""
        self.simulated_models: set[str] = set()
        self.random_models: set[str] = set()
        self.missing_apis: set[RequestKind] = set()
        """APIs that it has turned out not to have. They are tried again after each listing."""
        self.requested_model: str | None = None
        """A name that a service asks it for."""

        self.is_healthy = False
        self.fault = "it has not been tested yet"
        self.failures = 0
        self.ejections = 0
        self.last_generated_at = -math.inf
        self.cooldown_until = -math.inf
        self.last_heard_at = time.monotonic()
        self.is_silent = False
        self.was_misplaced = False
        """Whether the log has said that it lacks the role of its deployment."""
        self.suspect = asyncio.Event()
        self.scrape: Scrape | None = None
        self.scraped_at = -math.inf
        self.kv_usage = 0.0
        self.signals: dict[str, float] = {}

        self.index = PrefixIndex()
        self.in_flight = 0
        self.pending_prefill_bytes = 0
        self.output_tokens_per_second: float | None = None
        """Of one choice, over its recent replies."""
        self.jobs = 0
        """Videos that it is making, for which no request is open."""
        self.sharing: Counter[int] = Counter()
        """Open requests, by the deepest key that they found here."""
        self._intake = 0.0
        self._intake_time = 0.0
        self.aborts: set[Callable[[str], None]] = set()
        """One for each open attempt."""
        self.on_change: set[Callable[[], None]] = set()
        """Called when it has more room, or its health changes."""
        self.origin = self._connections(config)
        self.configure(config)

    def _connections(self, config: GatewayConfig) -> client.ConnectionPool:
        self._authority = config.authorities.get(config.fleet.deployments[self.deployment].ca_file)
        return client.ConnectionPool(self._base, self._address, self._authority)

    def configure(self, config: GatewayConfig) -> None:
        self.settings: Deployment = config.fleet.deployments[self.deployment]
        self.health = config.fleet.gateway.health
        self.timeouts = config.fleet.gateway.timeouts
        self._key = config.secrets.get(self.settings.api_key)
        if config.authorities.get(self.settings.ca_file) != self._authority:
            self.origin = self._connections(config)

    @property
    def engine(self) -> Engine:
        return self.settings.engine or self.detected_engine or "other"

    @property
    def is_hosted(self) -> bool:
        return self.engine in HOSTED

    def task_of(self, model: str | None) -> Task | None:
        return self.settings.task or self.tasks.get(model or "")

    def supports(self, kind: RequestKind) -> bool:
        # Only ours keep each caller's jobs apart.
        if kind in ROUTES:
            if kind == "video":
                return self.engine == "tokenmill"
            return self.engine != "anthropic"
        if kind not in GENERATING:
            return kind == "count_tokens" or not self.is_hosted
        return kind in (self.settings.apis or _APIS.get(self.engine, GENERATING)) and kind not in self.missing_apis

    def request(
        self, path: str, body: bytes | None = None, headers: dict[str, str] | None = None, method: str | None = None
    ) -> bytes:
        """A path that does not begin with /v1 is beside that."""
        url = self._urls.get(path)
        if not url:
            if path[:3] == "/v1":
                full = self._base.path + path[3:]
            else:
                full = self._base.path.removesuffix("/v1") + path
            url = self._base.with_path(full).with_query(self._base.query)
            # Paths with an id are countless.
            if not path.startswith(("/v1/requests/", f"{VIDEOS}/")):
                self._urls[path] = url
        # Compression would make a proxy hold events back.
        own = {"content-type": "application/json", "accept-encoding": "identity"}
        is_anthropic = path.startswith("/v1/messages") or (path == "/v1/models" and self.detected_engine != "openai")
        if is_anthropic:
            own["anthropic-version"] = _ANTHROPIC_VERSION
        if self._key and self.engine != "anthropic":
            own["authorization"] = f"Bearer {self._key}"
        if self._key and is_anthropic:
            own["x-api-key"] = self._key
        if headers:
            own |= headers
        return client.request(url, own, body, method)

    def censor(self, data: bytes) -> bytes:
        """A server's message may repeat the credential that it was sent."""
        if self._key and len(self._key) >= 6:
            return data.replace(self._key.encode(), b"***")
        return data

    @property
    def has_room(self) -> bool:
        return self.in_flight < (self.settings.max_in_flight or math.inf)

    @property
    def is_responsive(self) -> bool:
        """Whether its latest answer was a good one."""
        return self.is_healthy and not self.failures and self.cooldown_until < time.monotonic()

    def intake(self, now: float, more: int = 0) -> float:
        """The bytes of new text that it has been given lately, which stand for what fills its cache."""
        self._intake = self._intake * math.exp((self._intake_time - now) / _INTAKE_SECONDS) + more
        self._intake_time = now
        return self._intake

    def succeeded(self) -> None:
        self.last_generated_at = time.monotonic()
        self.last_heard_at = self.last_generated_at
        self.failures = 0
        self.is_silent = False
        if not self.is_healthy:
            if self.ejections:
                log.info("%s is back.", self.name)
            self.is_healthy = True
            self.fault = ""
            self.changed()

    def failed(self, reason: str, is_certain: bool = False) -> None:
        self.failures += 1
        self.suspect.set()
        if self.is_healthy and not is_certain and self.failures < self.health.failures:
            return
        self.fault = reason
        if self.is_healthy or not self.ejections:
            log.warning("%s is ejected: %s.", self.name, reason.rstrip("."))
            self.is_healthy = False
            self.ejections += 1
            # Only then has its cache surely gone.
            if is_certain:
                self.index.clear()
            self.changed()

    def changed(self) -> None:
        for callback in list(self.on_change):
            callback()
