"""`tokenmill pull`."""

from typing import Annotated

import typer

from tokenmill.sizing.memory import format_bytes


def command(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A Hub id, or ID:TYPE for GGUF, as in org/repo:Q4_K_M.")
    ],
    revision: Annotated[
        str | None, typer.Option(metavar="VALUE", help="A branch, tag or commit. Default: main.")
    ] = None,
) -> None:
    """Download a model, show its licence, and pin its commit."""
    # Imported here, so that --help and a mistyped flag answer at once.
    from tokenmill.engine.library import Pull

    pull = Pull(model, revision)
    print(f"Licence: {pull.licence or 'not stated; see the model card before you use it'}", flush=True)
    if pull.size:
        print(f"Weights: {format_bytes(pull.size)}", flush=True)
    pull.finish()
    print(f"Pinned {model} at {pull.commit}.")
