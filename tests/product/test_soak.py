"""A gateway and two real replicas, under mixed traffic and faults. `make soak` runs it for half an hour."""

import asyncio
import collections
import contextlib
import json
import os
import signal
import sqlite3
import subprocess
import time
from pathlib import Path

import psutil
import pytest
from support.crowd import CLIENT_SECONDS, Crowd, judge
from support.endpoints import TOKENMILL
from support.hub import real_model
from support.servers import INSTANT, Server, eventually, free_port

from tokenmill.server.history import MAX_REQUESTS

MINUTES = float(os.environ.get("SOAK_MINUTES", 0))
# Allocators keep some of what the busiest moment needed, and recent requests are kept to be explained.
# A short warm-up may leave pages of the KV cache untouched, and a health test may be open in every reading.
SLACK = {"MiB": 16 if MINUTES else 72, "sockets": 2, "tasks": 2, "use": 0}


@pytest.fixture
def disk(tmp_path):
    """A small file system, which holds the store, the logs and the KV."""
    (folder := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=128m", "soak", folder], capture_output=True).returncode:
        (pytest.fail if MINUTES else pytest.skip)("mounting a small disk needs root")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def _processes(front, replica):
    server = psutil.Process(replica.process.pid)
    engine = max(server.children(), key=lambda each: each.memory_info().rss)
    return {"gateway": psutil.Process(front.process.pid), "server": server, "engine": engine}


def _private_mib(process):
    return (process.memory_info().rss - process.memory_info().shared) >> 20


class Stack:
    """The first replica is never killed, so that what it leaks adds up."""

    def __init__(self, serve, gateway, disk, folder):
        self._serve, self._disk, self._folder = serve, disk, folder
        self._model, self._ports = real_model("HuggingFaceTB/SmolLM2-135M-Instruct"), (free_port(), free_port())
        self.kept, self.killed = self._replica(0), self._replica(1)
        settings = {"store": {"sqlite": str(disk / "gateway.db")}, "access_log": str(disk / "gateway.log")}
        settings |= {"health": {"interval": "2s"}, "queue": {"size": 16, "timeout": "10s"}}
        settings["timeouts"] = {"client": f"{CLIENT_SECONDS}s"}
        services = {"main": {"deployments": "main"}}
        self.front = gateway(self.kept, self.killed, settings=settings, main={"max_in_flight": 12}, services=services)
        self.key, self.done = self.front.lock(), collections.Counter()

    def _replica(self, number) -> Server:
        memory = ("--max-model-len", 2048, "--kv-cache-memory-bytes", "48MiB", "--max-num-queued-reqs", 12)
        files = ("--kv-disk-path", self._disk / f"kv{number}", "--kv-disk-bytes", "32MiB")
        log = ("--access-log", self._disk / f"{number}.log")
        return self._serve("--port", self._ports[number], "--threads", 1, *memory, *files, *log, model=self._model)

    def wait_until_well(self):
        eventually(lambda: self.front.total("replica_healthy") == 2 and self.front.total("store_up"), 180)

    def has_filled_its_history(self):
        return self.kept.metric("vllm:e2e_request_latency_seconds_count") > MAX_REQUESTS

    def kill_engine(self):
        for child in psutil.Process(self.killed.process.pid).children():
            child.kill()
        eventually(lambda: self.killed.metric("tokenmill:engine_restarts_total"))
        eventually(lambda: self.killed.request("/health").status == 200, 180)

    def kill_replica(self):
        os.killpg(self.killed.process.pid, signal.SIGKILL)
        self.killed.process.wait()
        self.killed = self._replica(1)

    def reload(self):
        own = self.front.fleet["deployments"]["main"]
        own["max_in_flight"] = 25 - own["max_in_flight"]
        assert "Reloaded" in self.front.reload()

    def fill_disk(self):
        lost, path = self.front.total("access_log_lost_total"), self._disk / "filler"

        def empty_the_journal():
            """SQLite writes over its old journal, and would need no new space for minutes."""
            with contextlib.closing(sqlite3.connect(self._disk / "gateway.db")) as db:
                return not db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]

        def is_felt():
            # The KV tier frees space as it evicts.
            with contextlib.suppress(OSError), path.open("ab", buffering=0) as file:
                while file.write(bytes(1 << 16)):
                    pass
            return self.front.total("access_log_lost_total") > lost and not self.front.total("store_up")

        eventually(empty_the_journal)
        eventually(is_felt, 120)
        time.sleep(3)
        path.unlink()

    def logged(self):
        """Raises if a full disk left part of a line."""
        files = (self._disk / name for name in ("gateway.log", "0.log"))
        return [len(list(map(json.loads, path.read_text().splitlines()))) for path in files]

    async def evaluate(self, stop):
        """Its requests may be turned away too, which it must report. The last run has the gateway to itself."""
        suite = Path(__file__).parents[2] / "examples/suite.yaml"
        is_last = False
        while not is_last:
            is_last = stop.is_set()
            record = self._folder / f"eval-{self.done['evals']}.jsonl"
            command = [*TOKENMILL, "eval", self.front.url, suite, "--api-key", self.key, "--record", record]
            process = await asyncio.create_subprocess_exec(*command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
            _, errors = await process.communicate()
            assert process.returncode in (0, 3, 4) or errors.startswith(b"Error: "), errors
            assert b"Traceback" not in errors, errors
            self.done["evals"] += 1
            self.done["evals that were graded"] += process.returncode in (0, 3)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), 15)

    def at_rest(self):
        """The least of several readings, since a health test or a scrape may be under way."""
        self.wait_until_well()
        eventually(lambda: self.kept.is_idle() and self.killed.is_idle() and not self.front.total("replica_in_flight"))
        processes, least = _processes(self.front, self.kept), {}
        for _ in range(25):
            now = {
                "gateway tasks": self.front.total("tasks"),
                "server tasks": self.kept.metric("tokenmill:tasks"),
                "KV in use": sum(each.metric("vllm:kv_cache_usage_perc") for each in (self.kept, self.killed)),
            }
            for name, process in processes.items():
                now[f"{name} MiB"] = _private_mib(process)
                now[f"{name} sockets"] = len(process.net_connections("all"))
            least = {name: min(value, least.get(name, value)) for name, value in now.items()}
            time.sleep(0.2)
        return least


async def _run(stack, crowd, events, is_enough):
    """Goes through the events at least once."""
    stop = asyncio.Event()
    async with asyncio.TaskGroup() as group:
        for caller in (*[crowd.user] * 4, crowd.slow_reader, crowd.leaver, crowd.leaver, stack.evaluate):
            group.create_task(caller(stop))
        while True:
            for event in events:
                await asyncio.sleep(10 if MINUTES else 2)
                await (crowd.flood(80) if event == "flood" else asyncio.to_thread(getattr(stack, event)))
                await asyncio.to_thread(stack.wait_until_well)
                stack.done[event] += 1
            if is_enough():
                break
        stop.set()


@pytest.mark.slow
@pytest.mark.timeout(900 + 100 * MINUTES)
def test_every_request_ends_plainly_and_nothing_is_left_behind(disk, serve, gateway, tmp_path):
    stack = Stack(serve, gateway, disk, tmp_path)
    crowd = Crowd(stack.front.url, stack.key)
    # Caches fill and libraries load on first use, which is no leak.
    asyncio.run(_run(stack, crowd, ["flood", "reload"], lambda: not MINUTES or stack.has_filled_its_history()))
    before, until = stack.at_rest(), time.monotonic() + 60 * MINUTES
    faults = ["kill_engine", "flood", "reload", "fill_disk", "kill_replica"]
    asyncio.run(_run(stack, crowd, faults, lambda: time.monotonic() > until))
    after = stack.at_rest()

    print("", *(f"{number:7,} {kind}: {end}" for (kind, end), number in sorted(crowd.ends.items())), sep="\n")
    print(*(f"{number:7,} {name}" for name, number in stack.done.items()), sep="\n")
    print(*(f"{name}: {before[name]:g}, then {after[name]:g}" for name in before), sep="\n")
    assert not crowd.faults()
    assert all(map(crowd.count, ("whole", "hung up", "error 400", "error 503")))
    # A short run has only a few slow readers, who may all be turned away.
    assert not MINUTES or (crowd.ends["slow", "whole"] and crowd.ends["stopped", "cut off"])
    # So a kill met an open request.
    assert stack.front.total("attempts_failed_total", trouble="lost")
    assert stack.done["evals that were graded"]
    assert all(stack.logged())
    assert stack.kept.metric("tokenmill:engine_restarts_total") == 0
    assert {name: own for name, own in after.items() if own > before[name] + SLACK[name.split()[-1]]} == {}


@pytest.mark.slow
@pytest.mark.timeout(600 + 60 * MINUTES)
def test_memory_levels_off(serve, gateway):
    """With no weights, so that a leak has many more requests to show in."""
    flags = *INSTANT, "--max-model-len", 2048, "--kv-cache-memory-bytes", "48MiB"
    server = serve(*flags, model=real_model("HuggingFaceTB/SmolLM2-135M-Instruct"))
    front = gateway(server, services={"main": {"deployments": "main"}})
    crowd, processes, readings = Crowd(front.url, front.lock()), _processes(front, server), []
    for count in (8000, 40_000 if MINUTES else 4000):
        asyncio.run(crowd.rush(count))
        eventually(server.is_idle)
        readings.append({name: _private_mib(process) for name, process in processes.items()})
        print(f"After {crowd.ends.total():,} requests, MiB: {readings[-1]}")
    assert not crowd.faults()
    assert crowd.count("whole") > crowd.ends.total() / 2
    assert {name: own for name, own in readings[1].items() if own > readings[0][name] + 5} == {}


def test_the_judge_tells_a_cut_stream_from_a_whole_one():
    token, last = (f'data: {{"choices": [{{"index": 0, "finish_reason": {end}}}]}}\n\n' for end in ("null", '"stop"'))
    error, done = 'data: {"error": {"message": "no"}}\n\n', "data: [DONE]\n\n"
    assert judge(200, token + last + done, True) == "whole"
    assert judge(200, token + error, True) == "error in a stream"
    for text in ("", token, token + last, token + done, token + error + done):
        assert not judge(200, text, True).startswith(("whole", "error "))
