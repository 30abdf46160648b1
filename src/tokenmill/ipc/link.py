"""A TCP connection between engines' processes, on which both ends have proved that they know a secret.

The secret never crosses it. What follows the proof is not encrypted.
"""

import contextlib
import hmac
import secrets
import socket
import threading
import time
from collections.abc import Callable
from typing import Any, Self

import msgspec

from tokenmill.arrays import Array
from tokenmill.ipc.framing import LENGTH, Message, frame

Address = tuple[str, int]

_GREETING = b"TMLK\x01"
_NONCE_BYTES = 32
_PROOF_BYTES = 32
_MAX_MESSAGE_BYTES = 256 << 20
_HANDSHAKE_SECONDS = 5
_MAX_LINKS = 256


class Refused(ConnectionError):
    """The other end has another secret, or speaks something else."""


class Link:
    """Any thread may send. Every fault, a timeout included, is an `OSError`, after which the link is of no use."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connection
        self.deadline: float | None = None
        """For all reading, however steadily bytes trickle in."""
        self.max_message_bytes = _MAX_MESSAGE_BYTES
        self._sending = threading.Lock()

    @classmethod
    def connect(cls, address: Address, secret: bytes, timeout: float) -> Self:
        try:
            connection = socket.create_connection(address, timeout)
        except (ValueError, OverflowError) as error:
            raise ConnectionError(f"{address[0]!r} is not an address ({error})") from None
        with contextlib.ExitStack() as unless_proved:
            link = cls(unless_proved.enter_context(connection))
            if link._read(len(_GREETING)) != _GREETING:
                raise Refused("it is not an engine of this version")
            own_nonce = secrets.token_bytes(_NONCE_BYTES)
            nonces = link._read(_NONCE_BYTES) + own_nonce
            link.socket.sendall(own_nonce + _proof(secret, b"client", nonces))
            if not hmac.compare_digest(link._read(_PROOF_BYTES), _proof(secret, b"server", nonces)):
                raise Refused("it has another key")
            unless_proved.pop_all()
        return link

    def admit(self, secret: bytes) -> None:
        self.socket.settimeout(_HANDSHAKE_SECONDS)
        # Else a stranger who sends a byte at a time would hold one of the few places for minutes.
        self.deadline = time.monotonic() + _HANDSHAKE_SECONDS
        own_nonce = secrets.token_bytes(_NONCE_BYTES)
        self.socket.sendall(_GREETING + own_nonce)
        nonces = own_nonce + self._read(_NONCE_BYTES)
        is_known = hmac.compare_digest(self._read(_PROOF_BYTES), _proof(secret, b"client", nonces))
        self.deadline = None
        self.socket.settimeout(_HANDSHAKE_SECONDS)
        self.socket.sendall(_proof(secret, b"server", nonces) if is_known else bytes(_PROOF_BYTES))
        if not is_known:
            raise Refused("it has another key")

    def send(self, message: object, payload: Array | None = None) -> None:
        """The other end must know from the message how long a payload is."""
        framed = frame(message)
        with self._sending:
            # Else the other end would be woken for the message, and again for its payload.
            more = socket.MSG_MORE if payload is not None and payload.size else 0
            self.socket.sendall(framed, more)
            if payload is not None:
                self.socket.sendall(payload.data.cast("B"))

    def receive(self, kinds: "msgspec.msgpack.Decoder[Message]") -> Message:
        [size] = LENGTH.unpack(self._read(LENGTH.size))
        if size > self.max_message_bytes:
            raise Refused("its message is too long")
        try:
            return kinds.decode(self._read(size))
        except msgspec.MsgspecError as error:
            raise Refused(f"its message makes no sense ({error})") from None

    def fill(self, payload: Array | bytearray) -> None:
        view = memoryview(payload).cast("B")  # type: ignore[arg-type]
        while view:
            if self.deadline is not None:
                left = self.deadline - time.monotonic()
                if left <= 0:
                    raise TimeoutError
                self.socket.settimeout(left)
            count = self.socket.recv_into(view)
            if not count:
                raise ConnectionResetError("the connection was closed")
            view = view[count:]

    def close(self) -> None:
        """Also wakes a thread that is waiting on it."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.socket.close()

    def _read(self, size: int) -> bytes:
        data = bytearray(size)
        self.fill(data)
        return bytes(data)


def _proof(secret: bytes, side: bytes, nonces: bytes) -> bytes:
    return hmac.digest(secret, side + nonces, "sha256")


def decoder(kinds: Any) -> "msgspec.msgpack.Decoder[Any]":
    return msgspec.msgpack.Decoder(kinds)


def listen(host: str, port: int = 0) -> socket.socket:
    family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    return socket.create_server(address, family=family)


def serve(listener: socket.socket, secret: bytes, handle: Callable[[Link], None]) -> None:
    """Gives each link that proves itself to `handle`, in a thread of its own, until the listener is closed."""
    places = threading.BoundedSemaphore(_MAX_LINKS)

    def attend(connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):
            link = Link(connection)
            link.admit(secret)
            handle(link)
        places.release()

    def accept() -> None:
        while places.acquire() and listener.fileno() >= 0:
            try:
                threading.Thread(target=attend, args=(listener.accept()[0],), name="link", daemon=True).start()
            except OSError:
                # Descriptors may be short for a while.
                places.release()
                time.sleep(0.1)

    threading.Thread(target=accept, name="listener", daemon=True).start()


def reason(error: OSError) -> str:
    return "it did not answer in time" if isinstance(error, TimeoutError) else error.strerror or str(error)
