"""Hooks ompplace into a running vLLM. tests/engines/test_source.py holds each name here to vLLM's source."""

import functools
import inspect
import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from ompplace import _protocol as protocol
from ompplace._cpuset import CpuSet
from ompplace._engines.commands import VLLM, engine_of
from ompplace._engines.plans import first_nodes, vllm_binds
from ompplace._engines.vllm_memory import Sharing, fitting_fraction
from ompplace._engines.vllm_server import Passed, starting_server, wider_share
from ompplace._errors import Error
from ompplace._launch.environment import Changes, users_variables
from ompplace._launch.pools import limit_loaded_pools
from ompplace._launch.shared_environ import installed, write
from ompplace._linux import get_memory_policy, set_memory_policy
from ompplace._machine.cgroup import read_cpuset, read_memory_limit
from ompplace._options import is_disabled, truth
from ompplace._plan import Plan
from ompplace._process.binding import set_mask
from ompplace._process.threads import MovedThreads
from ompplace._runtime.choice import users_preloads
from ompplace._situation.grants import with_grant
from ompplace._text import counted
from ompplace._topology import Topology
from ompplace._tree import Folder
from ompplace._vllm.engine import EngineManager, describe, platform_is_cpu

MANAGER = "OMPProcessManager"
MANAGER_MODULE = "vllm.utils.ompmultiprocessing"
EXECUTOR_MODULE = "vllm.v1.executor.multiproc_executor"  # imports the manager by name
STARTER = ("vllm.v1.engine.utils", "CoreEngineProcManager")
STARTER_ARGUMENTS = ("vllm_config", "local_start_index", "local_engine_count")
WORKER = ("vllm.v1.worker.cpu_worker", "CPUWorker")
NODE_MEMORY = ("vllm.utils.cpu_resource_utils", "get_memory_node_info")

_log = logging.getLogger("vllm.ompplace")  # under vLLM's logger, so that it has the same handler
_LEFT_ALONE = "vLLM binds its workers by itself"
_NO_SERVER = "none"  # in VLLM_SERVER: the engines keep vLLM's own manager
_is_plugged_in = False


def plug_in(switch: str) -> None:
    global _is_plugged_in
    if _is_plugged_in:
        return
    _is_plugged_in = True
    server = os.environ.get(protocol.VLLM_SERVER)
    try:
        is_on = not is_disabled(os.environ) and truth(protocol.VLLM, switch)
    except Error:
        is_on = False
        if not server:
            _log.warning("ompplace: %s=%.40r is neither 1 nor 0, so %s", protocol.VLLM, switch, _LEFT_ALONE)
    if server is None:
        _plug_into_front(is_on)
    elif server != _NO_SERVER and protocol.role_in(os.environ) == protocol.WORKER:
        _keep_memory_policy()
    elif server != _NO_SERVER:
        _replace_manager()


def _plug_into_front(is_on: bool) -> None:
    """The process that reads the arguments, and later starts the engines."""
    if not is_on or sys.platform != "linux" or not platform_is_cpu():
        _step_back()
        return
    try:
        getattr(import_module(MANAGER_MODULE), MANAGER)
        getattr(import_module(NODE_MEMORY[0]), NODE_MEMORY[1])
        starter = getattr(import_module(STARTER[0]), STARTER[1])
        parameters = inspect.signature(starter.__init__).parameters
        _ = [parameters[name] for name in STARTER_ARGUMENTS]
    except (ImportError, AttributeError, KeyError) as error:
        _log.warning("ompplace: this vLLM lacks a hook that is needed (%r), so %s", error, _LEFT_ALONE)
        _step_back()
        os.environ[protocol.VLLM_SERVER] = _NO_SERVER
        return
    os.environ.setdefault(protocol.VLLM_USERS_PRELOAD, ":".join(users_preloads(os.environ)))
    if _is_vllms_own_command():
        _step_back()
    starter.__init__ = _placing_engines(starter.__init__)
    _replace_manager()  # for an engine in this very process


def _is_vllms_own_command() -> bool:
    """A script may have work of its own to do, so it stays where it is."""
    module = getattr(sys.modules["__main__"].__spec__, "name", "")
    return any(engine_of((name,)) == VLLM for name in (os.path.basename(sys.argv[0]), module))


def _as_without_ompplace() -> Changes:
    """Takes back what `run` gave. A runtime stays, since vLLM has seen it and so adds none of its own."""
    environ = dict(os.environ)
    if protocol.role_in(environ) not in protocol.PLANNED_ROLES:
        return {}
    runtimes = [path for path in protocol.preloads_in(environ, protocol.PRELOAD) if protocol.family_of(path)]
    return {
        **dict.fromkeys(environ),
        **users_variables(environ),
        protocol.ROLE: protocol.HELPER,
        protocol.LD_PRELOAD: ":".join([*users_preloads(environ), *runtimes]) or None,
        protocol.PRELOAD: ":".join(runtimes) or None,
    }


def _step_back() -> None:
    """With its whole share as its mask, vLLM can also bind its GPU workers to their nodes."""
    if protocol.role_in(os.environ) and (share := wider_share(Topology.read(), os.environ)):
        set_mask(share)
    write(_as_without_ompplace())


def _placing_engines(start: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(start)
    def start_placed(*args: Any, **keywords: Any) -> None:
        given = inspect.signature(start).bind(*args, **keywords).arguments
        config, first, count = (given[name] for name in STARTER_ARGUMENTS)
        topology = Topology.read()
        server = starting_server(config, first, count, topology)
        plan = _announced(config, lambda: server.plan(topology, os.environ)[1])
        if plan:
            _fit_memory(config, plan, server.pool, topology)
        told = {protocol.VLLM_SERVER: server.to_text() if plan else _NO_SERVER}
        with installed(_as_without_ompplace() | told):
            start(*args, **keywords)
        if plan and _is_vllms_own_command():
            _make_way(plan, server.pool, topology)

    return start_placed


def _announced(config: Any, make_plan: Callable[[], Plan]) -> Plan | None:
    parallel = config.parallel_config
    if not vllm_binds(users_variables(os.environ)):
        _log.info("ompplace: %s=nobind, so nothing is bound", protocol.VLLM_BIND)
        return None
    if (backend := parallel.distributed_executor_backend) != "mp":
        _log.warning(
            "ompplace: only the executor 'mp' has workers that can be placed, and this is %r", backend
        )
        return None
    try:
        plan = make_plan()
    except Error as error:
        _log.warning("ompplace: %s. For now %s", error, _LEFT_ALONE)
        return None
    _log.info("ompplace: %s", describe(plan, parallel.local_world_size))
    for message in plan.warnings:
        _log.warning("ompplace: %s", message)
    servers = parallel._api_process_count
    if 0 < len(plan.reserved) < servers:
        _log.warning(
            "ompplace: %d API servers share %s; give them more with `ompplace run --reserve %d`",
            *(servers, counted(len(plan.reserved), "reserved CPU"), servers),
        )
    return plan


def _memory_that_vllm_sees(node: int) -> int:
    return int(getattr(import_module(NODE_MEMORY[0]), NODE_MEMORY[1])(node).total_memory)


def _fit_memory(config: Any, plan: Plan, pool: CpuSet, topology: Topology) -> None:
    passed, root = Passed.read(os.environ), Folder("/")
    sharing = Sharing(
        own_cpus=pool if passed.has_neighbours else None,
        servers=passed.commands,
        cpuset=read_cpuset(root, topology.online),
        limit=read_memory_limit(root),
    )
    if fraction := fitting_fraction(config, plan, topology, sharing, _memory_that_vllm_sees):
        config.cache_config.gpu_memory_utilization = fraction
        _log.info(
            "ompplace: the memory is shared, so each worker gets --gpu-memory-utilization %.3f; "
            "--kv-cache-memory-bytes sets the cache's size instead",
            fraction,
        )


def _make_way(plan: Plan, pool: CpuSet, topology: Topology) -> None:
    """Move this process, which only serves or schedules, out of the teams' way."""
    if plan[0].bind == "none":
        return
    # Under a quota the CPUs are shared with strangers, who would all choose the same core.
    is_shared = plan[0].bind == "worker" and with_grant(topology, os.environ).quota is not None
    if not plan.reserved or is_shared:
        MovedThreads().move(pool)
        return
    MovedThreads().move(plan.reserved)
    cores = len(topology._cores_in(plan.reserved))
    for _ in limit_loaded_pools(plan[0]._replace(cpus=plan.reserved, threads=cores, bind="none")):
        pass  # Its pools were sized for the whole mask. Nothing here starts a team from another thread.


class _PluggedManager(EngineManager):
    _log = _log

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        if not self.plan or not self._manager:
            return
        if protocol.VLLM_SERVER not in os.environ:  # No other process has started this engine.
            _fit_memory(config, self._whole, self._server.pool, self._manager.topology)
        # vLLM's worker binds to one of the nodes that these name, and for engines they count past the nodes.
        parallel, nodes = config.parallel_config, first_nodes(self.plan)
        if getattr(parallel, "assigned_physical_gpu_ids", None):
            parallel.assigned_physical_gpu_ids = nodes
        if os.environ.get(protocol.VLLM_NODES):
            self._manager.variables[protocol.VLLM_NODES] = ",".join(map(str, nodes))
        self._manager.variables[protocol.VLLM_SERVER] = self._server.to_text()

    @contextmanager
    def configure_omp_envs(self, rank: int, local_rank: int) -> Iterator[None]:
        if not self.plan or not self._manager:
            yield
            return
        is_engines_own_process = protocol.VLLM_SERVER in os.environ
        with super().configure_omp_envs(rank, local_rank):
            yield
        if is_engines_own_process and local_rank == len(self.plan) - 1:
            _make_way(self.plan, self._server.pool, self._manager.topology)


def _replace_manager() -> None:
    for module in filter(None, [import_module(MANAGER_MODULE), sys.modules.get(EXECUTOR_MODULE)]):
        setattr(module, MANAGER, _PluggedManager)


def _keep_memory_policy() -> None:
    """vLLM's worker binds its memory to its first CPU's node. That stands unless the plan says otherwise."""
    try:
        mode, nodes = get_memory_policy()
    except OSError:
        return
    if len(nodes) < 2 and Passed.read(os.environ).options.memory == "auto":
        return
    worker = getattr(import_module(WORKER[0]), WORKER[1])
    start = worker.__init__

    @functools.wraps(start)
    def start_with_planned_policy(*args: Any, **keywords: Any) -> None:
        start(*args, **keywords)
        set_memory_policy(mode, nodes)

    worker.__init__ = start_with_planned_policy
