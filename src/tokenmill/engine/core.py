"""The step loop: schedule, run, append what was drawn, and retire what has finished."""

import time
from dataclasses import dataclass

import msgspec

from tokenmill.backends.step import Chunk, Draw, Sampling
from tokenmill.engine.messages import Command, Job, Load, Output, Report, Spec
from tokenmill.engine.runner import Runner
from tokenmill.errors import EngineError
from tokenmill.scheduler.blocks import root_key
from tokenmill.scheduler.scheduler import Scheduler, Slice
from tokenmill.scheduler.sequence import Sequence


@dataclass(slots=True)
class _Task:
    job: Job
    sequence: Sequence
    sampling: Sampling
    started: bool = False


class Core:
    def __init__(self, spec: Spec, runner: Runner) -> None:
        self._spec = spec
        self._runner = runner
        self._scheduler = Scheduler(spec.limits)
        self._tasks: dict[int, _Task] = {}
        self._commands = 0

    @property
    def busy(self) -> bool:
        return bool(self._tasks)

    def take(self, command: Command) -> None:
        self._commands += 1
        if isinstance(command, Job):
            self._add(command)
            return
        # A sequence may have finished while its abort was on the way.
        for sequence in self._tasks.keys() & command.sequences:
            self._retire(sequence)

    def step(self) -> Report:
        started = time.monotonic()
        scheduler = self._scheduler
        slices = scheduler.schedule()
        chunks, outputs, tokens, row = [], [], 0, 0
        for piece in slices:
            chunks.append(self._chunk(piece))
            tokens += piece.end - piece.start
        if chunks:
            self._runner.submit(chunks)
            draws = self._runner.collect()
            for piece in slices:
                if output := self._absorb(piece, draws[row : row + piece.logit_rows]):
                    outputs.append(output)
                row += piece.logit_rows
        load = Load(len(scheduler.running), len(scheduler.waiting), scheduler.pool.used)
        if load.blocks and not self._tasks:
            raise EngineError(f"{load.blocks} KV blocks are held by no request")
        return Report(
            started, time.monotonic(), self._commands, tokens, len(slices), scheduler.preempted, load, outputs
        )

    def _add(self, job: Job) -> None:
        key = root_key(self._spec.fingerprint, job.cache_salt) if self._spec.prefix_caching else None
        first_logits = len(job.tokens) - 1 if job.sampling.prompt_logprobs is None else 0
        for number, seed in enumerate(job.seeds, job.first_sequence):
            sequence = Sequence(number, list(job.tokens), key, job.priority, first_logits)
            self._tasks[number] = _Task(job, sequence, msgspec.structs.replace(job.sampling, seed=seed))
            self._scheduler.add(sequence)

    def _retire(self, sequence: int) -> None:
        self._scheduler.remove(self._tasks.pop(sequence).sequence)

    def _chunk(self, piece: Slice) -> Chunk:
        sequence, start, end, logit_rows = piece.sequence, piece.start, piece.end, piece.logit_rows
        task = self._tasks[sequence.id]
        prompt_length = len(task.job.tokens)
        banned = tuple(task.job.stop_tokens) if len(sequence.tokens) - prompt_length < task.job.min_tokens else ()
        return Chunk(
            sequence.id,
            sequence.tokens,
            prompt_length,
            start,
            end,
            logit_rows,
            sequence.blocks,
            task.sampling,
            banned,
        )

    def _absorb(self, piece: Slice, draws: list[Draw]) -> Output | None:
        sequence = piece.sequence
        task = self._tasks[sequence.id]
        if task.started and not draws:
            return None
        job, output = task.job, Output(sequence.id, draws, cached=None if task.started else sequence.cached)
        task.started = True
        if draws and min(draws)[0] < 0:
            output.draws, output.finish = [], "error"
        elif piece.end == len(sequence.tokens) and job.max_tokens == 0:
            output.draws, output.finish = draws[:-1], "length"
        elif piece.end == len(sequence.tokens):
            sequence.tokens.append(token := draws[-1][0])
            if token in job.stop_tokens:
                output.finish = "stop"
            elif len(sequence.tokens) - len(job.tokens) == job.max_tokens:
                output.finish = "length"
        if output.finish:
            self._retire(sequence.id)
        return output
