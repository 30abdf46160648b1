"""`tokenmill serve`."""

import logging
import os
import sys
from typing import TYPE_CHECKING, Any

import typer
from typer.core import TyperCommand

from tokenmill.cli.compat.command_line import CommandLineError, read_command_line
from tokenmill.cli.flags import with_flags
from tokenmill.escaping import join_lines
from tokenmill.server import start
from tokenmill.settings import ServeSettings

if TYPE_CHECKING:
    from tokenmill.checkpoint import Checkpoint

log = logging.getLogger(__name__)


class RawArguments(TyperCommand):
    """Typer only prints the help. It stops at the first problem, and cannot read other engines' spellings."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if any(word in ctx.help_option_names or word.startswith("--help=") for word in args):
            return super().parse_args(ctx, ["--help"])
        super().parse_args(ctx, [])
        ctx.args = args
        return args


@with_flags(ServeSettings)
def command(context: typer.Context, **_: Any) -> None:
    """Serve a model over OpenAI's and Anthropic's APIs.

    It also takes the flags of `vllm serve` and `llama-server`, and says at start which of them it ignores.
    """
    try:
        settings, translation = read_command_line(context.args, os.environ)
    except CommandLineError as error:
        print(join_lines(f"Error: {problem}" for problem in error.problems), file=sys.stderr)
        raise typer.Exit(2 if error.is_malformed else 1) from None
    # The Hub's library reads these when it is imported.
    os.environ.update(translation.environment)

    def log_notices() -> None:
        while translation.notices:
            log.warning("%s", translation.notices.pop(0))

    def for_model(checkpoint: "Checkpoint") -> ServeSettings:
        # Imported here, so that --help and a mistyped flag answer at once.
        from tokenmill.cli.compat.adapt import adapt

        adapted = adapt(settings, translation, checkpoint)
        log_notices()
        return adapted

    log_notices()
    start.serve(settings, for_model)
