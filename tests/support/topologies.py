"""Machines as Linux shows them in sysfs, written from their makers' counts of sockets, nodes and cores."""

from dataclasses import dataclass, field

from tokenmill.settings.cpu_lists import format_list
from tokenmill.sizing.topology import read_topology


@dataclass
class Machine:
    nodes: list[list[tuple[int, ...]]]
    """Each node's cores, and each core's CPUs."""
    nodes_per_socket: int = 1
    without_memory: tuple[int, ...] = ()
    files: dict[str, object] = field(default_factory=dict)

    @property
    def cpus(self):
        return {cpu for cores in self.nodes for core in cores for cpu in core}

    def distance(self, one, other):
        if one == other:
            return 10
        return 12 if one // self.nodes_per_socket == other // self.nodes_per_socket else 32

    def write(self, root, files=None):
        numbers = range(len(self.nodes))
        with_memory = format_list(set(numbers) - set(self.without_memory))
        tree = {
            "sys/devices/system/node/online": format_list(set(numbers)),
            "sys/devices/system/node/has_memory": with_memory,
            "proc/self/status": f"Name:\tpython\nMems_allowed_list:\t{with_memory}",
            "proc/self/numa_maps": "55d0c0000000 default file=/usr/bin/python mapped=1 N0=1",
            "proc/self/cgroup": "0::/",
        }
        for node, cores in enumerate(self.nodes):
            folder = f"sys/devices/system/node/node{node}"
            tree[f"{folder}/cpulist"] = format_list({cpu for core in cores for cpu in core})
            tree[f"{folder}/distance"] = " ".join(str(self.distance(node, other)) for other in numbers)
            for core in cores:
                for cpu in core:
                    tree[f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"] = format_list(set(core))
        for name, text in (tree | self.files | (files or {})).items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(f"{text}\n")
        return root

    def topology(self, root, cpus=None, files=None):
        return read_topology(self.write(root, files), cpus or self.cpus)


def in_blocks(num_nodes, node_cores, siblings="apart"):
    """A core's second CPU is numbered after all the first ones, or next to its own first, or there is none."""
    total = num_nodes * node_cores
    cores = {
        "apart": [(core, core + total) for core in range(total)],
        "adjacent": [(2 * core, 2 * core + 1) for core in range(total)],
        "none": [(core,) for core in range(total)],
    }[siblings]
    return [cores[first : first + node_cores] for first in range(0, total, node_cores)]


# Two sockets of 56 cores, each cut in four by sub-NUMA clustering.
XEON_8480_SNC4 = Machine(in_blocks(8, 14), nodes_per_socket=4)
# Two sockets of 32 cores, whose firmware numbers CPUs by socket in turn.
XEON_8358_ALTERNATING = Machine([[(core, core + 64) for core in range(node, 64, 2)] for node in range(2)])
# Two sockets of 32 cores, each with a node of HBM that has no CPU.
XEON_MAX_9462_FLAT = Machine([*in_blocks(2, 32), [], []])
EPYC_9654_NPS1 = Machine(in_blocks(1, 96))
TWO_EPYC_7763_NPS4 = Machine(in_blocks(8, 16), nodes_per_socket=4)
# A virtual machine over two sockets.
CLOUD_ADJACENT_SIBLINGS = Machine(in_blocks(2, 24, "adjacent"))
GRAVITON3 = Machine(
    in_blocks(1, 64, "none"), files={f"sys/devices/system/cpu/cpu{cpu}/cpu_capacity": 1024 for cpu in range(64)}
)
TWO_GRAVITON4 = Machine(in_blocks(2, 96, "none"))
# 8 performance cores with two CPUs each, and 16 efficiency cores.
CORE_I9_13900K = Machine(
    [[*in_blocks(1, 8, "adjacent")[0], *((cpu,) for cpu in range(16, 32))]],
    files={"sys/devices/cpu_atom/cpus": "16-31"},
)
# Two sockets at NPS2, with memory fitted to only one half of each.
TWO_EPYC_7313_HALF_FILLED = Machine(in_blocks(4, 8), nodes_per_socket=2, without_memory=(1, 2))
RYZEN_7700 = Machine(in_blocks(1, 8))
