"""Which CPUs are near a device that the user named."""

from __future__ import annotations

from ompplace._errors import PlanError
from ompplace._text import counted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from ompplace._cpuset import CpuSet
    from ompplace._devices import Device
    from ompplace._planning.draft import Draft
    from ompplace._topology import Node, Topology


def device_zones(draft: Draft, names: Sequence[str]) -> list[CpuSet]:
    """Each worker's zone: the whole cores near its device."""
    workers = draft.options.workers or len(names)
    if len(names) not in (1, workers):
        raise PlanError(f"--near lists {len(names)} devices for {counted(workers, 'worker')}; list one each")
    devices = draft.topology.devices
    zones = [draft.table.whole(_cpus_near(draft, _find_device(devices, name), name)) for name in names]
    return zones * (workers // len(names))


def node_of(topology: Topology, device: Device) -> Node | None:
    nodes, local = topology.nodes, device.cpus & topology.online
    node = nodes[0] if len(nodes) == 1 else next((n for n in nodes if n.id == device.node), None)
    return node or next((n for n in nodes if local and local <= n.cpus), None)


def local_cpus(topology: Topology, device: Device) -> CpuSet | None:
    """None if the firmware does not say."""
    local, node = device.cpus & topology.online, node_of(topology, device)
    return local if local and local != topology.online else node.cpus if node else None


def _cpus_near(draft: Draft, device: Device, name: str) -> CpuSet:
    nodes, node = draft.topology.nodes, node_of(draft.topology, device)
    local = local_cpus(draft.topology, device)
    if name == device.address and device.names:
        name += f" ({device.names[0]})"
    if local is None:
        local = draft.pool
        if sum(bool(other.cpus) for other in nodes) > 1:
            draft.warnings.append(f"--near: the firmware does not say where {name} is attached")
    if local.isdisjoint(draft.pool):
        usable = [at for at, other in enumerate(nodes) if not other.cpus.isdisjoint(draft.pool)]
        nearest = min(usable, key=node.distances.__getitem__) if node and usable else None
        local = draft.pool if nearest is None else nodes[nearest].cpus
        draft.warnings.append(f"--near: no usable CPU is local to {name}; the nearest others are used")
    return local


def _find_device(devices: Sequence[Device], name: str) -> Device:
    """Look up an interface, `gpu:N`, or a PCI address as lspci or nvidia-smi prints it."""
    address = name.lower()
    if address.count(":") in (1, 2):
        domain, _, rest = address.partition(":") if address.count(":") == 2 else ("", "", address)
        address = f"{domain.lstrip('0').zfill(4)}:{rest}"
    for device in devices:
        if name in device.names or address == device.address or name.lower() in device.names:
            return device
    known = [known for device in devices for known in device.names]
    if devices:
        known.append(f"a PCI address such as {devices[-1].address}")
        raise PlanError(f"--near: there is no device {name!r}; use {', '.join(known)}")
    raise PlanError(f"--near: there is no device {name!r}; this machine shows no PCI devices")
