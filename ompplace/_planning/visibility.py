"""Counts the GPUs as a program will: the granted ones, narrowed and ordered by its runtime's variables."""

from __future__ import annotations

from ompplace._devices import AMD, HABANA, INTEL, NVIDIA, Device, Gpu
from ompplace._record import Record
from ompplace._text import unquoted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    Entry = tuple[Device, Gpu]

_CUDA = "CUDA_VISIBLE_DEVICES"
# A vendor's filters, each of which counts in what the one before has left. Each obeys one of its variables.
_FILTERS = {
    NVIDIA: [[_CUDA]],
    AMD: [["ROCR_VISIBLE_DEVICES"], ["HIP_VISIBLE_DEVICES", _CUDA]],
}
_NOT_READ = {INTEL: "ZE_AFFINITY_MASK", HABANA: "HABANA_VISIBLE_MODULES"}


class Visible(Record):
    """`devices` has the card of each `cuda:N`, and `host` that of each `gpu:N`."""

    devices: tuple[Device, ...]
    host: tuple[Device, ...]
    limits: tuple[str, ...] = ()  # what hides or reorders GPUs, in words
    last_word: str = ""  # at which a variable's list ended early
    fault: str = ""  # why it did
    warnings: tuple[str, ...] = ()

    def __str__(self) -> str:
        if not self.host:
            return "this machine shows no GPU"
        causes = " and ".join(self.limits) + (
            f", where {self.last_word!r:.50} {self.fault}" if self.fault else ""
        )
        return f"the job sees {len(self.devices)} of the host's GPUs" + (f" ({causes})" if causes else "")


def visible_gpus(devices: Sequence[Device], environ: Mapping[str, str]) -> Visible:
    host = tuple(device for device in devices if any(name.startswith("gpu:") for name in device.names))
    every = [
        (device, gpu)
        for order, device in enumerate(host)
        for gpu in device.gpus or [Gpu(vendor=NVIDIA, order=order)]
    ]
    entries = sorted((entry for entry in every if entry[1].is_granted), key=lambda entry: entry[1].order)
    limits = [f"only {len(entries)} may be opened"] if len(entries) < len(every) else []
    vendor, last_word, fault = every[0][1].vendor if every else "", "", ""
    warnings = [*_doubts(entries, vendor, environ)]
    for names in _FILTERS.get(vendor, []):
        if name := next((name for name in names if name in environ), None):
            limits.append(f"{name}={environ[name]!r:.60}")
            entries, *end = _filtered(entries, environ[name])
            last_word, fault = (last_word, fault) if fault else end
    return Visible(
        devices=tuple(device for device, _ in entries),
        host=host,
        limits=tuple(limits),
        last_word=last_word,
        fault=fault,
        warnings=tuple(warnings),
    )


def _doubts(entries: list[Entry], vendor: str, environ: Mapping[str, str]) -> list[str]:
    if environ.get(_NOT_READ.get(vendor, "")):
        return [f"{_NOT_READ[vendor]} is not read, so all GPUs count; name the job's own, as in --near gpu:1"]
    is_mixed = len({gpu.model for _, gpu in entries} - {""}) > 1
    if is_mixed and environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID" and "GPU-" not in environ.get(_CUDA, ""):
        return [
            "the GPUs are of several models, which CUDA may number in another order than ompplace; "
            "set CUDA_DEVICE_ORDER=PCI_BUS_ID"
        ]
    return []


def _filtered(entries: list[Entry], text: str) -> tuple[list[Entry], str, str]:
    """As in the runtimes, the list ends at the first word that names no GPU. Also returns that, and why."""
    chosen: list[Entry] = []
    for word in unquoted(text).split(","):
        if not (word := word.strip()):
            break
        found = _named(entries, word)
        if isinstance(found, str):
            return chosen, word, found
        if found in chosen and not word.startswith("MIG-"):
            return [] if found[1].vendor == NVIDIA else chosen, word, "is there twice"
        chosen.append(found)
    return chosen, "", ""


def _named(entries: list[Entry], word: str) -> Entry | str:
    """The GPU, or why there is none."""
    if word.isdecimal() and len(word) < 9:
        return (
            entries[int(word)]
            if int(word) < len(entries)
            else f"is past the {len(entries)} that it counts in"
        )
    if word.startswith("MIG-") and not word.startswith("MIG-GPU-"):
        if len(entries) == 1:
            return entries[0]
        return (
            "is a MIG instance, whose card only NVIDIA's library can tell; name the card, as in --near gpu:0"
        )
    uuid = word.removeprefix("MIG-").partition("/")[0].lower()
    if not uuid.startswith("gpu-"):
        return "is neither a GPU's number nor its UUID"
    matches = [entry for entry in entries if entry[1].uuid.lower().startswith(uuid)]
    if len(matches) == 1:
        return matches[0]
    if matches:
        return "begins the UUIDs of several GPUs"
    if all(gpu.uuid for _, gpu in entries):
        return "is the UUID of no granted GPU"
    return "is a UUID, and the driver's files or the capture hold none; use the GPU's number"
