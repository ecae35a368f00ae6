"""What only the running process can tell about its machine: its mask, its policy, or the lack of sysfs."""

import os

from ompplace import _protocol as protocol
from ompplace._cpuset import CpuSet
from ompplace._errors import TopologyError
from ompplace._linux import forbidden_calls, get_memory_policy
from ompplace._machine.cgroup import read_quota
from ompplace._machine.sysfs import read_tree
from ompplace._mask import parse_mask
from ompplace._text import brief
from ompplace._topology import Node, Topology
from ompplace._tree import Folder, Tree

_forbidden: tuple[str, ...] | None = None  # Asking takes two forks where there is a filter.


def read_this_machine() -> Topology:
    global _forbidden
    _forbidden = forbidden_calls() if _forbidden is None else _forbidden
    return read_host(Folder("/"))._replace(
        device_source="/", is_this_machine=True, forbidden_calls=_forbidden
    )


def read_host(tree: Tree) -> Topology:
    mask = CpuSet(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
    try:
        topology = read_tree(tree, mask, os.uname().machine.startswith("ppc64")) if mask else None
    except TopologyError as error:
        return _from_counts(tree, mask, f"by this system's sysfs {error}")
    if topology is None or mask is None:
        return _from_counts(tree, mask, "this system has no sysfs")
    # The second look is for a CPU that has just gone offline.
    if (unknown := mask - topology.online) and not unknown.isdisjoint(CpuSet(os.sched_getaffinity(0))):
        return _from_counts(tree, mask, f"this system's sysfs lacks the allowed CPUs {brief(unknown)}")
    try:
        topology = topology._replace(has_memory_policy=get_memory_policy()[0] != 0)
    except OSError:
        pass  # No NUMA in this kernel, or a seccomp filter: setting a policy will say so.
    return topology if topology.allowed == topology.online else _undo_pinning(topology, tree)


def _from_counts(tree: Tree, mask: CpuSet | None, cause: str) -> Topology:
    """A flat machine from psutil's counts. Which CPUs are siblings is a guess, so nothing is pinned."""
    import psutil

    try:
        logical, physical = psutil.cpu_count() or 1, psutil.cpu_count(logical=False)
        memory = psutil.virtual_memory().total
    except OSError:
        logical, physical, memory = os.cpu_count() or 1, None, None
    online = CpuSet(range(logical)) | (mask or CpuSet())
    cpus, count = list(online), min(physical or len(online), len(online))
    edges = [core * len(cpus) // count for core in range(count + 1)]
    quota = read_quota(tree, [])
    return Topology(
        online=online,
        allowed=mask or online,
        cores=tuple(CpuSet(cpus[edges[core] : edges[core + 1]]) for core in range(count)),
        packages=(online,),
        nodes=(Node(id=0, cpus=online, memory=memory, distances=(10,)),),
        quota=quota.cpus if quota else None,
        can_pin=False,
        warnings=(f"{cause}, so nothing is pinned: only thread counts are set",),
    )


def _undo_pinning(topology: Topology, tree: Tree) -> Topology:
    """If an OpenMP runtime narrowed this thread to its first place, get the set from before, or warn."""
    allowed = topology.allowed
    if protocol.role_in(os.environ):
        try:
            planned = parse_mask(os.environ.get(protocol.CPUS, "")) & topology.online
        except ValueError:
            planned = CpuSet()
        is_strict = protocol.launch_in(os.environ).get(protocol.BIND_FIELD) == "strict"
        if planned == allowed or (is_strict and list(allowed) == list(planned)[:1]):
            return topology._replace(allowed=planned)
    bound = [name for name in protocol.BINDING_VARIABLES if name in os.environ]
    one_core = any(allowed <= core for core in topology.cores)
    if not bound and not one_core:
        return topology
    culprit = None
    for path in _loaded_runtimes(tree):
        # Asking libomp starts it, and it then pins the caller: harmless only if that has happened.
        if protocol.family_of(path) == protocol.GNU or (bound and one_core):
            places, processors = _ask_runtime(path)
            if places and places[0] == allowed:
                union = CpuSet().union(*places)
                if len(union) == processors > len(allowed):
                    return topology._replace(allowed=union & topology.online)
                if processors > len(allowed):
                    culprit = f"{os.path.basename(path)} has pinned this process to CPU {allowed}, and its "
                    culprit += f"places name only {len(union)} of the {processors} CPUs that it had before"
    if (
        culprit is None
        and one_core
        and bound
        and os.environ.get(protocol.OMP_PROC_BIND, "").lower() != "false"
    ):
        culprit = f"only CPU {allowed} is allowed and {bound[0]} is set, so an OpenMP runtime in a parent "
        culprit += "process may have pinned it; the earlier set cannot be told from a taskset"
    if culprit is None:
        return topology
    advice = f"; unset {' and '.join(bound) or 'the binding variables'} for ompplace to use them all"
    return topology._warned(culprit + advice)


def _loaded_runtimes(tree: Tree) -> list[str]:
    lines = tree.text("proc/self/maps").splitlines()
    paths = {"/" + line.partition(" /")[2] for line in lines if "omp" in line}
    return sorted(filter(protocol.family_of, paths))


def _ask_runtime(path: str) -> tuple[list[CpuSet], int]:
    """A loaded runtime's places, and how many CPUs it found at its start."""
    import ctypes

    try:
        runtime = ctypes.CDLL(path, os.RTLD_NOLOAD)
        places = []
        for place in range(runtime.omp_get_num_places()):
            cpus = (ctypes.c_int * runtime.omp_get_place_num_procs(place))()
            runtime.omp_get_place_proc_ids(place, cpus)
            places.append(CpuSet(cpus))
        return places, runtime.omp_get_num_procs()
    except (OSError, AttributeError):
        return [], 0  # Deleted since, or older than OpenMP 4.5.
