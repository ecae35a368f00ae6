"""Shell lines that mend a finding."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Mapping

from ompplace import _protocol as protocol
from ompplace._check.process import Process
from ompplace._check.sample import Sample
from ompplace._cpuset import CpuSet
from ompplace._process import procfs
from ompplace._record import Record
from ompplace._runtime.program import find_executable
from ompplace._text import shell_word

_POOL_MARKS = ("--multiprocessing-fork", "popen_loky", "multiprocessing.forkserver")
_SECRET_MARKS = ("token", "secret", "password", "passwd", "api-key", "api_key", "apikey", "credential")
_LONGEST_COMMAND = 2000


class Fix(Record):
    """A shell line. One that `restarts` the program can be run only once the program has been stopped."""

    line: str
    restarts: bool


def move(pid: int, cpus: CpuSet) -> Fix:
    return Fix(line=f"taskset -a -p -c {cpus} {pid}", restarts=False)


def together(fixes: Iterable[Fix]) -> Fix:
    """Restarts that run side by side."""
    return Fix(line=" & ".join(fix.line for fix in fixes), restarts=True)


def origin(process: Process, sample: Sample) -> Process:
    """What a user would start again: not a pool's worker or a fork, but its parent."""
    for each in sample.lineage(process):
        parent = sample.parent_of(each)
        spawned = any(mark in word for word in each.command for mark in _POOL_MARKS)
        if not parent or not (spawned or parent.command == each.command):
            break
    return each


def _is_secret(word: str) -> bool:
    name = word.partition("=")[0].lower()
    return name.endswith(_SECRET_MARKS) and (word.startswith("-") or "=" in word)


def command_line(process: Process) -> str:
    """Its own command, less what looks secret, since reports get posted."""
    words, hide = [], False
    for word in process.command:
        name, equals, _ = word.partition("=")
        words.append("SECRET" if hide else f"{name}=SECRET" if equals and _is_secret(word) else word)
        hide = not hide and not equals and _is_secret(word)
    line = " ".join(map(shell_word, words))
    # setproctitle overwrites the command, and pads it with empty words.
    retitled = not words[0] or "::" in words[0] or words[-2:] == ["", ""]
    return "YOUR_COMMAND" if retitled or len(line) > _LONGEST_COMMAND else line


def rerun(
    process: Process,
    sample: Sample,
    *options: object,
    variables: Mapping[str, str | None] | None = None,
    inside: str = "",
) -> Fix:
    """Start it under `ompplace run`, with `variables` set, or unset where None, and behind `inside`."""
    found = find_executable("ompplace", os.environ)
    runner = "ompplace" if found else f"{shell_word(sys.executable)} -m ompplace"
    return restart(
        process, sample, variables or {}, " ".join([runner, "run", *map(str, options), "--", inside]).rstrip()
    )


def restart(process: Process, sample: Sample, variables: Mapping[str, str | None], runner: str = "") -> Fix:
    process = origin(process, sample)
    words = ["env"] if variables else []
    words += [f"-u {name}" for name, value in variables.items() if value is None]
    words += [f"{name}={shell_word(value)}" for name, value in variables.items() if value is not None]
    line = " ".join(filter(None, [*words, runner, command_line(process)]))
    folder = procfs.working_folder(process.folder)
    if folder and folder != procfs.working_folder("self"):
        line = f"cd {shell_word(folder)} && {line}"
    return Fix(line=line, restarts=True)


def preload_without(process: Process, entries: Iterable[str] | None = None) -> dict[str, str | None]:
    """LD_PRELOAD without these entries, or without any runtime. ompplace adds its own libraries again."""
    listed = process.preloads
    unwanted = set(filter(protocol.family_of, listed) if entries is None else entries)
    kept = [entry for entry in listed if entry not in unwanted and not protocol.is_our_library(entry)]
    return {protocol.LD_PRELOAD: ":".join(kept) or None} if unwanted else {}
