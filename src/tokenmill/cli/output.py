"""What commands print and write."""

import contextlib
import contextvars
import io
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TextIO

import msgspec
import typer

from tokenmill.errors import FileError
from tokenmill.escaping import Lines, escaped_json, join_lines
from tokenmill.files import holds_other, open_whole
from tokenmill.table import Table

if TYPE_CHECKING:
    from tokenmill.lab.runs.run import RecordedRun

FAILED = 3
UNDECIDED = 4
INTERRUPTED = 130

Url = Annotated[str, typer.Argument(metavar="URL", help="An OpenAI- or Anthropic-compatible endpoint.")]

_command = contextvars.ContextVar[str]("command")


class _Result(msgspec.Struct):
    result_of: str


def is_stdout(path: Path | None) -> bool:
    return str(path) == "-"


def check_writable(path: Path | None, others: Iterable[Path | None] = ()) -> None:
    """Before a long run, not after it. `others` are files that it must not replace."""
    if path is None or is_stdout(path):
        return
    if not path.is_dir() and any(other and other.resolve() == path.resolve() for other in others):
        raise FileError(f"{path} is also one of this command's other files. Give another name.")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if path.is_dir():
        raise FileError(f"Cannot write {path}: it is a folder.")
    if not folder.is_dir() or not os.access(path if path.exists() else folder, os.W_OK):
        raise FileError(f"Cannot write {path}: its folder is not writable.")


def check_new(path: Path, force: bool) -> None:
    if not is_stdout(path) and path.exists() and not force:
        raise FileError(f"{path} exists. Give another name, or --force.")


def check_named(path: Path, name: str, why: str) -> None:
    if is_stdout(path):
        raise FileError(f"{name} {why}, so it cannot be standard output.")


def _replaceable(context: typer.Context, path: Path | None) -> Path | None:
    """In `--json fleet.yaml`, the file may have been meant as the command's argument."""
    name = context.command_path.partition(" ")[2]
    _command.set(name)
    check_writable(path)
    if not path or is_stdout(path):
        return path
    if holds_other(path, lambda data: msgspec.json.decode(data, type=_Result).result_of == name):
        raise FileError(
            f"--json would replace {path}, which is no earlier result of {name}. Give another name, or put --json last."
        )
    return path


JsonFile = Annotated[
    Path | None,
    typer.Option("--json", metavar="[FILE]", callback=_replaceable, help="Write the result as JSON, or print it."),
]


@contextlib.contextmanager
def printing() -> Iterator[TextIO]:
    try:
        yield sys.stdout
        sys.stdout.flush()
    except BrokenPipeError:
        # Its reader has seen enough, which typer takes quietly.
        raise
    except OSError as error:
        # Else Python would try again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise FileError(f"Cannot write to standard output: {error.strerror}.") from None


@contextlib.contextmanager
def writing(path: Path, encoding: str = "utf-8") -> Iterator[TextIO]:
    if is_stdout(path):
        with printing() as out:
            if not out.isatty():
                yield out
                return
            held = io.StringIO(newline=None)
            yield held
            out.write(join_lines(held.getvalue().split("\n")))
        return
    try:
        with open_whole(path) as raw:
            file = io.TextIOWrapper(raw, encoding, "replace", newline="")
            yield file
            file.detach()
    except OSError as error:
        raise FileError(f"Cannot write {path}: {error.strerror}.") from None


def json_text(value: object) -> str:
    return escaped_json(msgspec.json.format(msgspec.json.encode(value))).decode() + "\n"


def write_json(path: Path | None, result: object) -> None:
    if path:
        with writing(path) as file:
            file.write(json_text({"version": 1, "result_of": _command.get(), **msgspec.to_builtins(result)}))


def show(blocks: Iterable[Table | str | None], json_file: Path | None) -> None:
    """On standard error if the JSON has standard output. Text is one line, unless `join_lines` made it."""
    text = "\n\n".join(str(each) if isinstance(each, Table) else join_lines([each]) for each in blocks if each)
    with contextlib.nullcontext(sys.stderr) if is_stdout(json_file) else printing() as out:
        print(text.encode(out.encoding, "replace").decode(out.encoding), file=out)


def say(text: str) -> None:
    """Prints a remark on standard error."""
    print(join_lines([text]), file=sys.stderr, flush=True)


def warnings_text(warnings: Iterable[str]) -> Lines:
    return join_lines(f"Warning: {warning}" for warning in warnings)


def show_run(run: "RecordedRun", json_file: Path | None) -> None:
    from tokenmill.lab.report.tables import headline, tables, title, unreal_notice

    try:
        write_json(json_file, run.result())
    finally:
        top = [unreal_notice(run), title(run)]
        show([*top, *tables(run), warnings_text(run.warnings), headline(run), f"Record: {run.path}"], json_file)
    if run.interrupted:
        raise typer.Exit(INTERRUPTED)
