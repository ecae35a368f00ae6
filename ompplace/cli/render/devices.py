"""The GPUs and network adapters, for `show`."""

from ompplace._devices import Device
from ompplace._planning.nearness import node_of
from ompplace._planning.visibility import Visible
from ompplace._render.cpu_map import Labels
from ompplace._topology import Topology


def _numbers(device: Device, visible: Visible) -> list[int]:
    return [number for number, each in enumerate(visible.devices) if each == device]


def device_labels(topology: Topology, visible: Visible) -> Labels:
    """GPUs come first. Where the program counts them in another way than the host, both names are there."""
    labels: Labels = {}
    for device in sorted(topology.devices, key=lambda device: device not in visible.host):
        node, names = node_of(topology, device), list(device.names)
        if device in visible.host and visible.devices != visible.host:
            numbers = ",".join(map(str, _numbers(device, visible)))
            names[0] += f" (cuda:{numbers})" if numbers else " (hidden)"
        if names:
            labels.setdefault(node.id if node else None, []).extend(names)
    return labels


def devices_json(topology: Topology, visible: Visible) -> list[dict[str, object]]:
    return [
        {
            "address": device.address,
            "names": list(device.names),
            "node": node.id if (node := node_of(topology, device)) else None,
            "cpus": str(device.cpus),
            "cuda": _numbers(device, visible),
        }
        for device in topology.devices
        if device.names
    ]
