"""Starts servers on loopback, and ends them."""

import asyncio
import contextlib
import socket
import subprocess
import sys
from collections.abc import AsyncIterator
from pathlib import Path

import aiohttp
import psutil


def peak_bytes(process: psutil.Process) -> int:
    """The sum of each process's own peak, which can only overstate the peak of the sum."""
    statuses = [Path(f"/proc/{each.pid}/status").read_text() for each in (process, *process.children(recursive=True))]
    return sum(1024 * int(status.split("VmHWM:")[1].split()[0]) for status in statuses)


@contextlib.asynccontextmanager
async def running(command: list[str], log: Path) -> AsyncIterator[tuple[aiohttp.ClientSession, psutil.Process]]:
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    with log.open("w") as output:
        process = psutil.Popen([*command, "--port", str(port)], stdout=output, stderr=subprocess.STDOUT)
    options = {"timeout": aiohttp.ClientTimeout(), "connector": aiohttp.TCPConnector(force_close=True, limit=0)}
    try:
        async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", **options) as session:
            while not await is_healthy(session):
                if process.poll() is not None:
                    sys.exit(f"{command[0]} did not start; see {log}.")
                await asyncio.sleep(0.1)
            yield session, process
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for each in (*process.children(recursive=True), process):
                each.kill()
        process.wait()


async def is_healthy(session: aiohttp.ClientSession) -> bool:
    try:
        async with session.get("/health") as response:
            return response.ok
    except aiohttp.ClientError:
        return False
