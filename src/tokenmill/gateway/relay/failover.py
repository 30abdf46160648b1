"""Takes a request from replica to replica until one has answered it, or no more may be tried."""

import asyncio
import random
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from tokenmill.errors import InvalidRequestError, UnavailableError
from tokenmill.gateway.asked import PATHS, Kind
from tokenmill.gateway.call import Call
from tokenmill.gateway.relay.attempt import Attempt
from tokenmill.gateway.relay.downstream import Downstream
from tokenmill.gateway.relay.faults import AttemptError
from tokenmill.gateway.relay.flow import Flow
from tokenmill.gateway.relay.outgoing import HEAVY_BYTES, Outgoing, api_for
from tokenmill.gateway.relay.translate import READERS
from tokenmill.gateway.routing.affinity import Prints
from tokenmill.gateway.routing.choice import Seat, choose
from tokenmill.gateway.routing.pool import Pool
from tokenmill.gateway.routing.replica import Replica
from tokenmill.gateway.routing.table import Route
from tokenmill.protocol.errors import Fault, describe

if TYPE_CHECKING:
    from tokenmill.gateway.shared import Shared

Option = tuple[Route, Pool]

_BACK_OFF, _SHUNNED_SECONDS, _LONGEST_SHUN = 0.1, 1, 10
_NO_ROUTE = (404, 405, 501)
_NO_WAIT = 0.001


class Failover:
    def __init__(self, shared: "Shared", call: Call, route: Route, downstream: Downstream | None) -> None:
        self._shared, self._call, self._route, self._downstream = shared, call, route, downstream
        self._settings = shared.settings
        self._prints: Prints | None = None
        self._tried: set[Replica] = set()
        self._barred: set[Replica] = set()
        """Those that cannot take this request, however often they are asked."""
        self._flow: Flow | None = None
        self._error: AttemptError | None = None
        self._options: list[Option] = [
            (each, pool)
            for each in (route, *route.fallbacks)
            if call.caller.may_use(each.name)
            for pool in each.pools(self._prints_now)
        ]

    def _prints_now(self) -> Prints:
        if not self._prints:
            call = self._call
            tenant = "" if self._settings.identity.share_cache else call.caller.salt
            self._prints = Prints(call.asked.fields, f"{self._route.name} {tenant} {call.asked.salt}")
        return self._prints

    async def run(self) -> bytes:
        """The reply, or a stream's last events. Raises AttemptError."""
        self._shared.budget.earn(self._settings.retry_budget)
        while placed := await self._place():
            option, seat = placed
            try:
                if not self._error or self._may_retry(option[0], seat.replica, self._error):
                    return await self._attempt(option, seat)
                break
            except AttemptError as error:
                if not self._goes_on(option, seat.replica, error):
                    break
            finally:
                seat.leave()
        raise self._last_error()

    def _last_error(self) -> AttemptError:
        # An error is copied wherever it is kept: with its traceback it would be a cycle that holds the body.
        error = replace(self._error) if self._error else self._nowhere()
        # The SDKs would multiply our retries by their own.
        if self._call.attempts > 1 and error.fault.status >= 500:
            error.fault = replace(error.fault, headers=error.fault.headers | {"X-Should-Retry": "false"})
        return error

    def _nowhere(self) -> AttemptError:
        name, kind, replicas = self._route.name, self._call.asked.kind, self._route.replicas
        if replicas and not any(api_for(kind, each) for each in replicas):
            reason = f"The backends of {name} have no {PATHS[kind]}, and it cannot be translated for them."
            return AttemptError("refused", describe(InvalidRequestError(reason, code="route_not_found")))
        cause = f"{replicas[0].name}: {replicas[0].fault}" if replicas else "its DNS name has no address"
        return AttemptError(
            "failed", describe(UnavailableError(f"{name} has no replica that answers ({cause}).", "no_replica"))
        )

    async def _place(self) -> tuple[Option, Seat] | None:
        """A healthy replica that has not been tried, if there is one. Else any, since a test may have been wrong."""
        call, options = self._call, self._options
        # The last attempt is kept for the fallback, or a service with many failing replicas would never reach it.
        if self._error and call.attempts == self._settings.retries:
            options = sorted(options, key=lambda option: option[0] is self._route)
        for fits in (self._is_fresh, self._is_untried, self._is_possible):
            is_full = False
            for option in options:
                if fits == self._is_possible and self._tried and any(map(fits, option[1].replicas)):
                    await asyncio.sleep(_BACK_OFF * call.attempts * random.uniform(0.5, 1.5))
                try:
                    if seat := await self._take(option[1], fits):
                        return option, seat
                except UnavailableError as error:
                    self._error, is_full = self._error or AttemptError("busy", describe(error)), True
            if is_full:
                break
        return None

    def _is_possible(self, replica: Replica) -> bool:
        return replica not in self._barred and not replica.is_silent and bool(api_for(self._call.asked.kind, replica))

    def _is_untried(self, replica: Replica) -> bool:
        return replica not in self._tried and self._is_possible(replica) and not any(map(self._is_well, self._tried))

    def _is_well(self, replica: Replica) -> bool:
        return replica.is_healthy and self._is_possible(replica)

    def _is_fresh(self, replica: Replica) -> bool:
        return replica not in self._tried and self._is_well(replica)

    async def _take(self, pool: Pool, fits: Callable[[Replica], bool]) -> Seat | None:
        call, began = self._call, time.monotonic()

        def seat(replicas: list[Replica]) -> Seat:
            prints = self._prints_now() if len(pool.replicas) > 1 and call.asked.generates else None
            return choose([each for each in replicas if each.is_healthy] or replicas, prints, call.asked.stream)

        try:
            return await pool.take(fits, seat, (call.priority, call.arrived), self._settings.queue)
        finally:
            call.queued += (ended := time.monotonic()) - began
            if self._shared.spans and ended - began > _NO_WAIT:
                self._shared.spans.queued(call, began, ended)

    def _may_retry(self, route: Route, replica: Replica, error: AttemptError) -> bool:
        """It adds to nobody's trouble to move work that was lost, or to turn to another model that is doing well."""
        if not self._call.attempts:
            return True
        is_other = self._call.served is not None and route is not self._call.served[0]
        if ((error.trouble == "lost" or is_other) and replica.is_sound) or self._shared.budget.spend():
            return True
        self._shared.metrics.retries_denied.inc()
        return False

    def _goes_on(self, option: Option, replica: Replica, error: AttemptError) -> bool:
        call, trouble = self._call, error.trouble
        self._shared.metrics.attempt_failed(replica, trouble)
        if trouble in ("lost", "failed"):
            replica.failed(error.fault.message.partition(": ")[2] or error.fault.message, error.is_certain)
        elif trouble == "busy":
            wait = error.fault.headers.get("Retry-After")
            replica.shunned_until = time.monotonic() + min(int(wait or _SHUNNED_SECONDS), _LONGEST_SHUN)
            self._barred |= {replica} if wait else set()
        elif trouble == "mismatched":
            self._barred.add(replica)
        self._tried.add(replica)
        # What a fallback cannot do is of less interest than why it was needed.
        is_unfit = trouble == "mismatched" or (trouble == "refused" and option[0] is not self._route)
        self._error = self._error if is_unfit and self._error else replace(error)
        if self._downstream and self._downstream.has_events:
            if not (self._flow and self._flow.ticket):
                return False
            self._options = [option]
            self._barred.update(each for each in option[1].replicas if each.engine != "tokenmill")
        return trouble != "refused" and call.attempts <= self._settings.retries

    async def _attempt(self, option: Option, seat: Seat) -> bytes:
        call, (route, pool), replica = self._call, option, seat.replica
        is_resuming = bool(self._downstream and self._downstream.has_events)
        call.attempts, call.served = call.attempts + 1, (route, replica)
        call.headers |= {"X-Tokenmill-Model": route.header, "X-Tokenmill-Backend": replica.name}
        if call.attempts > 1 or route is not self._route:
            call.headers |= {"X-Tokenmill-Fallback": replica.name, "X-Tokenmill-Attempts": str(call.attempts)}
            self._shared.metrics.retried(
                self._route, "resumed" if is_resuming else "replica" if route is self._route else "fallback"
            )
        kind = self._flow.api if self._flow and is_resuming else api_for(call.asked.kind, replica)
        assert kind is not None
        try:
            reply = await self._send(option, seat, kind, is_resuming)
        except AttemptError as error:
            if not (other := self._instead(kind, replica, error.fault)):
                raise
            reply = await self._send_instead(option, seat, other, replace(error))
        if call.asked.generates:
            seat.started()
            replica.succeeded()
            route.remember(self._prints_now, pool)
        return reply

    def _instead(self, kind: Kind, replica: Replica, fault: Fault) -> Kind | None:
        """A backend's APIs are found out by use. Returns the one to try if this may be missing."""
        other: Kind = "messages" if kind == "chat" else "chat"
        is_begun = self._downstream and self._downstream.has_events
        may_lack = kind == self._call.asked.kind and kind in READERS and not replica.settings.apis and not is_begun
        is_missing = fault.status in _NO_ROUTE and fault.code != "model_not_found"
        return other if may_lack and is_missing and replica.speaks(other) else None

    async def _send_instead(self, option: Option, seat: Seat, kind: Kind, first: AttemptError) -> bytes:
        """The first answer is believed only once a translation has worked."""
        try:
            reply = await self._send(option, seat, kind, False)
        except AttemptError as error:
            raise replace(first if error.fault.status in _NO_ROUTE else error) from None
        seat.replica.lacks.add(self._call.asked.kind)
        return reply

    async def _send(self, option: Option, seat: Seat, kind: Kind, is_resuming: bool) -> bytes:
        call, replica, shared = self._call, seat.replica, self._shared
        arguments = (
            call,
            replica,
            option[1].model_at(replica, option[0].name),
            kind,
            not self._settings.identity.share_cache,
        )
        try:
            if kind != call.asked.kind and len(call.asked.data) > HEAVY_BYTES:
                outgoing = await asyncio.get_running_loop().run_in_executor(shared.heavy, Outgoing, *arguments)
            else:
                outgoing = Outgoing(*arguments)
        except InvalidRequestError as error:
            raise AttemptError("refused", describe(error)) from None
        if not is_resuming:
            call.reading, self._flow = None, Flow(outgoing, self._downstream) if self._downstream else None
        resume = self._flow.resume if self._flow and is_resuming else None
        attempt = Attempt(call, seat, outgoing, self._flow)
        if not shared.spans:
            return await attempt.run(outgoing.request(None, resume))
        with shared.spans.attempt(call, replica, arguments[2]) as trace:
            return await attempt.run(outgoing.request(trace, resume))
