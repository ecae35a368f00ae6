"""Which CPUs are near a device that the user named."""

from __future__ import annotations

from ompplace._errors import PlanError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from ompplace._devices import Device


def find_device(devices: Sequence[Device], name: str) -> Device:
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
