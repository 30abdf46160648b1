"""Which cores and NUMA nodes this process may use, and which of them each of an engine's threads gets."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tokenmill.errors import SettingsError
from tokenmill.settings.cpu_lists import format_list
from tokenmill.sizing.host import affinity, allowed_nodes, read_list, read_words, usable_threads

# With fewer cores on one node, the kernel's scheduler has little to get wrong.
_MIN_CORES = 16


@dataclass(frozen=True)
class Core:
    cpus: frozenset[int]
    """Its hardware threads, within the affinity mask."""
    node: int
    """The nearest NUMA node whose memory we may use."""


@dataclass(frozen=True)
class Topology:
    cores: list[Core]
    """Within the affinity mask, node by node."""
    has_remote_memory: bool
    """Whether the machine has memory on several nodes, even if we may use only one."""
    is_hybrid: bool
    """Whether some of the cores are of a slower kind."""
    quota: str | None
    """The cgroup's, in words, if it pays for fewer than all the cores."""


@dataclass(frozen=True)
class Binding:
    cores: Sequence[Core] = ()
    """For each thread, node by node. Empty if threads are not pinned."""
    places_weights: bool = False
    is_required: bool = False
    """Whether the user named the CPUs, so that a failure to pin is an error."""
    why_not: str = ""
    """Empty on a small machine, where there is nothing to say."""

    @property
    def nodes(self) -> list[int]:
        return sorted({core.node for core in self.cores})

    def num_threads_on(self, node: int) -> int:
        return sum(core.node == node for core in self.cores)

    def cpus_on(self, node: int) -> set[int]:
        return {cpu for core in self.cores if core.node == node for cpu in core.cpus}

    def describe(self) -> str:
        if not self.cores:
            return self.why_not and f"threads are not pinned, as {self.why_not}"
        cpus = format_list({cpu for core in self.cores for cpu in core.cpus})
        nodes = "node" if len(self.nodes) == 1 else "nodes"
        return f"threads pinned to CPUs {cpus}, on NUMA {nodes} {format_list(set(self.nodes))}"


UNBOUND = Binding()


def read_topology(root: Path = Path("/"), cpus: set[int] | None = None) -> Topology:
    cpus = cpus or affinity()
    folder = root / "sys/devices/system/cpu"
    node_of = _nearest_memory(root)
    cores = set()
    for cpu in cpus:
        siblings = read_list(folder / f"cpu{cpu}/topology/thread_siblings_list") & cpus | {cpu}
        cores.add(Core(cpus=frozenset(siblings), node=node_of.get(min(siblings), 0)))

    # Arm gives each core's capacity, and Intel lists its efficiency cores.
    capacities = {tuple(read_words(folder / f"cpu{cpu}/cpu_capacity")) for cpu in cpus}
    efficient_cpus = read_list(root / "sys/devices/cpu_atom/cpus") & cpus
    threads = usable_threads(root, cpus)
    return Topology(
        cores=sorted(cores, key=lambda core: (core.node, min(core.cpus))),
        has_remote_memory=len(read_list(root / "sys/devices/system/node/has_memory")) > 1,
        is_hybrid=len(capacities) > 1 or 0 < len(efficient_cpus) < len(cpus),
        quota=threads.reason if threads.amount < len(cores) else None,
    )


def _nearest_memory(root: Path) -> dict[int, int]:
    """For each CPU. Its own node may have no memory, or none that we may use."""
    folder = root / "sys/devices/system/node"
    online = sorted(read_list(folder / "online"))
    usable = sorted(allowed_nodes(root))
    node_of: dict[int, int] = {}
    for node in online:
        distances = dict(zip(online, map(int, read_words(folder / f"node{node}/distance")), strict=False))
        nearest = node
        if usable and node not in usable:
            _, nearest = min((distances.get(other, 0), other) for other in usable)
        node_of |= dict.fromkeys(read_list(folder / f"node{node}/cpulist"), nearest)
    return node_of


def automatic_binding(topology: Topology, threads: int, local_rank: int = 0, num_local_ranks: int = 1) -> Binding:
    """Pins only an engine that fills its affinity mask, one thread to a core.

    Such an engine has no choice of cores, so any number of them load all cores alike. One with fewer threads cannot
    know which cores others have taken, and the kernel does.
    """
    cores = topology.cores
    if len(cores) < _MIN_CORES and len({core.node for core in cores}) == 1:
        return UNBOUND
    if topology.quota:
        return Binding(why_not=f"{topology.quota}, so others may be using any of the {len(cores)} cores")
    if topology.is_hybrid:
        return Binding(why_not="the cores are of different speeds")
    if threads != len(cores) // num_local_ranks:
        return Binding(why_not=f"there are {threads * num_local_ranks} threads for {len(cores)} cores")
    first = local_rank * len(cores) // num_local_ranks
    return Binding(cores=cores[first : first + threads], places_weights=topology.has_remote_memory)


def named_binding(topology: Topology, cpus: Sequence[int]) -> Binding:
    """One thread on each of the CPUs."""
    node_of = {cpu: core.node for core in topology.cores for cpu in core.cpus}
    outside = set(cpus) - node_of.keys()
    if outside:
        raise SettingsError(
            f"--cpu-threads-bind names CPUs {format_list(outside)}, "
            f"but the affinity mask allows only {format_list(set(node_of))}."
        )
    cores = [Core(cpus=frozenset([cpu]), node=node_of[cpu]) for cpu in sorted(cpus, key=node_of.__getitem__)]
    return Binding(cores=cores, places_weights=topology.has_remote_memory, is_required=True)
