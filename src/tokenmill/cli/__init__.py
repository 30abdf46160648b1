"""The `tokenmill` command: one file a command, which parses and prints but decides nothing."""

import importlib
import logging
import sys
from collections.abc import Container
from typing import Annotated

import typer

from tokenmill.version import __version__

# Only the command that is asked for is imported, so that the list of them appears at once.
COMMANDS = {
    "serve": ("serve.command", "Serve a model."),
    "pull": ("pull.command", "Download a model and pin its commit."),
    "models": ("models.app", "List and remove cached models."),
    "batch": ("batch.command", "Run a file of requests, with no server."),
    "quality": ("quality.command", "Measure what quantization costs."),
    "gateway": ("gateway.command", "Put keys, limits and failover in front of servers."),
    "keys": ("keys.app", "Create, list and revoke the gateway's API keys."),
    "usage": ("usage.command", "Show what the gateway's callers have used."),
    "store": ("store.app", "Back up and restore the gateway's keys and usage."),
    "probe": ("probe.command", "Check a gateway from outside."),
    "up": ("fleet.up", "Start a fleet, or change it to match its file."),
    "status": ("fleet.status", "Show a fleet's replicas, and what is wrong."),
    "logs": ("fleet.logs", "Print a fleet's logs."),
    "rollout": ("rollout.app", "Bring in a new version behind tests and a canary."),
    "down": ("fleet.down", "Drain and stop a fleet."),
    "export": ("export.app", "Write files for Kubernetes, Prometheus and Grafana."),
    "init": ("init.command", "Write a workload file to edit."),
    "plan": ("plan.command", "Predict a deployment's memory, speed and cost."),
    "smoke": ("smoke.command", "Check that an endpoint works."),
    "bench": ("bench.command", "Measure an endpoint's latency, goodput and cost."),
    "eval": ("evaluate.command", "Grade an endpoint's answers."),
    "diagnose": ("diagnose.command", "Say why a service misses its targets."),
    "tune": ("tune.command", "Find the settings with the best goodput."),
    "compare": ("compare.command", "Say what changed from one run to another."),
    "report": ("report.command", "Make one HTML page of some runs."),
}
# The first may be left out.
_SUBCOMMANDS = {"rollout": ("start", "history", "undo"), "models": ("list", "rm")}


def _print_version(asked: bool) -> None:
    if asked:
        print(f"tokenmill {__version__}")
        raise typer.Exit


def _root(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Serve open language models, and size, measure and tune any deployment."""


def build(wanted: Container[str] = COMMANDS) -> typer.Typer:
    """The commands that are not wanted are only listed."""
    app = typer.Typer(
        callback=_root,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name, (place, summary) in COMMANDS.items():
        module, attribute = place.split(".")
        if name not in wanted:
            app.command(name, short_help=summary)(lambda: None)
            continue
        imported = importlib.import_module(f"{__name__}.{module}")
        found = getattr(imported, attribute)
        if isinstance(found, typer.Typer):
            app.add_typer(found, name=name, short_help=summary)
        else:
            app.command(name, short_help=summary, cls=getattr(imported, "RawArguments", None))(found)
    return app


def _normalised(name: str, rest: list[str]) -> list[str]:
    from tokenmill.cli.flags import with_json_file

    if name in _SUBCOMMANDS:
        subcommands = _SUBCOMMANDS[name]
        # The first is the default.
        if not rest or rest[0] not in (*subcommands, "--help", "-h"):
            rest = [subcommands[0], *rest]
    return [name, *with_json_file(rest)]


def main() -> None:
    # After a leading --, the parser would run a command that is only listed.
    arguments = sys.argv[2:] if sys.argv[1:2] == ["--"] else sys.argv[1:]
    if not arguments or arguments[0] not in COMMANDS:
        build(())(arguments, prog_name="tokenmill")
        return
    from tokenmill.errors import TokenmillError
    from tokenmill.escaping import escape_logs, escaped

    escape_logs()
    logger = logging.getLogger("tokenmill")
    logger.setLevel(logging.INFO)
    logger.addHandler(logging.StreamHandler())
    try:
        build(arguments[:1])(_normalised(arguments[0], arguments[1:]), prog_name="tokenmill")
    except TokenmillError as error:
        sys.exit(escaped(f"Error: {error}"))
