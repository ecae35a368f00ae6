"""A plan in the making: the CPUs that are still in play, and why the others are not."""

from __future__ import annotations

from ompplace._cpuset import CpuSet
from ompplace._errors import PlanError
from ompplace._plan import LeftOut, Reason
from ompplace._planning.divider import Divider
from ompplace._text import brief

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ompplace._options import Options
    from ompplace._topology import Topology


class Draft:
    """Each step of the planner narrows `pool`. `budget` is the most threads that a quota can run, if any."""

    def __init__(self, topology: Topology, options: Options, claimed: CpuSet | None = None) -> None:
        self.topology, self.options = topology, options
        self.warnings = list(topology.warnings)
        self.left_out: list[LeftOut] = []
        self.pool = topology.online
        self._choose_pool()
        if claimed is not None:
            self.keep(claimed, Reason.NOT_CLAIMED)
        self.divider = Divider(topology, self.pool)
        self.table = self.divider.table
        quota = topology.quota
        self.budget = max(1, int(quota)) if quota is not None and quota < len(topology.allowed) else None

    def keep(self, cpus: CpuSet, reason: str, detail: str | float | None = None) -> None:
        """Narrow the pool, and note why the rest goes."""
        if not self.pool <= cpus:
            self.left_out.append(LeftOut(cpus=self.pool - cpus, reason=reason, detail=detail))
            self.pool &= cpus

    def _choose_pool(self) -> None:
        topology, options = self.topology, self.options
        mapped = CpuSet().union(*options.map or ())
        named = mapped | (options.cpus or CpuSet())
        allowed = topology.allowed
        # isolcpus takes its CPUs out of everyone's default mask. That is no taskset, so naming them works.
        if allowed >= topology.online - topology.isolated:
            allowed = topology.online
        for flag, cpus in (("--cpus", options.cpus), (options.map_source, mapped)):
            if cpus and not cpus <= allowed:
                absent = cpus - topology.online
                fault = (
                    "offline or not on this machine" if absent else "outside this process's mask or cpuset"
                )
                raise PlanError(
                    f"{flag} names CPU {brief(absent or cpus - allowed)}, which is {fault}; "
                    f"choose from {brief(allowed)}"
                )
        self.keep(allowed, Reason.NOT_ALLOWED)
        if options.cpus is not None:
            if not mapped <= options.cpus:
                raise PlanError(
                    f"{options.map_source} names CPU {brief(mapped - options.cpus)}, which --cpus leaves out"
                )
            self.keep(options.cpus, Reason.NOT_LISTED)
        if not self.pool <= topology.isolated:  # A mask of isolated CPUs alone has named them.
            self.keep(self.pool - (topology.isolated - named), Reason.ISOLATED)
        if options.kind != "all":
            fast = self.pool - topology.efficiency
            wanted = fast if options.kind == "performance" else self.pool - fast
            if not wanted:
                raise PlanError(f"--kind {options.kind}: CPUs {brief(self.pool)} have no such core; use all")
            self.keep(wanted, Reason.OTHER_KIND, options.kind)
