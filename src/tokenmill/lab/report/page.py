"""One HTML file that needs nothing else."""

from collections.abc import Sequence
from pathlib import Path

import jinja2
import yaml

from tokenmill.lab.report import charts
from tokenmill.lab.report.tables import headline, tables, title, unreal_notice
from tokenmill.lab.report.wording import capacity_text, figure, load_text, percent, random_weights_text, simulated_text
from tokenmill.lab.runs.mismatches import mismatches
from tokenmill.lab.runs.run import RecordedRun
from tokenmill.table import Table

_ANSWERS_SHOWN = 200


def _overview_row(number: int, run: RecordedRun) -> list[str]:
    name: str | None = run.header.kind
    load = "-"
    goodput = "-"
    price = "-"
    if run.main:
        stage = run.main.summary
        name = run.workload.name
        load = f"{load_text(stage)}, {run.cache}"
        goodput = figure(stage.goodput_per_s)
        if stage.cost:
            price = f"{stage.cost[0].currency} {figure(stage.cost[0].per_million_tokens)}"
    if run.header.kind == "sweep":
        result = capacity_text(run.capacity)
    else:
        result = {True: "Targets met.", False: "Targets missed.", None: ""}[run.targets_met]
    if run.warnings:
        result += " See its warnings."
    engine_words = [run.header.server.engine, *run.header.labels.values()]
    if run.simulated:
        engine_words.insert(0, "simulated")
    if run.random_weights:
        engine_words.append("with random weights")
    engine = " ".join(filter(None, engine_words)) or "-"
    quality = percent(run.score.score if run.score else None)
    return [f"{number}. {name}", engine, load, goodput, price, quality, result.strip() or "-"]


def _overview(runs: Sequence[RecordedRun]) -> Table:
    rows = [_overview_row(number, run) for number, run in enumerate(runs, 1)]
    return Table(["Run", "Engine", "Load", "Goodput, requests/s", "A million tokens", "Quality", "Result"], rows)


def _facts(run: RecordedRun) -> Table:
    header = run.header
    server = run.header.server

    def listed(values: dict[str, object]) -> str:
        return ", ".join(f"{name}={value}" for name, value in values.items())

    facts = {
        "Started": header.started,
        "Record": run.path.name,
        "Endpoint": f"{server.url}, {server.api} API",
        "Engine": " ".join(filter(None, [server.engine, server.version])),
        "Weights": server.weights,
        "Revision": server.revision or (run.workload.revision and f"{run.workload.revision}, by the workload"),
        "Settings": listed({**server.settings}),
        "Server's hardware": listed({**server.hardware}),
        "Client": f"Tokenmill {header.tokenmill}, {listed({**header.client})}",
    }
    given = {"Labels": listed({**header.labels}), "Trace": header.trace, "Suite": header.suite}
    rows = [[name, value or "unknown"] for name, value in facts.items()]
    return Table([], rows + [[name, value] for name, value in given.items() if value])


def cautions(runs: Sequence[RecordedRun]) -> list[str]:
    """What a reader must know before any figure."""
    named = {f"run {number}": run for number, run in enumerate(runs, 1)}
    simulated = [name for name, run in named.items() if run.simulated]
    found = []
    if simulated:
        found = [simulated_text(f"The server of {', '.join(simulated)}")]
    random = [name for name, run in named.items() if run.random_weights]
    if random:
        found.append(random_weights_text(f"The server of {', '.join(random)}"))
    return [*found, *mismatches(named, judged_alike=False)]


def render_page(runs: Sequence[RecordedRun]) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    sections = [
        {
            "title": title(run),
            "colour": charts.COLOURS[number % len(charts.COLOURS)],
            "headline": headline(run),
            "warnings": list(filter(None, [unreal_notice(run), *run.warnings])),
            "tables": tables(run),
            "charts": list(charts.timeline(run.main.stats)) if run.main else [],
            "answers": [answer for answer in run.answers if answer.result != "right"][:_ANSWERS_SHOWN],
            "facts": _facts(run),
            "workload": yaml.safe_dump(
                run.header.workload, sort_keys=False, default_flow_style=None, allow_unicode=True
            ),
        }
        for number, run in enumerate(runs)
    ]
    return environment.from_string(Path(__file__).with_name("page.html").read_text()).render(
        cautions=cautions(runs),
        overview=_overview(runs),
        charts=list(charts.overview(runs)),
        unpriced=any(run.main for run in runs) and not any(run.main and run.main.summary.cost for run in runs),
        sections=sections,
    )


def is_page(data: bytes) -> bool:
    return b'<meta name="generator" content="Tokenmill">' in data[:1000]
