"""Topology and options in, plan out. Nothing here touches the system."""

from __future__ import annotations

from ompplace._cpuset import CpuSet
from ompplace._errors import PlanError
from ompplace._options import ALL_SIBLINGS, Options, parse_options
from ompplace._plan import Placement, Plan
from ompplace._planning.shares import Divider
from ompplace._text import brief, counted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from ompplace._topology import Topology


def create_omp_places(resources: Topology, strategy: str = "auto", smt: int | str | None = None) -> Plan:
    """One placement per domain of `strategy`, with `smt` threads a core."""
    return make_plan(resources, parse_options({"strategy": strategy, "smt": smt}))


def make_plan(
    topology: Topology, options: Options, homes: Sequence[CpuSet] = (), claimed: CpuSet | None = None
) -> Plan:
    """`homes` holds the mask that a launcher gave each rank; `claimed`, the CPUs of this job's claim."""
    plan = _Planner(topology, options, claimed).plan(homes)
    return plan if options.rank is None else plan._only(options.rank)


def usable_cpus(topology: Topology, options: Options) -> CpuSet:
    """The pool that these options plan from."""
    return _Planner(topology, options, None).pool


class _Planner:
    def __init__(self, topology: Topology, options: Options, claimed: CpuSet | None) -> None:
        self.topology, self.options = topology, options
        self.warnings = list(topology.warnings)
        self.reasons: list[tuple[str, CpuSet]] = []
        self.pool = topology.online
        self._choose_pool()
        if claimed is not None:
            self._keep(claimed, "outside the claim")
        self.divider = Divider(topology, self.pool)
        self.table = self.divider.table
        quota = topology.quota
        self.budget = max(1, int(quota)) if quota is not None and quota < len(topology.allowed) else None

    def _keep(self, cpus: CpuSet, reason: str) -> None:
        """Narrow the pool, and note why the rest goes."""
        if not self.pool <= cpus:
            self.reasons.append((reason, self.pool - cpus))
            self.pool &= cpus

    def _choose_pool(self) -> None:
        topology, options = self.topology, self.options
        mapped = CpuSet().union(*options.map or ())
        named = mapped | (options.cpus or CpuSet())
        allowed = topology.allowed
        # isolcpus takes its CPUs out of everyone's default mask. That is no taskset, so naming them works.
        if allowed >= topology.online - topology.isolated:
            allowed = topology.online
        for flag, cpus in (("--cpus", options.cpus), (options.map_source, mapped)):
            if cpus and not cpus <= allowed:
                absent = cpus - topology.online
                fault = (
                    "offline or not on this machine" if absent else "outside this process's mask or cpuset"
                )
                raise PlanError(
                    f"{flag} names CPU {brief(absent or cpus - allowed)}, which is {fault}; "
                    f"choose from {brief(allowed)}"
                )
        self._keep(allowed, "outside this process's mask or cpuset")
        if options.cpus is not None:
            if not mapped <= options.cpus:
                raise PlanError(
                    f"{options.map_source} names CPU {brief(mapped - options.cpus)}, which --cpus leaves out"
                )
            self._keep(options.cpus, "not in --cpus")
        if not self.pool <= topology.isolated:  # a mask of nothing else has named them
            self._keep(self.pool - (topology.isolated - named), "isolated, and not named in --cpus")
        if options.kind != "all":
            fast = self.pool - topology.efficiency
            wanted = fast if options.kind == "performance" else self.pool - fast
            if not wanted:
                raise PlanError(f"--kind {options.kind}: CPUs {brief(self.pool)} have no such core; use all")
            self._keep(wanted, f"not --kind {options.kind}")

    def plan(self, homes: Sequence[CpuSet]) -> Plan:
        options = self.options
        if options.map is not None:
            shares, reserved = self._mapped_shares(options.map)
        else:
            shares, reserved = self._divided_shares(homes)
        bind = self._binding()
        teams = self._teams(shares)
        self._warn_of_imbalance(teams)
        if options.map is not None and bind != "worker":
            shares = list(options.map)
        placements = []
        policies: dict[tuple[int, ...], tuple[str, tuple[int, ...]]] = {}
        for rank, team in enumerate(teams):
            share = shares[rank]
            cpus = share if bind == "worker" else team
            nodes = self.table.nodes_of(cpus)
            if nodes not in policies:
                policies[nodes] = self._memory(nodes, bind)
            memory, memory_nodes = policies[nodes]
            placements.append(
                Placement(
                    rank=rank,
                    cpus=self.topology.allowed if bind == "none" else cpus,
                    threads=len(team),
                    bind=bind,
                    team=team,
                    share=share,
                    memory=memory,
                    memory_nodes=memory_nodes,
                )
            )
        return Plan(
            placements=tuple(placements),
            workers=len(placements),
            reserved=reserved,
            warnings=tuple(dict.fromkeys(self.warnings)),
            _reasons=tuple(self.reasons),
        )

    def _reserve(self, region: CpuSet, spare: int) -> CpuSet:
        count = self.options.reserve
        if not count:
            return CpuSet()
        if count > spare:
            raise PlanError(
                f"--reserve {count}: only {counted(spare, 'core')} can be spared of CPUs {brief(self.pool)}; "
                f"use --reserve {spare} or less"
            )
        reserved = self.divider.reserve(region, count)
        self._keep(self.pool - reserved, "reserved")
        return reserved

    def _mapped_shares(self, shares: Sequence[CpuSet]) -> tuple[list[CpuSet], CpuSet]:
        options = self.options
        if options.workers not in (None, len(shares)):
            raise PlanError(
                f"-n {options.workers} but {options.map_source} lists {counted(len(shares), 'worker')}; drop -n"
            )
        if options.smt is not None:
            self.warnings.append(f"--smt has no effect on {options.map_source}, which is used as written")
        mapped = CpuSet().union(*shares)
        free = self.pool - self.table.whole(mapped)
        reserved = self._reserve(free, self.table.count(free))
        self._keep(mapped, "not in --map")
        self._warn_of_shared_cores(shares, f"give each worker whole cores in {options.map_source}")
        return list(shares), reserved

    def _divided_shares(self, homes: Sequence[CpuSet]) -> tuple[list[CpuSet], CpuSet]:
        options, divider = self.options, self.divider
        if options.near is not None:
            homes = self._device_homes(options.near)
        if homes:
            self._keep(CpuSet().union(*homes), "not near a --near device" if options.near else "no rank's")
        reserved = self._reserve(self.pool, self.table.count(self.pool) - 1 if options.reserve else 0)
        if homes:
            for rank, home in enumerate(homes):
                if home.isdisjoint(self.pool):
                    raise PlanError(
                        f"the options leave rank {rank} none of its CPUs ({brief(home)}); relax them"
                    )
            shares = divider.divide_homes(self.pool, homes)
            self._keep(CpuSet().union(*shares), "in a node that its rank cannot have whole")
        elif options.strategy in (None, "auto"):
            shares = divider.divide(self.pool, options.workers or 1)
        else:
            domains = divider.domains(self.pool, options.strategy, self.warnings)
            shares = divider.divide_domains(domains, options.workers or len(domains))
        if homes or len(shares) > self.table.count(self.pool):
            self._warn_of_shared_cores(shares, "use fewer workers (-n) to give each a core of its own")
        return shares, reserved

    def _warn_of_shared_cores(self, shares: Sequence[CpuSet], advice: str) -> None:
        cores = self.table.count(CpuSet().union(*shares))
        if sum(map(self.table.count, shares)) > cores:
            self.warnings.append(
                f"{counted(len(shares), 'worker')} on {counted(cores, 'core')}: some share a core, "
                f"as SMT siblings; {advice}"
            )

    def _device_homes(self, names: Sequence[str]) -> list[CpuSet]:
        from ompplace._planning.nearness import find_device

        workers = self.options.workers or len(names)
        if len(names) not in (1, workers):
            raise PlanError(
                f"--near lists {len(names)} devices for {counted(workers, 'worker')}; list one each"
            )
        devices, nodes = self.topology.devices, self.topology.nodes
        homes = []
        for name in names:
            device = find_device(devices, name)
            local = device.cpus & self.topology.online
            node = next((n for n in nodes if n.id == device.node), None)
            node = node or next((n for n in nodes if local and local <= n.cpus), None)
            if node and (not local or local == self.topology.online):
                local = node.cpus
            if not node and (not local or local == self.topology.online):
                if sum(bool(other.cpus) for other in nodes) > 1:
                    self.warnings.append(f"--near: the firmware does not say where {name} is attached")
                local = self.pool
            if local.isdisjoint(self.pool):
                usable = [at for at, other in enumerate(nodes) if not other.cpus.isdisjoint(self.pool)]
                nearest = min(usable, key=node.distances.__getitem__) if node and usable else None
                local = self.pool if nearest is None else nodes[nearest].cpus
                self.warnings.append(f"--near: no usable CPU is local to {name}; the nearest others are used")
            homes.append(self.table.whole(local))
        return homes * (workers // len(names))

    def _binding(self) -> str:
        options = self.options
        if not self.topology.can_pin:
            return "none"
        if options.bind != "auto":
            return options.bind
        # Under a quota the CPUs are shared with strangers, who would all pin to the same first few.
        return "worker" if self.budget and options.map is None and not options.claim else "threads"

    def _teams(self, shares: list[CpuSet]) -> list[CpuSet]:
        options, pick = self.options, self.table.team
        smt = ALL_SIBLINGS if options.map is not None else options.smt or self.topology.default_smt
        teams = [pick(share, smt, 65536) for share in shares]
        sizes = [len(team) for team in teams]
        if options.threads is not None and options.threads > min(sizes):
            self._allow_siblings(options.threads, shares, sizes)
            smt = ALL_SIBLINGS
            teams = [pick(share, smt, max(options.threads, sizes[at])) for at, share in enumerate(shares)]
        self._keep(CpuSet().union(*teams), "an SMT sibling of a core in use; --smt all adds them")
        wanted, reason = self._team_sizes(sizes)
        if wanted != sizes:
            teams = [pick(share, smt, wanted[rank]) for rank, share in enumerate(shares)]
            self._keep(CpuSet().union(*teams), reason)
        return teams

    def _allow_siblings(self, threads: int, shares: list[CpuSet], sizes: list[int]) -> None:
        fixed = self.options.smt is not None
        room = sizes if fixed else [len(share) for share in shares]
        if threads > min(room):
            rank = room.index(min(room))
            hint = ", or raise --smt" if len(shares[rank]) > room[rank] else ""
            raise PlanError(
                f"--threads {threads}: worker {rank} has room for only {room[rank]} on CPUs "
                f"{brief(shares[rank])}; use --threads {room[rank]} or fewer{hint}"
            )
        self.warnings.append(f"--threads {threads} puts several threads on a core; --smt all confirms that")

    def _team_sizes(self, sizes: list[int]) -> tuple[list[int], str]:
        """Each team's final size, and the reason for any trimming."""
        options, budget = self.options, self.budget
        reason = "trimmed by --equal"
        if options.threads is not None:
            sizes, reason = [options.threads] * len(sizes), "beyond --threads"
        if budget and sum(sizes) > budget:
            quota = f"the cgroup quota of {self.topology.quota:g} CPUs"
            if options.threads is not None or options.map is not None:
                flag = options.map_source if options.threads is None else "--threads"
                self.warnings.append(f"{flag} asks for {sum(sizes)} threads, which {quota} will throttle")
            else:
                sizes, reason = _level_down(sizes, budget), f"beyond {quota}"
                if len(sizes) > budget:
                    self.warnings.append(f"{len(sizes)} workers are more than {quota} can run; lower -n")
        return [min(sizes)] * len(sizes) if options.equal else sizes, reason

    def _warn_of_imbalance(self, teams: list[CpuSet]) -> None:
        sizes = [len(team) for team in teams]
        least, most = min(sizes), max(sizes)
        if most - least > 1 or 5 * most > 6 * least:
            self.warnings.append(
                f"teams are lopsided, from {least} to {most} threads; "
                "for workers that run in lock step, --equal trims them to the smallest"
            )
        slow = self.topology.efficiency
        if slow and any(not team.isdisjoint(slow) and not team <= slow for team in teams):
            self.warnings.append(
                "a team mixes performance and efficiency cores, and so runs at the slower ones' pace; "
                "--kind performance leaves those out"
            )

    def _memory(self, positions: tuple[int, ...], bind: str) -> tuple[str, tuple[int, ...]]:
        """The policy and nodes for a worker whose CPUs are in the nodes at `positions`."""
        topology, mode = self.topology, self.options.memory
        nodes, allowed = topology.nodes, topology.allowed_nodes
        usable = [at for at, n in enumerate(nodes) if n.memory != 0 and (allowed is None or n.id in allowed)]
        chosen = set()
        for at in positions:
            if at in usable:
                chosen.add(nodes[at].id)
            elif at < len(nodes) and usable:
                # On a tie, ordinary memory beats a node without CPUs, which may be a GPU's or a slow tier.
                row = nodes[at].distances
                chosen.add(nodes[min((row[o], not nodes[o].cpus, o) for o in usable)[2]].id)
        if mode == "auto":
            local = len(chosen) == 1 < len(nodes) and len(nodes) not in positions
            mode = "prefer" if local and bind != "none" and not topology.has_memory_policy else "none"
        elif mode != "none" and not (chosen and topology.can_pin):
            self.warnings.append(f"--memory {mode} is skipped for workers whose memory node is unknown")
            mode = "none"
        return mode, tuple(sorted(chosen))


def _level_down(sizes: list[int], budget: int) -> list[int]:
    """Share `budget` as evenly as the sizes allow. Everyone keeps at least one."""
    result, left = sizes[:], budget
    for done, rank in enumerate(sorted(range(len(sizes)), key=lambda rank: (sizes[rank], -rank))):
        result[rank] = max(1, min(sizes[rank], left // (len(sizes) - done)))
        left -= result[rank]
    return result
