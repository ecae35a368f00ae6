"""`--l3`: where a team that is smaller than its share goes."""

import pytest

from ompplace import OMPProcessManager

CHIPLETS = "cores 32 x 2 apart\nsockets 2\nnodes 2\nl3 4"


@pytest.mark.parametrize(
    ("options", "teams"),
    [
        ({"threads": 4}, ["0-3"]),
        ({"threads": 4, "l3": "spread"}, ["0,8,16,24"]),
        ({"threads": 2, "l3": "spread"}, ["0,16"]),
        ({"threads": 4, "l3": "spread", "workers": 2}, ["0-1,8-9", "16-17,24-25"]),
        ({"threads": 8, "l3": "spread", "cpus": "0,8-23"}, ["0,8-11,16-18"]),
        ({"l3": "spread"}, ["0-31"]),
    ],
)
def test_teams(machine, options, teams):
    plan = OMPProcessManager(topology=machine(CHIPLETS), **options).plan
    assert [str(placement.team) for placement in plan] == teams


def test_it_says_when_it_has_no_effect(machine):
    plan = OMPProcessManager(topology=machine(CHIPLETS), threads=4, l3="spread", bind="worker").plan
    assert "--l3 spread has no effect on threads that are not pinned" in plan.warnings


@pytest.mark.parametrize(
    ("description", "workers", "sizes"),
    [
        ("cores 48 x 1 apart\nsockets 2\nnodes 2\nl3 6", 4, [12] * 4),
        ("cores 24 x 1 apart\nl3 2", 5, [5, 5, 5, 5, 4]),
        ("cores 40 x 1 apart\nl3 5", 2, [24, 16]),
    ],
)
def test_groups_are_divided_only_from_the_limit_that_the_plan_promises(machine, description, workers, sizes):
    assert [each.threads for each in OMPProcessManager(workers, topology=machine(description)).plan] == sizes
