"""What commands print and write."""

import contextlib
import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TextIO

import msgspec
import typer

from tokenmill.errors import FileError

if TYPE_CHECKING:
    from tokenmill.lab.report.tables import Table
    from tokenmill.lab.runs.run import Run

FAILED, UNDECIDED, INTERRUPTED = 3, 4, 130

Url = Annotated[str, typer.Argument(metavar="URL", help="An OpenAI- or Anthropic-compatible endpoint.")]

_LARGEST_RESULT = 64 << 20


class _Result(msgspec.Struct):
    version: int


def check_writable(path: Path | None, others: Iterable[Path | None] = ()) -> None:
    """Before a long run, not after it. `others` are files that it must not replace."""
    if path is None or str(path) == "-":
        return
    if not path.is_dir() and any(other and other.resolve() == path.resolve() for other in others):
        raise FileError(f"{path} is also one of this command's other files. Give another name.")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if path.is_dir() or not folder.is_dir() or not os.access(path if path.exists() else folder, os.W_OK):
        raise FileError(f"Cannot write {path}: {'it is a folder' if path.is_dir() else 'its folder is not writable'}.")


def _replaceable(path: Path | None) -> Path | None:
    """In `--json fleet.yaml`, the file may have been meant as the command's argument."""
    check_writable(path)
    if path and str(path) != "-" and path.is_file() and path.stat().st_size:
        try:
            with path.open("rb") as file:
                msgspec.json.decode(file.read(_LARGEST_RESULT), type=_Result)
        except (msgspec.DecodeError, UnicodeError, RecursionError, OSError):
            raise FileError(f"--json would replace {path}, which is no earlier result. Give another name.") from None
    return path


JsonFile = Annotated[
    Path | None,
    typer.Option("--json", metavar="[FILE]", callback=_replaceable, help="Write the result as JSON, or print it."),
]


@contextlib.contextmanager
def writing(path: Path, encoding: str = "utf-8") -> Iterator[TextIO]:
    try:
        if str(path) == "-":
            yield sys.stdout
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("w", encoding=encoding, errors="replace", newline="") as file:
            yield file
    except OSError as error:
        raise FileError(f"Cannot write {path}: {error.strerror}.") from None


def write_json(path: Path | None, value: object) -> None:
    if path:
        with writing(path) as file:
            file.write(msgspec.json.format(msgspec.json.encode(value)).decode() + "\n")


def show(blocks: Iterable["Table | str | None"], json_file: Path | None) -> None:
    """On standard error if the JSON has standard output."""
    out = sys.stderr if str(json_file) == "-" else sys.stdout
    texts = [block if isinstance(block, str) else _laid_out(block) for block in blocks if block]
    text = re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", " ", "\n\n".join(texts))
    print(text.encode(out.encoding, "replace").decode(out.encoding), file=out, flush=True)


def _laid_out(table: "Table") -> str:
    rows = [row for row in (table.head, *table.rows) if row]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            cell.rjust(width) if table.figures and index else cell.ljust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    )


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
