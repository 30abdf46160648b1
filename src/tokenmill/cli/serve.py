"""`tokenmill serve`."""

import os
from typing import Any

from tokenmill.cli.flags import read_settings, with_flags
from tokenmill.settings import ServerSettings


@with_flags(ServerSettings)
def command(**flags: Any) -> None:
    """Serve a model over OpenAI's and Anthropic's APIs."""
    keys = {
        name: key for name in ("api_key", "kv_transfer_key") if (key := os.environ.get(f"TOKENMILL_{name.upper()}"))
    }
    settings = read_settings(ServerSettings, flags, keys)
    # Imported here, so that --help and a mistyped flag answer at once.
    from tokenmill.server.start import serve

    serve(settings)
