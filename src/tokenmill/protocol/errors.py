"""How each error appears over HTTP."""

from dataclasses import dataclass, field
from typing import Any

from tokenmill.errors import DeadlineError, InvalidRequestError, TokenmillError, TooLongError, UnavailableError

_STATUS_OF_CODE = {
    "invalid_api_key": 401,
    "origin_not_allowed": 403,
    "host_not_allowed": 403,
    "permission_denied": 403,
    "model_not_found": 404,
    "request_not_found": 404,
    "response_not_found": 404,
    "item_not_found": 404,
    "video_not_found": 404,
    "route_not_found": 404,
    "method_not_allowed": 405,
    "body_timeout": 408,
    "cannot_resume": 409,
    "video_not_ready": 409,
    "body_too_large": 413,
}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "api_error",
    502: "api_error",
    504: "timeout_error",
    529: "overloaded_error",
}


@dataclass(frozen=True)
class Fault:
    status: int
    code: str
    message: str
    param: str | None = None
    headers: dict[str, str] = field(default_factory=dict)
    too_long: TooLongError | None = None

    def openai(self) -> dict[str, Any]:
        if self.status >= 500:
            kind = "server_error"
        else:
            kind = "invalid_request_error"
        if self.status == 429:
            kind = "rate_limit_error"
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def ollama(self) -> dict[str, Any]:
        return {"error": self.message, "code": self.code}

    def anthropic(self, request_id: str | None) -> tuple[int, dict[str, Any]]:
        """The status and the body."""
        status = 529 if self.status == 503 else self.status
        if self.too_long:
            message = _as_claude_code_reads(self.too_long)
        else:
            message = self.message
        error = {"type": _ANTHROPIC_TYPES.get(status, "invalid_request_error"), "message": message, "code": self.code}
        return status, {"type": "error", "error": error, "request_id": request_id}


class FaultError(TokenmillError):
    """An error that is known only by how it is to appear, such as a backend's."""

    def __init__(self, fault: Fault) -> None:
        super().__init__(fault.message)
        self.fault = fault


class BrokenReplyError(Exception):
    """A backend's reply is an error, or is not what its API says it should be."""

    def __init__(self, reason: str, body: bytes | None = None) -> None:
        super().__init__(reason)
        self.body = body
        """The backend's own error."""


def _as_claude_code_reads(error: TooLongError) -> str:
    """It goes by the wording: one makes it ask for a shorter reply, and the other makes it compact."""
    tokens = error.tokens
    limit = error.limit
    if error.wanted:
        return f"input length and `max_tokens` exceed context limit: {tokens} + {error.wanted} > {limit}"
    message = f"prompt is too long: {tokens} tokens > {min(limit, tokens - 1)} maximum"
    if not error.exact:
        message += "; the rest was not counted"
    return message


def describe(error: TokenmillError) -> Fault:
    if isinstance(error, FaultError):
        return error.fault
    if isinstance(error, InvalidRequestError):
        code = error.code or "invalid_value"
        headers = {}
        if code == "invalid_api_key":
            headers = {"WWW-Authenticate": "Bearer"}
        too_long = None
        if isinstance(error, TooLongError):
            too_long = error
        return Fault(
            status=_STATUS_OF_CODE.get(code, 400),
            code=code,
            message=str(error),
            param=error.param,
            headers=headers,
            too_long=too_long,
        )
    if isinstance(error, UnavailableError):
        return Fault(status=503, code=error.code, message=str(error), headers={"Retry-After": str(error.retry_after)})
    if isinstance(error, DeadlineError):
        # The SDKs would otherwise retry, and make the caller wait three times the limit that it set.
        return Fault(status=504, code="deadline_exceeded", message=str(error), headers={"x-should-retry": "false"})
    return Fault(status=500, code="engine_error", message=str(error))
