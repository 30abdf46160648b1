"""An engine in this process, which its owner drives a step at a time."""

import heapq
import logging
import time
import weakref
from collections import deque

from tokenmill.engine.core import EngineCore
from tokenmill.errors import EngineError
from tokenmill.frontend.output_processor import OutputProcessor
from tokenmill.frontend.request_state import RequestState
from tokenmill.frontend.served_model import ServedModel
from tokenmill.ipc.messages import Command
from tokenmill.kv.disk_folder import DiskFolder
from tokenmill.telemetry.progress import progress_bar
from tokenmill.telemetry.timeline import Observer
from tokenmill.text.grammar.vocabulary import GrammarVocabulary
from tokenmill.worker.factory import create_runner
from tokenmill.worker.runner import Runner

log = logging.getLogger(__name__)


class LocalEngine:
    def __init__(self, model: ServedModel) -> None:
        model.log_startup()
        self._config = model.engine_config
        self._runners: list[Runner] = []
        self._vocabulary = GrammarVocabulary(model.engine_config.lexicon) if model.engine_config.lexicon else None
        self._core: EngineCore | None = self._start()
        ready = self._core.ready()
        if ready.kernel_check:
            ready.kernel_check.log()
        for line in (*ready.notices, *model.describe_loaded(ready.blocks)):
            log.info("%s", line)
        self._commands: deque[Command] = deque()
        self._output_processor = OutputProcessor(model.tokenizer, self._commands.append, Observer())
        self._deadlines: list[tuple[float, int, RequestState]] = []
        self._shut_down = weakref.finalize(self, _shut_down, self._runners, model.disk_folder)

    def add_request(self, state: RequestState) -> None:
        if not self._shut_down.alive:
            raise EngineError("The engine has been closed.")
        self._output_processor.add_request(state)
        timeout = state.params.timeout
        if timeout:
            heapq.heappush(self._deadlines, (time.monotonic() + timeout, id(state), state))

    def abort(self, states: list[RequestState]) -> None:
        for state in states:
            self._output_processor.abort(state)
        self._deadlines[:] = sorted(entry for entry in self._deadlines if entry[-1].unfinished_ids)

    def step(self) -> None:
        try:
            self._core = self._core or self._start()
            while self._deadlines and self._deadlines[0][0] <= time.monotonic():
                self._output_processor.time_out(heapq.heappop(self._deadlines)[-1])
            while self._commands:
                self._core.take(self._commands.popleft())
            self._output_processor.process_outputs(self._core.step())
        except BaseException:
            # An interrupt can leave blocks promised but not computed, so the cache starts afresh.
            self._output_processor.abort_all(EngineError("The engine was interrupted in the middle of a step."))
            self._commands.clear()
            self._core = None
            # Ranks may be lost, or in the middle of steps.
            if self._config.parallel:
                _shut_down(self._runners, None)
            raise

    def _start(self) -> EngineCore:
        if not self._runners:
            with progress_bar("Loading weights") as show:
                self._runners.append(create_runner(self._config, show))
        return EngineCore(self._config, self._runners[0], vocabulary=self._vocabulary)

    def close(self) -> None:
        self._output_processor.abort_all(EngineError("The engine has been closed."))
        self._shut_down()


def _shut_down(runners: list[Runner], disk: DiskFolder | None) -> None:
    while runners:
        runners.pop().close()
    if disk:
        disk.release()
