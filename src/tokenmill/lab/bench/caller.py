"""Holds one planned conversation with the endpoint, and makes a row of each request."""

import asyncio
import base64
import contextlib
import itertools
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

from tokenmill.lab.client.reply import GenerationRequest, Reply
from tokenmill.lab.client.session import Session
from tokenmill.lab.client.tasks import TaskRequest, perform
from tokenmill.lab.runs.rows import ConversationRow, RequestRow, Row
from tokenmill.lab.traffic.media import made_up_image, recordings
from tokenmill.lab.traffic.plan import Branch, PlannedConversation, Steps, Turn, count
from tokenmill.lab.traffic.text import PromptWriter
from tokenmill.lab.workload.schema import Workload
from tokenmill.settings.tasks import POOLED
from tokenmill.telemetry.engine_names import GATEWAY

# Opening a connection is the client's cost, up to here. A retried handshake, after a second, is the server's doing.
_MAX_EXCUSED_CONNECT_S = 0.5
# Timers fire on whole milliseconds, and being early harms no latency while being late does.
_WAKE_EARLY_S = 0.001
_MAX_SLEEP_S = 0.25


def _ms(seconds: float) -> float:
    return round(seconds * 1000, 3)


def _with_images(text: str, count: int) -> object:
    urls = [f"data:image/png;base64,{base64.b64encode(made_up_image()).decode()}" for _ in range(count)]
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    if parts:
        return [*parts, {"type": "text", "text": text}]
    return text


class StageContext:
    """What the conversations of one stage share."""

    def __init__(
        self,
        session: Session,
        workload: Workload,
        writer: PromptWriter,
        keys: list[str | None],
        emit: Callable[[Row], None],
        engine: str | None,
    ) -> None:
        self.session = session
        self.workload = workload
        self.writer = writer
        self.keys = keys
        self.emit = emit
        self._engine = engine
        self.recordings = itertools.cycle(recordings(workload.traffic.audio) if workload.task == "transcribe" else ())
        self.began = perf_counter()
        self.deadline = float("inf")
        self.in_flight = 0
        self.peak_in_flight = 0

    def wishes(self, salt: int) -> dict[str, Any]:
        wishes: dict[str, Any] = {"ignore_eos": True}
        # A new first line keeps a prompt out of the prefix cache, but suffix drafts would still replay its old reply.
        if self._engine in ("tokenmill", GATEWAY):
            wishes["cache_salt"] = self.writer.cache_salt(salt)
        return wishes

    async def wait_until(self, due: float) -> bool:
        """False, soon, if the stage will have stopped sending by then."""
        while due < self.deadline:
            left = due - _WAKE_EARLY_S - perf_counter()
            if left <= 0:
                return True
            await asyncio.sleep(min(left, _MAX_SLEEP_S))
        return False


class ConversationSender:
    def __init__(self, stage: StageContext, conversation: PlannedConversation, number: int) -> None:
        self._stage = stage
        self._plan = conversation
        traffic = stage.workload.traffic
        index = conversation.tenant
        self._tenant_name: str | None = None
        self._key: str | None = None
        self._read_rate = traffic.read_rate
        self._fields = stage.workload.request
        if index is not None:
            tenant = traffic.tenants[index]
            self._tenant_name = tenant.name
            self._key = stage.keys[index]
            self._read_rate = tenant.read_rate
            self._fields = stage.workload.request | tenant.request
        self._totals = ConversationRow(number)
        self._turns = itertools.count()
        self._history: list[dict[str, Any]] = []
        self._history_tokens = 0
        self._stopped = False

    async def run(self, due: float | None) -> bool:
        """False if the stage's end stopped it. In a closed loop nothing is `due`, and the clock starts at sending."""
        stage = self._stage
        plan = self._plan
        began = due or perf_counter()
        if plan.system:
            text, self._history_tokens = stage.writer.write(
                plan.system, plan.salt, stage.writer.gauge.template_with_system
            )
            self._history.append({"role": "system", "content": text})
        await self._follow(plan.steps, due)
        self._totals.seconds = round(perf_counter() - began, 4)
        if plan.whole and 1 < self._totals.requests == count(plan.steps):
            stage.emit(self._totals)
        return not self._stopped

    async def _follow(self, steps: Steps, due: float | None) -> None:
        async with asyncio.TaskGroup() as group:
            awaited = []
            for step in steps:
                if isinstance(step, Branch):
                    task = group.create_task(self._follow(step.steps, None))
                    if step.awaited:
                        awaited.append(task)
                    continue
                while awaited:
                    await awaited.pop()
                if step.think:
                    due = (due or perf_counter()) + step.think * self._stage.workload.load.time_scale
                if not await self._stage.wait_until(due or perf_counter()):
                    self._stopped = True
                    return
                if self._stage.workload.task == "generate":
                    await self._send_chat(step, due)
                else:
                    await self._send_to_pipeline(step, due)
                due = None

    async def _send_chat(self, turn: Turn, due: float | None) -> None:
        stage = self._stage
        plan = self._plan
        writer = self._stage.writer
        is_first_message = not self._history
        text, tokens = writer.write(turn, plan.salt, writer.gauge.template if is_first_message else 0, is_first_message)
        ask = GenerationRequest(
            [*self._history, {"role": "user", "content": _with_images(text, turn.images)}],
            writer.scaled(turn.output_tokens),
            fields=turn.fields | self._fields,
            wishes=stage.wishes(plan.salt),
            user=self._tenant_name,
            key=self._key,
            read_rate=self._read_rate,
            cancel_after=turn.cancel_after and writer.scaled(turn.cancel_after),
        )
        reply = Reply()
        with self._in_flight(reply, due, self._history_tokens + tokens, ask.max_tokens) as rows:
            await stage.session.ask(ask, reply)
        [row] = rows
        self._count(row)
        if plan.history:
            reply_text = reply.text.strip() and reply.text
            reply_tokens = reply.tokens
            # The conversation goes on after a failure, or refusing one request would spare the server several.
            if row.failed or not reply_text:
                reply_text, reply_tokens = writer.write(
                    Turn(blocks=[turn.output_tokens], lengths=[turn.output_tokens], output_tokens=0), -1
                )
            self._history = [*ask.messages, {"role": "assistant", "content": reply_text}]
            self._history_tokens += tokens + reply_tokens

    async def _send_to_pipeline(self, turn: Turn, due: float | None) -> None:
        stage = self._stage
        task = self._stage.workload.task
        if task == "transcribe":
            texts = []
        else:
            texts = stage.writer.write_each(turn)
        order = TaskRequest(
            task=task, texts=texts, file=next(stage.recordings, ("", b"")), fields=self._fields, key=self._key
        )
        if task in POOLED:
            planned = sum(map(stage.writer.scaled, turn.lengths))
        else:
            planned = 0
        reply = Reply()
        with self._in_flight(reply, due, planned, 0, order.inputs):
            await perform(stage.session, order, reply)

    @contextlib.contextmanager
    def _in_flight(
        self, reply: Reply, due: float | None, planned: int, output: int, inputs: int = 0
    ) -> Iterator[list[RequestRow]]:
        """Emits the request's row however it ends, and leaves it in the list."""
        stage = self._stage
        rows: list[RequestRow] = []
        stage.in_flight += 1
        stage.peak_in_flight = max(stage.peak_in_flight, stage.in_flight)
        try:
            yield rows
        finally:
            stage.in_flight -= 1
            rows.append(self._row(reply, min(due or reply.sent, reply.sent), planned, output, inputs))
            stage.emit(rows[0])

    def _count(self, row: RequestRow) -> None:
        totals = self._totals
        totals.requests += row.outcome != "cancelled"
        totals.failed += row.failed
        totals.waited_seconds += row.e2e_ms / 1000
        if row.outcome == "ok":
            totals.input_tokens += row.input_tokens
            totals.cached_tokens += row.cached_tokens or 0
            totals.output_tokens += row.output_tokens

    def _row(self, reply: Reply, due: float, planned: int, output: int, inputs: int) -> RequestRow:
        origin = due + min(reply.connecting, _MAX_EXCUSED_CONNECT_S)
        times = reply.times
        tpot_s = reply.tpot
        return RequestRow(
            start_s=round(max(0, due - self._stage.began), 6),
            outcome=reply.outcome,
            conversation=self._totals.conversation,
            turn=next(self._turns),
            asked_input=planned,
            asked_output=output,
            input_tokens=reply.input_tokens or planned,
            output_tokens=0 if inputs else reply.tokens,
            e2e_ms=_ms(reply.ended - origin),
            wait_ms=_ms(reply.sent - due),
            connect_ms=_ms(reply.connecting),
            ttft_ms=_ms(times[0] - origin) if times else None,
            first_visible_ms=None if reply.first_visible is None else _ms(reply.first_visible - origin),
            tpot_ms=None if tpot_s is None else _ms(tpot_s),
            gaps_ms=[int((later - earlier) * 1e5 + 0.5) / 100 for earlier, later in itertools.pairwise(times)],
            cached_tokens=reply.cached_tokens,
            reasoning_tokens=reply.reasoning_tokens or None,
            estimated=not (reply.output_tokens or inputs),
            slow_reader=bool(self._read_rate),
            tenant=self._tenant_name,
            status=reply.status,
            finish_reason=reply.finish_reason and reply.finish_reason[:40],
            request_id=reply.request_id,
            error=reply.error,
            inputs=inputs,
            audio_s=reply.audio_seconds,
            stages_ms=reply.stages_ms,
        )
