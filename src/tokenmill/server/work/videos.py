"""Makes videos, as jobs that are polled. They are held in memory, and only their owners can see them."""

import asyncio
import logging
import secrets
import time
from functools import partial
from typing import Any

from tokenmill.errors import InvalidRequestError, TokenmillError, UnavailableError
from tokenmill.media import video
from tokenmill.pipelines.messages import DiffusionInput
from tokenmill.protocol import form
from tokenmill.protocol.errors import Fault, describe
from tokenmill.protocol.pictures import read_video
from tokenmill.server.base import LIGHT_BYTES, Route
from tokenmill.server.exchange import Exchange, deadline
from tokenmill.server.work.images import checked_output
from tokenmill.server.work.service import PipelineService, WorkRequest, answer
from tokenmill.settings.tasks import VIDEOS

log = logging.getLogger(__name__)

KEPT_SECONDS = 3600
# Beside its prompt and its file.
_JOB_BYTES = 64 << 10
_CRASHED = Fault(status=500, code="internal_error", message="The server failed; its log has more.")


class _Job:
    def __init__(self, work: WorkRequest, item: DiffusionInput, rate: int) -> None:
        self.owner = _owner(work.exchange)
        self.file = b""
        self.shown: dict[str, Any] = {
            "id": f"video_{secrets.token_hex(16)}",
            "object": "video",
            "model": work.service.names[0],
            "status": "queued",
            "progress": 0,
            "created_at": int(time.time()),
            **dict.fromkeys(("completed_at", "expires_at", "error")),
            "prompt": item.prompt,
            "seed": item.seed,
            "seconds": f"{item.num_frames / rate:g}" if item.num_frames else "auto",
            "size": f"{item.width}x{item.height}" if item.width else "auto",
        }
        self._work = work
        self._item = item
        self._rate = rate
        self._is_awaited = False
        self.task = asyncio.create_task(self._live())
        self.task.add_done_callback(lambda _: self.collected())

    def collected(self) -> None:
        """Until its owner has the file or the error, draining waits."""
        self._work.service.open_requests.add(-self._is_awaited)
        self._is_awaited = False

    async def _live(self) -> None:
        """Ends when the job expires. Cancelling it frees all that it holds."""
        work = self._work
        timeout = self._work.settings.request_timeout
        work.service.open_requests.add(1)
        self._is_awaited = True
        with work.claim:
            try:
                work.hold(work.size + _JOB_BYTES)
                async with deadline(timeout, work.exchange.record.arrived):
                    await self._make()
                work.claim.resize(work.size + _JOB_BYTES + len(self.file))
                self.shown |= {"status": "completed", "progress": 100}
            except Exception as error:
                self._fail(error)
            work.service.engine.metrics.job_ended(self.shown["status"])
            try:
                work.claim.resize(work.size + _JOB_BYTES + len(self.file))
            except UnavailableError:
                # It gave way, and there is no room even to remember that.
                return
            self.shown |= {"completed_at": int(time.time()), "expires_at": int(time.time()) + KEPT_SECONDS}
            await asyncio.sleep(KEPT_SECONDS)

    def _fail(self, error: Exception) -> None:
        fault = describe(error) if isinstance(error, TokenmillError) else _CRASHED
        log.warning("Job %s failed: %r", self.shown["id"], fault.message, exc_info=fault is _CRASHED)
        self.shown |= {"status": "failed", "error": {"code": fault.code, "message": fault.message}}
        self.file = b""

    async def _make(self) -> None:
        work = self._work
        [result] = await work.run([self._item], on_progress=self._advance)
        made = checked_output(result, self._item)
        encode = partial(video.encode, made.frames, made.width, made.height, self._rate)
        self.file = await work.compute("postprocess", LIGHT_BYTES + sum(map(len, made.frames)), encode)
        self.shown |= {"seconds": f"{len(made.frames) / self._rate:g}", "size": f"{made.width}x{made.height}"}
        work.count(1, images=len(made.frames))

    def _advance(self, share: float) -> None:
        self.shown |= {"status": "in_progress", "progress": min(99, int(100 * share))}

    @property
    def timing(self) -> str:
        return self._work.stages.header()


def _owner(exchange: Exchange) -> tuple[str | None, str]:
    return exchange.owner, exchange.caller


class Jobs:
    def __init__(self) -> None:
        self._jobs: dict[str, _Job] = {}

    def routes(self) -> list[Route]:
        return [
            ("POST", VIDEOS, partial(answer, self._create)),
            ("GET", VIDEOS, self._list),
            ("GET", f"{VIDEOS}/{{id}}", self._show),
            ("DELETE", f"{VIDEOS}/{{id}}", self._delete),
            ("GET", f"{VIDEOS}/{{id}}/content", self._content),
        ]

    async def _create(self, work: WorkRequest) -> None:
        settings = work.settings
        exchange = work.exchange
        limits = work.service.engine.ready.options, settings.max_output_pixels, settings.max_output_frames
        is_form = form.is_form(exchange.request.headers.get("Content-Type", ""))
        parsed = await work.read(lambda body: read_video(body, *limits), is_form)
        # The request shows that there is room, and then leaves its place to the job.
        work.hold(work.size + _JOB_BYTES)
        work.claim.resize(0)
        own = WorkRequest(work.service, exchange)
        own.size = work.size
        job = _Job(own, DiffusionInput(**parsed.options), parsed.rate)
        name = job.shown["id"]
        self._jobs[name] = job
        job.task.add_done_callback(lambda _: self._jobs.pop(name, None))
        exchange.record.details["video_id"] = name
        await asyncio.sleep(0)
        await exchange.send_json(job.shown)

    def _find(self, exchange: Exchange) -> _Job:
        name = exchange.request.match_info["id"]
        job = self._jobs.get(name)
        if job is None or job.owner != _owner(exchange):
            reason = f"No video of yours has the id {name[:100]!r}. One is kept for an hour after it ends."
            raise InvalidRequestError(reason, code="video_not_found")
        return job

    async def _list(self, _: PipelineService, exchange: Exchange) -> None:
        own = [job.shown for job in reversed(self._jobs.values()) if job.owner == _owner(exchange)]
        exchange.report_ignored(list(exchange.request.query))
        ends = {"first_id": own[0]["id"], "last_id": own[-1]["id"]} if own else {}
        await exchange.send_json({"object": "list", "data": own, "has_more": False} | ends)

    async def _show(self, _: PipelineService, exchange: Exchange) -> None:
        job = self._find(exchange)
        await exchange.send_json(job.shown)
        if job.shown["status"] == "failed" and exchange.request.method != "HEAD":
            job.collected()

    async def _delete(self, _: PipelineService, exchange: Exchange) -> None:
        job = self._jobs.pop(self._find(exchange).shown["id"])
        job.task.cancel()
        await exchange.send_json({"id": job.shown["id"], "object": "video.deleted", "deleted": True})

    async def _content(self, _: PipelineService, exchange: Exchange) -> None:
        job = self._find(exchange)
        if exchange.request.query.get("variant", "video") != "video":
            raise InvalidRequestError("should be video", "variant", "unsupported_parameter")
        status = job.shown["status"]
        if status != "completed":
            raise InvalidRequestError(f"The video has no content, as its status is {status}.", code="video_not_ready")
        exchange.response.headers["Server-Timing"] = job.timing
        await exchange.send(job.file, "video/mp4")
        if exchange.request.method != "HEAD":
            job.collected()
