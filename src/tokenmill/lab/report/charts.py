"""The report's charts, as SVG that needs no script or font file."""

import io
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from tokenmill.lab.runs.capacity import held, load_of
from tokenmill.lab.runs.run import RecordedRun
from tokenmill.lab.runs.summary import Summary
from tokenmill.lab.runs.tally import StageStats
from tokenmill.lab.workload.schema import LATENCIES, Latency

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#666666")
_MARKERS = "osD^vP"
_RED = "#c0392b"
_STYLE = {
    "svg.fonttype": "none",
    "font.size": 9,
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
}
_MOST_DOTS = 1500


@dataclass(frozen=True)
class Chart:
    title: str
    svg: str


def _chart(title: str, draw: Callable[[Axes], object], x: str, y: str, log: bool = False) -> Chart:
    # The browser draws the text, so a glyph that the layout's font lacks does not matter.
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):  # type: ignore[arg-type]
        drawing = Figure(figsize=(5.6, 3.2), layout="constrained")
        axes = drawing.subplots()
        draw(axes)
        axes.set(xlabel=x, ylabel=y)
        if log and axes.dataLim.y1 > 8 * axes.dataLim.y0 > 0:
            axes.set_yscale("log")
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
            axes.yaxis.set_minor_formatter(NullFormatter())
        else:
            axes.set_ylim(0, 1.1 * axes.dataLim.y1 if axes.dataLim.y1 > 0 else 1)
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10f}".rstrip("0").rstrip(".")))
        if axes.get_legend_handles_labels()[0]:
            drawing.legend(loc="outside upper center", ncols=4)
        svg = io.StringIO()
        drawing.savefig(svg, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return Chart(title, svg.getvalue()[svg.getvalue().index("<svg") :])


def _against_load(
    runs: Sequence[tuple[int, RecordedRun]], value: Callable[[Summary], float | None]
) -> Callable[[Axes], None]:
    def draw(axes: Axes) -> None:
        for number, run in runs:
            colour = COLOURS[number % len(COLOURS)]
            marker = _MARKERS[number % len(_MARKERS)]
            stages = sorted((stage for stage in run.stages if stage.role == "measure"), key=load_of)

            label = f"Run {number + 1}, {'simulated' if run.simulated else run.cache}"
            if run.random_weights:
                label += ", random weights"
            axes.plot([], [], marker, color=colour, label=label)
            for stage in stages:
                y = value(stage)
                if y is not None:
                    fill = colour if held(stage) else "white"
                    axes.plot(load_of(stage), y, marker, color=colour, markerfacecolor=fill, clip_on=False)
            found = run.capacity
            if found:
                axes.axvline(found.value, color=colour, linewidth=1)
                if found.low is not None and found.high is not None:
                    axes.axvspan(found.low, found.high, color=colour, alpha=0.08, linewidth=0)
        axes.set_xlim(0, 1.1 * axes.dataLim.x1 if axes.dataLim.x1 > 0 else 1)

    return draw


def _latency_chart(runs: Sequence[tuple[int, RecordedRun]], latency: Latency, unit: str) -> Chart:
    targets = [run.workload.targets.limits(latency) for _, run in runs]
    name = next((name for name in ("p95", "p99", "p90", "p50") if any(name in each for each in targets)), "p95")

    def latency_ms(stage: Summary) -> float | None:
        return getattr(getattr(stage, f"{latency}_ms"), name, None)

    def draw(axes: Axes) -> None:
        _against_load(runs, latency_ms)(axes)
        for index, limit in enumerate({each[name] for each in targets if name in each}):
            axes.axhline(limit * 1000, color=_RED, linestyle="--", linewidth=1, label=None if index else "Target")

    return _chart(f"{LATENCIES[latency].capitalize()} against load", draw, unit, f"{name}, ms", log=True)


def overview(runs: Sequence[RecordedRun]) -> Iterator[Chart]:
    """Users and rates are different loads, so each has its own charts."""
    for unit, closed in (("Requests/s offered", False), ("Users", True)):
        own = [
            (n, run)
            for n, run in enumerate(runs)
            if run.main and bool(run.main.summary.load.get("concurrency")) == closed
        ]
        if not own:
            continue
        usual = ["e2e"]
        if any(run.workload.task == "generate" for _, run in own):
            usual = ["ttft", "tpot"]
        for latency in LATENCIES:
            if latency in usual or any(run.workload.targets.limits(latency) for _, run in own):
                yield _latency_chart(own, latency, unit)
        goodput = _against_load(own, lambda stage: stage.goodput_per_s)
        yield _chart("Goodput against load", goodput, unit, "Requests/s within target")
        for currency in dict.fromkeys(
            run.workload.prices.currency for _, run in own if run.main and run.main.summary.cost
        ):
            priced = [(number, run) for number, run in own if run.workload.prices.currency == currency]
            cost = _against_load(priced, lambda stage: stage.cost[0].per_million_tokens if stage.cost else None)
            yield _chart("Cost against load", cost, unit, f"{currency} a million tokens")


def timeline(tally: StageStats) -> Iterator[Chart]:
    sample = tally.sample
    seconds = "Seconds into the run"
    if not sample:
        return

    def requests(axes: Axes) -> None:
        shown = sample[:: math.ceil(len(sample) / _MOST_DOTS)]
        for label, colour, marker, kept in (
            ("Within target", COLOURS[0], ".", [each.request for each in shown if each.good]),
            ("Too slow", COLOURS[1], ".", [e.request for e in shown if not e.good and e.request.outcome == "ok"]),
            ("Cancelled", COLOURS[-1], ".", [each.request for each in shown if each.request.outcome == "cancelled"]),
            ("Failed, at its end", _RED, "x", [each.request for each in shown if each.request.failed]),
        ):
            if kept:
                times = [each.e2e_ms if each.failed or each.ttft_ms is None else each.ttft_ms for each in kept]
                axes.plot([each.start_s for each in kept], times, marker, color=colour, label=label)

    def load(axes: Axes) -> None:
        times = np.linspace(0, tally.seconds, 400)
        starts, ends = np.sort([(each.request.start_s, each.request.end_s) for each in sample], axis=0).T
        open_now = np.searchsorted(starts, times, "right") - np.searchsorted(ends, times)
        label = "Open, by the client"
        if len(sample) < tally.requests:
            label += " (sampled)"
        axes.plot(times, open_now * tally.requests / len(sample), color=COLOURS[0], label=label)
        for signal, colour in (("running", COLOURS[2]), ("waiting", COLOURS[1])):
            points = [(at, found[signal]) for at, found in tally.server if signal in found]
            if points:
                axes.plot(*zip(*points, strict=True), color=colour, label=f"Server: {signal}")

    has_tokens = any(each.request.ttft_ms is not None for each in sample)
    yield _chart(f"Timeline of {'first tokens' if has_tokens else 'replies'}", requests, seconds, "ms", log=True)
    yield _chart("Timeline of requests", load, seconds, "Requests")
    usage = [(at, 100 * found["kv_usage"]) for at, found in tally.server if "kv_usage" in found]
    if usage:
        line = list(zip(*usage, strict=True))
        yield _chart("Timeline of the KV cache", lambda axes: axes.plot(*line, color=COLOURS[2]), seconds, "% in use")
