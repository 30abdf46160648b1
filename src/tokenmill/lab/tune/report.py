"""A tuning's outcome as text and as Markdown."""

import statistics
from collections.abc import Iterator

from tokenmill.escaping import escaped, join_lines
from tokenmill.lab.report.wording import figure, random_weights_text, simulated_text
from tokenmill.lab.tune.knobs import Value
from tokenmill.lab.tune.outcome import Step, TuningOutcome
from tokenmill.table import Table

_MET = {True: "met", False: "missed", None: "not decided"}


def _setting(name: str, value: Value) -> str:
    if isinstance(value, bool):
        text = str(value).lower()
    else:
        text = "unset" if value in (None, "") else str(value)
    return f"{name.replace('_', '-')}: {text}"


def _goodput(values: list[float]) -> str:
    spread = ""
    if len(values) > 1 and max(values):
        spread = f" ({figure(min(values))} to {figure(max(values))})"
    if not values:
        return "-"
    return figure(statistics.fmean(values)) + spread


def cells(step: Step) -> list[str]:
    change = _setting(step.knob, step.value) if step.knob else "none"
    return [step.folder, change, (step.because or "").replace("_", " "), _goodput(step.goodput_per_s), step.result]


def _summary(outcome: TuningOutcome) -> Iterator[str]:
    confirmation = outcome.confirmation
    if confirmation:
        figures = (
            f"{_goodput(confirmation.baseline_per_s)} requests/s before, {_goodput(confirmation.tuned_per_s)} after"
        )
        if confirmation.confirmed:
            fate = "Confirmed"
        else:
            fate = f"Not confirmed ({confirmation.result}), so nothing is changed"
        yield f"{fate}. On fresh starts, goodput was {figures}."
    elif outcome.changes:
        yield "The changes are not yet confirmed together."
    yield f"Changes: {', '.join(_setting(*pair) for pair in outcome.changes.items()) or 'none'}."
    causes = ", ".join(cause.replace("_", " ") for cause in outcome.remaining_causes)
    remains = ""
    if causes and not outcome.targets_met:
        remains = f" What remains: {causes}."
    yield f"Targets: {_MET[outcome.targets_met]}.{remains}"
    if outcome.quality:
        yield f"Quality: {_MET[outcome.quality_met]}. {outcome.quality}."
    yield from outcome.notes
    if outcome.ended != "done":
        yield f"Tuning stopped early ({outcome.ended}). Run the command again to go on."


def _table(outcome: TuningOutcome) -> Table:
    return Table(["Trial", "Change", "Suggested by", "Goodput, requests/s", "Result"], list(map(cells, outcome.steps)))


def _notices(outcome: TuningOutcome) -> list[str]:
    if outcome.simulated:
        return [simulated_text()]
    return [random_weights_text()] if outcome.random_weights else []


def blocks(outcome: TuningOutcome) -> list[Table | str | None]:
    next_steps = join_lines([f"Serve it: {outcome.command}", f"Report: {outcome.report}"])
    return [*_notices(outcome), _table(outcome), join_lines(_summary(outcome)), next_steps]


def _markdown_row(row: list[str]) -> str:
    texts = [escaped(cell).replace("|", "\\|").replace("<", "\\<") for cell in row]
    return f"| {' | '.join(texts)} |"


def markdown(outcome: TuningOutcome, workload: str | None) -> str:
    table = _table(outcome)
    rows = [table.head, ["---"] * len(table.head), *table.rows]
    parts = [escaped(f"# Tuning: {workload}"), *_notices(outcome)]
    parts += [
        *map(escaped, _summary(outcome)),
        f"```sh\n{escaped(outcome.command)}\n```",
        "\n".join(map(_markdown_row, rows)),
        "Each trial changes one setting of the best before it. Its folder has the engine's log, and records for "
        "`tokenmill report`, `compare` and `diagnose`.",
    ]
    return "\n\n".join(parts) + "\n"
