"""OpenTelemetry spans, sent over OTLP. Nothing of the SDK is loaded unless they are asked for."""

import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal

from tokenmill.errors import SettingsError
from tokenmill.settings.tasks import EMBEDDINGS, ROUTES
from tokenmill.version import __version__

if TYPE_CHECKING:
    from opentelemetry.trace import Span

Attributes = Mapping[str, str | int | float | bool | None]
OPERATIONS = {
    "/v1/completions": "text_completion",
    **{routes[0]: task for task, routes in ROUTES.items() if task != "generate"},
    **dict.fromkeys((EMBEDDINGS, "/api/embed", "/api/embeddings"), "embeddings"),
}
_FLUSH_SECONDS = 2


def _nanoseconds(moment: float) -> int:
    """From the monotonic clock, on which requests are timed."""
    return time.time_ns() - round((time.monotonic() - moment) * 1e9)


class Tracing:
    def __init__(self, endpoint: str, service: str) -> None:
        try:
            from opentelemetry import trace
            from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
            from opentelemetry.sdk.resources import Resource
            from opentelemetry.sdk.trace import TracerProvider
            from opentelemetry.sdk.trace.export import BatchSpanProcessor
            from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
        except ImportError:
            raise SettingsError('Traces need the OpenTelemetry SDK: pip install ".[otel]".') from None
        resource = Resource.create({"service.name": service, "service.version": __version__})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint, timeout=_FLUSH_SECONDS)))
        self._api = trace
        self._tracer = self._provider.get_tracer("tokenmill")
        self._propagator = TraceContextTextMapPropagator()

    def start(
        self, name: str, parent: "Span | Mapping[str, str]", at: float, kind: Literal["SERVER", "CLIENT", "INTERNAL"]
    ) -> "Span":
        """`parent` may be a request's headers."""
        if isinstance(parent, Mapping):
            context = self._propagator.extract(parent)
        else:
            context = self._api.set_span_in_context(parent)
        return self._tracer.start_span(name, context, self._api.SpanKind[kind], start_time=_nanoseconds(at))

    def end(self, span: "Span", at: float, attributes: Attributes, error: str | None = None) -> None:
        span.set_attributes({name: value for name, value in attributes.items() if value is not None})
        if error:
            span.set_attribute("error.type", error)
            span.set_status(self._api.StatusCode.ERROR)
        span.end(_nanoseconds(at))

    def phase(self, name: str, parent: "Span", began: float | None, ended: float) -> None:
        """A part of the work that is over, unless it never began."""
        if began is not None:
            self.end(self.start(name, parent, began, "INTERNAL"), ended, {})

    def headers(self, span: "Span") -> dict[str, str]:
        headers: dict[str, str] = {}
        self._propagator.inject(headers, self._api.set_span_in_context(span))
        return headers

    def close(self) -> None:
        self._provider.shutdown()


def request_attributes(route: str, model: str, request_id: str, provider: str | None = "tokenmill") -> Attributes:
    return {
        "gen_ai.operation.name": OPERATIONS.get(route, "chat"),
        "gen_ai.provider.name": provider,
        "gen_ai.request.model": model,
        "http.route": route,
        "tokenmill.request_id": request_id,
    }


def usage_attributes(prompt: int, cached: int, output: int) -> Attributes:
    return {
        "gen_ai.usage.input_tokens": prompt,
        "gen_ai.usage.cache_read.input_tokens": cached,
        "gen_ai.usage.output_tokens": output,
    }


def span_name(route: str, model: str) -> str:
    return f"{OPERATIONS.get(route, 'chat')} {model}".strip()
