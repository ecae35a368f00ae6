"""Gives each worker its share of the pool, and sets the reserved cores aside."""

from __future__ import annotations

from ompplace._cpuset import CpuSet
from ompplace._errors import PlanError
from ompplace._plan import Reason
from ompplace._text import brief, counted, plural

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from ompplace._planning.draft import Draft


def choose_shares(draft: Draft, zones: Sequence[CpuSet]) -> tuple[list[CpuSet], CpuSet]:
    """The shares in rank order, and the reserved CPUs."""
    options = draft.options
    if options.map is not None:
        return _as_mapped(draft, options.map)
    if options.near is not None:
        from ompplace._planning.nearness import device_zones

        zones = device_zones(draft, options.near)
    return _divided(draft, zones)


def _reserve(draft: Draft, region: CpuSet, spare: int) -> CpuSet:
    count = draft.options.reserve
    if not count:
        return CpuSet()
    if count > spare:
        raise PlanError(
            f"--reserve {count}: only {counted(spare, 'core')} can be spared of CPUs {brief(draft.pool)}; "
            f"use --reserve {spare} or less"
        )
    reserved = draft.divider.reserve(region, count)
    draft.keep(draft.pool - reserved, Reason.RESERVED)
    return reserved


def _as_mapped(draft: Draft, shares: Sequence[CpuSet]) -> tuple[list[CpuSet], CpuSet]:
    options, source = draft.options, draft.options.map_source
    if options.workers not in (None, len(shares)):
        raise PlanError(f"-n {options.workers} but {source} lists {counted(len(shares), 'worker')}; drop -n")
    if options.smt is not None:
        draft.warnings.append(f"--smt has no effect on {source}, which is used as written")
    mapped = CpuSet().union(*shares)
    free = draft.pool - draft.table.whole(mapped)
    reserved = _reserve(draft, free, draft.table.count(free))
    draft.keep(mapped, Reason.NOT_MAPPED)
    _warn_of_shared_cores(draft, shares, f"give each worker whole cores in {source}")
    return list(shares), reserved


def _divided(draft: Draft, zones: Sequence[CpuSet]) -> tuple[list[CpuSet], CpuSet]:
    options, divider = draft.options, draft.divider
    if zones:
        draft.keep(CpuSet().union(*zones), Reason.NOT_NEAR if options.near else Reason.NO_RANKS)
    reserved = _reserve(draft, draft.pool, draft.table.count(draft.pool) - 1 if options.reserve else 0)
    if zones:
        for rank, zone in enumerate(zones):
            if zone.isdisjoint(draft.pool):
                raise PlanError(f"the options leave rank {rank} none of its CPUs ({brief(zone)}); relax them")
        shares = divider.divide_zones(draft.pool, zones)
        draft.keep(CpuSet().union(*shares), Reason.PART_OF_A_NODE)
    elif options.strategy in (None, "auto"):
        shares = divider.divide(draft.pool, options.workers or 1)
    else:
        domains = divider.domains(draft.pool, options.strategy, draft.warnings)
        shares = divider.divide_domains(domains, options.workers or len(domains))
    if zones or len(shares) > draft.table.count(draft.pool):
        _warn_of_shared_cores(
            draft,
            shares,
            f"use fewer {plural(options.noun)} ({options.workers_source}) to give each a core of its own",
        )
    return shares, reserved


def _warn_of_shared_cores(draft: Draft, shares: Sequence[CpuSet], advice: str) -> None:
    cores = draft.table.count(CpuSet().union(*shares))
    if sum(map(draft.table.count, shares)) > cores:
        draft.warnings.append(
            f"{counted(len(shares), draft.options.noun)} on {counted(cores, 'core')}: some share a core, "
            f"as SMT siblings; {advice}"
        )
