"""Where a server's time went: the data, its table and its Chrome trace."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from tokenmill.errors import SettingsError
from tokenmill.files import holds_other, open_whole

TRACED_STEPS = 200

_ONE = "Decoding for one user"
_SEVERAL = "Decoding for several users"
_PROMPTS = "Steps with prompt tokens"
_DRAFTS = "Decoding with drafts"


def step_kind(tokens: int, sequences: int, drafted: int) -> str:
    """Each kind has its own limit: memory for one token, arithmetic for many."""
    if drafted:
        return _DRAFTS
    if tokens == 1:
        return _ONE
    if tokens == sequences:
        return _SEVERAL
    return _PROMPTS


class Ceilings(msgspec.Struct):
    """Bytes or multiply-adds a second."""

    memory: float
    float32: float
    int8: float
    int4: float
    int16: float = 0
    """0 if the kernels have no use for it."""


class OpCost(msgspec.Struct):
    name: str
    arithmetic: str
    """The field of `Ceilings` that bounds it; empty if it multiplies too little to count."""
    seconds: float = 0
    waiting: float = 0
    """The part of `seconds` in which the average thread had nothing to do."""
    bytes: float = 0
    macs: float = 0


class Phase(msgspec.Struct):
    """All steps of one kind."""

    steps: int = 0
    tokens: int = 0
    seconds: float = 0
    python: float = 0
    http: float = 0
    costs: list[OpCost] = []


class Span(msgspec.Struct, array_like=True):
    track: str
    name: str
    start: float
    seconds: float
    details: dict[str, float] = {}


class Profile(msgspec.Struct, tag=True, array_like=True):
    ceilings: Ceilings
    phases: dict[str, Phase]
    spans: list[Span]

    def table(self) -> str:
        ceilings = self.ceilings
        int16 = f"int16 {ceilings.int16 / 1e9:.0f}, " if ceilings.int16 else ""
        lines = [
            f"Measured ceilings: memory {ceilings.memory / 1e9:.1f} GB/s; float32 {ceilings.float32 / 1e9:.0f}, "
            f"{int16}int8 {ceilings.int8 / 1e9:.0f} and int4 {ceilings.int4 / 1e9:.0f} GMAC/s"
        ]
        for kind in (_ONE, _SEVERAL, _DRAFTS, _PROMPTS):
            if kind in self.phases:
                lines += ["", *self._rows(kind, self.phases[kind])]
        return "\n".join(lines if self.phases else [*lines, "No step has run."])

    def _rows(self, kind: str, phase: Phase) -> Iterator[str]:
        def rate(amount: float, seconds: float, ceiling: float) -> str:
            if amount and ceiling:
                return f"{amount / seconds / 1e9:9.1f}{amount / seconds / ceiling:8.0%}"
            return " " * 17

        def row(name: str, seconds: float, rates: str = "") -> str:
            return f"  {name:26}{seconds / phase.steps * 1e3:9.3f}{seconds / phase.seconds:8.1%}{rates}".rstrip()

        yield f"{kind}: {phase.steps:,} steps, {phase.tokens:,} tokens, {phase.tokens / phase.seconds:.1f} tokens/s"
        yield f"  {'':26}{'ms/step':>9}{'share':>8}{'GB/s':>9}{'of max':>8}{'GMAC/s':>9}{'of max':>8}"
        for cost in sorted(phase.costs, key=lambda cost: cost.waiting - cost.seconds):
            working = cost.seconds - cost.waiting
            ceiling = getattr(self.ceilings, cost.arithmetic, 0)
            rates = rate(cost.bytes, cost.seconds, self.ceilings.memory) + rate(cost.macs, cost.seconds, ceiling)
            yield row(cost.name, working, rates)
        native = sum(cost.seconds for cost in phase.costs)
        yield row("waiting at barriers", sum(cost.waiting for cost in phase.costs))
        yield row("Python", phase.python)
        yield row("descheduled between steps", max(0, phase.seconds - native - phase.python))
        moved = sum(cost.bytes for cost in phase.costs)
        yield row("whole step", phase.seconds, rate(moved, phase.seconds, self.ceilings.memory))
        yield row("HTTP, in its own process", phase.http)

    def chrome_trace(self) -> bytes:
        tracks = {name: number for number, name in enumerate(dict.fromkeys(span.track for span in self.spans))}
        events: list[dict[str, Any]] = [
            {"ph": "M", "name": "thread_name", "pid": 0, "tid": number, "args": {"name": name}}
            for name, number in tracks.items()
        ]
        origin = min((span.start for span in self.spans), default=0)
        for span in self.spans:
            times = {"ts": round((span.start - origin) * 1e6, 2), "dur": round(span.seconds * 1e6, 2)}
            events.append(
                {"ph": "X", "name": span.name, "pid": 0, "tid": tracks[span.track], **times, "args": span.details}
            )
        return msgspec.json.encode({"traceEvents": events, "otherData": {"version": 1}})


def _is_our_trace(data: bytes) -> bool:
    return data.startswith(b'{"traceEvents":') and data.endswith(b'"otherData":{"version":1}}')


def check_trace_path(path: Path) -> None:
    if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise SettingsError(f"Cannot write --profile-trace {path}. Give a file in a folder that you can write to.")
    if holds_other(path, _is_our_trace):
        raise SettingsError(f"--profile-trace would replace {path}, which is no earlier trace. Give another name.")


def write_trace(path: Path, data: bytes) -> None:
    # The file may have appeared while the server ran.
    check_trace_path(path)
    try:
        with open_whole(path) as file:
            file.write(data)
    except OSError as error:
        raise SettingsError(f"Cannot write --profile-trace {path}: {error.strerror}.") from None
