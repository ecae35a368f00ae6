"""The plan for one vLLM server: all the ranks of all its engines on this host."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Mapping
from typing import Any

from ompplace import _protocol as protocol
from ompplace._cpuset import CpuSet
from ompplace._engines.plans import Deployment, engine_plan, has_lists, within
from ompplace._engines.vllm_command import engines_behind_ports
from ompplace._launch.environment import users_variables
from ompplace._launch.passed import passed_options
from ompplace._mask import parse_mask
from ompplace._options import Options
from ompplace._plan import Plan
from ompplace._planning.planner import usable_cpus
from ompplace._record import Record
from ompplace._situation.grants import with_grant
from ompplace._topology import Topology


class Server(Record):
    """Only the process that starts the engines can count them, so it passes this on to them as text.

    An engine's place among the deployment's is its local data-parallel rank plus `shift`.
    """

    deployment: Deployment
    pool: CpuSet
    commands: int = 1  # that share any quota
    shift: int = 0

    def to_text(self) -> str:
        return json.dumps({**self._asdict(), "deployment": self.deployment._asdict(), "pool": str(self.pool)})

    @staticmethod
    def from_text(text: str) -> Server:
        fields = json.loads(text)
        deployment = Deployment(**fields["deployment"])
        deployment = deployment._replace(nodes=tuple(deployment.nodes))
        return Server(**{**fields, "deployment": deployment, "pool": parse_mask(fields["pool"])})

    def plan(self, topology: Topology, environ: Mapping[str, str]) -> tuple[Options, Plan]:
        topology = with_grant(topology, environ)
        topology, options = within(topology, passed_options(environ)[0], self.pool, self.commands)
        return options, engine_plan("vllm", topology, options, users_variables(environ), self.deployment)


def pool_of(topology: Topology, environ: Mapping[str, str]) -> CpuSet:
    """A script that `run` took for the worker has only its team's CPUs, but its ranks get its whole share."""
    allowed = topology.allowed
    if protocol.SHARE in environ:
        given = parse_mask(environ.get(protocol.CPUS, ""))
        is_strict = environ.get(protocol.BIND) == "strict"
        if allowed == given or (is_strict and allowed <= given):
            return parse_mask(environ[protocol.SHARE]) & topology.online
    return allowed if passed_options(environ)[1] else usable_cpus(topology, Options())


def _server(config: Any, topology: Topology, environ: Mapping[str, str]) -> Server:
    """With one engine."""
    parallel, commands = config.parallel_config, environ.get(protocol.WORKERS, "")
    deployment = Deployment(
        size=parallel.local_world_size,
        nodes=tuple(map(int, getattr(parallel, "assigned_physical_gpu_ids", None) or ())),
        transfers_kv=bool(getattr(config, "kv_transfer_config", None)),
        uses_whole_pool=passed_options(environ)[1],
    )
    commands_count = int(commands) if commands.isdecimal() else 1
    return Server(deployment=deployment, pool=pool_of(topology, environ), commands=commands_count or 1)


def _with(server: Server, shift: int, **changes: Any) -> Server:
    return server._replace(deployment=server.deployment._replace(**changes), shift=shift)


def _counted_place(deployment: Deployment) -> int | None:
    """The engine's place, if its nodes may just be vLLM's count of ranks, which runs past the real nodes."""
    nodes, size = deployment.nodes, deployment.size or 1
    is_counted = nodes and nodes[0] % size == 0 and nodes == tuple(range(nodes[0], nodes[0] + size))
    return nodes[0] // size if is_counted else None


def starting_server(config: Any, first: int, count: int, topology: Topology) -> Server:
    """For the process that starts `count` engines, numbered from `first`."""
    server = _server(config, topology, os.environ)
    deployment = server.deployment
    if not has_lists(users_variables(os.environ)):
        place, behind_ports = _counted_place(deployment), engines_behind_ports(sys.argv[1:])
        if behind_ports and place is not None:
            return _with(server, place, engines=max(behind_ports, place + 1), nodes=())
        is_offline = "VLLM_DP_RANK_LOCAL" in os.environ  # A script starts each engine from its own process.
        if is_offline and server.commands == 1:
            return _with(server, 0, engines=max(config.parallel_config.data_parallel_size, first + 1))
    return _with(server, -first, engines=count, first=first)


def guessed_server(config: Any, topology: Topology, environ: Mapping[str, str]) -> Server:
    """For an engine that was told nothing. vLLM resets the number of engines unless the model is a mixture of
    experts, but by default there are as many API servers."""
    parallel, server = config.parallel_config, _server(config, topology, environ)
    engine, deployment = getattr(parallel, "data_parallel_rank_local", None), server.deployment
    is_counted = _counted_place(deployment) == engine
    has_own_nodes = deployment.nodes and not is_counted and not environ.get(protocol.VLLM_NODES)
    if engine is None or has_own_nodes or has_lists(environ):
        return _with(server, -(engine or 0), first=engine or 0)
    engines = getattr(parallel, "data_parallel_size_local", None)
    if engines is None or (engines == 1 and deployment.nodes):
        engines = getattr(parallel, "_api_process_count", None) or 1
    return _with(server, 0, engines=max(engines, engine + 1), nodes=())
