"""Real cgroups, v1 or v2, for a throwaway guest. Limits go on a parent, and processes into its child."""

import itertools
import os
from pathlib import Path

from support.running import HOST

MOUNT = Path("/sys/fs/cgroup")
_numbers = itertools.count()


class Cgroup:
    def __init__(self, cpus=None, mems=None, quota=None, memory=None):
        name = f"ompplace-test-{os.getpid()}-{next(_numbers)}"
        is_v2 = (MOUNT / "cgroup.controllers").exists()
        self.parents = [MOUNT / name] if is_v2 else [MOUNT / "cpuset" / name, MOUNT / "cpu" / name]
        if is_v2:
            (MOUNT / "cgroup.subtree_control").write_text("+cpu +cpuset +memory")
        elif memory:
            self.parents.insert(1, MOUNT / "memory" / name)
        for parent in self.parents:
            (parent / "inner").mkdir(parents=True)
        mems = ",".join(str(node.id) for node in HOST.nodes) if mems is None else mems
        self.cpusets = [self.parents[0]] if is_v2 else [self.parents[0], self.parents[0] / "inner"]
        for folder in self.cpusets:
            (folder / "cpuset.cpus").write_text(str(cpus or HOST.online))
            (folder / "cpuset.mems").write_text(str(mems))
        self.quota_file = self.parents[-1] / ("cpu.max" if is_v2 else "cpu.cfs_quota_us")
        if quota:
            self.set_quota(quota)
        if memory:
            limit = self.parents[0] / "memory.max" if is_v2 else self.parents[1] / "memory.limit_in_bytes"
            limit.write_text(str(memory))

    def set_quota(self, cpus):
        self.quota_file.write_text(str(int(cpus * 100000)))

    def narrow(self, cpus):
        for folder in reversed(self.cpusets):
            (folder / "cpuset.cpus").write_text(str(cpus))

    def add(self, pid):
        for parent in self.parents:
            (parent / "inner/cgroup.procs").write_text(str(pid))

    def join(self):
        self.add(os.getpid())
