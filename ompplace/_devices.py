"""A PCI device, as a value. Stored pickles name this module."""

from __future__ import annotations

from ompplace._cpuset import CpuSet
from ompplace._record import Record


class Device(Record):
    """A PCI device. `names` are its interfaces or its `gpu:N`; `cpus` is empty if the firmware is silent."""

    address: str
    names: tuple[str, ...]
    cpus: CpuSet
    node: int | None
