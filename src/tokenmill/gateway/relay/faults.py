"""Sorts what can go wrong with an attempt, and puts other engines' errors into our terms."""

import re
from dataclasses import dataclass
from typing import Any, Literal

from tokenmill.errors import TooLongError
from tokenmill.protocol.errors import Fault
from tokenmill.protocol.reply_reader import error_fields, error_message

# lost: the connection went, and the work with it. busy: the replica is sound but full.
# refused: the fault is the request's own. mismatched: this replica cannot continue that stream.
FailureKind = Literal["lost", "failed", "busy", "refused", "mismatched"]

_CODE = re.compile(r"[a-z_]{1,40}")
_LIMIT = re.compile(r"context (?:length|size|limit|window)\D{0,12}(\d+)|> (\d+) maximum|tokens?\D{0,9}of (\d+) tokens")
_PROMPT = re.compile(
    r"prompt has (?:at least )?(\d+)|(\d+) (?:tokens )?(?:in|from) the (?:input )?messages|(\d+) input tokens"
    r"|(?:input|request) \((\d+) tokens\)|too long: (\d+)|resulted in (\d+) tokens"
)
_WANTED = re.compile(
    r"(\d+) more were|(\d+) (?:tokens )?(?:in|for) the completion|(\d+) output tokens|too large: (\d+)"
)
_SUM = re.compile(r"exceed context limit: (\d+) \+ (\d+) > (\d+)")
# vLLM lowers any other ceiling itself.
_ABOVE_CONTEXT = re.compile(r"\bmax_\w*tokens=\d+ cannot be greater than (?:[a-z_]+=)+(\d+)")
_STATUS_OF_WORD = {
    **dict.fromkeys(("invalid_request_error", "invalid_prompt", "context_length_exceeded", "BadRequestError"), 400),
    **dict.fromkeys(("rate_limit_error", "rate_limit_exceeded"), 429),
    **dict.fromkeys(("overloaded_error", "server_is_overloaded", "overloaded", "queue_full", "draining"), 503),
    "deadline_exceeded": 504,
}


@dataclass
class AttemptError(Exception):
    failure_kind: FailureKind
    fault: Fault
    """What the client is told, if nothing better comes."""
    body: bytes | None = None
    """The backend's own words for it, where the client speaks the same API."""
    is_certain: bool = False
    """Whether this alone shows that the replica is down."""


def code_of(body: bytes) -> str:
    return str(error_fields(body).get("code") or "")


def _first(pattern: re.Pattern[str], text: str) -> int:
    match = pattern.search(text)
    if not match:
        return 0
    return int(next(filter(None, match.groups())))


def _too_long(message: str, fields: dict[str, Any]) -> TooLongError | None:
    """Agents recover from this only if it is in their own API's words."""
    match = _SUM.search(message)
    if match:
        return TooLongError(int(match[1]), int(match[3]), int(match[2]))
    limit = fields.get("n_ctx") or _first(_LIMIT, message)
    prompt = fields.get("n_prompt_tokens") or _first(_PROMPT, message)
    if type(limit) is not int or type(prompt) is not int or not (limit and prompt):
        return None
    return TooLongError(prompt, limit, _first(_WANTED, message) if prompt < limit else 0)


def fitting_max_tokens(fault: Fault) -> int | None:
    """For a refusal of the ceiling alone, one that the backend would take."""
    too_long = fault.too_long
    if not too_long:
        return _first(_ABOVE_CONTEXT, fault.message) or None
    room = too_long.limit - too_long.tokens
    if 0 < room < too_long.wanted:
        return room
    return None


def _status_in_stream(fields: dict[str, Any]) -> int:
    code = fields.get("code")
    if type(code) is int:
        return code
    return _STATUS_OF_WORD.get(str(code)) or _STATUS_OF_WORD.get(str(fields.get("type"))) or 500


def from_backend(name: str, status: int | None, body: bytes, retry_after: str | None = None) -> AttemptError:
    """With no `status`, it came in a stream. The body must have been censored."""
    fields = error_fields(body)
    message = error_message(body)
    if status is None:
        status = _status_in_stream(fields)
    code = fields.get("code")
    if not isinstance(code, str) or not _CODE.fullmatch(code):
        code = None

    if status in (401, 403, 407):
        # Passed on, this would tell the caller that its own key is wrong, and might show a part of ours.
        fault = Fault(status=502, code="backend_error", message=f"{name} refused the gateway's credential.")
        return AttemptError("failed", fault)
    if status in (429, 503, 529):
        if code != "queue_full":
            code = "overloaded"
        headers = {"Retry-After": retry_after} if retry_after else {}
        return AttemptError("busy", Fault(status=503, code=code, message=f"{name} is busy: {message}", headers=headers))
    if code == "cannot_resume":
        fault = Fault(status=502, code="stream_cut", message=f"{name} cannot continue the reply: {message}")
        return AttemptError("mismatched", fault)
    if code == "deadline_exceeded":
        fault = Fault(status=504, code=code, message=message, headers={"X-Should-Retry": "false"})
        return AttemptError("refused", fault)
    if 400 <= status < 500 or status == 501:
        param = fields.get("param")
        if not isinstance(param, str):
            param = None
        too_long = _too_long(message, fields)
        if too_long:
            code = "context_length_exceeded"
        fault = Fault(status=status, code=code or "invalid_value", message=message, param=param, too_long=too_long)
        # Another engine's words for a prompt that is too long are of no use to an agent.
        if too_long or "message" not in fields:
            return AttemptError("refused", fault)
        return AttemptError("refused", fault, body=body)
    if code == "malformed_tool_call":
        return AttemptError("refused", Fault(status=500, code=code, message=message))
    fault = Fault(status=502, code="backend_error", message=f"{name} failed with {status}: {message}")
    return AttemptError("failed", fault)


def replica_failure(
    failure_kind: FailureKind, code: str, name: str, reason: str, is_certain: bool = False
) -> AttemptError:
    status = 504 if code.endswith("timeout") else 502
    return AttemptError(
        failure_kind,
        Fault(status=status, code=code, message=f"{name} failed: {reason.rstrip('.')}."),
        is_certain=is_certain,
    )
