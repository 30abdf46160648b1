"""The flags of the control plane's commands. All else is in the fleet file."""

from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator

from tokenmill.settings.units import PlainSeconds
from tokenmill.settings.values import Amount, Count, Section, Text


class ChangeSettings(Section):
    dry_run: bool = Field(default=False, description="Check it, and say what would change and what would fit.")
    wait: bool = Field(default=True, description="Wait for the outcome.")
    timeout: PlainSeconds | None = Field(
        default=None, gt=0, description="Seconds to wait; the change goes on. Unset: no limit."
    )

    @model_validator(mode="after")
    def _check_waiting(self) -> Self:
        if self.timeout and (self.dry_run or not self.wait):
            raise ValueError(f"--timeout has no effect with {'--dry-run' if self.dry_run else '--no-wait'}")
        return self


class FileSettings(ChangeSettings):
    ray: Text | None = Field(default=None, description="Runs a file with no clusters on Ray, at host:port or auto.")


class UpSettings(FileSettings):
    foreground: bool = Field(default=False, description="Be the controller, as under systemd, and do not return.")

    @model_validator(mode="after")
    def _check_foreground(self) -> Self:
        if self.foreground and self.model_fields_set & {"dry_run", "wait", "timeout"}:
            raise ValueError("--foreground cannot be combined with --dry-run, --wait or --timeout")
        return self


class UndoSettings(ChangeSettings):
    deployment: Text | None = Field(default=None, description="Which one. Unset: the only one.")
    to: Annotated[Count, BeforeValidator(lambda value: str(value).removeprefix("v"))] | None = Field(
        default=None, description="A version in the history. Unset: the one before."
    )


class LogsSettings(Section):
    tail: Amount = Field(default=100, description="The last lines of each process to begin with.")
    follow: bool = Field(default=False, description="Go on until interrupted.")


class DownSettings(Section):
    force: bool = Field(default=False, description="Do not wait for open requests.")
