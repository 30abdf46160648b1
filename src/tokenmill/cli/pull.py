"""`tokenmill pull`."""

from typing import Annotated

import typer

from tokenmill.cli.output import JsonFile, show, write_json
from tokenmill.sizing.memory import format_bytes


def command(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A Hub id, or ID:TYPE for GGUF, as in org/repo:Q4_K_M.")
    ],
    revision: Annotated[
        str | None, typer.Option(metavar="VALUE", help="A branch, tag or commit. Default: main.")
    ] = None,
    json_file: JsonFile = None,
) -> None:
    """Download a model, show its licence, and pin its commit."""
    # Imported here, so that --help and a mistyped flag answer at once.
    from tokenmill.frontend.library import ModelPull

    pull = ModelPull(model, revision)
    show([f"Licence: {pull.licence or 'not stated; see the model card before you use it'}"], json_file)
    if pull.size:
        show([f"Weights: {format_bytes(pull.size)}"], json_file)
    pull.finish()
    write_json(json_file, {"model": model, "commit": pull.commit, "licence": pull.licence})
    show([f"Pinned {model} at {pull.commit}."], json_file)
