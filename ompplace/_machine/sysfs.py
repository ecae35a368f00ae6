"""Builds a Topology from sysfs and procfs, live or replayed."""

from ompplace._cpuset import CpuSet
from ompplace._errors import TopologyError
from ompplace._machine.cgroup import find_cgroup, read_quota
from ompplace._mask import parse_mask
from ompplace._sysfs import Reader
from ompplace._text import brief
from ompplace._topology import Node, Topology
from ompplace._tree import Tree

CPU = "sys/devices/system/cpu"


def read_tree(tree: Tree, allowed: CpuSet | None, power: bool | None) -> Topology | None:
    """Read one consistent picture, or None if there are no CPUs. What is None comes from `proc/`."""
    for _ in range(4):
        reader = Reader(tree)
        online = reader.online()
        if not online:
            return None
        topology = _read_once(reader, tree, online, allowed, power)
        if Reader(tree).online() == online:
            return topology
    return topology._warned("CPUs kept going on or offline during the read")


def _read_once(
    reader: Reader, tree: Tree, online: CpuSet, allowed: CpuSet | None, power: bool | None
) -> Topology:
    warnings = reader.warnings
    allowed, allowed_nodes = _read_limits(reader, tree, allowed)
    if allowed is not None:
        online = _really_online(tree, online, allowed)
    cores, unknown = reader.groups("core", online)
    if cores and unknown:
        gone = CpuSet(cpu for cpu in unknown if _is_gone(tree, cpu))
        if gone:
            warnings.append(f"CPUs {brief(gone)} are listed as online but are gone; they are left out")
            online, unknown = online - gone, unknown - gone
        if unknown:
            warnings.append(f"the siblings of CPUs {brief(unknown)} are unknown; each is taken as a core")
    all_cores = _by_lowest(cores + [CpuSet([cpu]) for cpu in unknown])
    packages, unknown = reader.groups("package", online)
    if packages and unknown:
        warnings.append(f"the package of CPUs {brief(unknown)} is unknown; they are taken as one")
    all_packages = _by_lowest([*packages, unknown] if unknown else packages)
    if allowed is not None and allowed.isdisjoint(online):
        raise TopologyError(f"none of the allowed CPUs ({brief(allowed)}) is online ({brief(online)})")
    quota = read_quota(tree, reader.damaged)
    topology = Topology(
        online=online,
        allowed=online if allowed is None else allowed & online,
        cores=all_cores,
        packages=all_packages,
        books=_by_lowest(reader.groups("book", online)[0]),
        l3=_by_lowest(reader.l3_groups(online, all_packages)),
        nodes=_read_nodes(reader, tree, online),
        efficiency=_read_efficiency(reader, all_cores, len(all_packages)) & online,
        isolated=(reader.mask(f"{CPU}/isolated") or CpuSet()) & online,
        quota=quota.cpus if quota else None,
        allowed_nodes=allowed_nodes,
        default_smt=4 if (_is_power(tree) if power is None else power) else 1,
    )
    del warnings[5:]
    if reader.damaged:
        damaged = list(dict.fromkeys(reader.damaged))
        others = f" and {len(damaged) - 1} more files are" if damaged[1:] else " is"
        warnings.append(f"/{damaged[0]}{others} damaged or unreadable; the machine was read without")
    return topology._replace(warnings=tuple(warnings))


def _by_lowest(groups: list[CpuSet]) -> tuple[CpuSet, ...]:
    return tuple(sorted(groups, key=CpuSet._lowest))


def _is_gone(tree: Tree, cpu: int) -> bool:
    return tree.names(f"{CPU}/cpu{cpu}") is None or tree.text(f"{CPU}/cpu{cpu}/online") == "0"


def _really_online(tree: Tree, listed: CpuSet, allowed: CpuSet) -> CpuSet:
    """lxcfs lists as many CPUs as the container may use, from 0, while masks keep the host's numbers."""
    if allowed <= listed or listed != CpuSet(range(len(listed))):
        return listed

    def works(cpu: int) -> bool:
        return not _is_gone(tree, cpu) and tree.names(f"{CPU}/cpu{cpu}/topology") is not None

    names = (name.removeprefix("cpu") for name in tree.names(CPU) or ())
    present = CpuSet(int(name) for name in names if name.isdecimal() and len(name) < 6 and int(name) < 65536)
    return (
        CpuSet(cpu for cpu in present if works(cpu))
        if any(map(works, (allowed & present) - listed))
        else listed
    )


def _is_power(tree: Tree) -> bool:
    cpuinfo = tree.text("proc/cpuinfo")[:4096].lower()
    return any(line.startswith("cpu") and ": power" in line for line in cpuinfo.splitlines())


def _read_limits(reader: Reader, tree: Tree, allowed: CpuSet | None) -> tuple[CpuSet | None, CpuSet | None]:
    """The allowed CPUs and memory nodes."""
    limits = {}
    for line in tree.text("proc/self/status").splitlines():
        name, _, value = line.partition(":")
        if name in ("Cpus_allowed", "Cpus_allowed_list", "Mems_allowed_list"):
            try:
                limits[name[:4]] = parse_mask(value, hex=name == "Cpus_allowed")
            except ValueError:
                reader.damaged.append("proc/self/status")
    if allowed is None:
        allowed = limits.get("Cpus")
    if allowed is None:
        for folder in find_cgroup(tree, "cpuset"):
            for name in ("cpuset.cpus.effective", "cpuset.effective_cpus", "cpuset.cpus", "cpus"):
                allowed = allowed or reader.mask(f"{folder}/{name}") or None
    return allowed, limits.get("Mems") or None


def _read_nodes(reader: Reader, tree: Tree, online: CpuSet) -> tuple[Node, ...]:
    listed = reader.nodes()
    if not listed:
        words = tree.text("proc/meminfo").partition("MemTotal:")[2].split(None, 2)
        known = words[1:2] == ["kB"] and words[0].isdecimal() and len(words[0]) < 16
        return (Node(id=0, cpus=online, memory=int(words[0]) * 1024 if known else None, distances=(10,)),)
    nodes, rest, overlap, guessed = [], online, False, False
    for position, (number, cpus, memory, row) in enumerate(listed):
        overlap |= not cpus & online <= rest
        if len(row) != len(listed):
            guessed |= bool(row) and len(listed) > 1
            row = [10 if other == position else 20 for other in range(len(listed))]
        nodes.append(Node(id=number, cpus=cpus & rest, memory=memory, distances=tuple(row)))
        rest -= cpus
    if overlap:
        reader.warnings.append("the NUMA nodes overlap; each CPU is counted in the first node that lists it")
    if rest:
        reader.warnings.append(
            f"CPUs {brief(rest)} are in no NUMA node; they are planned as one of their own"
        )
    if guessed:
        reader.warnings.append("the NUMA distances do not match the nodes; they are taken as equal")
    return tuple(nodes)


def _read_efficiency(reader: Reader, cores: tuple[CpuSet, ...], packages: int) -> CpuSet:
    atoms = reader.mask("sys/devices/cpu_atom/cpus")
    if atoms is not None and reader.mask("sys/devices/cpu_core/cpus"):
        return atoms | (reader.mask("sys/devices/cpu_lowpower/cpus") or CpuSet())
    speeds = reader.values("cpu_capacity", cores)
    # x86 reports equal capacities on hybrid parts too, but none of those has several packages.
    if speeds is None or (min(speeds) == max(speeds) and packages == 1):
        speeds = reader.values("cpufreq/base_frequency", cores)
    if speeds is None:
        return CpuSet()
    # Cores of one kind differ by a few percent (718 and 731; 997 and 1024), so cut at the widest gap.
    steps = sorted(set(speeds))
    gap, slow = max(((steps[at + 1] / steps[at], steps[at]) for at in range(len(steps) - 1)), default=(1, 0))
    if gap < 1.1:
        return CpuSet()
    return CpuSet().union(*(core for core, speed in zip(cores, speeds, strict=True) if speed <= slow))
