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
    """A PCI device. `names` are its interfaces or its `gpu:N`; `cpus` is empty if the firmware is silent."""

    address: str
    names: tuple[str, ...]
    cpus: CpuSet
    node: int | None
    gpus: tuple[Gpu, ...] = ()  # A partitioned card has several. Pickles from 3046706 have none.

    _incidental = ("gpus",)
