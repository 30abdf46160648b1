"""`tokenmill tune`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tokenmill.cli.flags import parse_flags, with_options
from tokenmill.cli.output import (
    FAILED,
    INTERRUPTED,
    UNDECIDED,
    JsonFile,
    check_writable,
    show,
    write_json,
)
from tokenmill.lab.workload.file import load_workload, read_changes
from tokenmill.settings.lab import TuneSettings


@with_options(TuneSettings)
def command(
    model: Annotated[
        str | None, typer.Argument(metavar="MODEL", help="A Hub id or a folder. Unset: the config's or the workload's.")
    ] = None,
    json_file: JsonFile = None,
    **flags: Any,
) -> None:
    """Start an engine, try settings one at a time, and write the config with the best goodput."""
    settings = parse_flags(TuneSettings, flags)
    workload = load_workload(settings.workload, read_changes(settings.set))
    # Imported here, so that --help and a mistyped flag answer at once.
    from tokenmill.cli.progress import LiveLine
    from tokenmill.lab.tune.report import blocks
    from tokenmill.lab.tune.run import run_tune
    from tokenmill.lab.tune.state import FILES

    own = [settings.output / name for name in FILES]
    check_writable(json_file, [settings.config, workload.trace, Path(settings.workload or ""), *own])
    progress = LiveLine(sweep=False)
    try:
        outcome = run_tune(model, settings, workload, progress)
    finally:
        progress.clear()
    write_json(json_file, outcome)
    show(blocks(outcome), json_file)
    if outcome.ended != "done":
        raise typer.Exit(INTERRUPTED if outcome.ended == "interrupted" else UNDECIDED)
    if not outcome.targets_met or outcome.quality_met is False:
        raise typer.Exit(FAILED)
