"""Refuses a request whose caller has reached a limit or spent a budget."""

import math
from datetime import UTC, datetime, timedelta

from tokenmill.gateway.quota.ledger import Ledger
from tokenmill.gateway.quota.rates import Lease, Rates
from tokenmill.protocol.errors import Fault, FaultError
from tokenmill.settings.fleet import DEFAULT_CALLER, Allowance

_UNITS = {"requests_per_minute": "requests a minute", "tokens_per_minute": "tokens a minute", "concurrency": "at once"}


class Limits:
    def __init__(self, rates: Rates, ledger: Ledger) -> None:
        self.rates, self._ledger = rates, ledger
        self.allowances: dict[str, Allowance] = {}

    def allowance(self, caller: str) -> Allowance:
        return self.allowances.get(caller) or self.allowances[DEFAULT_CALLER]

    async def admit(self, caller: str, own: Allowance, tokens: int) -> Lease | None:
        """`tokens` is a guess at its prompt. A lease must be settled."""
        if own.daily_tokens or own.monthly_tokens or own.daily_budget is not None or own.monthly_budget is not None:
            await self._check_budgets(caller, own)
        if not (own.requests_per_minute or own.tokens_per_minute or own.concurrency):
            return None
        if not (reached := await self.rates.admit(lease := Lease(caller, own, tokens))):
            return lease
        name, wait = reached[0], max(reached[1], 0.001)
        # Codex reads the wait from these words.
        message = (
            f"{caller} has reached its limit of {getattr(own, name):,} {_UNITS[name]} ({name}). "
            f"Please try again in {math.ceil(wait)}s."
        )
        headers = {"Retry-After": str(math.ceil(wait)), "Retry-After-Ms": str(math.ceil(1000 * wait))}
        raise FaultError(Fault(429, "rate_limit_exceeded", message, headers=headers))

    async def _check_budgets(self, caller: str, own: Allowance) -> None:
        day, month = await self._ledger.spent(caller)
        for name, spent in (
            ("monthly_budget", month.cost),
            ("monthly_tokens", month.tokens),
            ("daily_budget", day.cost),
            ("daily_tokens", day.tokens),
        ):
            if (limit := getattr(own, name)) is not None and spent >= limit:
                now = datetime.now(UTC)
                renewed = (now.replace(day=28) + timedelta(4)).replace(day=1) if "month" in name else now + timedelta(1)
                message = (
                    f"{caller} has used {spent:,.10g} of its {name} of {limit:,.10g}, "
                    f"which starts again on {renewed:%Y-%m-%d} at 00:00 UTC."
                )
                raise FaultError(Fault(429, "insufficient_quota", message, headers={"X-Should-Retry": "false"}))
