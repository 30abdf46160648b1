"""The engine's own process. It serves one socket, and ends when that closes."""

import contextlib
import gc
import select
import signal
import socket
import sys

from tokenmill.engine.core import Core
from tokenmill.engine.messages import AskProfile, Command, Failed, Frames, Loading, Spec, frame
from tokenmill.engine.profiler import ProfiledRunner
from tokenmill.engine.runner import GroupRunner
from tokenmill.engine.runners import load_runner
from tokenmill.errors import TokenmillError
from tokenmill.text.grammar.vocabulary import Vocabulary

_Message = Spec | Command | AskProfile
_WATCH_MS = 250


class _Channel:
    def __init__(self, link: socket.socket) -> None:
        self._link = link
        self._poll = select.poll()
        self._poll.register(link, select.POLLIN)
        self._frames: Frames[_Message] = Frames(_Message)

    def receive(self, wait: bool, group: GroupRunner | None = None) -> list[_Message]:
        """Everything that has arrived; if `wait`, at least one message. The group is watched meanwhile."""
        messages: list[_Message] = []
        while group and not self._poll.poll(_WATCH_MS):
            group.watch()
        while self._poll.poll(None if wait and not messages else 0):
            data = self._link.recv(1 << 16)
            if not data:
                raise ConnectionResetError
            messages += self._frames.feed(data)
        return messages


def _serve(link: socket.socket, on_exit: contextlib.ExitStack) -> None:
    channel = _Channel(link)
    [spec] = channel.receive(wait=True)
    assert isinstance(spec, Spec)

    def show(share: float) -> None:
        link.sendall(frame(Loading(share)))

    # First, since it needs one core and the server is still using the other.
    vocabulary = Vocabulary(spec.lexicon) if spec.lexicon else None
    profiled = ProfiledRunner(spec, show) if spec.profile_bytes else None
    runner = profiled or load_runner(spec, show)
    on_exit.callback(runner.close)
    core = Core(spec, runner, vocabulary=vocabulary)
    # What exists by now lives as long as the process, so collections need not visit it.
    gc.freeze()
    link.sendall(frame(core.ready()))
    group = runner if isinstance(runner, GroupRunner) else None
    while True:
        messages = [] if core.busy else channel.receive(True, group)
        if profiled:
            profiled.begin()
        for message in messages or channel.receive(wait=False):
            if isinstance(message, Command):
                core.take(message)
            elif profiled:
                link.sendall(frame(profiled.profile()))
        report = core.step()
        link.sendall(frame(report))
        if profiled:
            profiled.end(report)


def main() -> None:
    # A signal to the whole group must leave the engine running while the server drains.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    with (
        socket.socket(fileno=int(sys.argv[1])) as link,
        contextlib.suppress(ConnectionError),
        contextlib.ExitStack() as on_exit,
    ):
        try:
            _serve(link, on_exit)
        except (TokenmillError, MemoryError) as error:
            link.sendall(frame(Failed(str(error) if isinstance(error, TokenmillError) else "out of memory")))
            sys.exit(1)


if __name__ == "__main__":
    main()
