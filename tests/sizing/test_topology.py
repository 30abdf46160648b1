"""Which threads go where, on machines written as sysfs trees."""

from collections import Counter

import pytest
from support import topologies as machines

from tokenmill.errors import SettingsError
from tokenmill.settings import EngineSettings
from tokenmill.sizing.host import free_memory, usable_threads
from tokenmill.sizing.topology import UNBOUND, automatic_binding, named_binding, read_topology

EPYC = machines.TWO_EPYC_7763_NPS4


def threads_by_node(binding):
    return dict(Counter(core.node for core in binding.cores))


@pytest.mark.parametrize(
    ("name", "expected", "places_weights"),
    [
        ("XEON_8480_SNC4", dict.fromkeys(range(8), 14), True),
        ("XEON_8358_ALTERNATING", {0: 32, 1: 32}, True),
        ("XEON_MAX_9462_FLAT", {0: 32, 1: 32}, True),
        ("EPYC_9654_NPS1", {0: 96}, False),
        ("TWO_EPYC_7763_NPS4", dict.fromkeys(range(8), 16), True),
        ("CLOUD_ADJACENT_SIBLINGS", {0: 24, 1: 24}, True),
        ("GRAVITON3", {0: 64}, False),
        ("TWO_GRAVITON4", {0: 96, 1: 96}, True),
        ("TWO_EPYC_7313_HALF_FILLED", {0: 16, 3: 16}, True),
    ],
)
def test_by_default_each_physical_core_gets_one_thread_node_by_node(tmp_path, name, expected, places_weights):
    machine = getattr(machines, name)
    topology = machine.topology(tmp_path)
    binding = automatic_binding(topology, usable_threads(tmp_path, machine.cpus).amount)
    assert [tuple(sorted(core.cpus)) for core in binding.cores] == [core for cores in machine.nodes for core in cores]
    assert [core.node for core in binding.cores] == [node for node, count in expected.items() for _ in range(count)]
    assert binding.places_weights == places_weights


def test_a_small_machine_or_one_with_no_sysfs_is_left_alone(tmp_path):
    assert automatic_binding(read_topology(tmp_path, {0, 1}), 2) == UNBOUND
    assert automatic_binding(machines.RYZEN_7700.topology(tmp_path), 8) == UNBOUND
    assert UNBOUND.describe() == ""


@pytest.mark.parametrize(
    ("machine", "files", "threads", "reason"),
    [
        (EPYC, {}, 8, "there are 8 threads for 128 cores"),
        (EPYC, {}, 256, "there are 256 threads for 128 cores"),
        (EPYC, {"sys/fs/cgroup/cpu.max": "3200000 100000"}, 32, "the cgroup quota is 32 CPUs"),
        (EPYC, {"sys/fs/cgroup/cpu.max": "3200000 100000"}, 128, "the cgroup quota is 32 CPUs"),
        (machines.CORE_I9_13900K, {}, 24, "the cores are of different speeds"),
        (machines.GRAVITON3, {"sys/devices/system/cpu/cpu5/cpu_capacity": 718}, 64, "the cores are of different"),
    ],
)
def test_an_engine_that_would_have_to_choose_among_cores_is_not_pinned(tmp_path, machine, files, threads, reason):
    binding = automatic_binding(machine.topology(tmp_path, files=files), threads)
    assert not binding.cores
    assert not binding.places_weights
    assert binding.describe().startswith(f"threads are not pinned, as {reason}")


def test_a_cpuset_keeps_threads_and_memory_inside_it(tmp_path):
    # Whole cores of node 2, and one CPU of each core of node 5, whose own memory is not allowed.
    cpus = {*range(32, 48), *range(160, 176), *range(208, 224)}
    files = {"proc/self/status": "Mems_allowed_list:\t2,6", "sys/fs/cgroup/cpu.max": "4800000 100000"}
    binding = automatic_binding(EPYC.topology(tmp_path, cpus, files), 32)
    assert threads_by_node(binding) == {2: 16, 6: 16}
    assert binding.describe() == "threads pinned to CPUs 32-47,160-175,208-223, on NUMA nodes 2,6"


def test_an_engine_on_one_node_of_several_still_takes_its_own_copy_of_the_weights(tmp_path):
    binding = automatic_binding(EPYC.topology(tmp_path, set(range(48, 64))), 16)
    assert threads_by_node(binding) == {3: 16}
    assert binding.places_weights


@pytest.mark.parametrize("num_ranks", [2, 3, 8, 11])
def test_the_ranks_of_a_machine_never_share_a_core(tmp_path, num_ranks):
    topology = EPYC.topology(tmp_path)
    threads = 128 // num_ranks
    bindings = [automatic_binding(topology, threads, rank, num_ranks) for rank in range(num_ranks)]
    assert len({core for binding in bindings for core in binding.cores}) == threads * num_ranks
    if num_ranks == 8:
        assert [binding.nodes for binding in bindings] == [[node] for node in range(8)]
    assert not automatic_binding(topology, 128, 0, num_ranks).cores


def test_named_cpus_are_grouped_by_node_and_must_be_in_the_mask(tmp_path):
    topology = machines.XEON_8358_ALTERNATING.topology(tmp_path, set(range(8)))
    binding = named_binding(topology, [1, 2, 3, 4, 5])
    assert [(core.node, *core.cpus) for core in binding.cores] == [(0, 2), (0, 4), (1, 1), (1, 3), (1, 5)]
    with pytest.raises(SettingsError, match="names CPUs 8-9, but the affinity mask allows only 0-7"):
        named_binding(topology, [7, 8, 9])


@pytest.mark.parametrize(
    "limit", [{"proc/self/status": "Mems_allowed_list:\t1-2"}, {"proc/self/numa_maps": "55d0c0 bind:1-2 file=/a N1=1"}]
)
def test_free_memory_is_that_of_the_allowed_nodes(tmp_path, limit):
    files = {"proc/meminfo": "MemAvailable: 9000 kB"}
    for node in range(8):
        rows = {"MemTotal": 2000, "MemFree": 500, "Active(anon)": 1000, "Active(file)": 300, "Inactive(file)": 200}
        text = "\n".join(f"Node {node} {name}:    {size} kB" for name, size in rows.items())
        files[f"sys/devices/system/node/node{node}/meminfo"] = text
    assert free_memory(EPYC.write(tmp_path, files)).amount == 9000 * 1024
    free = free_memory(EPYC.write(tmp_path, files | limit))
    assert (free.amount, free.reason) == (2000 * 1024, "free on the allowed NUMA nodes, 1-2")


def parse(value, **others):
    return EngineSettings.parse({"model": "m", "cpu_threads_bind": value, **others})


def test_the_setting_takes_a_list_for_each_rank():
    assert parse("0-2,8|4", pipeline_parallel_size=2).bound_cpus == [[0, 1, 2, 8], [4]]
    assert parse("0|0", pipeline_parallel_size=2, distributed_executor_backend="ray").bound_cpus == [[0], [0]]
    assert parse(0).bound_cpus == [[0]]
    assert parse(False).cpu_threads_bind == "nobind"


@pytest.mark.parametrize(
    ("value", "others", "message"),
    [
        ("all", {}, "should be auto, nobind, or CPUs"),
        ("3-1", {}, "'3-1' is not a number or a rising range"),
        ("0,", {}, "'' is not a number"),
        ("0-3,2", {}, "names a CPU twice"),
        ("0-9999", {}, "more than 1024"),
        ("0|1", {}, "a list for each rank"),
        ("0-3", {"threads": 2}, "must name 2"),
        ("0-1|1-2", {"pipeline_parallel_size": 2}, "two ranks the same CPU"),
    ],
)
def test_a_bad_list_is_refused(value, others, message):
    with pytest.raises(SettingsError, match=message):
        parse(value, **others)
