"""Finds out what a command's surroundings mean for its plan."""

from __future__ import annotations

from ompplace._cpuset import CpuSet
from ompplace._launchers import Launcher
from ompplace._options import KEEP, Options
from ompplace._record import Record
from ompplace._situation.grants import with_grant
from ompplace._situation.launchers import LAUNCHERS, Ranks, own_ranks
from ompplace._topology import Topology

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

    from ompplace._situation.near import Near


class Situation(Record):
    """`topology` has any grant as its quota, and `options` are the user's as they apply here."""

    topology: Topology
    options: Options
    near: Near | None = None
    claimed: CpuSet | None = None

    # Under a launcher, every rank makes the plan for them all.
    launcher: Launcher | None = None
    shared: Topology | None = None  # the machine with the other ranks' CPUs
    masks: tuple[CpuSet, ...] = ()  # that the launcher gave its ranks
    keeps_mask: bool = False  # The plan is for this rank alone.
    position: int | None = None  # of this command in that plan, or of --rank
    own_warnings: tuple[str, ...] = ()  # that the other ranks may not have

    def for_planner(self, options: Options, children: int = 1) -> tuple[Topology, Options]:
        """The planner needs a device's address for each worker."""
        topology = self.shared or self.topology
        if not self.near:
            return topology, options
        addresses = self.near.addresses(options.workers, children)
        return topology._warned(*self.near.warnings(addresses)), options._replace(near=addresses)


def find_situation(topology: Topology, options: Options, environ: Mapping[str, str]) -> Situation:
    near = None
    if options.near:
        from ompplace._situation.near import find_near

        topology = topology._replace(device_source=topology.devices)
        near = find_near(topology, options.near, environ)
        if options.follows_gpus and options.bind == "auto":  # Loaders need the whole share.
            options = options._replace(bind="worker")
    ranks = None if options.has_layout else own_ranks(environ)
    if ranks and not ranks.size and near and options.follows_gpus and ranks.rank < near.likely_ranks:
        ranks = ranks._replace(size=near.likely_ranks)
    if ranks and ranks.size:
        return _among_ranks(topology, options, near, ranks, environ)
    if ranks:
        topology, options = _undivided(topology, options, ranks)
    return Situation(
        topology=with_grant(topology, environ), options=options, near=near, position=options.rank
    )


def _undivided(topology: Topology, options: Options, ranks: Ranks) -> tuple[Topology, Options]:
    warning = (
        f"{LAUNCHERS[ranks.launcher.name].rank_variable} is {ranks.rank}, but nothing says how many ranks "
        f"this host has, so the CPUs are not divided; add -n N --rank {ranks.rank}"
    )
    bind = "none" if options.bind == "auto" else options.bind
    return topology._warned(warning), options._replace(bind=bind, threads=options.threads or KEEP, rank=None)


def _among_ranks(
    topology: Topology, options: Options, near: Near | None, ranks: Ranks, environ: Mapping[str, str]
) -> Situation:
    from ompplace._situation.ranks import LocalRanks, Peers

    view = near.view if near and near.may_differ_among(ranks.size) else ()
    peers = Peers(allowed=topology.allowed)
    if topology.is_this_machine and topology.can_pin:
        peers = LocalRanks(topology, ranks, environ).peers(view)
    shared = topology._warned(*peers.own_warnings, *peers.common_warnings)._replace(allowed=peers.allowed)
    shared = with_grant(shared, environ, ranks)
    position = ranks.rank if options.rank is None else options.rank
    if peers.keeps_mask:
        position = 0
    elif near and peers.views:
        near = near._replace(views=peers.views)
    elif near and view:
        near, position = near.without_others_views(position, ranks.size)
    return Situation(
        topology=topology._replace(quota=shared.quota, quota_source=shared.quota_source),
        options=options,
        near=near,
        launcher=ranks.launcher,
        shared=shared,
        masks=peers.masks,
        keeps_mask=peers.keeps_mask,
        position=position,
        own_warnings=peers.own_warnings,
    )
