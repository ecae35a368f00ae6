"""A job's plan as it applies to one program, together with what is preloaded for that."""

from __future__ import annotations

from ompplace import _protocol as protocol
from ompplace._known import known_program
from ompplace._launch.environment import count_variables, place_variables, users_variables, worker_changes
from ompplace._launch.preloads import allocator_preloads, choose_preloads
from ompplace._options import VLLM, given_for, is_off

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping

    from ompplace._cpuset import CpuSet
    from ompplace._launch.environment import Changes
    from ompplace._launch.job import Job
    from ompplace._plan import Placement
    from ompplace._runtime.program import Program

# Python programs that start the real one as a child, and so would be taken for the worker.
_PYTHON_WRAPPERS = ("conda", "pdm", "hatch", "accelerate", "deepspeed")


class Launch:
    """`options` and `plan` are the job's, but for what a `known` program's command says."""

    def __init__(self, job: Job, program: Program, base: Mapping[str, str], cwd: str = "") -> None:
        self.job, self.program, self.base, self.users = job, program, base, users_variables(base)
        self.options, self.plan = job.options, job.plan
        self.known = known_program(program.words)
        self.allocator = allocator_preloads(program, job.options.allocator)
        self._choose(cwd)

    def _choose(self, cwd: str) -> None:
        job, program = self.job, self.program
        if self.known:
            from ompplace._launch.reading import adapt

            self.options, self.plan = adapt(job, self.known, program, cwd)
        self.is_python_wrapper = program.script in _PYTHON_WRAPPERS and not self.known
        bind = self.plan[0].bind
        chosen = choose_preloads(program, self.options.runtime, binds=bind != "none")
        self.preloads, self.runtime_preloads, self.choice = chosen.paths, chosen.runtime_paths, chosen.choice
        self.pins = bind != "threads" or self.choice.accepts_preloads or self.options.bind != "auto"
        self.choice = self.choice._replace(warnings=(*self.choice.warnings, *self._shortfalls()))

    def _shortfalls(self) -> Iterator[str]:
        job, options, choice, bind = self.job, self.options, self.choice, self.plan[0].bind
        if not self.pins:
            yield (
                f"{choice.reason}, so ompplace cannot keep several teams off the same CPUs, and sets only "
                "the mask and the counts; for a program with one team, --bind threads pins it"
            )
        elif bind != "none" and not choice.accepts_preloads and options.children:
            yield f"{choice.reason}, so its workers get their counts, but all share the same CPUs"
        elif bind != "none" and not choice.accepts_preloads:
            yield f"{choice.reason}, so any further team or child gets the same places and counts"
        if self.is_python_wrapper and self.preloads and not (options.inherit or options.children):
            script = self.program.script
            yield (
                f"{script} is taken for the worker, so the programs that it starts get its CPUs but no "
                f"places; put ompplace after {script} on the command line, or add --children N"
            )
        binding = protocol.binding_in(self.users)
        workers = job.plan.workers * (options.children or 1)
        start_alike = job.workers_start_alike or (options.children or 1) > 1
        if bind == "none" and binding and start_alike and job.topology.can_pin:
            yield (
                f"under --bind none your {' and '.join(binding)} puts all {workers} workers on the "
                "same places; unset it, or drop --bind none"
            )

    def changes(self, placement: Placement, job_id: str | None = None) -> Changes:
        """Programs that have the same CPUs and the same `job_id` take turns at the places."""
        facts = {protocol.WORKERS: str(self.plan.workers)}
        preloads = (*self.allocator, *self.preloads)
        if preloads:
            facts[protocol.PRELOAD] = ":".join(preloads)
        if self.preloads:
            facts[protocol.RUNTIME] = ":".join(self.runtime_preloads)
            facts[protocol.INHERIT] = protocol.ON if self.options.inherit else protocol.OFF
            if job_id:
                facts[protocol.JOB] = job_id
        facts |= self._facts_for_vllm(placement)
        if self.options.children:
            from ompplace._launch.parent import parent_facts

            facts |= parent_facts(self, placement)
        return worker_changes(placement, self._given(placement), facts, preloads, self.base)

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

    def _given(self, placement: Placement) -> dict[str, str]:
        choice, given = self.choice, {} if self.options.keeps_counts else count_variables(placement)
        if self.known and not {*self.program.words}.isdisjoint(self.known.pool_flags.split()):
            given.pop(self.known.pool_setting, None)
        if self.pins:
            given |= place_variables(placement, choice.family)
        if placement.children and self.preloads:
            given[protocol.KMP_TOPOLOGY_METHOD] = protocol.FLAT_TOPOLOGY  # runtimes.c says why
        wants_home = self.options.home and not is_off(self.users.get(protocol.HOME, ""))
        worker = placement.children[0] if placement.children else placement
        if worker.bind == "threads" and self.runtime_preloads and wants_home:
            given[protocol.HOME] = protocol.ON
        defaults: Mapping[str, str] = {}
        if choice.family in protocol.KMP_FAMILIES:
            # Unless it is set, joblib and scikit-learn turn this off, and a fork after work then hangs.
            defaults = {protocol.KMP_INIT_AT_FORK: "TRUE", **self.job.kmp_defaults}
        elif choice.preload and not choice.is_users:
            # By default MKL loads libiomp5, and its calls would split between that and our libgomp.
            defaults = {protocol.MKL_THREADING_LAYER: "GNU"}
        return given | {name: value for name, value in defaults.items() if not self.users.get(name)}
