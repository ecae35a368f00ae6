"""A job as it applies to one program, and the variables that each of its workers gets."""

from __future__ import annotations

from ompplace import _protocol as protocol
from ompplace._cpuset import CpuSet
from ompplace._launch.counts import Counts, users_counts
from ompplace._launch.environment import (
    Changes,
    changed,
    given_in,
    place_variables,
    users_variables,
    worker_changes,
)
from ompplace._launch.preloads import Preloads
from ompplace._options import Options
from ompplace._plan import Placement, Plan
from ompplace._planning.cores import listed_cores
from ompplace._planning.teams import team_of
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
    may_take_any_cores: bool = False
    is_plain: bool = False  # It sets no mask and no memory policy, and its teams earn their pins.
    inner_variables: Mapping[str, str] = {}  # that an `env` in the command sets
    settings: Mapping[str, str] = {}  # for the runtime, in every worker
    facts: Mapping[str, str] = {}  # ompplace's own variables and fields, in every worker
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

    def as_it_runs(self) -> Plan:
        """The plan with the teams that OpenMP will start, where a count of the user's wins."""

        def sized(placement: Placement, worker: Placement) -> Placement:
            variables = {**changed(self.base, self.changes(worker)), **self.inner_variables}
            count = users_counts(variables).get(protocol.OMP_NUM_THREADS, placement.threads)
            if placement.children:  # A child's own count is the plan's, unless it is the user's.
                return placement._replace(children=tuple(sized(each, worker) for each in placement.children))
            if placement is not worker and protocol.OMP_NUM_THREADS in given_in(variables):
                return placement
            team = placement.team if count >= len(placement.team) else CpuSet(list(placement.team)[:count])
            team = team_of(self.topology, placement.share, count) if self.is_plain else team
            return placement._replace(threads=count, team=team)

        return self.plan._replace(placements=tuple(sized(each, each) for each in self.plan))

    def _facts_of(self, placement: Placement, as_variables: bool) -> dict[str, str]:
        facts = {}
        if placement.share != placement.cpus and placement.bind != "none":
            facts[protocol.SHARE_FIELD] = str(placement.share)
        if not self.preloads.paths:
            return facts
        if placement._first_worker.bind in ("threads", "strict") and len(placement.cpus) > 1:
            facts[protocol.CORES_FIELD] = listed_cores(self.topology, placement.share)
        if placement.bind in ("threads", "strict"):
            cores = self.topology._cores_in(placement.share) if self.is_plain else ()
            facts[protocol.TEAM_FIELD] = str(CpuSet(core._lowest() for core in cores) or placement.team)
        if as_variables:  # They may be used anywhere, under filters and limits that are not known here.
            facts[protocol.FILTERS_FIELD] = ""
            facts[protocol.SPARE_MEMORY_FIELD] = "" if self.options.allocator else "0"
        if self.may_take_any_cores:
            facts[protocol.ANY_CORES_FIELD] = protocol.ON
        if self.counts.has_default and not as_variables:
            facts[protocol.DEFAULT_THREADS_FIELD] = str(placement.threads)
        if self.options.children:
            from ompplace._launch.parent import placement_facts

            facts |= placement_facts(placement, self.counts.ceilings)
        return facts
