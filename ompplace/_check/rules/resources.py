"""Teams that are far from their memory, fault it in again and again, or are held back by a quota."""

import math
from collections.abc import Iterator

from ompplace import _protocol as protocol
from ompplace._check.diagnosis import ADVICE, FAULT, Diagnosis, diagnose, rerun
from ompplace._check.process import Process, cpus_of
from ompplace._check.sample import Sample
from ompplace._cpuset import CpuSet
from ompplace._machine.cgroup import Quota
from ompplace._text import brief, byte_size, counted

_WORTH_MOVING = 32 << 20
_AT_WORK = 0.2  # CPUs that a process asks for. Below that it is not what uses the quota up.
_OFTEN = 0.3  # of the periods. A burst that is cut short now and then does no harm.
_MANY_FAULTS = 30_000  # a second. Each takes a microsecond or two.
_MUCH_IN_KERNEL = 0.2


def judge_nodes(process: Process, sample: Sample) -> Iterator[Diagnosis]:
    nodes, busy = sample.topology.nodes, process.busy
    if len(nodes) < 2 or not busy or not process.uses_openmp or process.interleaves:
        return
    running = CpuSet(thread.cpu for thread in busy)
    used = [node for node in nodes if not node.cpus.isdisjoint(running)]
    reach = sample.reach(process)
    roomiest = max(used or nodes, key=lambda node: len(sample.cores(node.cpus & reach))).cpus & reach
    fits = len(busy) <= len(sample.cores(roomiest))
    if len(used) > 1 and (fits or not protocol.role_in(process.variables)):
        options: dict[str, object] = (
            {"cpus": roomiest, "threads": len(busy)} if fits else {"memory": "interleave"}
        )
        yield Diagnosis(
            code="team-across-nodes",
            severity=ADVICE,
            subjects=(process,),
            evidence=f"its {len(busy)} busy threads are on nodes {CpuSet(n.id for n in used)}, "
            + (
                "and would fit in one"
                if fits
                else "so memory that is not interleaved is far from many of them"
            ),
            fix=rerun(options),
        )
    # A node without memory is as near to some as it can be.
    stocked = [at for at, node in enumerate(nodes) if node.memory] or [0]
    cpus = cpus_of(busy)
    own_nodes = [node for node in nodes if not node.cpus.isdisjoint(cpus)]
    near = CpuSet(
        nodes[at].id
        for node in own_nodes
        for at in stocked
        if node.distances[at] == min(node.distances[other] for other in stocked)
    )
    far = {node: size for node, size in process.anonymous.items() if node not in near}
    share = sum(far.values()) / max(1, sum(process.anonymous.values()))
    if near and share > 0.5 and sum(far.values()) >= _WORTH_MOVING:
        yield Diagnosis(
            code="remote-memory",
            severity=FAULT if share > 0.75 else ADVICE,
            subjects=(process,),
            evidence=f"it runs by node {near}, but {share:.0%} of its own memory "
            f"({byte_size(sum(far.values()))}) is on node {brief(CpuSet(far), 40)}",
            fix=rerun({"cpus": cpus, "memory": "bind"}),
        )


def judge_paging(process: Process, sample: Sample) -> Iterator[Diagnosis]:
    paging = process.paging
    if paging.faults <= _MANY_FAULTS * sample.seconds or paging.kernel_part < _MUCH_IN_KERNEL:
        return
    is_growing = paging.grown_pages > paging.faults / 4
    is_numeric = process.runtimes.copies or any("blas" in path.rpartition("/")[2] for path in process.files)
    if is_growing or not is_numeric or any(map(protocol.allocator_of, process.files)):
        return
    # Under ompplace these are temporaries that it may not keep, such as those of other threads.
    was_tried = process.has_malloc_settings or (process.has_our_library and not process.options.allocator)
    evidence = (
        f"it spends {paging.kernel_part:.0%} of its CPU time in the kernel and takes "
        f"{paging.faults / sample.seconds:,.0f} page faults a second, though its memory does not grow: "
        "malloc returns its temporaries to the kernel at each step"
    ) + ("; tcmalloc keeps more of them, which may raise the peak memory" if was_tried else "")
    yield diagnose(
        "page-faults",
        ADVICE,
        process,
        evidence,
        rerun({"allocator": protocol.TCMALLOC if was_tried else None}),
    )


def judge_quota(sample: Sample) -> Iterator[Diagnosis]:
    by_quota: dict[Quota, list[Process]] = {}
    for process in sample.processes:
        if process.quota and sum(thread.load + thread.waiting for thread in process.threads) > _AT_WORK:
            by_quota.setdefault(process.quota, []).append(process)
    for limit, processes in by_quota.items():
        folder, quota, part = limit.folder, limit.cpus, sample.throttled[limit.folder]
        if part < _OFTEN:
            continue
        # Held back, each may have run too little to look busy.
        active = {
            p.pid: sum(thread.load + thread.waiting > _AT_WORK / 10 for thread in p.threads)
            for p in processes
        }
        first = max(processes, key=lambda process: active[process.pid])
        threads = sum(active.values())
        too_many = first.uses_openmp and active[first.pid] > 1 and threads > math.ceil(quota)
        yield Diagnosis(
            code="throttled",
            severity=FAULT if too_many else ADVICE,
            subjects=(first,),
            also=tuple(pid for pid in active if pid != first.pid),
            evidence=f"the cgroup /{folder} allows {quota:g} CPUs, and with "
            f"{counted(threads, 'thread')} at work it was stopped in {part:.0%} of its periods",
            fix=rerun({"threads": max(1, int(quota) // len(processes))}),
        )
