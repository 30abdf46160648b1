"""What a tuning found, as --json gives it."""

from typing import Literal

import msgspec

from tokenmill.lab.tune.knobs import Config, Value


class Step(msgspec.Struct):
    """`goodput_per_s` has each load test's figure. `because` is the cause that suggested the change, if any did."""

    knob: str | None
    value: Value
    because: str | None
    goodput_per_s: list[float]
    kept: bool
    result: str
    folder: str


class Confirmation(msgspec.Struct):
    """Fresh starts of both, under lengths and arrivals that the search did not see."""

    baseline_per_s: list[float]
    tuned_per_s: list[float]
    confirmed: bool
    result: str


class TuningOutcome(msgspec.Struct, kw_only=True):
    version: int = 1
    simulated: bool = False
    random_weights: bool = False
    ended: Literal["done", "out of time", "interrupted"] = "done"
    steps: list[Step] = []
    confirmation: Confirmation | None = None
    changes: Config = {}
    """Those that the written config has."""
    targets_met: bool | None = None
    quality_met: bool | None = None
    quality: str | None = None
    """The bars that decided it, if a suite was run."""
    remaining_causes: list[str] = []
    notes: list[str] = []
    config: str = ""
    command: str = ""
    report: str = ""
