"""`tokenmill bench`."""

from pathlib import Path
from typing import Any

import typer

from tokenmill.cli.flags import given_flags, parse_flags, with_options
from tokenmill.cli.output import FAILED, JsonFile, Url, check_writable, show_run
from tokenmill.lab.workload.file import load_workload, read_changes
from tokenmill.lab.workload.schema import Load
from tokenmill.settings.lab import BenchSettings
from tokenmill.settings.units import flag_seconds

_IN_WORKLOAD = {
    "trace": ("trace",),
    "input_tokens": ("traffic", "input_tokens"),
    "output_tokens": ("traffic", "output_tokens"),
    "eval": ("quality", "suite"),
    **{name: ("load", name) for name in Load.model_fields},
}


@with_options(BenchSettings, Load)
def command(url: Url, json_file: JsonFile = None, **flags: Any) -> None:
    """Measure an endpoint's latency, goodput and cost under a workload."""
    settings = parse_flags(BenchSettings, flags)
    flags["duration"] = flags["duration"] and flag_seconds(flags["duration"])
    changes = {**read_changes(settings.set), **given_flags(flags, _IN_WORKLOAD)}
    if settings.eval:
        changes["quality", "under_load"] = True, "--eval"
    workload = load_workload(settings.workload, changes, settings.sweep, any_task=True)
    check_writable(json_file, [settings.record, workload.trace, Path(settings.workload or "")])
    # Imported here, so that --help and a mistyped flag answer at once.
    from tokenmill.cli.progress import LiveLine
    from tokenmill.lab.bench.run import run_bench

    progress = LiveLine(settings.sweep)
    try:
        run = run_bench(url, settings, workload, progress)
    finally:
        progress.clear()
    show_run(run, json_file)
    if not any(stage.succeeded or stage.cancelled for stage in run.stages if stage.role == "measure"):
        raise typer.Exit(FAILED)
