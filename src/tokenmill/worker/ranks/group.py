"""The engine's hold on its ranks: it starts them, receives their messages, and ends them all when one is lost."""

import contextlib
import secrets
import select
import time
from collections import deque
from typing import NoReturn, TypeVar

from tokenmill.errors import EngineError
from tokenmill.ipc.channel import Failed, Loading
from tokenmill.ipc.link import Link, decoder, reason
from tokenmill.telemetry.progress import Progress
from tokenmill.worker.config import ParallelConfig
from tokenmill.worker.ranks.launch import LOOPBACK, LocalRanks, Ranks
from tokenmill.worker.ranks.messages import Alive, Notice, Purpose

Answer = TypeVar("Answer")

_NOTICES = decoder(Notice)
# An interpreter must start before its rank can answer.
_START_SECONDS = 60
# When a rank dies, its neighbours may report an error first. This long a wait finds the real cause.
_ROOT_CAUSE_SECONDS = 0.2


class Group:
    def __init__(self, parallel: ParallelConfig, on_gpus: bool, on_progress: Progress) -> None:
        num_ranks = len(parallel.needs)
        self._timeout = parallel.timeout
        self._on_progress = on_progress
        self._secret = secrets.token_bytes(32)
        self._fault: str | None = None
        self._on_close = contextlib.ExitStack()

        self._ranks = self._launch(parallel, on_gpus)
        self._on_close.callback(self._ranks.close)
        self.addresses = self._ranks.addresses
        self._links = self.connect("steps", max(_START_SECONDS, self._timeout))

        self._heard_at = [time.monotonic()] * num_ranks
        self._load_progress = [0.0] * num_ranks
        self._answers: list[deque[Notice]] = [deque() for _ in range(num_ranks)]
        self._rank_by_fd = {link.socket.fileno(): rank for rank, link in enumerate(self._links)}
        self._poll = select.poll()
        for link in self._links:
            self._poll.register(link.socket, select.POLLIN)

    def connect(self, purpose: Purpose, timeout: float) -> list[Link]:
        """Opens one more link to each rank."""
        links = []
        for rank, address in enumerate(self.addresses):
            try:
                link = Link.connect(address, self._secret, timeout)
                self._on_close.callback(link.close)
                link.socket.settimeout(self._timeout)
                link.send(purpose)
            except OSError as error:
                self.fail(f"{self.name(rank)} cannot be reached: {reason(error)}")
            links.append(link)
        return links

    def name(self, rank: int) -> str:
        host = self.addresses[rank][0]
        return f"rank {rank}" if host == LOOPBACK else f"rank {rank} on {host}"

    def tell(self, rank: int, message: object) -> None:
        try:
            self._links[rank].send(message)
        except OSError as error:
            self.listen(0)
            self.fail(f"{self.name(rank)} cannot be reached: {reason(error)}")

    def answers(self, kind: type[Answer]) -> list[Answer]:
        """Waits for each rank's next answer."""
        return [self.answer(rank, kind) for rank in range(len(self._answers))]

    def answer(self, rank: int, kind: type[Answer]) -> Answer:
        while not self._answers[rank]:
            self.listen(max(0, min(self._heard_at) + self._timeout - time.monotonic()))
        answer = self._answers[rank].popleft()
        assert isinstance(answer, kind)
        return answer

    def listen(self, seconds: float) -> None:
        """Waits at most that long for a message, and takes all that have come."""
        if self._fault:
            raise EngineError(self._fault)
        first_failure = None
        events = self._poll.poll(1000 * seconds)
        while events:
            for descriptor, _ in events:
                failure = self._receive(self._rank_by_fd[descriptor])
                if failure:
                    self._poll.unregister(descriptor)
                    first_failure = first_failure or failure
            events = self._poll.poll(1000 * _ROOT_CAUSE_SECONDS if first_failure else 0)
        if first_failure:
            self.fail(first_failure)
        oldest = min(self._heard_at)
        if oldest + self._timeout <= time.monotonic():
            self.fail(f"{self.name(self._heard_at.index(oldest))} was silent for {self._timeout:g} s (--rank-timeout)")

    def fail(self, fault: str) -> NoReturn:
        self._fault = self._fault or fault
        self.close()
        raise EngineError(self._fault) from None

    def close(self) -> None:
        self._fault = self._fault or "the ranks have been stopped"
        self._on_close.close()

    def _launch(self, parallel: ParallelConfig, on_gpus: bool) -> Ranks:
        if not parallel.on_ray:
            return LocalRanks(len(parallel.needs), self._secret)
        from tokenmill.worker.ranks.ray_launch import RayRanks

        return RayRanks(len(parallel.needs), self._secret, on_gpus, self._timeout)

    def _receive(self, rank: int) -> str | None:
        """Returns the rank's failure, if that is what it sent."""
        try:
            notice = self._links[rank].receive(_NOTICES)
        except TimeoutError:
            self.fail(f"{self.name(rank)} fell silent in the middle of a message")
        except OSError:
            self.fail(f"{self.name(rank)} ended, perhaps killed for lack of memory")
        self._heard_at[rank] = time.monotonic()
        if isinstance(notice, Failed):
            return f"{self.name(rank)} failed: {notice.reason}"
        if isinstance(notice, Loading):
            self._load_progress[rank] = notice.share
            self._on_progress(sum(self._load_progress) / len(self._load_progress))
        elif not isinstance(notice, Alive):
            self._answers[rank].append(notice)
        return None
