"""What the drivers' own files say of each GPU: its number, its UUID, and whether this process may open it."""

import os

from ompplace._devices import AMD, NVIDIA, Device, Gpu
from ompplace._tree import Folder, Tree

NVIDIA_FOLDER = "proc/driver/nvidia/gpus"
_KFD_FOLDERS = ("sys/class/kfd/kfd/topology/nodes", "sys/devices/virtual/kfd/kfd/topology/nodes")


def read_gpus(tree: Tree, addresses: list[str], vendor: str) -> dict[str, tuple[Gpu, ...]]:
    """For each of these cards. Without the driver's files, all are granted, in this order."""
    if vendor == AMD and (folder := next(filter(tree.names, _KFD_FOLDERS), None)):
        return _amd(tree, folder, addresses)
    if vendor == NVIDIA:
        return _nvidia(tree, addresses)
    return {address: (Gpu(vendor=vendor, order=order),) for order, address in enumerate(addresses)}


def _may_open(tree: Tree, path: str) -> bool:
    """The kernel's check of access includes the device cgroup. Really opening it could wake the GPU."""
    if isinstance(tree, Folder):
        return os.access(os.path.join(tree.root, path), os.R_OK)
    folder, _, name = path.rpartition("/")
    return name in (tree.names(folder) or ())


def _fields(text: str, separator: str) -> dict[str, str]:
    pairs = (line.partition(separator) for line in text.splitlines())
    return {name.strip(): value.strip() for name, _, value in pairs}


def _nvidia(tree: Tree, addresses: list[str]) -> dict[str, tuple[Gpu, ...]]:
    folders = {name.lower(): name for name in tree.names(NVIDIA_FOLDER) or ()}
    # On some hosts the first program to use a GPU makes the device files.
    has_files = any(name.startswith("nvidia") for name in tree.names("dev") or ())
    gpus: dict[str, tuple[Gpu, ...]] = {}
    for order, address in enumerate(addresses):
        facts = _fields(tree.text(f"{NVIDIA_FOLDER}/{folders.get(address, address)}/information"), ":")
        minor = facts.get("Device Minor", "")
        is_denied = has_files and minor.isdecimal() and not _may_open(tree, f"dev/nvidia{minor}")
        gpu = Gpu(
            vendor=NVIDIA,
            order=order,
            is_granted=not is_denied and facts.get("GPU Excluded") != "Yes",
            uuid=facts.get("GPU UUID", "").partition("?")[0].removesuffix("GPU-"),  # "?" until it is woken
            model=facts.get("Model", ""),
        )
        gpus[address] = (gpu,)
    return gpus


def _amd(tree: Tree, folder: str, addresses: list[str]) -> dict[str, tuple[Gpu, ...]]:
    """ROCm counts the driver's nodes. A node that the device cgroup denies cannot even be read."""
    has_files = bool(tree.names("dev/dri"))
    found: dict[str, list[Gpu]] = {address: [] for address in addresses}
    for node in sorted(int(name) for name in tree.names(folder) or () if name.isdecimal()):
        fields = _fields(tree.text(f"{folder}/{node}/properties"), " ")
        facts = {name: int(text) for name, text in fields.items() if text.isdecimal() and len(text) < 21}
        location = facts.get("location_id", 0)
        slot = f"{facts.get('domain', 0):04x}:{location >> 8:02x}:{location >> 3 & 31:02x}"
        # A partition's number takes the place of the PCI function.
        address = next((each for each in (f"{slot}.{location & 7}", f"{slot}.0") if each in found), None)
        if address and facts.get("simd_count", 1):
            is_granted = not has_files or _may_open(tree, f"dev/dri/renderD{facts.get('drm_render_minor')}")
            uuid = f"GPU-{facts['unique_id']:016x}" if facts.get("unique_id") else ""
            found[address].append(Gpu(vendor=AMD, order=node, is_granted=is_granted, uuid=uuid))
    denied = Gpu(vendor=AMD, order=0, is_granted=False)
    return {address: tuple(gpus) or (denied,) for address, gpus in found.items()}


def driver_files(devices: tuple[Device, ...]) -> dict[str, str]:
    """Files from which `read_gpus` gets these GPUs again, without their UUIDs."""
    files = {}
    for device in devices:
        for gpu in device.gpus:
            if gpu.vendor == NVIDIA:
                files[f"{NVIDIA_FOLDER}/{device.address}/information"] = (
                    f"Model: {gpu.model}\nDevice Minor: {gpu.order}"
                )
                files[f"dev/nvidia{gpu.order if gpu.is_granted else 'ctl'}"] = ""
            elif gpu.vendor == AMD and gpu.is_granted:
                domain, bus, slot, function = (
                    int(n, 16) for n in device.address.replace(".", ":").split(":")
                )
                files[f"{_KFD_FOLDERS[0]}/{gpu.order}/properties"] = (
                    f"domain {domain}\nlocation_id {bus << 8 | slot << 3 | function}"
                )
            elif gpu.vendor == AMD:
                files.setdefault(f"{_KFD_FOLDERS[0]}/0/properties", "simd_count 0")
    return files
