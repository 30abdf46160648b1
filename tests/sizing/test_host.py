import pytest

from tokenmill.sizing.host import free_memory, usable_threads

CORES = set(range(32))
GIB = 1 << 30


def tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


def quota_tree(root, version, own, parent=None):
    files = {"proc/self/cgroup": "0::/pod/app" if version == 2 else "5:memory:/x\n4:cpu,cpuacct:/pod/app"}
    for folder, cpus in (("pod/app", own), ("pod", parent)):
        if version == 2:
            files[f"sys/fs/cgroup/{folder}/cpu.max"] = f"{int(cpus * 1e5) if cpus else 'max'} 100000"
        else:
            files[f"sys/fs/cgroup/cpu,cpuacct/{folder}/cpu.cfs_quota_us"] = int(cpus * 1e5) if cpus else -1
            files[f"sys/fs/cgroup/cpu,cpuacct/{folder}/cpu.cfs_period_us"] = 100000
    return tree(root, files)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("own", "parent", "cpus", "threads", "reason"),
    [
        (2.5, None, CORES, 2, "quota is 2.5"),
        (0.5, None, CORES, 1, "quota is 0.5"),
        (8, 3, CORES, 3, "quota is 3"),
        (8, None, {0, 1, 2, 3}, 4, "affinity"),
        (None, None, CORES, 32, "affinity"),
    ],
)
def test_threads_follow_the_tightest_limit(tmp_path, version, own, parent, cpus, threads, reason):
    allowance = usable_threads(quota_tree(tmp_path, version, own, parent), cpus)
    assert allowance.amount == threads
    assert reason in allowance.reason


def test_hyperthreads_count_once(tmp_path):
    path = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    assert (
        usable_threads(tree(tmp_path, {path.format(c): f"{c % 16},{c % 16 + 16}" for c in CORES}), CORES).amount == 16
    )


@pytest.mark.parametrize(
    ("membership", "folder", "limit", "usage"),
    [
        ("0::/pod", "pod", "memory.max", "memory.current"),
        ("0::/hidden/by/the/namespace", "", "memory.max", "memory.current"),
        ("3:memory:/pod/app", "memory/pod", "memory.limit_in_bytes", "memory.usage_in_bytes"),
    ],
)
def test_memory_follows_the_cgroup_and_counts_file_cache_as_free(tmp_path, membership, folder, limit, usage):
    files = {"proc/meminfo": f"MemAvailable: {64 << 20} kB", "proc/self/cgroup": membership}
    assert free_memory(tree(tmp_path, files)).amount == 64 * GIB
    values = {limit: 4 * GIB, usage: 3 * GIB, "memory.stat": f"anon {GIB}\ninactive_file {2 * GIB}"}
    allowance = free_memory(tree(tmp_path, {f"sys/fs/cgroup/{folder}/{k}": v for k, v in values.items()}))
    assert (allowance.amount, allowance.reason) == (3 * GIB, "free under the cgroup limit")
