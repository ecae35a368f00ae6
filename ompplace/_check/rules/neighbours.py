"""Teams that share a core with somebody else's process. Only the team is ours to move."""

from collections.abc import Iterator

from ompplace._check.diagnosis import ADVICE, FAULT, Diagnosis, Fix, rerun
from ompplace._check.lines import our_command
from ompplace._check.origins import job_of, origin_of, workers_of
from ompplace._check.process import Process, cpus_of
from ompplace._check.rules.contention import fair_share, is_set_aside, stacked_among
from ompplace._check.sample import Neighbour, Sample
from ompplace._cpuset import CpuSet
from ompplace._text import brief


def bystanders_in(sample: Sample) -> list[Process]:
    """In a survey, the busy processes whose trees have no team. They are neighbours to those that have."""
    if not sample.is_survey:
        return []
    with_teams = {sample.lineage(process)[-1] for process in sample.processes if process.computes}
    return [each for each in sample.processes if each.busy and sample.lineage(each)[-1] not in with_teams]


def judge_neighbours(sample: Sample) -> Iterator[Diagnosis]:
    neighbours = [*sample.neighbours, *map(_as_neighbour, bystanders_in(sample))]
    teams = [p for p in sample.processes if p.computes and p.busy and not is_set_aside(p, sample)]
    # Where a team's threads wait for each other, nothing shows what a neighbour adds to that.
    for process in (each for each in teams if not stacked_among(each.busy)):
        # A team with room to spare is moved out of the way by the kernel.
        roomy = len(cpus_of(process.busy)) > len(process.busy)
        fixed = [thread for thread in process.busy if not roomy or len(sample.cores(thread.mask)) == 1]
        cores = sample.whole_cores(cpus_of(fixed))
        for neighbour in (each for each in neighbours if each.running & cores):
            waiting = max(thread.waiting for thread in fixed)
            evidence = (
                f"process {neighbour.pid} ({neighbour.name}) is {neighbour.load:.0%} busy on CPU "
                f"{brief(neighbour.running & cores, 40)}, a core of the team, whose thread waits "
                f"{waiting:.0%} of the time"
            )
            fix, free = _way_out(process, neighbour, neighbours, teams, sample)
            yield Diagnosis(
                code="busy-neighbour",
                severity=FAULT if waiting >= 0.25 and len(process.busy) > 1 else ADVICE,
                subjects=(process,),
                neighbour=neighbour.pid,
                evidence=evidence,
                fix=fix,
                free=free,
            )


def _as_neighbour(process: Process) -> Neighbour:
    return Neighbour(
        pid=process.pid,
        name=process.name,
        load=sum(thread.load for thread in process.busy),
        running=CpuSet(thread.cpu for thread in process.busy),
        cpus=cpus_of(process.busy),
    )


def _way_out(
    process: Process, neighbour: Neighbour, neighbours: list[Neighbour], teams: list[Process], sample: Sample
) -> tuple[Fix, CpuSet | None]:
    """The fix, and the CPUs that the team can move to as it is."""
    reach, command = sample.reach(process), job_of(process, sample)
    relative = sample.relative(neighbour.pid)
    if relative and job_of(relative, sample) == command:
        return rerun(), None  # a fellow worker, which was left out of the check

    def cores_of(others: list[Process]) -> CpuSet:
        return sample.whole_cores(CpuSet(thread.cpu for other in others for thread in other.busy))

    quiet = reach - sample.whole_cores(CpuSet().union(*(each.running for each in neighbours)))
    free = _enough(process, quiet - cores_of([team for team in teams if team is not process]), sample)
    if free:
        return Fix(line=our_command("fix --cpus", free, process.pid)), free
    left = quiet - cores_of([team for team in teams if job_of(team, sample) != command])
    origin = origin_of(process, sample)
    is_parent = len(workers_of(origin, sample)) > 1  # Its line would not keep the CPUs of one child.
    if not is_parent and len(left) >= (origin.workers if origin.options.rank is None else 1):
        return rerun({"cpus": left}), None
    return fair_share([process], 2, sample), None


def _enough(process: Process, free: CpuSet, sample: Sample) -> CpuSet | None:
    """A core for each busy thread, on its own nodes if they have as many."""
    running = CpuSet(thread.cpu for thread in process.busy)
    near = CpuSet().union(*(node.cpus for node in sample.topology.nodes if node.cpus & running))
    return next((cpus for cpus in (free & near, free) if len(sample.cores(cpus)) >= len(process.busy)), None)
