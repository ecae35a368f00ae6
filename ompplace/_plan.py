"""Placements and plans: what the planner gives."""

from __future__ import annotations

from _collections_abc import Sequence  # already loaded, unlike `collections`

from ompplace._cpuset import CpuSet
from ompplace._errors import PlanError
from ompplace._record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any, overload


class Placement(Record):
    """Where one worker runs.

    `cpus` is the mask that it starts with, `team` has a CPU for each of its `threads`, and `share` is
    every CPU of its cores. `memory` is the policy to set on `memory_nodes`, or "none".
    """

    rank: int
    cpus: CpuSet
    threads: int
    bind: str
    team: CpuSet
    share: CpuSet
    memory: str
    memory_nodes: tuple[int, ...]

    @property
    def places(self) -> str:
        """The value for `OMP_PLACES`; empty if the threads are not pinned."""
        if self.bind == "threads":
            return self.team.places(wide_first=True)
        return self.team.places() if self.bind == "strict" else ""

    def to_json(self) -> dict[str, Any]:
        return {
            "rank": self.rank,
            "cpus": str(self.cpus),
            "threads": self.threads,
            "bind": self.bind,
            "share": str(self.share),
            "memory": self.memory,
            "memory_nodes": list(self.memory_nodes),
        }


class Plan(Record, Sequence[Placement]):
    """A sequence of placements. With the `rank` option it holds only that one of its `workers`."""

    placements: tuple[Placement, ...]
    workers: int
    reserved: CpuSet
    warnings: tuple[str, ...]
    _reasons: tuple[tuple[str, CpuSet], ...] = ()

    _incidental = ("_reasons",)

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
        return dict(self._reasons)

    def why(self, cpu: int) -> str | None:
        """Why a CPU runs no thread of this plan, or None if it does."""
        if any(cpu in placement.team for placement in self.placements):
            return None
        return next((reason for reason, cpus in self._reasons if cpu in cpus), "offline, or not a CPU here")

    def for_rank(self, rank: int) -> Placement:
        first = self.placements[0].rank
        if isinstance(rank, bool) or not hasattr(rank, "__index__") or not 0 <= rank - first < len(self):
            have = f"only rank {first}" if len(self) == 1 else f"ranks 0 to {self.workers - 1}"
            raise PlanError(f"there is no rank {rank!r}: the plan has {have}; -n sets the number of workers")
        return self.placements[rank - first]

    def _only(self, rank: int) -> Plan:
        kept = self.for_rank(rank)
        others = CpuSet().union(*(placement.team for placement in self.placements)) - kept.team
        reasons = (*self._reasons, ("another rank's", others)) if others else self._reasons
        return self._replace(placements=(kept,), _reasons=reasons)
