"""Workers come and go, and the placements follow."""

import os
import signal
import sys
import time

import pytest
from support.families import are_placed, expected, found
from support.running import (
    CORES,
    HOST,
    OMPPLACE,
    PROGRAMS,
    free_cores,
    json_lines,
    need_cores,
    ompplace,
    run,
    wait_for,
)

from ompplace import OMPProcessManager, check

pytestmark = pytest.mark.live
ONE_FORK_A_LINE = """
    import signal
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in sys.stdin:
        if not os.fork():
            stay(is_busy=True)
"""


def start_workers(job, count):
    reports = []
    for _ in range(count):
        job.tell()
        reports += job.read(1)
    return reports


@pytest.mark.parametrize("runtime", ["gnu", "llvm"])
def test_extra_workers_float_and_take_a_freed_placement_at_a_region(family, runtime):
    job = family(ONE_FORK_A_LINE, runtime_family=runtime, equal=True)
    reports = start_workers(job, 4)
    old, new = [report["pid"] for report in reports[:2]], [report["pid"] for report in reports[2:]]
    assert found(reports[:2]) == expected(job.parent)
    for report in reports[2:]:
        assert (report["child"], report["team"].split()) == (None, [str(HOST.allowed)] * job.parent.threads)

    for pid in old:
        os.kill(pid, signal.SIGKILL)
    wait_for(lambda: are_placed(new, job.parent))
    threads = [int(thread) for pid in new for thread in os.listdir(f"/proc/{pid}/task")]
    seats = {cpu for child in job.parent.children for cpu in list(child.team)[1:]}
    wait_for(lambda: seats <= {min(mask) for mask in map(os.sched_getaffinity, threads) if len(mask) == 1})
    assert "plan-drift" not in [finding.code for finding in check(job.process.pid).findings]
    assert "plan-drift" not in [finding.code for finding in job.manager.verify().findings]


def test_workers_outlive_a_killed_parent_in_their_placements(family):
    job = family(ONE_FORK_A_LINE)
    pids = [report["pid"] for report in start_workers(job, 2)]
    try:
        job.process.kill()
        job.process.wait()
        time.sleep(0.5)
        assert are_placed(pids, job.parent)
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGKILL)


def test_only_the_parent_has_the_reserved_cores(family):
    job = family(
        """
        own_mask = lambda: say(sorted(os.sched_getaffinity(0)))
        own_mask()
        worker = os.fork() or stay()
        sys.stdin.readline()
        subprocess.run(SAY_MASK)
        os.waitpid(os.posix_spawn(SAY_MASK[0], SAY_MASK, os.environ), 0)
        os.waitpid(os.fork() or own_mask() or os._exit(0), 0)
        own_mask()
        os.kill(worker, 9)
        """,
        children=1,
        cpus=CORES[0] | CORES[1],
        reserve=1,
    )
    before, worker = job.read(2)
    assert "plan-drift" not in [finding.code for finding in check(job.process.pid).findings]
    assert "plan-drift" not in [finding.code for finding in job.manager.verify().findings]
    job.tell()
    assert before == list(CORES[0] | CORES[1]) and found([worker]) == expected(job.parent)
    assert job.finish() == [str(CORES[0]), str(CORES[0]), list(CORES[0]), before]


def run_pool(native, tmp_path, *options, env=(), **keywords):
    code = "from family import *; run_pool('fork', folder=os.environ['OMPPLACE_RANK'])"
    variables = {"TEST_FOLDER": tmp_path, "OMP_WAIT_POLICY": "passive", **dict(env)}
    command = [*OMPPLACE, "run", *options, "--", native.python("gnu", "renamed"), "-c", code]
    return found(json_lines(run(*command, env=variables, cwd=PROGRAMS, **keywords).stdout))


def test_each_of_several_commands_divides_its_share(native, tmp_path):
    need_cores(2)
    children = min(2, len(CORES) // 2)
    plan = OMPProcessManager(2, children=children).plan
    assert run_pool(native, tmp_path, "-n", 2, "--children", children) == expected(plan[0]) + expected(
        plan[1]
    )
    launcher = {"MPI_LOCALRANKID": 1, "MPI_LOCALNRANKS": 2}
    assert run_pool(native, tmp_path / "rank", "--children", children, env=launcher) == expected(plan[1])


def test_a_claim_is_divided(native, tmp_path):
    free_cores(2)
    need_cores(2)
    with OMPProcessManager(claim=2, children=2) as manager:
        parent = manager.plan[0]
    assert run_pool(native, tmp_path, "--claim", 2, "--children", 2) == expected(parent)


@pytest.mark.guest
def test_a_quota_is_divided(native, tmp_path, cgroup):
    reports = run_pool(native, tmp_path, "--children", 2, preexec_fn=cgroup(quota=2.5).join)
    assert [report["team"] for report in reports] == [str(node.cpus) for node in HOST.nodes if node.cpus]


def test_from_the_output_of_env(native, tmp_path):
    need_cores(2)
    python = native.python("gnu", "renamed")
    script = (
        f'eval "$("$@" env --children 2 -- {python})"; {python} -c "import family; family.run_pool(\'fork\')"'
    )
    variables = {"TEST_FOLDER": tmp_path, "OMP_WAIT_POLICY": "passive"}
    done = run("sh", "-c", script, "sh", sys.executable, "-m", "ompplace", env=variables, cwd=PROGRAMS)
    assert found(json_lines(done.stdout)) == expected(OMPProcessManager(children=2).plan[0])


def test_a_child_that_is_placed_between_two_imports_has_one_pool(native, tmp_path):
    """As a server's new child is, when an old one ends."""
    need_cores(2)
    code = """
import os, signal, teams
old, (started, start) = [], os.pipe()
for _ in range(2):
    old.append(os.fork() or os.write(start, b"x") and signal.pause())
    os.read(started, 1)
(loaded, load), (freed, free) = os.pipe(), os.pipe()
if not os.fork():
    teams.load("gnu")
    os.write(load, b"x"), os.read(freed, 1)
    teams.load("renamed").team_masks()
    print(len(os.sched_getaffinity(0)), flush=True)
    os._exit(0)
os.read(loaded, 1)
for pid in old:
    os.kill(pid, signal.SIGKILL), os.waitpid(pid, 0)
os.write(free, b"x"), os.wait()
"""
    python, log = native.python("gnu", "renamed"), tmp_path / "log"
    done = ompplace("run", "--children", 2, python, "-c", code, cwd=PROGRAMS, env={"OMPPLACE_DEBUG": log})
    assert int(done.stdout) < len(HOST.allowed) and log.read_text().count("shares a pool") == 2
