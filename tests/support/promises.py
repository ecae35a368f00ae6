"""The promises that every plan keeps, checked with plain Python sets."""


def check_promises(topology, plan, pool=None, whole=True, in_zones=False):
    """`pool` is what the options leave to plan from; `whole` is off if they leave cores unused.

    `in_zones`, it is the workers of one node that may outnumber its cores.
    """
    pool = set(topology.allowed if pool is None else pool)
    core_of = {cpu: at for at, core in enumerate(topology.cores) for cpu in core}
    node_of = {cpu: node.id for node in topology.nodes for cpu in node.cpus}
    reserved = set(plan.reserved)
    teams = [set(placement.team) for placement in plan]
    shares = [set(placement.share) for placement in plan]

    for placement, team, share in zip(plan, teams, shares, strict=True):
        assert team and team <= share <= pool - reserved
        assert placement.threads == len(team)
        mask = set(placement.cpus)
        if placement.bind in ("worker", "none"):
            assert mask == (share if placement.bind == "worker" else set(topology.allowed))
        else:  # Only a team that is trimmed may have a wider mask.
            assert mask == team or (not whole and team < mask <= share)

    assert sum(map(len, shares)) == len(set().union(*shares))
    cores = [{core_of[cpu] for cpu in share} for share in shares]
    if sum(map(len, cores)) > len(set().union(*cores)):
        for zone in [set(node.cpus) & pool for node in topology.nodes] if in_zones else [pool - reserved]:
            inside = [own for own, share in zip(cores, shares, strict=True) if share <= zone]
            if sum(map(len, inside)) > len(set().union(*inside)):
                assert len(inside) > len({core_of[cpu] for cpu in zone})
        assert any("share a core" in warning for warning in plan.warnings)
    assert not {core_of[cpu] for cpu in reserved} & set().union(*cores)

    nodes = [{node_of.get(cpu) for cpu in share} for share in shares]
    for rank, own in enumerate(nodes):
        if len(own) > 1:
            assert all(own.isdisjoint(other) for at, other in enumerate(nodes) if at != rank)

    working = set().union(*teams)
    if whole:
        assert {core_of[cpu] for cpu in working | reserved} == {core_of[cpu] for cpu in pool}
    if max(map(len, teams)) >= 2 * min(map(len, teams)):
        assert any("--equal" in warning for warning in plan.warnings)

    explained = [set(cpus) for cpus in plan.left_out.values()]
    assert set().union(*explained) == set(topology.online) - working
    assert sum(map(len, explained)) == len(topology.online) - len(working)
