"""Made-up jobs on made-up machines, for `tune`'s search. They share no formula with its model."""

import math
import random

from ompplace._options import DECLARED, parse_options
from ompplace._planning.planner import make_plan
from ompplace._tune.search import Search
from ompplace._tune.space import candidates
from ompplace._tune.values import FINISHED, Goal, Trial

MACHINES = [
    "cores 4 x 2",
    "cores 8 x 1",
    "cores 16 x 2 apart\nl3 2",
    "cores 32 x 2 apart\nsockets 2\nnodes 2\nl3 2",
    "cores 64 x 1\nl3 8",
    "cores 96 x 2 apart\nl3 12",
    "cores 112 x 2 apart\nsockets 2\nnodes 8\nl3 2",
    "cores 384 x 2 apart\nsockets 2\nnodes 2\nl3 24",
]
PRELOADS = {"--runtime": ["llvm", "intel"], "--allocator": ["tcmalloc", "jemalloc"]}
KEYWORDS = {option.flag: keyword for keyword, option in DECLARED.items()}


def plan_for(topology, choices):
    return make_plan(topology, parse_options({KEYWORDS[flag]: value for flag, value in choices.items()}))


class Space:
    """A machine's candidates, with what a job would notice of each one's first worker."""

    def __init__(self, topology, given=()):
        self.topology = topology
        self.candidates = candidates(topology, given, lambda choices: plan_for(topology, choices), PRELOADS)
        self.facts, known = {}, {}
        for each in self.candidates:
            layout = tuple(choice for choice in each.choices if choice[0] not in PRELOADS)
            if (layout, each.is_alone) not in known:
                known[layout, each.is_alone] = self._facts(dict(layout), each.is_alone)
            self.facts[each] = known[layout, each.is_alone]

    def _facts(self, layout, is_alone):
        plan = plan_for(self.topology, {"--smt": "all", "--bind": "worker"} if is_alone else layout)
        team, machine = plan[0].team, self.topology

        def touched(domains):
            return max(1, sum(not domain.isdisjoint(team) for domain in domains))

        return {
            "workers": plan.workers,
            "threads": len(team),
            "cores": touched(machine.cores),
            "l3": touched(machine.l3),
            "nodes": touched([node.cpus for node in machine.nodes]),
            "floats": plan[0].bind == "worker" and len(plan[0].cpus) > 1,
        }


def job(space, seed):
    """Each candidate's true runs a second: Amdahl's law, barriers, caches, bandwidth, SMT and libraries."""
    rng = random.Random(seed)

    def between(low, high):
        return math.exp(rng.uniform(math.log(low), math.log(high)))

    serial, barrier, far = between(0.001, 0.2), between(1e-4, 1e-2), rng.uniform(1, 4)
    sibling, floating, remote = rng.uniform(-0.2, 0.3), rng.uniform(-0.03, 0.25), rng.uniform(0, 0.4)
    cores_an_l3 = len(space.topology.cores) / max(1, len(space.topology.l3))
    bandwidth = cores_an_l3 * between(0.3, 3)  # how many cores an L3 group can feed
    copies_that_fit = len(space.topology.cores) * between(0.03, 2)  # in the caches
    runtimes = {name: rng.lognormvariate(0, 0.4) for name in PRELOADS["--runtime"]}
    allocators = {name: rng.lognormvariate(-0.03, 0.07) for name in PRELOADS["--allocator"]}

    def score(candidate):
        facts, choices = space.facts[candidate], dict(candidate.choices)
        workers, threads, cores = facts["workers"], facts["threads"], facts["cores"]
        speed = cores * (1 + sibling * (threads / cores - 1))
        sharers = max(1, workers * facts["l3"] / max(1, len(space.topology.l3)))
        speed = (speed**-3 + (bandwidth * facts["l3"] / sharers) ** -3) ** (-1 / 3)
        waits = barrier * math.log2(threads) * (far if facts["l3"] > 1 else 1)
        seconds = serial + (1 - serial) / speed * (1 + remote * (facts["nodes"] > 1))
        seconds += waits * runtimes.get(choices.get("--runtime"), 1)
        seconds *= (1 + floating * facts["floats"]) * allocators.get(choices.get("--allocator"), 1)
        return workers / (seconds * (1 + (workers / copies_that_fit) ** 2 / 2))

    return {candidate: score(candidate) for candidate in space.candidates}


def normal_noise(rng):
    """A standard deviation of 10%, so a third of all runs are further off than that."""
    return rng.lognormvariate(0, 0.1)


def bounded_noise(rng):
    return rng.uniform(0.9, 1.1)


def simulate(space, truth, seed, noise=normal_noise, budget=1e12):
    """The verdict and the trials. `noise` draws a factor for each run's time."""
    rng, search, trials = random.Random(seed), Search(space.candidates, Goal(budget=budget)), []
    while order := search.next(trials):
        workers = order.candidate.workers
        seconds = workers / truth[order.candidate] * noise(rng) * 100
        outcome = FINISHED if seconds <= order.limit else order.late
        seconds = min(seconds, order.limit)
        fields = {"candidate": order.candidate, "is_fresh": order.is_fresh, "score": workers / seconds}
        trials.append(Trial(outcome=outcome, seconds=seconds, **fields))
    return search.verdict(trials), trials
