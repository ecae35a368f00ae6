"""`check` with no id draws the whole host."""

import json
import os
import pickle
import re
import subprocess
import sys

import pytest
from support.machines import TWO_SOCKETS
from support.running import CORES, OMPPLACE, need_cores, ompplace, run
from support.samples import placed, process, sample

from ompplace import Report, check, parse_mask
from ompplace._check.examination import judge
from ompplace._process.locks import claims
from ompplace._protocol import WATCHER_CROWDED
from ompplace._render.report import render
from ompplace._render.terminal import Painter

AS_NOBODY = ["setpriv", "--reuid=65534", "--inh-caps=+dac_override", "--ambient-caps=+dac_override"]


def drawn(taken):
    return render(judge(taken), Painter())


def test_the_map_and_the_rows(machine):
    yielding = placed(30, "4-5 4-5 ~4-5", "4-5", user="carol", started=3)
    yielding.threads[2].name = WATCHER_CROWDED
    jobs = [placed(10, "0-3 1", "0-3", user="alice", started=1), process(20, "2,10", user="bob"), yielding]
    holder = process(40, "~0-15", runtimes=(), user="dave", name="python", started=4)
    claims, pinned = {40: parse_mask("6,14")}, parse_mask("0-1,8-9")
    taken = sample(machine(TWO_SOCKETS), *jobs, is_survey=True, others=[holder], claims=claims, pinned=pinned)
    lines = [" ".join(line.split()) for line in drawn(taken).splitlines()]
    assert lines[0].endswith("8 cores, 16 CPUs; 3 cores idle")
    assert lines[3:9] == ["0-3 B B A .", "8-11 + + . .", lines[5], "4-7 c c # .", "12-15 . . # .", "~ ~"]
    rows = lines.index("pid user command threads state CPUs claim waiting")
    assert lines[rows + 1 : rows + 5] == [
        "A 20 bob job 1 pinned 2 - 0%",
        "B 10 alice job 2 pinned 0-1 - 0%",
        "c 30 carol job 2 given way 4-5 - 0%",
        "d 40 dave python 0 idle - 6,14 0%",
    ]


def test_a_launch_and_a_build_are_one_job_each(machine):
    ranks = [placed(10, "0-1 1", "0-1", job="one"), placed(20, "2-3 3", "2-3", job="one")]
    compilers = [process(pid, "4-7", runtimes=(), name="cc1", group=7) for pid in (30, 40, 50)]
    report = judge(sample(machine(TWO_SOCKETS), *ranks, *compilers, is_survey=True)).report
    rows = [(job.pid, job.threads, job.state, str(job.cpus)) for job in report.jobs]
    assert rows == [(10, 4, "pinned", "0-3"), (30, 3, "floating", "4-7")]
    assert pickle.loads(pickle.dumps(report)) == report and isinstance(report, Report)


def test_names_cannot_drive_the_terminal_and_many_jobs_are_folded(machine):
    jobs = [process(10 * at, "0-15", runtimes=(), name=f"\x1b[2J{at}", user="\x07") for at in range(1, 31)]
    text = drawn(sample(machine(TWO_SOCKETS), *jobs, is_survey=True))
    assert "\x1b" not in text and "\x07" not in text and "and 4 smaller" in text


def test_each_owner_gets_a_line_that_helps_alone(machine):
    small, large = process(10, "0-1 0-1", user="alice"), process(20, " ".join(["0-7"] * 8), user="bob")
    found = judge(sample(machine(TWO_SOCKETS), small, large, is_survey=True))
    lines = {each.commands: each.fix.partition("ompplace ")[2] for each in found.report.findings}
    assert lines[(10,)] == "run --threads 2 -- YOUR_COMMAND"
    assert lines[(20,)] == "run --threads 4 -- YOUR_COMMAND"
    text = " ".join(render(found, Painter()).split())
    assert text.count("fault: shared-cores") == 1 and "stop bob's process 20" in text


def test_a_claim_has_its_commands_name_and_the_queue_is_listed(start):
    holder = start(
        *OMPPLACE, "run", "--claim", len(CORES), "sh", "-c", "echo ready; sleep 600; exit", ready=1
    )
    waiter = start(*OMPPLACE, "run", "--claim", 1, "--wait", "true", stderr=subprocess.PIPE)
    assert "waiting" in waiter.stderr.readline()
    jobs = check(all_busy=True, interval=0.02).jobs
    assert [(job.name, job.claim) for job in jobs if job.claim] == [("sh", claims()[holder.pid])]
    assert [job.pid for job in jobs if job.state == "queued"] == [waiter.pid]


def test_all_takes_no_id():
    assert "--all finds the processes" in ompplace("check", "--all", 1, status=2).stderr


@pytest.mark.live
@pytest.mark.slow
@pytest.mark.alone
def test_other_users_jobs_are_listed_for_all_and_judged_by_root(native, start):
    need_cores(2)
    if os.geteuid():
        pytest.skip("needs root, to run a job as another user")
    cpus = f"{min(CORES[0])},{min(CORES[1])}"
    words = [*AS_NOBODY, "taskset", "-c", cpus, native.program(), "spin", 2]
    theirs = {start(*words, ready=1, start_new_session=True).pid for _ in range(2)}

    def listed(report):
        return {job["pid"] for job in report["jobs"] if (job["user"], job["threads"]) == ("nobody", 2)}

    plain = json.loads(ompplace("check", "--json", status=None).stdout)
    assert listed(plain) == theirs and any("check --all" in note for note in plain["notes"])
    everyones = json.loads(ompplace("check", "--all", "--json", status=1).stdout)
    assert theirs in [set(each["pids"]) for each in everyones["findings"] if each["code"] == "shared-cores"]
    # It gives up root once all is imported, since the checkout may be root's alone.
    code = "import ompplace.cli._check, json, os, psutil; os.setuid(60001); "
    code += "from ompplace.cli import main; "
    third = json.loads(run(sys.executable, "-c", code + "main(['check', '--all', '--json'])").stdout)
    assert listed(third) == theirs and not third["findings"] and any("root can" in n for n in third["notes"])


@pytest.mark.slow
def test_watch_redraws_in_place_within_the_terminal(start):
    import pty
    import termios
    from fcntl import ioctl

    ours, theirs = pty.openpty()
    ioctl(theirs, termios.TIOCSWINSZ, bytes([6, 0, 80, 0, 0, 0, 0, 0]))
    start(*OMPPLACE, "check", "--watch", "--interval", 0.05, stdout=theirs)
    text = ""
    while text.count("\x1b[J") < 2:
        text += os.read(ours, 4096).decode()
    os.close(ours)
    os.close(theirs)
    for frame in re.findall(r"\x1b\[H(.*?)\x1b\[J", text, re.DOTALL):
        assert len(frame.splitlines()) == 5 and "CPU" in frame.splitlines()[0] and "do not fit" in frame
    assert text.startswith("\x1b[H")
