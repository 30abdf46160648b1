"""Takes a request from replica to replica until one has answered it, or no more may be tried."""

import asyncio
import random
import time
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from tokenmill.errors import InvalidRequestError, UnavailableError
from tokenmill.gateway.call import GatewayCall
from tokenmill.gateway.identity.caller import ANONYMOUS
from tokenmill.gateway.parsed_request import PATHS, RequestKind
from tokenmill.gateway.quota.meter import UsageMeter
from tokenmill.gateway.relay.attempt import Attempt
from tokenmill.gateway.relay.downstream import Downstream
from tokenmill.gateway.relay.faults import AttemptError, fitting_max_tokens
from tokenmill.gateway.relay.prefill import hand_off
from tokenmill.gateway.relay.stream_relay import ByteRelay, StreamRelay
from tokenmill.gateway.relay.upstream import UpstreamRequest, apis_for, rewrite_for
from tokenmill.gateway.routing.affinity import PrefixHashes
from tokenmill.gateway.routing.balancer import ReplicaAssignment, choose_replica
from tokenmill.gateway.routing.pool import ReplicaPool
from tokenmill.gateway.routing.replica import Replica
from tokenmill.gateway.routing.table import Route
from tokenmill.net.incoming import TRUNCATED_HEADER
from tokenmill.protocol import resumption
from tokenmill.protocol.errors import describe

if TYPE_CHECKING:
    from tokenmill.gateway.app_state import AppState

Candidate = tuple[Route, ReplicaPool]

_BACKOFF_SECONDS = 0.1
_COOLDOWN_SECONDS = 1
_MAX_COOLDOWN_SECONDS = 10
_MIN_QUEUE_SPAN_SECONDS = 0.001
_NO_ROUTE_STATUSES = (404, 405, 501)

# A replica's rank for a request is the sum of those that apply, and lower is better.
_RANK_TRIED = 1
# One that is ejected may still be tried, since a health check may have been wrong.
_RANK_EJECTED = 2
_RANK_IMPOSSIBLE = 4


class Failover:
    def __init__(self, state: "AppState", call: GatewayCall, route: Route, downstream: Downstream | None) -> None:
        self._state = state
        self._call = call
        self._route = route
        self._downstream = downstream
        self._settings = state.settings
        self._isolates_tenants = call.caller is not ANONYMOUS and not self._settings.identity.share_cache
        self._body_bytes = call.held_bytes
        self._prefix_hashes: PrefixHashes | None = None
        self._relay: StreamRelay | None = None
        self._error: AttemptError | None = None
        self._tried: set[Replica] = set()
        self._excluded: set[Replica] = set()
        """Those that cannot take this request, however often they are asked."""
        self._stream_origin: Candidate | None = None
        """Where a stream that has to be continued began."""
        self._policy_allows = {route.name: True}
        """By model."""
        self._num_mismatches = 0
        self._counted_deployments: set[str] = set()
        self._held_seconds = 0.0
        """Spent waiting for a pool to have any healthy replica."""
        self._known_apis: dict[Replica, list[RequestKind]] = {}
        """Each replica's are needed several times for one placement."""

    async def run(self) -> bytes:
        """The reply, or a stream's last events. Raises AttemptError."""
        self._state.budget.earn(self._settings.retry_budget)
        # Even if another answers this time, the request is what wakes them.
        for pool in self._route.weights:
            if not pool.replicas:
                self._count_arrival(pool)
        while True:
            placement = await self._place()
            if not placement:
                break
            candidate, assignment = placement
            route, _ = candidate
            try:
                if self._error and not self._may_retry(route, assignment.replica, self._error):
                    break
                return await self._attempt(candidate, assignment)
            except AttemptError as error:
                self._record_failure(route, assignment.replica, error)
                if not self._prepare_retry(candidate, error):
                    break
            finally:
                assignment.release()
        raise self._last_error()

    def _has_sent_events(self) -> bool:
        return self._downstream is not None and self._downstream.has_events

    def _get_prefix_hashes(self) -> PrefixHashes:
        if not self._prefix_hashes:
            call = self._call
            tenant = call.caller.salt if self._isolates_tenants else ""
            self._prefix_hashes = PrefixHashes(call.parsed.fields, f"{self._route.name} {tenant} {call.parsed.salt}")
        return self._prefix_hashes

    def _count_arrival(self, pool: ReplicaPool) -> None:
        if pool.deployment not in self._counted_deployments:
            self._counted_deployments.add(pool.deployment)
            self._state.table.arrivals[pool.deployment] += 1

    def _apis(self, replica: Replica) -> list[RequestKind]:
        apis = self._known_apis.get(replica)
        if apis is None:
            apis = apis_for(self._call.parsed.kind, replica, self._isolates_tenants)
            self._known_apis[replica] = apis
        return apis

    def _rank(self, replica: Replica) -> int:
        if replica in self._excluded or replica.is_silent or not self._apis(replica):
            return _RANK_IMPOSSIBLE
        rank = 0
        if replica in self._tried:
            rank += _RANK_TRIED
        if not replica.is_healthy:
            rank += _RANK_EJECTED
        return rank

    def _candidates(self) -> list[Candidate]:
        """In the order to try them, as the config is now."""
        if self._stream_origin:
            return [self._stream_origin]
        call = self._call
        requested = self._state.table.routes.get(self._route.name, self._route)
        # The last attempt is kept for a fallback, or a service with many failing replicas would never reach it.
        if call.num_attempts and call.num_attempts == self._settings.retries:
            routes = (*requested.fallbacks, requested)
        else:
            routes = (requested, *requested.fallbacks)
        candidates = []
        for route in routes:
            if call.caller.may_use(route.name) and self._policy_allows.get(route.name, True):
                for pool in route.pools(self._get_prefix_hashes):
                    candidates.append((route, pool))
        return candidates

    async def _place(self) -> tuple[Candidate, ReplicaAssignment] | None:
        """Finds the best replica that may be tried, and waits until it has room."""
        full_pools: set[ReplicaPool] = set()
        while True:
            candidates = [candidate for candidate in self._candidates() if candidate[1] not in full_pools]
            if not candidates:
                return None
            self._known_apis.clear()
            ranks = [min(map(self._rank, pool.replicas), default=_RANK_IMPOSSIBLE) for _, pool in candidates]
            best_rank = min(ranks)
            if best_rank >= _RANK_TRIED + _RANK_EJECTED and await self._hold(candidates):
                continue
            if best_rank == _RANK_IMPOSSIBLE or (best_rank and full_pools):
                return None

            candidate = candidates[ranks.index(best_rank)]
            route, pool = candidate
            if route.name not in self._policy_allows:
                self._policy_allows[route.name] = await self._may_fall_back(route)
                continue
            if best_rank & _RANK_TRIED:
                await asyncio.sleep(_BACKOFF_SECONDS * self._call.num_attempts * random.uniform(0.5, 1.5))
            try:
                assignment = await self._acquire(pool, best_rank)
                if assignment:
                    return candidate, assignment
            except UnavailableError as error:
                self._error = self._error or AttemptError("busy", describe(error))
                full_pools.add(pool)

    def _is_worth_waiting_for(self, pool: ReplicaPool) -> bool:
        if not pool.hold or self._held_seconds >= pool.hold:
            return False
        # A stream that has begun can go on only in its own pool, which a new config may have dropped.
        return pool in self._state.table.pools.values() and not any(replica.is_healthy for replica in pool.replicas)

    async def _hold(self, candidates: list[Candidate]) -> bool:
        """Returns whether it has waited for a replica, which one of the pools may soon have."""
        table = self._state.table
        queue_size = self._settings.queue.size
        pool = next((pool for _, pool in candidates if self._is_worth_waiting_for(pool)), None)
        if not pool or self._state.open_requests.is_draining:
            return False
        if not self._held_seconds and table.held[pool.deployment] >= queue_size:
            full = UnavailableError(f"The queue is full, at {queue_size:,} requests.", "queue_full")
            self._error = self._error or AttemptError("busy", describe(full))
            return False
        began = time.monotonic()
        self._count_arrival(pool)
        try:
            await table.hold(pool.deployment)
        finally:
            waited = time.monotonic() - began
            self._held_seconds += waited
            self._call.queue_seconds += waited
        return True

    async def _may_fall_back(self, route: Route) -> bool:
        try:
            if self._state.policy:
                await self._state.policy.check(self._call, route.name)
        except (InvalidRequestError, UnavailableError):
            return False
        return True

    async def _acquire(self, pool: ReplicaPool, max_rank: int) -> ReplicaAssignment | None:
        call = self._call

        def fits(replica: Replica) -> bool:
            return self._rank(replica) <= max_rank

        def assign(replicas: list[Replica]) -> ReplicaAssignment:
            prefix_hashes = None
            if (len(pool.replicas) > 1 or pool.prefill) and call.parsed.generates:
                prefix_hashes = self._get_prefix_hashes()
            return choose_replica(replicas, prefix_hashes, call.parsed.stream)

        began = time.monotonic()
        self._count_arrival(pool)
        try:
            waited = call.queue_seconds - self._held_seconds
            return await pool.acquire(fits, assign, call.priority, call.arrived, self._settings.queue, waited)
        finally:
            ended = time.monotonic()
            call.queue_seconds += ended - began
            if self._state.spans and ended - began > _MIN_QUEUE_SPAN_SECONDS:
                self._state.spans.queued(call, began, ended)

    def _may_retry(self, route: Route, replica: Replica, error: AttemptError) -> bool:
        call = self._call
        if not call.num_attempts:
            return True
        # It adds to nobody's overload to move work that was lost, or to turn to another model that is doing well.
        is_other_model = call.served is not None and route is not call.served[0]
        is_free = (error.failure_kind == "lost" or is_other_model) and replica.is_responsive
        if is_free or self._state.budget.spend():
            return True
        self._state.metrics.retries_denied.inc()
        return False

    def _record_failure(self, route: Route, replica: Replica, error: AttemptError) -> None:
        kind = error.failure_kind
        fault = error.fault
        self._state.metrics.attempt_failed(replica, kind)
        # Refusals too: a caller's own mistakes fall on every version alike, but a shorter context does not.
        # A missed deadline is sampled when the request ends.
        if self._state.samples and kind != "mismatched" and fault.code != "deadline_exceeded":
            self._state.samples.failed(replica.deployment)

        if kind in ("lost", "failed"):
            replica.failed(fault.message.partition(": ")[2] or fault.message, error.is_certain)
        elif kind == "busy":
            retry_after = fault.headers.get("Retry-After")
            cooldown = min(int(retry_after or _COOLDOWN_SECONDS), _MAX_COOLDOWN_SECONDS)
            replica.cooldown_until = time.monotonic() + cooldown
            if retry_after:
                self._excluded.add(replica)
        elif kind == "mismatched":
            self._excluded.add(replica)
            self._num_mismatches += 1
        self._tried.add(replica)

        # What a fallback cannot do is of less interest than why it was needed.
        is_secondary = kind == "mismatched" or (kind == "refused" and route is not self._route)
        if not is_secondary or not self._error:
            self._error = replace(error)

    def _prepare_retry(self, candidate: Candidate, error: AttemptError) -> bool:
        """Returns whether there may be one. A stream that has begun can only be resumed, by our own engine."""
        if self._has_sent_events():
            if not self._relay or not self._relay.ticket:
                return False
            self._stream_origin = candidate
            _, pool = candidate
            self._excluded.update(replica for replica in pool.replicas if replica.engine != "tokenmill")
        if error.failure_kind == "refused":
            return False
        return self._call.num_attempts - self._num_mismatches <= self._settings.retries

    def _last_error(self) -> AttemptError:
        # An error is copied wherever it is kept: with its traceback it would be a cycle that holds the body.
        if self._error:
            error = replace(self._error)
        else:
            error = self._no_replica_error()
        # The SDKs would multiply our retries by their own.
        if self._call.num_attempts > 1 and error.fault.status >= 500:
            error.fault = replace(error.fault, headers=error.fault.headers | {"X-Should-Retry": "false"})
        return error

    def _no_replica_error(self) -> AttemptError:
        name = self._route.name
        replicas = self._route.replicas
        if replicas and not any(map(self._apis, replicas)):
            path = PATHS[self._call.parsed.kind]
            reason = f"The backends of {name} have no {path}, and it cannot be translated for them."
            return AttemptError("refused", describe(InvalidRequestError(reason, code="route_not_found")))
        if replicas:
            cause = f"{replicas[0].name}: {replicas[0].fault}"
        else:
            cause = "it has no address"
        if self._held_seconds:
            cause += f", after {self._held_seconds:.0f} s of waiting for one"
        error = UnavailableError(f"{name} has no replica that answers ({cause}).", "no_replica")
        return AttemptError("failed", describe(error))

    async def _attempt(self, candidate: Candidate, assignment: ReplicaAssignment) -> bytes:
        call = self._call
        route, pool = candidate
        replica = assignment.replica
        is_resuming = self._has_sent_events()
        call.num_attempts += 1
        call.served = (route, replica)
        call.headers["X-Tokenmill-Model"] = route.header
        call.headers["X-Tokenmill-Backend"] = replica.name
        if call.num_attempts > 1 or route is not self._route:
            self._record_retry(route, replica, is_resuming)

        kinds: list[RequestKind]
        if self._relay and is_resuming:
            kinds = [self._relay.api]
        else:
            kinds = self._apis(replica)
        # APIs that the config declares need not be found out.
        if replica.settings.apis:
            kinds = kinds[:1]
        reply = await self._send_in_any_api(candidate, assignment, kinds, is_resuming)

        if call.parsed.generates:
            assignment.prefill_done()
            replica.succeeded()
            route.remember(self._get_prefix_hashes, pool)
        elif call.parsed.is_pipeline_task:
            replica.succeeded()
            if call.parsed.kind == "video":
                replica.jobs += 1
        return reply

    def _record_retry(self, route: Route, replica: Replica, is_resuming: bool) -> None:
        call = self._call
        call.headers["X-Tokenmill-Fallback"] = replica.name
        call.headers["X-Tokenmill-Attempts"] = str(call.num_attempts)
        if is_resuming:
            kind = "resumed"
        elif route is self._route:
            kind = "replica"
        else:
            kind = "fallback"
        self._state.metrics.retried(self._route, kind)

    async def _send_in_any_api(
        self, candidate: Candidate, assignment: ReplicaAssignment, kinds: list[RequestKind], is_resuming: bool
    ) -> bytes:
        """A backend's APIs are found out by use. Its 404 is believed only once a translation has worked."""
        refusals: list[AttemptError] = []
        for kind in kinds:
            try:
                reply = await self._send_within_context(candidate, assignment, kind, is_resuming)
            except AttemptError as error:
                lacks_api = error.fault.status in _NO_ROUTE_STATUSES and error.fault.code != "model_not_found"
                if not lacks_api or self._has_sent_events():
                    raise
                refusals.append(replace(error))
            else:
                assignment.replica.missing_apis.update(kinds[: len(refusals)])
                return reply
        if refusals:
            raise replace(refusals[0])
        # Other requests have ruled all its APIs out meanwhile.
        raise self._no_replica_error()

    async def _send_within_context(
        self, candidate: Candidate, assignment: ReplicaAssignment, kind: RequestKind, is_resuming: bool
    ) -> bytes:
        """Other engines refuse a `max_tokens` beyond the context's end, but say how much room there is."""
        try:
            return await self._send(candidate, assignment, kind, is_resuming)
        except AttemptError as error:
            max_tokens = fitting_max_tokens(error.fault)
            if not max_tokens or assignment.replica.engine == "tokenmill" or self._has_sent_events():
                raise
        return await self._send(candidate, assignment, kind, is_resuming, max_tokens)

    async def _send(
        self,
        candidate: Candidate,
        assignment: ReplicaAssignment,
        kind: RequestKind,
        is_resuming: bool,
        max_tokens: int | None = None,
    ) -> bytes:
        call = self._call
        route, pool = candidate
        replica = assignment.replica
        model = pool.model_at(replica, route.name)
        try:
            upstream = await self._prepare(replica, model, kind)
        except (InvalidRequestError, UnavailableError) as error:
            raise AttemptError("refused", describe(error)) from None
        if max_tokens:
            upstream.lower_max_tokens(max_tokens)
        if not is_resuming:
            self._start_afresh(upstream)

        added_fields: dict[str, object] = {}
        prefill_pool = pool.prefill
        if self._relay and is_resuming:
            added_fields = {resumption.FIELD: self._relay.resume}
        elif prefill_pool and call.parsed.generates and replica.engine == "tokenmill":

            async def prepare_prefill(worker: Replica) -> tuple[UpstreamRequest, UsageMeter]:
                request = await self._prepare(worker, prefill_pool.model_at(worker, model), kind)
                return request, self._new_meter(route, replica, worker)

            prefix_hashes = self._get_prefix_hashes()
            added_fields = await hand_off(self._state, call, prefill_pool, assignment, prefix_hashes, prepare_prefill)

        meter = self._new_meter(route, replica, replica)
        attempt = Attempt(call, assignment, upstream, self._relay, meter)
        spans = self._state.spans
        if not spans:
            return await attempt.run(upstream.request(meter, None, added_fields))
        with spans.attempt(call, replica, model) as trace_headers:
            return await attempt.run(upstream.request(meter, trace_headers, added_fields))

    def _start_afresh(self, upstream: UpstreamRequest) -> None:
        """Forgets what an earlier attempt gave, none of which has reached the client."""
        call = self._call
        call.prefilled_by = None
        call.reply_state = None
        call.headers.pop("X-Tokenmill-Ignored-Fields", None)
        call.headers.pop("X-Tokenmill-Prefill", None)
        call.headers.pop(TRUNCATED_HEADER, None)
        if self._downstream and call.parsed.is_relayed:
            self._relay = ByteRelay(upstream, self._downstream)
        elif self._downstream:
            self._relay = StreamRelay(upstream, self._downstream)

    async def _prepare(self, replica: Replica, model: str, kind: RequestKind) -> UpstreamRequest:
        prepare = partial(UpstreamRequest, self._call, replica, model, kind, self._isolates_tenants)
        rewrite = rewrite_for(self._call.parsed, kind, replica.engine)
        if rewrite:
            self._state.hold(self._call, self._body_bytes + rewrite.held_bytes)
            if rewrite.is_heavy:
                return await asyncio.get_running_loop().run_in_executor(self._state.translation_thread, prepare)
        return prepare()

    def _new_meter(self, route: Route, replica: Replica, worker: Replica) -> UsageMeter:
        meter = UsageMeter(route=route, replica=replica, worker=worker)
        self._call.meters.append(meter)
        return meter
