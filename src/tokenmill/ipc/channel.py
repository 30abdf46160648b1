"""The blocking end of the socket between a parent and its child, and a child's main function."""

import contextlib
import logging
import select
import signal
import socket
import sys
from collections import deque
from collections.abc import Callable
from typing import Any, Generic

import msgspec

from tokenmill.errors import TokenmillError
from tokenmill.escaping import escape_logs
from tokenmill.ipc.framing import FrameReader, Message, frame

_WATCH_INTERVAL_MS = 250
_READ_BYTES = 1 << 16


class Loading(msgspec.Struct, array_like=True, tag=True):
    share: float
    """Of the weights that have been loaded, from 0 to 1."""


class Failed(msgspec.Struct, array_like=True, tag=True):
    """A child's last message."""

    reason: str


class Channel(Generic[Message]):
    """Every call raises `ConnectionError` once the other process has gone."""

    def __init__(self, connection: socket.socket, message_type: Any) -> None:
        self._socket = connection
        self._poll = select.poll()
        self._poll.register(connection, select.POLLIN)
        self._reader = FrameReader[Message](message_type)
        self._unread: deque[Message] = deque()

    def send(self, message: object) -> None:
        self._socket.sendall(frame(message))

    def send_progress(self, share: float) -> None:
        self.send(Loading(share))

    def receive(self) -> Message:
        """Waits for the next message."""
        while not self._unread:
            self._read()
        return self._unread.popleft()

    def receive_all(self, wait: bool, watch: Callable[[], None] | None = None) -> list[Message]:
        """Every message that has arrived, and at least one if `wait`. `watch` is called every 250 ms meanwhile."""
        while wait and not self._unread:
            if watch and not self._poll.poll(_WATCH_INTERVAL_MS):
                watch()
            else:
                self._read()
        while self._poll.poll(0):
            self._read()
        if not self._unread:
            return []
        messages = list(self._unread)
        self._unread.clear()
        return messages

    def _read(self) -> None:
        data = self._socket.recv(_READ_BYTES)
        if not data:
            raise ConnectionResetError
        self._unread.extend(self._reader.feed(data))


def run_child(serve: Callable[[Channel[Any]], None], message_type: Any, ignore_signals: bool = True) -> None:
    """The main function of a `ChildProcess`. It returns when the parent closes the socket.

    Signals are ignored so that one to the whole process group leaves the child running while a server drains.
    """
    if ignore_signals:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    escape_logs()
    logger = logging.getLogger("tokenmill")
    logger.setLevel(logging.INFO)
    logger.addHandler(logging.StreamHandler())
    with socket.socket(fileno=int(sys.argv[-1])) as connection, contextlib.suppress(ConnectionError):
        # If the child's own children held it, the parent would not see the child end.
        connection.set_inheritable(False)
        channel = Channel[Any](connection, message_type)
        try:
            serve(channel)
        except TokenmillError as error:
            channel.send(Failed(str(error)))
            sys.exit(1)
        except MemoryError:
            channel.send(Failed("out of memory"))
            sys.exit(1)
