"""What holds for every cure, on made-up samples of a shell and its jobs."""

import random
from fractions import Fraction
from itertools import combinations

import pytest
from support.samples import neighbour, process, sample

from ompplace import CpuSet
from ompplace._check.cure import Cure

MACHINES = ["cores 6 x 1", "cores 4 x 2 apart\nsockets 2\nnodes 2", "cores 16 x 1\nsockets 2\nnodes 2"]
SHELL = 1


def made_up(topology, rng):
    """A sample, the CPUs that some processes must keep within, and the threads that must not move."""
    everything, firsts = topology.online, [min(core) for core in topology.cores]
    jobs, limits, pinned, spare = [], {}, [], firsts[1:]
    for pid in range(100, 100 * rng.randint(2, 4), 100):
        kind, size, variables = rng.choice(["taskset", "places", "pile", "floats"]), rng.randint(1, 4), {}
        if kind == "taskset":
            first = rng.randrange(len(firsts))
            limits[pid] = CpuSet(firsts[first : first + rng.randint(1, 3)])
            masks = [str(limits[pid])] * size
        elif kind == "places":
            variables = {"OMP_PLACES": ",".join(f"{{{cpu}}}" for cpu in firsts[:size])}
            masks = list(map(str, firsts[:size]))
        elif kind == "pile":
            masks = [str(firsts[0])] * size + [f"~{everything}b"]
        else:
            masks = [str(everything)] * size
        has_own_pin = kind in ("pile", "floats") and rng.random() < 0.5
        if has_own_pin:
            masks.append(f"{rng.choice(['', '~'])}{spare.pop(rng.randrange(len(spare)))}p")
        jobs.append(process(pid, " ".join(masks), variables=variables, parent=SHELL))
        pinned += jobs[-1].threads[-1:] if has_own_pin else []
    strangers = [neighbour(9000, str(rng.choice(firsts)))] if rng.random() < 0.3 else []
    taken = sample(topology, process(SHELL, f"~{everything}", ()), *jobs, neighbours=strangers)
    busy = [thread for job in jobs for thread in job.busy]
    alone = [one for one in pinned if all(other is one or other.mask != one.mask for other in busy)]
    return taken, limits, alone


def crowding(masks):
    """Threads for each CPU, for each of these, by trying every set of masks."""
    found, left = [1] * len(masks), dict(enumerate(masks))
    while left:
        kinds = set(left.values())
        areas = {
            CpuSet().union(*some) for size in range(len(kinds)) for some in combinations(kinds, size + 1)
        }
        density = {area: Fraction(sum(mask <= area for mask in left.values()), len(area)) for area in areas}
        worst = max(areas, key=density.get)
        for at in [at for at in left if left[at] <= worst]:
            found[at] = max(1, density[worst])
        left = {at: mask - worst for at, mask in left.items() if not mask <= worst}
    return found


def cured(taken):
    cure = Cure(taken, taken.processes, None)
    moves = {thread: mask for each in taken.processes for thread, mask in cure.moves(each).items()}
    return lambda thread: moves.get(thread, thread.mask)


@pytest.mark.parametrize("description", MACHINES)
def test_it_moves_nothing_that_was_placed_on_purpose_and_crowds_nobody(machine, description):
    topology, helped = machine(description), 0
    for seed in range(300):
        taken, limits, alone = made_up(topology, random.Random(seed))
        mask_of = cured(taken)
        assert all(mask_of(t) <= cpus for pid, cpus in limits.items() for t in taken.by_pid[pid].threads), (
            seed
        )
        assert all(mask_of(thread) == thread.mask for thread in alone), seed
        busy, theirs = [t for p in taken.processes for t in p.busy], [each.cpus for each in taken.neighbours]
        before, after = (
            crowding([*masks, *theirs]) for masks in ([t.mask for t in busy], map(mask_of, busy))
        )
        assert all(new <= old for old, new in zip(before, after, strict=True)), seed
        has_room = len(busy) <= len(topology.cores) and not limits and not theirs
        assert max(after) == 1 or not has_room, seed
        helped += after != before
    assert helped > 60


def test_a_pile_keeps_off_a_pinned_threads_cpu_while_others_are_idle(machine):
    piled = process(10, "0 0 ~0-5b ~1p")
    mask_of = cured(sample(machine(MACHINES[0]), piled))
    assert [str(mask_of(thread)) for thread in piled.threads] == ["0,2-5", "0,2-5", "0-5", "1"]
