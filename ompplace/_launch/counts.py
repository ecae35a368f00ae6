"""The thread counts of a launch. They are set where CPUs are divided, and otherwise are the program's."""

from __future__ import annotations

import sys

from ompplace import _protocol as protocol
from ompplace._launch.environment import given_in, users_variables
from ompplace._options import Options
from ompplace._plan import Placement, Plan
from ompplace._record import Record
from ompplace._situation.launchers import TORCHRUN
from ompplace._topology import Topology

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

# Linux has no Accelerate. There its count must stay unset: environment.c learns joblib's figure from it.
COUNTS = (*protocol.COUNT_VARIABLES, *(() if sys.platform == "linux" else (protocol.ACCELERATE_THREADS,)))
# Where a count is unset, its library obeys the first of these that is set.
_FALLBACKS = {
    **dict.fromkeys(protocol.FOLLOWING_COUNTS, (protocol.OMP_NUM_THREADS,)),
    protocol.OPENBLAS_NUM_THREADS: (protocol.GOTO_NUM_THREADS, protocol.OMP_NUM_THREADS),
    protocol.NUMEXPR_THREADS: (protocol.NUMEXPR_LIMIT, protocol.OMP_NUM_THREADS),
}
_NUMEXPR_DEFAULT = 16  # the most threads that it starts unasked

DIVIDED = "divided"  # The workers get counts in their variables.
PLAIN = "plain"  # The mask says how many, or else the worker library's default.
KEPT = "kept"  # --threads keep


class Counts(Record):
    """`ceilings` are the user's counts, unless ours are forced. `outer` are those of a launch around this."""

    mode: str
    are_forced: bool = False
    ceilings: Mapping[str, int] = {}
    outer: Mapping[str, str] = {}
    has_default: bool = False  # A pool would start too many threads, going by the mask or by the host.
    is_rationed: bool = False  # by a quota, a grant or a claim
    quota_of_worker: int | None = None
    withheld: str = ""  # The command line says the same, and the program complains if it gets both.

    def fitted(self, topology: Topology, options: Options, plan: Plan, withheld: str) -> Counts:
        is_too_few = plan[0].threads < max(len(plan[0].cpus), len(topology.cores))
        workers = plan.workers * (options.children or 1)
        return self._replace(
            has_default=self.mode == PLAIN and is_too_few and not withheld,
            is_rationed=bool(topology.quota or options.claim),
            quota_of_worker=int(topology.quota) // workers if topology.quota else None,
            withheld=withheld,
        )

    def variables(
        self, placement: Placement, users: Mapping[str, str], has_library: bool, as_variables: bool
    ) -> dict[str, str]:
        if self.mode == KEPT:
            return dict(self.outer)
        given = {}
        if self.mode == DIVIDED or as_variables:
            given = self._for_team(placement.threads, users)
        elif self.has_default and self.is_rationed:
            given = _beyond_the_default(placement, users, has_library)
        # joblib, and LightGBM through it, know the mask and a cgroup's whole quota, but no grant.
        if self.quota_of_worker is not None and protocol.JOBLIB_CPUS not in users:
            cpus = max(placement.threads, self.quota_of_worker)
            if cpus < len(placement.cpus):
                given[protocol.JOBLIB_CPUS] = str(cpus)
        return given

    def displaced(self, users: Mapping[str, str], as_variables: bool) -> list[str]:
        """The variables that would make a team larger than its count, or smaller than a forced one."""
        if self.mode == KEPT or (self.mode == PLAIN and not as_variables):
            return []
        limits = [name for name in protocol.LIMIT_VARIABLES if name in users]
        limits += [name for name in protocol.LEVEL_VARIABLES if users.get(name, "").strip() == "0"]
        return [*protocol.RIVAL_COUNTS, *(limits if self.are_forced else ())]

    def _for_team(self, threads: int, users: Mapping[str, str]) -> dict[str, str]:
        """A user's own count that is no larger stays as it is."""
        if not self.are_forced:
            threads = min(threads, max(users_counts(self.outer).values(), default=threads))
        given = {}
        for name in COUNTS:
            if self.ceilings.get(name, threads + 1) > threads and name != self.withheld:
                obeyed = [each for each in (name, *_FALLBACKS.get(name, ())) if each in self.ceilings]
                given[name] = str(min(threads, self.ceilings[obeyed[0]]) if obeyed else threads)
        if self.are_forced or protocol.MKL_DYNAMIC not in users:
            given[protocol.MKL_DYNAMIC] = "FALSE"
        return given


def choose_counts(
    options: Options, workers: int, base: Mapping[str, str], are_wanted: bool, are_forced: bool
) -> Counts:
    outer = {name: base[name] for name in sorted(given_in(base).intersection(COUNTS))}
    are_forced = are_forced or bool(options.team_size)
    if options.keeps_counts:
        mode = KEPT
    elif workers > 1 or options.children or outer or are_wanted or are_forced:
        mode = DIVIDED
    else:
        mode = PLAIN
    ceilings = {} if are_forced else users_counts(users_variables(base))
    return Counts(mode=mode, are_forced=are_forced, ceilings=ceilings, outer=outer)


def _beyond_the_default(placement: Placement, users: Mapping[str, str], has_library: bool) -> dict[str, str]:
    """For what the worker library's default cannot reach. numexpr reads only os.environ."""
    given, threads = {}, placement.threads
    numexprs = {protocol.NUMEXPR_THREADS, *_FALLBACKS[protocol.NUMEXPR_THREADS]}
    if threads < _NUMEXPR_DEFAULT and numexprs.isdisjoint(users):
        given[protocol.NUMEXPR_THREADS] = str(threads)
    if not has_library and threads != len(placement.cpus) and protocol.OMP_NUM_THREADS not in users:
        given[protocol.OMP_NUM_THREADS] = str(threads)
    return given


def users_counts(variables: Mapping[str, str]) -> dict[str, int]:
    """Each count that is set to a number. Of a list for nested teams, that is the first."""
    counts = {}
    for name in (*COUNTS, protocol.GOTO_NUM_THREADS):
        text = variables.get(name, "").partition(",")[0].strip().removeprefix("+")
        if text.isascii() and text.isdecimal() and len(text) < 10 and int(text):
            counts[name] = int(text)
    if counts.get(protocol.OMP_NUM_THREADS) == 1 and _is_torchruns_count(variables):
        del counts[protocol.OMP_NUM_THREADS]
    return counts


def _is_torchruns_count(variables: Mapping[str, str]) -> bool:
    """torchrun sets a count of 1 for several ranks if it was itself started without one."""
    if "TORCHELASTIC_RUN_ID" not in variables or variables.get("LOCAL_WORLD_SIZE") == "1":
        return False
    from ompplace._situation.ranks import launchers_variables

    return protocol.OMP_NUM_THREADS not in launchers_variables(TORCHRUN)
