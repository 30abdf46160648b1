"""Where a request to a pipeline spent its time, and the metrics in each kind of work's own units."""

import contextlib
import time
from collections.abc import Iterator
from typing import Literal, get_args

from prometheus_client import Histogram

from tokenmill.settings.tasks import Task
from tokenmill.telemetry.serving import ServerMetrics
from tokenmill.telemetry.timeline import milliseconds

Stage = Literal["queue", "preprocess", "model", "postprocess"]

_SECONDS = tuple(step * 10**power / 1000 for power in range(7) for step in (1, 2, 5))
_SIZES = tuple(2**power for power in range(10))


class Stages:
    def __init__(self) -> None:
        self.seconds: dict[Stage, float] = dict.fromkeys(get_args(Stage), 0.0)

    @contextlib.contextmanager
    def timing(self, stage: Stage) -> Iterator[None]:
        began = time.monotonic()
        try:
            yield
        finally:
            self.seconds[stage] += time.monotonic() - began

    def header(self) -> str:
        """For Server-Timing."""
        return ", ".join(f"{stage};dur={1000 * seconds:.3f}" for stage, seconds in self.seconds.items())

    def details(self, prefix: str = "") -> dict[str, float | None]:
        return {f"{prefix}{stage}_ms": milliseconds(seconds) for stage, seconds in self.seconds.items()}


class StageMetrics:
    """A language model has them for its images."""

    def __init__(self, server: ServerMetrics, task: Task) -> None:
        stages = Histogram(
            "tokenmill:stage_seconds",
            "A request's time in each stage.",
            [*server.labels, "stage"],
            buckets=_SECONDS,
            registry=server.registry,
        )
        self._stages = {stage: stages.labels(**server.labels, stage=stage) for stage in get_args(Stage)}
        self.batch_size = server.histogram("tokenmill:batch_size", "Texts, clips or tiles in a batch.", _SIZES)
        self._inputs = server.counter("tokenmill:inputs", "Texts, files or prompts that were answered.")
        if task in ("transcribe", "speak"):
            self._audio = server.counter("tokenmill:audio_seconds", "Audio that was heard or made.")
            self._pace = server.histogram("tokenmill:real_time_factor", "Seconds taken for each of audio.", _SECONDS)
        if task == "speak":
            self.first_audio = server.histogram("tokenmill:time_to_first_audio_seconds", "From arrival.", _SECONDS)
        if task in ("image", "video"):
            self._images = server.counter("tokenmill:images_generated", "Images or frames that were made.")
            self._each = server.histogram("tokenmill:seconds_per_image", "The model's time for each.", _SECONDS)
        if task == "video":
            jobs = server.counters("tokenmill:jobs", "Video jobs that ended.", "status")
            self._jobs = {status: jobs.labels(**server.labels, status=status) for status in ("completed", "failed")}
        if task == "generate":
            self.cache_queries = server.counter("vllm:mm_cache_queries", "Images and videos in prompts.")
            self.cache_hits = server.counter("vllm:mm_cache_hits", "Those that had been encoded before.")

    def job_ended(self, status: str) -> None:
        self._jobs[status].inc()

    def answered(self, stages: Stages, inputs: int, audio_seconds: float = 0, images: int = 0) -> None:
        for stage, seconds in stages.seconds.items():
            self._stages[stage].observe(seconds)
        self._inputs.inc(inputs)
        if audio_seconds:
            self._audio.inc(audio_seconds)
            self._pace.observe(sum(stages.seconds.values()) / audio_seconds)
        if images:
            self._images.inc(images)
            self._each.observe(stages.seconds["model"] / images)
