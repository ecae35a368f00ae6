import pickle

import pytest
from support.machines import SERVER_768, TWO_SOCKETS
from support.promises import check_promises

from ompplace import OMPProcessManager, PlanError, create_omp_places


@pytest.fixture
def plan(machine):
    return lambda description, *args, **options: (
        OMPProcessManager(*args, topology=machine(description), **options).plan
    )


def masks(plan):
    return "|".join(str(placement.cpus) for placement in plan)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "0-7"),
        ({"workers": 2}, "0-3|4-7"),
        ({"workers": 4}, "0-1|2-3|4-5|6-7"),
        ({"workers": 4, "rank": 2}, "4-5"),
        ({"workers": 2, "smt": "all"}, "0-3,8-11|4-7,12-15"),
        ({"workers": 2, "bind": "worker", "threads": 1}, "0-3,8-11|4-7,12-15"),
        ({"workers": 2, "bind": "none"}, "0-15|0-15"),
        ({"workers": 2, "threads": 3}, "0-3|4-7"),
        ({"workers": 2, "reserve": 2}, "0-2|4-6"),
        ({"workers": 3, "equal": True}, "0-1|2-3|4-5"),
        ({"workers": 3, "equal": " Yes"}, "0-1|2-3|4-5"),
        ({"workers": 3, "equal": "false"}, "0-1|2-3|4-7"),
        ({"strategy": "sockets"}, "0-3|4-7"),
        ({"strategy": "cores", "cpus": "2-4,10"}, "2|3|4"),
        ({"strategy": "all"}, "0-7"),
        ({"cpus": "8-11"}, "8-11"),
        ({"map": "7,15|0-1"}, "7,15|0-1"),
    ],
)
def test_options(plan, options, expected):
    assert masks(plan(TWO_SOCKETS, **options)) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"workers": 17}, "use workers=16 or fewer"),
        ({"workers": 0}, "from 1 to"),
        ({"workers": 2, "rank": 2}, "ranks 0 to 1"),
        ({"cpus": "14-17"}, "CPU 16-17.*choose from 0-15"),
        ({"map": "0-2|2-3"}, "CPU 2 twice"),
        ({"map": "0|1", "workers": 3}, "drop workers="),
        ({"map": "0||1"}, "names no CPU"),
        ({"threads": 17}, "threads=16 or fewer"),
        ({"reserve": 8}, "reserve=7 or less"),
        ({"kind": "efficiency"}, "no such core"),
        ({"equal": "maybe"}, "equal 'maybe': use True or False"),
        ({"strategy": "numa"}, "use one of"),
        ({"near": "eth9"}, "no device 'eth9'"),
        ({"map": "0", "strategy": "nodes"}, "drop one"),
    ],
)
def test_impossible_plans_name_the_way_out(plan, options, message):
    with pytest.raises(PlanError, match=message):
        plan(TWO_SOCKETS, **options)


def test_create_omp_places(machine):
    plan = create_omp_places(machine(TWO_SOCKETS), "nodes", 1)
    assert [placement.places for placement in plan] == ["{0,1,2,3},{1},{2},{3}", "{4,5,6,7},{5},{6},{7}"]
    assert pickle.loads(pickle.dumps(plan)) == plan


def test_siblings_are_handed_out_last_and_with_a_warning(plan):
    assert not plan(TWO_SOCKETS, 8).warnings
    assert "share a core" in plan(TWO_SOCKETS, 9).warnings[0]
    assert "share a core" in plan(TWO_SOCKETS, map="0|8").warnings[0]


def test_says_why_a_cpu_is_left_out(plan):
    result = plan(TWO_SOCKETS + "allowed 1-15\nisolated 2,10\noffline 11", reserve=1, threads=4)
    reasons = {0: "mask or cpuset", 2: "isolated", 11: "offline", 7: "reserved", 9: "sibling", 6: "--threads"}
    assert {cpu: word for cpu, word in reasons.items() if word in (result.why(cpu) or "")} == reasons
    assert result.why(1) is None


def test_isolated_cpus_are_used_when_named(plan):
    assert masks(plan("cores 4 x 1\nisolated 2-3\nallowed 0-1")) == "0-1"
    assert masks(plan("cores 4 x 1\nisolated 2-3\nallowed 0-1", cpus="2-3")) == "2-3"


def test_l3_groups_stay_whole(plan, machine):
    assert masks(plan("cores 16 x 1\nl3 0-5|6-11|12-15", 3)) == "0-5|6-11|12-15"
    topology = machine(SERVER_768)
    for workers in (8, 16, 24, 48):
        shares = [placement.share for placement in OMPProcessManager(workers, topology=topology).plan]
        assert all(any(group <= share for share in shares) for group in topology.l3)


def test_a_workers_nodes_are_near_each_other(plan):
    crossed = "cores 8 x 1\nnodes 4\ndistances 10 30 12 30 | 30 10 30 12 | 12 30 10 30 | 30 12 30 10"
    result = plan(crossed, 2)
    assert masks(result) == "0-1,4-5|2-3,6-7"
    assert [(p.memory, p.memory_nodes) for p in result] == [("none", (0, 2)), ("none", (1, 3))]


def test_near_devices(plan):
    devices = TWO_SOCKETS + "device 0000:3b:00.0 1 gpu\ndevice 0000:af:00.0 0 gpu\ndevice 0000:5e:00.0 1 eth0"
    assert masks(plan(devices, near="gpu:0,gpu:1")) == "4-7|0-3"
    assert masks(plan(devices, near=["eth0", "3B:00.0"])) == "4-5|6-7"
    assert "does not say" in plan(TWO_SOCKETS + "device 0000:01:00.0 -1 eth0", near="eth0").warnings[0]


def test_quota_caps_all_workers_together(plan):
    result = plan(TWO_SOCKETS + "quota 5.5", 2)
    assert sorted(p.threads for p in result) == [2, 3] and {p.bind for p in result} == {"worker"}
    assert [p.threads for p in plan(TWO_SOCKETS + "quota 0.5", 3)] == [1, 1, 1]
    assert plan(TWO_SOCKETS + "quota 2", map="0-1")[0].bind == "threads"
    assert plan(TWO_SOCKETS + "quota 16")[0].bind == "threads"


class TestWhatUsersHaveReported:
    def test_arm_server_with_a_list(self, plan):
        (worker,) = plan("cores 96 x 1", cpus="0-63")
        assert (worker.threads, str(worker.team)) == (64, "0-63")

    def test_scheduler_gets_whole_cores(self, plan):
        assert str(plan(TWO_SOCKETS, 2, reserve=2).reserved) == "3,7,11,15"

    def test_cpuset_leaves_out_node_0(self, plan):
        (worker,) = plan("cores 120 x 2 apart\nnodes 2\nallowed 60-119,180-239", strategy="nodes")
        assert (str(worker.cpus), worker.memory, worker.memory_nodes) == ("60-119", "prefer", (1,))

    def test_only_the_upper_half_is_allowed(self, plan):
        assert masks(plan("cores 128 x 1\nnodes 2\nallowed 64-127", 2)) == "64-95|96-127"

    def test_gh200_has_one_domain(self, plan):
        assert masks(plan("cores 72 x 1\nnodes 0-71||||||||", strategy="nodes")) == "0-71"

    def test_threadripper_nodes_without_memory(self, plan):
        distances = "10 12 16 16 | 12 10 16 16 | 16 16 10 12 | 16 16 12 10"
        result = plan(
            f"cores 24 x 2 apart\nnodes 4\nmemory 0 32 32 0\ndistances {distances}", strategy="nodes"
        )
        assert masks(result) == "0-5|6-11|12-17|18-23"
        assert [placement.memory_nodes for placement in result] == [(1,), (1,), (2,), (2,)]

    def test_power_in_smt4_mode(self, plan):
        power = "cores 2 x 8 together\noffline 4-7,12-15\nstyle power"
        assert masks(plan(power)) == "0-3,8-11"
        assert masks(plan(power, smt=2)) == "0-1,8-9"

    def test_s390_books(self, plan):
        result = plan("cores 25 x 1\nnodes 1\nbooks 0-11|12-23|24", strategy="books")
        assert masks(result) == "0-11|12-23|24"
        assert "lopsided" in result.warnings[0]
        assert {placement.memory_nodes for placement in result} == {(0,)}

    def test_hybrid_laptop(self, plan):
        laptop = "cores 0-1|2-3|4-5|6-7|8-9|10-11|12|13|14|15|16|17|18|19\natoms 12-19"
        assert masks(plan(laptop, kind="performance")) == "0,2,4,6,8,10"
        assert "--kind performance" in plan(laptop).warnings[0]

    def test_quota_of_one(self, plan):
        (worker,) = plan("cores 16 x 1\nquota 1")
        assert (worker.threads, str(worker.cpus), worker.places) == (1, "0-15", "")

    def test_gvisor(self, machine):
        topology = machine("cores 40 x 1\nstyle hex")
        assert (len(topology.cores), len(topology.nodes), topology.warnings) == (40, 1, ())
        check_promises(topology, OMPProcessManager(3, topology=topology).plan)

    def test_core_id_repeats_in_each_socket(self, plan):
        assert plan(TWO_SOCKETS)[0].threads == 8

    def test_two_engines_plan_apart(self, plan):
        assert (masks(plan(TWO_SOCKETS, 2, rank=0)), masks(plan(TWO_SOCKETS, 2, rank=1))) == ("0-3", "4-7")


METEOR_LAKE = "cores 0-1|2-3|4-5|6|7|8|9|10|11\nl3 0-9\natoms 6-11"
ARROW_LAKE = "cores 12 x 1\nl3 0-9\natoms 4-9\nlowpower 10-11"
GB10 = "cores 20 x 1\nl3 2\ncapacity 718:0-4 997:5-9 731:10-14 1024:15-19"


@pytest.mark.parametrize(
    ("description", "options", "cpus"),
    [
        (METEOR_LAKE, {"claim": 2}, "0,2"),
        (METEOR_LAKE, {"claim": 5}, "0,2,4,6-7"),
        (METEOR_LAKE, {"claim": 2, "cpus": "6-11"}, "6-7"),
        (GB10, {"claim": 4}, "5-8"),
        (GB10, {"claim": 8}, "5-9,15-17"),
        (ARROW_LAKE, {"kind": "performance"}, "0-3"),
        (ARROW_LAKE, {"kind": "efficiency"}, "4-11"),
    ],
)
@pytest.mark.filterwarnings("ignore:the topology is a stored one")
def test_the_fastest_cores_come_first(machine, description, options, cpus):
    assert str(OMPProcessManager(topology=machine(description), **options).plan[0].cpus) == cpus


@pytest.mark.parametrize(
    ("options", "warns"),
    [({"bind": "worker"}, True), ({"bind": "threads"}, False), ({"bind": "worker", "workers": 4}, False)],
)
def test_floating_threads_on_isolated_cpus(machine, options, warns):
    plan = OMPProcessManager(topology=machine("cores 8 x 1\nisolated 4-7"), cpus="4-7", **options).plan
    assert any("isolated CPUs 4-7" in warning for warning in plan.warnings) == warns


@pytest.mark.parametrize(
    "text", ["0x00FF,0xFF00", "0x3,0xc", "0xf,f0", "0x000000FF,0x0000FF00", "0x0,0x0000000ff00"]
)
@pytest.mark.parametrize("option", ["cpus", "map"])
def test_slurms_list_of_masks_is_not_taken_for_one(machine, option, text):
    with pytest.raises(PlanError, match=f"ambiguous.*map='{text.replace(',', '.')}'"):
        OMPProcessManager(topology=machine("cores 96 x 1"), **{option: text})


@pytest.mark.parametrize(
    ("text", "cpus"),
    [
        ("0x000000ff,0x0", "32-39"),
        ("0x00000001,,0x0000000f", "0-3,64"),
        ("0x1,000000FF", "0-7,32"),
        ("0xF0", "4-7"),
    ],
)
def test_one_wide_mask_parses_in_silence(machine, text, cpus):
    plan = OMPProcessManager(topology=machine("cores 96 x 1"), cpus=text).plan
    assert (str(plan[0].cpus), plan.warnings) == (cpus, ())
