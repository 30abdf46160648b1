"""The latest attempts at each deployment, by which a canary is judged."""

import time
from collections import deque
from collections.abc import Iterable

from tokenmill.gateway.call import Call
from tokenmill.gateway.view import Sample

_KEPT = 2000


class Samples:
    def __init__(self) -> None:
        self._kept: dict[str, deque[Sample]] = {}

    def keep(self, deployments: Iterable[str]) -> None:
        self._kept = {name: self._kept.get(name) or deque(maxlen=_KEPT) for name in deployments}

    def since(self, deployment: str, start: float) -> list[Sample]:
        return [each for each in self._kept.get(deployment, ()) if each.at >= start]

    def _add(self, deployment: str, sample: Sample) -> None:
        if deployment in self._kept:
            self._kept[deployment].append(sample)

    def failed(self, deployment: str) -> None:
        """Even if another version then answers, which would hide it."""
        self._add(deployment, Sample(time.time(), failed=True))

    def answered(self, call: Call, now: float) -> None:
        if not call.served or not (call.asked.generates or call.asked.is_piped):
            return
        deployment, reading = call.served[1].deployment, call.reading
        if call.outcome == "deadline_exceeded":
            self.failed(deployment)
        if call.fault:
            return
        sample, began = Sample(time.time()), call.arrived + call.queued
        # A retry's time is partly another replica's. One who gave up waited at least this long.
        if call.attempts == 1 and (call.asked.stream or call.asked.is_piped):
            sample.first_token = ((reading and reading.first_token) or now) - began
        if reading and not call.has_left:
            if call.attempts == 1 and call.asked.stream:
                sample.time_a_token = reading.time_a_token
            elif call.attempts == 1 and reading.tokens_a_choice:
                sample.whole_a_token = (now - began) / reading.tokens_a_choice
            sample.is_whole, sample.cut = True, "length" in reading.finishes.values()
            sample.has_tools = len(call.asked.fields.get("tools", b"")) > len(b"null")
            sample.called, sample.broken = bool(reading.whole_calls), bool(reading.broken_calls)
        self._add(deployment, sample)
