"""`tokenmill batch`."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any

import typer

from tokenmill.cli.flags import read_settings, with_flags
from tokenmill.cli.output import FAILED, JsonFile, check_named, check_writable, show, write_json
from tokenmill.settings import BatchSettings


@with_flags(BatchSettings, model_is_option=True)
def command(
    source: Annotated[Path, typer.Argument(metavar="IN.jsonl", help="Requests, in OpenAI's batch format.")],
    target: Annotated[Path, typer.Argument(metavar="OUT.jsonl", help="Results. A run resumes from what it holds.")],
    json_file: JsonFile = None,
    **flags: Any,
) -> None:
    """Run a file of requests, with no server. The model is the first that the file names, unless --model is set."""
    # Imported here, so that --help and a mistyped flag answer at once.
    from tokenmill.batch.run import first_model, run_batch

    check_named(target, "OUT.jsonl", "is read again to resume")
    check_writable(json_file, [source, target])
    named, fault = (None, "") if flags["model"] else first_model(source)
    missing = f"{source} has no valid line that names a model, so give --model. {fault}".strip()
    settings = read_settings(BatchSettings, flags, {"model": named} if named else {}, missing)
    tally = run_batch(settings, source, target)
    write_json(
        json_file,
        {"simulated": settings.simulate, "random_weights": settings.has_random_weights, **dataclasses.asdict(tally)},
    )
    earlier = ""
    if tally.earlier:
        earlier = f", {tally.earlier:,} done in an earlier run"
    summary = f"{tally.answered:,} answered, {tally.failed:,} failed{earlier}. Results are in {target}."
    notice = None
    if settings.simulate:
        notice = "This run was simulated: no model ran, so the answers are made up."
    if settings.has_random_weights:
        notice = "This run had random weights (--load-format dummy), so the answers are noise."
    show([notice, summary], json_file)
    if tally.failed:
        raise typer.Exit(FAILED)
