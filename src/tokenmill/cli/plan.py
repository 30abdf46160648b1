"""`tokenmill plan`."""

import gc
from pathlib import Path
from typing import Annotated, Any

import typer

from tokenmill.cli.flags import given_flags, parse_flags, with_options
from tokenmill.cli.output import JsonFile, check_writable, show, write_json
from tokenmill.lab.workload.file import load_workload, read_changes
from tokenmill.settings.lab import PlanSettings

_IN_WORKLOAD = {
    "input_tokens": ("traffic", "input_tokens"),
    "output_tokens": ("traffic", "output_tokens"),
    "concurrency": ("load", "concurrency"),
    "rate": ("load", "rate"),
}


@with_options(PlanSettings)
def command(
    model: Annotated[
        str | None, typer.Argument(metavar="MODEL", help="A Hub id, a folder or a config.json. Unset: the workload's.")
    ] = None,
    json_file: JsonFile = None,
    **flags: Any,
) -> None:
    """Predict a deployment's memory, speed and cost, or search for the cheapest. No weights are downloaded."""
    settings = parse_flags(PlanSettings, flags)
    workload = load_workload(settings.workload, {**read_changes(settings.set), **given_flags(flags, _IN_WORKLOAD)})
    check_writable(json_file, [Path(settings.workload or "")])
    # Imports and simulations make many small objects, and collecting them as they come takes a fifth of the time.
    gc.set_threshold(200_000)
    # Imported here, so that --help and a mistyped flag answer at once.
    from tokenmill.lab.plan.planner import make_plan
    from tokenmill.lab.plan.tables import blocks

    plan = make_plan(model, settings, workload)
    write_json(json_file, plan)
    show(blocks(plan), json_file)
