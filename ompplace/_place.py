"""Places the calling process itself, after its imports."""

import os
import threading
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

from ompplace import _protocol as protocol
from ompplace._cpuset import CpuSet
from ompplace._errors import PlanError, warn
from ompplace._keywords import errors_in_keywords, in_keywords
from ompplace._launch.environment import users_variables
from ompplace._launch.job import Job, make_job
from ompplace._launch.pools import limit_later_pools, limit_loaded_pools, restart_advice
from ompplace._mask import parse_mask
from ompplace._options import Options, parse_options
from ompplace._plan import Placement
from ompplace._planning.planner import stacking_warnings
from ompplace._process import procfs
from ompplace._process.binding import set_policy
from ompplace._process.threads import MovedThreads
from ompplace._situation.claims import Claim, ClaimMutex
from ompplace._situation.launchers import own_ranks, ranks_in
from ompplace._topology import Topology

_lock = threading.Lock()
_claim: Claim | None = None


@errors_in_keywords()
def place(rank: int | None = None, workers: int | None = None, **options: Any) -> Placement:
    """Move every thread of this process to a worker's CPUs, and set its memory policy and thread counts.

    What cannot be changed in a running process, such as a preload, gives a PlacementWarning.

    Args:
        rank: Which worker this process is. By default a launcher's rank, or else the only worker.
        workers: How many there are. By default a launcher's number, or else one.
        options: The keywords of OMPProcessManager, but for `topology`, `children` and `inherit`.

    Returns:
        The Placement that this process now has.

    Raises:
        PlanError: An option is wrong, or cannot be met on this machine.

    >>> place(rank=1, workers=2).cpus == os.sched_getaffinity(0)
    True
    """
    global _claim
    wanted = parse_options({"rank": rank, "workers": workers, **options})
    if wanted.children or wanted.inherit:
        raise PlanError("children and inherit need a new start; use `ompplace run` or an OMPProcessManager")
    with _lock:
        now = Topology.read()
        wanted = _with_rank(wanted)
        own_rank = wanted.rank
        if _is_placed_already(wanted):
            wanted = wanted._replace(rank=None, workers=1)
        before = _machine_before(now, wanted)
        if wanted.claim and _claim and _claim._lock.is_held:  # A fork does not hold it.
            job = _job_in_place_of(_claim, before, wanted)
        else:
            job = _job(before, wanted)
        placement = job.plan[0]._replace(rank=own_rank or job.plan[0].rank)
        if _claim:
            _claim.release()
        _claim = job.claim
        messages = [*map(in_keywords, job.plan.warnings), *_too_late(wanted, placement)]
        messages += stacking_warnings(before, [placement.cpus] if placement.bind != "none" else [])
        messages += _move(placement, resets_policy=now.has_memory_policy and not before.has_memory_policy)
        if not job.options.keeps_counts:
            limit_later_pools(placement)
            messages += limit_loaded_pools(placement)
        os.environ[protocol.BEFORE_PLACE] = (
            f"{os.getpid()}/{job.plan.workers}/{placement.cpus}/{before.allowed}/{before.has_memory_policy:d}"
        )
    for message in dict.fromkeys(messages):
        warn(message, depth=2)  # past the decorator
    return placement if placement.bind == "none" else placement._replace(bind="worker")


def _job(topology: Topology, options: Options) -> Job:
    job = make_job(topology, options, os.environ)
    if len(job.plan) > 1:
        if job.claim:
            job.claim.release()
        raise PlanError(f"this process can be one of the {len(job.plan)} workers; say which with rank=")
    return job


def _job_in_place_of(former: Claim, topology: Topology, options: Options) -> Job:
    """A claim that waits gives up its cores meanwhile, or two that grow would wait for each other."""
    with nullcontext() if options.wait else ClaimMutex():
        former.release()
        try:
            return _job(topology, options)
        except BaseException:
            with ClaimMutex():
                former._take_again()
            raise


def _is_placed_already(options: Options) -> bool:
    """Whether `ompplace run` has made this process one of that many workers. It then keeps its share."""
    size = os.environ.get(protocol.CHILDREN if protocol.CHILD in os.environ else protocol.WORKERS)
    is_planned = protocol.role_in(os.environ) in protocol.PLANNED_ROLES
    return is_planned and str(options.workers) == size and (options.rank or 0) < (options.workers or 1)


def _with_rank(options: Options) -> Options:
    """A layout says how many workers there are, and leaves the rank to a launcher."""
    if options.claim or not options.has_layout or options.rank is not None or options.workers == 1:
        return options
    ranks = ranks_in(os.environ)
    return options._replace(rank=ranks.rank) if ranks else options


def _machine_before(now: Topology, options: Options) -> Topology:
    """The machine without the limits that an earlier `place` set in this process, or in another rank of the
    same job that started this one. Any other child divides what it has inherited."""
    try:
        pid, workers, cpus, allowed, had_policy = os.environ.get(protocol.BEFORE_PLACE, "").split("/")
        given, earlier = parse_mask(cpus), parse_mask(allowed)
    except ValueError:
        return now
    ranks = None if options.has_layout else own_ranks(os.environ)
    size = ranks.size if ranks else options.workers
    is_fellow_rank = size != 1 and workers == str(size) and not options.claim
    if not (pid == str(os.getpid()) or is_fellow_rank) or now.allowed != given:
        return now
    return now._replace(allowed=earlier & now.online, has_memory_policy=had_policy == "1")


def _is_there(placement: Placement) -> bool:
    """Under `ompplace run` it may be, and its threads then stay pinned."""
    return os.environ.get(protocol.CPUS) == str(placement.cpus) == str(CpuSet(os.sched_getaffinity(0)))


def _move(placement: Placement, resets_policy: bool) -> list[str]:
    messages: list[str] = []
    if placement.bind != "none" and not _is_there(placement):
        MovedThreads().move(placement.cpus)
    if placement.memory != "none" or resets_policy:
        set_policy(placement, messages.append)
    return messages


def _too_late(options: Options, placement: Placement) -> Iterator[str]:
    restart = f"for that, {restart_advice()}"
    bind = protocol.launch_in(os.environ).get(protocol.BIND_FIELD)
    is_bound_already = _is_there(placement) and bind == options.bind
    if options.bind in ("threads", "strict") and placement.bind != "none" and not is_bound_already:
        yield f"bind={options.bind!r} comes too late, so the threads float inside the mask; {restart}"
    if options.runtime not in ("auto", "none"):
        yield f"runtime={options.runtime!r} comes too late, since nothing can be preloaded now; {restart}"
    if options.spin in (protocol.SPIN_AUTO, protocol.SPIN_NEVER):
        yield f"spin={options.spin!r} comes too late, so idle threads wait as before; {restart}"
    if options.allocator:
        yield f"allocator={options.allocator!r} comes too late, since nothing can be preloaded now; {restart}"
    if options.memory not in ("auto", "none") and placement.memory != "none":
        others = ", nor for other threads that are running" if len(procfs.thread_ids("self")) > 1 else ""
        yield f"memory={options.memory!r} does not hold for memory that is in use{others}; {restart}"
    binding = " and ".join(protocol.binding_in(users_variables(os.environ)))
    if binding and placement.bind != "none":
        yield f"{binding} lets an OpenMP runtime pin new threads outside CPUs {placement.cpus}; unset it"
