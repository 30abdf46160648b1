"""A pipeline's own process. It serves one socket, and ends when that closes."""

import gc
import importlib
import logging
import time

from tokenmill.errors import CheckpointError, InvalidRequestError
from tokenmill.ipc.channel import Channel, run_child
from tokenmill.pipelines.messages import (
    BatchProgress,
    BatchResult,
    Cancel,
    Pipeline,
    PipelineBatch,
    PipelineConfig,
    Tick,
)
from tokenmill.telemetry.progress import Progress

log = logging.getLogger(__name__)

_Message = PipelineConfig | PipelineBatch | Cancel
_ADAPTERS = {
    "generate": "vision",
    "transcribe": "whisper",
    "speak": "piper",
    "image": "diffusion",
    "video": "diffusion",
}
_TICK_SECONDS = 0.05


class _Cancelled(BaseException):
    """Not an `Exception`, so that no library handles it."""


def _load(config: PipelineConfig, on_progress: Progress) -> Pipeline:
    if config.task in _ADAPTERS:
        from tokenmill.pipelines.adapters.loading import explained

        with explained(config):
            pipeline: Pipeline = importlib.import_module(f"{__package__}.adapters.{_ADAPTERS[config.task]}").load(
                config
            )
        return pipeline
    from tokenmill.pipelines.pooled import PooledPipeline

    return PooledPipeline(config, on_progress)


def _run(pipeline: Pipeline, batch: PipelineBatch, tick: Tick) -> BatchResult:
    started_at = time.monotonic()
    result = BatchResult(seconds=0, results=[])
    try:
        result.results = pipeline.run(batch.items, tick)
    except _Cancelled:
        pass
    except InvalidRequestError as error:
        result.refusal = error.reason
    except (ConnectionError, CheckpointError):  # Only a restart mends weights that were changed.
        raise
    except Exception as error:  # A library can fail in any way, and the next batch may well succeed.
        log.exception("A batch failed.")
        result.fault = type(error).__name__
    result.seconds = time.monotonic() - started_at
    return result


def _serve(channel: Channel[_Message]) -> None:
    config = channel.receive()
    assert isinstance(config, PipelineConfig)
    reported_at = 0.0

    def tick(share: float) -> None:
        nonlocal reported_at
        # No other batch is sent before this one is done, so any message is a cancellation.
        if channel.receive_all(wait=False):
            raise _Cancelled
        if time.monotonic() > reported_at + _TICK_SECONDS:
            reported_at = time.monotonic()
            channel.send(BatchProgress(share))

    pipeline = _load(config, channel.send_progress)
    gc.freeze()
    channel.send(pipeline.ready)
    while True:
        messages = channel.receive_all(wait=True)
        if isinstance(messages[-1], PipelineBatch):
            channel.send(_run(pipeline, messages[-1], tick))
        elif any(isinstance(message, PipelineBatch) for message in messages):
            # It was cancelled before it began.
            channel.send(BatchResult(seconds=0, results=[]))


if __name__ == "__main__":
    run_child(_serve, _Message)
