"""A job as it applies to one program, and the variables that each of its workers gets."""

from __future__ import annotations

from ompplace import _protocol as protocol
from ompplace._launch.cores import listed_cores
from ompplace._launch.counts import Counts
from ompplace._launch.environment import Changes, place_variables, users_variables, worker_changes
from ompplace._launch.preloads import Preloads
from ompplace._options import Options
from ompplace._plan import Placement, Plan
from ompplace._programs.known import Known
from ompplace._record import Record
from ompplace._topology import Topology

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping


class Launch(Record):
    """`options` and `plan` are the job's, but for what a `known` program's command says."""

    topology: Topology
    options: Options
    plan: Plan
    base: Mapping[str, str]  # the variables that the command would have alone
    known: Known | None
    preloads: Preloads
    counts: Counts
    allocator: tuple[str, ...] = ()
    may_list_places: bool = False
    may_roam: bool = False
    settings: Mapping[str, str] = {}  # for the runtime, in every worker
    facts: Mapping[str, str] = {}  # ompplace's own variables, in every worker
    shortfalls: tuple[str, ...] = ()  # what was asked for, and cannot be had for this program
    server: str = ""  # which one the command is, if it places its own workers

    @property
    def warnings(self) -> tuple[str, ...]:
        return (*self.plan.warnings, *self.preloads.choice.warnings, *self.shortfalls)

    def changes(self, placement: Placement, as_variables: bool = False) -> Changes:
        """`as_variables` is for a caller that starts the worker itself. It adds counts and places."""
        users, has_library = users_variables(self.base), bool(self.preloads.paths)
        given = self.counts.variables(placement, users, has_library, as_variables)
        # Without the worker library, only a place list can pin.
        if self.may_list_places and (as_variables or placement.bind == "strict" or not has_library):
            given |= place_variables(placement, self.preloads.choice.family)
        removed = self.counts.displaced(users, as_variables)
        facts = {**self.facts, **self._facts_of(placement, as_variables)}
        preloads = (*self.allocator, *self.preloads.paths)
        return worker_changes(placement, {**given, **self.settings}, facts, preloads, self.base, removed)

    def _facts_of(self, placement: Placement, as_variables: bool) -> dict[str, str]:
        facts = {}
        if placement.share != placement.cpus and placement.bind != "none":
            facts[protocol.SHARE] = str(placement.share)
        if not self.preloads.paths:
            return facts
        worker = placement.children[0] if placement.children else placement
        if worker.bind in ("threads", "strict") and len(placement.cpus) > 1:
            facts[protocol.CORES] = listed_cores(self.topology, placement.share)
        if placement.bind in ("threads", "strict"):
            facts[protocol.TEAM] = str(placement.team)
        if self.may_roam:
            facts[protocol.ROAM] = protocol.ON
        if self.counts.has_default and not as_variables:
            facts[protocol.DEFAULT_THREADS] = str(placement.threads)
        if self.options.children:
            from ompplace._launch.parent import placement_facts

            facts |= placement_facts(placement, self.counts.ceilings)
        return facts
