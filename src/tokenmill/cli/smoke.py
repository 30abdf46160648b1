"""`tokenmill smoke`."""

from typing import Any

import typer

from tokenmill.cli.flags import parse_flags, with_options
from tokenmill.cli.output import FAILED, JsonFile, Url, show, write_json
from tokenmill.settings.lab import SmokeSettings
from tokenmill.table import Table


@with_options(SmokeSettings)
def command(url: Url, json_file: JsonFile = None, **flags: Any) -> None:
    """Check that an endpoint handles a long prompt, a stream, a tool call and a request that it must refuse."""
    settings = parse_flags(SmokeSettings, flags)
    # Imported here, so that --help and a mistyped flag answer at once.
    import uvloop

    from tokenmill.lab.evals.smoke import smoke
    from tokenmill.lab.measure import open_session
    from tokenmill.lab.report.wording import random_weights_text, simulated_text

    outcome = uvloop.run(smoke(open_session(url, settings), settings.model, settings.long_tokens))
    write_json(json_file, outcome)
    rows = [[each.check, "passed" if each.passed else "FAILED", each.detail] for each in outcome.checks]
    simulated = simulated_text() if outcome.simulated else None
    random_weights = random_weights_text() if outcome.random_weights else None
    show([simulated, random_weights, Table([], rows)], json_file)
    if not outcome.passed:
        raise typer.Exit(FAILED)
