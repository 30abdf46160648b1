"""Pinning and placing with the real system calls. Two CPUs of this machine stand in for two nodes."""

import contextlib
import json
import logging
import mmap
import os
import platform
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from support import skips
from support.programs import random_tokens

from tokenmill import LLM, SamplingParams, SettingsError
from tokenmill.backends.cpu import numa
from tokenmill.sizing.topology import Core, Topology, read_topology
from tokenmill.worker.platforms import cpu

CPUS = sorted(os.sched_getaffinity(0))
FIRST, LAST = CPUS[0], CPUS[-1]
MOE = {
    "model_type": "qwen3_moe",
    "hidden_size": 256,
    "moe_intermediate_size": 96,
    "intermediate_size": 256,
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 24000,
    "max_position_embeddings": 256,
}
OPTIONS = {"load_format": "dummy", "speculate": "off", "kv_cache_memory_bytes": "4MiB"}


@pytest.fixture
def model(tmp_path):
    (tmp_path / "model.json").write_text(json.dumps(MOE))
    return tmp_path / "model.json"


@pytest.fixture
def two_nodes(monkeypatch):
    """Node 0 has two threads on one CPU, and node 1 has one on another."""
    cores = [Core(frozenset([FIRST]), 0), Core(frozenset([FIRST]), 0), Core(frozenset([LAST]), 1)]
    topology = Topology(cores=cores, has_remote_memory=True, is_hybrid=False, quota=None)
    monkeypatch.setattr(cpu, "read_topology", lambda: topology)


def reply(llm):
    params = SamplingParams(max_tokens=8, ignore_eos=True, logprobs=1, temperature=0)
    return [each.logprob for each in llm.generate(random_tokens(40), params)[0].choices[0].logprobs]


def masks():
    return {thread.id: os.sched_getaffinity(thread.id) for thread in psutil.Process().threads()}


@pytest.mark.parametrize("quantization", ["int4", "none"])
def test_placed_weights_give_the_same_bits_and_only_the_workers_stay_pinned(model, two_nodes, caplog, quantization):
    expected = reply(LLM(model, threads=1, quantization=quantization, **OPTIONS))
    before = masks()
    with caplog.at_level(logging.INFO, "tokenmill"):
        llm = LLM(model, threads=3, quantization=quantization, **OPTIONS)
    assert reply(llm) == expected
    assert "on NUMA nodes 0-1; weights copied to the nodes that read them" in caplog.text
    started = [mask for thread, mask in masks().items() if thread not in before]
    assert {FIRST} in started
    assert {LAST} in started
    assert os.sched_getaffinity(0) == set(CPUS)


def test_the_caller_is_on_its_node_during_a_step(model, two_nodes, monkeypatch):
    llm = LLM(model, threads=3, **OPTIONS)
    program = llm._engine._runners[0].program
    native = program._native
    seen = []

    def run(*arguments):
        seen.append(os.sched_getaffinity(0))
        return native.run(*arguments)

    monkeypatch.setattr(program, "_native", SimpleNamespace(run=run))
    reply(llm)
    assert seen
    assert all(mask == {FIRST} for mask in seen)


def test_nobind_pins_nothing(model, two_nodes, caplog):
    before = masks()
    with caplog.at_level(logging.INFO, "tokenmill"):
        llm = LLM(model, threads=3, cpu_threads_bind="nobind", **OPTIONS)
    assert "Placement: threads are not pinned, as --cpu-threads-bind is nobind" in caplog.text
    assert {frozenset(mask) for thread, mask in masks().items() if thread not in before} == {frozenset(CPUS)}
    assert reply(llm)


def test_each_page_is_first_written_by_its_own_node_and_its_source_is_given_back(model, two_nodes, monkeypatch):
    calls = []
    writes = []
    copy_to_nodes = numa._copy_to_nodes
    copyto = np.copyto

    def record_write(to, source, **options):
        if threading.current_thread() is not threading.main_thread():
            writes.append((to.ctypes.data, len(to), os.sched_getaffinity(0)))
        copyto(to, source, **options)

    def record_call(source, readers, binding):
        expected = source.data.copy()
        placed = copy_to_nodes(source, readers, binding)
        calls.append((source, readers, placed, expected))
        return placed

    monkeypatch.setattr(numa, "_WAVE_BYTES", 2 * numa._HUGE_PAGE)
    monkeypatch.setattr(numa, "_copy_to_nodes", record_call)
    monkeypatch.setattr(np, "copyto", record_write)
    LLM(model, threads=3, **OPTIONS)

    [(source, readers, placed, expected)] = calls
    assert np.array_equal(placed, expected)
    assert not source.data.any()
    assert sum(size for _, size, _ in writes) == len(placed)
    for address, size, mask in writes:
        first = (address - placed.ctypes.data) // mmap.PAGESIZE
        [node] = set(readers[first : first + -(-size // mmap.PAGESIZE)])
        assert mask == [{FIRST}, {LAST}][node]
    assert np.mean(readers == 0) == pytest.approx(2 / 3, abs=0.05)


@pytest.mark.slow
def test_a_placed_engine_needs_its_packed_file_no_longer(tiny, two_nodes, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    expected = reply(LLM(tiny, threads=1, weight_cache=False))
    # The first packs the file, and the second finds it.
    engines = [LLM(tiny, threads=3), LLM(tiny, threads=3)]
    [path] = (tmp_path / "tokenmill/packed").glob("*.packed")
    path.chmod(0o600)
    path.write_bytes(b"")
    assert [reply(llm) for llm in engines] == [expected, expected]


def test_weights_on_tmpfs_are_not_held_twice(tiny, two_nodes, monkeypatch, caplog):
    if not any(each.mountpoint == "/dev/shm" and each.fstype == "tmpfs" for each in psutil.disk_partitions(all=True)):
        pytest.skip(skips.expected("/dev/shm is not a tmpfs"))
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder, caplog.at_level(logging.INFO, "tokenmill"):
        monkeypatch.setenv("XDG_CACHE_HOME", folder)
        assert reply(LLM(tiny, threads=3)) == reply(LLM(tiny, threads=1))
    assert "weights not copied to the nodes that read them" in caplog.text


def test_named_cpus_set_the_threads_and_the_kernel_says_where_the_pages_are(model, monkeypatch, caplog):
    real = read_topology()
    topology = Topology(cores=real.cores, has_remote_memory=True, is_hybrid=False, quota=None)
    monkeypatch.setattr(cpu, "read_topology", lambda: topology)
    with caplog.at_level(logging.INFO, "tokenmill"):
        LLM(model, cpu_threads_bind=LAST, **OPTIONS)
    assert "Threads: 1 (set by --cpu-threads-bind)" in caplog.text
    assert f"Placement: threads pinned to CPUs {LAST}, on NUMA node " in caplog.text
    # Docker forbids the question by default, and a kernel without NUMA cannot answer it.
    is_filtered = "Seccomp:\t0" not in Path("/proc/self/status").read_text()
    is_filtered |= not Path("/sys/devices/system/node").exists()
    assert "100% of sampled pages are there" in caplog.text or (is_filtered and "could not be checked" in caplog.text)
    with pytest.raises(SettingsError, match="names CPUs 9999, but the affinity mask"):
        LLM(model, cpu_threads_bind=9999, **OPTIONS)


@pytest.mark.slow
def test_each_rank_takes_its_own_list(model, caplog):
    if len(CPUS) < 2:
        pytest.skip(skips.expected("two ranks need two CPUs"))
    with caplog.at_level(logging.INFO, "tokenmill"):
        llm = LLM(model, pipeline_parallel_size=2, cpu_threads_bind=f"{LAST}|{FIRST}", **OPTIONS)
    with contextlib.closing(llm):
        assert reply(llm) == reply(LLM(model, threads=1, **OPTIONS))
    assert f"Placement of rank 0: threads pinned to CPUs {LAST}," in caplog.text
    assert f"Placement of rank 1: threads pinned to CPUs {FIRST}," in caplog.text


_SYSCALLS = {
    "x86_64": {"sched_setaffinity": 203, "mbind": 237, "set_mempolicy": 238, "move_pages": 279},
    "aarch64": {"sched_setaffinity": 122, "mbind": 235, "set_mempolicy": 237, "move_pages": 239},
}
_IN_A_STRICT_CONTAINER = """
import ctypes, json, logging, os, struct, sys
from tokenmill import LLM, SettingsError
from tokenmill.sizing.topology import Core, Topology
from tokenmill.worker.platforms import cpu

def forbid(*numbers):
    # A seccomp filter on this process: load the call's number, and answer EPERM to these.
    rows = [(0x20, 0, 0, 0)]
    for number in numbers:
        rows += [(0x15, 0, 1, number), (0x06, 0, 0, 0x50001)]
    rows.append((0x06, 0, 0, 0x7FFF0000))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *row) for row in rows))
    prctl = ctypes.CDLL(None).prctl
    assert prctl(38, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
    assert prctl(22, ctypes.c_ulong(2), struct.pack("HP", len(rows), ctypes.addressof(code))) == 0

model, options, calls = json.loads(sys.argv[1])
first = min(os.sched_getaffinity(0))
cpu.read_topology = lambda: Topology([Core(frozenset([first]), node) for node in (0, 1)], True, False, None)
logging.basicConfig(level=logging.INFO, stream=sys.stdout)
forbid(calls["mbind"], calls["set_mempolicy"], calls["move_pages"])
LLM(model, threads=2, **options)
forbid(calls["sched_setaffinity"])
LLM(model, threads=2, **options)
try:
    LLM(model, cpu_threads_bind=first, **options)
except SettingsError as error:
    print(error)
"""


@pytest.mark.slow
def test_a_container_that_forbids_the_calls_still_starts_and_says_so(model):
    if platform.machine() not in _SYSCALLS:
        pytest.skip(skips.expected("this processor's system calls are not listed"))
    arguments = json.dumps([str(model), OPTIONS, _SYSCALLS[platform.machine()]])
    command = [sys.executable, "-c", _IN_A_STRICT_CONTAINER, arguments]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "copied to the nodes that read them, which could not be checked (move_pages: Operation not" in output
    assert "threads are not pinned, as the system refuses (sched_setaffinity: Operation not permitted)" in output
    assert "--cpu-threads-bind cannot pin threads, as the system refuses" in output
