"""PCI devices and GPUs, as values. Stored pickles name this module."""

from ompplace._cpuset import CpuSet
from ompplace._record import Record

NVIDIA, AMD, HABANA, INTEL = "0x10de", "0x1002", "0x1da3", "0x8086"


class Gpu(Record):
    """A GPU as its driver offers it. Its runtime counts the granted ones by `order`."""

    vendor: str
    order: int
    is_granted: bool = True
    uuid: str = ""
    model: str = ""


class Device(Record):
    """A PCI device at `address`, from `Topology.devices`.

    `names` are its network interfaces or its `gpu:N`. `cpus` and the id of its `node` say what it is near,
    and are empty and None if the firmware does not say.

    >>> near = {name: device.cpus for device in Topology.read().devices for name in device.names}
    """

    address: str
    names: tuple[str, ...]
    cpus: CpuSet
    node: int | None
    gpus: tuple[Gpu, ...] = ()  # A partitioned card has several. Some pickles from 0.1.0 have none.

    _incidental = ("gpus",)
