"""`tokenmill gateway`."""

from typing import Any

from tokenmill.cli.flags import parse_flags, with_options
from tokenmill.settings.gateway import GatewaySettings


@with_options(GatewaySettings)
def command(**flags: Any) -> None:
    """Serve many models and replicas at one address, with keys, limits and failover."""
    settings = parse_flags(GatewaySettings, flags)
    # Imported here, so that --help and a mistyped flag answer at once.
    from tokenmill.gateway.run import run_gateway

    run_gateway(settings)
