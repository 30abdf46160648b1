"""`tokenmill up`, `status`, `logs` and `down`."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tokenmill.cli.flags import parse_flags, with_options
from tokenmill.cli.output import (
    FAILED,
    INTERRUPTED,
    UNDECIDED,
    JsonFile,
    check_writable,
    say,
    show,
    warnings_text,
    write_json,
)
from tokenmill.errors import SettingsError, TokenmillError
from tokenmill.escaping import join_lines
from tokenmill.settings.control import ChangeSettings, DownSettings, LogsSettings, UpSettings

if TYPE_CHECKING:
    from collections.abc import Callable

    from tokenmill.fleet.folder import FleetFolder
    from tokenmill.fleet.logs import Logs
    from tokenmill.fleet.status import Status
    from tokenmill.fleet.submit import ProposedChange

FleetPath = Annotated[Path, typer.Argument(metavar="FILE", help="The fleet file.")]
FleetName = Annotated[
    str | None, typer.Argument(metavar="[FLEET]", help="A fleet's name or file. Unset: the only one that is up.")
]
DEFAULT_FILE = Path("fleet.yaml")


def _report(status: "Status", json_file: Path | None) -> None:
    from tokenmill.fleet.tables import status_blocks

    write_json(json_file, status)
    show(status_blocks(status), json_file)


def _follow(folder: "FleetFolder", events: "Logs", timeout: float | None, json_file: Path | None) -> "Status":
    from tokenmill.fleet.waiting import wait

    try:
        status = wait(folder, events, say, timeout)
    except KeyboardInterrupt:
        say("The change goes on. See `tokenmill status`.")
        raise typer.Exit(INTERRUPTED) from None
    _report(status, json_file)
    if status.condition in ("changing", "trouble"):
        raise typer.Exit(UNDECIDED if status.condition == "changing" else FAILED)
    return status


def _rehearse(proposal: "ProposedChange", json_file: Path | None) -> None:
    from tokenmill.fleet.tables import fit_blocks

    blocks, faults = fit_blocks(proposal.wanted)
    specs = {name: order.spec for name, order in proposal.wanted.orders.items()}
    pinned = {name: {"model": own.model, "commit": own.commit, "forms": own.forms} for name, own in specs.items()}
    found = {"changes": proposal.changes, "warnings": proposal.warnings, "faults": faults, "deployments": pinned}
    write_json(json_file, {"name": proposal.folder.name, **found})
    changes = join_lines(proposal.changes) or "Nothing would change."
    show([*blocks, changes, warnings_text(proposal.warnings), "This was a dry run."], json_file)
    if faults:
        raise typer.Exit(FAILED)


def change(
    folder: "FleetFolder", propose: "Callable[[], ProposedChange]", settings: ChangeSettings, json_file: Path | None
) -> None:
    """Stores a change, and sees it through."""
    from tokenmill.fleet.logs import Logs
    from tokenmill.fleet.waiting import ensure_controller

    if settings.dry_run:
        return _rehearse(propose(), json_file)
    with folder.changing():
        proposal = propose()
        events = Logs(folder, "controller", 0)
        proposal.commit()
    for line in (*proposal.changes, *(f"Warning: {each}" for each in proposal.warnings)):
        say(line)
    if isinstance(settings, UpSettings) and settings.foreground:
        from tokenmill.fleet.controller import control

        if not control(folder):
            raise SettingsError(f"The change was taken, but process {folder.controller()} is already the controller.")
        return None
    ensure_controller(folder)
    if settings.wait:
        if proposal.was_turned_back(_follow(folder, events, settings.timeout, json_file)):
            raise typer.Exit(FAILED)
    elif json_file:
        from tokenmill.fleet.status import read_status

        write_json(json_file, read_status(folder))
    return None


@with_options(UpSettings)
def up(file: FleetPath = DEFAULT_FILE, json_file: JsonFile = None, **flags: Any) -> None:
    """Start the replicas and the gateway that a fleet file declares, or change them to match it."""
    settings = parse_flags(UpSettings, flags)
    # Imported here, so that --help and a mistyped flag answer at once.
    from tokenmill.fleet.folder import FleetFolder
    from tokenmill.fleet.submit import FleetFile, propose

    check_writable(json_file, [file])
    own = FleetFile.read(file, settings.ray)
    change(FleetFolder(own.name), lambda: propose(own, "update", settings.dry_run), settings, json_file)


def status(fleet: FleetName = None, json_file: JsonFile = None) -> None:
    """Show a fleet's deployments and replicas as they are now, and what is wrong."""
    from tokenmill.fleet.folder import FleetFolder
    from tokenmill.fleet.status import read_status

    found = read_status(FleetFolder.find(fleet))
    _report(found, json_file)
    if not found.is_well:
        raise typer.Exit(FAILED)


@with_options(LogsSettings)
def logs(
    fleet: FleetName = None,
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="A deployment, a replica, gateway or controller.")
    ] = None,
    **flags: Any,
) -> None:
    """Print the logs of a fleet's processes. FLEET may be left out before NAME."""
    settings = parse_flags(LogsSettings, flags)
    from tokenmill.fleet.folder import FleetFolder
    from tokenmill.fleet.logs import Logs

    try:
        folder = FleetFolder.find(fleet)
    except TokenmillError:
        if name or not fleet or Path(fleet).suffix in (".yaml", ".yml"):
            raise
        folder = FleetFolder.find(None)
        name = fleet
    own = Logs(folder, name, settings.tail)
    while True:
        for process, line in own.new_lines():
            show([line if process == name else f"{process} | {line}"], None)
        if not settings.follow:
            return
        time.sleep(0.25)


@with_options(DownSettings)
def down(fleet: FleetName = None, json_file: JsonFile = None, **flags: Any) -> None:
    """Let open requests finish, then stop a fleet's gateway, replicas and controller."""
    settings = parse_flags(DownSettings, flags)
    from tokenmill.fleet.folder import FleetFolder
    from tokenmill.fleet.logs import Logs
    from tokenmill.fleet.waiting import take_down

    folder = FleetFolder.find(fleet)
    events = Logs(folder, "controller", 0)
    take_down(folder, settings.force)
    _follow(folder, events, None, json_file)
