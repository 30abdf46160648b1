"""`tokenmill models`."""

from typing import Annotated

import typer

from tokenmill.cli.output import JsonFile, show, write_json
from tokenmill.sizing.memory import format_bytes

app = typer.Typer(help="List and remove cached models.", rich_markup_mode=None)


@app.callback(invoke_without_command=True)
def _listing(context: typer.Context, json_file: JsonFile = None) -> None:
    if context.invoked_subcommand:
        return
    from tokenmill.engine.library import held_models
    from tokenmill.lab.report.tables import Table

    held = held_models()
    write_json(json_file, {"version": 1, "models": held})
    rows = [
        [
            each.model,
            (each.pinned or "")[:12],
            *(format_bytes(size) if size else "" for size in (each.downloaded_bytes, each.packed_bytes)),
            ", ".join(each.packed),
        ]
        for each in held
    ]
    table = Table(["Model", "Pinned", "Downloaded", "Packed", "Packed as"], rows)
    show([table if held else "No model is cached."], json_file)


@app.command("rm")
def remove(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="As it is listed.")],
    packed_only: Annotated[bool, typer.Option("--packed-only", help="Keep its download and its pin.")] = False,
) -> None:
    """Remove a model's packed weights, its pin, and its files in the Hugging Face cache."""
    from tokenmill.engine import library

    print(f"Removed {format_bytes(library.remove(model, packed_only))} of {model}.")
