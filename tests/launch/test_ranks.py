"""Ranks of real launchers that differ from each other, or hide from each other."""

import base64
import json
import os
import shlex
import sys
from importlib.util import find_spec

import pytest
from support.launchers import cores_by_rank, mpirun, torchrun
from support.machines import write_files
from support.running import CORES, HOST, OMPPLACE, json_lines, need_cores, ompplace, planned_masks, run

from ompplace import CpuSet, OMPProcessManager, parse_mask

LAST_AND_FIRST = ["-bind-to", f"user:{min(CORES[-1])},{min(CORES[0])}", "-np", 2]
HALVES = [each.share for each in OMPProcessManager(2).plan] if len(CORES) > 1 else []


@pytest.fixture(autouse=True)
def two_cores():
    need_cores(2)


def by_rank(done):
    return {report["rank"]: report["teams"][0] for report in json_lines(done.stdout)}


def unshare(*flags):
    words = ["unshare", *["--map-root-user"] * (os.getuid() != 0), *flags]
    if run(*words, "true", status=None).returncode:
        pytest.skip("needs namespaces")
    return words


def test_a_script_that_copies_the_rank_and_does_not_exec(native):
    script = 'export LOCAL_RANK=$MPI_LOCALRANKID LOCAL_WORLD_SIZE=$MPI_LOCALNRANKS; "$@"; exit'
    done = mpirun("mpich", *LAST_AND_FIRST, "sh", "-c", script, "sh", *OMPPLACE, "run", native.program())
    assert cores_by_rank(done.stdout, 2) == [{CORES[-1]}, {CORES[0]}] and "in time" not in done.stderr


@pytest.mark.parametrize("flags", [[], ["--mount-proc"], ["--mount-proc", "--net"]], ids=" ".join)
@pytest.mark.parametrize("through", [[], ["sh", "-c", '"$@"; exit', "sh"]], ids=["as PID 1", "below a shell"])
def test_a_pid_namespace_for_each_rank(native, flags, through):
    namespace = unshare("--pid", "--fork", *flags)
    done = mpirun("mpich", *LAST_AND_FIRST, *namespace, *through, *OMPPLACE, "run", native.program())
    assert cores_by_rank(done.stdout, 2) == [{CORES[-1]}, {CORES[0]}] and "in time" not in done.stderr


@pytest.mark.live
@pytest.mark.fixed_pins
def test_ranks_in_pid_namespaces_that_share_a_mask_divide_it(native):
    need_cores(4)
    rank = [*unshare("--pid", "--fork", "--mount-proc"), *OMPPLACE, "run", native.program()]
    done = mpirun("mpich", "-np", 2, "taskset", "-c", HALVES[1], *rank)
    assert by_rank(done) == {p.rank: planned_masks(p) for p in OMPProcessManager(2, cpus=HALVES[1]).plan}


@pytest.mark.parametrize("whole", [0, 1])
def test_one_rank_with_the_whole_mask_keeps_nobody_waiting(native, whole):
    script = f'[ $MPI_LOCALRANKID = {whole} ] || exec taskset -c {CORES[0]} "$@"; exec "$@"'
    done = mpirun("mpich", "-np", 2, "sh", "-c", script, "sh", *OMPPLACE, "run", native.program())
    assert cores_by_rank(done.stdout, 2)[1 - whole] == {CORES[0]} and "in time" not in done.stderr


def test_nobody_waits_for_a_rank_that_is_at_work_already(start):
    def rank(number, *prefix):
        command = [*prefix, *OMPPLACE, "run", "--", "sh", "-c", "echo ready; exec cat"]
        variables = {"LOCAL_RANK": number, "LOCAL_WORLD_SIZE": 2}
        return start(*command, env=variables, stdin=-1, stderr=-1, ready=1)

    rank(0)
    assert "in time" not in rank(1, "taskset", "-c", CORES[-1]).communicate("")[1]


def test_a_rank_that_nobody_answers_keeps_its_mask_and_says_so():
    code = (
        "import ompplace.cli, ompplace._situation.ranks as r; r.RENDEZVOUS_SECONDS = .1; ompplace.cli.main()"
    )
    variables = {"LOCAL_RANK": 1, "LOCAL_WORLD_SIZE": 2}
    done = run("taskset", "-c", CORES[0], sys.executable, "-c", code, "show", "--json", env=variables)
    [worker] = json.loads(done.stdout)["plan"]["workers"]
    assert (worker["rank"], worker["cpus"], worker["bind"]) == (1, str(CORES[0]), "worker")
    assert "did not answer in time" in done.stderr


@pytest.mark.live
@pytest.mark.parametrize("name", ["mpich", "openmpi"])
def test_a_launcher_inside_a_worker_divides_the_workers_cpus(native, name):
    pool = HALVES[1] if len(CORES) > 3 else HOST.allowed
    outer = [*OMPPLACE, "run", "--cpus", pool, "--", "sh", "-c", '"$@"; exit', "sh"]
    done = mpirun(name, "-np", 2, *OMPPLACE, "run", native.program(), through=outer)
    assert all(core <= pool for own in cores_by_rank(done.stdout, 2) for core in own)
    assert "replaces your" not in done.stderr


@pytest.mark.fixed_pins
def test_a_rank_that_is_placed_does_not_divide_its_share_again(native):
    copy = ["sh", "-c", 'LOCAL_RANK=$MPI_LOCALRANKID LOCAL_WORLD_SIZE=2 "$@"', "sh"]
    done = mpirun("mpich", "-np", 2, *OMPPLACE, "run", "--", *copy, *OMPPLACE, "run", native.program())
    teams = [report["teams"][0] for report in json_lines(done.stdout)]
    assert sorted(teams) == sorted(map(planned_masks, OMPProcessManager(2).plan))


@pytest.mark.slow
@pytest.mark.fixed_pins
def test_two_torchruns_under_mpirun(native):
    done = mpirun("mpich", "-np", 2, *torchrun(1), *OMPPLACE, "run", native.program())
    assert by_rank(done) == {p.rank: planned_masks(p) for p in OMPProcessManager(2).plan}


def test_each_rank_warns_of_its_preload_and_only_the_first_of_the_rest():
    script = (
        '[ $MPI_LOCALRANKID = 0 ] || export LD_PRELOAD=/nowhere/libgomp.so.1; OMP_PROC_BIND=true exec "$@"'
    )
    lines = mpirun("mpich", "-np", 2, "sh", "-c", script, "sh", *OMPPLACE, "run", "true").stderr.splitlines()
    own, common = (
        [line for line in lines if "ompplace: " in line and word in line] for word in ("nowhere", "BIND")
    )
    assert len(own) == len(common) == 1 and "warning: rank 1: " in own[0]


@pytest.mark.parametrize("word", ["--local_rank=1", "--local-rank=1"])
def test_deepspeeds_argument_goes_to_the_script(tmp_path, word):
    (tmp_path / "train.py").write_text("import os, sys; print(os.environ['OMPPLACE_RANK'], *sys.argv[1:])")
    command = [word, "run", "--", sys.executable, "-u", tmp_path / "train.py", "fit"]
    assert ompplace(*command, env={"LOCAL_RANK": 1, "LOCAL_SIZE": 2}).stdout == f"1 {word} fit\n"


@pytest.mark.skipif(not find_spec("deepspeed"), reason="needs deepspeed")
@pytest.mark.slow
@pytest.mark.fixed_pins
def test_deepspeed(native):
    world = base64.urlsafe_b64encode(b'{"localhost": [0, 1]}').decode()
    launch = ["-m", "deepspeed.launcher.launch", f"--world_info={world}", "--module", "ompplace"]
    done = run(sys.executable, *launch, "run", native.program(), env={"DS_ACCELERATOR": "cpu"})
    assert by_rank(done) == {p.rank: planned_masks(p) for p in OMPProcessManager(2).plan}


def test_a_rank_without_a_size_is_not_pinned(native):
    done = ompplace("run", native.program(), env={"LOCAL_RANK": 1})
    assert set(json.loads(done.stdout)["teams"][0].split()) == {str(HOST.allowed)}
    assert "LOCAL_RANK is 1" in done.stderr and "--rank 1" in done.stderr


@pytest.fixture
def with_gpus(tmp_path):
    """In front of a command, puts GPUs 0 and 1 by this machine's second half, and 2 and 3 by its first."""
    for gpu in range(4):
        facts = {"class": "0x030200", "vendor": "0x10de", "local_cpulist": HALVES[1 - gpu // 2]}
        write_files(tmp_path / f"pci/0000:0{gpu}:00.0", facts)
    if os.path.exists("/proc/driver/nvidia") or not os.path.isdir("/sys/bus/pci/devices"):
        pytest.skip("needs PCI, and no real GPU")
    mount = shlex.join(["mount", "--bind", str(tmp_path / "pci"), "/sys/bus/pci/devices"])
    return [*unshare("--mount"), "sh", "-c", f'{mount} && exec "$@"', "sh"]


def shares_by_rank(done):
    return [parse_mask(team.replace(" ", ",")) for _, team in sorted(by_rank(done).items())]


@pytest.mark.live
def test_ranks_that_are_shown_one_gpu_each_have_all_of_their_halves(native, with_gpus):
    script = 'CUDA_VISIBLE_DEVICES=$((MPI_LOCALRANKID + 1)) exec "$@"'
    rank = ["sh", "-c", script, "sh", *OMPPLACE, "run", "--near", "gpu", native.program()]
    done = mpirun("mpich", "-np", 2, *rank, through=with_gpus)
    assert shares_by_rank(done) == HALVES[::-1] and not done.stderr


@pytest.mark.parametrize("is_in_front", [False, True])
@pytest.mark.slow
def test_torchruns_ranks_follow_their_gpus(with_gpus, is_in_front):
    ours = [*OMPPLACE, "run", "--near", "gpu", "--"]
    code = "import os; os.write(1, f\"{os.environ['LOCAL_RANK']}:{[*os.sched_getaffinity(0)]}\\n\".encode())"
    launch = [*ours, *torchrun(2)] if is_in_front else [*torchrun(2), *ours]
    done = run(*with_gpus, *launch, sys.executable, "-c", code, env={"CUDA_VISIBLE_DEVICES": "1,2"})
    assert [CpuSet(json.loads(line[2:])) for line in sorted(done.stdout.splitlines())] == HALVES[::-1]
