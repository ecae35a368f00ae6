"""Reads a known program's command as that program would, and adapts the plan to it."""

from __future__ import annotations

import os

from ompplace._errors import PlanError
from ompplace._options import KEEP
from ompplace._plan import unpinned
from ompplace._planning.children import as_parent
from ompplace._planning.visibility import visible_gpus
from ompplace._record import Record
from ompplace._text import counted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping, Sequence

    from ompplace._launch.job import Job
    from ompplace._options import Options
    from ompplace._plan import Placement, Plan
    from ompplace._programs.known import Known
    from ompplace._runtime.program import Program

_MOST_WORKERS = 65536


class Reading(Record):
    """`workers` is 0 if the program works in its own process. It is None if `source` hides the number."""

    workers: int | None = 0
    source: str = ""
    has_one_a_gpu: bool = False
    tasks: int | None = 1  # threads of one worker that compute at once; None for one a CPU


def adapt(job: Job, row: Known, program: Program, cwd: str) -> tuple[Options, Plan]:
    """The options and the plan for this command. What is read from it never refuses a launch."""
    options, plan = job.options, job.plan
    reading = read_command(row, program.words[1:], program.environ, cwd)
    if reading.has_one_a_gpu:
        reading = reading._replace(
            workers=len(visible_gpus(job.topology.devices, program.environ).devices) or None
        )
    has_its_way = row.has_own_count and options.threads is None
    if options.children is not None or options.inherit:
        reading = reading._replace(workers=0)
    if reading.workers is None:
        has_its_way = row.limits_threads and options.threads is None
        plan = _warned(
            plan,
            f"the number of {row.name}'s workers cannot be read from {reading.source}, so they all share "
            "the same CPUs; give it with --children N",
        )
    if has_its_way:
        options = options._replace(threads=KEEP)
    needs_room = reading.workers is None or has_its_way or reading.tasks != 1
    if needs_room and options.bind == "auto" and not options.children:
        plan = plan._replace(placements=tuple(map(unpinned, plan)))
    if reading.workers:
        options = options._replace(children=reading.workers)
        plan = _with_workers(job, options, plan, f"{row.name}'s {counted(reading.workers, 'worker')}")
        if row.gpu_words and plan.workers == 1 and plan[0].children:
            plan = job.warned_of_far_ranks(plan, plan[0].children)
    if reading.tasks != 1 and options.threads is None:
        plan = _shared_by_tasks(plan, reading.tasks)
    return options, plan


def _warned(plan: Plan, message: str) -> Plan:
    return plan._replace(warnings=(*plan.warnings, message))


def _with_workers(job: Job, options: Options, plan: Plan, workers: str) -> Plan:
    count, threads = options.children or 1, options.team_size or 1
    try:
        return job.with_children(options, plan, count)
    except PlanError:
        cpus = counted(min(len(each.share) for each in plan), "CPU")
        plan = plan._replace(placements=tuple(as_parent(each, threads) for each in plan))
        teams = "" if options.keeps_counts else f", with {counted(threads, 'thread')} each"
        return _warned(plan, f"there is no room for {workers} on {cpus}, so they float{teams}")


def _shared_by_tasks(plan: Plan, tasks: int | None) -> Plan:
    """Each task of a worker starts a team of its own."""

    def shared(placement: Placement) -> Placement:
        threads = max(1, placement.threads // tasks) if tasks else 1
        return placement._replace(threads=threads, children=tuple(map(shared, placement.children)))

    return plan._replace(placements=tuple(map(shared, plan)))


def read_command(row: Known, words: Sequence[str], environ: Mapping[str, str], cwd: str = "") -> Reading:
    if not row.flags:
        return Reading()
    given = dict(
        [*_options_in(row, environ.get(row.argument_variable, "").split()), *_options_in(row, words)]
    )
    tasks = (_number(given.get(row.tasks_flag, "")) or None) if row.tasks_flag else 1
    source, text = _source_of_count(row, given, environ, cwd)
    workers = _number(text)
    if workers == 0 and row.zero_is_unlimited:
        workers = None
    starts_none = (
        workers == 1 and row.alone_unless is not None and not given.keys() & row.alone_unless.split()
    )
    if starts_none or given.keys() & row.alone_with.split():
        workers = 0
    return Reading(workers=workers, source=source, tasks=tasks, has_one_a_gpu=text in row.gpu_words.split())


def _source_of_count(
    row: Known, given: Mapping[str, str], environ: Mapping[str, str], cwd: str
) -> tuple[str, str]:
    """Where the program takes its number of workers from, and the text there."""
    flag = row.flags.split()[0]
    if flag in given:
        return f"`{flag} {given[flag]:.20}".strip() + "`", given[flag]
    if given.keys() & row.settings_flags.split():
        return "its file of settings", ""
    if row.settings_file and os.path.exists(os.path.join(cwd, given.get("--chdir", ""), row.settings_file)):
        return row.settings_file, ""
    for name in row.variables.split():
        if environ.get(name):
            return f"{name}={environ[name]:.20}", environ[name]
    return "its default", str(row.default)


def _number(text: str) -> int | None:
    text = text.strip("'\" ").removeprefix("+")
    return min(int(text), _MOST_WORKERS) if text.isdecimal() and len(text) < 20 else None


def _options_in(row: Known, words: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each option with its value. Any spelling of the number of workers comes as the row's first."""
    flags, rest = row.flags.split(), list(words)
    ends_at_operand = row.valued_words is not None or row.switch_words is not None
    while rest and (word := rest.pop(0)) != "--":
        if word.startswith("--"):
            option, equals, value = word.partition("=")
            is_count = _is_one_of(option, row.flags)
            has_value = is_count or _long_has_value(row, option)
        elif word.startswith("-"):
            option, value = _short_option(row, word)
            is_count, equals = option in flags, value
            has_value = is_count or (len(option) == 2 and option[1] in row.valued_letters)
        elif ends_at_operand:
            return
        else:
            continue
        if has_value and not equals and rest:
            value = rest.pop(0)
        yield flags[0] if is_count else option, value


def _short_option(row: Known, word: str) -> tuple[str, str]:
    """The option that ends a group such as -rP4, and the rest of the word."""
    for at, letter in enumerate(word[1:], 1):
        if letter in row.valued_letters + row.attached_letters or f"-{letter}" in row.flags.split():
            return f"-{letter}", word[at + 1 :].removeprefix("=")
    return word, ""


def _is_one_of(option: str, names: str) -> bool:
    """getopt and argparse take any prefix that is unique. These programs' prefixes are from five letters."""
    return any(name == option or (len(option) >= 7 and name.startswith(option)) for name in names.split())


def _long_has_value(row: Known, option: str) -> bool:
    if row.switch_words is not None:
        return not _is_one_of(option.replace("_", "-"), row.switch_words)
    return _is_one_of(option, f"{row.valued_words or ''} {row.tasks_flag} {row.settings_flags} --chdir")
