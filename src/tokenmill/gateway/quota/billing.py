"""Bills each request once, however it ends, and keeps the store and the limits up to date while it is open."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import msgspec

from tokenmill.gateway.call import GatewayCall
from tokenmill.gateway.quota.estimates import careful_estimate
from tokenmill.gateway.quota.ledger import Ledger
from tokenmill.gateway.quota.limits import CallerLimits
from tokenmill.gateway.quota.meter import NOTHING, UsageMeter, Used
from tokenmill.gateway.quota.rates import Lease
from tokenmill.gateway.routing.replica import Replica
from tokenmill.gateway.store.base import CHECKPOINT_SECONDS, GATEWAY_LOST, UsageRecord
from tokenmill.protocol import metering

_POLL_TIMEOUT_SECONDS = 0.5
# Streams get a turn after this much work on checkpoints.
_MAX_SLICE_SECONDS = 0.005
_MAX_ANSWER_BYTES = 4 << 20
_decode_answer = msgspec.json.Decoder(metering.Answer).decode


@dataclass(slots=True, eq=False)
class Bill:
    call: GatewayCall
    lease: Lease | None
    checkpoint: UsageRecord | None = None
    """The latest that the ledger was given."""
    prompt_estimate: int | None = None

    def used(self, meter: UsageMeter) -> Used:
        return meter.counted() or meter.estimated(self.call.parsed, partial(self._estimate_prompt, meter))

    def _estimate_prompt(self, meter: UsageMeter) -> int:
        if self.prompt_estimate is None:
            self.prompt_estimate = careful_estimate(self.call.parsed, meter.route)
        return self.prompt_estimate

    def billed_attempt(self, outcome: str) -> tuple[UsageMeter | None, Used]:
        """The one that answered, or else the one that got furthest. Work that a failover repeats is paid for once."""
        meters = self.call.meters
        if not meters:
            return None, NOTHING
        if outcome == "ok":
            return meters[-1], self.used(meters[-1])
        attempts = [(meter, self.used(meter)) for meter in reversed(meters)]
        return max(attempts, key=lambda attempt: _progress(attempt[1]))


class Billing:
    def __init__(self, ledger: Ledger, limits: CallerLimits) -> None:
        self._ledger = ledger
        self._limits = limits
        self._open: set[Bill] = set()

    def open(self, call: GatewayCall, lease: Lease | None) -> Bill:
        bill = Bill(call, lease)
        self._open.add(bill)
        return bill

    def close(self, bill: Bill) -> UsageRecord | None:
        """Writes its last record, if it reached a backend."""
        self._open.discard(bill)
        record = self._record(bill, bill.call.outcome)
        if record:
            self._ledger.add(record, replaced=bill.checkpoint)
        return record

    async def run(self) -> None:
        while True:
            await asyncio.sleep(CHECKPOINT_SECONDS)
            bills = list(self._open)
            meters = (meter for bill in bills for meter in bill.call.meters if not meter.ended_at)
            await read_meters(meters, _POLL_TIMEOUT_SECONDS, is_final=False)
            slice_began = time.monotonic()
            for bill in bills:
                if bill in self._open:
                    self._checkpoint(bill)
                if time.monotonic() - slice_began > _MAX_SLICE_SECONDS:
                    await asyncio.sleep(0)
                    slice_began = time.monotonic()

    def _checkpoint(self, bill: Bill) -> None:
        record = self._record(bill, GATEWAY_LOST)
        if not record:
            return
        # While the store is down, they would only crowd out the records of requests that have ended.
        if self._ledger.takes_usage:
            self._ledger.add(record, replaced=bill.checkpoint)
            bill.checkpoint = record
        if bill.lease:
            self._limits.advance(bill.lease, used=record, recorded=bill.checkpoint)

    def _record(self, bill: Bill, outcome: str) -> UsageRecord | None:
        call = bill.call
        if not call.served or not (call.parsed.generates or call.parsed.is_pipeline_task):
            return None
        meter, used = bill.billed_attempt(outcome)
        tokens = used.tokens
        if meter:
            route = meter.route
            replica = meter.replica
        else:
            route, replica = call.served
        prices = replica.settings.prices
        return UsageRecord(
            time=time.time(),
            request_id=call.id,
            caller=call.caller.name,
            tenant=call.caller.tenant,
            key=call.caller.key,
            model=route.name,
            deployment=replica.deployment,
            outcome=outcome,
            input_tokens=tokens.prompt,
            cached_tokens=tokens.cached,
            output_tokens=tokens.output,
            cost=prices.cost(tokens.prompt, tokens.cached, tokens.output) if prices else 0,
            estimated=used.is_estimate,
        )


def _progress(used: Used) -> tuple[bool, int, bool, int]:
    """Of two attempts that got equally far, a count is preferred to an estimate."""
    return used.tokens.prompt > 0, used.tokens.output, not used.is_estimate, used.tokens.prompt


async def read_meters(meters: Iterable[UsageMeter], timeout: float, is_final: bool) -> None:
    """Asks our own replicas what they have done, with one query for each. Where one does not say, estimates stand."""
    by_replica: defaultdict[Replica, dict[str, UsageMeter]] = defaultdict(dict)
    for meter in meters:
        if meter.id and meter.can_be_asked:
            by_replica[meter.worker][meter.id] = meter
    await asyncio.gather(*(_query(replica, own, timeout, is_final) for replica, own in by_replica.items()))


async def _query(replica: Replica, meters: dict[str, UsageMeter], timeout: float, is_final: bool) -> None:
    query = msgspec.json.encode(metering.Query(ids=list(meters), is_final=is_final))
    with contextlib.suppress(OSError, ValueError, RecursionError):
        request = replica.request(metering.ROUTE, query)
        status, body = await replica.origin.fetch(request, timeout, reuse=True, max_bytes=_MAX_ANSWER_BYTES)
        if status != 200:
            return
        for meter_id, tokens in _decode_answer(body).items():
            if meter_id in meters:
                meters[meter_id].report(tokens, is_final)
