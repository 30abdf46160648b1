"""A Ray cluster, reached through a process of its own: a driver blocks while the head is away, and has one cluster."""

import contextlib
import queue
import subprocess
import sys
import threading
import time
from pathlib import Path

import msgspec

from tokenmill.fleet.runtimes import Demand, Survey
from tokenmill.telemetry.logs import last_words

_SILENT_SECONDS, _DEAD_SECONDS, _RETRY_SECONDS = 15, 60, 5
CONNECTING = "connecting"


class RayRuntime:
    def __init__(self, address: str, identity: str, logs: Path) -> None:
        self._command = [sys.executable, "-P", "-m", "tokenmill.fleet.runtimes.ray_agent", address, identity, str(logs)]
        self._log = logs / f"ray-{address.replace(':', '-')}.log"
        self._agent: subprocess.Popen[bytes] | None = None
        self._demands: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._survey = Survey(fault=CONNECTING)
        self._asked_at: float | None = None
        self._retry_at = 0.0

    def sync(self, demand: Demand) -> Survey:
        now, asked_at = time.monotonic(), self._asked_at
        if self._agent and (self._agent.poll() is not None or (asked_at and now - asked_at > _DEAD_SECONDS)):
            has_ended = self._agent.poll() is not None
            self.close()
            self._survey = Survey(fault=(has_ended and last_words(self._log)) or "Ray does not answer")
            self._retry_at = now + _RETRY_SECONDS
        if not self._agent and now >= self._retry_at:
            self._start()
        if self._agent and self._asked_at is None:
            self._asked_at = now
            self._demands.put(msgspec.json.encode(demand) + b"\n")
        is_silent = asked_at and now - asked_at > _SILENT_SECONDS
        return Survey(fault="Ray does not answer") if is_silent and self._agent else self._survey

    def _start(self) -> None:
        with self._log.open("wb") as log:
            self._agent = subprocess.Popen(self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log)
        self._demands, self._asked_at = queue.SimpleQueue(), None
        threading.Thread(target=self._talk, args=(self._agent, self._demands), daemon=True).start()

    def _talk(self, agent: "subprocess.Popen[bytes]", demands: "queue.SimpleQueue[bytes]") -> None:
        assert agent.stdin is not None
        assert agent.stdout is not None
        with contextlib.suppress(OSError, ValueError), agent.stdin, agent.stdout:
            while line := demands.get():
                agent.stdin.write(line)
                agent.stdin.flush()
                survey = msgspec.json.decode(agent.stdout.readline(), type=Survey)
                if agent is self._agent:
                    self._survey, self._asked_at = survey, None

    def close(self) -> None:
        if agent := self._agent:
            self._agent = None
            self._demands.put(b"")
            agent.kill()
            agent.wait()
