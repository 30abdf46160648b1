"""`tokenmill smoke`."""

from typing import Any

import typer

from tokenmill.cli.flags import parse_flags, with_options
from tokenmill.cli.output import FAILED, JsonFile, Url, show, write_json
from tokenmill.settings.lab import SmokeSettings
from tokenmill.table import Table


@with_options(SmokeSettings)
def command(url: Url, json_file: JsonFile = None, **flags: Any) -> None:
    """Send a long prompt, a stream, a tool call and a request that must be refused."""
    settings = parse_flags(SmokeSettings, flags)
    # Imported here, so that --help and a mistyped flag answer at once.
    import uvloop

    from tokenmill.lab.evals.smoke import smoke
    from tokenmill.lab.measure import open_session

    results = uvloop.run(smoke(open_session(url, settings), settings.model, settings.long_tokens))
    passed = all(result.passed for result in results)
    write_json(json_file, {"passed": passed, "checks": results})
    show([Table([], [[each.check, "passed" if each.passed else "FAILED", each.detail] for each in results])], json_file)
    if not passed:
        raise typer.Exit(FAILED)
