"""The metrics that every server has, whatever its model does."""

from collections.abc import Sequence

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
# nginx's status for a client that left before it had an answer.
CLIENT_LEFT = 499
_SHED_REASONS = ("queue_full", "overloaded")

REQUEST = (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680)


class ServerMetrics:
    def __init__(self, model: str) -> None:
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        self.labels = {"model_name": model, "engine": "0"}
        self._running = self.gauge("vllm:num_requests_running", "Sequences that hold KV blocks, or other work in hand.")
        self._waiting = self.gauge("vllm:num_requests_waiting", "Sequences, or other requests, that wait to run.")
        self.tasks = self.gauge("tokenmill:tasks", "Those of the event loop, which would show a leak.")
        self.prompt_tokens = self.counter("vllm:prompt_tokens", "Prompt tokens, cached or not.")
        self.total = self.histogram("vllm:e2e_request_latency_seconds", "Arrival to end.", REQUEST)
        self.queue = self.histogram("vllm:request_queue_time_seconds", "Arrival to first step.", REQUEST)
        self.busy = self.counter("tokenmill:engine_busy_seconds", "Time in which the engine had work.")
        self._restarts = self.counter("tokenmill:engine_restarts", "Times that the engine died or stalled.")
        self.log_lines_lost = self.counter("tokenmill:access_log_lost", "Access-log lines that could not be written.")
        self._refusals = self.counters("tokenmill:requests_shed", "Requests turned away.", "reason")
        for reason in _SHED_REASONS:
            self._refusals.labels(**self.labels, reason=reason)
        self._invalid = self.counters("tokenmill:requests_refused", "Requests refused as invalid.", "code")
        for code in ("invalid_value", "context_length_exceeded", "unsupported_parameter", "unsupported_schema"):
            self._invalid.labels(**self.labels, code=code)
        self._responses = self.counters("tokenmill:http_requests", "Requests answered.", "route", "status")

    def gauge(self, name: str, text: str) -> Gauge:
        return Gauge(name, text, self.labels, registry=self.registry).labels(**self.labels)

    def counter(self, name: str, text: str) -> Counter:
        return self.counters(name, text).labels(**self.labels)

    def counters(self, name: str, text: str, *labels: str) -> Counter:
        return Counter(name, text, [*self.labels, *labels], registry=self.registry)

    def histogram(self, name: str, text: str, buckets: Sequence[float]) -> Histogram:
        return Histogram(name, text, self.labels, buckets=buckets, registry=self.registry).labels(**self.labels)

    def text(self, running: int, waiting: int) -> bytes:
        self._running.set(running)
        self._waiting.set(waiting)
        return prometheus_client.generate_latest(self.registry)

    def answered(self, route: str, status: int, error: str | None) -> None:
        if error in _SHED_REASONS:
            self._refusals.labels(**self.labels, reason=error).inc()
        elif error and 400 <= status < CLIENT_LEFT:
            self._invalid.labels(**self.labels, code=error).inc()
        self._responses.labels(**self.labels, route=route, status=status).inc()

    def restarted(self) -> None:
        self._restarts.inc()
