"""Recent requests, kept so that their owners can ask about them. They never leave memory."""

from collections import deque

from tokenmill.errors import InvalidRequestError
from tokenmill.protocol.request import REPLY_PREFIXES
from tokenmill.protocol.responses_turn import PREFIX as RESPONSE_PREFIX
from tokenmill.telemetry.explanation import Trace

MAX_REQUESTS = 2048
MAX_TOKENS = 4 << 20
# A sequence's timeline takes as much memory as this many tokens.
_TIMELINE_TOKENS = 100


def _size(trace: Trace) -> int:
    return len(trace.prompt) + trace.timelines[0].max_tokens + _TIMELINE_TOKENS * len(trace.timelines)


class History:
    def __init__(self) -> None:
        self._traces: deque[Trace] = deque()
        self._tokens = 0

    def add(self, trace: Trace) -> None:
        self._traces.append(trace)
        self._tokens += _size(trace)
        while len(self._traces) > MAX_REQUESTS or self._tokens > MAX_TOKENS:
            self._tokens -= _size(self._traces.popleft())

    def find(self, given: str, owner: str | None) -> tuple[Trace, list[Trace]]:
        """A request by its own id or its reply's, and its owner's earlier ones. Others' requests do not exist."""
        own = [trace for trace in self._traces if trace.owner == owner]
        candidates = [given.removeprefix(prefix) for prefix in REPLY_PREFIXES]
        # A stored response's id has a random ending, if its client chose the request's.
        if given.startswith(RESPONSE_PREFIX):
            candidates.append(given.removeprefix(RESPONSE_PREFIX).rpartition(".")[0])
        for wanted in candidates:
            for index in reversed(range(len(own))):
                if own[index].id == wanted:
                    return own[index], own[:index]
        raise InvalidRequestError(
            f"No recent request of yours has the id {given[:200]!r}. Up to {MAX_REQUESTS:,} are kept, "
            "if they got as far as the queue.",
            code="request_not_found",
        )
