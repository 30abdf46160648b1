"""The `tokenmill` command: one file a command, which parses and prints but decides nothing."""

import logging
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from tokenmill.cli import (
    batch,
    bench,
    compare,
    diagnose,
    evaluate,
    export,
    fleet,
    gateway,
    init,
    keys,
    models,
    plan,
    probe,
    pull,
    quality,
    report,
    rollout,
    serve,
    smoke,
    tune,
    usage,
)
from tokenmill.cli.flags import repeat_list_flags
from tokenmill.errors import TokenmillError
from tokenmill.settings import ServerSettings

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command("serve")(serve.command)
app.command("pull")(pull.command)
app.add_typer(models.app, name="models")
app.command("gateway")(gateway.command)
app.add_typer(keys.app, name="keys")
app.command("usage")(usage.command)
app.command("probe")(probe.command)
app.command("up")(fleet.up)
app.command("status")(fleet.status)
app.command("logs")(fleet.logs)
app.add_typer(rollout.app, name="rollout")
app.command("down")(fleet.down)
app.add_typer(export.app, name="export")
app.command("batch")(batch.command)
app.command("quality")(quality.command)
app.command("init")(init.command)
app.command("plan")(plan.command)
app.command("smoke")(smoke.command)
app.command("bench")(bench.command)
app.command("eval")(evaluate.command)
app.command("diagnose")(diagnose.command)
app.command("tune")(tune.command)
app.command("compare")(compare.command)
app.command("report")(report.command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"tokenmill {version('tokenmill')}")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Serve open language models, and size, measure and tune any deployment."""


def main() -> None:
    logger = logging.getLogger("tokenmill")
    logger.setLevel(logging.INFO)
    logger.addHandler(logging.StreamHandler())
    arguments = sys.argv[1:]
    if arguments[:1] in (["serve"], ["batch"]):
        arguments = repeat_list_flags(ServerSettings, arguments)
    elif arguments[:1] == ["rollout"]:
        arguments[1:] = rollout.with_start(arguments[1:])
    try:
        app(arguments, prog_name="tokenmill")
    except TokenmillError as error:
        sys.exit(f"Error: {error}")
