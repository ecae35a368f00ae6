"""Placements and plans: what the planner gives."""

from __future__ import annotations

# CPython 3.10 to 3.14 load this module at every start. `collections.abc` would add an import to a launch.
from _collections_abc import Sequence

from ompplace._cpuset import CpuSet
from ompplace._errors import PlanError
from ompplace._record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any, overload

MASKS_ARE_FORBIDDEN = (
    "this system forbids sched_setaffinity, so only the thread counts are set, and nothing is pinned; "
    "allow that call, as in systemd's SystemCallFilter, or silence this with --bind none"
)


class Placement(Record):
    """Where one worker of a Plan runs.

    Attributes:
        rank: Its number, from 0.
        cpus: The mask that it starts with.
        threads: The size of its team.
        team: A CPU for each thread.
        share: Every CPU of its cores.
        bind: "threads", "strict", "worker" or "none".
        memory, memory_nodes: Its memory policy, or "none", and the ids of the nodes for that.
        children: For a parent, its children's placements, whose teams together are its `team`.

    >>> OMPProcessManager(threads=1).plan[0].threads
    1
    """

    rank: int
    cpus: CpuSet
    threads: int
    bind: str
    team: CpuSet
    share: CpuSet
    memory: str
    memory_nodes: tuple[int, ...]
    children: tuple[Placement, ...] = ()

    @property
    def places(self) -> str:
        """The value for `OMP_PLACES`; empty if the threads are not pinned."""
        if self.bind == "threads" and self.cpus != self.team:
            others = self.team - CpuSet([min(self.team)])
            whole = self.cpus.places(wide_first=True).partition("}")[0] + "}"
            return f"{whole},{others.places()}" if others else whole
        if self.bind == "threads":
            return self.team.places(wide_first=True)
        return self.team.places() if self.bind == "strict" else ""

    @property
    def _first_worker(self) -> Placement:
        """The first process that computes. The others are bound in the same way."""
        return self.children[0] if self.children else self

    def to_json(self) -> dict[str, Any]:
        """As a worker in `ompplace show --json`."""
        return {
            "rank": self.rank,
            "cpus": str(self.cpus),
            "threads": self.threads,
            "bind": self.bind,
            "team": str(self.team),
            "share": str(self.share),
            "memory": self.memory,
            "memory_nodes": list(self.memory_nodes),
            **({"children": [child.to_json() for child in self.children]} if self.children else {}),
        }


def unpinned(placement: Placement) -> Placement:
    """The same share, with every thread floating in all of it."""
    return placement if placement.bind == "none" else placement._replace(cpus=placement.share, bind="worker")


class Reason:
    """Why CPUs run no thread of a plan."""

    NOT_ALLOWED = "not allowed"
    NOT_LISTED = "not listed"
    NOT_MAPPED = "not mapped"
    NOT_CLAIMED = "not claimed"
    NOT_NEAR = "not near"
    NO_RANKS = "no rank's"
    OTHER_RANKS = "other rank's"
    OTHER_JOBS = "other job's"
    OTHER_KIND = "other kind"
    ISOLATED = "isolated"
    RESERVED = "reserved"
    PART_OF_A_NODE = "part of a node"
    SIBLING = "sibling"
    EQUAL = "equal"
    THREADS = "threads"
    QUOTA = "quota"
    GRANT = "grant"
    AS_STORED = "as stored"  # Some pickles from 0.1.0 hold only the finished text.


_WORDING = {
    Reason.NOT_ALLOWED: "outside this process's mask or cpuset",
    Reason.NOT_LISTED: "not in --cpus",
    Reason.NOT_MAPPED: "not in --map",
    Reason.NOT_CLAIMED: "outside the claim",
    Reason.NOT_NEAR: "not near a --near device",
    Reason.NO_RANKS: "no rank's",
    Reason.OTHER_RANKS: "another rank's",
    Reason.OTHER_JOBS: "given up, since another job has some of them",
    Reason.OTHER_KIND: "not --kind {}",
    Reason.ISOLATED: "isolated, and not named in --cpus",
    Reason.RESERVED: "reserved",
    Reason.PART_OF_A_NODE: "in a node that its rank cannot have whole",
    Reason.SIBLING: "an SMT sibling of a core in use; --smt all adds them",
    Reason.EQUAL: "trimmed by --equal",
    Reason.THREADS: "beyond --threads",
    Reason.QUOTA: "beyond the cgroup quota of {:g} CPUs",
    Reason.GRANT: "beyond {}",
    Reason.AS_STORED: "{}",
}


class LeftOut(Record):
    """`detail` is the value that the reason is about, such as the quota."""

    cpus: CpuSet
    reason: str
    detail: str | float | None = None

    def __str__(self) -> str:
        return _WORDING[self.reason].format(self.detail)


class Plan(Record, Sequence[Placement]):
    """A sequence of placements, from a manager's `plan` or from `create_omp_places`.

    With the `rank` option it holds only that one of its `workers`. `reserved` has the CPUs that are left
    free, and `warnings` has advice on the plan.

    >>> [placement.rank for placement in OMPProcessManager(workers=2).plan]
    [0, 1]
    """

    placements: tuple[Placement, ...]
    workers: int
    reserved: CpuSet
    warnings: tuple[str, ...]
    unused: tuple[LeftOut, ...] = ()

    _incidental = ("unused",)

    if TYPE_CHECKING:

        @overload
        def __getitem__(self, index: int) -> Placement: ...
        @overload
        def __getitem__(self, index: slice) -> tuple[Placement, ...]: ...
        def __getitem__(self, index: int | slice) -> Placement | tuple[Placement, ...]: ...
    else:

        def __getitem__(self, index):
            return self.placements[index]

    def __len__(self) -> int:
        return len(self.placements)

    def __iter__(self) -> Iterator[Placement]:
        return iter(self.placements)

    @property
    def left_out(self) -> dict[str, CpuSet]:
        """The online CPUs that run no thread of this plan, by reason."""
        return {str(each): each.cpus for each in self.unused}

    def why(self, cpu: int) -> str | None:
        """Why a CPU runs no thread of this plan, or None if it does."""
        if any(cpu in placement.team for placement in self.placements):
            return None
        return next((str(each) for each in self.unused if cpu in each.cpus), "offline, or not a CPU here")

    def for_rank(self, rank: int) -> Placement:
        """The Placement of that worker. Raises PlanError if the plan has none."""
        first = self.placements[0].rank
        if isinstance(rank, bool) or not hasattr(rank, "__index__") or not 0 <= rank - first < len(self):
            have = f"only rank {first}" if len(self) == 1 else f"ranks 0 to {self.workers - 1}"
            raise PlanError(f"there is no rank {rank!r}: the plan has {have}; -n sets the number of workers")
        return self.placements[rank - first]

    def _warned(self, *messages: str) -> Plan:
        return self._replace(warnings=(*self.warnings, *messages))

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if texts := self.__dict__.pop("_reasons", None):  # in some pickles from 0.1.0
            unused = [LeftOut(cpus=cpus, reason=Reason.AS_STORED, detail=text) for text, cpus in texts]
            self.__dict__["unused"] = tuple(unused)


def narrow_to_rank(plan: Plan, rank: int) -> Plan:
    kept = plan.for_rank(rank)
    others = CpuSet().union(*(placement.team for placement in plan)) - kept.team
    unused = (*plan.unused, LeftOut(cpus=others, reason=Reason.OTHER_RANKS)) if others else plan.unused
    return plan._replace(placements=(kept,), unused=unused)


def with_reserved(plan: Plan, reserved: CpuSet) -> Plan:
    """The plan with these CPUs, which it had left out for other reasons, as its reserved ones."""
    unused = [each._replace(cpus=each.cpus - reserved) for each in plan.unused]
    unused.append(LeftOut(cpus=reserved, reason=Reason.RESERVED))
    return plan._replace(reserved=reserved, unused=tuple(each for each in unused if each.cpus))
