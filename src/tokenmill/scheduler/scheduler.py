"""Continuous batching with one kind of step: each sequence computes some of the tokens that it owes."""

import bisect
from dataclasses import dataclass
from operator import attrgetter

from tokenmill.scheduler.blocks import BlockPool
from tokenmill.scheduler.sequence import Sequence
from tokenmill.sizing.limits import BLOCK_SIZE, Limits, blocks_for

# One level of priority counts as arriving this many steps earlier, so even the lowest is served in the end.
STEPS_PER_PRIORITY = 2000

_rank = attrgetter("rank")


@dataclass(slots=True)
class Slice:
    sequence: Sequence
    start: int
    end: int
    logit_rows: int


class Scheduler:
    """The caller runs each step that it gets, and appends the tokens drawn, before any other call."""

    def __init__(self, limits: Limits, steps_per_priority: int = STEPS_PER_PRIORITY) -> None:
        self.limits = limits
        self.pool = BlockPool(limits.blocks)
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []
        self.preempted: list[int] = []
        """The sequences that gave up their blocks for the last step."""
        self._steps_per_priority = steps_per_priority
        self._steps = 0
        self._arrivals = 0
        self._tokens_left = 0
        self._logit_rows_left = 0

    def add(self, sequence: Sequence) -> None:
        self._arrivals += 1
        sequence.rank = (self._steps + sequence.priority * self._steps_per_priority, self._arrivals)
        bisect.insort(self.waiting, sequence, key=_rank)

    def remove(self, sequence: Sequence) -> None:
        queue = self.running if sequence.blocks else self.waiting
        del queue[bisect.bisect_left(queue, sequence.rank, key=_rank)]
        self.pool.release(reversed(sequence.blocks))
        sequence.blocks = []

    def schedule(self) -> list[Slice]:
        self._steps += 1
        self.preempted = []
        self._tokens_left, self._logit_rows_left = self.limits.max_step_tokens, self.limits.max_logit_rows
        # All preemption comes first, so that nothing is taken from a sequence once it is in the step.
        self._grow_running()
        self._make_way()

        # Streams go before prompts, so a long prompt delays each of them by one step at most.
        step, prefilling = [], []
        for sequence in self.running:
            if sequence.owed > 1:
                prefilling.append(sequence)
            else:
                step.append(self._take(sequence))
        if not prefilling and not self.waiting:
            return step

        admitting = True
        while self._has_budget():
            if admitting and self.waiting and not (prefilling and prefilling[0].rank < self.waiting[0].rank):
                # Nothing overtakes a sequence that does not fit, or it might never run.
                sequence = self.waiting[0]
                if admitting := self._admit(sequence):
                    step.append(self._take(sequence))
            elif prefilling:
                step.append(self._take(prefilling.pop(0)))
            else:
                break
        return step

    def _has_budget(self) -> bool:
        return self._tokens_left > 0 and self._logit_rows_left > 0

    def _take(self, sequence: Sequence) -> Slice:
        start = sequence.computed
        end = min(len(sequence.tokens), start + self._tokens_left, sequence.next_logits + self._logit_rows_left)
        logit_rows = max(0, end - sequence.next_logits)
        self._tokens_left -= end - start
        self._logit_rows_left -= logit_rows
        sequence.computed = end
        sequence.next_logits += logit_rows
        # Published before they are computed: a step stores all its KV before it attends, so a sequence
        # admitted later in this very step can share them, and a common prefix is computed once.
        if end // BLOCK_SIZE > start // BLOCK_SIZE and sequence.root_key is not None:
            for index in range(start // BLOCK_SIZE, end // BLOCK_SIZE):
                self.pool.publish(sequence.blocks[index], sequence.key(index))
        return Slice(sequence, start, end, logit_rows)

    def _grow_running(self) -> None:
        """Gives each sequence room for its newest token, at the cost of the last in rank if need be."""
        for sequence in list(self.running):
            while sequence.blocks and len(sequence.blocks) * BLOCK_SIZE < len(sequence.tokens):
                if self.pool.free:
                    sequence.blocks.append(self.pool.allocate())
                else:
                    self._preempt(self.running[-1])

    def _make_way(self) -> None:
        """Preempts less urgent sequences for the first one waiting, if that would let it in."""
        if not self.waiting:
            return
        first = self.waiting[0]
        victims = [s for s in self.running if s.rank > first.rank and s.priority > first.priority]
        if not victims:
            return
        cached = self._cached_blocks(first)
        spared = set(self.running).difference(victims)
        kept = {block for sequence in spared for block in sequence.blocks}
        if len(kept) + blocks_for(len(first.tokens)) - len(kept.intersection(cached)) > self.pool.size:
            return
        while not self._fits(first, cached):
            self._preempt(victims.pop())

    def _preempt(self, sequence: Sequence) -> None:
        self.remove(sequence)
        sequence.computed = 0
        self.preempted.append(sequence.id)
        bisect.insort(self.waiting, sequence, key=_rank)

    def _cached_blocks(self, sequence: Sequence) -> list[int]:
        blocks: list[int] = []
        # Stop short of any position whose logits are wanted: it must run to produce them.
        for index in range(0 if sequence.root_key is None else sequence.next_logits // BLOCK_SIZE):
            block = self.pool.find(sequence.key(index))
            if block is None:
                break
            blocks.append(block)
        return blocks

    def _fits(self, sequence: Sequence, cached: list[int]) -> bool:
        needed = blocks_for(len(sequence.tokens)) - sum(self.pool.holders(block) > 0 for block in cached)
        return len(self.running) < self.limits.max_seqs and needed <= self.pool.free

    def _admit(self, sequence: Sequence) -> bool:
        """Takes blocks for all known tokens at once, so a prompt is never started only to be dropped."""
        if len(self.running) >= self.limits.max_seqs:
            return False
        cached = self._cached_blocks(sequence)
        if not self._fits(sequence, cached):
            return False
        for block in cached:
            self.pool.share(block)
        fresh = [self.pool.allocate() for _ in range(blocks_for(len(sequence.tokens)) - len(cached))]
        sequence.blocks = cached + fresh
        sequence.computed = len(cached) * BLOCK_SIZE
        if sequence.cached is None:
            sequence.cached = sequence.computed
        self.waiting.remove(sequence)
        bisect.insort(self.running, sequence, key=_rank)
        return True
