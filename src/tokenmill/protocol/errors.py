"""How each error appears over HTTP."""

from dataclasses import dataclass, field
from typing import Any

from tokenmill.errors import DeadlineError, InvalidRequestError, TokenmillError, UnavailableError

_STATUS_OF_CODE = {
    "invalid_api_key": 401,
    "origin_not_allowed": 403,
    "model_not_found": 404,
    "request_not_found": 404,
    "route_not_found": 404,
    "method_not_allowed": 405,
    "body_timeout": 408,
    "body_too_large": 413,
}


@dataclass(frozen=True)
class Fault:
    status: int
    code: str
    message: str
    param: str | None = None
    headers: dict[str, str] = field(default_factory=dict)

    def openai(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}


def describe(error: TokenmillError) -> Fault:
    if isinstance(error, InvalidRequestError):
        code = error.code or "invalid_value"
        headers = {"WWW-Authenticate": "Bearer"} if code == "invalid_api_key" else {}
        return Fault(_STATUS_OF_CODE.get(code, 400), code, str(error), error.param, headers)
    if isinstance(error, UnavailableError):
        return Fault(503, error.code, str(error), headers={"Retry-After": str(error.retry_after)})
    if isinstance(error, DeadlineError):
        # The SDKs would otherwise retry, and make the caller wait three times the limit that it set.
        return Fault(504, "deadline_exceeded", str(error), headers={"x-should-retry": "false"})
    return Fault(500, "engine_error", str(error))
