"""A job's plan as it applies to one program, together with what is preloaded for that."""

from __future__ import annotations

import os

from ompplace import _protocol as protocol
from ompplace._launch.counts import COUNTS, counts_within, for_pools_in_python, limits_in, users_counts
from ompplace._launch.environment import given_in, place_variables, users_variables, worker_changes
from ompplace._launch.preloads import allocator_preloads, choose_preloads
from ompplace._launch.spin import requested_spin, standing_against, variables_to_sleep
from ompplace._options import VLLM, given_for, is_off
from ompplace._planning.teams import with_siblings
from ompplace._programs.known import known_program

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping

    from ompplace._cpuset import CpuSet
    from ompplace._launch.environment import Changes
    from ompplace._launch.job import Job
    from ompplace._plan import Placement
    from ompplace._runtime.program import Program


class Launch:
    """`options` and `plan` are the job's, but for what a `known` program's command says.

    `ceilings` are the user's counts, unless --threads beats them. `outer_counts` are those of a launch around
    this one.
    """

    def __init__(self, job: Job, program: Program, base: Mapping[str, str], cwd: str = "") -> None:
        self.job, self.program, self.base, self.users = job, program, base, users_variables(base)
        self.options, self.plan = job.options, job.plan
        self.known = known_program(program.words)
        self.ceilings = {} if job.forces_counts else users_counts(self.users)
        self.outer_counts = {name: base[name] for name in sorted(given_in(base).intersection(COUNTS))}
        self.spin = requested_spin(job.options.spin, self.users)
        self.allocator = allocator_preloads(program, job.options.allocator)
        self._choose(cwd)

    def _choose(self, cwd: str) -> None:
        job, program = self.job, self.program
        if self.known:
            from ompplace._launch.reading import adapt

            self.options, self.plan = adapt(job, self.known, program, cwd)
        if self.is_plain and not self.options.smt:
            wanted = users_counts(users_variables(program.environ))
            wanted.pop(protocol.NUMEXPR_LIMIT, None)
            self.plan = with_siblings(job.topology, self.plan, max(wanted.values(), default=0))
        bind = self.plan[0].bind
        needs_library = self._has_default or self.spin == protocol.SPIN_AUTO
        chosen = choose_preloads(program, self.options.runtime, bind != "none", needs_library)
        self.preloads, self.runtime_preloads, self.choice = chosen.paths, chosen.runtime_paths, chosen.choice
        self.preload_warnings = self.choice.warnings
        self.pins = bind != "threads" or self.choice.accepts_preloads or self.options.bind != "auto"
        self.choice = self.choice._replace(warnings=(*self.choice.warnings, *self._shortfalls()))

    @property
    def divides(self) -> bool:
        """Whether the command, or each of its workers, gets counts in its variables."""
        options = self.options
        is_one_of_several = self.plan.workers > 1 or bool(options.children)
        is_asked = bool(options.team_size) or self.job.sets_counts
        return not options.keeps_counts and (is_one_of_several or bool(self.outer_counts) or is_asked)

    @property
    def is_plain(self) -> bool:
        return not self.divides and not self.options.keeps_counts

    @property
    def _has_default(self) -> bool:
        """Whether a pool would start more threads than the plan has, going by the mask or by the host."""
        placement = self.plan[0]
        is_too_few = placement.threads < max(len(placement.cpus), len(self.job.topology.cores))
        return self.is_plain and is_too_few and not self._has_pool_flag

    @property
    def _has_pool_flag(self) -> bool:
        return bool(self.known and {*self.program.words} & {*self.known.pool_flags.split()})

    def _shortfalls(self) -> Iterator[str]:
        job, options, choice, bind = self.job, self.options, self.choice, self.plan[0].bind
        if not self.pins:
            yield (
                f"{choice.reason}, so ompplace cannot keep several teams off the same CPUs, and sets only "
                "the mask; for a program with one team, --bind threads pins it"
            )
        elif bind != "none" and not choice.accepts_preloads and options.children:
            yield f"{choice.reason}, so its workers get their counts, but all share the same CPUs"
        elif bind in ("threads", "strict") and not choice.accepts_preloads:
            yield f"{choice.reason}, so any further team or child gets the same places"
        if own := standing_against(options.spin, self.users):
            yield f"your {' and '.join(own)} stands; for --spin {options.spin} to have its effect, unset it"
        elif options.spin == protocol.SPIN_AUTO and not self.preloads:
            yield f"{choice.reason}, so its teams cannot give way; --spin never makes them sleep at once"
        if debug_file := self.base.get(protocol.DEBUG_FILE):
            target = debug_file if os.path.exists(debug_file) else os.path.dirname(debug_file) or "."
            if not self.preloads:
                yield f"{protocol.DEBUG_FILE} is not written, since nothing is preloaded"
            elif os.path.isdir(debug_file) or not os.access(target, os.W_OK):
                yield f"{protocol.DEBUG_FILE}={debug_file!r:.80} cannot be written; name another file"
        binding = protocol.binding_in(self.users)
        workers = job.plan.workers * (options.children or 1)
        start_alike = job.workers_start_alike or (options.children or 1) > 1
        if bind == "none" and binding and start_alike and job.topology.can_pin:
            yield (
                f"under --bind none your {' and '.join(binding)} puts all {workers} workers on the "
                "same places; unset it, or drop --bind none"
            )

    def changes(self, placement: Placement, job_id: str | None = None, as_variables: bool = False) -> Changes:
        """Parents with the same CPUs and `job_id` share their placements.

        `as_variables` is for a caller that starts the worker itself. It adds the counts and a place list.
        """
        facts = {protocol.WORKERS: str(self.plan.workers)}
        preloads = (*self.allocator, *self.preloads)
        if preloads:
            facts[protocol.PRELOAD] = ":".join(preloads)
        if self.preloads:
            facts[protocol.RUNTIME] = ":".join(self.runtime_preloads)
            facts[protocol.INHERIT] = protocol.ON if self.options.inherit else protocol.OFF
            if placement.bind in ("threads", "strict"):
                facts[protocol.TEAM] = str(placement.team)
            if self.choice.replaces_spinner:
                facts[protocol.REPLACES_SPINNER] = protocol.ON
            if job_id:
                facts[protocol.JOB] = job_id
        facts |= self._facts_for_vllm(placement)
        if self.options.children:
            from ompplace._launch.parent import parent_facts

            facts |= parent_facts(self, placement)
        given, removed = self._settings(placement, as_variables), []
        if self.divides or (as_variables and self.is_plain):
            given = self._counts(placement) | given
            removed = [*protocol.RIVAL_COUNTS, *(limits_in(self.users) if self.job.forces_counts else ())]
        elif self.options.keeps_counts:
            given = self.outer_counts | given
        elif self._has_default:
            given = self._defaults_as_variables(placement) | given
            if self.preloads:
                facts[protocol.DEFAULT_THREADS] = str(placement.threads)
        given |= self._for_joblib(placement)
        return worker_changes(placement, given, facts, preloads, self.base, removed)

    def _counts(self, placement: Placement) -> dict[str, str]:
        outer = [] if self.job.forces_counts else users_counts(self.outer_counts).values()
        given = counts_within(min(placement.threads, max(outer, default=placement.threads)), self.ceilings)
        if self.job.forces_counts or protocol.MKL_DYNAMIC not in self.users:
            given[protocol.MKL_DYNAMIC] = "FALSE"
        if self.known and self._has_pool_flag:
            given.pop(self.known.pool_setting, None)
        return given

    def _defaults_as_variables(self, placement: Placement) -> dict[str, str]:
        """Under a quota or a claim, for what the worker library's default cannot reach."""
        if not self.job.topology.quota and not self.options.claim:
            return {}
        given = for_pools_in_python(placement.threads, self.users)
        is_mask_enough = placement.threads == len(placement.cpus)
        if not (self.preloads or is_mask_enough or protocol.OMP_NUM_THREADS in self.users):
            given[protocol.OMP_NUM_THREADS] = str(placement.threads)
        return given

    def _for_joblib(self, placement: Placement) -> dict[str, str]:
        """joblib, and LightGBM through it, know the mask and a cgroup's whole quota, but no grant."""
        quota, options = self.job.topology.quota, self.options
        if not quota or options.keeps_counts or protocol.JOBLIB_CPUS in self.users:
            return {}
        cpus = max(placement.threads, int(quota) // (self.plan.workers * (options.children or 1)))
        return {protocol.JOBLIB_CPUS: str(cpus)} if cpus < len(placement.cpus) else {}

    def _facts_for_vllm(self, placement: Placement) -> dict[str, str]:
        """Any script may turn out to start a vLLM, whose plugin then plans afresh in the command's share."""
        facts, given = {}, self.passed_options()
        if given or self.job.has_chosen_cpus:
            from ompplace._launch.passed import options_facts

            facts = options_facts(given, self.job.has_chosen_cpus)
        share = self.share_of(placement)
        if share != placement.cpus and placement.bind != "none" and not self.options.children:
            facts[protocol.SHARE] = str(share)
        return facts

    def share_of(self, placement: Placement) -> CpuSet:
        """Reserved cores are a lone command's to use. Among several they are nobody's."""
        return placement.share | self.plan.reserved if self.plan.workers == 1 else placement.share

    def passed_options(self) -> dict[str, object]:
        given = given_for(VLLM, self.job.options)
        if self.plan.workers > 1:
            given.pop("reserve", None)
        if self.job.options.claim and self.job.topology.quota:  # Claimed cores are not shared with strangers.
            given.setdefault("bind", "threads")
        return given

    def _settings(self, placement: Placement, as_variables: bool) -> dict[str, str]:
        """For the runtime. Without the worker library, a place list puts all teams on the same CPUs."""
        choice = self.choice
        needs_list = as_variables or placement.bind == "strict" or not self.preloads
        given = place_variables(placement, choice.family) if self.pins and needs_list else {}
        wants_home = self.options.home and not is_off(self.users.get(protocol.HOME, ""))
        worker = placement.children[0] if placement.children else placement
        if worker.bind == "threads" and self.preloads and wants_home:
            given[protocol.HOME] = protocol.ON
        if self.preloads:
            given[protocol.SPIN] = self.spin or protocol.SPIN_AUTO
        never_spins = self.spin == protocol.SPIN_NEVER
        if never_spins:
            given |= variables_to_sleep(self.users)
        defaults: Mapping[str, str] = {}
        if choice.family in protocol.KMP_FAMILIES:
            # Unless it is set, joblib and scikit-learn turn this off, and a fork after work then hangs.
            defaults = {protocol.KMP_INIT_AT_FORK: "TRUE", **({} if never_spins else self.job.kmp_defaults)}
        elif choice.preload and not choice.is_users:
            # By default MKL loads libiomp5, and its calls would split between that and our libgomp.
            defaults = {protocol.MKL_THREADING_LAYER: "GNU"}
        return given | {name: value for name, value in defaults.items() if not self.users.get(name)}
