"""Starts the workers of one engine in their places."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ompplace import _protocol as protocol
from ompplace._cpuset import CpuSet
from ompplace._engines.plans import VLLM_TUNING, vllm_binds
from ompplace._engines.vllm_server import Server, guessed_server
from ompplace._launch.environment import Changes, users_variables
from ompplace._launch.job import job_with_plan
from ompplace._launch.shared_environ import original_environment
from ompplace._manager import Manager
from ompplace._plan import Placement, Plan
from ompplace._text import brief
from ompplace._topology import Topology


def platform_is_cpu() -> bool:
    try:
        from vllm.platforms import current_platform
    except ImportError:
        return True
    return bool(current_platform.is_cpu())


def describe(plan: Plan, size: int) -> str:
    """`size` is the number of ranks of an engine."""

    def rank(placement: Placement) -> str:
        engine, local = divmod(placement.rank, size)
        name = f"engine {engine} rank {local}" if len(plan) > size else f"rank {local}"
        return f"{name} on CPUs {brief(placement.cpus, 200)} (team of {placement.threads})"

    return f"{'; '.join(map(rank, plan))}; reserved: {brief(plan.reserved, 200) or 'none'}"


class _Workers(Manager):
    variables: dict[str, str]

    def _prepare(
        self,
        rank: int,
        command: Sequence[str] | None,
        base: dict[str, str],
        cwd: str = "",
        as_variables: bool = False,
    ) -> tuple[Placement, Changes]:
        """vLLM preloads torch's libgomp if it finds no runtime, and its tcmalloc. Neither is the user's."""
        users = protocol.preloads_in(base, protocol.VLLM_USERS_PRELOAD)
        replaceable = protocol.preloads_in(base, protocol.PRELOAD) + [
            path
            for path in protocol.preloads_in(base)
            if protocol.family_of(path) == protocol.GNU
            and os.path.dirname(path).endswith(("/torch/lib", "/torch.libs"))
            and path not in users
        ]
        if self.plan[0].bind == "none":
            replaceable = []
        if self._job.options.allocator:
            replaceable += [p for p in protocol.preloads_in(base) if "/vllm/libs/" in p and p not in users]
        if replaceable:
            base = {**base, protocol.PRELOAD: ":".join(replaceable)}
        placement, changes = super()._prepare(rank, command, base, cwd, as_variables)
        # Otherwise the worker's title overwrites its variables, where `check` and `fix` read the plan.
        keeps_variables = {"SPT_NOENV": base.get("SPT_NOENV", protocol.ON)}
        return placement, changes | keeps_variables | self.variables


class EngineManager:
    """Has the attributes and methods that vLLM expects of its own manager."""

    _log = logging.getLogger("ompplace.vllm")

    def __init__(self, config: Any, topology: Topology | str | os.PathLike[str] | None = None) -> None:
        self.cpu_lists: list[list[int]] = []
        self.reserved_cpu_list: list[int] = []
        self.plan: Plan | None = None
        self._manager: _Workers | None = None
        environ = original_environment()
        if not platform_is_cpu() or not vllm_binds(users_variables(environ)):
            return
        machine = topology if isinstance(topology, Topology) else Topology.read(topology)
        told = environ.get(protocol.VLLM_SERVER)
        self._server = Server.from_text(told) if told else guessed_server(config, machine, environ)
        options, self._whole = self._server.plan(machine, environ)
        size = config.parallel_config.local_world_size
        place = (getattr(config.parallel_config, "data_parallel_rank_local", None) or 0) + self._server.shift
        self.plan = plan = _part(self._whole, place * size, size, machine)
        # vLLM's own manager overrides the user's counts too.
        job = job_with_plan(machine, options, plan)._replace(kmp_defaults=VLLM_TUNING, forces_counts=True)
        self._manager = _Workers(job, lambda message: self._log.warning("ompplace: %s", message))
        self._manager.variables = {}
        self.cpu_lists = [list(placement.team) for placement in plan]
        self.reserved_cpu_list = sorted(
            min(core & plan.reserved) for core in machine.cores if core & plan.reserved
        )
        if not told:  # Otherwise the process that started the engines has said it.
            for message in plan.warnings:
                self._log.warning("ompplace: %s", message)
            self._log.info("ompplace: %s", describe(plan, size))

    @contextmanager
    def configure_omp_envs(self, rank: int, local_rank: int) -> Iterator[None]:
        """A process spawned inside is that local rank's worker. All is restored afterwards."""
        if self._manager is None:
            yield
            return
        with self._manager.apply(local_rank):
            yield

    def move_to_reserved(self) -> list[int]:
        """Move this process, the scheduler, onto the reserved cores if there are any. Returns their CPUs."""
        return list(self._manager.move_to_reserved()) if self._manager and self.reserved_cpu_list else []


def _part(plan: Plan, start: int, size: int, topology: Topology) -> Plan:
    """One engine's ranks, with the reserved cores on their nodes."""
    if len(plan) == size:
        return plan
    own = tuple(each._replace(rank=rank) for rank, each in enumerate(plan[start : start + size]))
    cpus = CpuSet().union(*(each.share for each in own))
    near = CpuSet().union(*(node.cpus for node in topology.nodes if node.cpus & cpus))
    return plan._replace(placements=own, workers=size, reserved=plan.reserved & near or plan.reserved)
