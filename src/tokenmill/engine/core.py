"""The step loop: schedule, draft, run, append what was drawn, and retire what has finished."""

import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import msgspec

from tokenmill.backends.step import Chunk, Draw, Sampling
from tokenmill.engine.guides import Compiling
from tokenmill.engine.messages import Command, Job, Load, Output, Report, Spec
from tokenmill.engine.runner import Runner
from tokenmill.engine.speculation.drafts import Spare, Stream
from tokenmill.engine.speculation.ngram import NgramDrafter
from tokenmill.errors import EngineError
from tokenmill.scheduler.blocks import Outlook, root_key
from tokenmill.scheduler.plan import Events, Plan, Slice
from tokenmill.scheduler.scheduler import Scheduler
from tokenmill.scheduler.sequence import Rank, Sequence
from tokenmill.scheduler.targets import TIGHTEST_GAP
from tokenmill.sizing.cost_fit import CostFit
from tokenmill.text.grammar.guide import Guide
from tokenmill.text.grammar.vocabulary import Vocabulary

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Task:
    job: Job
    sequence: Sequence
    sampling: Sampling
    guide: Guide | None


class Core:
    def __init__(
        self,
        spec: Spec,
        runner: Runner,
        clock: Callable[[], float] = time.monotonic,
        vocabulary: Vocabulary | None = None,
    ) -> None:
        self._spec = spec
        self._runner = runner
        self._clock = clock
        self._fit = CostFit(runner.probes)
        self._scheduler = Scheduler(spec.limits, spec.targets, runner.cold)
        self._drafter = runner.drafter() or (NgramDrafter() if spec.ngram else None)
        self._tasks: dict[int, _Task] = {}
        self._compiling = Compiling(vocabulary or (Vocabulary(spec.lexicon) if spec.lexicon else None))
        self._commands = 0
        if spec.targets.gap and spec.targets.gap < (tightest := TIGHTEST_GAP * self._fit.cost.lone_step):
            log.warning(
                "--target-itl-ms is %g, but one token takes %.0f ms here, so steps will aim for about %.0f ms.",
                *(1000 * seconds for seconds in (spec.targets.gap, self._fit.cost.lone_step, tightest)),
            )

    @property
    def busy(self) -> bool:
        return bool(self._tasks or self._compiling.sequences)

    def take(self, command: Command) -> None:
        self._commands += 1
        if isinstance(command, Job):
            if command.rules:
                self._compiling.add(command)
            else:
                self._add(command, dict.fromkeys(command.sequences))
            return
        self._compiling.abort(command.sequences)
        # A sequence may have finished while its abort was on the way.
        for sequence in self._tasks.keys() & command.sequences:
            self._retire(sequence)

    def step(self) -> Report:
        if self._compiling.sequences:
            for job, guides in self._compiling.take(wait=not self._tasks):
                self._add(job, guides)
        started = self._clock()
        plan = self._scheduler.schedule(started, self._fit.cost)
        if plan.events:
            self._note(plan.events)
        outputs, undrafted, computing = [], plan.work.tokens, 0.0
        if plan.slices:
            chunks = [self._chunk(piece) for piece in plan.slices]
            drafting = self._clock()
            if self._drafter and plan.quiet:
                self._draft(plan, chunks)
            submitted, row = self._clock(), 0
            self._runner.submit(chunks)
            draws = self._runner.collect()
            computing = (collected := self._clock()) - drafting
            self._fit.observe(plan.work, collected - submitted)
            for chunk in chunks:
                if chunk.logit_rows:
                    outputs.append(self._absorb(chunk, draws[row : (row := row + chunk.logit_rows)]))
        seats = self._scheduler.seats
        load = Load(
            len(seats.running), seats.waiting.count + len(self._compiling.sequences), self._scheduler.cache.pool.used
        )
        if load.blocks and not self._tasks:
            raise EngineError(f"{load.blocks} KV blocks are held by no request")
        tokens = plan.work.tokens
        sizes = tokens, len(plan.slices), tokens - undrafted
        times = started, self._clock(), computing
        return Report(*times, self._commands, *sizes, plan.prompt_share, plan.events, load, outputs)

    def _add(self, job: Job, guides: Mapping[int, Guide | None]) -> None:
        spec = self._spec
        key = root_key(spec.fingerprint + self._runner.identity, job.owner, job.cache_salt)
        for number, guide in guides.items():
            if (choice := number - job.first_sequence) in job.ended:
                continue
            tokens = job.tokens + job.said.get(choice, [])
            sequence = Sequence(
                number,
                tokens,
                key if spec.prefix_caching else None,
                job.priority,
                next_logits=len(tokens) - 1 if job.sampling.prompt_logprobs is None else 0,
                arrived=job.arrived,
                caller=job.caller,
                rank=Rank.BATCH if job.outlook is Outlook.BATCH else Rank.ON_TIME,
                outlook=job.outlook,
                sheddable=job.leads and not choice and not job.said,
            )
            sampling = msgspec.structs.replace(job.sampling, seed=job.seeds[choice])
            self._tasks[number] = _Task(job, sequence, sampling, guide)
            self._scheduler.add(sequence, self._fit.cost)

    def _note(self, events: Events) -> None:
        for sequence, _ in events.shed:
            del self._tasks[sequence]
        if self._drafter:
            for sequence in events.preempted:
                self._drafter.forget(sequence)

    def _retire(self, sequence: int) -> None:
        self._scheduler.remove(self._tasks.pop(sequence).sequence)
        if self._drafter:
            self._drafter.forget(sequence)

    def _chunk(self, piece: Slice) -> Chunk:
        sequence, start, end, logit_rows = piece.sequence, piece.start, piece.end, piece.logit_rows
        task = self._tasks[sequence.id]
        prompt_length = len(task.job.tokens)
        banned = tuple(task.job.stop_tokens) if len(sequence.tokens) - prompt_length < task.job.min_tokens else ()
        chunk = Chunk(
            sequence.id, sequence.tokens, prompt_length, start, end, logit_rows, sequence.blocks, task.sampling, banned
        )
        if task.guide and end == len(sequence.tokens):
            task.guide.begin()
            chunk.masks = task.guide.masks
        return chunk

    def _draft(self, plan: Plan, chunks: list[Chunk]) -> None:
        assert self._drafter is not None
        spare, streams = Spare(plan, self._scheduler.reserve), []
        if not spare.seconds or spare.bar(0) >= 1:
            return
        for chunk in chunks:
            task = self._tasks[chunk.sequence]
            # All rows of a chunk share its banned tokens, so drafts stop short of where the ban lifts.
            last = chunk.prompt_length + (task.job.min_tokens if chunk.banned else task.job.max_tokens)
            room = last - chunk.end - 1
            streams.append(Stream(task.sequence, task.sampling, chunk.prompt_length, room, [], task.guide))
        self._drafter.propose(streams, spare)
        for chunk, stream in zip(chunks, streams, strict=True):
            if stream.drafts:
                chunk.tokens, chunk.drafted = chunk.tokens + stream.drafts, len(stream.drafts)
                chunk.end += chunk.drafted
                chunk.logit_rows += chunk.drafted

    def _absorb(self, chunk: Chunk, draws: list[Draw]) -> Output:
        task = self._tasks[chunk.sequence]
        job, sequence, new = task.job, task.sequence, 1
        if chunk.drafted:
            for draft in chunk.tokens[-chunk.drafted :]:
                if draws[new - 1][0] != draft or draft in job.stop_tokens:
                    break
                new += 1
            draws = draws[:new]
        complete = chunk.end == len(chunk.tokens)
        if task.guide and complete and min(draws)[0] >= 0:
            stand = task.guide.accept([token for token, _, _ in draws[-new:]])
            draws, new = draws[: len(draws) - new + stand], stand
        output = Output(sequence.id, draws, chunk.drafted)
        if min(draws)[0] < 0 or (task.guide and task.guide.fault):
            output.draws, output.finish, output.fault = [], "error", task.guide.fault if task.guide else ""
        elif complete and job.max_tokens == 0:
            output.draws, output.finish = draws[:-1], "length"
        elif complete:
            self._scheduler.advance(sequence, [token for token, _, _ in draws[-new:]])
            output.finish = job.finish(sequence.tokens[-1], len(sequence.tokens) - len(job.tokens))
        if output.finish:
            self._retire(sequence.id)
        return output
