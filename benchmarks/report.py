"""Turns a folder of race results into table.md and chart.svg. Usage: report.py FOLDER"""

import json
import math
import sys
from collections.abc import Iterator
from html import escape
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from scenarios import SCENARIOS

OURS = "tokenmill"
COLOURS = {"int4": "#1f6feb", "int8": "#d9822b"}

Result = dict[str, Any]


class Row(NamedTuple):
    scenario: str
    ours: float
    peer: float
    setting: str
    share: float

    @property
    def ratio(self) -> float:
        return self.ours / self.peer


def rows(result: Result) -> Iterator[Row]:
    for name, scores in result["scores"].items():
        peer, setting = max((median(runs), server) for server, runs in scores.items() if server != OURS)
        ours = median(scores[OURS])
        yield Row(name, ours, peer, setting, ours / median(result["bounds"][name]))


def table(result: Result) -> str:
    ceiling = {name: median(each[name] for each in result["ceilings"]) / 1e9 for name in result["ceilings"][0]}
    peaks = {server: max(values) / 2**20 for server, values in result["peak_bytes"].items()}
    quantization = result["quantization"]
    lines = [
        f"### {Path(result['model']).name}, {quantization}\n",
        "| Scenario | Tokenmill | llama.cpp | Its setting | Ratio | Share of the limit |",
        "|---|--:|--:|---|--:|--:|",
    ]
    for row in rows(result):
        scenario = SCENARIOS[row.scenario]
        figures = f"{row.ours:.1f} | {row.peer:.1f} | `{row.setting}` | {row.ratio:.2f}x | {row.share:.0%}"
        lines.append(f"| {scenario.title} ({scenario.unit}) | {figures} |")
    peak, setting = min((value, server) for server, value in peaks.items() if server != OURS)
    lines += [
        f"| Peak memory (MiB) | {peaks[OURS]:,.0f} | {peak:,.0f} | `{setting}` | | |\n",
        f"Rounds: {len(result['ceilings'])}. {result['machine']}. Ceilings: {ceiling['memory']:.0f} GB/s; "
        f"float32 {ceiling['float32']:.0f} and {quantization} {ceiling[quantization]:.0f} GMAC/s.\n",
    ]
    return "\n".join(lines)


def chart(results: list[Result]) -> str:
    """Bars of our speed over llama.cpp's, with a panel for each model."""
    models = list(dict.fromkeys(result["model"] for result in results))
    top = math.ceil(max(row.ratio for result in results for row in rows(result)))
    left, panel, pitch = 150, 230, 34
    scale, width, height = (panel - 50) / top, left + panel * len(models), 60 + pitch * len(SCENARIOS)
    parts = ['<rect width="100%" height="100%" fill="white"/>']

    def text(x: float, y: float, content: str, colour: str = "#222") -> None:
        parts.append(f'<text x="{x:.0f}" y="{y:.0f}" fill="{colour}">{escape(content)}</text>')

    text(8, 16, "Speed over llama.cpp's best setting (dashed line = 1x)")
    for index, (name, colour) in enumerate(COLOURS.items()):
        text(8 + 40 * index, 40, name, colour)
    for index, scenario in enumerate(SCENARIOS.values()):
        text(8, 68 + pitch * index, scenario.title)
    for result in results:
        x, colour = left + panel * models.index(result["model"]), COLOURS[result["quantization"]]
        for row in rows(result):
            y = 51 + pitch * list(SCENARIOS).index(row.scenario) + 14 * list(COLOURS).index(result["quantization"])
            parts.append(f'<rect x="{x}" y="{y}" width="{row.ratio * scale:.0f}" height="12" fill="{colour}"/>')
            text(x + row.ratio * scale + 4, y + 10, f"{row.ratio:.1f}x")
    for index, model in enumerate(models):
        text(left + panel * index, 40, Path(model).name)
        line = f"M{left + panel * index + scale:.0f} 46V{height - 8}"
        parts.append(f'<path d="{line}" stroke="#222" stroke-dasharray="3"/>')
    attributes = f'xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif"'
    return "\n".join([f'<svg {attributes} font-size="12">', *parts, "</svg>\n"])


def write_report(folder: Path) -> str:
    results = [json.loads(path.read_text()) for path in sorted(folder.glob("*-int[48].json"))]
    same_file = [json.loads(path.read_text()) for path in sorted(folder.glob("*.gguf.json"))]
    tables = "\n".join(map(table, results + same_file))
    (folder / "table.md").write_text(tables)
    if results:
        (folder / "chart.svg").write_text(chart(results))
    return tables


if __name__ == "__main__":
    print(write_report(Path(sys.argv[1])))
