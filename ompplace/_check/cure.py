"""Works out better masks for the threads in a sample. It changes nothing."""

import copy
from itertools import cycle, islice, product

from ompplace._check.levels import levels
from ompplace._check.origins import origin_of, workers_of
from ompplace._check.process import Process, Thread, cpus_of
from ompplace._check.rules.contention import (
    are_on_siblings,
    clusters,
    is_set_aside,
    main_was_pinned,
    stacked_among,
)
from ompplace._check.rules.drift import is_narrowed, is_off_its_plan
from ompplace._check.sample import Sample
from ompplace._check.zones import settled_threads, zone_of
from ompplace._cpuset import CpuSet
from ompplace._errors import PlanError
from ompplace._planning.divider import Divider

_WORTH_SPREADING = 1.25  # times as many threads a CPU as there would be after it


class Cure:
    """For some whole trees of the sample, within `cpus` if given.

    A process's zone is where it may go. Threads float inside a part of that, since nothing outside a runtime
    knows which of them form a team.
    """

    def __init__(self, sample: Sample, processes: list[Process], cpus: CpuSet | None) -> None:
        self._sample, self._cpus = sample, cpus
        self.processes = [each for each in processes if each.threads and not is_set_aside(each, sample)]
        self._masks: dict[int, CpuSet] = {}
        self._settled = set() if cpus else settled_threads(sample)
        self.areas: dict[Process, dict[CpuSet, CpuSet]] = {}  # for threads born meanwhile, by their mask
        self.zones = {each: cpus & each.cpuset if cpus else zone_of(each, sample) for each in self.processes}
        for process in self.processes:
            self._enter_zone(process)
        self._spread(self.troubled())
        for process in self.processes:
            self._free_inherited_pins(process)
        if not cpus:
            self._take_back_what_crowds()

    def moves(self, process: Process) -> dict[Thread, CpuSet]:
        return {each: self._mask(each) for each in process.threads if self._mask(each) != each.mask}

    def troubled(self) -> list[Process]:
        """Those whose busy threads would still be stacked, or on SMT siblings beside idle cores."""
        sample = self._sample
        busy = {process.pid: self._busy(process) for process in self.processes if process.busy}
        everyone = [thread for threads in busy.values() for thread in threads]
        pids = {thread.pid for thread in stacked_among(everyone)}
        used = sample.whole_cores(cpus_of(everyone))
        for group in [*([pid] for pid in busy), *clusters(busy, sample)]:
            has_room = sample.idle_cores(self.zones[sample.by_pid[group[0]]] - used)
            if has_room and are_on_siblings([thread for pid in group for thread in busy[pid]], sample):
                pids.update(group)
        return [process for process in self.processes if process.pid in pids]

    def _mask(self, thread: Thread) -> CpuSet:
        return self._masks.get(thread.tid, thread.mask)

    def _busy(self, process: Process) -> list[Thread]:
        """Copies with their new masks."""
        threads = [copy.copy(thread) for thread in process.busy]
        for thread in threads:
            thread.mask = self._mask(thread)
        return threads

    def _give(self, process: Process, threads: list[Thread], area: CpuSet) -> None:
        for thread in threads:
            self._masks[thread.tid] = self.areas.setdefault(process, {})[thread.mask] = area
        if area & self._sample.topology.isolated:  # The kernel does not spread threads over these.
            cores = sorted(self._sample.cores(area), key=min)
            firsts = [min(core & area) for core in cores]
            cpus = cycle([*firsts, *(area - CpuSet(firsts))])
            self._masks |= {thread.tid: CpuSet([next(cpus)]) for thread in threads if thread.busy}

    def _enter_zone(self, process: Process) -> None:
        zone, planned = self.zones[process], process.planned - process.reserved
        if planned and planned <= zone and is_off_its_plan(process, self._sample):
            self._return_to_plan(process, planned)
        elif self._cpus and zone and not cpus_of(process.threads) <= zone:
            self._give(process, process.threads, zone)

    def _return_to_plan(self, process: Process, planned: CpuSet) -> None:
        wrong = {thread.mask for thread in process.threads if not thread.mask <= process.planned}
        wrong |= {process.mask} if is_narrowed(process, self._sample) else set()
        self._give(process, [thread for thread in process.threads if thread.mask in wrong], planned)
        # The team mates can be told only while they work.
        team = sorted(process.busy, key=lambda thread: thread.tid)
        is_whole_team = len(team) == len(planned) and team[0].tid == process.pid
        was_pinned = process.is_worker and process.bind in ("threads", "strict")
        if was_pinned and is_whole_team and all(thread.mask in wrong for thread in team):
            self._masks |= {t.tid: CpuSet([cpu]) for t, cpu in zip(team[1:], list(planned)[1:], strict=True)}

    def _intended_cpus(self, process: Process) -> list[CpuSet]:
        """Where it was meant to run, the likeliest first."""
        masks = {self._mask(thread) for thread in process.threads}
        pinned = [mask for mask in masks if len(self._sample.cores(mask)) == 1]
        homes = [process.planned or process.listed, CpuSet().union(*pinned), CpuSet().union(*masks)]
        return [home & self.zones[process] for home in homes]

    def _movers(self, process: Process) -> list[Thread]:
        return [thread for thread in process.busy if thread not in self._settled]

    def _taken(self, troubled: list[Process]) -> CpuSet:
        """The cores of the busy threads that stay, and that cannot get out of the way."""
        sample, zone = self._sample, CpuSet().union(*(self.zones[process] for process in troubled))
        movers = {thread for process in troubled for thread in self._movers(process)}
        masks = {self._mask(t) for p in sample.processes for t in p.busy if t not in movers}
        masks |= {neighbour.cpus for neighbour in sample.neighbours}
        return sample.whole_cores(CpuSet().union(*(mask for mask in masks if not zone <= mask)))

    def _spread(self, troubled: list[Process]) -> None:
        """Each gets CPUs to itself. A core to which an idle thread is pinned is the last to be used."""
        troubled = [process for process in troubled if self._movers(process)]
        stuck: list[Process] = []
        while more := [
            p for p in troubled if len(self.zones[p] - self._taken(troubled)) < len(self._movers(p))
        ]:
            stuck += more
            troubled = [process for process in troubled if process not in more]
        taken = self._taken(troubled)
        spoken_for = self._sample.whole_cores(cpus_of(list(self._settled)))
        for group in _overlapping(troubled, self.zones):
            attempts = product((taken | spoken_for, taken), (self._move_to_intended_cpus, self._divide))
            if not any(attempt(group, avoided) for avoided, attempt in attempts):
                stuck += group
        self._even_out(stuck)

    def _move_to_intended_cpus(self, group: list[Process], taken: CpuSet) -> bool:
        """Returns whether each has a home that fits it, and that is no other's."""
        sample, homes = self._sample, {}
        for process in group:
            size = len(self._movers(process))
            fitting = [
                home - taken
                for home in self._intended_cpus(process)
                if len(sample.cores(home - taken)) >= size
            ]
            if not fitting:
                return False
            homes[process] = fitting[0]
        cores = [sample.cores(home) for home in homes.values()]
        if sum(map(len, cores)) > len(set().union(*cores)):
            return False
        for process, home in homes.items():
            self._unstack(process, home)
        return True

    def _even_out(self, stuck: list[Process]) -> None:
        """There are too many threads, so the best that can be had is an even crowd."""
        crowd = stacked_among([thread for process in stuck for thread in self._busy(process)])
        areas = {process: self.zones[process] - self._taken(stuck) for process in stuck}
        for process, area in areas.items():
            own = cpus_of([thread for thread in crowd if thread.pid == process.pid])
            now = sum(thread.mask <= own for thread in crowd) / max(1, len(own))
            even = sum(len(self._movers(other)) for other in stuck if areas[other] & area) / max(1, len(area))
            if area and now > _WORTH_SPREADING * even:
                self._unstack(process, area)

    def _unstack(self, process: Process, area: CpuSet) -> None:
        """Threads that are idle now may be the rest of the pile."""
        masks = {self._mask(thread) for thread in self._movers(process)}
        self._give(process, [thread for thread in process.threads if self._mask(thread) in masks], area)

    def _take_back_what_crowds(self) -> None:
        """No busy thread may end up worse off, whoever's it is."""
        busy = [thread for process in self._sample.processes for thread in process.busy]
        theirs = [each.cpus for each in self._sample.neighbours for _ in each.running]
        before = [*(thread.mask for thread in busy), *theirs]
        found = levels(before)
        while self._masks:
            after = [*map(self._mask, busy), *theirs]
            left = levels(after)
            worse = CpuSet().union(
                *(new for old, new in zip(before, after, strict=True) if left[new] > found[old])
            )
            culprits = [
                p for p in self.processes if any(t.busy and m & worse for t, m in self.moves(p).items())
            ]
            if not worse:
                return
            for process in culprits[-1:] or self.processes:
                for thread in process.threads:
                    self._masks.pop(thread.tid, None)

    def _divide(self, rivals: list[Process], taken: CpuSet) -> bool:
        """Returns whether there is a CPU for each busy thread."""
        sample, demands = self._sample, {process: len(self._movers(process)) for process in rivals}
        # A pool's idle workers will be its next rivals.
        idle = {
            peer: demands[process]
            for process in rivals
            for peer in workers_of(origin_of(process, sample), sample)
            if peer in self.zones and not peer.busy and peer.parent == process.parent
        }
        for members in (demands | idle, demands) if len(rivals) > 1 else (demands,):
            if shares := self._shares(members, taken):
                for process, share in shares.items():
                    if len(shares) == 1:
                        self._unstack(process, share)
                    else:
                        self._give(process, [t for t in process.threads if t not in self._settled], share)
                return True
        return False

    def _shares(self, demands: dict[Process, int], taken: CpuSet) -> dict[Process, CpuSet] | None:
        def whereabouts(process: Process) -> tuple[int, int, int]:
            node = max(process.anonymous, key=process.anonymous.__getitem__, default=0)
            return node, min(process.mask, default=0), process.pid

        members = sorted(demands, key=whereabouts)
        region = CpuSet().union(*(self.zones[process] for process in members)) - taken
        if len(region) < sum(demands.values()):
            return None
        divider = Divider(self._sample.topology, region)
        # Equal parts follow the machine's hierarchy best. Failing that, each busy thread gets a part.
        for units, size in ((dict.fromkeys(members, 1), divider.table.count), (demands, len)):
            try:
                zones = [self.zones[process] for process in members for _ in range(units[process])]
                parts = iter(divider.divide_zones(region, zones))
            except PlanError:
                continue
            shares = {p: CpuSet().union(*islice(parts, units[p])) & self.zones[p] for p in members}
            if all(size(shares[process]) >= demands[process] for process in members):
                return shares
        return None

    def _free_inherited_pins(self, process: Process) -> None:
        """Whatever a pinned main thread started has its one core, and will pile up there when it works."""
        sample, main, pin = self._sample, process.threads[0], process.mask
        if len(sample.cores(pin)) != 1 or process.planned or process.has_hidden_plan:
            return
        is_idle_pile = self._cpus is not None and not process.busy
        if not (main_was_pinned(process, sample) or is_idle_pile or self._mask(main) != pin):
            return
        children = [
            p for p in self.processes if process in sample.lineage(p)[1:] and cpus_of(p.threads) == pin
        ]
        heirs = {
            each: [thread for thread in each.threads if thread is not main and self._mask(thread) == pin]
            for each in (process, *children)
            if not each.planned and not (each is not process and each.busy and is_idle_pile)
        }
        homes = [self._mask(main), *self._intended_cpus(process), self.zones[process]]
        area = next((home for home in homes if len(sample.cores(home)) > 1), None)
        if area and any(heirs.values()):
            # A working main thread keeps its CPU in its team.
            if not main.busy and self._mask(main) == pin:
                heirs[process].append(main)
            for each, threads in heirs.items():
                if area & self.zones[each]:
                    self._give(each, threads, area & self.zones[each])


def _overlapping(processes: list[Process], zones: dict[Process, CpuSet]) -> list[list[Process]]:
    groups: list[list[Process]] = []
    for process in processes:
        near = [group for group in groups if any(zones[other] & zones[process] for other in group)]
        groups = [group for group in groups if group not in near]
        groups.append([*(other for group in near for other in group), process])
    return groups
