"""What a launcher gave the other ranks on this host: their masks, and the GPUs that they see.

A launcher may have bound its ranks apart, together, or in pairs, and no variable says which. So ranks that
it may have treated differently tell each other, once.
"""

from __future__ import annotations

import os

from ompplace import _protocol as protocol
from ompplace._cpuset import CpuSet
from ompplace._errors import PlanError
from ompplace._mask import parse_mask
from ompplace._process import procfs
from ompplace._record import Record
from ompplace._situation.launchers import LAUNCHERS, SLURM, ranks_in, whole_number
from ompplace._text import brief, counted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping, Sequence

    from ompplace._situation.launchers import Ranks
    from ompplace._topology import Topology

RENDEZVOUS_SECONDS = 10.0
_UNSEEN_SECONDS = 3.0  # Ranks in containers of their own may have no socket in common.
_OFFER_SECONDS = 1.0
# The other ranks connect only once, however many managers this process makes.
_exchanged: dict[tuple[str, int, bool], list[str] | None] = {}


class Peers(Record):
    """Without `masks`, the ranks divide `allowed`. `views` has each rank's GPUs, if they were asked for."""

    allowed: CpuSet
    masks: tuple[CpuSet, ...] = ()
    views: tuple[tuple[str, ...], ...] = ()
    keeps_mask: bool = False  # It is a guess that the mask is this rank's alone.
    common_warnings: tuple[str, ...] = ()
    own_warnings: tuple[str, ...] = ()


def _variables(pid: int) -> dict[str, str]:
    try:
        return procfs.environment(pid)
    except OSError:
        return {}  # Another user's, as slurmstepd is.


def _mask_of(pid: int) -> CpuSet:
    text = procfs.status(pid, "Cpus_allowed_list")[0]
    return parse_mask(text) if text else CpuSet()


def _launcher_of(names: Sequence[str]) -> int:
    """The nearest ancestor that is no part of a rank, or 0 if that is outside this PID namespace."""
    own = {name: os.environ.get(name) for name in (LAUNCHERS[each].rank_variable for each in names)}
    for pid in procfs.ancestors():
        theirs = _variables(pid)
        if not any(value is not None and theirs.get(name) == value for name, value in own.items()):
            return pid
    return 0


def launchers_variables(name: str) -> dict[str, str]:
    """Those that the launcher itself was started with, as far as they can be read."""
    return _variables(_launcher_of([name]))


class LocalRanks:
    """The ranks of one launcher on this host, as one of them sees them."""

    def __init__(self, topology: Topology, ranks: Ranks, environ: Mapping[str, str]) -> None:
        self.topology, self.ranks, self.environ = topology, ranks, environ
        self.name = ranks.levels[-1].name  # of the launcher that binds
        self.pid = _launcher_of([level.name for level in ranks.levels])
        # torchrun's own variables differ among several under one mpirun, and by rank.
        variables = [each for each in LAUNCHERS[self.name].job_variables if not each.endswith("_FILE")]
        self.job = "/".join([str(self.pid), str(ranks.size), *(environ.get(each, "") for each in variables)])
        self.whole = _mask_of(self.pid) & topology.online if self.pid else topology.online

    def peers(self, view: tuple[str, ...] = ()) -> Peers:
        """With a `view` of the GPUs, every rank takes part in the exchange."""
        mask, size = self.topology.allowed, self.ranks.size
        is_bound = not self.whole <= mask
        is_its_own = is_bound and self._cores(mask) * size <= self._cores(self.whole)
        if is_its_own and not self.pid and not view and self._cores(mask) < size:
            return Peers(allowed=mask, keeps_mask=True)
        key = (self.job, self.ranks.rank, bool(view))
        if key not in _exchanged:
            _exchanged[key] = self._exchange(" ".join([str(mask), *view]), is_needed=is_bound or bool(view))
        texts = _exchanged[key]
        if texts is None:
            warnings = [self._timeout_warning(mask if is_bound else None)] if is_bound or view else []
            return Peers(allowed=mask, keeps_mask=is_its_own and not view, own_warnings=tuple(warnings))
        masks = tuple(parse_mask(text.split()[0]) for text in texts)
        views = tuple(tuple(text.split()[1:]) or view for text in texts) if view else ()
        used = CpuSet().union(*masks)
        # Open MPI 4 binds without regard to its own mask, which here is a worker's.
        if not used <= self.whole and protocol.role_in(_variables(self.pid)):
            return Peers(allowed=self.whole, views=views)
        masks = masks if any(not self.whole <= each for each in masks) else ()
        return Peers(
            allowed=used, masks=masks, views=views, common_warnings=tuple(self._idle_core_warnings(used))
        )

    def _cores(self, cpus: CpuSet) -> int:
        return len(self.topology._cores_in(cpus))

    def _exchange(self, text: str, is_needed: bool) -> list[str] | None:
        if self.ranks.size == 1:
            return [text]
        if not is_needed and not self._is_expected():
            return None
        from ompplace._situation.rendezvous import Rendezvous

        seconds = RENDEZVOUS_SECONDS if self.pid else _UNSEEN_SECONDS
        rendezvous = Rendezvous(self.job, self.ranks.rank, self.ranks.size, text, seconds)
        return (
            rendezvous.exchange(self._placed)
            if is_needed
            else rendezvous.offer(self._is_expected, _OFFER_SECONDS)
        )

    def _rank_of(self, variables: Mapping[str, str]) -> int | None:
        """For a process of another rank of this launch."""
        try:
            theirs = ranks_in(variables)
        except PlanError:
            return None
        return theirs.rank if theirs and theirs.size == self.ranks.size and theirs != self.ranks else None

    def _below_launcher(self) -> list[int]:
        return procfs.with_descendants([self.pid])[1:]

    def _is_placed(self, variables: Mapping[str, str]) -> bool:
        return variables.get(protocol.LAUNCH) != self.environ.get(protocol.LAUNCH)

    def _is_expected(self) -> bool:
        """Whether another rank has a narrower mask, and so will wait for this one."""
        narrow = (pid for pid in self._below_launcher() if not self.whole <= (_mask_of(pid) or self.whole))
        return any(
            self._rank_of(variables) is not None and not self._is_placed(variables)
            for variables in map(_variables, narrow)
        )

    def _placed(self) -> dict[int, str]:
        """A rank that is at work without having connected had the launcher's whole mask."""
        placed = filter(self._is_placed, map(_variables, self._below_launcher()))
        return {rank: str(self.whole) for rank in map(self._rank_of, placed) if rank is not None}

    def _timeout_warning(self, mask: CpuSet | None) -> str:
        unknown = f"who else has CPUs {brief(mask)}" if mask else "which GPUs they use"
        unbind = f", or for {self.name}, {LAUNCHERS[self.name].unbind}" if mask else ""
        return (
            f"the other ranks did not answer in time, so {unknown} is a guess; "
            f"start every rank through ompplace{unbind}"
        )

    def _idle_core_warnings(self, used: CpuSet) -> Iterator[str]:
        topology = self.topology
        idle = self._cores(self.whole | used) - self._cores(used) if self.pid else 0
        if self.name == SLURM:  # slurmstepd may run anywhere; the job has only its allocation
            spare = (whole_number(self.environ, "SLURM_CPUS_ON_NODE") or 0) - len(used)
            idle = min(idle, max(0, spare) * len(topology.cores) // len(topology.online))
        elif LAUNCHERS[self.name].is_scheduler:
            idle = 0
        if idle:
            yield f"{self.name}'s binding leaves {counted(idle, 'core')} idle; {LAUNCHERS[self.name].unbind}"
