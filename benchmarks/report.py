"""Turns a folder of race results into table.md and chart.svg. Usage: report.py FOLDER"""

import json
import math
import sys
from collections.abc import Iterator
from html import escape
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from contenders import BASELINE, OURS, is_peer
from scenarios import SCENARIOS

COLOURS = {"int4": "#1f6feb", "int8": "#d9822b"}

Result = dict[str, Any]


class Row(NamedTuple):
    scenario: str
    ours: float
    peer: float
    setting: str

    @property
    def ratio(self) -> float:
        return self.ours / self.peer


def rows(result: Result) -> Iterator[Row]:
    """One for each scenario that llama.cpp ran."""
    for name, scores in result["scores"].items():
        peers = [(median(runs), server) for server, runs in scores.items() if is_peer(server)]
        if peers:
            peer, setting = max(peers)
            yield Row(scenario=name, ours=median(scores[OURS]), peer=peer, setting=setting)


def table(result: Result) -> str:
    ceiling = {name: median(each[name] for each in result["ceilings"]) / 1e9 for name in result["ceilings"][0]}
    quantization = result["quantization"]
    lines = [
        f"### {Path(result['model']).name}, {quantization}\n",
        "| Scenario | Tokenmill | llama.cpp | Its setting | Ratio | Share of the limit | Over the baseline |",
        "|---|--:|--:|---|--:|--:|--:|",
    ]
    against_peer = {row.scenario: f"{row.peer:.1f} | `{row.setting}` | {row.ratio:.2f}x" for row in rows(result)}
    for name, scores in result["scores"].items():
        scenario = SCENARIOS[name]
        ours = median(scores[OURS])
        cells = [
            f"{scenario.title} ({scenario.unit})",
            f"{ours:.1f}",
            against_peer.get(name, "| |"),
            f"{median(result['shares'][name]):.0%}",
            f"{ours / median(scores[BASELINE]):.2f}x" if BASELINE in scores else "",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    peaks_mib = {server: num_bytes / 2**20 for server, num_bytes in result["full_cache_peak_bytes"].items()}
    if peers := [(peak, server) for server, peak in peaks_mib.items() if is_peer(server)]:
        peak, setting = min(peers)
        lines.append(f"| Peak memory, full KV cache (MiB) | {peaks_mib[OURS]:,.0f} | {peak:,.0f} | `{setting}` | | | |")
    lines.append(
        f"\nRounds: {result['rounds']}. {result['machine']}. Ceilings: {ceiling['memory']:.0f} GB/s; "
        f"float32 {ceiling['float32']:.0f} and {quantization} {ceiling[quantization]:.0f} GMAC/s.\n"
    )
    return "\n".join(lines)


def chart(results: list[Result]) -> str:
    """Bars of our speed over llama.cpp's, with a panel for each model."""
    models = list(dict.fromkeys(result["model"] for result in results))
    top = math.ceil(max(row.ratio for result in results for row in rows(result)))
    names = [name for name in SCENARIOS if any(name in result["scores"] for result in results)]
    left, panel, pitch = 150, 230, 34
    scale, width, height = (panel - 50) / top, left + panel * len(models), 60 + pitch * len(names)
    parts = ['<rect width="100%" height="100%" fill="white"/>']

    def text(x: float, y: float, content: str, colour: str = "#222") -> None:
        parts.append(f'<text x="{x:.0f}" y="{y:.0f}" fill="{colour}">{escape(content)}</text>')

    text(8, 16, "Speed over llama.cpp's best setting (dashed line = 1x)")
    for index, (name, colour) in enumerate(COLOURS.items()):
        text(8 + 40 * index, 40, name, colour)
    for index, name in enumerate(names):
        text(8, 68 + pitch * index, SCENARIOS[name].title)
    for result in results:
        x, colour = left + panel * models.index(result["model"]), COLOURS[result["quantization"]]
        for row in rows(result):
            y = 51 + pitch * names.index(row.scenario) + 14 * list(COLOURS).index(result["quantization"])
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
    if against_peer := [result for result in results if any(rows(result))]:
        (folder / "chart.svg").write_text(chart(against_peer))
    return tables


if __name__ == "__main__":
    print(write_report(Path(sys.argv[1])))
