"""A check's report as text."""

from __future__ import annotations

import os

from ompplace import _protocol as protocol
from ompplace._check import Examination, Finding, ProcessReport
from ompplace._cpuset import CpuSet
from ompplace._text import brief, byte_size, counted, printable
from ompplace.cli._output import BOLD, DIM, GREEN, RED, YELLOW, Painter, table, wrapped
from ompplace.cli.render.cpu_map import draw

_MOST_PROCESSES = 12
_MOST_GROUPS = 5
_OURS = (protocol.PREFIX, protocol.LD_PRELOAD)  # shown as the plan and the runtimes


def render(examination: Examination, paint: Painter) -> str:
    report = examination.report
    flagged = {pid for finding in report.findings for pid in finding.pids}
    by_interest = sorted(report.processes, key=lambda each: (each.pid not in flagged, -each.busy))
    shown = {each.pid for each in by_interest[:_MOST_PROCESSES]}
    blocks = [_process(each, each.pid in flagged, paint) for each in report.processes if each.pid in shown]
    rest = by_interest[_MOST_PROCESSES:]
    if rest:
        blocks.append(
            [f"and {len(rest)} more processes, {sum(bool(p.busy) for p in rest)} busy; --json has all"]
        )
    blocks.append(_map(examination, paint))
    blocks += [
        _finding(finding, diagnosis.also, paint)
        for finding, diagnosis in zip(report.findings, examination.diagnoses, strict=True)
    ]
    faults = sum(finding.severity == "fault" for finding in report.findings)
    verdict = paint(counted(faults, "fault"), RED) if faults else paint("no fault", GREEN)
    idle = "" if any(each.busy for each in report.processes) else "; no thread was busy"
    blocks.append([*(f"note: {note}" for note in report.notes), f"{verdict} in {report.seconds:.2f} s{idle}"])
    return "\n\n".join("\n".join(block) for block in blocks)


def _process(process: ProcessReport, with_variables: bool, paint: Painter) -> list[str]:
    title = paint(f"process {process.pid} ({printable(process.name)})", BOLD)
    if not process.threads:
        return [f"{title}: a zombie, which its parent has not collected"]
    rank = (
        process.variables.get(protocol.RANK)
        if protocol.role_in(process.variables) == protocol.WORKER
        else None
    )
    lines = [f"{title}: mask {brief(process.mask, 28)}" + (f", worker {printable(rank):.6}" if rank else "")]
    rows = [["threads", "busy", "load", "waiting", "may run on"]]
    for group in process.groups[:_MOST_GROUPS]:
        where = brief(group.cpus, 34) + ", one each" * (group.pinned and group.threads > 1)
        rows.append([str(group.threads), str(group.busy), f"{group.load:.0%}", f"{group.waiting:.0%}", where])
    if rest := process.groups[_MOST_GROUPS:]:
        threads, busy = sum(group.threads for group in rest), sum(group.busy for group in rest)
        load, waiting = sum(group.load for group in rest), sum(group.waiting for group in rest)
        rows.append([str(threads), str(busy), f"{load:.0%}", f"{waiting:.0%}", f"{len(rest)} other masks"])
    header, *body = table(rows)
    lines += [f"  {line}" for line in (paint(header, DIM), *body)]
    for runtime in sorted(process.runtimes, key=lambda runtime: not runtime["in_use"]):
        facts = [
            runtime["owner"],
            "preloaded" * runtime["preloaded"],
            "in use" if runtime["in_use"] else "unused",
        ]
        lines += wrapped(
            f"{os.path.basename(runtime['path'])}: {', '.join(filter(None, facts))}", "  runtime  "
        )
    memory = ", ".join(f"{byte_size(size)} on node {node}" for node, size in process.memory.items())
    lines += wrapped(memory, "  memory   ")
    if with_variables:
        pairs = [(name, value) for name, value in process.variables.items() if not name.startswith(_OURS)]
        lines += wrapped(
            " ".join(f"{n}={v if len(v) < 40 else v[:36] + '...'}" for n, v in pairs), "  set      "
        )
    return lines


def _map(examination: Examination, paint: Painter) -> list[str]:
    report = examination.report
    masks = CpuSet().union(*(group.cpus for process in report.processes for group in process.groups))

    def mark(cpu: int) -> tuple[str, str]:
        threads = examination.busy_threads.get(cpu, 0)
        if threads:
            return ("1", GREEN) if threads == 1 else (str(threads) if threads < 10 else "!", RED)
        if examination.cpu_load.get(cpu, 0) >= 0.5:
            return "*", YELLOW
        return "." if cpu in masks else "-", DIM

    shown = {mark(cpu)[0] for cpu in examination.topology.online}
    legend = {
        "1": "1 has one busy thread",
        "23456789": "2-9 has that many busy threads",
        "!": "! has 10 or more busy threads",
        "*": "* is busy with other work",
        ".": ". is idle",
        "-": "- is idle, and no thread may use it",
    }
    return draw(examination.topology, mark, [text for key, text in legend.items() if shown & set(key)], paint)


def _finding(finding: Finding, also: tuple[int, ...], paint: Painter) -> list[str]:
    heading = paint(f"{finding.severity}: {finding.code}", RED if finding.severity == "fault" else YELLOW)
    others = [str(pid) for pid in also]
    message = finding.message + (f" (also {brief(', '.join(others), 40)})" if others else "")
    # Paths and the fix are not broken, so that they can be copied.
    return [
        heading,
        *wrapped(message, "  ", break_words=False),
        "  To fix it, stop it and start it with:" if finding.restart else "  To fix it, run:",
        f"    {finding.fix}",
    ]
