import contextlib
import signal
import subprocess
import sys

import pytest
from support.running import CORES, OMPPLACE, free_cores, is_running, ompplace, run, show, wait_for

from ompplace import CpuSet, OMPProcessManager, PlanError, claim, parse_mask
from ompplace._planning.cores import choose_cores
from ompplace._process.locks import claims

HOLD = ["sh", "-c", "echo $OMPPLACE_CPUS $$; exec sleep 600"]


@pytest.fixture
def free():
    return free_cores(1)


def test_claims_fit_into_one_l3_group_or_node(machine):
    topology = machine("cores 16 x 1\nnodes 2\nl3 4")

    def chosen(free, count):
        return str(choose_cores(topology, parse_mask(free), count))

    assert [chosen("1-15", 3), chosen("1-15", 4), chosen("3-15", 6)] == ["1-3", "4-7", "8-13"]
    assert len(parse_mask(chosen("3-15", 10)) & parse_mask("8-15")) == 8


def test_jobs_get_disjoint_cores_and_are_named(start, free):
    first = start(*OMPPLACE, "run", "--claim", 1, *HOLD)
    cpus = parse_mask(first.stdout.readline().split()[0])
    (held,) = [each for each in show()["machine"]["claims"] if each["pid"] == first.pid]
    assert cpus <= parse_mask(held["cpus"])
    with contextlib.ExitStack() as stack:
        if len(free) > 1:
            assert "# is claimed" in ompplace("show").stdout
            manager = stack.enter_context(OMPProcessManager(claim=len(free) - 1))
            assert manager.plan[0].share.isdisjoint(parse_mask(held["cpus"]))
        assert f"process {first.pid} " in ompplace("run", "--claim", 1, "true", status=2).stderr
    first.terminate()
    first.wait()
    ompplace("run", "--claim", len(free), "true")


def test_a_claim_ends_with_its_holder_and_a_waiter_gets_it(start, free):
    holder = start(*OMPPLACE, "run", "--claim", len(free), *HOLD)
    worker = int(holder.stdout.readline().split()[1])
    waiter = start(*OMPPLACE, "run", "--claim", 1, "--wait", "echo", "mine", stderr=subprocess.PIPE)
    assert "waiting" in waiter.stderr.readline()
    holder.kill()
    assert waiter.stdout.read() == "mine\n" and wait_for(lambda: not is_running(worker))


def test_ctrl_c_ends_a_wait_as_it_would_the_command(start, free):
    with claim(len(free)):
        waiter = start(*OMPPLACE, "run", "--claim", 1, "--wait", "true", stderr=subprocess.PIPE)
        assert "waiting" in waiter.stderr.readline()
        waiter.send_signal(signal.SIGINT)
        assert (waiter.wait(), waiter.stderr.read()) == (-signal.SIGINT, "")


def test_library_claims(free):
    with claim(len(free)) as held:
        assert held.cpus == CpuSet().union(*free)
        with pytest.raises(PlanError, match="only 0 cores free"):
            claim(1)
    with pytest.raises(PlanError, match=f"claim {len(CORES)} or fewer"):
        claim(len(CORES) + 1, wait=True)
    claim(1).release()


def test_claims_inside_a_claim_divide_it(start, free):
    def claiming(cores):
        return [*OMPPLACE, "run", "--claim", cores, "--wait", "--"]

    count = min(len(free), 3)
    side_by_side = ["sh", "-c", f'for _ in $(seq {count + 1}); do "$@" 2>&1 & done; wait', "sh"]
    job = start(*claiming(count), *side_by_side, *claiming(1), *HOLD)
    lines = sorted(job.stdout.readline() for _ in range(count + 1))
    assert len({line.split()[0] for line in lines[:-1]}) == count and "waiting" in lines[-1]
    job.terminate()
    job.wait()
    assert "claim 1 or fewer" in run(*claiming(1), *claiming(2), "true", status=2).stderr
    run(*claiming(1) * 4, "true")


FORKS = """
import os, sys, ompplace
held = ompplace.claim(int(sys.argv[1]))
if not os.fork():
    held.release()  # which is not its to end
    print("ready", flush=True)
    os.read(0, 1)
    os._exit(0)
os.closerange(3, 1000)
os.read(0, 1)
"""


def test_a_claim_outlasts_closed_descriptors_and_no_fork_keeps_it(start, free):
    holder = start(sys.executable, "-c", FORKS, len(free), stdin=subprocess.PIPE, ready=1)
    with pytest.raises(PlanError, match=f"process {holder.pid} "):
        claim(1)
    holder.kill()
    holder.wait()
    claim(len(free)).release()


@pytest.fixture
def waiter(start):
    def waiter(cores):
        words = [*OMPPLACE, "run", "--claim", cores, "--wait", "--", "sh", "-c", "echo served; exec cat"]
        process = start(*words, stdin=subprocess.PIPE, stderr=subprocess.PIPE)
        process.reason = process.stderr.readline()
        assert "waiting" in process.reason
        return process

    return waiter


def test_claims_are_served_in_order_of_arrival(waiter):
    free = free_cores(2)
    with claim(1):
        large, small, last = waiter(len(free)), waiter(1), waiter(len(free))
        assert f"process {large.pid} " in small.reason and "came first" in small.reason
        assert "came first" in ompplace("run", "--claim", 1, "true", status=2).stderr
    for process in (large, small, last):
        assert process.stdout.readline() == "served\n"
        assert [*claims()] == [process.pid]
        process.stdin.close()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_waiter_that_is_killed_or_stopped_holds_nobody_up(waiter, number):
    free = free_cores(2)
    with claim(1):
        large, small = waiter(len(free)), waiter(1)
        large.send_signal(number)
        assert small.stdout.readline() == "served\n"


def test_a_holder_does_not_wait_behind_one_that_waits_for_it(start, waiter):
    free = free_cores(2)
    inner = [*OMPPLACE, "run", "--claim", 1, "--wait", "echo", "inner"]
    script = ["sh", "-c", 'echo ready; read line; "$@"', "sh", *inner]
    holder = start(*OMPPLACE, "run", "--claim", len(free), "--", *script, stdin=subprocess.PIPE, ready=1)
    waiter(1)
    assert holder.communicate("\n")[0] == "inner\n"


RACE = """
import os, ompplace
gate, opener = os.pipe()
end, alive = os.pipe()
results, report = os.pipe()
ompplace.claim(1).release()
for _ in range(50):
    if not os.fork():
        os.close(alive)
        os.read(gate, 1)
        try:
            cpus = ompplace.claim(1).cpus
        except ompplace.PlanError:
            cpus = "refused"
        os.write(report, f"{cpus}\\n".encode())
        os.read(end, 1)  # until the parent has ended
        os._exit(0)
os.write(opener, bytes(50))
with open(results) as lines:
    print(*(next(lines).strip() for _ in range(50)))
"""


@pytest.mark.live
def test_50_racing_claims_never_overlap(free):
    won = [word for word in run(sys.executable, "-c", RACE).stdout.split() if word != "refused"]
    assert len(won) == len(set(won)) == min(50, len(free))
    assert set(map(parse_mask, won)) <= set(CORES)
