"""The one error tree."""

from pydantic import ValidationError


class TokenmillError(Exception):
    """The base of every error that Tokenmill raises on purpose."""


class SettingsError(TokenmillError):
    """A setting is invalid, or this machine cannot honour it."""


class CheckpointError(TokenmillError):
    """The model cannot be found, is damaged or is not supported."""


class InvalidRequestError(TokenmillError):
    """A request that can never be served as it stands. `param` names the field at fault."""

    def __init__(self, reason: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(f"{param}: {reason}" if param else reason)
        self.reason = reason
        self.param = param
        self.code = code


class EngineError(TokenmillError):
    """The engine failed while it held the request."""


class UnavailableError(TokenmillError):
    """The server cannot take the request now, but may after `retry_after` seconds."""

    def __init__(self, message: str, code: str, retry_after: int = 1) -> None:
        super().__init__(message)
        self.code = code
        self.retry_after = retry_after


class DeadlineError(TokenmillError):
    """The request's time limit passed before it finished."""


def too_long(tokens: str, limit: int) -> InvalidRequestError:
    return InvalidRequestError(
        f"this model's maximum context length is {limit} tokens, but the prompt has {tokens} tokens, "
        "which leaves no room for a reply. Shorten the prompt.",
        "prompt",
        "context_length_exceeded",
    )


def first_fault(error: ValidationError) -> tuple[str, str]:
    """The path and a plain reason for the first fault that pydantic found."""
    fault = error.errors(include_url=False)[0]
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in fault["loc"])
    reason = fault["msg"].removeprefix("Value error, ")
    if fault["type"] == "extra_forbidden":
        reason = "is not a known name"
    elif fault["type"] != "value_error" and isinstance(fault["input"], int | float):
        reason += f", not {fault['input']}"
    return path.lstrip(".").removesuffix(".[key]"), reason[0].lower() + reason[1:]
