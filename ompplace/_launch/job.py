"""From options and a command's situation to a plan."""

from __future__ import annotations

import os

from ompplace._options import Options
from ompplace._plan import Placement, Plan, narrow_to_rank
from ompplace._planning.planner import make_plan
from ompplace._record import Record
from ompplace._situation.situation import Situation, find_situation
from ompplace._topology import Topology

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence

    from ompplace._situation.claims import Claim


class Job(Record):
    """A plan for any command, with the claim that it holds."""

    situation: Situation
    plan: Plan
    id: str
    claim: Claim | None = None
    may_take_any_cores: bool = False  # The user has left open where a small team goes.
    is_plain: bool = False  # Nobody has spelled out its CPUs, unless its command has children.
    sets_counts: bool = False  # also for a lone worker
    preloads_runtime: bool = False  # also under --runtime auto
    forces_counts: bool = False  # as --threads does. Otherwise the user's are ceilings.
    kmp_defaults: Mapping[str, str] = {}  # for libomp and libiomp5, unless the user has set them
    layout_of_ranks: Options = Options()  # where the command is a server

    @property
    def topology(self) -> Topology:
        return self.situation.topology

    @property
    def options(self) -> Options:
        return self.situation.options


def make_job(
    topology: Topology,
    options: Options,
    environ: Mapping[str, str],
    hold_claim: bool = True,
    report: Callable[[str], None] | None = None,
) -> Job:
    """With `hold_claim` off, a claim is only previewed."""
    situation = find_situation(topology, options, environ)
    if situation.launcher:
        return _job(situation, _plan_for_rank(situation, situation.launcher.size, environ))
    if not options.claim:
        plan = make_plan(*situation.for_planner(situation.options))
        is_spelled_out = options.has_layout or options.cpus or options.near or options.l3 == "spread"
        is_plain = topology.can_pin and not situation.options.spells_out_plan
        may_take_any_cores = topology.is_this_machine and not is_spelled_out
        return _job(situation, plan)._replace(may_take_any_cores=may_take_any_cores, is_plain=is_plain)
    from ompplace._situation.claims import plan_claim

    plan, claim = plan_claim(*situation.for_planner(situation.options), hold_claim, report)
    if not claim:
        return _job(situation, plan)
    try:
        return _job(situation._replace(claimed=claim.cpus), plan)._replace(claim=claim)
    except BaseException:
        claim.release()
        raise


def job_with_plan(topology: Topology, options: Options, plan: Plan) -> Job:
    return _job(Situation(topology=topology, options=options, position=options.rank), plan)


def _job(situation: Situation, plan: Plan) -> Job:
    if situation.options.children:
        plan = with_children(situation, situation.options, plan, situation.options.children)
    return Job(situation=situation, plan=plan, id=os.urandom(6).hex())


def _plan_for_rank(situation: Situation, size: int, environ: Mapping[str, str]) -> Plan:
    assert situation.launcher and situation.position is not None
    options = situation.options._replace(workers=size, rank=None)
    if situation.keeps_mask:
        options = options._replace(workers=1, bind="worker" if options.bind == "auto" else options.bind)
    whole = make_plan(*situation.for_planner(options), situation.masks)
    whole = warned_of_far_ranks(situation, whole, whole.placements, situation.position, environ)
    plan = narrow_to_rank(whole, situation.position)
    rank = situation.launcher.rank if situation.options.rank is None else situation.options.rank
    return plan._replace(placements=(plan[0]._replace(rank=rank),), workers=size)


def warned_of_far_ranks(
    situation: Situation, plan: Plan, ranks: Sequence[Placement], own: int | None, environ: Mapping[str, str]
) -> Plan:
    if situation.near or len(situation.topology.nodes) < 2:
        return plan
    from ompplace._situation.near import far_ranks

    return plan._warned(*far_ranks(situation.topology, ranks, own, environ))


def with_children(situation: Situation, options: Options, plan: Plan, count: int) -> Plan:
    """Each placement becomes a parent's. Under --near gpu it is their children that have a GPU each."""
    from ompplace._planning import children

    if not options.follows_gpus:
        return children.with_children(situation.topology, options, plan, count)
    topology, options = situation.for_planner(options._replace(workers=plan.workers), count)
    whole = children.grouped_as_parents(topology, options, count, situation.claimed)
    if situation.position is None:
        return whole
    own = narrow_to_rank(whole, situation.position)
    return own._replace(placements=(own[0]._replace(rank=plan[0].rank),))
