"""What every wire format is translated into, and what it must write back."""

import contextlib
import time
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, Protocol

from tokenmill.errors import InvalidRequestError, TokenmillError
from tokenmill.params import Prompt, SamplingParams
from tokenmill.protocol.errors import Fault
from tokenmill.results import Delta, Timings, Usage

# A tool's result is replayed on every turn, so refusing one would end the conversation.
UNSEEN = "[The tool returned an image or a file, which this model cannot read.]"
# What a reply's id may have in front of its request's.
REPLY_PREFIXES = ("", "chatcmpl-", "cmpl-", "msg_", "resp_")
LATEST_TAG = ":latest"


class ImageSupport(IntEnum):
    """Whose images are kept in a conversation."""

    NONE = 0
    USERS = 1
    ALL = 2


@dataclass(frozen=True)
class ReplyContext:
    request_id: str
    model: str
    fingerprint: str
    pieces: Mapping[int, bytes]
    created: int = field(default_factory=lambda: int(time.time()))
    sampling_defaults: Mapping[str, Any] = field(default_factory=dict)
    """The model's own, where they are known."""
    stamp: Callable[[dict[str, Any]], dict[str, Any]] = dict
    """In the Responses API, each response passes through this on its way out, and may be stored."""


class ReplyProgress(Protocol):
    @property
    def usage(self) -> Usage: ...

    @property
    def timeline(self) -> Timings: ...


class ReplyWriter(Protocol):
    """Spells one reply, whole or as server-sent events."""

    fault: Fault | None
    """The error with which the writer itself has had to end the stream."""

    def whole(self, deltas: Sequence[Delta], progress: ReplyProgress) -> dict[str, Any]: ...

    def start(self, progress: ReplyProgress) -> bytes: ...

    def ping(self) -> bytes: ...

    def events(self, deltas: Sequence[Delta], progress: ReplyProgress) -> bytes: ...

    def end(self, progress: ReplyProgress) -> bytes: ...

    def catch_up(self, deltas: Sequence[Delta], progress: ReplyProgress, events: int) -> None:
        """Takes on a stream that another has written as far as these deltas, in that many events."""

    def failure(self, error: TokenmillError) -> bytes:
        """Ends a stream in a way that no client can take for success."""


@dataclass(frozen=True)
class ApiRequest:
    model: str | None
    prompts: Sequence[Prompt]
    params: SamplingParams
    stream: bool
    ignored: Sequence[str]
    """Fields that mean nothing here and constrain nothing."""
    field_names: Mapping[str, str]
    """The wire's name for each of ours that differs."""
    writer: Callable[[ReplyContext], ReplyWriter]

    def all_ignored(self, by_model: Sequence[str]) -> list[str]:
        return [*(self.field_names.get(name, name) for name in by_model), *self.ignored]


def served_name(given: str, served: Container[str]) -> str:
    """NAME and NAME:latest are one model in every API, since clients list models in Ollama's and call OpenAI's."""
    if given in served:
        return given
    if given + LATEST_TAG in served:
        return given + LATEST_TAG
    return given.removesuffix(LATEST_TAG)


def check_model(name: str | None, served: Sequence[str]) -> None:
    if name is not None and served_name(name, served) not in served:
        reason = f"{name[:200]!r} is not served here; use {', '.join(served)}, or add it with --served-model-name"
        raise InvalidRequestError(reason, "model", "model_not_found")


def renamed(error: InvalidRequestError, field_names: Mapping[str, str]) -> InvalidRequestError:
    """Gives the error the wire's name for its field, or for the longest start of its path."""
    param = error.param or ""
    starts = [name for name in field_names if f"{param}.".startswith((f"{name}.", f"{name}["))]
    if starts:
        ours = max(starts, key=len)
        error.param = field_names[ours] + param.removeprefix(ours)
    return error


@contextlib.contextmanager
def renaming(field_names: Mapping[str, str]) -> Iterator[None]:
    try:
        yield
    except InvalidRequestError as error:
        raise renamed(error, field_names) from None
