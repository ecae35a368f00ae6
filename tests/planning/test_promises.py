"""Random machines and random options. A plan keeps the promises, and is refused only if impossible."""

import pickle
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.promises import check_promises

from ompplace import CpuSet, Device, Node, OMPProcessManager, PlanError, Topology
from ompplace._devices import NVIDIA, Gpu


def split(rng, items, most):
    cuts = sorted(rng.sample(range(1, len(items)), min(len(items) - 1, rng.randrange(most))))
    return [items[first:last] for first, last in zip([0, *cuts], [*cuts, len(items)], strict=True)]


def union(cores):
    return CpuSet().union(*cores)


@st.composite
def machines(draw):
    rng = random.Random(draw(st.integers(0, 1 << 32)))
    count = draw(st.integers(1, 24) | st.sampled_from([64, 97, 384, 2048]))
    choices = draw(st.sampled_from([(1,), (2,), (4,), (1, 2), (1, 2, 4)]))
    widths = [rng.choice(choices) for _ in range(count)]
    seats = [(core, sibling) for core, width in enumerate(widths) for sibling in range(width)]
    if draw(st.booleans()):
        seats.sort(key=lambda seat: seat[::-1])
    ids = sorted(rng.sample(range(2 * len(seats)), len(seats))) if draw(st.booleans()) else range(len(seats))
    members = [[] for _ in widths]
    for (core, _), cpu in zip(seats, ids, strict=True):
        members[core].append(cpu)
    cores = [CpuSet(cpus) for cpus in members]
    order = rng.sample(cores, count) if draw(st.booleans()) else cores  # nodes interleave on some machines
    packages = split(rng, order, 4)
    nodes = [node for package in packages for node in split(rng, package, 4)] + [[]] * rng.randrange(2)
    if draw(st.booleans()):
        nodes = [order]
    l3 = [group for package in packages for group in split(rng, package, 6)] * draw(st.integers(0, 1))
    online = union(cores)
    share = draw(st.sampled_from([1, 1, 0.9, 0.4]))
    far = [[rng.choice([12, 20, 32]) for _ in nodes] for _ in nodes]
    return Topology(
        online=online,
        allowed=CpuSet(cpu for cpu in online if rng.random() < share) or online,
        cores=tuple(cores),
        packages=tuple(sorted(map(union, packages), key=min)),
        l3=tuple(sorted(map(union, l3), key=min)),
        books=tuple(sorted(map(union, packages), key=min)) if rng.random() < 0.2 else (),
        nodes=tuple(
            Node(
                id=3 * at,
                cpus=union(node),
                memory=rng.choice([1 << 30, 1 << 30, 0]) if at else 1 << 30,
                distances=tuple(
                    10 if at == other else far[min(at, other)][max(at, other)] for other in range(len(nodes))
                ),
            )
            for at, node in enumerate(nodes)
        ),
        efficiency=union(cores[count // 2 :]) if rng.random() < 0.2 else CpuSet(),
        quota=rng.choice([None, None, None, 0.5, 3.0]),
    )


OPTIONS = st.fixed_dictionaries(
    {},
    optional={
        "workers": st.integers(1, 12) | st.integers(1, 70),
        "strategy": st.sampled_from(["auto", "all", "sockets", "nodes", "books", "l3", "cores"]),
        "smt": st.sampled_from([1, 2, "all"]),
        "reserve": st.integers(0, 3),
        "equal": st.booleans(),
        "threads": st.just(1),
        "kind": st.sampled_from(["all", "performance"]),
        "bind": st.sampled_from(["auto", "threads", "strict", "worker", "none"]),
    },
)


@settings(max_examples=600)
@given(machines(), OPTIONS)
def test_promises(topology, options):
    pool = (
        topology.allowed - topology.efficiency if options.get("kind") == "performance" else topology.allowed
    )
    sizes = sorted(len(core & pool) for core in topology.cores if core & pool)
    reserve = options.get("reserve", 0)
    try:
        plan = OMPProcessManager(topology=topology, **options).plan
    except PlanError:
        assert options.get("workers", 1) > sum(sizes[: max(0, len(sizes) - reserve)])
        return
    trimmed = options.get("equal") or "threads" in options or topology.quota
    check_promises(topology, plan, pool, whole=not trimmed)
    assert len(plan) == options.get("workers", len(plan))
    assert sum(bool(core & plan.reserved) for core in topology.cores) == reserve
    if topology.quota and topology.quota < len(topology.allowed) and "threads" not in options:
        assert sum(placement.threads for placement in plan) <= max(len(plan), int(topology.quota))
    if any(p.team & topology.efficiency and p.team - topology.efficiency for p in plan):
        assert any("--kind" in warning for warning in plan.warnings)
    rank = len(plan) // 2
    again = OMPProcessManager(topology=pickle.loads(pickle.dumps(topology)), rank=rank, **options).plan
    assert list(again) == [plan[rank]]


@settings(max_examples=300)
@given(machines(), OPTIONS, st.randoms(use_true_random=False))
def test_promises_near_gpus(topology, options, rng):
    homes = [rng.choice(topology.nodes) for _ in range(rng.randint(1, 8))]
    granted = [gpu for gpu in range(len(homes)) if rng.random() < 0.8] or [0]
    devices = [
        Device(
            address=f"0000:{gpu:02x}:00.0",
            names=(f"gpu:{gpu}",),
            cpus=node.cpus,
            node=node.id,
            gpus=(Gpu(vendor=NVIDIA, order=gpu, is_granted=gpu in granted, uuid=f"GPU-{gpu}f"),),
        )
        for gpu, node in enumerate(homes)
    ]
    topology = topology._replace(device_source=tuple(devices))
    visible = rng.sample(granted, rng.randint(1, len(granted)))
    words = [rng.choice([str(granted.index(gpu)), f"GPU-{gpu}"]) for gpu in visible]
    options |= {"workers": len(visible), "near": "gpu", "strategy": None, "reserve": 0, "kind": "all"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", ",".join(words))
        try:
            plan = OMPProcessManager(topology=topology, **options).plan
        except PlanError:
            assert any(0 < len(node.cpus & topology.allowed) < len(visible) for node in topology.nodes)
            return
        stored = pickle.loads(pickle.dumps(topology))
        assert OMPProcessManager(topology=stored, rank=len(plan) - 1, **options).plan[0] == plan[-1]
    zones = [homes[gpu].cpus & topology.allowed for gpu in visible]
    assert all(each.share <= zone for each, zone in zip(plan, zones, strict=True) if zone)
    trimmed = options.get("equal") or "threads" in options or topology.quota
    pool = union(zones) if all(zones) else topology.allowed
    check_promises(topology, plan, pool, whole=all(zones) and not trimmed, in_zones=True)


@settings(max_examples=20)
@given(st.integers(1, 300))
def test_8192_cpus(workers):
    cores = tuple(CpuSet([core, core + 4096]) for core in range(4096))
    groups = [tuple(union(cores[at : at + size]) for at in range(0, 4096, size)) for size in (512, 128, 8)]
    nodes = tuple(
        Node(
            id=at,
            cpus=cpus,
            memory=1 << 36,
            distances=tuple(10 + 2 * (o != at) + 20 * (o // 4 != at // 4) for o in range(32)),
        )
        for at, cpus in enumerate(groups[1])
    )
    online = union(cores)
    topology = Topology(
        online=online, allowed=online, cores=cores, packages=groups[0], nodes=nodes, l3=groups[2]
    )
    check_promises(topology, OMPProcessManager(workers, topology=topology).plan)
