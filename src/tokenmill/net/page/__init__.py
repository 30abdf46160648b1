"""The built-in web page: its files, and the figures that its panels draw."""

import functools
from importlib.resources import files
from typing import Any

from aiohttp import hdrs, web

from tokenmill.protocol.ollama import models as ollama
from tokenmill.telemetry.engines import Scrape

FILES = {
    "/": ("index.html", "text/html"),
    "/page/style.css": ("style.css", "text/css"),
    **{f"/page/{name}.js": (f"{name}.js", "text/javascript") for name in ("main", "chat", "panels", "api")},
}
STATS = "/page/stats"
HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}
_SIGNALS = (
    "running waiting kv_usage cache_hits cache_queries draft_tokens accepted_tokens draft_acceptance errors aborted"
)


def reply_to(request: web.BaseRequest) -> tuple[bytes, str]:
    """A body and its type. On Ollama's port, only a browser gets the page at the root."""
    is_ollamas_root = request.path == "/" and request.headers.get(hdrs.HOST, "").endswith(f":{ollama.PORT}")
    if is_ollamas_root and "text/html" not in request.headers.get(hdrs.ACCEPT, ""):
        return ollama.GREETING, "text/plain; charset=utf-8"
    return _read(request.path)


@functools.cache
def _read(path: str) -> tuple[bytes, str]:
    name, kind = FILES[path]
    return (files(__name__) / name).read_bytes(), f"{kind}; charset=utf-8"


def stats(scrape: Scrape) -> dict[str, Any]:
    """What no engine reports is left out, so that the page does not show it as zero."""
    found: dict[str, Any] = scrape.signals(_SIGNALS.split())
    for signal in ("ttft", "tpot"):
        histogram = scrape.histogram(signal)
        if histogram:
            found[signal] = {"count": histogram.samples, "sum": histogram.total}
    return found
