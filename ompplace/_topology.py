"""The facts about a machine, as an immutable value."""

from __future__ import annotations

from ompplace._cpuset import CpuSet
from ompplace._record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    import os
    from typing import Any

    import numpy
    from numpy.typing import NDArray

    from ompplace._devices import Device


class Node(Record):
    """A NUMA node, from `Topology.nodes`, with the kernel's `id` and its online `cpus`.

    `memory` is in bytes, or None if unknown. `distances` are to each node, in the order of `Topology.nodes`.

    >>> memory = {node.id: node.memory for node in Topology.read().nodes}
    """

    id: int
    cpus: CpuSet
    memory: int | None
    distances: tuple[int, ...]


class Topology(Record):
    """A machine and this process's limits on it, as an immutable value. Get one from `Topology.read`.

    Attributes:
        online, allowed: The CPUs that are online, and those that this process may use.
        cores, l3, packages, books: The CPUs of each core, L3 cache, socket and s390 book.
        nodes: Each NUMA Node.
        efficiency, isolated: The CPUs of slow cores, and those set aside by `isolcpus`.
        quota: How many CPUs' worth of time the cgroup allows, or None.
        allowed_nodes: The nodes whose memory may be used, or None for all.
        can_pin: False without Linux's sysfs, where only thread counts can be set.
        is_this_machine: False if it comes from a folder, a capture or a pickle.
        warnings: What was damaged, or had to be guessed.

    >>> topology = Topology.read()
    >>> sum(map(len, topology.cores)) == len(topology.online)
    True
    """

    online: CpuSet
    allowed: CpuSet
    cores: tuple[CpuSet, ...]
    packages: tuple[CpuSet, ...]
    nodes: tuple[Node, ...]
    l3: tuple[CpuSet, ...] = ()
    books: tuple[CpuSet, ...] = ()
    efficiency: CpuSet = CpuSet()
    isolated: CpuSet = CpuSet()
    quota: float | None = None
    allowed_nodes: CpuSet | None = None  # where memory may come from; None for anywhere
    has_memory_policy: bool = False
    default_smt: int = 1
    can_pin: bool = True
    warnings: tuple[str, ...] = ()
    is_this_machine: bool = False  # read from the running system, and not from a capture or a pickle
    # The devices, or a folder to read them from on demand: a server has hundreds, and few plans need them.
    device_source: str | tuple[Device, ...] = ()

    quota_source: str = ""  # the scheduler's variable, if `quota` is its grant and not a cgroup's
    forbidden_calls: tuple[str, ...] = ()  # "sched_setaffinity" or "set_mempolicy", by a seccomp filter

    _incidental = ("is_this_machine", "device_source", "quota_source", "forbidden_calls")

    @staticmethod
    def read(root: str | os.PathLike[str] | None = None) -> Topology:
        """Read this machine, or the one in `root`: a capture, or a folder or tar archive that holds `sys/`.

        Raises TopologyError if `root` describes no machine.
        """
        if root is None:
            from ompplace._machine.host import read_this_machine

            return read_this_machine()
        from ompplace._machine.stored import open_tree, replay

        return replay(open_tree(root), root)

    @property
    def devices(self) -> tuple[Device, ...]:
        """Each PCI Device."""
        if isinstance(self.device_source, str):
            from ompplace._machine.devices import read_devices
            from ompplace._tree import Folder

            return read_devices(Folder(self.device_source))
        return self.device_source

    def _cores_in(self, cpus: CpuSet) -> list[CpuSet]:
        """The part of each core that is among these CPUs."""
        return [core & cpus for core in self.cores if not core.isdisjoint(cpus)]

    def _warned(self, *messages: str) -> Topology:
        return self._replace(warnings=(*self.warnings, *messages))

    def __copy__(self) -> Topology:
        return self

    def __deepcopy__(self, memo: object) -> Topology:
        return self

    def __getstate__(self) -> dict[str, Any]:
        """A pickle may be opened anywhere, so it holds the devices themselves and claims no machine."""
        stored = {"is_this_machine": False, "device_source": self.devices, "forbidden_calls": ()}
        return {**self.__dict__, **stored}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Some pickles from 0.1.0 have `_devices`, and `_live`, which no longer holds for a stored value.
        fields = {name: value for name, value in state.items() if name not in ("_devices", "_live")}
        self.__dict__.update({"device_source": state.get("_devices", ()), **fields})

    def distance_matrix(self) -> NDArray[numpy.int32]:
        """The NUMA distances, with rows and columns in the order of `nodes`."""
        import numpy

        return numpy.array([node.distances for node in self.nodes], dtype=numpy.int32)

    def cpu_table(self) -> NDArray[numpy.void]:
        """A structured array with a row per online CPU.

        `core`, `package`, `l3` and `book` are positions in the tuples of those names, `node` is a node
        id, and -1 means none. `allowed`, `isolated` and `efficiency` are booleans.
        """
        import numpy

        groups = {
            "core": enumerate(self.cores),
            "package": enumerate(self.packages),
            "l3": enumerate(self.l3),
            "book": enumerate(self.books),
            "node": ((node.id, node.cpus) for node in self.nodes),
        }
        flags = {"allowed": self.allowed, "isolated": self.isolated, "efficiency": self.efficiency}
        columns = [(name, "i4") for name in ("cpu", *groups)] + [(name, "?") for name in flags]
        table = numpy.zeros(max(self.online) + 1, dtype=columns)
        table["cpu"] = numpy.arange(len(table))
        for name, members in groups.items():
            table[name] = -1
            for number, cpus in members:
                table[name][list(cpus)] = number
        for name, cpus in flags.items():
            table[name][list(cpus)] = True
        return table[list(self.online)]

    def to_json(self) -> dict[str, Any]:
        """As the machine in `ompplace show --json`."""
        return {
            "online": str(self.online),
            "allowed": str(self.allowed),
            "quota": self.quota,
            "cores": [str(core) for core in self.cores],
            "packages": [str(package) for package in self.packages],
            "l3": [str(group) for group in self.l3],
            "books": [str(book) for book in self.books],
            "efficiency": str(self.efficiency),
            "isolated": str(self.isolated),
            "nodes": [
                {"id": node.id, "cpus": str(node.cpus), "memory": node.memory, "distances": [*node.distances]}
                for node in self.nodes
            ],
        }
