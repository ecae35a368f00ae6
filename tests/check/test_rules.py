"""The rules of `check` and the cures of `fix`, on samples made by hand. Other files provoke them live."""

import re

import pytest
from support.machines import write_machine
from support.samples import LIBGOMP, neighbour, placed, process, sample

from ompplace import Topology, parse_mask
from ompplace._check.cure import Cure
from ompplace._check.examination import judge
from ompplace._check.process import NO_FILE, PASSED_OVER, Copy, Paging, Runtimes
from ompplace._machine.cgroup import Quota
from ompplace._options import parse_options
from ompplace._render.report import render
from ompplace._render.terminal import Painter

STRICT = {"OMP_PLACES": "{0},{1},{2},{3}"}
WHEELS = "/site-packages/scikit_learn.libs/libgomp-a.so"
MAPPED = {"files": {LIBGOMP: "0-1"}}


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    """CPUs 0-3 and 8-11 are the cores of node 0, and the rest those of node 1."""
    return Topology.read(
        write_machine(tmp_path_factory.mktemp("host"), "cores 8 x 2 apart\nsockets 2\nnodes 2")
    )


def verdict(taken):
    """Each finding's code, with a ! for a fault, and its line from `ompplace` on."""
    return [
        (each.code + "!" * (each.severity == "fault"), each.fix.rpartition("ompplace ")[2])
        for each in judge(taken).report.findings
    ]


def with_copies(*families, **more):
    copies = [Copy(f"/{family}.so", family, "a package", is_preloaded=True) for family in families]
    return Runtimes(copies, {"/caller.so": ["libgomp.so.1"]}, **more)


def idle_with(runtimes, **more):
    one = process(10, "~0-15", **MAPPED, **more)
    one.runtimes = runtimes
    return one


RUN = "run -- YOUR_COMMAND"
FINDINGS = {
    "stacked-threads!": (lambda: [process(10, "0 0")], RUN),
    "narrowed-runtime!": (lambda: [process(10, "0 ~1 0 0", (LIBGOMP, WHEELS), STRICT)], RUN),
    "pinned-main": (lambda: [process(10, "0 1 2 3 ~0", variables=STRICT)], RUN),
    "sibling-threads!": (lambda: [process(10, "0,8 0,8")], "run --threads 2 -- YOUR_COMMAND"),
    "piled-teams!": (
        lambda: [process(10, "~0-3 0p 1 0p 1", variables=STRICT | {"OMP_NUM_THREADS": 2})],
        "run --threads 4 -- YOUR_COMMAND",
    ),
    "oversized-team!": (
        lambda: [placed(10, "0-1 1 0-1 0-1", "0-1", {"OMP_NUM_THREADS": 4})],
        "run --threads 2 -- YOUR_COMMAND",
    ),
    "own-pool!": (
        lambda: [placed(10, "0-1 ~5", "0-1", runtimes=(), files={"/libonnxruntime.so": "0-1"})],
        "run -- env ORT_INTRA_OP_NUM_THREADS=2 YOUR_COMMAND",
    ),
    "shared-cores!": (
        lambda: [process(10, "0-1 0-1"), process(20, "0-1 0-1")],
        "run --threads 2 -- YOUR_COMMAND",
    ),
    "idle-spinning!": (lambda: [process(10, "~0-15 0-15b 0-15b", ())], RUN),
    "plan-drift!": (lambda: [placed(10, "4-5 4-5", "0-1")], "taskset -a -p -c 0-1 10"),
    "team-across-nodes": (lambda: [process(10, "0 4")], "run --cpus 0-3,8-11 --threads 2 -- YOUR_COMMAND"),
    "remote-memory!": (
        lambda: [process(10, "0-3", anonymous={1: 1 << 30})],
        "run --cpus 0-3 --memory bind -- YOUR_COMMAND",
    ),
    "page-faults": (lambda: [process(10, "0-15", paging=Paging(200_000, 0, 0.5))], RUN),
    "conflicting-variables": (
        lambda: [process(10, "~0-15", variables={"OMP_NUM_THREADS": 4, "MKL_NUM_THREADS": 1})],
        "env -u MKL_NUM_THREADS YOUR_COMMAND",
    ),
    "preload-missing!": (lambda: [idle_with(with_copies(unloaded={LIBGOMP: NO_FILE}))], RUN),
    "preload-ignored!": (lambda: [idle_with(with_copies(unloaded={LIBGOMP: PASSED_OVER}))], RUN),
    "preload-too-old!": (lambda: [idle_with(with_copies("gnu", objection="it lacks GOMP_5.0"))], RUN),
    "split-calls!": (lambda: [idle_with(with_copies(splits={"/a.so": {LIBGOMP: "f", WHEELS: "g"}}))], RUN),
    "runtime-clash!": (lambda: [idle_with(with_copies("llvm", "intel"))], RUN),
    "dead-team!": (lambda: [process(10, "~0-15", waits_for_team_in=Copy(LIBGOMP, "gnu", "a package"))], RUN),
}


@pytest.mark.parametrize("code", FINDINGS)
def test_each_finding_and_its_line(host, code):
    make, line = FINDINGS[code]
    found_code, found_line = verdict(sample(host, *make()))[0]
    assert (found_code, sorted(found_line.split())) == (code, sorted(line.split()))


def test_a_busy_neighbour_and_the_way_out(host):
    taken = sample(host, placed(10, "0-1 1", "0-1"), neighbours=[neighbour(99, "0"), neighbour(98, "1")])
    assert verdict(taken) == [("busy-neighbour!", "fix --cpus 2-3,10-11 10")]


@pytest.mark.parametrize(
    ("masks", "more", "words", "line"),
    [
        ("~0-15" + " 0-15p 0-15" * 12, {}, "12 threads of the program work at once", "run --threads 1 --"),
        ("0-15 " * 20, {}, "one team of 20", "run -- env OMP_THREAD_LIMIT=8"),
        ("0-15" + " 0-15?" * 31, {}, "cannot tell", "run --"),
        ("0-15" + " 0-15 0-15b" * 15, {}, "15 threads of OpenBLAS's own pool", "run --"),
        ("~0-15" + " 0-15p 0-15b" * 12, {"runtimes": ()}, "OpenBLAS's own", "env OPENBLAS_NUM_THREADS=1"),
        ("0 ~0-15b 0 0", {"runtimes": (LIBGOMP, WHEELS)}, "sched_setaffinity", "taskset -a -p -c 0-15 10"),
        ("0 0", {}, "remove the taskset", "run --"),
    ],
)
def test_the_blame_follows_the_evidence(machine, masks, more, words, line):
    host = machine("cores 8 x 2 apart")
    finding = judge(sample(host, process(10, masks, **more))).report.findings[0]
    assert words in finding.message
    assert finding.fix.rpartition("ompplace ")[2].removesuffix(" YOUR_COMMAND") == line


def test_a_taskset_under_run_is_named(host):
    (finding,) = judge(sample(host, placed(10, "2 2", "0-3", {"OMPPLACE_ROLE": "helper"}))).report.findings
    assert "only 1 place" in finding.message and "remove the taskset" in finding.message


def test_a_neighbour_does_not_displace_the_cure_for_a_jobs_own_fault(host):
    piled = process(10, "0 ~1 0 0", (LIBGOMP, WHEELS), STRICT)
    assert verdict(sample(host, piled, neighbours=[neighbour(99, "0")])) == [("narrowed-runtime!", RUN)]


@pytest.mark.parametrize(
    ("more", "lines"),
    [
        ({"files": {"/ompplace-worker.so": "0-1"}}, ["run --allocator tcmalloc -- YOUR_COMMAND"]),
        ({"has_malloc_settings": True}, ["run --allocator tcmalloc -- YOUR_COMMAND"]),
        ({"files": {"/libjemalloc.so.2": "0-1"}}, []),
        ({"runtimes": ()}, []),
        ({"paging": Paging(200_000, 170_000, 0.5)}, []),
        ({"paging": Paging(200_000, 0, 0.05)}, []),
    ],
)
def test_page_faults_get_the_cure_that_is_left(host, more, lines):
    one = process(10, "0-15", **{"paging": Paging(200_000, 0, 0.5), **more})
    assert [line for _, line in verdict(sample(host, one))] == lines


def test_the_text_agrees_with_itself_and_blames_no_quota_without_one(host):
    one = process(10, "0 0 0 ~0", runtimes=())
    one.threads[3].name, one.cpuset = "ompplace:yields", parse_mask("0-1")
    text = render(judge(sample(host, one, neighbours=[neighbour(99, "1")])), Painter(None))
    assert "wait 67% of the time" in " ".join(text.split()) and re.search(r"4 +3 +33% +67%", text)
    assert "no fault, but 1 piece of advice" in text
    lone = process(10, "0-1 0-1 ~0-1")
    lone.threads[2].name = "ompplace:yields"
    text = render(judge(sample(host, lone)), Painter(None))
    assert "no rival is visible" in text and "quota" not in text


def test_a_quota_that_throttles(host):
    one = process(10, "0-3 0-3 0-3", quota=Quota(cpus=1.5, folder="pod"))
    assert verdict(sample(host, one, throttled={"pod": 0.1})) == []
    assert verdict(sample(host, one, throttled={"pod": 0.9})) == [
        ("throttled!", "run --threads 1 -- YOUR_COMMAND")
    ]


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: [placed(10, "0-3 1 2 3 ~0-3", "0-3")], id="a worker"),
        pytest.param(lambda: [placed(10, "0-1 1", "0-1"), placed(20, "2-3 3", "2-3")], id="two workers"),
        pytest.param(lambda: [process(10, "0-3 0-3")], id="a team that floats"),
        pytest.param(lambda: [process(10, "0-15 " * 40, ())], id="an ordinary program on a full machine"),
        pytest.param(lambda: [process(10, "~0 ~0")], id="an idle pile"),
    ],
)
def test_what_is_sound_gets_no_finding_and_no_move(host, make):
    taken = sample(host, *make())
    cure = Cure(taken, taken.processes, None)
    assert verdict(taken) == [] and not any(map(cure.moves, taken.processes))


def test_a_pool_gets_one_line_for_its_parent(host):
    family = {"executable": "/python", "group": 10}
    parent = process(10, "~0-15", (), **family)
    workers = [process(pid, "0-15 " * 16, parent=10, is_fork=True, **family) for pid in (100, 200)]
    findings = judge(sample(host, parent, *workers)).report.findings
    [(line, commands)] = {(each.fix.rpartition("ompplace ")[2], each.commands) for each in findings}
    assert "--children 2" in line and commands == (10,)


def test_a_line_keeps_the_launchs_options_but_for_those_that_it_replaces(host):
    options = parse_options({"map": "0-1", "home": False, "smt": "all", "threads": 4})
    worker = placed(10, "0-1 1 0-1 0-1", "0-1", {"OMP_NUM_THREADS": 4}, options=options)
    assert (
        verdict(sample(host, worker))[0][1] == "run --smt all --map 0-1 --threads 2 --no-home -- YOUR_COMMAND"
    )


@pytest.mark.parametrize(
    ("make", "cpus", "expected"),
    [
        pytest.param(
            lambda: [process(10, "0 ~1 ~2 0 0", variables=STRICT)], None, "0-3 1 2 0-3 0-3", id="pile"
        ),
        pytest.param(lambda: [process(10, "0 0")], None, "0 0", id="a taskset stands"),
        pytest.param(
            lambda: [placed(10, "2 2", "0-3", {"OMPPLACE_ROLE": "helper"})], None, "2 2", id="under run"
        ),
        pytest.param(lambda: [process(10, "0 0")], "2-3", "2-3 2-3", id="--cpus"),
        pytest.param(lambda: [placed(10, "4 4", "0-1")], None, "0-1 1", id="back to the plan"),
    ],
)
def test_cures(host, make, cpus, expected):
    taken = sample(host, *make())
    moves = Cure(taken, taken.processes, cpus and parse_mask(cpus)).moves(taken.processes[0])
    assert " ".join(str(moves.get(each, each.mask)) for each in taken.processes[0].threads) == expected


@pytest.mark.parametrize("server", ["0-1", "~0-1"], ids=["a busy server", "an idle server"])
def test_an_engine_that_polls_on_its_workers_cores_gets_one_of_its_own(machine, server):
    taken = sample(
        machine("cores 2 x 1 apart"),
        process(100, server, runtimes=()),
        process(200, "0-1", runtimes=(), parent=100, title="VLLM::EngineCore"),
        process(300, "0 1", parent=200, title="VLLM::Worker"),
    )
    assert verdict(taken) == [("shared-cores!", "run --reserve 1 -- YOUR_COMMAND")]


def test_a_claim_in_a_restart_line_has_room_for_the_jobs_children(machine):
    topology = machine("cores 2 x 1")
    children = [process(pid, "0-1 0-1", parent=10, group=10, is_fork=True) for pid in (11, 12)]
    found = verdict(sample(topology, process(10, "~0-1"), *children, process(20, "0-1 0-1")))
    assert ("shared-cores!", "run --claim 2 --wait --children 2 -- YOUR_COMMAND") in found
