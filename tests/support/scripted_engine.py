"""The real step loop and chooser on a fake clock, over a model that says what it is told to."""

import itertools
from collections import Counter
from dataclasses import dataclass, field

from support.fake_engine import LIMITS, FakeRunner, true_seconds
from tokenmill.backends.step import Sampling
from tokenmill.ipc.messages import EngineRequest
from tokenmill.sizing.cost import Work
from tokenmill.worker.runner import RunnerOutput


@dataclass
class Outcome:
    token_ids: list = field(default_factory=list)
    num_steps: int = 0
    drafted: Counter = field(default_factory=Counter)
    accepted: Counter = field(default_factory=Counter)
    """Both by source."""


class ScriptedEngine(FakeRunner):
    def __init__(self, **options):
        super().__init__(LIMITS, true_seconds, **options)
        self._texts = {}
        self._outcomes = {}
        self._ids = itertools.count()

    def collect(self):
        work = Work()
        for chunk in self.step:
            work.add(chunk.start, chunk.end, chunk.logit_rows)
        self.now += true_seconds(work)
        sampled = [(self._texts[chunk.request_id][at], 0.0, []) for chunk in self.step for at in chunk.positions]
        return RunnerOutput(sampled, true_seconds(work))

    def send(self, prompt, reply, **fields):
        request_id = next(self._ids)
        self._texts[request_id] = [*prompt, *reply]
        self._outcomes[request_id] = Outcome()
        self.core.take(EngineRequest(request_id, list(prompt), Sampling(), [0], len(reply), **fields))
        return self._outcomes[request_id]

    def run(self):
        while self.core.busy:
            for output in self.core.step().outputs:
                outcome = self._outcomes[output.request_id]
                outcome.token_ids += [token_id for token_id, _, _ in output.sampled]
                outcome.num_steps += 1
                outcome.drafted.update(output.draft_sources)
                outcome.accepted.update(output.draft_sources[: len(output.sampled) - 1])

    def ask(self, prompt, reply, **fields):
        outcome = self.send(prompt, reply, **fields)
        self.run()
        assert outcome.token_ids == list(reply)
        return outcome
