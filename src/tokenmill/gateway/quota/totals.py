"""Adds usage records up."""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

import msgspec

from tokenmill.errors import SettingsError
from tokenmill.gateway.store.base import UsageRecord

_GROUPS = ("caller", "tenant", "key", "model", "deployment", "day")


class Total(msgspec.Struct):
    requests: int = 0
    failed: int = 0
    """Those that ended in an error, and not because their client left."""
    estimated: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    cost: float = 0

    def add(self, record: UsageRecord) -> None:
        self.requests += 1
        self.failed += record.outcome not in ("ok", "client_left")
        self.estimated += record.estimated
        self.input_tokens += record.input_tokens
        self.cached_tokens += record.cached_tokens
        self.output_tokens += record.output_tokens
        self.cost += record.cost


def read_groups(given: Sequence[str]) -> list[str]:
    groups = list(dict.fromkeys(name.strip() for each in given for name in each.split(",")))
    for name in groups:
        if name not in _GROUPS:
            raise SettingsError(f"--by {name}: give one of {', '.join(_GROUPS)}.")
    return groups


def add_up(records: Iterable[UsageRecord], groups: Sequence[str]) -> tuple[dict[tuple[str, ...], Total], Total]:
    """For each group, in order, and for all."""
    totals: dict[tuple[str, ...], Total] = {}
    whole = Total()
    for record in records:
        key = tuple(
            datetime.fromtimestamp(record.time, UTC).date().isoformat()
            if name == "day"
            else getattr(record, name) or ""
            for name in groups
        )
        (totals.get(key) or totals.setdefault(key, Total())).add(record)
        whole.add(record)
    return dict(sorted(totals.items())), whole
