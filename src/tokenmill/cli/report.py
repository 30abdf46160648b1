"""`tokenmill report`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from tokenmill.cli.output import check_writable, writing


def command(
    paths: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Records of runs, or their --json files.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The page to write.")] = Path(
        "report.html"
    ),
    csv: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write every request and answer as CSV.")
    ] = None,
) -> None:
    """Make one HTML page of some runs, which works offline."""
    # Imported here, so that --help and a mistyped flag answer at once.
    from tokenmill.lab.report.page import render_page
    from tokenmill.lab.report.sheet import write_sheet
    from tokenmill.lab.runs.run import load_run

    runs = [load_run(path) for path in paths]
    inputs = [*paths, *(run.path for run in runs)]
    check_writable(output, inputs)
    check_writable(csv, [*inputs, output])
    page = render_page(runs)
    with writing(output) as file:
        file.write(page)
    if csv:
        # Without the mark, Excel does not read it as UTF-8.
        with writing(csv, "utf-8-sig") as file:
            write_sheet([run.path for run in runs], file)
    print(f"Wrote {output}{f' and {csv}' if csv else ''}.", file=sys.stderr)
