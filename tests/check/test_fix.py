"""`fix` on live processes. Each cure is followed by a second `fix`, which must find nothing to do."""

import json
import os
import sys

import psutil
import pytest
from support.checking import BUSY, CPUS, INTERVAL, PAIR, STRICT, faults, findings
from support.running import CORES, HOST, OMPPLACE, PROGRAMS, need_cores, ompplace, run

from ompplace import CpuSet, Error, fix
from ompplace._check.pace import Pace

pytestmark = [pytest.mark.alone, pytest.mark.slow]

FIRSTS = [min(core) for core in CORES]


def masks(process):
    return [CpuSet(os.sched_getaffinity(thread.id)) for thread in psutil.Process(process.pid).threads()]


def cpus_of(process):
    return CpuSet().union(*masks(process))


def cure(code, *victims, **options):
    """`check` offers it, and it works."""
    pids = [victim.pid for victim in victims]
    pool = f"--cpus {options['cpus']} " if options else ""
    assert findings(*victims)[code].live.endswith(f"ompplace fix {pool}{' '.join(map(str, pids))}")
    repair = fix(pids, interval=INTERVAL, **options)
    assert repair.changes and not any(change.error for change in repair.changes)
    assert not [each for each in repair.findings if each.severity == "fault" and not is_others_work(each)]
    assert fix(pids, interval=INTERVAL, **options).changes == ()
    return repair


def is_others_work(finding):
    return finding.code == "busy-neighbour"


@pytest.fixture
def piled(native, start):
    return start(native.python("gnu", "renamed"), BUSY, "last", "gnu", "renamed", env=STRICT, ready=1)


@pytest.mark.live
def test_vllms_pile_up(native, start):
    cpus = list(HOST.allowed)
    env = {"TEST_CPUS": " ".join(map(str, cpus)), "OMP_WAIT_POLICY": "passive"}
    victim = start(native.python("gnu", "renamed"), BUSY, "pile", "gnu", "renamed", env=env, ready=1)
    assert masks(victim).count(CpuSet(cpus[:1])) == len(cpus)
    (change,) = cure("narrowed-runtime", victim).changes
    assert (len(change.threads), list(change.before), list(change.after)) == (len(cpus), cpus[:1], cpus)


@pytest.mark.parametrize(
    ("before", "after", "is_slower"),
    [
        ((117600, 0.81), (39800, 0.49), True),  # torch additions of 40,000 numbers, on two CPUs
        ((37500, 0.77), (29600, 0.56), True),  # of 300,000
        ((15000, 0.75), (16800, 0.69), False),  # of a million
        ((888, 0.79), (1400, 0.91), False),  # a matmul
        ((20000, 0.8), (1500, 0.98), False),  # It now spins.
        ((20000, 0.8), (0, 0), False),  # It has paused.
    ],
)
def test_which_paces_are_slower(before, after, is_slower):
    was, now = (Pace(sleeps=sleeps, awake=awake) for sleeps, awake in (before, after))
    assert now.is_slower_than(was) == is_slower


def test_a_move_that_slows_a_job_is_taken_back(native, start, monkeypatch):
    """Whether a move slows a job depends on the machine, so the verdict is given."""
    need_cores(2)
    monkeypatch.setattr(Pace, "is_slower_than", lambda self, before: self.awake > 0 < before.awake)
    victim = start(native.python("gnu", "renamed"), BUSY, "last", "gnu", "renamed", env=STRICT, ready=1)
    before = masks(victim)
    repair = fix(victim.pid, interval=INTERVAL)
    assert masks(victim) == before and not repair.changes and not repair.ok
    assert "are back where they were" in " ".join(repair.notes)
    assert "ompplace run" in str(repair) and "ompplace fix" not in str(repair)


@pytest.mark.live
def test_rival_workers(native, start):
    size = min(3, len(CORES) // 2)
    places = ",".join(f"{{{cpu}}}" for cpu in FIRSTS[:size])
    script = start("sh", "-c", f"OMP_PLACES={places} {native.program()} spin {size} & " * 2 + "wait", ready=2)
    cure("shared-cores", script)
    first, second = map(cpus_of, psutil.Process(script.pid).children())
    assert not any(core & first and core & second for core in CORES)
    assert min(sum(bool(core & cpus) for core in CORES) for cpus in (first, second)) >= size
    assert cpus_of(script) == HOST.allowed


@pytest.mark.live
def test_unequal_rivals_get_what_each_needs(native, start):
    need_cores(5)
    line = f"OMP_PLACES='{{{CPUS[0]}}}' {native.program()} spin"
    script = start("taskset", "-c", CpuSet(FIRSTS[:5]), "sh", "-c", f"{line} 1 & {line} 4 & wait", ready=2)
    cure("pinned-main", script)
    small, large = sorted(map(cpus_of, psutil.Process(script.pid).children()), key=len)
    assert len(small) == 1 and large == CpuSet(FIRSTS[:5]) - small


def test_children_of_a_pinned_main_thread(native, start):
    parent = start(native.python("gnu", "renamed"), BUSY, "children", "gnu", env=STRICT, ready=2)
    cure("pinned-main", parent)
    assert sorted(min(cpus_of(child)) for child in psutil.Process(parent.pid).children()) == CPUS


@pytest.mark.live
@pytest.mark.parametrize("where", ["inside", "outside"])
@pytest.mark.fixed_pins
def test_a_drifted_worker_is_pinned_as_planned(native, start, where):
    need_cores(2 if where == "inside" else 3)
    worker = start(*OMPPLACE, "run", "--cpus", PAIR, native.program(), "spin", ready=1)
    planned = masks(worker)
    run("taskset", "-a", "-p", "-c", CPUS[1] if where == "inside" else FIRSTS[2], worker.pid)
    assert next(iter(findings(worker))) == "plan-drift"
    cure("plan-drift", worker)
    assert masks(worker) == planned


@pytest.mark.live
def test_two_jobs_with_the_same_plan(native, start):
    jobs = [start(*OMPPLACE, "run", "--cpus", CPUS[0], native.program(), "spin", ready=1) for _ in range(2)]
    cure("shared-cores", *jobs, cpus=HOST.allowed)
    assert cpus_of(jobs[0]).isdisjoint(cpus_of(jobs[1]))


def test_a_users_taskset_stands(native, start):
    victim = start("taskset", "-c", CPUS[0], native.program(), "spin", 2, ready=1)
    text = ompplace("fix", victim.pid, status=1).stdout
    assert "nothing was moved" in text and "add --cpus" in " ".join(text.split())
    assert cpus_of(victim) == {CPUS[0]}
    cure("stacked-threads", victim, cpus=HOST.allowed)


def test_a_taskset_stands_below_the_shell_that_is_named(native, start):
    shell = start("sh", "-c", f"taskset -c {CPUS[0]} {native.program()} spin 2 & wait", ready=1)
    repair = fix(shell.pid, interval=INTERVAL)
    assert not repair.changes and "as by taskset" in repair.notes[0]


def test_only_the_named_tree_is_touched(native, start, piled):
    script = start("sh", "-c", f"taskset -c {CPUS[0]} {native.program()} spin 2; exit", ready=1)
    (other,) = psutil.Process(script.pid).children()
    assert {change.pid for change in fix(piled.pid, cpus=PAIR).changes} == {piled.pid}
    assert cpus_of(other) == {CPUS[0]}


@pytest.mark.parametrize("options", ["", "-n 2", "--bind strict", "--bind worker", "--smt all"])
def test_sound_workers_stay(native, start, options):
    job = start(*OMPPLACE, "run", *options.split(), native.program(), "spin", ready=1 + ("-n" in options))
    assert fix(job.pid, interval=INTERVAL).changes == ()


def test_sound_programs_stay(native, start):
    pinned = "".join(f"taskset -c {cpu} {native.program()} spin 1 & " for cpu in CPUS)
    idle = f"taskset -c {CPUS[0]} {native.program()} idle & "
    sweep = start("sh", "-c", f"{pinned}{idle}wait", env={"OMP_NUM_THREADS": 2}, ready=3)
    strict = start(native.program(), "idle", env=STRICT, ready=1)
    assert fix([sweep.pid, strict.pid], interval=INTERVAL).changes == ()


def test_a_count_takes_a_restart(native, start):
    victim = start(native.program(), "spin", env={"OMP_NUM_THREADS": 2 * len(HOST.allowed)}, ready=1)
    repair = fix(victim.pid, interval=INTERVAL)
    assert not repair.changes and not repair.ok and "cannot change a thread count" in repair.notes[-1]
    assert repair.findings[0].restart and repair.findings[0].live is None


def test_a_team_of_one_is_not_hidden(native, start):
    env = {"OMP_PLACES": STRICT["OMP_PLACES"], "OMP_WAIT_POLICY": "passive"}
    command = ["taskset", "-c", PAIR, native.python("gnu", "renamed"), BUSY, "last", "gnu", "renamed"]
    repair = fix(start(*command, env=env, ready=1).pid, interval=INTERVAL)
    assert repair.findings[0].code == "narrowed-runtime" and "thread count" in repair.notes[-1]


def test_a_preload_takes_a_restart(native, start):
    victim = start(native.program(), "idle", env={"LD_PRELOAD": native.runtime("old")}, ready=1)
    text = " ".join(ompplace("fix", victim.pid, status=1).stdout.split())
    assert "cannot change a preload" in text and "env -u LD_PRELOAD" in text


def test_dry_run_and_json(piled):
    before = masks(piled)
    planned = json.loads(ompplace("fix", "--dry-run", "--json", piled.pid, status=1).stdout)
    assert "would move 2 threads" in ompplace("fix", "--dry-run", piled.pid, status=1).stdout
    assert masks(piled) == before and planned["dry_run"] and not planned["ok"]
    done = json.loads(ompplace("fix", "--json", piled.pid, status=None).stdout)
    assert done["changes"] == planned["changes"] and done["changes"][0]["after"] == PAIR
    assert not done["dry_run"] and not faults(piled)


def test_a_refusal_is_reported(native, piled):
    command = [native.plain_program("like_docker"), *OMPPLACE, "fix", piled.pid]
    text = " ".join(run(*command, env={"TEST_NO_MASKS": 1}, status=1).stdout.split())
    assert "could not move 2 threads" in text and "Operation not permitted" in text


def test_threads_that_start_and_end_meanwhile(native, start):
    code = """
import teams, threading, time
teams.load("gnu")
def chain():
    threading.Timer(0.003, chain).start()
    time.sleep(0.1)
chain(), time.sleep(0.2), print("ready", flush=True), time.sleep(600)
"""
    victim = start(native.python("gnu", "renamed"), "-c", code, env=STRICT, cwd=PROGRAMS, ready=1)
    repair = fix(victim.pid, cpus=CPUS[1:])
    assert any("started meanwhile" in note for note in repair.notes)
    for thread in psutil.Process(victim.pid).threads():
        try:
            assert os.sched_getaffinity(thread.id) == {CPUS[1]}
        except ProcessLookupError:
            continue


def test_a_notebook_can_fix_itself(native):
    code = f"""
import os, ompplace, teams
[teams.load(path).team_masks() for path in {[str(native.library(name)) for name in ("gnu", "renamed")]}]
print(len(os.sched_getaffinity(0)), ompplace.fix().ok, len(os.sched_getaffinity(0)))
"""
    assert run(sys.executable, "-c", code, env=STRICT, cwd=PROGRAMS).stdout == "1 True 2\n"


@pytest.mark.live
def test_a_team_moves_out_of_a_neighbours_way(native, start):
    worker = start(*OMPPLACE, "run", "--cpus", CPUS[0], native.program(), "spin", ready=1)
    start("taskset", "-c", CPUS[0], native.plain_program("spinner"), ready=1)
    run("sh", "-c", findings(worker)["busy-neighbour"].live)
    assert cpus_of(worker).isdisjoint(CORES[0])
    assert [(each.code, each.severity) for each in findings(worker).values()] == [("plan-drift", "advice")]
    assert fix(worker.pid, interval=INTERVAL).changes == ()


@pytest.mark.guest
def test_the_cpuset_is_the_limit(native, start, cgroup):
    inside = cgroup()
    inside.narrow(CpuSet(CPUS))
    victim = start("taskset", "-c", CPUS[0], native.program(), "spin", 2, ready=1, preexec_fn=inside.join)
    with pytest.raises(Error, match="outside the cpuset"):
        fix(victim.pid, cpus=CORES[2])
    repair = fix(victim.pid, cpus=HOST.allowed, interval=INTERVAL)
    assert cpus_of(victim) == set(CPUS) and "leaves only" in repair.notes[-1]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "needs a process id"),
        ("vllm", "not a process id"),
        ("4194305", "no process 4194305"),
        ("--cpus 9999 PID", "CPU 9999, which is offline or does not exist"),
        ("--cpus many PID", "--cpus"),
        ("--watch PID", "an option of check"),
    ],
)
def test_bad_input(start, words, message):
    words = words.replace("PID", str(start("sleep", 600).pid)).split()
    assert message in ompplace("fix", *words, status=2).stderr


def test_a_placed_worker_whose_title_hides_its_plan_stays(native, start):
    pytest.importorskip("setproctitle")
    code = f"import setproctitle, teams, threading; library = teams.load({str(native.library('gnu'))!r})\n"
    code += "threading.Timer(600, print).start(); setproctitle.setproctitle('a'); library.team_spin(0)"
    # As under vLLM's plugin, the title takes the plan's variables and leaves the places.
    inner = ["env", "-u", "OMPPLACE_CPUS", sys.executable, "-c", code]
    job = start(*OMPPLACE, "run", "-n", 2, "--threads", 1, *inner, cwd=PROGRAMS, ready=2)
    repair = fix(job.pid, interval=INTERVAL)
    assert not repair.changes and all(map(is_others_work, repair.findings))
