"""Joins the pieces: from options and this process's situation to a plan."""

from __future__ import annotations

import os

from ompplace._launch.command import Worker, resolve
from ompplace._launch.environment import changed
from ompplace._launch.launch import Launch
from ompplace._launch.overrides import describe_overrides
from ompplace._options import KEEP, Options
from ompplace._plan import narrow_to_rank
from ompplace._planning.planner import make_plan
from ompplace._programs.known import known_program
from ompplace._runtime.program import identify, this_interpreter
from ompplace._situation.grants import with_grant
from ompplace._situation.launchers import LAUNCHERS, own_ranks

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence

    from ompplace._cpuset import CpuSet
    from ompplace._launchers import Launcher
    from ompplace._plan import Placement, Plan
    from ompplace._runtime.program import Program
    from ompplace._situation.claims import Claim
    from ompplace._situation.launchers import Ranks
    from ompplace._situation.near import Near
    from ompplace._topology import Topology


class Job:
    """With `hold_claim` off, a claim is only previewed. A `plan` that is given is taken as it is."""

    def __init__(
        self,
        topology: Topology,
        options: Options,
        environ: Mapping[str, str],
        hold_claim: bool = True,
        report: Callable[[str], None] | None = None,
        plan: Plan | None = None,
    ) -> None:
        self.topology, self.options, self.environ = topology, options, environ
        self.claim: Claim | None = None
        self.launcher: Launcher | None = None
        self.near: Near | None = None
        self.kmp_defaults: Mapping[str, str] = {}  # for libomp and libiomp5, unless the user has set them
        self.sets_counts = False  # also for a lone worker
        self.forces_counts = bool(options.team_size)  # Otherwise the user's are ceilings.
        # Where the command is a server: the options that describe its ranks, and what to say about them.
        self.layout_of_ranks: dict[str, object] = {}
        self.notes: list[str] = []
        self.id = os.urandom(6).hex()
        self._masks: tuple[CpuSet, ...] = ()
        self._own_warnings: tuple[str, ...] = ()
        # The machine with the other ranks' CPUs, and which worker of the whole plan this is, if just one.
        self._shared, self._seat = topology, options.rank
        self.plan = plan or self._make_plan(hold_claim, report)
        try:
            if options.children:
                self.plan = self.with_children(self.options, self.plan, options.children)
        except BaseException:
            if self.claim:
                self.claim.release()
            raise

    def _make_plan(self, hold_claim: bool, report: Callable[[str], None] | None) -> Plan:
        if self.options.near:
            from ompplace._situation.near import Near

            self.topology = self.topology._replace(device_source=self.topology.devices)
            self.near = Near(self.topology, self.options.near, self.environ)
            if self.options.follows_gpus and self.options.bind == "auto":  # Loaders need the whole share.
                self.options = self.options._replace(bind="worker")
        ranks = None if self.options.has_layout else own_ranks(self.environ)
        if ranks and not ranks.size:
            ranks = self._without_a_size(ranks)
        if ranks:
            return self._plan_for_launcher(ranks)
        self.topology = self._shared = with_grant(self.topology, self.environ)
        topology, options = self._resolved(self.options)
        if not options.claim:
            return make_plan(topology, options)
        from ompplace._situation.claims import plan_claim

        plan, self.claim = plan_claim(topology, options, hold_claim, report)
        return plan

    def _resolved(self, options: Options, children: int = 1) -> tuple[Topology, Options]:
        """What the planner needs: a device's address for each worker."""
        if not self.near:
            return self._shared, options
        addresses = self.near.addresses(options.workers, children)
        warnings = (*self._shared.warnings, *self.near.warnings(addresses))
        return self._shared._replace(warnings=warnings), options._replace(near=addresses)

    def _without_a_size(self, ranks: Ranks) -> Ranks | None:
        if self.near and self.options.follows_gpus and ranks.rank < self.near.likely_ranks:
            return ranks._replace(size=self.near.likely_ranks)
        options, rank = self.options, ranks.rank
        self.options = options._replace(
            bind="none" if options.bind == "auto" else options.bind,
            threads=options.threads or KEEP,
            rank=None,
        )
        self.topology = _warned(
            self.topology,
            f"{LAUNCHERS[ranks.levels[0].name].rank_variable} is {rank}, but nothing says how many ranks "
            f"this host has, so the CPUs are not divided; add -n N --rank {rank}",
        )
        return None

    def _plan_for_launcher(self, ranks: Ranks) -> Plan:
        from ompplace._situation.ranks import Neighbourhood, Peers

        topology, near, self.launcher = self.topology, self.near, ranks.launcher
        view = near.view if near and near.may_differ_among(ranks.size) else ()
        peers = Peers(allowed=topology.allowed)
        if topology.is_this_machine and topology.can_pin:
            peers = Neighbourhood(topology, ranks, self.environ).peers(view)
        self._masks, self._own_warnings = peers.masks, peers.own_warnings
        shared = _warned(topology, *peers.own_warnings, *peers.common_warnings)._replace(
            allowed=peers.allowed
        )
        self._shared = shared = with_grant(shared, self.environ, ranks)
        self.topology = topology._replace(quota=shared.quota, quota_source=shared.quota_source)
        rank = self._seat = ranks.rank if self.options.rank is None else self.options.rank
        options = self.options._replace(workers=ranks.size, rank=None)
        if peers.keeps_mask:
            options = options._replace(workers=1, bind="worker" if options.bind == "auto" else options.bind)
            self._seat = 0
        elif near and view:
            near.views = list(peers.views)
            self._seat = rank if peers.views else near.seat(rank, ranks.size)
        whole = make_plan(*self._resolved(options), peers.masks)
        plan = narrow_to_rank(self.warned_of_far_ranks(whole, whole.placements, self._seat), self._seat)
        return plan._replace(placements=(plan[0]._replace(rank=rank),), workers=ranks.size)

    def warned_of_far_ranks(self, plan: Plan, ranks: Sequence[Placement], own: int | None = None) -> Plan:
        if self.near or len(self.topology.nodes) < 2:
            return plan
        from ompplace._situation.near import far_ranks

        return plan._replace(warnings=(*plan.warnings, *far_ranks(self.topology, ranks, own, self.environ)))

    def with_children(self, options: Options, plan: Plan, count: int) -> Plan:
        """Each placement becomes a parent's. Under --near gpu it is their children that have a GPU each."""
        from ompplace._planning.children import grouped_as_parents, with_children

        if not options.follows_gpus:
            return with_children(self.topology, options, plan, count)
        topology, options = self._resolved(options._replace(workers=plan.workers), count)
        whole = grouped_as_parents(topology, options, count, self.claim.cpus if self.claim else None)
        if self._seat is None:
            return whole
        own = narrow_to_rank(whole, self._seat)
        return own._replace(placements=(own[0]._replace(rank=plan[0].rank),))

    @property
    def workers_start_alike(self) -> bool:
        """Whether there are several workers, and no launcher has given them masks of their own."""
        return self.plan.workers > 1 and not self._masks

    @property
    def has_chosen_cpus(self) -> bool:
        """Whether a command has only a part of what it would have had without ompplace."""
        options = self.options
        return self.plan.workers > 1 or bool(options.cpus or options.claim or options.map or options.near)

    def to_print(self, warnings: Sequence[str], own: Sequence[str]) -> Sequence[str]:
        """Of a launcher's ranks only the first prints the warnings, but for those that may be its `own`."""
        if not self.launcher or self.launcher.rank == 0:
            return warnings
        own = (*own, *self._own_warnings)
        return [f"rank {self.launcher.rank}: {each}" for each in warnings if each in own]

    def prepare(self, command: Sequence[str] | None, base: Mapping[str, str], cwd: str = "") -> Launch:
        """Choose the runtime for a command, or with None for this interpreter."""
        program = identify(command, base, cwd) if command else this_interpreter(base)
        if self.options.children != 0 and _may_be_a_server(program):
            from ompplace._engines.servers import ServerLaunch, find_server

            return ServerLaunch(self, program, base, find_server(program, self.options))
        return Launch(self, program, base, cwd)

    def workers(
        self, command: list[str], environ: Mapping[str, str], substitute: bool, more: Mapping[str, str]
    ) -> tuple[list[Worker], list[str]]:
        """All that it takes to start each worker, with `more` variables, and the warnings."""
        workers: list[Worker] = []
        warnings: list[str] = []
        if not substitute and any("{rank}" in word.replace("${rank}", "") for word in command):
            warnings.append("the command gets {rank} as it stands; to have it replaced, add --substitute")
        own: list[str] = []
        launches: dict[tuple[str, ...], Launch] = {}
        for rank in (placement.rank for placement in self.plan):
            argv = [word.replace("{rank}", str(rank)) for word in command] if substitute else command
            path, key = resolve(argv[0], environ), tuple(argv)
            if key not in launches:
                launch = launches[key] = self.prepare(argv, environ)
                own += launch.preload_warnings
                warnings += filter(
                    None, [*launch.plan.warnings, *launch.choice.warnings, describe_overrides(launch)]
                )
            placement = launches[key].plan.for_rank(rank)
            env = changed(environ, {**launches[key].changes(placement, self.id), **more})
            workers.append(Worker(placement=placement, path=path, argv=argv, env=env))
        return workers, list(self.to_print(warnings, own))


def _warned(topology: Topology, *messages: str) -> Topology:
    return topology._replace(warnings=(*topology.warnings, *messages))


def _may_be_a_server(program: Program) -> bool:
    row = known_program(program.words)
    return bool(row and row.engine)
