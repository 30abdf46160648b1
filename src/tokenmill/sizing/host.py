"""What this machine, and the container around us, really allow."""

import contextlib
import os
import platform
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tokenmill.settings.cpu_lists import format_list, parse_list

_MEMORY_LIMITS = ("memory.max", "memory.high", "memory.limit_in_bytes")


@dataclass(frozen=True)
class Allowance:
    amount: int
    reason: str


def read_words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def read_list(path: Path) -> set[int]:
    """Of CPUs or nodes. Empty if the file is missing or is no list."""
    try:
        return set(parse_list("".join(read_words(path))))
    except ValueError:
        return set()


def _table(path: Path) -> dict[str, int]:
    """The `name value` lines of a kernel statistics file."""
    try:
        rows = [line.split() for line in path.read_text().splitlines()]
    except OSError:
        return {}
    return {row[0].rstrip(":"): int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Our cgroup's folder and its parents', in v1 and v2, since the tightest limit on the way up wins."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        # A container may see only its own cgroup, mounted at the top; the walk ends there.
        own = Path(path.lstrip("/"))
        for mount in {controllers, controller} if controllers else {""}:
            for folder in (own, *own.parents):
                yield root / "sys/fs/cgroup" / mount / folder


def affinity() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def usable_threads(root: Path = Path("/"), cpus: set[int] | None = None) -> Allowance:
    """One thread for each core that we may use. Hyperthreads share the units that the kernels fill."""
    cpus = cpus or affinity()
    topology = root / "sys/devices/system/cpu"
    cores = {tuple(read_words(topology / f"cpu{cpu}/topology/thread_siblings_list")) or cpu for cpu in cpus}
    best = Allowance(len(cores), f"the affinity mask allows {len(cores)} cores")
    for folder in _cgroups(root, "cpu"):
        limit = read_words(folder / "cpu.max") or read_words(folder / "cpu.cfs_quota_us") + read_words(
            folder / "cpu.cfs_period_us"
        )
        if len(limit) == 2 and limit[0].isdigit():
            quota = int(limit[0]) / int(limit[1])
            # Rounded down: threads beyond the quota get the whole group throttled in lockstep.
            threads = max(1, int(quota))
            if threads < best.amount:
                best = Allowance(threads, f"the cgroup quota is {quota:g} CPUs")
    return best


def allowed_nodes(root: Path = Path("/")) -> set[int]:
    """The NUMA nodes that have memory, within our cpuset and any `numactl --membind`."""
    nodes = read_list(root / "sys/devices/system/node/has_memory")
    # The first mapping shows the process's own policy.
    for name, pattern in (("status", r"Mems_allowed_list:\s*(\S+)"), ("numa_maps", r"\A\w+ bind[^:\s]*:(\S+)")):
        with contextlib.suppress(OSError, ValueError), (root / "proc/self" / name).open("rb") as file:
            match = re.search(pattern, file.read(1 << 14).decode(errors="replace"))
            if match:
                nodes &= set(parse_list(match[1]))
    return nodes


def _free_on_allowed_nodes(root: Path) -> Allowance | None:
    """None if we may use every node."""
    folder = root / "sys/devices/system/node"
    nodes = allowed_nodes(root)
    if nodes == read_list(folder / "has_memory"):
        return None
    text = " ".join(word for node in nodes for word in read_words(folder / f"node{node}/meminfo"))
    sizes_kib = re.findall(r"(?:MemFree|Active\(file\)|Inactive\(file\)): (\d+)", text)
    if not sizes_kib:
        return None
    return Allowance(1024 * sum(map(int, sizes_kib)), f"free on the allowed NUMA nodes, {format_list(nodes)}")


def total_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def memory_limit(root: Path = Path("/")) -> int:
    """The most that we and all that we start could have."""
    limits = (read_words(folder / name) for folder in _cgroups(root, "memory") for name in _MEMORY_LIMITS)
    return min([total_memory(), *(int(limit[0]) for limit in limits if limit and limit[0].isdigit())])


def free_memory(root: Path = Path("/")) -> Allowance:
    """Bytes that we can take without swapping or being killed. File cache gives way, so it counts as free."""
    available = _table(root / "proc/meminfo").get("MemAvailable")
    total = available * 1024 if available else total_memory()
    best = Allowance(total, "free on this machine")
    on_nodes = _free_on_allowed_nodes(root)
    if on_nodes and on_nodes.amount < best.amount:
        best = on_nodes
    for folder in _cgroups(root, "memory"):
        usage = read_words(folder / "memory.current") or read_words(folder / "memory.usage_in_bytes") or ["0"]
        stat = _table(folder / "memory.stat")
        cache = sum(stat.get(f"total_{name}", stat.get(name, 0)) for name in ("active_file", "inactive_file"))
        for name in _MEMORY_LIMITS:
            limit = read_words(folder / name)
            if limit and limit[0].isdigit():
                free = max(0, int(limit[0]) - max(0, int(usage[0]) - cache))
                if free < best.amount:
                    best = Allowance(free, "free under the cgroup limit")
    return best


def describe_machine() -> dict[str, str | int]:
    """What two measurements need in common for their speeds to be comparable."""
    try:
        named = re.search(r"^model name\s*:\s*(.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    except OSError:
        named = None
    return {
        "processor": named[1] if named else platform.machine(),
        "cores": usable_threads().amount,
        "memory_gib": round(total_memory() / 2**30),
    }
