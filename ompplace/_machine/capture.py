"""Saves a machine as a small archive.

Hardware files are saved as they were read, so a capture reproduces a reader's bug too. Files under
proc/ and the cgroups name users, jobs and mounts, so they are written afresh from the limits found. So are
the GPU drivers' files, which hold UUIDs.
"""

import gzip
import io
import json
import os
import tarfile
import tempfile
import zlib
from fractions import Fraction

from ompplace._errors import Error, TopologyError
from ompplace._machine.devices import NET, PCI, read_devices
from ompplace._machine.gpus import driver_files
from ompplace._machine.host import read_host
from ompplace._machine.stored import FORMAT, MANIFEST, open_tree, replay
from ompplace._topology import Topology
from ompplace._tree import Folder, Tree

_HARDWARE = ("sys/devices/system/", "sys/devices/cpu", PCI)


class _Recorder(Tree):
    """Passes reads on to another tree, and keeps what they gave."""

    def __init__(self, source: Tree) -> None:
        self.source = source
        self.files: dict[str, bytes] = {}
        self.folders: set[str] = set()

    def read(self, path: str) -> bytes | None:
        try:
            content = self.source.read(path)
        except OSError:
            self.files[path] = b"unreadable\n"
            raise
        if content is not None:
            self.files[path] = content
        return content

    def names(self, path: str) -> list[str] | None:
        names = self.source.names(path)
        if names is not None:
            self.folders.add(path)
            self.folders.update(f"{path}/{name}" for name in names if _is_unit(name))
        return names

    def link(self, path: str) -> str | None:
        return self.source.link(path)


def _is_unit(name: str) -> bool:
    """A CPU, a node or a PCI device: its folder's presence is itself a fact."""
    return name.removeprefix("cpu").removeprefix("node").isdecimal() or name.count(":") == 2


def _limit_files(topology: Topology) -> dict[str, str]:
    manifest = {
        "format": FORMAT,
        "has_memory_policy": topology.has_memory_policy,
        "warnings": topology.warnings,
    }
    files = {
        MANIFEST: json.dumps(manifest),
        "proc/self/status": f"Cpus_allowed_list:\t{topology.allowed}",
    }
    if topology.allowed_nodes:
        files["proc/self/status"] += f"\nMems_allowed_list:\t{topology.allowed_nodes}"
    if topology.default_smt > 1:
        files["proc/cpuinfo"] = "cpu\t\t: POWER"
    if len(topology.nodes) == 1 and topology.nodes[0].memory is not None:
        files["proc/meminfo"] = f"MemTotal: {topology.nodes[0].memory // 1024} kB"
    if topology.quota is not None:
        quota = Fraction(topology.quota).limit_denominator(1_000_000)
        scale = 1_000_000 // quota.denominator
        files["proc/self/cgroup"] = "0::/"
        files["proc/self/mountinfo"] = "2 1 0:1 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw"
        files["sys/fs/cgroup/cpu.max"] = f"{quota.numerator * scale} {quota.denominator * scale}"
    return files


def _pack(source: str | None) -> bytes:
    recorder = _Recorder(Folder("/") if source is None else open_tree(source))
    topology = read_host(recorder) if source is None else replay(recorder, source)
    if not topology.can_pin:
        raise TopologyError("this system has no sysfs, so there is nothing to capture")
    # A cgroup's path is the one private thing that a warning can hold.
    private = [path for path in recorder.files if not path.startswith((*_HARDWARE, "proc/"))]
    warnings = tuple(
        "a cgroup's quota file is damaged or unreadable" if any(path in text for path in private) else text
        for text in topology.warnings
    )
    read_devices(recorder)
    devices = read_devices(recorder.source)  # Only a real folder can tell which GPUs may be opened.
    links = {
        f"{NET}/{name}": f"../../bus/pci/devices/{device.address}"
        for device in devices
        for name in device.names
        if not name.startswith(("gpu:", "enx", "wlx"))  # the last two spell out a MAC address
    }
    files = {path: content for path, content in recorder.files.items() if path.startswith(_HARDWARE)}
    for path, content in files.items():
        if path.endswith("/meminfo"):
            files[path] = b"".join(line for line in content.splitlines(True) if b"MemTotal" in line)
    for path, text in (_limit_files(topology._replace(warnings=warnings)) | driver_files(devices)).items():
        files[path] = text.encode() + b"\n"
    folders = {path for path in recorder.folders if path.startswith(_HARDWARE)}
    plain = io.BytesIO()
    with tarfile.open(fileobj=plain, mode="w") as archive:
        for path in sorted({*folders, *files, *links}, key=lambda path: (path != MANIFEST, path)):
            member = tarfile.TarInfo(f"machine/{path}")
            if path in links:
                member.type, member.linkname = tarfile.SYMTYPE, links[path]
            elif path in folders:
                member.type, member.mode = tarfile.DIRTYPE, 0o755
            member.size = len(files.get(path, b""))
            archive.addfile(member, io.BytesIO(files.get(path, b"")))
    return gzip.compress(plain.getvalue(), mtime=0)


def _is_expendable(path: str) -> bool:
    """Whether a file is empty or a capture. Each begins with its manifest, so a cut-off one counts too."""
    with open(path, "rb") as file:
        head = file.read(4096)
    try:
        return not head or zlib.decompressobj(31).decompress(head, 100).startswith(
            f"machine/{MANIFEST}".encode()
        )
    except zlib.error:
        return False


def capture(path: str, source: str | None = None) -> None:
    """Write this machine, or the one in `source`, to `path`. An old capture is replaced only whole."""
    content = _pack(source)
    draft = None
    try:
        target = os.path.realpath(path)
        if os.path.exists(path) and not os.path.isfile(path):
            with open(path, "wb") as file:  # a pipe or a device, which must not be replaced
                file.write(content)
            return
        if os.path.exists(path) and not _is_expendable(path):
            raise Error(f"{path!r} exists and is no capture; name another file, or remove it first")
        descriptor, draft = tempfile.mkstemp(dir=os.path.dirname(target), prefix=".ompplace-")
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(descriptor)
        umask = os.umask(0)
        os.umask(umask)
        os.chmod(draft, os.stat(target).st_mode & 0o777 if os.path.exists(target) else 0o666 & ~umask)
        os.replace(draft, target)
        draft = None
    except OSError as error:
        raise Error(f"cannot write {path!r}: {error.strerror}; name a file in a writable folder") from None
    finally:
        if draft:
            os.unlink(draft)
