"""Reads the records that processes have left in the file of OMPPLACE_REPORT. _native/report.c writes them."""

import json
from dataclasses import dataclass, fields
from typing import get_args, get_origin

from ompplace._errors import Error

_LONGEST_LINE = 4096


@dataclass
class ProcessRecord:
    """Times are in milliseconds. `observed`, `ran` and `waited` are sums over the threads of busy teams."""

    pid: int
    parent: int
    group: int
    is_fork: int
    program: str
    options: str
    cpus: str
    runtimes: list[str]
    cures: list[str]
    sizes: list[int]
    start: int
    end: int
    busy_from: int
    busy_until: int
    pinned: int
    unpinned: int
    giving_way: int
    sleeping: int
    observed: int
    ran: int
    waited: int
    user: int
    kernel: int
    threads: int
    primaries: int
    faults: int
    peak_kilobytes: int

    @property
    def busy(self) -> int:
        return self.pinned + self.unpinned + self.giving_way + self.sleeping


def _fits(value: object, kind: object) -> bool:
    if get_origin(kind) is list:
        return isinstance(value, list) and all(_fits(item, *get_args(kind)) for item in value)
    return type(value) is kind and (not isinstance(value, int) or 0 <= value < 10**14)


def _record_in(line: str) -> ProcessRecord | None:
    try:
        given = json.loads(line)
        values = {field.name: given[field.name] for field in fields(ProcessRecord)}
    except (ValueError, KeyError, TypeError, RecursionError):
        return None
    is_sound = all(_fits(values[field.name], field.type) for field in fields(ProcessRecord))
    return ProcessRecord(**values) if is_sound and given.get("format") == 1 else None


def read_records(path: str) -> tuple[list[ProcessRecord], int]:
    """The last record of each process, and the number of damaged lines."""
    records, damaged = {}, 0
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        for line in filter(str.strip, iter(lambda: file.readline(_LONGEST_LINE), "")):
            if record := _record_in(line):
                records[record.pid, record.start] = record
            else:
                damaged += 1
            if damaged > 1000 and not records:
                break
    if damaged and not records:
        raise Error(f"{path!r:.80} holds no record; name the file that OMPPLACE_REPORT named")
    return list(records.values()), damaged
