"""Samples made by hand, for the rules of `check` and the cures of `fix`."""

from collections import Counter

from ompplace import parse_mask
from ompplace._check.process import BLAS, OPENMP, PROGRAM, Copy, Process, Runtimes, Thread
from ompplace._check.sample import Neighbour, Sample

LIBGOMP = "/usr/lib/libgomp.so.1"


def process(pid, masks, runtimes=(LIBGOMP,), variables=None, **more):
    """`masks` has a word for each thread, the main one first. A `~` in front marks an idle one.

    The others are OpenMP's, unless they end in `p` for the program's, `b` for OpenBLAS's, or `?` for unknown.
    """
    kinds = {"p": PROGRAM, "b": BLAS, "?": ""}
    threads = [
        Thread(
            pid,
            pid + at,
            parse_mask(word.strip("~pb?")),
            busy=not word.startswith("~"),
            kind=kinds.get(word[-1], OPENMP if at and runtimes else PROGRAM),
        )
        for at, word in enumerate(masks.split())
    ]
    copies = [Copy(path, "gnu", "a package", is_in_use=True) for path in runtimes]
    callers = {"/caller.so": ["libgomp.so.1"]} if copies else {}
    facts = {"name": "job", "group": pid, "cpuset": None, "runtimes": Runtimes(copies, callers)}
    facts["variables"] = {name: str(value) for name, value in (variables or {}).items()}
    return Process(pid=pid, threads=threads, **{**facts, **more})


def placed(pid, masks, cpus, variables=None, **more):
    """A worker that ompplace has placed on `cpus`."""
    ours = {"OMPPLACE_ROLE": "worker", "OMPPLACE_CPUS": cpus}
    facts = {"job": f"job of {pid}", "keeps_counts": True, "files": {"/ompplace-worker.so": "0-1"}}
    facts["launch"] = {"bind": "threads", "threads": str(len(parse_mask(cpus)))}
    return process(pid, masks, variables=ours | (variables or {}), **{**facts, **more})


def neighbour(pid, cpus):
    return Neighbour(pid, "rival", 1.0, parse_mask(cpus), parse_mask(cpus))


def sample(topology, *processes, neighbours=(), **more):
    """The busy threads get their CPUs and loads as from a fair scheduler."""
    taken = Counter(cpu for each in neighbours for cpu in each.running)
    busy = [thread for each in processes for thread in each.busy]
    for thread in sorted(busy, key=lambda thread: len(thread.mask)):
        thread.cpu = min(thread.mask, key=taken.__getitem__)
        taken[thread.cpu] += 1
    for thread in busy:
        thread.load = 1 / taken[thread.cpu]
        thread.waiting = 1 - thread.load
    children = {}
    for each in processes:
        each.cpuset = each.cpuset or topology.online
        children.setdefault(each.parent, []).append(each.pid)
    facts = {"neighbours": list(neighbours), "cpu_load": dict.fromkeys(taken, 1.0), "children": children}
    return Sample(topology, list(processes), **facts, **{"seconds": 1, **more})
