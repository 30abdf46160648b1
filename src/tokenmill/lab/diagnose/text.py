"""A diagnosis as text."""

from collections.abc import Iterable

from tokenmill.escaping import join_lines
from tokenmill.lab.diagnose.diagnosis import Diagnosis
from tokenmill.lab.report.tables import MARKS
from tokenmill.lab.report.wording import check_text, random_weights_text, simulated_text


def _section(title: str, lines: Iterable[str]) -> str | None:
    body = [f"  {line}" for line in lines]
    if not body:
        return None
    return join_lines([title, *body])


def blocks(found: Diagnosis) -> list[str | None]:
    hypotheses = [
        line
        for place, each in enumerate(found.hypotheses, 1)
        for line in (
            f"{place}. {each.cause.replace('_', ' ')} (score {each.score:.2f})",
            *(f"   {e}" for e in each.evidence),
        )
    ]
    experiments = []
    for place, each in enumerate(found.experiments, 1):
        flag = f" ({each.flag})" if each.flag else ""
        experiments += [f"{place}. {each.change}{flag}.", f"   Trade-off: {each.trade_off}"]
    return [
        simulated_text() if found.simulated else None,
        random_weights_text() if found.random_weights else None,
        f"{found.source}, served by {found.engine or 'an unknown engine'}",
        _section("Assumptions", found.assumptions),
        _section("Not measured", found.missing),
        _section("Targets against the baseline", (f"{MARKS[each.met]:8}{check_text(each)}" for each in found.targets)),
        _section("Hypotheses", hypotheses),
        _section("Also seen, though it explains no missed target", found.also_seen),
        _section("Experiments, one at a time", experiments),
        _section("Accept a change if", found.acceptance),
        f"Verdict: {found.verdict}; {found.reason}",
    ]
