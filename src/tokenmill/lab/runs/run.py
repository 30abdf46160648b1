"""A run as its rows add up, whether they come live or from its record."""

from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from pydantic import ValidationError

from tokenmill.errors import FileError, first_fault
from tokenmill.lab.runs.capacity import Capacity, capacity, held, load_of
from tokenmill.lab.runs.cautions import cautions
from tokenmill.lab.runs.record import find_record, read_header, read_rows
from tokenmill.lab.runs.rows import (
    VERSION,
    AgreementRow,
    AnswerRow,
    EndRow,
    HeaderRow,
    NoteRow,
    RandomWeightsRow,
    Row,
    SimulatedRow,
    StageRow,
)
from tokenmill.lab.runs.scores import Score, by_group, score
from tokenmill.lab.runs.summary import Summary
from tokenmill.lab.runs.tally import StageStats
from tokenmill.lab.workload.schema import Workload


class StageResult(NamedTuple):
    stats: StageStats
    summary: Summary


class RecordedRun:
    """Its cached figures are to be read only once every row is in."""

    def __init__(self, path: Path, header: HeaderRow, workload: Workload) -> None:
        self.path = path
        self.header = header
        self.workload = workload
        self.tallies: list[StageStats] = []
        self.answers: list[AnswerRow] = []
        self.agreement: AgreementRow | None = None
        self.interrupted = True
        self.simulated = header.server.simulated
        self.random_weights = header.server.random_weights
        self._notes: list[str] = []

    def add(self, row: Row) -> None:
        if isinstance(row, StageRow):
            self.tallies.append(StageStats(row, self.workload))
        elif isinstance(row, AnswerRow):
            self.answers.append(row)
        elif isinstance(row, AgreementRow):
            self.agreement = row
        elif isinstance(row, SimulatedRow):
            self.simulated = True
        elif isinstance(row, RandomWeightsRow):
            self.random_weights = True
        elif isinstance(row, NoteRow):
            self._notes.append(row.text)
        elif isinstance(row, EndRow):
            self.interrupted = row.interrupted
        elif self.tallies:
            self.tallies[-1].add(row)

    @property
    def cache(self) -> str:
        if self.workload.load.warmup:
            return "warm"
        return "cold"

    @cached_property
    def stages(self) -> list[Summary]:
        stages = [tally.summary() for tally in self.tallies]
        if self.simulated:
            # A simulation's speed is a setting, so a price for it would be made up too.
            return [msgspec.structs.replace(stage, cost=[]) for stage in stages]
        return stages

    @cached_property
    def capacity(self) -> Capacity | None:
        if self.header.kind != "sweep":
            return None
        return capacity(self.stages, self.interrupted)

    @cached_property
    def main(self) -> StageResult | None:
        """The stage that stands for the run: a bench's only one, or a sweep's nearest to its capacity."""
        stages = map(StageResult, self.tallies, self.stages)
        measured = [stage for stage in stages if stage.summary.role == "measure"]
        if self.capacity:
            goal = self.capacity.value

            def distance(stage: StageResult) -> tuple[bool, bool, float]:
                return not held(stage.summary), not stage.summary.repeat, abs(load_of(stage.summary) - goal)

            return min(measured, key=distance)
        if not measured:
            return None
        return measured[-1]

    @cached_property
    def score(self) -> Score | None:
        if not self.answers:
            return None
        return score(self.answers)

    @property
    def quality_met(self) -> bool | None:
        bar = self.workload.quality.min_score
        if self.score and bar is not None:
            return self.score.reaches(bar)
        return None

    @property
    def eval_passed(self) -> bool | None:
        """With no bar, it is enough that half of the answers were measured."""
        if self.workload.quality.min_score is not None:
            return self.quality_met
        if self.score and 2 * self.score.not_measured <= len(self.answers):
            return True
        return None

    @property
    def targets_met(self) -> bool | None:
        """The quality bar counts too, if a suite was run."""
        met = self.main.summary.targets_met if self.main else None
        if met and self.score and self.workload.quality.min_score is not None:
            return self.quality_met
        return met

    @cached_property
    def warnings(self) -> list[str]:
        found = []
        if self.interrupted:
            found = ["The run was cut short, so these figures are for a part of it."]
        found += self._notes
        if self.main:
            found += cautions(self.main.stats, self.main.summary, self.header.server)
        late = sum(not answer.under_load for answer in self.answers if self.header.kind != "eval")
        if late:
            found.append(f"{late} of {len(self.answers)} answers ended after the load had. Send more load.")
        if self.score and self.score.not_measured:
            found.append(f"{self.score.not_measured} of {len(self.answers)} answers were not measured.")
        quality = self.workload.quality
        if not self.answers and (quality.min_score is not None or quality.max_drop is not None):
            found.append("The quality bar was not checked, since no suite was run. Use eval, or bench --eval.")
        return found

    def result(self) -> dict[str, Any]:
        """What --json writes."""
        header = self.header
        measured = [stage for stage in self.stages if stage.role == "measure"]
        result: dict[str, Any] = {
            "version": VERSION,
            "kind": header.kind,
            "simulated": self.simulated,
            "random_weights": self.random_weights,
            "record": str(self.path.absolute()),
            "id": header.id,
        }
        if header.kind == "eval":
            lost = self.score.not_measured if self.score else 0
            result |= {"succeeded": len(self.answers) - lost, "failed": lost}
        else:
            result |= {name: sum(getattr(stage, name) for stage in measured) for name in ("succeeded", "failed")}
            result["cache"] = self.cache
        if header.kind == "sweep":
            result |= {"capacity": self.capacity, "at_capacity": self.main and self.main.summary, "stages": self.stages}
        elif header.kind == "bench":
            figures = {}
            if self.main:
                figures = msgspec.structs.asdict(self.main.summary)
            result |= {name: value for name, value in figures.items() if name not in ("role", "repeat", "abandoned")}
            result["targets_met"] = self.targets_met
            result["warmup"] = next((stage for stage in self.stages if stage.role == "warmup"), None)
        if self.score:
            groups = by_group(self.answers)
            result["quality"] = msgspec.structs.asdict(self.score) | {"met": self.quality_met, "groups": groups}
        if self.agreement:
            result["agreement"] = msgspec.structs.asdict(self.agreement)
        context = {name: getattr(header, name) for name in ("started", "server", "labels", "workload")}
        return result | {"interrupted": self.interrupted, "warnings": self.warnings} | context


def recorded_workload(path: Path) -> Workload:
    try:
        return Workload.model_validate(read_header(path).workload)
    except ValidationError as error:
        raise FileError(f"{path}, line 1: the record's workload is damaged: {': '.join(first_fault(error))}.") from None


def load_run(path: Path, bars: Workload | None = None) -> RecordedRun:
    """With `bars`, it is judged by their targets and quality bar, except a sweep, whose own targets steered it."""
    path = find_record(path)
    header = read_header(path)
    workload = recorded_workload(path)
    if bars and header.kind != "sweep":
        traffic = workload.traffic.model_copy(update={"tenants": bars.traffic.tenants})
        workload = workload.model_copy(update={"targets": bars.targets, "quality": bars.quality, "traffic": traffic})
    run = RecordedRun(path, header, workload)
    for row in read_rows(path):
        run.add(row)
    return run
