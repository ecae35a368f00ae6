"""What mends a finding, as data. `lines.py` joins all that concern one command into one shell line."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from ompplace import _protocol as protocol
from ompplace._check.process import Process
from ompplace._cpuset import CpuSet
from ompplace._record import Record


class Restart(Record):
    """A new start of the command that `process` belongs to. None removes an option or a variable."""

    process: Process
    options: Mapping[str, object] | None = None  # of `ompplace run`; None if it is not needed
    variables: Mapping[str, str | None] = {}
    inner_variables: Mapping[str, str] = {}  # These go after `ompplace run`, which would replace them.
    first: tuple[str, ...] = ()  # commands that must run before it
    own_count: int = 0  # for the option with which a known program sizes its pool


class Fix(Record):
    """Either `restarts`, which run side by side, or a `line` that works on the live process."""

    restarts: tuple[Restart, ...] = ()
    line: str = ""


def move(pid: int, cpus: CpuSet) -> Fix:
    return Fix(line=f"taskset -a -p -c {cpus} {pid}")


def together(fixes: Iterable[Fix]) -> Fix:
    return Fix(restarts=tuple(each for fix in fixes for each in fix.restarts))


def rerun(
    process: Process,
    options: Mapping[str, object] | None = None,
    variables: Mapping[str, str | None] | None = None,
    inner_variables: Mapping[str, str] | None = None,
    own_count: int = 0,
) -> Fix:
    """Start it under `ompplace run`."""
    again = Restart(
        process=process,
        options=options or {},
        variables=variables or {},
        inner_variables=inner_variables or {},
        own_count=own_count,
    )
    return Fix(restarts=(again,))


def restart(process: Process, variables: Mapping[str, str | None], first: Iterable[str] = ()) -> Fix:
    """Start it as before, with other variables."""
    return Fix(restarts=(Restart(process=process, variables=variables, first=tuple(first)),))


def with_our_preload(process: Process, entries: Iterable[str] | None = None) -> Fix:
    """Without these entries of LD_PRELOAD, or without any runtime. ompplace adds its own libraries again."""

    def is_ours(entry: str) -> bool:
        return protocol.is_our_library(entry) or (
            "--allocator" in process.flags and bool(protocol.allocator_of(entry))
        )

    listed = process.preloads
    unwanted = set(filter(protocol.family_of, listed) if entries is None else entries)
    kept = [entry for entry in listed if entry not in unwanted and not is_ours(entry)]
    variables = {protocol.LD_PRELOAD: ":".join(kept) or None} if unwanted or process.is_wiped else {}
    return rerun(process, {"--runtime": None}, variables)
