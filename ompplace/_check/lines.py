"""Writes the shell lines that mend findings. All that concern one job get the same line.

A line never holds the user's own command, which may have secrets, and which could not be rebuilt truly.
"""

import math
import os
import sys
from collections.abc import Mapping

from ompplace._check.diagnosis import Fix
from ompplace._check.origins import is_engine, is_notebook, workers_of
from ompplace._check.process import Process
from ompplace._check.sample import Sample
from ompplace._options import given_in_text, option_words
from ompplace._runtime.program import find_executable
from ompplace._text import shell_word

# An option of a fix takes the place of these of the user's.
_REPLACES = {
    "cpus": ("map", "near", "claim", "wait", "threads"),
    "claim": ("map", "near", "cpus", "threads"),
    "children": ("inherit", "threads"),
}


def our_command(*words: object) -> str:
    found = find_executable("ompplace", os.environ)
    return " ".join(["ompplace" if found else f"{shell_word(sys.executable)} -m ompplace", *map(str, words)])


def restart_line(origin: Process, fixes: list[tuple[Process, Fix]], sample: Sample) -> str:
    """For the job that `origin` starts, with the fix for each of its processes. The first counts most."""
    variables = {name: value for _, fix in reversed(fixes) for name, value in fix.variables.items()}
    inner = {name: value for _, fix in reversed(fixes) for name, value in fix.inner_variables.items()}
    words = _env(variables)
    needs_run = origin.is_planned or any(fix.options is not None for _, fix in fixes)
    if needs_run and not is_notebook(origin):
        options = _options(origin, fixes, sample)
        needed = {name: value for name, value in options.items() if (name, str(value)) != ("workers", "1")}
        words.append(our_command("run", *map(shell_word, option_words(needed)), "--"))
    first = dict.fromkeys(command for _, fix in fixes for command in fix.first)
    return " && ".join([*first, " ".join([*words, *_env(inner), "YOUR_COMMAND"])])


def cell_line(kernel: Process, fix: Fix) -> str:
    """A kernel cannot be started by hand, and its state is what the user wants to keep."""
    given = {name: value for name, value in (fix.options or {}).items() if value is not None}
    keywords = [
        f"{name}={value if isinstance(value, int) else str(value)!r}" for name, value in given.items()
    ]
    return f"# in a cell of process {kernel.pid}: import ompplace; ompplace.place({', '.join(keywords)})"


def _options(origin: Process, fixes: list[tuple[Process, Fix]], sample: Sample) -> dict[str, object]:
    """Each fix's options make sense only together, so those of one fix are taken."""
    removed = {name for _, fix in fixes for name, value in (fix.options or {}).items() if value is None}
    for_workers = _for_workers(origin, sample)
    wanted: dict[str, object] = {}
    for process, fix in fixes:
        options = {name: value for name, value in (fix.options or {}).items() if value is not None}
        if for_workers is not None:  # What suits one of its workers says nothing of them all.
            is_for_the_job = process is origin or options.keys() & {"claim", "reserve"}
            dropped = {"bind", "threads"} if is_for_the_job else set(options)
            options = {name: value for name, value in options.items() if name not in dropped}
        if not wanted or "claim" in options:  # That keeps two jobs apart, which matters most.
            wanted = options
    wanted |= for_workers or {}
    removed.update(*(_REPLACES.get(name, ()) for name in wanted))
    before: dict[str, object] = {**given_in_text(origin.options)}
    if removed & before.keys() & {"map", "near"}:
        before["workers"] = origin.workers
    options = {name: value for name, value in before.items() if name not in removed} | wanted
    if "claim" in wanted:  # `run` would refuse one that is too small for all its processes.
        processes = math.prod(int(str(options.get(name) or 1)) for name in ("workers", "children"))
        cores = len(sample.cores(sample.reach(origin)))
        options["claim"] = max(int(str(wanted["claim"])), min(processes, cores))
    return options


def _for_workers(origin: Process, sample: Sample) -> dict[str, object] | None:
    """None unless it is a parent, which leaves the computing to several workers."""
    if is_engine(origin, sample):
        return {}
    workers = len(workers_of(origin, sample))
    if workers < 2 or (len(origin.busy) > 1 and origin.computes):
        return None
    if workers <= len(origin.planned or sample.reach(origin)):
        return {"children": workers}
    return {"threads": 1}


def _env(variables: Mapping[str, str | None]) -> list[str]:
    words = [f"-u {name}" for name, value in variables.items() if value is None]
    words += [f"{name}={shell_word(value)}" for name, value in variables.items() if value is not None]
    return ["env", *words] if words else []
