"""Which CPUs and node each PCI device, network interface and GPU is attached to."""

from __future__ import annotations

from ompplace._cpuset import CpuSet
from ompplace._devices import AMD, HABANA, INTEL, NVIDIA, Device
from ompplace._machine.gpus import NVIDIA_FOLDER, read_gpus
from ompplace._sysfs import Reader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ompplace._tree import Tree

PCI = "sys/bus/pci/devices"
NET = "sys/class/net"
# The first that is present owns the gpu:N names, which keeps
# management consoles and integrated graphics out of the count.
_GPU_VENDORS = (NVIDIA, AMD, HABANA, INTEL)
_GPU_CLASSES = ("0x03", "0x12")  # display controllers and accelerators


def _visible(tree: Tree, folder: str) -> list[str]:
    """macOS adds a dot-file beside each file that it packs."""
    return [name for name in tree.names(folder) or () if not name.startswith(".")]


def _gpus(tree: Tree, addresses: list[str]) -> tuple[list[str], str]:
    """Their addresses, and their vendor."""
    driven = {name.lower() for name in tree.names(NVIDIA_FOLDER) or ()}
    if not driven.isdisjoint(addresses):
        return [address for address in addresses if address in driven], NVIDIA
    by_vendor: dict[str, list[str]] = {}
    for address in addresses:
        if tree.text(f"{PCI}/{address}/class").startswith(_GPU_CLASSES):
            by_vendor.setdefault(tree.text(f"{PCI}/{address}/vendor"), []).append(address)
    return next(((by_vendor[vendor], vendor) for vendor in _GPU_VENDORS if vendor in by_vendor), ([], ""))


def read_devices(tree: Tree) -> tuple[Device, ...]:
    reader = Reader(tree)
    addresses = sorted(_visible(tree, PCI), key=lambda address: (len(address), address))
    names: dict[str, list[str]] = {address: [] for address in addresses}
    gpus = read_gpus(tree, *_gpus(tree, addresses))
    for number, address in enumerate(gpus):
        names[address].append(f"gpu:{number}")
    for interface in sorted(_visible(tree, NET)):
        # The nearest PCI ancestor: virtio and USB put devices of their own in between.
        target = tree.link(f"{NET}/{interface}") or tree.link(f"{NET}/{interface}/device") or ""
        parents = [step for step in target.split("/") if step in names]
        if parents:
            names[parents[-1]].append(interface)
    devices = []
    for address in addresses:
        node = tree.text(f"{PCI}/{address}/numa_node")
        cpus = reader.mask(f"{PCI}/{address}/local_cpulist", f"{PCI}/{address}/local_cpus")
        devices.append(
            Device(
                address=address,
                names=tuple(names[address]),
                cpus=cpus or CpuSet(),
                node=int(node) if node.isdecimal() and len(node) < 6 else None,
                gpus=gpus.get(address, ()),
            )
        )
    return tuple(devices)
