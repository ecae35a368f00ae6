"""A check's report as text."""

import os
from collections import Counter
from collections.abc import Sequence

from ompplace import _protocol as protocol
from ompplace._check.examination import Examination
from ompplace._check.process import CANNOT, GIVEN_WAY, READY, Process
from ompplace._check.report import Change, Finding, ProcessReport, Repair, Report, ThreadGroup
from ompplace._check.sample import Sample
from ompplace._cpuset import CpuSet
from ompplace._process import owners
from ompplace._render.cpu_map import draw
from ompplace._render.host import host_blocks
from ompplace._render.terminal import BOLD, DIM, GREEN, RED, WIDTH, YELLOW, Painter, table, wrapped
from ompplace._text import brief, byte_size, counted, printable, shortened

_MOST_PROCESSES = 12
_MOST_NAMED = 6
_MOST_GROUPS = 5
_MOST_CHANGES = 20
_OURS = (protocol.PREFIX, protocol.LD_PRELOAD)  # shown as the plan and the runtimes
_TEAMS = {
    READY: "are not crowded, and would give way",
    CANNOT: "cannot give way: there is no safe way to stop their spinning, or to see them wait; "
    "--spin never makes them sleep at once",
}


def render(examination: Examination, paint: Painter) -> str:
    report, sample = examination.report, examination.sample
    if sample.is_survey:
        blocks = [*host_blocks(report.jobs, sample, paint), *_processes(report, paint)]
    else:
        blocks = [*_processes(report, paint), _map(examination, paint)]
    blocks += _verdict(examination, paint)
    return "\n\n".join("\n".join(block) for block in blocks)


def render_repair(repair: Repair, examination: Examination, paint: Painter) -> str:
    changes = [line for each in repair.changes[:_MOST_CHANGES] for line in _change(each, repair.dry_run)]
    if rest := repair.changes[_MOST_CHANGES:]:
        refused = sum(bool(each.error) for each in rest)
        changes.append(f"and {counted(len(rest), 'more change')}, {refused} refused; --json has all")
    blocks = [changes or ["nothing was moved"], _map(examination, paint), *_verdict(examination, paint)]
    return "\n\n".join("\n".join(block) for block in blocks)


def _change(change: Change, dry_run: bool) -> list[str]:
    verb = "would move" if dry_run else "could not move" if change.error else "moved"
    each = ", one each" if change.pinned and len(change.threads) > 1 else ""
    text = (
        f"process {change.pid} ({change.name}): {verb} {counted(len(change.threads), 'thread')} "
        f"from {brief(change.before, 40)} to {brief(change.after, 40)}{each}"
    )
    return wrapped(text + (f"; the kernel refuses: {change.error}" if change.error else ""), "", 2)


def _verdict(examination: Examination, paint: Painter) -> list[list[str]]:
    """The findings, with each remedy after the last that needs it, and the closing lines."""
    report, blocks = examination.report, []
    findings = report.findings
    troubles: list[tuple[str, str]] = []  # Each job in one trouble may have a finding, for its own remedy.
    for finding, diagnosis in zip(findings, examination.diagnoses, strict=True):
        is_new = troubles[-1:] != [(finding.severity, finding.message)]
        if is_new:
            troubles.append((finding.severity, finding.message))
            blocks.append(_finding(finding, diagnosis.also, paint))
        same = [each for each in findings if (each.fix, each.commands) == (finding.fix, finding.commands)]
        if same[-1] is finding:
            blocks[-1] += _remedy(same, is_new, examination.sample)
    faults = sum(severity == "fault" for severity, _ in troubles)
    verdict = paint("no fault", GREEN) if any(each.busy for each in report.processes) else "could not judge"
    if troubles and not faults:
        verdict = paint(f"no fault, but {counted(len(troubles), 'piece')} of advice", YELLOW)
    verdict = paint(counted(faults, "fault"), RED) if faults else verdict
    notes = [line for note in report.notes for line in wrapped(note, "note: ", break_words=False)]
    return [*blocks, [*notes, f"{verdict} in {report.seconds:.2f} s"]]


def _processes(report: Report, paint: Painter) -> list[list[str]]:
    flagged = {pid for finding in report.findings for pid in finding.pids}
    by_interest = sorted(report.processes, key=lambda each: (each.pid not in flagged, -each.busy))
    shown = [each for each in by_interest if each.busy or each.pid in flagged][:_MOST_PROCESSES]
    shown = shown or by_interest[:1]
    blocks = [
        _process(each, {finding.code for finding in report.findings if each.pid in finding.pids}, paint)
        for each in report.processes
        if each in shown
    ]
    rest = by_interest[len(shown) :]
    if rest:
        busy = sum(bool(each.busy) for each in rest)
        names = ", ".join(
            f"{each.pid} ({shortened(each.title or each.name, 30)})" for each in rest[:_MOST_NAMED]
        )
        heading = f"and {len(rest)} more, {busy} busy: " if busy else f"and {len(rest)} idle: "
        blocks.append(wrapped(names + (", ...; --json has all" if rest[_MOST_NAMED:] else ""), heading, 2))
    return blocks


def _thread_names(process: ProcessReport) -> list[str]:
    """Those that are not the process's own, the busy groups' first."""
    counts: Counter[str] = Counter()
    unnamed = (process.name, *protocol.WATCHER_NAMES)
    for group in process.groups:
        counts.update({name: count for name, count in group.names if name not in unnamed})
    names = [f"{name} x{count}" if count > 1 else name for name, count in counts.items()]
    return wrapped(brief(", ".join(names), WIDTH - 11), "  names    ")


def _teams(process: ProcessReport, codes: set[str]) -> str:
    if process.teams != GIVEN_WAY:
        return _TEAMS.get(process.teams, "")
    rivals = [
        "its own other threads" if pid == process.pid else f"process {pid} ({shortened(name, 30)})"
        for pid, name in process.rivals
    ]
    rivals += ["their cgroup's quota"] if "throttled" in codes else []
    if not rivals:
        return "have given way, but no rival is visible: it may be brief, or outside this container"
    return f"have given way to {brief(', '.join(rivals), WIDTH)}"


def _figures(groups: Sequence[ThreadGroup]) -> list[str]:
    """The load and the waiting are those of an average busy thread, as in the findings."""
    busy = sum(group.busy for group in groups)
    parts = sum(group.busy_load for group in groups), sum(group.busy_waiting for group in groups)
    shares = [f"{part / busy:.0%}" if busy else "-" for part in parts]
    return [str(sum(group.threads for group in groups)), str(busy), *shares]


def _pools(process: ProcessReport) -> str:
    pools = [each["pool"] for each in process.runtimes if each["pool"] is not None]
    if len(process.runtimes) < 2 or not pools:
        return ""
    if len(set(pools)) > 1:
        return f"{len(set(pools))}, since its runtimes keep apart"
    return f"one, which {len(pools)} runtimes share" if pools[1:] else "one, since one runtime serves all"


def _process(process: ProcessReport, codes: set[str], paint: Painter) -> list[str]:
    """`codes` are those of the findings that concern it."""
    title = paint(f"process {process.pid} ({printable(process.title or process.name)})", BOLD)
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
        where = brief(group.cpus, 34) + (", one each" if group.pinned and group.threads > 1 else "")
        rows.append([*_figures([group]), where])
    if rest := process.groups[_MOST_GROUPS:]:
        rows.append([*_figures(rest), f"{len(rest)} other masks"])
    header, *body = table(rows)
    lines += [f"  {line}" for line in (paint(header, DIM), *body)]
    lines += _thread_names(process)
    lines += wrapped(_teams(process, codes), "  teams    ")
    runtimes = [each for each in process.runtimes if codes or each["pool"] is not None or each["preloaded"]]
    for runtime in sorted(runtimes, key=lambda runtime: not runtime["in_use"]):
        facts = [
            runtime["owner"],
            "preloaded" if runtime["preloaded"] else "",
            "unused" if runtime["pool"] is None else "in use",
        ]
        lines += wrapped(
            f"{os.path.basename(runtime['path'])}: {', '.join(filter(None, facts))}", "  runtime  "
        )
    lines += wrapped(_pools(process), "  pools    ")
    memory = ", ".join(f"{byte_size(size)} on node {node}" for node, size in process.memory.items())
    lines += wrapped(memory, "  memory   ")
    if codes:
        count = process.variables.get(protocol.OMP_NUM_THREADS)
        pairs = [
            (name, value)
            for name, value in process.variables.items()
            if not name.startswith(_OURS) and not (name in protocol.COUNT_VARIABLES[1:] and value == count)
        ]
        lines += wrapped(
            " ".join(f"{n}={v if len(v) < 40 else v[:36] + '...'}" for n, v in pairs), "  set      "
        )
    return lines


def _map(examination: Examination, paint: Painter) -> list[str]:
    report, sample = examination.report, examination.sample
    busy_threads = Counter(thread.cpu for process in sample.processes for thread in process.busy)
    masks = CpuSet().union(*(group.cpus for process in report.processes for group in process.groups))

    def mark(cpu: int) -> tuple[str, str]:
        threads = busy_threads[cpu]
        if threads:
            return ("1", GREEN) if threads == 1 else (str(threads) if threads < 10 else "!", RED)
        if sample.cpu_load.get(cpu, 0) >= 0.5:
            return "*", YELLOW
        return "." if cpu in masks else "-", DIM

    shown = {mark(cpu)[0] for cpu in sample.topology.online}
    legend = {
        "1": "1 has one busy thread",
        "23456789": "2-9 has that many busy threads",
        "!": "! has 10 or more busy threads",
        "*": "* is busy with other work",
        ".": ". is idle",
        "-": "- is idle, and no thread may use it",
    }
    return draw(sample.topology, mark, [text for key, text in legend.items() if shown & set(key)], paint)


def _finding(finding: Finding, also: tuple[int, ...], paint: Painter) -> list[str]:
    heading = paint(f"{finding.severity}: {finding.code}", RED if finding.severity == "fault" else YELLOW)
    others = [str(pid) for pid in also]
    message = finding.message + (f" (also {brief(', '.join(others), 40)})" if others else "")
    # Paths are not broken, so that they can be copied.
    return [heading, *wrapped(message, "  ", break_words=False)]


def _command(process: Process | None) -> str:
    is_foreign = process and process.user != owners.user_name(os.getpid())
    return f"{process.user}'s {process}" if process and is_foreign else str(process)


def _remedy(findings: list[Finding], with_offers: bool, sample: Sample) -> list[str]:
    """For findings with the same `fix`."""
    last, lines = findings[-1], []
    offers = dict.fromkeys(each.live for each in findings if each.live)
    what = "it" if len(findings) == 1 else " and ".join(dict.fromkeys(each.code for each in findings))
    if offers and with_offers:
        lines = ["  To move its threads now, with no restart, run:", *(f"    {o}" for o in offers)]
    if last.restart:
        jobs = brief(", ".join(_command(sample.relative(pid)) for pid in last.commands), 3 * WIDTH)
        how = f"To fix {what}{' for good' if offers else ''}, stop {jobs} and start "
        how += (
            "each one's command with this, which helps by itself:"
            if last.commands[1:]
            else "its command with:"
        )
        lines += [*wrapped(how, "  "), f"    {last.fix}"]
    elif not offers:
        lines += [f"  To fix {what}, run:", f"    {last.fix}"]
    return lines
