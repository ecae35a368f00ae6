"""Checks the processes that a test has started."""

import shlex

import psutil

from ompplace import CpuSet, check
from support.running import CORES, IN_GUEST, PROGRAMS

INTERVAL = 1.0 if IN_GUEST else 0.3
MOST_SAMPLES = 5
CPUS = [min(core) for core in CORES][:2]
PAIR = str(CpuSet(CPUS))
STRICT = {"OMP_PLACES": ",".join(f"{{{cpu}}}" for cpu in CPUS), "OMP_NUM_THREADS": 2}
BUSY = PROGRAMS / "busy.py"
SPINNER = ["sh", "-c", "echo ready; while :; do :; done"]


def findings(*processes):
    """By code. Other work on this machine is not the test's doing.

    A busy outsider rightly gets the blame in place of the test's own fault, so such a sample is taken again.
    """
    for _ in range(MOST_SAMPLES):
        report = check([process.pid for process in processes], interval=INTERVAL)
        ours = {each.pid for each in psutil.Process().children(recursive=True)}
        if all(set(finding.pids) <= ours for finding in report.findings):
            break
    return {finding.code: finding for finding in report.findings if set(finding.pids) <= ours}


def faults(*processes):
    return {code for code, finding in findings(*processes).items() if finding.severity == "fault"}


def filled_in(finding, command=None):
    """Its line, with YOUR_COMMAND replaced as each job's owner would. Call it while they run."""
    jobs = [psutil.Process(pid) for pid in finding.commands]
    lines = [
        f"cd {shlex.quote(job.cwd())} && "
        + finding.fix.replace("YOUR_COMMAND", command or shlex.join(job.cmdline()))
        for job in jobs
    ]
    return " & ".join(lines)
