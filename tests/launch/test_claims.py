import subprocess
import sys

import pytest
from support.running import CORES, OMPPLACE, is_running, need_cores, ompplace, run, show, wait_for

from ompplace import CpuSet, OMPProcessManager, PlanError, claim, parse_mask
from ompplace._planning.claims import choose_cores

HOLD = ["sh", "-c", "echo $OMPPLACE_CPUS $$; exec sleep 600"]


def test_claims_fit_into_one_l3_group_or_node(machine):
    topology = machine("cores 16 x 1\nnodes 2\nl3 4")

    def chosen(free, count):
        return str(choose_cores(topology, parse_mask(free), count))

    assert [chosen("1-15", 3), chosen("1-15", 4), chosen("3-15", 6)] == ["1-3", "4-7", "8-13"]
    assert len(parse_mask(chosen("3-15", 10)) & parse_mask("8-15")) == 8


def test_jobs_get_disjoint_cores_and_are_named(start):
    need_cores(2)
    first = start(*OMPPLACE, "run", "--claim", 1, *HOLD)
    cpus = parse_mask(first.stdout.readline().split()[0])
    (held,) = show()["machine"]["claims"]
    assert held["pid"] == first.pid and cpus <= parse_mask(held["cpus"])
    assert "# is claimed" in ompplace("show").stdout
    with OMPProcessManager(claim=len(CORES) - 1) as manager:
        assert manager.plan[0].share.isdisjoint(parse_mask(held["cpus"]))
        assert f"process {first.pid} " in ompplace("run", "--claim", 1, "true", status=2).stderr
    ompplace("run", "--claim", 1, "true")


def test_a_claim_ends_with_its_holder_and_a_waiter_gets_it(start):
    holder = start(*OMPPLACE, "run", "--claim", len(CORES), *HOLD)
    worker = int(holder.stdout.readline().split()[1])
    waiter = start(*OMPPLACE, "run", "--claim", 1, "--wait", "echo", "mine", stderr=subprocess.PIPE)
    assert "waiting" in waiter.stderr.readline()
    holder.kill()
    assert waiter.stdout.read() == "mine\n" and wait_for(lambda: not is_running(worker))


def test_library_claims():
    with claim(len(CORES)) as held:
        assert held.cpus == CpuSet().union(*CORES)
        with pytest.raises(PlanError, match="only 0 cores free"):
            claim(1)
    with pytest.raises(PlanError, match=f"claim {len(CORES)} or fewer"):
        claim(len(CORES) + 1, wait=True)
    claim(1).release()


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
def test_50_racing_claims_never_overlap():
    won = [word for word in run(sys.executable, "-c", RACE).stdout.split() if word != "refused"]
    assert len(won) == len(set(won)) == min(50, len(CORES))
    assert set(map(parse_mask, won)) <= set(CORES)
