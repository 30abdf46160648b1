"""Takes requests from the frontend to the scheduler, by way of grammar compilation and KV transfer."""

import math
from collections.abc import Mapping

import msgspec

from tokenmill.engine.grammar_compiler import GrammarCompiler
from tokenmill.ipc.messages import EngineRequest
from tokenmill.kv.block_pool import EvictionPriority
from tokenmill.kv.request_cache import RequestCache, extras_by_block, root_key
from tokenmill.kv.transfer.consumer import KVConsumer, Pull, QueueState
from tokenmill.scheduler.request import PriorityClass, Request
from tokenmill.scheduler.scheduler import Scheduler
from tokenmill.sizing.cost_fit import CostFit
from tokenmill.telemetry.timeline import Transfer
from tokenmill.text.grammar.matcher import GrammarMatcher
from tokenmill.text.grammar.vocabulary import GrammarVocabulary
from tokenmill.worker.config import EngineConfig
from tokenmill.worker.runner import Runner

_Choices = Mapping[int, GrammarMatcher | None]
"""The request ids that are still wanted, each with its matcher."""


class Intake:
    def __init__(
        self,
        config: EngineConfig,
        scheduler: Scheduler,
        runner: Runner,
        cost_fit: CostFit,
        vocabulary: GrammarVocabulary | None,
    ) -> None:
        self.is_preparing = False
        """Whether a grammar or a transfer may be unfinished, so that `poll` must be called."""
        self._scheduler = scheduler
        self._cost_fit = cost_fit
        self._fingerprint = config.fingerprint + runner.identity
        self._prefix_caching = config.prefix_caching
        self._grammars = GrammarCompiler(vocabulary)
        self._consumer: KVConsumer[tuple[EngineRequest, _Choices]] | None = None
        if config.role and config.role.name == "decode":
            self._consumer = KVConsumer(config.role, scheduler.kv, runner.memory)

    @property
    def num_requests(self) -> int:
        """Those that have yet to reach the scheduler."""
        num_pulling = self._consumer.num_waiting if self._consumer else 0
        return len(self._grammars.request_ids) + num_pulling

    def add(self, request: EngineRequest) -> None:
        if request.rules:
            self._grammars.add(request)
            self.is_preparing = True
        else:
            self._pull_or_schedule(request, dict.fromkeys(request.request_ids))

    def abort(self, request_ids: list[int]) -> None:
        self._grammars.abort(request_ids)
        if self._consumer:
            self._consumer.abort(request_ids)

    def poll(self, is_idle: bool) -> list[Transfer]:
        """Passes on the requests whose grammars are compiled, or whose KV has arrived. An idle engine waits briefly."""
        if self._grammars.request_ids:
            for request, matchers in self._grammars.take_ready(wait=not self._scheduler.requests):
                self._pull_or_schedule(request, matchers)

        transfers = []
        if self._consumer and self._consumer.open:
            for pull, transfer in self._consumer.take(self._queue_state(), wait=is_idle):
                request, choices = pull.payload
                self._schedule(request, {each: choices[each] for each in choices if each in pull.request_ids})
                transfers.append(transfer)
        self.is_preparing = bool(self._grammars.request_ids or (self._consumer and self._consumer.open))
        return transfers

    def _pull_or_schedule(self, request: EngineRequest, choices: _Choices) -> None:
        finished_ids = {request.first_request_id + choice for choice in request.finished_choices}
        choices = {each: choices[each] for each in choices if each not in finished_ids}
        if not (request.kv_source and self._consumer):
            self._schedule(request, choices)
            return

        # Every choice has its first token, so all of the prompt's full blocks can be skipped.
        num_prompt_tokens = len(request.prompt_token_ids)
        prompt = self._cache_of(request, request.first_request_id, request.prompt_token_ids)
        pull: Pull[tuple[EngineRequest, _Choices]] = Pull(
            payload=(request, choices),
            first_request_id=request.first_request_id,
            request_ids=set(choices),
            source=request.kv_source,
            order=(request.priority, request.arrival_time),
            keys=self._scheduler.kv.keys_to_skip(prompt, num_prompt_tokens),
            num_prompt_tokens=num_prompt_tokens,
        )
        self._consumer.add(pull)
        self.is_preparing = True

    def _schedule(self, request: EngineRequest, choices: _Choices) -> None:
        is_batch = request.eviction_priority is EvictionPriority.BATCH
        for request_id, matcher in choices.items():
            choice = request_id - request.first_request_id
            resumed_token_ids = request.resumed_token_ids.get(choice, [])
            scheduled = Request(
                id=request_id,
                kv=self._cache_of(request, request_id, request.prompt_token_ids + resumed_token_ids),
                max_tokens=request.max_tokens,
                min_tokens=request.min_tokens,
                num_resumed_tokens=len(resumed_token_ids),
                stop_token_ids=request.stop_token_ids,
                sampling=msgspec.structs.replace(request.sampling, seed=request.seeds[choice]),
                tiles=request.tiles,
                grammar=matcher,
                history_key=self._history_key(request),
                caller=request.caller,
                priority=request.priority,
                priority_class=PriorityClass.BATCH if is_batch else PriorityClass.ON_TIME,
                sheddable=request.is_first_prompt and choice == 0 and not request.resumed_token_ids,
                arrival_time=request.arrival_time,
            )
            self._scheduler.add_request(scheduled, self._cost_fit.cost)

    def _cache_of(self, request: EngineRequest, request_id: int, token_ids: list[int]) -> RequestCache:
        return RequestCache(
            request_id=request_id,
            token_ids=token_ids,
            root_key=root_key(self._fingerprint, request.owner, request.cache_salt) if self._prefix_caching else None,
            eviction_priority=request.eviction_priority,
            message_boundaries=request.message_boundaries,
            ends_with_query=request.ends_with_query,
            extras=extras_by_block((tile.start, tile.digest) for tile in request.tiles),
        )

    def _history_key(self, request: EngineRequest) -> bytes | None:
        """Prefix caching is turned off to keep requests apart, so they then have no history either."""
        if not self._prefix_caching:
            return None
        return root_key(request.gateway_caller, request.owner, request.cache_salt)

    def _queue_state(self) -> QueueState:
        scheduler = self._scheduler
        num_interactive = sum(not request.is_batch for request in scheduler.running)
        return QueueState(
            num_free_seats=scheduler.limits.max_seqs - num_interactive,
            first_waiting=min(map(_queue_order, scheduler.waiting), default=(math.inf, 0)),
            last_running=max(map(_queue_order, scheduler.running), default=(-math.inf, 0)),
        )


def _queue_order(request: Request) -> tuple[float, float]:
    if request.is_batch:
        return math.inf, 0
    return request.priority, request.arrival_time
