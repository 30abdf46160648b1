"""`tokenmill compare`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tokenmill.cli.flags import parse_flags, with_options
from tokenmill.cli.output import FAILED, UNDECIDED, JsonFile, check_writable, show, warnings_text, write_json
from tokenmill.escaping import join_lines
from tokenmill.lab.workload.file import load_workload
from tokenmill.settings.lab import CompareSettings


@with_options(CompareSettings)
def command(
    a: Annotated[Path, typer.Argument(metavar="A", help="The baseline's record, or its --json file.")],
    b: Annotated[Path, typer.Argument(metavar="B", help="The run to be judged.")],
    json_file: JsonFile = None,
    **flags: Any,
) -> None:
    """Say what changed from one run to another, and whether the second meets its targets and quality bar."""
    settings = parse_flags(CompareSettings, flags)
    # Imported here, so that --help and a mistyped flag answer at once.
    from tokenmill.lab.compare.tables import tables
    from tokenmill.lab.compare.verdict import compare
    from tokenmill.lab.report.wording import random_weights_text, simulated_text
    from tokenmill.lab.runs.record import find_record

    check_writable(json_file, [a, b, find_record(a), find_record(b)])
    workload = None
    if settings.workload:
        workload = load_workload(settings.workload, any_task=True)
    found = compare(a, b, workload, settings.max_regression)
    write_json(json_file, found)
    runs = join_lines([f"A: {a}", f"B: {b}"])
    notices = []
    if found.simulated:
        notices.append(simulated_text(f"The server of {' and '.join(found.simulated)}"))
    if found.random_weights:
        notices.append(random_weights_text(f"The server of {' and '.join(found.random_weights)}"))
    show([*notices, runs, *tables(found), warnings_text(found.warnings), f"Verdict: {found.verdict}"], json_file)
    raise typer.Exit({"pass": 0, "fail": FAILED, "undecided": UNDECIDED}[found.verdict])
