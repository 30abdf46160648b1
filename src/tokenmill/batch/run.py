"""Feeds a batch's lines to an engine, a bounded number at a time."""

import contextlib
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tokenmill.batch.lines import Line, read_lines
from tokenmill.batch.origin import Origin
from tokenmill.batch.output import OutputFile
from tokenmill.errors import InvalidRequestError, SettingsError, TokenmillError
from tokenmill.frontend.input_processor import process_request
from tokenmill.frontend.local_engine import LocalEngine
from tokenmill.frontend.request_memory import collect_within
from tokenmill.frontend.request_state import RequestState
from tokenmill.frontend.served_model import ServedModel
from tokenmill.protocol.request import ReplyContext, check_model, renaming
from tokenmill.settings import BatchSettings
from tokenmill.telemetry.progress import Progress, progress_bar

log = logging.getLogger(__name__)

# These wait in the engine, so that a place which falls free is filled in the same step.
_SPARE_SEQUENCES = 4


@dataclass
class BatchCounts:
    earlier: int = 0
    answered: int = 0
    failed: int = 0


def first_model(source: Path) -> tuple[str | None, str]:
    """The first model that a valid line names, and what is wrong with the first bad line before it."""
    fault = ""
    for line in read_lines(source):
        if line.request and line.request.model:
            return line.request.model, fault
        if line.error and not fault:
            fault = f"Line {line.number}: {line.error}"
    return None, fault


def run_batch(settings: BatchSettings, source: Path, target: Path) -> BatchCounts:
    ids: set[str] = set()
    renamed: dict[str, str] = {}
    for line in read_lines(source):
        ids.add(line.id)
        if line.older_id and line.older_id != line.id:
            renamed[line.older_id] = line.id
    if not ids:
        raise SettingsError(f"{source} has no requests.")
    if target.exists() and target.samefile(source):
        raise SettingsError(f"{target} is both the input and the output.")
    origin = Origin(settings)
    with contextlib.closing(OutputFile(target, ids, renamed, settings.names[0], origin)) as output:
        run = _Run(settings, origin, source, output)
        if len(output.done) < len(ids):
            with contextlib.closing(run.engine), progress_bar("Requests", len(ids)) as show:
                run.finish(show)
        return run.tally


class _Run:
    def __init__(self, settings: BatchSettings, origin: Origin, source: Path, output: OutputFile) -> None:
        self.tally = BatchCounts(earlier=len(output.done))
        self._settings = settings
        self._origin = origin
        self._source = source
        self._output = output
        self._open: dict[RequestState, Line] = {}
        self._ignored: set[str] = set()

    @property
    def model(self) -> ServedModel:
        return self._origin.model

    @cached_property
    def engine(self) -> LocalEngine:
        return LocalEngine(self.model)

    def finish(self, show: Progress) -> None:
        for state, line in self._prepared():
            while not self._has_room(state):
                self._step(show)
            self._open[state] = line
            self.engine.add_request(state)
        while self._open:
            self._step(show)

    def _step(self, show: Progress) -> None:
        self.engine.step()
        for state in [state for state in self._open if not state.unfinished_ids]:
            self._write(state, self._open.pop(state))
        show(self.tally.earlier + self.tally.answered + self.tally.failed)

    def _has_room(self, new: RequestState) -> bool:
        if not self._open:
            return True
        plan = self.model.plan
        states = [*self._open, new]
        if sum(len(state.timelines) for state in states) > plan.limits.max_seqs + _SPARE_SEQUENCES:
            return False
        return sum(prompt.max_bytes for state in states for prompt in state.prompts) <= plan.requests

    def _prepared(self) -> Iterator[tuple[RequestState, Line]]:
        for line in read_lines(self._source):
            try:
                if line.error:
                    raise line.error
                if line.id not in self._output.done:
                    yield self._prepare(line), line
            except InvalidRequestError as error:
                self._fail(line, error)

    def _prepare(self, line: Line) -> RequestState:
        request = line.request
        assert request is not None
        check_model(request.model, self._settings.names)
        with renaming(request.field_names):
            each = (process_request(self.model, prompt, request.params) for prompt in request.prompts)
            processed = collect_within(self.model.plan.requests, each)
        unknown = {*line.ignored, *request.all_ignored(processed[0].ignored_fields)} - self._ignored
        if unknown:
            self._ignored |= unknown
            log.warning("%s, line %d: ignoring the fields %.200a.", self._source, line.number, sorted(unknown))
        return RequestState(processed, time.monotonic())

    def _write(self, state: RequestState, line: Line) -> None:
        if state.error:
            self._fail(line, state.error)
            return
        assert line.request is not None
        model = self.model
        request_id = line.id.removeprefix("batch_req_")
        context = ReplyContext(
            request_id=request_id,
            model=self._settings.names[0],
            fingerprint=model.engine_config.fingerprint,
            pieces=model.tokenizer.pieces,
            sampling_defaults=model.defaults.sampling,
        )
        body = line.request.writer(context).whole(state.take(), state)
        num_truncated = sum(prompt.is_truncated for prompt in state.prompts)
        self._output.answer(line, request_id, body, num_truncated)
        self.tally.answered += 1

    def _fail(self, line: Line, error: TokenmillError) -> None:
        log.error("%s, line %d: %s", self._source, line.number, error)
        self._output.fail(line, error)
        self.tally.failed += 1
