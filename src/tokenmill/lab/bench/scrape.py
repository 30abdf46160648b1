"""Notes the server's metrics while a load runs."""

import asyncio
from collections.abc import Callable
from time import perf_counter

from tokenmill.errors import EndpointError
from tokenmill.lab.client.endpoint import check_url
from tokenmill.lab.client.session import Session
from tokenmill.lab.runs.rows import Metrics, Row
from tokenmill.telemetry.engines import parse_samples

_INTERVAL = 1


class Scraper:
    def __init__(self, session: Session, url: str | None, emit: Callable[[Row], None]) -> None:
        self._session, self._emit = session, emit
        self._url = check_url(url) if url else session.endpoint.root("/metrics")
        self._required = bool(url)
        self._exists: bool | None = None
        self._known: dict[str, float] = {}

    async def _fetch(self, timeout: float) -> dict[str, float]:
        try:
            status, body = await self._session.fetch(self._url, timeout=timeout)
        except OSError:
            return {}
        return parse_samples(body.decode(errors="replace")) if status == 200 else {}

    async def begin(self) -> None:
        """Notes every sample, as a stage's baseline."""
        self._known = {} if self._exists is False else await self._fetch(10)
        if self._exists is None:
            self._exists = bool(self._known)
            if self._required and not self._exists:
                raise EndpointError(f"--metrics-url: {self._url.with_query(None)} gave no Prometheus metrics.")
        if self._known:
            self._emit(Metrics(0, dict(self._known)))

    async def scrape(self, began: float, timeout: float = 10) -> None:
        if self._exists and (samples := await self._fetch(timeout)):
            changed = {series: value for series, value in samples.items() if self._known.get(series) != value}
            self._known = samples
            self._emit(Metrics(round(perf_counter() - began, 3), changed))

    async def run(self, began: float) -> None:
        while self._exists:
            await asyncio.sleep(_INTERVAL)
            await self.scrape(began)
