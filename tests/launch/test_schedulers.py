"""Grants that leave the mask whole, and variables that a step leaves behind."""

import json
import os
import pty
import shlex
import shutil

import pytest
from support.activating import activating_environment, kinds_in, recipe
from support.running import CORES, OMPPLACE, ROOT, json_lines, need_cores, ompplace, run, show

from ompplace import detect_launcher

MACHINE = "cores 18 x 2 apart\nsockets 2\nnodes 2"
STEP = {
    "SLURM_LOCALID": "0",
    "SLURM_NODEID": "0",
    "SLURM_STEP_TASKS_PER_NODE": "8",
    "SLURM_TASKS_PER_NODE": "8",
}
FOUR = {"SLURM_CPUS_PER_TASK": 4}


@pytest.mark.parametrize(
    ("limits", "variables", "options", "expected"),
    [
        ("", FOUR, [], (4, "worker")),
        ("", FOUR, ["-n", 2, "--rank", 0], (2, "worker")),
        ("", FOUR | {"SLURM_TASKS_PER_NODE": "1,2(x3)", "SLURM_NODEID": 1}, [], (8, "worker")),
        ("", {"SLURM_CPUS_PER_TASK": 2} | STEP, [], (2, "worker")),
        ("", FOUR | {"MPI_LOCALRANKID": 1, "MPI_LOCALNRANKS": 2}, [], (4, "worker")),
        ("", FOUR | {"LOCAL_RANK": 1, "LOCAL_WORLD_SIZE": 2}, [], (2, "worker")),
        ("", {"SLURM_CPUS_ON_NODE": 6}, [], (6, "worker")),
        ("", {"NCPUS": 3, "PBS_JOBID": "1.pbs"}, [], (3, "worker")),
        ("quota 2", FOUR, [], (2, "worker")),
        # The mask is the grant, in CPUs or in cores; or there is no grant.
        ("allowed 0-1,18-19", FOUR, [], (4, "threads")),
        ("allowed 0-3,18-21", FOUR, [], (8, "threads")),
        ("", {"SLURM_CPUS_ON_NODE": 36}, [], (36, "threads")),
        ("", {"NCPUS": 3, "SLURM_CPUS_PER_TASK": "x"}, [], (36, "threads")),
    ],
)
def test_a_grant_acts_as_a_quota(tree, limits, variables, options, expected):
    [worker] = show("--sysroot", tree(f"{MACHINE}\n{limits}"), *options, env=variables)["plan"]["workers"]
    assert (worker["threads"], worker["bind"]) == expected


HERE = os.uname().nodename
PBS, LSF, SGE = {"PBS_JOBID": "1.pbs"}, {"LSB_JOBID": 1}, {"SGE_ROOT": "/sge"}


def mpi(size):
    return {"MPI_LOCALRANKID": 0, "MPI_LOCALNRANKS": size}


@pytest.mark.parametrize(
    ("variables", "hosts", "threads"),
    [
        pytest.param(PBS | mpi(4) | {"NCPUS": 4}, f"{HERE}\n" * 4, 1, id="ncpus=4:mpiprocs=4"),
        pytest.param(PBS | mpi(4) | {"NCPUS": 4}, HERE, 1, id="ncpus=4, and four ranks"),
        pytest.param(PBS | mpi(4) | {"NCPUS": 4}, None, 1, id="a further host, which lacks the file"),
        pytest.param(PBS | mpi(4) | {"NCPUS": 8}, f"{HERE}\n" * 4, 2, id="ncpus=8:mpiprocs=4"),
        pytest.param(PBS | {"NCPUS": 1}, f"{HERE}\n" * 8, 8, id="ncpus=8:mpiprocs=8:ompthreads=1"),
        pytest.param(PBS | mpi(2) | {"NCPUS": 4}, f"{HERE}\n" * 2, 4, id="ncpus=8:mpiprocs=2:ompthreads=4"),
        pytest.param(PBS | {"NCPUS": 1}, "other\n" * 5 + f"{HERE.upper()}.site\r\n" * 3, 3, id="two hosts"),
        (LSF | {"LSB_DJOB_NUMPROC": 8, "LSB_MCPU_HOSTS": f"a 2 {HERE} 2 c 2 d 2 "}, None, 2),
        (LSF | {"LSB_DJOB_NUMPROC": 8, "LSB_MCPU_HOSTS": "another-name 3 b 5"}, None, 3),
        (LSF | {"LSB_DJOB_NUMPROC": 8}, None, 8),
        (SGE | {"NSLOTS": 6}, f"a 2 q@a UNDEFINED\n{HERE} 2 q@b UNDEFINED\nc 2 q@c UNDEFINED\n", 2),
        (SGE | {"NSLOTS": 9}, f"a 4 q\n{HERE} 2 short\n\n{HERE} 3 long\n", 5),
        (SGE | {"NSLOTS": 6, "NHOSTS": 3}, None, 2),
    ],
)
def test_only_this_hosts_part_of_a_grant_counts(tree, tmp_path, variables, hosts, threads):
    if hosts:
        (tmp_path / "hosts").write_text(hosts)
    files = dict.fromkeys(["PBS_NODEFILE", "PE_HOSTFILE"], tmp_path / "hosts")
    [worker] = show("--sysroot", tree(MACHINE), env=variables | files)["plan"]["workers"]
    assert (worker["threads"], worker["bind"]) == (threads, "worker")


def test_the_grant_is_named(tree):
    root = tree(MACHINE)
    for options in ([], ["--children", 2]):
        reasons = show("--sysroot", root, *options, env=FOUR)["plan"]["left_out"]
        assert "beyond the grant of 4 CPUs from SLURM_CPUS_PER_TASK" in reasons
    done = ompplace("show", "--sysroot", root, "--threads", 6, env=FOUR)
    assert "SLURM_CPUS_PER_TASK" in done.stderr and "cgroup" not in done.stdout + done.stderr


def test_leftovers_of_a_step_are_no_launcher():
    batch = {"ENVIRONMENT": "BATCH"}
    assert detect_launcher(STEP | {"SLURM_PTY_PORT": "4000"}) is None
    assert detect_launcher(STEP | batch | {"SLURM_TASKS_PER_NODE": "1"}) is None
    assert detect_launcher(STEP | batch).size == 8


@pytest.fixture
def cluster():
    if "OMPPLACE_TEST_SLURM" not in os.environ:
        pytest.skip("needs the cluster that .ci/slurm starts")
    need_cores(2)
    return {"SLURM_CONF": os.environ["OMPPLACE_TEST_SLURM"]}


REPORT = [
    *OMPPLACE,
    "run",
    "--",
    "sh",
    "-c",
    """echo "{\\"place\\": \\"$OMPPLACE_RANK/$OMPPLACE_WORKERS\\"}" """,
]


def places(output):
    return sorted(report["place"] for report in json_lines(output))


def test_srun_with_a_terminal(cluster, start, tmp_path):
    ours, theirs = pty.openpty()
    shell = start(
        "srun", "-n", 2, "--pty", "bash", "--norc", env=cluster, stdin=theirs, stdout=theirs, stderr=theirs
    )
    report = shlex.join(REPORT)
    os.write(ours, f"cd {tmp_path}; {report} >own 2>&1; srun --overlap -n 2 {report} >step; exit\n".encode())
    assert shell.wait(60) == 0
    assert json.loads((tmp_path / "own").read_text()) == {"place": "0/1"}
    assert places((tmp_path / "step").read_text()) == ["0/2", "1/2"]


def test_sbatch_from_a_step_of_srun(cluster, tmp_path):
    report = shlex.join(REPORT)
    (tmp_path / "job").write_text(f"#!/bin/sh\n{report} >own 2>&1\nsrun -n 2 {report} >step\n")
    submit = 'if [ "$SLURM_PROCID" = 0 ]; then sbatch --parsable -n 2 job; fi'
    job = run("srun", "-n", 2, "sh", "-c", submit, env=cluster, cwd=tmp_path).stdout.strip()
    run("srun", f"--dependency=afterany:{job}", "true", env=cluster)
    assert json.loads((tmp_path / "own").read_text()) == {"place": "0/1"}
    assert places((tmp_path / "step").read_text()) == ["0/2", "1/2"]


def test_the_job_script_that_activates_without_srun(cluster, tmp_path):
    shutil.copy(ROOT / "examples/worker.py", tmp_path / "train.py")
    (tmp_path / "job").write_text(recipe("A Slurm job script"))
    env = {**cluster, **activating_environment(tmp_path), "OMPPLACE_REPORT": tmp_path / "log"}
    run("sh", "-c", 'eval "$(ompplace activate)"; sbatch --wait job', env=env, cwd=tmp_path)
    (kind,) = kinds_in(tmp_path / "log")
    assert kind["team_sizes"] == [2]


def test_srun_without_binding(cluster):
    # Slurm's own plugin still sets the allocation's mask, which a site without it leaves whole.
    whole = ["taskset", "-c", ",".join(map(str, CORES))]
    done = run("srun", "-n", 1, "-c", 1, *whole, *OMPPLACE, "show", "--json", env=cluster)
    [worker] = json.loads(done.stdout)["plan"]["workers"]
    assert (worker["threads"], worker["bind"]) == (1, "worker")
