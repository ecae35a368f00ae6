"""The search, on made-up machines and jobs. `python -m benchmarks searching` runs many more of them."""

import statistics

import pytest
from support.costs import MACHINES, Space, job, simulate
from support.machines import write_machine
from threadpoolctl import threadpool_limits

from ompplace import Topology
from ompplace._tune.search import Search
from ompplace._tune.values import FAILED, FINISHED, Goal, Trial


@pytest.fixture(scope="module")
def spaces(tmp_path_factory):
    folder = tmp_path_factory.mktemp("machines")
    with threadpool_limits(1):
        yield [
            Space(Topology.read(write_machine(folder / str(at), text))) for at, text in enumerate(MACHINES)
        ]


@pytest.mark.slow
def test_it_ends_near_the_best_in_60_trials(spaces):
    parts = []
    for seed in range(40):
        space = spaces[seed % len(spaces)]
        truth = job(space, seed)
        verdict, trials = simulate(space, truth, seed)
        assert len(trials) <= 60 and [each.candidate for each in trials[:2]] == space.candidates[:2]
        parts.append(truth[verdict.best.candidate] / max(truth.values()))
    # Forty searches are too few to measure a rate of 5 in 100. The benchmark does that.
    assert sum(part < 0.95 for part in parts) <= 5 and statistics.mean(parts) > 0.975


@pytest.mark.slow
def test_a_gains_interval_holds_the_truth(spaces):
    misses = 0
    for seed in range(40):
        truth = job(spaces[seed % 3], seed)
        verdict, _ = simulate(spaces[seed % 3], truth, seed)
        low, high = verdict.interval
        misses += not low <= truth[verdict.challenger.candidate] / truth[verdict.baseline.candidate] <= high
    assert misses <= 3


@pytest.mark.slow
def test_it_seldom_claims_a_gain_where_there_is_none(spaces):
    flat = [(space, dict.fromkeys(space.candidates, 1.0)) for space in spaces[:4]]
    assert sum(simulate(*flat[seed % 4], seed)[0].significant for seed in range(60)) <= 3


@pytest.mark.slow
def test_in_a_tie_the_default_wins(spaces):
    wins = 0
    for seed in range(20):
        space = spaces[seed % 4]
        truth = {each: 1.0 if each.is_alone else 1.5 for each in space.candidates}
        verdict, _ = simulate(space, truth, seed)
        default = next(each for each in verdict.results if each.candidate == space.candidates[1])
        wins += verdict.best is default
    assert wins > 10  # Among hundreds of equal plans, one is sometimes lucky in all its runs.


@pytest.mark.parametrize("seed", range(6))
def test_it_fits_the_budget_and_still_confirms(spaces, seed):
    truth = job(spaces[3], 3)
    alone = truth[spaces[3].candidates[0]]
    verdict, trials = simulate(spaces[3], truth, seed, budget=40 * 100 / alone)
    assert sum(each.seconds for each in trials) <= 41 * 100 / alone
    assert verdict.rounds >= 2 and truth[verdict.challenger.candidate] > 1.1 * alone


def test_stopped_at_any_point_it_names_a_plan_that_has_run(spaces):
    _, trials = simulate(spaces[3], job(spaces[3], 3), 0)
    search = Search(spaces[3].candidates, Goal(budget=1e12))
    for count in range(2, len(trials), 3):
        assert search.verdict(trials[:count]).challenger.scores


def test_it_is_a_function_of_the_trials(spaces):
    space = spaces[2]
    _, trials = simulate(space, job(space, 1), 1)
    for count in range(0, len(trials), 7):
        assert (
            Search(space.candidates, Goal(budget=1e12)).next(trials[:count]).candidate
            == trials[count].candidate
        )


def test_among_equals_the_simpler_plan_wins(spaces):
    space = spaces[1]
    truth = {each: 0.5 if each.is_alone else 1.0 for each in space.candidates}
    assert (
        simulate(space, truth, 0, noise=lambda rng: rng.uniform(0.999, 1.001))[0].best.candidate
        == space.candidates[1]
    )


def test_copies_that_cannot_run_side_by_side_or_fit_in_memory_are_given_up(spaces):
    def tried(goal, works):
        search, trials = Search(spaces[3].candidates, goal), []
        while order := search.next(trials):
            workers = order.candidate.workers
            fields = {
                "candidate": order.candidate,
                "is_fresh": order.is_fresh,
                "score": workers,
                "memory": 10,
            }
            trials.append(Trial(outcome=FINISHED if works(workers) else FAILED, seconds=1, **fields))
        return trials, search.verdict(trials).best.candidate.workers

    trials, best = tried(Goal(budget=1e3), lambda workers: workers == 1)
    assert best == 1 and 0 < sum(each.outcome == FAILED for each in trials) <= 7
    trials, best = tried(Goal(budget=1e3, memory=45), lambda workers: True)
    assert best == max(each.candidate.workers for each in trials) == 4


def test_the_plans_follow_the_hierarchy_and_the_given_options(machine):
    topology = machine("cores 24 x 2 apart\nsockets 2\nnodes 2\nl3 6")
    choices = {choice for each in Space(topology).candidates for choice in each.choices}
    assert {int(value) for flag, value in choices if flag == "--workers"} == {2, 4, 6, 12, 24}
    assert choices >= {("--smt", "all"), ("--bind", "worker"), ("--l3", "spread"), ("--threads", "4")}
    given = {"--workers", "--smt", "--bind"}
    assert not given & {flag for each in Space(topology, given).candidates for flag, _ in each.choices}
