"""Grades in a process of its own, where a slow, noisy or crashing grader cannot disturb a run."""

import asyncio
import contextlib
import json
import os
import signal
import sys

from tokenmill.lab.evals.graders import Response
from tokenmill.lab.evals.suite import GraderError, load_suite

_SECONDS = 30


class Grader:
    def __init__(self, suite: str) -> None:
        self._suite = suite
        self._process: asyncio.subprocess.Process | None = None
        self._lock = asyncio.Lock()

    async def start(self) -> asyncio.subprocess.Process:
        if not self._process:
            pipe, command = asyncio.subprocess.PIPE, (sys.executable, "-P", "-m", __name__, self._suite)
            self._process = await asyncio.create_subprocess_exec(
                *command, stdin=pipe, stdout=pipe, start_new_session=True
            )
            assert self._process.stdout
            await self._process.stdout.readline()
        return self._process

    async def close(self) -> None:
        if process := self._process:
            self._process = None
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.wait()

    async def fault(self, case: str, response: Response) -> str | None:
        async with self._lock:
            process, line = await self.start(), b""
            assert process.stdin
            assert process.stdout
            if not process.stdout.at_eof():
                process.stdin.write(json.dumps([case, response.text, response.calls]).encode() + b"\n")
                line = await process.stdout.readline()
            if not line:
                await self.close()
                raise GraderError(f"the grader crashed, or took over {_SECONDS} s")
        judged, reason = json.loads(line)
        if not judged:
            raise GraderError(reason)
        return str(reason) if reason else None


def _main() -> None:
    # What a grader prints or reads must not mix with our own lines.
    questions, verdicts = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    suite = load_suite(sys.argv[1], prove=False)
    cases = {case.id: case for case in suite.file.cases}
    print(file=verdicts)
    for case, text, calls in map(json.loads, questions):
        # Unhandled, the alarm ends this process even inside a regular expression.
        signal.alarm(_SECONDS)
        try:
            judged, reason = True, suite.fault(cases[case], Response(text, list(map(tuple, calls))))
        except GraderError as error:
            judged, reason = False, str(error)
        signal.alarm(0)
        print(json.dumps([judged, reason and reason[:1000]]), file=verdicts)


if __name__ == "__main__":
    _main()
