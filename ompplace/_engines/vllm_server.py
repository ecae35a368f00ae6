"""The plan for one vLLM server: all the ranks of all its engines on this host."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Mapping
from typing import Any

from ompplace import _protocol as protocol
from ompplace._cpuset import CpuSet
from ompplace._engines.plans import Deployment, engine_plan, has_lists
from ompplace._engines.vllm_command import engines_behind_ports
from ompplace._launch.environment import users_variables
from ompplace._mask import parse_mask
from ompplace._options import Options, given_in_text, options_from_text, parse_options
from ompplace._plan import Plan
from ompplace._planning.planner import usable_cpus
from ompplace._process import procfs
from ompplace._record import Record
from ompplace._situation.grants import with_grant
from ompplace._situation.launchers import whole_number
from ompplace._topology import Topology

_FOR_RANKS = "smt threads l3 equal reserve bind spin memory runtime allocator home"


class Passed(Record):
    """The `options` of the launch above a server, which is one of that many `commands`."""

    options: Options
    layout: Options  # of its ranks
    commands: int

    @staticmethod
    def read(environ: Mapping[str, str]) -> Passed:
        launch = protocol.launch_in(environ)
        return Passed(
            options=options_from_text(launch.get(protocol.OPTIONS_FIELD, "")),
            layout=options_from_text(launch.get(protocol.VLLM_LAYOUT_FIELD, "")),
            commands=whole_number(environ, protocol.WORKERS) or 1,
        )

    @property
    def has_chosen_cpus(self) -> bool:
        """Whether the server has only a part of what it would have had alone. Its ranks then use it all."""
        options = self.options
        return self.commands > 1 or bool(options.cpus or options.claim or options.map or options.near)

    @property
    def has_neighbours(self) -> bool:
        return self.commands > 1 or bool(self.options.claim or self.options.cpus)

    def given(self, topology: Topology) -> dict[str, str]:
        """The options that apply to the ranks."""
        given = {
            name: value for name, value in given_in_text(self.options).items() if name in _FOR_RANKS.split()
        }
        if self.commands > 1:
            given.pop("reserve", None)
        if self.options.claim and topology.quota:  # Claimed cores are not shared with strangers.
            given.setdefault("bind", "threads")
        return given | given_in_text(self.layout)

    def within(self, topology: Topology, pool: CpuSet) -> tuple[Topology, Options]:
        """For planning the ranks in the server's `pool`, with its part of any quota."""
        options = parse_options(self.given(topology))
        topology = topology._replace(quota=topology.quota and topology.quota / self.commands)
        if pool == usable_cpus(topology, Options()):  # Lists may then still name isolated CPUs.
            return topology, options
        return topology._replace(allowed=pool), options._replace(cpus=pool)


class Server(Record):
    """Only the process that starts the engines can count them, so it passes this on to them as text.

    An engine's place among the deployment's is its local data-parallel rank plus `shift`.
    """

    deployment: Deployment
    pool: CpuSet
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
        topology, options = Passed.read(environ).within(with_grant(topology, environ), self.pool)
        return options, engine_plan("vllm", topology, options, users_variables(environ), self.deployment)


def wider_share(topology: Topology, environ: Mapping[str, str]) -> CpuSet | None:
    """A script that `run` took for the worker has only its team's CPUs, but its ranks get its whole share."""
    launch = protocol.launch_in(environ)
    bind = launch.get(protocol.BIND_FIELD)
    if protocol.CHILDREN in environ or protocol.CPUS not in environ or bind == "none":
        return None
    given, wider = parse_mask(environ[protocol.CPUS]), parse_mask(launch.get(protocol.SHARE_FIELD, ""))
    share = wider | given
    if environ.get(protocol.WORKERS) == "1":
        share |= parse_mask(launch.get(protocol.RESERVED_FIELD, ""))
    is_as_given = topology.allowed in (given, wider) or (bind == "strict" and topology.allowed <= given)
    return share & topology.online if is_as_given and share != given else None


def _server(config: Any, topology: Topology, environ: Mapping[str, str]) -> Server:
    """With one engine."""
    parallel, has_chosen_cpus = config.parallel_config, Passed.read(environ).has_chosen_cpus
    deployment = Deployment(
        size=parallel.local_world_size,
        nodes=tuple(map(int, getattr(parallel, "assigned_physical_gpu_ids", None) or ())),
        transfers_kv=bool(getattr(config, "kv_transfer_config", None)),
        uses_whole_pool=has_chosen_cpus,
    )
    own = topology.allowed if has_chosen_cpus else usable_cpus(topology, Options())
    return Server(deployment=deployment, pool=wider_share(topology, environ) or own)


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
        if is_offline and Passed.read(os.environ).commands == 1:
            return _with(server, 0, engines=max(_local_scripts(config.parallel_config), first + 1))
    return _with(server, -first, engines=count, first=first)


def _local_scripts(parallel: Any) -> int:
    """Offline, vLLM is not told how many engines a host has. But one process starts a script for each."""
    if parallel.data_parallel_master_ip in ("127.0.0.1", "localhost", "::1"):
        return int(parallel.data_parallel_size)
    python = procfs.link("self", "exe")
    scripts = [
        pid
        for pid in map(str, procfs.children(os.getppid()))
        if procfs.link(pid, "exe") == python and "resource_tracker" not in " ".join(procfs.command(pid))
    ]
    return min(len(scripts), int(parallel.data_parallel_size))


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
