"""Which requests run and which wait: admission and preemption."""

from collections.abc import Iterable

from tokenmill.kv.manager import KVCacheManager, Span
from tokenmill.scheduler.budget import StepBudget
from tokenmill.scheduler.output import SchedulerOutput
from tokenmill.scheduler.policy import SchedulingPolicy
from tokenmill.scheduler.queue import WaitingQueue
from tokenmill.scheduler.request import PriorityClass, Request
from tokenmill.scheduler.targets import LatencyTargets
from tokenmill.sizing.cost import Work

# Decodes may fill this share of the ITL target. The rest is for their growth, and for prefills.
_DECODE_SHARE = 0.85


def decode_work(requests: list[Request], num_microbatches: int) -> Work:
    """One microbatch of the steps that give each interactive request a token."""
    microbatch = requests[::num_microbatches]
    lengths = [request.num_tokens for request in microbatch if not request.is_batch and not request.is_finishing]
    return Work(tokens=len(lengths), logit_rows=len(lengths), kv_reads=sum(lengths), pairs=sum(lengths))


class Admission:
    def __init__(self, kv: KVCacheManager, policy: SchedulingPolicy, targets: LatencyTargets) -> None:
        self.waiting = WaitingQueue()
        self.running: list[Request] = []
        self.released_ids: list[int] = []
        """Requests whose slots the runner has yet to be told to free."""
        self._kv = kv
        self._policy = policy
        self._targets = targets
        self._made_room_for: Request | None = None

    def next_waiting(self) -> Request | None:
        return self._made_room_for or min(self.waiting.heads(), key=self._policy.sort_key, default=None)

    def can_admit(self, request: Request, budget: StepBudget) -> bool:
        if not self._can_join(request, self.running, budget):
            return False
        return self._kv.fits(request.kv, self._kv.find_hit(request.kv, request.next_logit_position))

    def admit(self, request: Request, output: SchedulerOutput) -> None:
        self._stop_waiting(request)
        hit = self._kv.find_hit(request.kv, request.next_logit_position)
        self._kv.admit(request.kv, hit, request.next_logit_position)
        self.running.append(request)
        request.sheddable = False
        output.record().admitted.append(request.id)
        if not request.peak_computed_tokens:
            num_matched_tokens = self._kv.num_tokens_but_for_snapshot(request.kv, request.next_logit_position)
            if num_matched_tokens > hit.num_tokens:
                output.record().matched.append((request.id, num_matched_tokens))

    def allocate_or_preempt(self, request: Request, output: SchedulerOutput) -> None:
        """Gives a running request blocks for its newest token. The one that is preempted for that may be itself."""
        while request.is_running and not self._kv.allocate(request.kv, request.num_tokens):
            self.preempt(self._policy.preemption_order(self.running)[0], output)

    def make_room(self, output: SchedulerOutput) -> None:
        """Preempts for the next waiting request, or else for the least served caller's, if that lets it in."""
        self._made_room_for = None
        first = self.next_waiting()
        if first is None or self.can_admit(first, output.budget) or self._preempt_for(first, output):
            return
        peers = [head for head in self.waiting.heads() if head.is_batch == first.is_batch]
        least_served = self._policy.least_served(peers, self.running)
        if least_served.caller != first.caller:
            self._preempt_for(least_served, output)

    def preempt(self, request: Request, output: SchedulerOutput, scheduled: Iterable[Span] = ()) -> None:
        """It is recomputed later. What its steps in flight sample still counts."""
        request.peak_computed_tokens = max(request.peak_computed_tokens, request.num_computed_tokens)
        self.remove(request, scheduled)
        self.waiting.add(request)
        output.record().preempted.append(request.id)

    def remove(self, request: Request, scheduled: Iterable[Span] = ()) -> None:
        """While a step is being filled, `scheduled` is what it has so far."""
        if request.is_running:
            self.running.remove(request)
            self._kv.free(request.kv, scheduled)
        else:
            self._stop_waiting(request)
        if request.num_sent_tokens:
            request.num_sent_tokens = 0
            self.released_ids.append(request.id)

    def set_priority_class(self, request: Request, priority_class: PriorityClass) -> None:
        if request.is_running:
            request.priority_class = priority_class
        else:
            self.waiting.remove(request)
            request.priority_class = priority_class
            self.waiting.add(request)

    def _preempt_for(self, newcomer: Request, output: SchedulerOutput) -> bool:
        """Preempts no one unless that is enough."""
        victims = self._policy.victims(newcomer, self.running)
        if not victims:
            return False
        victim_ids = {victim.id for victim in victims}
        spared = [request for request in self.running if request.id not in victim_ids]
        hit = self._kv.find_hit(newcomer.kv, newcomer.next_logit_position)
        if not self._kv.fits_beside(newcomer.kv, hit, (request.kv for request in spared)):
            return False
        if not self._can_join(newcomer, spared, output.budget):
            return False
        while victims and not self.can_admit(newcomer, output.budget):
            self.preempt(victims.pop(0), output)
        self._made_room_for = newcomer
        return True

    def _can_join(self, request: Request, others: list[Request], budget: StepBudget) -> bool:
        """Whether there may be one more running request, blocks aside."""
        if len(others) >= budget.limits.max_seqs:
            return False
        if self._targets.itl_seconds is None or request.is_batch:
            return True
        work = decode_work([*others, request], budget.limits.num_microbatches)
        return work.tokens == 1 or budget.cost.step(work) <= _DECODE_SHARE * self._targets.planned_itl(budget.cost)

    def _stop_waiting(self, request: Request) -> None:
        self.waiting.remove(request)
        if request is self._made_room_for:
            self._made_room_for = None
