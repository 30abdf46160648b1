"""`tokenmill serve`."""

import os
from typing import Any

from tokenmill.cli.flags import read_settings, with_flags
from tokenmill.settings import ServerSettings


@with_flags(ServerSettings)
def command(**flags: Any) -> None:
    """Serve a model over OpenAI's API."""
    key = os.environ.get("TOKENMILL_API_KEY")
    settings = read_settings(ServerSettings, flags, {"api_key": key} if key else {})
    # Imported here, so that --help and a mistyped flag answer at once.
    from tokenmill.server.start import serve

    serve(settings)
