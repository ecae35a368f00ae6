"""The limits that a process's cgroups put on it, on v1, v2 and hybrid systems."""

from __future__ import annotations

from ompplace._record import Record
from ompplace._sysfs import Reader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ompplace._cpuset import CpuSet
    from ompplace._tree import Tree

# Under cgroup v2 and v1.
_MEMORY_NAMES = (
    ("max", "current", "inactive_file"),
    ("limit_in_bytes", "usage_in_bytes", "total_inactive_file"),
)


class Quota(Record):
    cpus: float
    folder: str  # the cgroup that sets it


def _unescape(field: str) -> str:
    """mountinfo writes spaces and the like in octal."""
    for code in ("040", "011", "012", "134"):
        field = field.replace("\\" + code, chr(int(code, 8)))
    return field


def find_cgroup(tree: Tree, controller: str, process: str = "self") -> list[str]:
    """The folders of a process's cgroup and of its ancestors up to the mount point, nearest first."""
    path, version = None, "cgroup2"
    for line in tree.text(f"proc/{process}/cgroup").splitlines():
        fields = line.split(":", 2)
        if len(fields) == 3 and controller in fields[1].split(","):
            path, version = fields[2], "cgroup"
            break
        if fields[:2] == ["0", ""] and len(fields) == 3:
            path = fields[2]
    if path is None:
        return []
    found: list[str] = []
    for line in tree.text("proc/self/mountinfo").splitlines():
        if f" - {version} " not in line:
            continue
        fields = line.split(" ")
        if len(fields) < 10 or (version == "cgroup" and controller not in fields[-1].split(",")):
            continue
        root, mount_point = _unescape(fields[3]).rstrip("/"), _unescape(fields[4]).strip("/")
        steps = [step for step in path[len(root) :].split("/") if step]
        if (path + "/").startswith(root + "/") and ".." not in steps:
            chain = ["/".join([mount_point, *steps[:depth]]) for depth in range(len(steps), -1, -1)]
        else:
            # The path is from another cgroup namespace. A container's own cgroup is then the mount itself.
            chain = [mount_point]
        # A later mount on the same point hides the earlier; otherwise take the one that shows most.
        if len(chain) > len(found) or found[-1] == mount_point:
            found = chain
    return found


def read_quota(tree: Tree, damaged: list[str], process: str = "self") -> Quota | None:
    """The smallest CPU quota on the way up from the process's cgroup."""
    smallest = None
    for folder in find_cgroup(tree, "cpu", process):
        try:
            name = "cpu.max"
            content = tree.read(f"{folder}/{name}")
            if content is None:
                name = "cpu.cfs_quota_us"
                content = tree.read(f"{folder}/{name}")
                if content is None:
                    continue
                content += b" " + (tree.read(f"{folder}/cpu.cfs_period_us") or b"")
                if content.count(b"\n") == 1:  # The kernel ends each file with one.
                    raise ValueError
            words = content.replace(b"\0", b"").split()
            if words[:1] in ([b"max"], [b"-1"]):
                continue
            quota, period = map(int, words)
            # The kernel takes neither below a millisecond, so a smaller number was cut off.
            if not 1000 <= quota < 1 << 63 or not 1000 <= period <= 1_000_000:
                raise ValueError
            if b"\n" not in content and period in (1000, 10000):  # the usual 100000, cut off
                raise ValueError
        except (OSError, ValueError):
            damaged.append(f"{folder}/{name}")
            continue
        if smallest is None or quota / period < smallest.cpus:
            smallest = Quota(cpus=quota / period, folder=folder)
    return smallest


def read_cpuset(tree: Tree, online: CpuSet, process: str = "self") -> CpuSet:
    """The CPUs that a process could have, whatever its mask."""
    for folder in find_cgroup(tree, "cpuset", process):
        for name in ("cpuset.cpus.effective", "cpuset.effective_cpus"):
            if cpus := Reader(tree).mask(f"{folder}/{name}"):
                return cpus & online
    return online


def _files_of(tree: Tree, controller: str, names: list[str]) -> list[str]:
    """Those that exist, in this process's cgroup and above it."""
    paths = [f"{folder}/{controller}.{name}" for folder in find_cgroup(tree, controller) for name in names]
    return list(filter(tree.text, paths))


def _memory_limit_files(tree: Tree) -> list[str]:
    return _files_of(tree, "memory", [limit for limit, _, _ in _MEMORY_NAMES])


def limit_files(tree: Tree) -> list[str]:
    """Those that hold this process's quota and memory limit."""
    return _files_of(tree, "cpu", ["max", "cfs_quota_us"]) + _memory_limit_files(tree)


def read_memory_limit(tree: Tree) -> float:
    """The smallest on the way up from this process's cgroup, in bytes."""
    limits = map(tree.text, _memory_limit_files(tree))
    return min((int(limit) for limit in limits if limit.strip().isdecimal()), default=float("inf"))


def read_free_memory(tree: Tree) -> float:
    """The bytes that this process's cgroups have left, once they drop their idle file pages."""
    free = float("inf")
    for folder in find_cgroup(tree, "memory"):
        for limit_name, usage_name, cache_name in _MEMORY_NAMES:
            limit, usage = (tree.text(f"{folder}/memory.{name}").strip() for name in (limit_name, usage_name))
            if limit.isdecimal() and usage.isdecimal():
                words = tree.text(f"{folder}/memory.stat").split()
                cache = dict(zip(words[::2], words[1::2], strict=False)).get(cache_name, 0)
                free = min(free, int(limit) - int(usage) + int(cache))
    return free
