"""What commands print and write."""

import contextlib
import contextvars
import io
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TextIO

import msgspec
import typer

from tokenmill.errors import FileError
from tokenmill.files import open_whole
from tokenmill.table import Table

if TYPE_CHECKING:
    from tokenmill.lab.runs.run import Run

FAILED, UNDECIDED, INTERRUPTED = 3, 4, 130

Url = Annotated[str, typer.Argument(metavar="URL", help="An OpenAI- or Anthropic-compatible endpoint.")]

_LARGEST_RESULT = 64 << 20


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
    if path.is_dir() or not folder.is_dir() or not os.access(path if path.exists() else folder, os.W_OK):
        raise FileError(f"Cannot write {path}: {'it is a folder' if path.is_dir() else 'its folder is not writable'}.")


def check_new(path: Path, force: bool) -> None:
    if not is_stdout(path) and path.exists() and not force:
        raise FileError(f"{path} exists. Give another name, or --force.")


def check_named(path: Path, name: str, why: str) -> None:
    if is_stdout(path):
        raise FileError(f"{name} {why}, so it cannot be standard output.")


def holds_other(path: Path | None, is_own: Callable[[bytes], bool]) -> bool:
    """Whether writing there would lose something other than this command's earlier output."""
    if not path or is_stdout(path) or not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            return bool(data := file.read(_LARGEST_RESULT)) and not is_own(data)
    except (OSError, ValueError, RecursionError):
        return True


def _replaceable(context: typer.Context, path: Path | None) -> Path | None:
    """In `--json fleet.yaml`, the file may have been meant as the command's argument."""
    _command.set(name := context.command_path.partition(" ")[2])
    check_writable(path)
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
            yield out
        return
    try:
        with open_whole(path) as raw, io.TextIOWrapper(raw, encoding, "replace", newline="") as file:
            yield file
    except OSError as error:
        raise FileError(f"Cannot write {path}: {error.strerror}.") from None


def json_text(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value)).decode() + "\n"


def write_json(path: Path | None, result: object) -> None:
    if path:
        with writing(path) as file:
            file.write(json_text({"version": 1, "result_of": _command.get(), **msgspec.to_builtins(result)}))


def show(blocks: Iterable[Table | str | None], json_file: Path | None) -> None:
    """On standard error if the JSON has standard output."""
    text = re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", " ", "\n\n".join(map(str, filter(None, blocks))))
    with contextlib.nullcontext(sys.stderr) if is_stdout(json_file) else printing() as out:
        print(text.encode(out.encoding, "replace").decode(out.encoding), file=out)


def warnings_text(warnings: Iterable[str]) -> str:
    return "\n".join(f"Warning: {warning}" for warning in warnings)


def show_run(run: "Run", json_file: Path | None) -> None:
    from tokenmill.lab.report.tables import headline, tables, title

    try:
        write_json(json_file, run.result())
    finally:
        show([title(run), *tables(run), warnings_text(run.warnings), headline(run), f"Record: {run.path}"], json_file)
    if run.interrupted:
        raise typer.Exit(INTERRUPTED)
