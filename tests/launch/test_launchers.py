import os

import pytest
from support.launchers import cores_by_rank, mpirun, torchrun
from support.machines import TWO_SOCKETS
from support.running import CORES, HOST, OMPPLACE, json_lines, need_cores, planned_masks, run, show

from ompplace import CpuSet, OMPProcessManager, PlanError, detect_launcher

SLURM = {"SLURM_LOCALID": "0", "SLURM_NODEID": "3", "SLURM_STEP_TASKS_PER_NODE": "2(x3),1"}
TORCHRUN = {"LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": "none"}
OPEN_MPI = {"OMPI_COMM_WORLD_LOCAL_RANK": "1", "OMPI_COMM_WORLD_LOCAL_SIZE": "2"}


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        ({"LOCAL_RANK": "2", "LOCAL_WORLD_SIZE": "4"}, ("torchrun", 2, 4)),
        ({"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "4", "RANK": "7", "WORLD_SIZE": "8"}, ("torchrun", 3, 4)),
        ({"LOCAL_RANK": "1", "LOCAL_SIZE": "2"}, ("DeepSpeed", 1, 2)),
        ({"MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "3"}, ("MPICH", 1, 3)),
        ({"PALS_LOCAL_RANKID": "0", "PALS_LOCAL_SIZE": "8"}, ("PALS", 0, 8)),
        (SLURM, ("Slurm", 0, 1)),
        (SLURM | {"SLURM_NODEID": "2"}, ("Slurm", 0, 2)),
        (SLURM | OPEN_MPI, ("Open MPI", 1, 2)),
        ({"HOROVOD_LOCAL_RANK": "1", "HOROVOD_LOCAL_SIZE": "4"}, ("Horovod", 1, 4)),
        (SLURM | {"FLUX_TASK_LOCAL_ID": "3", "FLUX_JOB_SIZE": "8", "FLUX_JOB_NNODES": "2"}, ("Flux", 3, 4)),
        ({"LOCAL_RANK": "1", "WORLD_SIZE": "4", "MASTER_ADDR": "127.0.0.1"}, ("torchrun", 1, 4)),
        ({"LOCAL_RANK": "-1"} | OPEN_MPI, ("Open MPI", 1, 2)),
        # A script has copied the rank, or a real torchrun has started ranks of its own.
        ({"LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"} | OPEN_MPI, ("torchrun", 1, 2)),
        (TORCHRUN | OPEN_MPI, ("torchrun", 3, 4)),
        (TORCHRUN | SLURM, ("torchrun", 1, 2)),
        (TORCHRUN | SLURM | {"SLURM_NODEID": "0", "SLURM_LOCALID": "1"}, ("torchrun", 3, 4)),
    ],
)
def test_detection(environ, expected):
    launcher = detect_launcher(environ)
    assert (launcher.name, launcher.rank, launcher.size) == expected


@pytest.mark.parametrize(
    "environ",
    [
        {"SLURM_LOCALID": "0", "SLURM_NODEID": "0"},
        {"LOCAL_RANK": "-1", "LOCAL_WORLD_SIZE": "2"},
        {"LOCAL_RANK": ""},
        {"LOCAL_WORLD_SIZE": "2"},
        {"LOCAL_RANK": "1", "WORLD_SIZE": "4", "MASTER_ADDR": "node7"},
        {"FLUX_TASK_LOCAL_ID": "0", "FLUX_JOB_SIZE": "3", "FLUX_JOB_NNODES": "2"},
    ],
)
def test_no_rank_of_a_known_number(environ):
    assert detect_launcher(environ) is None


@pytest.mark.parametrize(
    ("environ", "message"),
    [
        ({"LOCAL_RANK": "x", "LOCAL_WORLD_SIZE": "4"}, "LOCAL_RANK='x'"),
        ({"LOCAL_RANK": "4", "LOCAL_WORLD_SIZE": "4"}, "does not fit"),
        ({"MPI_LOCALRANKID": "0"}, "MPI_LOCALNRANKS is not"),
        ({"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "4"} | OPEN_MPI, "rank 0 of 4, but"),
        (SLURM | {"SLURM_STEP_TASKS_PER_NODE": "2(x"}, "not a list"),
        (SLURM | {"SLURM_NODEID": "4"}, "has no node"),
    ],
)
def test_senseless_variables(environ, message):
    with pytest.raises(PlanError, match=message):
        detect_launcher(environ)


def test_when_the_variables_are_obeyed(tree):
    root = tree(TWO_SOCKETS)

    def cpus(*words, **more):
        return [w["cpus"] for w in show("--sysroot", root, *words, env=OPEN_MPI | more)["plan"]["workers"]]

    assert cpus() == ["4-7"]
    assert (cpus("-n", 1), cpus(OMPPLACE_ROLE="worker", OMPPLACE_CHILDREN=2)) == (["0-7"], ["0-15"])


@pytest.mark.live
@pytest.mark.parametrize("ranks", [2, 4])
def test_open_mpi_defaults(native, ranks):
    need_cores(ranks)
    done = mpirun("openmpi", "-np", ranks, *OMPPLACE, "run", "--", native.program())
    used = sum(map(len, cores_by_rank(done.stdout, ranks)))
    # It binds two ranks to a core each, and more to sockets.
    assert used == (2 if ranks == 2 else len(CORES))
    assert done.stderr.count("--bind-to none") == (used < len(CORES))


@pytest.mark.live
@pytest.mark.parametrize(
    "launcher", [("openmpi", "--bind-to", "none"), ("mpich",)], ids=lambda words: words[0]
)
@pytest.mark.fixed_pins
def test_unbound_ranks_divide_the_machine(native, launcher):
    need_cores(2)
    done = mpirun(*launcher, "-np", 2, *OMPPLACE, "run", "--", native.program())
    teams = {report["rank"]: report["teams"][0] for report in json_lines(done.stdout)}
    assert teams == {p.rank: planned_masks(p) for p in OMPProcessManager(2).plan}


@pytest.mark.live
def test_a_rank_keeps_a_mask_of_its_own(native):
    need_cores(2)
    masks = [min(CORES[-1]), min(CORES[0])]
    done = mpirun(
        "mpich", "-bind-to", f"user:{masks[0]},{masks[1]}", "-np", 2, *OMPPLACE, "run", native.program()
    )
    assert cores_by_rank(done.stdout, 2) == [{CORES[-1]}, {CORES[0]}]


@pytest.mark.slow
@pytest.mark.fixed_pins
def test_torchrun(native):
    need_cores(2)
    done = run(*torchrun(2), *OMPPLACE, "run", native.program())
    teams = {report["rank"]: report["teams"][0] for report in json_lines(done.stdout)}
    assert teams == {p.rank: planned_masks(p) for p in OMPProcessManager(2).plan}


def test_srun(native):
    if "OMPPLACE_TEST_SLURM" not in os.environ:
        pytest.skip("needs the cluster that .ci/slurm starts")
    need_cores(2)
    env = {"SLURM_CONF": os.environ["OMPPLACE_TEST_SLURM"]}
    for binding in ("--cpu-bind=none", "--cpu-bind=cores"):
        done = run("srun", "-n", 2, binding, *OMPPLACE, "run", "--", native.program(), env=env)
        assert (
            CpuSet().union(*(core for own in cores_by_rank(done.stdout, 2) for core in own)) <= HOST.allowed
        )
    done = run("srun", "-n", 1, "-c", 1, *OMPPLACE, "run", "--", native.program(), env=env)
    assert len(cores_by_rank(done.stdout, 1)[0]) == 1 and not done.stderr
