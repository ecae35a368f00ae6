"""Adapts a plan to what a known program's command says."""

import os

from ompplace._errors import PlanError
from ompplace._launch.job import warned_of_far_ranks, with_children
from ompplace._options import KEEP, Options
from ompplace._plan import Placement, Plan, unpinned
from ompplace._planning.children import as_parent
from ompplace._planning.visibility import visible_gpus
from ompplace._programs.known import Known
from ompplace._programs.reading import read_command
from ompplace._runtime.program import Program
from ompplace._situation.situation import Situation
from ompplace._text import counted


def adapt(situation: Situation, plan: Plan, row: Known, program: Program, cwd: str) -> tuple[Options, Plan]:
    """The options and the plan for this command. What is read from it never refuses a launch."""
    options = situation.options
    reading = read_command(row, program.words[1:], program.environ)
    if options.children is not None or options.inherit:
        reading = reading._replace(workers=0)
    elif row.settings_file and os.path.exists(os.path.join(cwd, row.settings_file)):
        reading = reading._replace(workers=None)
    elif reading.has_one_a_gpu:
        gpus = visible_gpus(situation.topology.devices, program.environ).devices
        reading = reading._replace(workers=len(gpus) or None)
    has_own_counts = row.has_own_count or (reading.workers is None and row.limits_threads)
    has_its_way = has_own_counts and options.threads is None
    if has_its_way:
        options = options._replace(threads=KEEP)
    needs_room = reading.workers is None or has_its_way or reading.tasks != 1
    if needs_room and options.bind == "auto" and not options.children:
        plan = plan._replace(placements=tuple(map(unpinned, plan)))
    if reading.workers:
        options = options._replace(children=reading.workers)
        plan = _with_workers(situation, options, plan, f"{row.name}'s {counted(reading.workers, 'worker')}")
        if row.gpu_words and plan.workers == 1 and plan[0].children:
            plan = warned_of_far_ranks(situation, plan, plan[0].children, None, program.environ)
    if reading.tasks != 1 and options.threads is None:
        plan = _shared_by_tasks(plan, reading.tasks)
    return options, plan


def _with_workers(situation: Situation, options: Options, plan: Plan, workers: str) -> Plan:
    count, threads = options.children or 1, options.team_size or 1
    try:
        return with_children(situation, options, plan, count)
    except PlanError:
        cpus = counted(min(len(each.share) for each in plan), "CPU")
        plan = plan._replace(placements=tuple(as_parent(each, threads) for each in plan))
        teams = "" if options.keeps_counts else f", with {counted(threads, 'thread')} each"
        return plan._warned(f"there is no room for {workers} on {cpus}, so they float{teams}")


def _shared_by_tasks(plan: Plan, tasks: int | None) -> Plan:
    """Each task of a worker starts a team of its own."""

    def shared(placement: Placement) -> Placement:
        threads = max(1, placement.threads // tasks) if tasks else 1
        return placement._replace(threads=threads, children=tuple(map(shared, placement.children)))

    return plan._replace(placements=tuple(map(shared, plan)))
