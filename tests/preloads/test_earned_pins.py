"""Under plain `run` a team is pinned only while it is busy, and the program's own placing stands."""

import json
import os
import re
import shutil
import subprocess
import time
from collections import Counter

import pytest
from support.crowds import threads_of
from support.running import CORES, HOST, OMPPLACE, PROGRAMS, need_cores, ompplace, run, wait_for

from ompplace import CpuSet, _protocol
from ompplace._process import locks

pytestmark = pytest.mark.alone
live, slow = pytest.mark.live, pytest.mark.slow
RUN = [*OMPPLACE, "run", "--"]


class Program:
    def __init__(self, process):
        self.process, self.threads = process, []

    def do(self, *words):
        print(*words, file=self.process.stdin, flush=True)
        answer = list(map(int, self.process.stdout.readline().split()))
        if words[0] in ("once", "work", "barriers", "scatter"):
            self.threads = answer
        return answer

    def masks(self):
        return [CpuSet(os.sched_getaffinity(thread)) for thread in self.threads]

    def pins(self):
        """Those of its members, once each has one."""
        masks = self.masks()[1:]
        return all(len(mask) == 1 for mask in masks) and CpuSet().union(*masks)

    def has_watcher(self):
        try:
            return any(name in _protocol.WATCHER_NAMES for name, _ in threads_of(self.process.pid))
        except (FileNotFoundError, ProcessLookupError):
            return True  # It is just ending.

    def is_as_alone(self):
        return set(self.masks()) == {HOST.allowed} and not self.has_watcher() and not locks.pinned()


@pytest.fixture
def program(native, start):
    need_cores(2)

    def program(*size, family="gnu", prefix=RUN, **keywords):
        return Program(
            start(*prefix, native.program("earning", family), *size, stdin=subprocess.PIPE, **keywords)
        )

    return program


def cores_of(cpus):
    return sum(bool(core & cpus) for core in CORES)


def test_a_short_team_holds_nothing(program):
    one = program()
    assert len(one.do("once")) == len(HOST.allowed) and one.is_as_alone()


def test_a_short_team_makes_no_system_call_of_ours(native, tmp_path):
    if not shutil.which("strace") or run("strace", "-o", os.devnull, "true", status=None).returncode:
        pytest.skip("needs a strace that works here")

    def calls_a_team(prefix):
        counts = []
        for teams in (10, 110):
            words = ["strace", "-f", "-o", tmp_path / "calls", *prefix, native.program("earning")]
            run(*words, input=f"requests {teams}\n", env={"OMP_WAIT_POLICY": "passive"})
            counts.append(Counter(re.findall(r"^\d+ +(\w+)\(", (tmp_path / "calls").read_text(), re.M)))
        return {
            name: round(count / 100) for name, count in (counts[1] - counts[0]).items() if name != "futex"
        }

    ours, alone = (+Counter(calls_a_team(prefix)) for prefix in (RUN, []))
    assert ours == alone and alone["exit"] == 2


@live
@slow
@pytest.mark.parametrize(("family", "how"), [("gnu", "work"), ("gnu", "barriers"), ("llvm", "barriers")])
def test_a_team_earns_its_pins_and_returns_them(program, family, how):
    one = program(len(CORES), family=family)
    for _ in range(2):
        one.do(how)
        assert cores_of(wait_for(one.pins)) == len(CORES) - 1 and locks.pinned() == HOST.allowed
        one.do("idle")
        wait_for(one.is_as_alone)


@live
@slow
def test_a_team_with_more_threads_than_cores_has_a_cpu_for_each(program):
    if len(HOST.allowed) < len(CORES) + 2:
        pytest.skip("needs SMT")
    one = program()
    for size in (len(CORES) + 1, len(HOST.allowed)):
        one.do("work", size)
        pins = wait_for(lambda size=size: (pins := one.pins()) and len(pins) == size - 1 and pins)
        assert cores_of(pins) >= len(CORES) - 1


@live
@slow
@pytest.mark.parametrize("nodes", ["1 1", "1 0", "0 1 1", "1 0 0 1"])
def test_a_thread_is_pinned_on_the_node_where_it_has_been_running(program, tmp_path, nodes):
    cores = [[core for core in CORES if core & node.cpus] for node in HOST.nodes if node.cpus]
    if len(cores) < 2 or min(map(len, cores)) < 2:
        pytest.skip("needs two nodes of two cores")
    nodes = list(map(int, nodes.split()))
    one = program(len(nodes))
    one.do("scatter", *(max(cores[node].pop()) for node in nodes))
    masks = wait_for(lambda: one.pins() and one.masks())
    assert [int(mask <= HOST.nodes[1].cpus) for mask in masks[1:]] == nodes[1:]


@slow
def test_a_later_job_gets_the_cores_of_an_idle_one(program):
    notebook, job = program(), program()
    notebook.do("work")
    wait_for(notebook.pins)
    notebook.do("idle"), job.do("work")
    wait_for(job.pins)
    assert set(notebook.masks()) == {HOST.allowed}


@slow
def test_check_names_an_idle_job_that_holds_cores_by_its_plan(program):
    one = program(prefix=[*OMPPLACE, "run", "--smt", 1, "--"])
    one.do("once")
    time.sleep(0.1)  # for its threads to stop spinning
    jobs = json.loads(ompplace("check", "--json", status=None).stdout)["jobs"]
    assert [(job["state"], job["cpus"]) for job in jobs if job["pid"] == one.process.pid] == [
        ("idle", str(one.pins()))
    ]


@live
@slow
def test_a_pin_of_the_programs_stands_though_it_is_on_our_own_cpu(program):
    one = program(2)
    one.do("work")
    wait_for(one.pins)
    assert one.do("pin") == [1]
    own = one.masks()
    one.do("work")
    time.sleep(0.5)
    assert one.masks() == own and not locks.pinned()
    one.do("idle")
    wait_for(lambda: not one.has_watcher())
    assert one.masks() == own and len(own[1]) == 1


@slow
@pytest.mark.parametrize("is_pinned_first", [False, True])
def test_a_thread_of_another_class_floats(program, is_pinned_first):
    one = program()
    one.do("work" if is_pinned_first else "once")
    wait_for(lambda: not is_pinned_first or one.pins())
    os.sched_setscheduler(one.threads[-1], os.SCHED_BATCH, os.sched_param(0))
    one.do("work")
    wait_for(lambda: one.has_watcher() and not locks.pinned())
    time.sleep(0.5)
    assert set(one.masks()) == {HOST.allowed}


def test_the_watcher_answers_a_signal_for_each_thread(program):
    one = program(2)
    one.do("work")
    wait_for(one.has_watcher)
    assert one.do("signal") == [3]


@pytest.mark.guest
@pytest.mark.parametrize("what", ["thread", "fork"])
def test_the_watcher_makes_room_at_a_limit_on_threads(program, what):
    one = program(2)
    assert one.do("user", 54321) == [0]
    one.do("work")
    wait_for(one.has_watcher)
    assert one.do("start", what) == [1]


@pytest.mark.guest
@pytest.mark.parametrize("is_confined", [False, True], ids=["by its cpuset", "by taskset too"])
def test_a_process_grows_with_its_cpuset_once_its_pins_are_gone(program, cgroup, is_confined):
    """From Linux 6.2 the kernel remembers a mask that was set, and before that it forgets even taskset's."""
    need_cores(4)
    two, three = (CpuSet().union(*CORES[:count]) for count in (2, 3))
    limit = cgroup(cpus=three if is_confined else two)
    prefix = ["taskset", "-c", two] * is_confined
    ours, alone = (program(2, prefix=prefix + each, preexec_fn=limit.join) for each in (RUN, []))
    alone.do("once"), ours.do("work")
    wait_for(ours.pins)
    ours.do("idle")
    wait_for(lambda: not ours.has_watcher())
    assert set(ours.masks()) == {two}
    limit.narrow(HOST.online)
    assert ours.masks() == alone.masks() and (is_confined or set(ours.masks()) == {HOST.online})


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """delays.c on made-up figures: how many readings until sleeping pays, or 0, and the most files in one."""
    folder, sources = tmp_path_factory.mktemp("model"), PROGRAMS.parents[1] / "ompplace/_native"
    run(OMPPLACE[0], sources / "write_header.py", folder)
    run("gcc", "-o", folder / "model", "-I", folder, "-I", sources, PROGRAMS / "backlog.c")
    return lambda *numbers: tuple(map(int, run(folder / "model", *numbers).stdout.split()))


@pytest.mark.parametrize("size", [8, 64, 240])
def test_a_large_team_sleeps_for_a_second_team_and_not_for_one_command(model, size):
    assert model(size, 1, 50)[0] == model(size, 1, 100)[0] == 0
    readings, files = model(size, size, 50)
    assert 2 <= readings <= 3 and files <= 12


def test_a_team_of_two_sleeps_beside_a_rival_that_stays_but_not_for_a_light_one(model):
    assert model(2, 1, 30)[0] == 0 and 30 * model(2, 1, 50)[0] > 200
