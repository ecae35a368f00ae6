"""Makes the launch of an ordinary program."""

from __future__ import annotations

from ompplace import _protocol as protocol
from ompplace._launch.counts import PLAIN, choose_counts, users_counts
from ompplace._launch.environment import users_variables
from ompplace._launch.job import Job
from ompplace._launch.launch import Launch
from ompplace._launch.preloads import Preloads, allocator_preloads, choose_preloads, runtime_choice
from ompplace._launch.shortfalls import file_shortfalls, pinning_shortfalls, places_shortfalls
from ompplace._launch.spin import requested_spin, spin_shortfalls, variables_to_sleep
from ompplace._machine.cgroup import read_memory_limit
from ompplace._options import Options, is_off, options_as_text
from ompplace._plan import Plan
from ompplace._planning.teams import as_alone, with_siblings
from ompplace._process import procfs
from ompplace._programs.known import known_program
from ompplace._runtime.choice import Choice, users_preloads
from ompplace._runtime.program import Program
from ompplace._tree import Folder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

_MOST_SPARE_MEGABYTES = 60
_SPARE_PART_OF_LIMIT = 0.01


def ordinary_launch(job: Job, program: Program, base: Mapping[str, str], cwd: str) -> Launch:
    options, plan, users, known = job.options, job.plan, users_variables(base), known_program(program.words)
    if known:
        from ompplace._launch.known import adapt

        options, plan = adapt(job.situation, plan, known, program, cwd)
    counts = choose_counts(options, plan.workers, base, job.sets_counts, job.forces_counts)
    is_plain = job.is_plain and not options.children
    if is_plain:
        plan = as_alone(job.topology, options, plan)
    elif counts.mode == PLAIN and not options.smt:
        wanted = users_counts(users_variables(program.environ))
        wanted.pop(protocol.NUMEXPR_LIMIT, None)
        plan = with_siblings(job.topology, plan, max(wanted.values(), default=0))
    counts = counts.fitted(
        job.topology, options, plan, known.setting_given_by(program.words) if known else ""
    )

    spin, bind = requested_spin(options.spin, users), plan[0].bind
    takes_any_cores = bind in ("threads", "strict") and job.may_take_any_cores and not options.children
    if takes_any_cores and bind == "strict":
        from ompplace._launch.strict import on_free_cores

        plan = on_free_cores(job.topology, plan)
    allocator = allocator_preloads(program, options.allocator)
    # Strict places are spelled for the runtime, a native parent is known by its use of one, and the user's
    # own may be missing or clash.
    needs_survey = bind == "strict" or (bool(options.children) and program.kind == "native")
    needs_survey |= any(map(protocol.family_of, users_preloads(program.environ)))
    choice = runtime_choice(program, options.runtime, job.preloads_runtime and bind != "none", needs_survey)
    # Only the worker library can pin, give a count as a default, or make a team give way.
    cannot_bind = bool(job.topology.forbidden_calls) and options.bind != "none"
    needs_library = bind != "none" or cannot_bind or counts.has_default or spin == protocol.SPIN_AUTO
    preloads = choose_preloads(choice, needs_library)
    choice = preloads.choice
    # A place list would put all the teams of such a program on the same CPUs, so it must be asked for.
    may_list_places = bind != "threads" or choice.accepts_preloads or options.bind != "auto"

    facts = launch_facts(job.options, plan) | _library_facts(preloads, options, job.id, plan.workers)
    if is_plain:
        facts[protocol.ROLE] = protocol.PLAIN
    if options.children:
        from ompplace._launch.parent import parent_facts

        facts |= parent_facts(options.children, program, known, preloads, base)
    settings = _library_settings(options, plan, spin, users) if preloads.paths else {}
    shortfalls = [
        *pinning_shortfalls(choice, bind, may_list_places, bool(options.children)),
        *spin_shortfalls(options.spin, users, preloads),
        *file_shortfalls(base, preloads),
        *places_shortfalls(job.situation, plan, options.children or 1, users),
    ]
    return Launch(
        topology=job.topology,
        options=options,
        plan=plan,
        base=base,
        known=known,
        preloads=preloads,
        counts=counts,
        allocator=allocator,
        may_list_places=may_list_places,
        may_take_any_cores=takes_any_cores,
        is_plain=is_plain,
        inner_variables={name: value for name, value in program.environ.items() if base.get(name) != value},
        settings=settings | _runtime_settings(choice, spin, job.kmp_defaults, users),
        facts=facts,
        shortfalls=tuple(shortfalls),
    )


def launch_facts(options: Options, plan: Plan) -> dict[str, str]:
    return {
        protocol.WORKERS: str(plan.workers),
        protocol.OPTIONS_FIELD: options_as_text(options),
        protocol.RESERVED_FIELD: str(plan.reserved),
    }


def _library_facts(preloads: Preloads, options: Options, job_id: str, workers: int) -> dict[str, str]:
    if not preloads.paths:
        return {}
    return {
        protocol.JOB_FIELD: job_id,
        protocol.INHERIT_FIELD: protocol.ON if options.inherit else "",
        protocol.RUNTIME_FIELD: ":".join(preloads.runtime_paths),
        protocol.SEPARATE_POOLS_FIELD: protocol.ON if options.runtime == "none" else "",
        protocol.FILTERS_FIELD: procfs.status("self", "Seccomp_filters")[0] or "0",
        protocol.SPARE_MEMORY_FIELD: "" if options.allocator else str(_spare_megabytes(workers)),
    }


def _spare_megabytes(workers: int) -> int:
    """How much freed memory a worker may keep for its next step."""
    part_of_limit = read_memory_limit(Folder("/")) * _SPARE_PART_OF_LIMIT / workers
    return int(min(_MOST_SPARE_MEGABYTES, part_of_limit / 2**20))


def _library_settings(
    options: Options, plan: Plan, spin: str | None, users: Mapping[str, str]
) -> dict[str, str]:
    settings = {protocol.SPIN: spin or protocol.SPIN_AUTO}
    if plan[0]._first_worker.bind == "threads" and options.home and not is_off(users.get(protocol.HOME, "")):
        settings[protocol.HOME] = protocol.ON
    return settings


def _runtime_settings(
    choice: Choice, spin: str | None, kmp_defaults: Mapping[str, str], users: Mapping[str, str]
) -> dict[str, str]:
    settings = variables_to_sleep(users) if spin == protocol.SPIN_NEVER else {}
    defaults: Mapping[str, str] = {}
    if choice.family in protocol.KMP_FAMILIES:
        defaults = {} if spin == protocol.SPIN_NEVER else kmp_defaults
    elif choice.preload and not choice.is_users:
        # By default MKL loads libiomp5, which would be a second pool beside our libgomp's.
        defaults = {protocol.MKL_THREADING_LAYER: "GNU"}
    return settings | {name: value for name, value in defaults.items() if not users.get(name)}
