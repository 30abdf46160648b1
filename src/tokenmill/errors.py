"""The one error tree."""

from pydantic import ValidationError


class TokenmillError(Exception):
    """The base of every error that Tokenmill raises on purpose."""


class SettingsError(TokenmillError):
    """A setting is invalid, or this machine cannot honour it."""


class DoesNotFitError(SettingsError):
    """The model needs more memory than it may have."""

    def __init__(self, problem: str, advice: str = "") -> None:
        super().__init__(f"{problem} {advice}".strip())
        self.problem = problem


class CheckpointError(TokenmillError):
    """The model cannot be found, is damaged or is not supported."""


class HubAwayError(CheckpointError):
    """The Hub gave no answer, so nothing is known against the model."""


class DrafterMismatchError(CheckpointError):
    """A drafter was made for another model. The message lists what differs."""


class FileError(TokenmillError):
    """A file cannot be read or written, or must not be replaced."""


class EndpointError(TokenmillError):
    """The endpoint to be measured cannot be reached, or cannot do what is asked of it."""


class InvalidRequestError(TokenmillError):
    """A request that can never be served as it stands. `param` names the field at fault."""

    def __init__(self, reason: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.param = param
        self.code = code

    def __str__(self) -> str:
        if self.param:
            return f"{self.param}: {self.reason}"
        return self.reason


class TooLongError(InvalidRequestError):
    """The prompt, or the prompt and the `wanted` reply, exceed the context. Each API words this its own way."""

    def __init__(self, tokens: int, limit: int, wanted: int = 0, param: str = "prompt", exact: bool = True) -> None:
        reason = f"this model's maximum context length is {limit} tokens, but the prompt has "
        if wanted:
            reason += (
                f"{tokens} and {wanted} more were asked for. Ask for at most {limit - tokens}, or shorten the prompt."
            )
        else:
            reason += (
                f"{'' if exact else 'at least '}{tokens} tokens, which leaves no room for a reply. Shorten the prompt."
            )
        super().__init__(reason, param, "context_length_exceeded")
        self.tokens = tokens
        self.limit = limit
        self.wanted = wanted
        self.exact = exact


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


def first_fault(error: ValidationError) -> tuple[str, str]:
    """The path and a plain reason for the first fault that pydantic found."""
    fault = error.errors(include_url=False)[0]
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in fault["loc"])
    reason = fault["msg"].removeprefix("Value error, ")
    if fault["type"] == "extra_forbidden":
        reason = "is not a known name"
    elif fault["input"] == "" and fault["type"].endswith("too_short"):
        reason = "is empty"
    elif fault["type"] != "value_error" and isinstance(fault["input"], int | float):
        reason += f", not {fault['input']}"
    # Our own reasons may begin with the value at fault, whose case matters.
    if fault["type"] != "value_error":
        reason = reason[0].lower() + reason[1:]
    return path.lstrip(".").removesuffix(".[key]"), reason
