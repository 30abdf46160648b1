"""Reads any engine's Prometheus metrics under one set of names."""

import math
import re
from collections.abc import Mapping

_SAMPLE = re.compile(r"^([a-zA-Z_:][\w:]*(?:\{.*\})?)[ \t]+([-+\d.eE]+)(?:[ \t]+-?\d+)?[ \t\r]*$", re.MULTILINE)

# For each signal, the names under which engines export it, newest first.
_NAMES = {
    "running": ("vllm:num_requests_running", "sglang:num_running_reqs", "llamacpp:requests_processing"),
    "waiting": ("vllm:num_requests_waiting", "sglang:num_queue_reqs", "llamacpp:requests_deferred"),
    "kv_usage": ("vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc", "sglang:token_usage"),
    "cache_hits": ("vllm:prefix_cache_hits_total", "vllm:gpu_prefix_cache_hits_total", "sglang:cached_tokens_total"),
    "cache_queries": (
        "vllm:prefix_cache_queries_total",
        "vllm:gpu_prefix_cache_queries_total",
        "sglang:prompt_tokens_total",
    ),
}


def parse_samples(text: str) -> dict[str, float]:
    """Each series by its name and labels. prometheus_client's parser would hold a load test's loop far longer."""
    samples = {}
    for series, number in _SAMPLE.findall(text):
        try:
            value = float(number)
        except ValueError:
            continue
        if math.isfinite(value):
            samples[series] = value
    return samples


def signals(samples: Mapping[str, float]) -> dict[str, float]:
    """Series of one name are summed, or for a share, averaged. A signal that the engine lacks is left out."""
    by_name: dict[str, list[float]] = {}
    for series, value in samples.items():
        by_name.setdefault(series.partition("{")[0], []).append(value)
    found = {}
    for signal, names in _NAMES.items():
        if values := next((by_name[name] for name in names if name in by_name), None):
            found[signal] = sum(values) / (len(values) if signal == "kv_usage" else 1)
    return found
