"""Divides cores among workers: by the hierarchy, by a strategy's domains, or within given zones."""

from __future__ import annotations

from ompplace._core import CoreTable, apportion
from ompplace._cpuset import CpuSet
from ompplace._errors import PlanError
from ompplace._text import brief, counted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from ompplace._topology import Topology


class Divider:
    """Divides regions of one pool. A position in `nodes` is one in `Topology.nodes`, or the last: no node."""

    def __init__(self, topology: Topology, pool: CpuSet) -> None:
        self.topology = topology
        listed = [node.cpus for node in topology.nodes]
        self.table = CoreTable(
            topology.cores, pool, listed, topology.books, topology.packages, topology.l3, topology.efficiency
        )
        # Whole cores, even where a node's list cuts through one.
        self.nodes = self.table.by_node(len(listed) + 1)

    def parts(self, region: CpuSet) -> list[CpuSet]:
        return [self.nodes[node] & region for node in self.table.nodes_of(region)]

    def reserve(self, region: CpuSet, count: int) -> CpuSet:
        """Take cores from the ends of the nodes in turn, emptying a node only as a last resort."""
        parts = self.parts(region)
        sizes = [self.table.count(part) for part in parts]
        taken = [0] * len(parts)
        for _ in range(count):
            best = max(
                (at for at in range(len(parts)) if taken[at] < sizes[at]),
                key=lambda at: (sizes[at] - taken[at] > 1, -taken[at], sizes[at], at),
            )
            taken[best] += 1
        return CpuSet().union(*(self.table.take(part, taken[at], True) for at, part in enumerate(parts)))

    def divide(self, region: CpuSet, workers: int) -> list[CpuSet]:
        if workers > len(region):
            raise PlanError(
                f"{counted(workers, 'worker')} need a CPU each, but there "
                f"{'is' if len(region) == 1 else 'are'} only {len(region)} for them ({brief(region)}); "
                f"use -n {len(region)} or fewer"
            )
        if workers == 1:
            return [region]
        if workers < len(self.table.nodes_of(region)):
            return self._join(self.parts(region), workers)
        return self.table.divide(region, workers)

    def _join(self, units: list[CpuSet], workers: int) -> list[CpuSet]:
        """Give each worker whole units that are near each other."""
        from ompplace._planning.grouping import group_by_distance

        nodes, packages = self.topology.nodes, self.topology.packages
        members = [self.table.nodes_of(unit) for unit in units]
        sockets = [next((at for at, cpus in enumerate(packages) if u._lowest() in cpus), -1) for u in units]

        def between(a: int, b: int) -> int:
            return max(nodes[a].distances[b], nodes[b].distances[a]) if max(a, b) < len(nodes) else 255

        # Where the table is flat, as in many virtual machines, the packages break the tie.
        distance = [
            [
                2 * max(between(a, b) for a in ours for b in theirs) + (socket != other_socket)
                for theirs, other_socket in zip(members, sockets, strict=True)
            ]
            for ours, socket in zip(members, sockets, strict=True)
        ]
        groups = group_by_distance(distance, [self.table.count(unit) for unit in units], workers)
        return [CpuSet().union(*(units[unit] for unit in group)) for group in groups]

    def domains(self, region: CpuSet, strategy: str, warnings: list[str]) -> list[CpuSet]:
        """A strategy's domains in rank order. Each lies in one node or is made of whole nodes."""
        topology = self.topology
        if strategy == "all":
            return [region]
        if strategy == "cores":
            return self.table.divide(region, self.table.count(region))
        groups = {"sockets": topology.packages, "books": topology.books, "l3": topology.l3, "nodes": ()}
        if not groups[strategy]:
            if strategy != "nodes":
                what = "books" if strategy == "books" else "L3 caches"
                warnings.append(
                    f"--strategy {strategy}: this machine shows no {what}; nodes are used instead"
                )
            return self.parts(region)
        domains, rest = [], region
        for group in (*groups[strategy], region):
            domain = self.table.whole(group & rest) & rest
            rest -= domain
            whole = CpuSet()
            for node in self.table.nodes_of(domain):
                part = self.nodes[node] & region
                if part <= domain:
                    whole |= part
                else:
                    domains.append(part & domain)
            if whole:
                domains.append(whole)
        return sorted(domains, key=lambda domain: (self.table.nodes_of(domain)[0], domain._lowest()))

    def divide_domains(self, domains: list[CpuSet], workers: int) -> list[CpuSet]:
        """Split the domains, or join them, but never straddle one."""
        region = CpuSet().union(*domains)
        if workers > len(region):
            return self.divide(region, workers)
        if workers >= len(domains):
            counts = self._apportion(domains, workers, [len(domain) for domain in domains])
            return [share for at, domain in enumerate(domains) for share in self.divide(domain, counts[at])]
        by_node: dict[int, list[CpuSet]] = {}
        for domain in domains:
            by_node.setdefault(self.table.nodes_of(domain)[0], []).append(domain)
        bunches = list(by_node.values())
        units = [CpuSet().union(*bunch) for bunch in bunches]
        if workers < len(units):
            return self._join(units, workers)
        counts = self._apportion(units, workers, [len(bunch) for bunch in bunches])
        return [share for at, bunch in enumerate(bunches) for share in self.table.bundle(bunch, counts[at])]

    def _apportion(self, regions: list[CpuSet], workers: int, limits: list[int]) -> list[int]:
        return apportion(workers, [self.table.count(region) for region in regions], limits)

    def divide_zones(self, region: CpuSet, zones: Sequence[CpuSet]) -> list[CpuSet]:
        """One share per zone. Ranks with the same zone divide it, and smaller zones are served first."""
        ranks_at: dict[CpuSet, list[int]] = {}
        for rank, zone in enumerate(zones):
            ranks_at.setdefault(zone & region, []).append(rank)
        areas: list[tuple[CpuSet, list[int]]] = []
        free = region
        for zone in sorted(ranks_at, key=len):
            area, ranks = zone & free, ranks_at[zone]
            parts = self.parts(area)
            whole = [part for part in parts if part == self.nodes[self.table.nodes_of(part)[0]] & region]
            straddles_a_shared_node = len(parts) > 1 and len(whole) < len(parts)
            if area != zone and straddles_a_shared_node:
                area = CpuSet().union(*whole) or max(parts, key=len)
            if self.table.count(area) < len(ranks):
                # Too little is left: pool it with the zones that it overlaps.
                for other in [other for other in areas if not other[0].isdisjoint(zone)]:
                    areas.remove(other)
                    area, ranks = area | other[0], sorted(ranks + other[1])
                area |= zone & free
            areas.append((area, ranks))
            free -= area
        shares: dict[int, CpuSet] = {}
        for area, ranks in areas:
            shares.update(zip(ranks, self.divide(area, len(ranks)), strict=True))
        return [shares[rank] for rank in range(len(zones))]
