"""The mask that a launcher gave each rank on this host.

A launcher may have bound its ranks apart, together, or in pairs, and no variable says which. So bound
ranks meet once, at an abstract Unix socket that leaves nothing behind, and tell each other.
"""

from __future__ import annotations

import os

from ompplace._cpuset import CpuSet
from ompplace._errors import PlanError
from ompplace._launch.launchers import LAUNCHERS, SLURM, slurm_count
from ompplace._mask import parse_mask
from ompplace._process import procfs
from ompplace._text import brief, counted

TYPE_CHECKING = False
if TYPE_CHECKING:
    import socket
    from collections.abc import Mapping

    from ompplace._launchers import Launcher
    from ompplace._topology import Topology

MEETING_SECONDS = 10.0
_JOB_VARIABLES = ("PMIX_NAMESPACE", "SLURM_JOB_ID", "SLURM_STEP_ID", "TORCHELASTIC_RESTART_COUNT")
# The other ranks come only once, however many managers this process makes.
_met: dict[tuple[int, Launcher], list[CpuSet] | None] = {}


def rank_masks(
    topology: Topology, launcher: Launcher, environ: Mapping[str, str], warnings: list[str]
) -> list[CpuSet]:
    """One mask per local rank, or none at all if every rank has this process's."""
    mask = topology.allowed
    if not topology.is_this_machine or not topology.can_pin:
        return []
    parent, outer = _find_launcher(LAUNCHERS[launcher.name].rank_variable)
    outer = (outer & topology.online) | mask
    if outer == mask:
        return []
    key = (parent, launcher)
    if key not in _met:
        name = "/".join([str(os.getuid()), str(parent), *(environ.get(n, "")[:24] for n in _JOB_VARIABLES)])
        _met[key] = _meet(f"\0ompplace/{name}"[:100], launcher, mask) if launcher.size > 1 else [mask]
    masks = _met[key]
    if masks is None:
        warnings.append(
            f"the other ranks did not answer within {MEETING_SECONDS:g} s, so who else has CPUs "
            f"{brief(mask)} is a guess; start every rank through ompplace, or for {launcher.name}, "
            f"{LAUNCHERS[launcher.name].unbind}"
        )
        return []
    used = CpuSet().union(*masks)
    idle = sum(not core.isdisjoint(outer) and core.isdisjoint(used) for core in topology.cores)
    if launcher.name == SLURM:  # slurmstepd may run anywhere; the job has only its allocation
        name = "SLURM_JOB_CPUS_PER_NODE"
        spare = slurm_count(environ, name) - len(used) if name in environ else 0
        idle = min(idle, max(0, spare) * len(topology.cores) // len(topology.online))
    if idle:
        warnings.append(
            f"{launcher.name}'s binding leaves {counted(idle, 'core')} idle; "
            f"{LAUNCHERS[launcher.name].unbind}"
        )
    return masks


def launchers_variables(launcher: Launcher) -> dict[str, str]:
    """Those that the launcher itself was started with, as far as they can be read."""
    try:
        return procfs.environment(_find_launcher(LAUNCHERS[launcher.name].rank_variable)[0])
    except OSError:
        return {}


def _find_launcher(rank_variable: str) -> tuple[int, CpuSet]:
    """The nearest ancestor that is not itself part of a rank, and its mask."""
    pid = os.getppid()
    try:
        # A Slurm batch script has rank 0's SLURM_LOCALID too, but is no ancestor of a task.
        while pid > 1 and rank_variable in os.environ and (stat := procfs.stat(pid)):
            if procfs.environment(pid).get(rank_variable) != os.environ[rank_variable]:
                break
            pid = stat.parent
    except OSError:
        pass  # Another user's, as slurmstepd is.
    try:
        # With no parent in sight, as in a container of one's own, pid 0 gives this process's mask.
        return pid, CpuSet(os.sched_getaffinity(pid))
    except OSError:
        return pid, CpuSet()


def _meet(address: str, launcher: Launcher, mask: CpuSet) -> list[CpuSet] | None:
    """Whoever comes first collects the masks and hands them round. None if not all come in time."""
    import socket
    import time

    deadline = time.monotonic() + MEETING_SECONDS
    while (left := deadline - time.monotonic()) > 0:
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as door:
            door.settimeout(left)
            try:
                door.bind(address)
            except OSError:
                try:
                    door.connect(address)
                    if not _is_own_user(door):
                        return None
                    door.send(f"{launcher.rank} {mask}".encode())
                    answer = door.recv(1 << 20).decode()
                except OSError:
                    answer = ""
                if not answer:  # The host is not listening yet, or gave up; this rank still has time.
                    time.sleep(0.01)
                    continue
            else:
                answer = _host(door, launcher, mask, deadline)
        if answer.startswith("!"):
            raise PlanError(
                f"two processes are both local rank {answer[1:]}; give each its own --rank and -n"
            )
        return [parse_mask(text) for text in answer.split("|")] if answer else None
    return None


def _host(door: socket.socket, launcher: Launcher, mask: CpuSet, deadline: float) -> str:
    import time

    masks, guests, answer = {str(launcher.rank): str(mask)}, [], ""
    door.listen(launcher.size)
    try:
        while len(masks) < launcher.size and not answer:
            door.settimeout(max(0.001, deadline - time.monotonic()))
            guest = door.accept()[0]
            if not _is_own_user(guest):
                guest.close()
                continue
            guests.append(guest)
            guest.settimeout(MEETING_SECONDS)
            rank, _, text = guest.recv(1 << 20).decode().partition(" ")
            answer = f"!{rank}" if rank in masks else ""
            masks[rank] = text
        answer = answer or "|".join(masks[str(rank)] for rank in range(launcher.size))
        for guest in guests:
            guest.send(answer.encode())
    except (OSError, KeyError):
        pass
    for guest in guests:
        guest.close()
    return answer


def _is_own_user(connection: socket.socket) -> bool:
    import socket

    credentials = memoryview(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)).cast("I")
    return credentials[1] == os.geteuid()
