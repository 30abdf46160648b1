"""Compares a canary's requests with the stable version's, against the triggers."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from tokenmill.gateway.view import Sample
from tokenmill.lab.runs.intervals import Z, difference, wilson
from tokenmill.settings.managed import Triggers

Finding = Literal["breach", "unsure", "sparse", "pass"]
"""In order of precedence. `sparse` is a kind of request that the canary has not yet had enough of."""

_FEWEST = 10
_QUANTILES = {"median": 0.5, "p90": 0.9}
# Seconds. Smaller differences are a machine's noise, whatever their ratio.
_FIRST_TOKEN_FLOOR, _TOKEN_FLOOR = 0.05, 0.002

_SHARES: dict[str, tuple[str, Callable[[Sample], bool | None]]] = {
    "errors": ("errors", lambda each: each.failed),
    "tool_failures": ("unparseable tool calls", lambda each: each.broken if each.has_tools else None),
    "missing_calls": ("tool requests with no call", lambda each: not each.called if each.has_tools else None),
    "length_stops": ("length stops", lambda each: each.cut if each.is_whole else None),
}
_TIMES: list[tuple[str, str, float, Callable[[Sample], float | None]]] = [
    ("first_token", "time to the first token", _FIRST_TOKEN_FLOOR, lambda each: each.first_token),
    ("time_a_token", "time a token", _TOKEN_FLOOR, lambda each: each.time_a_token),
    ("time_a_token", "time a token, unstreamed,", _TOKEN_FLOOR, lambda each: each.whole_a_token),
]


@dataclass(frozen=True)
class Verdict:
    finding: Finding
    text: str


def _quantile(values: Sequence[float], share: float) -> tuple[float, float, float]:
    """Its value and 95% interval, from sorted values, whatever their distribution."""
    count, half = len(values), Z * math.sqrt(len(values) * share * (1 - share))
    low, middle, high = math.floor(count * share - half) - 1, int(count * share), math.ceil(count * share + half)
    return values[min(middle, count - 1)], values[max(low, 0)], values[min(high, count - 1)]


def _share(hits: Sequence[bool]) -> tuple[float, float, float]:
    return (share := sum(hits) / len(hits)), *wilson(share, len(hits))


def _verdicts(stable: Sequence[Sample], canary: Sequence[Sample], triggers: Triggers, times: bool) -> Iterator[Verdict]:
    for name, (words, hit) in _SHARES.items():
        before, after = ([each for each in map(hit, side) if each is not None] for side in (stable, canary))
        if min(len(before), len(after)) >= _FEWEST:
            old, new, allowed = _share(before), _share(after), getattr(triggers, name)
            text = f"{words} were {new[0]:.1%} of {len(after)} against {old[0]:.1%} of {len(before)}"
            if new[0] - old[0] > allowed:
                finding: Finding = "breach" if difference(old, new)[0] > allowed else "unsure"
                yield Verdict(finding, f"{text}; triggers.{name} allows {100 * allowed:g} points more")
        elif len(before) >= _FEWEST:
            yield Verdict("sparse", f"only {len(after)} of its requests could show {words}")
    for name, words, floor, time in _TIMES if times else ():
        earlier, later = (sorted(each for each in map(time, side) if each is not None) for side in (stable, canary))
        if len(earlier) >= _FEWEST > len(later):
            yield Verdict("sparse", f"only {len(later)} of its requests could show the {words.rstrip(',')}")
        for label, share in _QUANTILES.items() if min(len(earlier), len(later)) >= _FEWEST else ():
            old, new, allowed = _quantile(earlier, share), _quantile(later, share), getattr(triggers, name)
            if new[0] > old[0] * (1 + allowed) + floor:
                text = f"the {label} {words} was {1000 * new[0]:,.1f} ms against {1000 * old[0]:,.1f} ms"
                finding = "breach" if new[1] > old[2] * (1 + allowed) + floor else "unsure"
                yield Verdict(finding, f"{text}; triggers.{name} allows {allowed:.0%} more")


def compare(
    stable: Sequence[Sample], canary: Sequence[Sample], triggers: Triggers, least: int, times: bool = True
) -> Verdict:
    """A breach must be beyond chance. A pass needs every figure within its trigger. Between them, more samples tell."""
    counts = f"{len(canary)} of its requests and {len(stable)} of the stable version's"
    if min(len(stable), len(canary)) < least:
        return Verdict("unsure", f"there were {counts}, and each side needs {least}")
    found = [*_verdicts(stable, canary, triggers, times), Verdict("pass", f"within every trigger, over {counts}")]
    return min(found, key=lambda each: get_args(Finding).index(each.finding))
