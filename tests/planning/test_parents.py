"""Plans for commands that start their own workers."""

import pickle

import pytest

from ompplace import CpuSet, OMPProcessManager, PlanError

MACHINE = "cores 12 x 2 apart\nsockets 2\nnodes 2\n"


@pytest.fixture
def plan(machine):
    return lambda more="", **options: OMPProcessManager(topology=machine(MACHINE + more), **options).plan


@pytest.mark.parametrize("count", [1, 2, 3, 5, 12, 24])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"smt": "all"},
        {"bind": "worker"},
        {"equal": True},
        {"threads": 1},
        {"memory": "bind"},
        {"bind": "none"},
    ],
    ids=str,
)
def test_children_are_placed_as_that_many_workers_would_be(plan, count, options):
    parents, workers = plan(children=count, **options), plan(workers=count, **options)
    (parent,) = parents
    assert parent.children == workers.placements and parents.left_out == workers.left_out
    assert (parent.cpus, parent.places) == (CpuSet(range(24)), "")
    assert parent.threads == min(worker.threads for worker in workers)
    assert pickle.loads(pickle.dumps(parents)) == parents


def test_each_command_divides_its_share_without_the_reserved_cores(plan):
    parents = plan(workers=2, children=2, reserve=4)
    assert [[str(child.cpus) for child in each.children] for each in parents] == [
        ["0-1", "2-3"],
        ["6-7", "8-9"],
    ]
    assert [str(each.cpus) for each in parents] == ["0-3,12-15", "6-9,18-21"]
    assert parents.why(4) == "reserved"


def test_a_quota_caps_all_workers_together(plan):
    parents = plan("quota 8.5", workers=2, children=2)
    assert [(child.threads, child.bind) for each in parents for child in each.children] == [(2, "worker")] * 4
    assert "quota of 8.5" in parents.why(2)


def test_warnings_name_the_flag_that_was_given(plan):
    assert "(--children)" in plan(children=24).warnings[0]
    assert "bound as threads" in plan(children=2, bind="strict").warnings[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"children": 25}, "use children=24 or fewer"),
        ({"children": -1}, "children=-1"),
        ({"children": 2, "inherit": True}, "drop one"),
        ({"children": 6, "threads": 5}, "threads=5"),
    ],
)
def test_refusals(plan, options, message):
    with pytest.raises(PlanError, match=message):
        plan(**options)
