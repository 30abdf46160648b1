"""Shows the response store each response in a backend's reply that is passed through."""

import msgspec

from tokenmill.protocol.errors import BrokenReplyError
from tokenmill.protocol.events import named_event
from tokenmill.protocol.responses_turn import Json, Turn


def _decode(data: bytes) -> Json:
    try:
        return msgspec.json.decode(data, type=dict)
    except (ValueError, RecursionError):
        raise BrokenReplyError("its reply is not JSON") from None


def stamp_reply(turn: Turn, body: bytes) -> bytes:
    return msgspec.json.encode(turn.stamp(_decode(body)))


def stamp_event(turn: Turn, event: bytes, data: bytes) -> bytes:
    """Returns it with its blank line. An event with a token is not decoded again."""
    if b'"response"' in data:
        fields = _decode(data)
        kind = fields.get("type")
        response = fields.get("response")
        if isinstance(response, dict) and isinstance(kind, str) and kind.isprintable():
            status = kind.removeprefix("response.") if kind != "response.created" else "in_progress"
            return named_event(kind, **fields | {"response": turn.stamp({"status": status} | response)})
    return event + b"\n\n"
