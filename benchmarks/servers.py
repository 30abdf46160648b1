"""Starts servers on loopback, and ends them."""

import asyncio
import contextlib
import os
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

import aiohttp
import psutil

# These benchmarks are of the CPU, even on a machine with a GPU.
os.environ["CUDA_VISIBLE_DEVICES"] = ""

TOKENMILL = [sys.executable, "-m", "tokenmill"]
CORES = sorted(os.sched_getaffinity(0))
ONE_CORE, OTHER_CORE = (["taskset", "-c", str(core)] for core in (CORES[0], CORES[-1]))


def peak_bytes(process: psutil.Process) -> int:
    """The sum of each process's own peak, which can only overstate the peak of the sum."""
    statuses = [Path(f"/proc/{each.pid}/status").read_text() for each in (process, *process.children(recursive=True))]
    return sum(1024 * int(status.split("VmHWM:")[1].split()[0]) for status in statuses)


@contextlib.asynccontextmanager
async def running(
    command: list[str], log: Path, health: str = "/health"
) -> AsyncIterator[tuple[aiohttp.ClientSession, psutil.Process]]:
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    with log.open("w") as output:
        process = psutil.Popen([*command, "--port", str(port)], stdout=output, stderr=subprocess.STDOUT)
    options = {"timeout": aiohttp.ClientTimeout(), "connector": aiohttp.TCPConnector(force_close=True, limit=0)}
    try:
        async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", **options) as session:
            while not await is_healthy(session, health):
                if process.poll() is not None:
                    sys.exit(f"{command[0]} did not start:\n{log.read_text()[-2000:]}")
                await asyncio.sleep(0.03)
            yield session, process
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for each in (*process.children(recursive=True), process):
                each.kill()
        process.wait()


async def is_healthy(session: aiohttp.ClientSession, path: str = "/health") -> bool:
    try:
        async with session.get(path) as response:
            return response.ok
    except aiohttp.ClientError:
        return False


def tokenmill(*arguments: object, fails: tuple[int, ...] = ()) -> str:
    """Runs a command as a user would, and returns its standard output. `fails` are exit codes to put up with."""
    done = subprocess.run([*TOKENMILL, *map(str, arguments)], capture_output=True, text=True, check=False)
    if done.returncode not in (0, *fails):
        sys.exit(done.stderr)
    return done.stdout


@contextlib.contextmanager
def serving(command: list[str], log: Path, health: str = "/health") -> Iterator[tuple[str, psutil.Process]]:
    """`running`, for a script with no event loop. Gives the server's URL."""
    with asyncio.Runner() as runner:
        stack = contextlib.AsyncExitStack()
        session, process = runner.run(stack.enter_async_context(running(command, log, health)))
        try:
            yield str(session._base_url).rstrip("/"), process
        finally:
            runner.run(stack.aclose())
