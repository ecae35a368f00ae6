"""The account of a run as text."""

import os
import time

from ompplace._check.account import Account, Kind
from ompplace._render.terminal import BOLD, Painter, wrapped
from ompplace._text import counted, printable

_MOST_KINDS = 6
_SHARED_POOL = "shared-pool"
_CURES = {
    "fork": "let a fork start a team, where alone it would have hung",
    "split-calls": "sent all of a library's calls to one runtime, where alone they would have split",
    "narrowed-runtime": "gave a runtime all the CPUs, where alone it would have found one",
    "kept-memory": "kept freed memory for the next step",
    "huge-pages": "gave huge pages to large temporaries",
    "quota": "gave a default thread count that fits the job's CPUs",
    "idle-spinning": "shortened the spinning of OpenBLAS's idle threads",
}


def render_account(account: Account, paint: Painter) -> str:
    blocks = [_kind(kind, paint) for kind in account.kinds[:_MOST_KINDS]]
    if rest := account.kinds[_MOST_KINDS:]:
        blocks.append([f"and {counted(sum(kind.processes for kind in rest), 'other process')}"])
    if not account.kinds:
        blocks.append(
            wrapped("ompplace had nothing to do: no process started an OpenMP team, or had a fault to mend.")
        )
    elif advice := account.advice:
        started = time.strftime("%Y-%m-%d %H:%M", time.localtime(advice.time))
        text = f"in the job of {advice.program} at {started}, {advice.evidence}. This is likely to help:"
        blocks.append([*wrapped(text, "advice: ", 2), f"  {advice.line}"])
    else:
        blocks.append(["Nothing here suggests another option."])
    if account.damaged_lines:
        blocks[-1].append(f"note: {counted(account.damaged_lines, 'damaged line')} of the file left out")
    return "\n\n".join("\n".join(block) for block in blocks)


def _kind(kind: Kind, paint: Painter) -> list[str]:
    how_many = counted(kind.processes, "fork" if kind.is_fork else "process")
    lines = [paint(f"{printable(kind.program)}: {how_many}", BOLD)]
    for path in kind.runtimes:
        lines += wrapped(os.path.normpath(path).rpartition("-packages/")[2], "  runtime  ", break_words=False)
    if len(kind.runtimes) > 1:
        shares = _SHARED_POOL in kind.cures
        lines += wrapped("one, which they shared" if shares else "each runtime used its own", "  pools    ")
    lines += wrapped(_teams(kind), "  teams    ")
    lines += wrapped(_waiting(kind), "  waiting  ")
    for cure, count in kind.cures.items():
        if cure != _SHARED_POOL:
            part = "" if count == kind.processes else f", in {count} of them"
            lines += wrapped(_CURES.get(cure, cure) + part, "  ompplace ")
    return lines


def _teams(kind: Kind) -> str:
    if not kind.team_sizes:
        return "none"
    if kind.team_sizes == [1]:
        return "of one thread each, so there was nothing to pin"
    sizes = f"of {' or '.join(map(str, kind.team_sizes))} threads"
    if kind.pinned is None:
        return f"{sizes}; not measured, since they were never busy for long, or had --spin always"
    each = " in all" if kind.processes > 1 else ""
    return f"{sizes}, busy for {kind.busy_seconds:.1f} s{each} and pinned for {kind.pinned:.0%} of that"


def _waiting(kind: Kind) -> str:
    if kind.waited is None:
        return ""
    text = f"of their busy time, their threads waited for a CPU for {kind.waited:.0%}"
    if not kind.gave_way:
        return f"{text}, and never gave way"
    return f"{text}, gave way for {kind.gave_way:.0%}, and slept between regions for {kind.slept:.0%}"
