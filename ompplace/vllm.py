"""A replacement for vLLM's `OMPProcessManager`. It does not need vLLM installed."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ompplace._launch.engines import Deployment, engine_job, vllm_binds
from ompplace._launch.shared_environ import original_environment
from ompplace._manager import Manager
from ompplace._options import parse_options
from ompplace._plan import Plan
from ompplace._topology import Topology

__all__ = ["OMPProcessManager"]

_log = logging.getLogger(__name__)


def _platform_is_cpu() -> bool:
    try:
        from vllm.platforms import current_platform
    except ImportError:
        return True
    return bool(current_platform.is_cpu())


class OMPProcessManager:
    """Reads vLLM's configuration and variables, and places each worker started in `configure_omp_envs`.

    `cpu_lists` has each local rank's CPUs, and `reserved_cpu_list` one CPU of each reserved core. They
    are empty, and `plan` is None, under `nobind` and on a platform other than CPU.
    """

    def __init__(self, config: Any, topology: Topology | str | os.PathLike[str] | None = None) -> None:
        self.cpu_lists: list[list[int]] = []
        self.reserved_cpu_list: list[int] = []
        self.plan: Plan | None = None
        self._manager: Manager | None = None
        environ = original_environment()
        if not _platform_is_cpu() or not vllm_binds(environ):
            return
        parallel = config.parallel_config
        nodes = getattr(parallel, "assigned_physical_gpu_ids", None)
        deployment = Deployment(
            engine_rank=getattr(parallel, "data_parallel_rank_local", None),
            engines=getattr(parallel, "_api_process_count", None) or 1,
            nodes=tuple(map(int, nodes)) if nodes else None,
            transfers_kv=bool(getattr(config, "kv_transfer_config", None)),
        )
        machine = topology if isinstance(topology, Topology) else Topology.read(topology)
        options = parse_options({"workers": parallel.local_world_size})
        job = engine_job("vllm", machine, options, environ, deployment)
        self._manager = Manager(job)
        self.plan = plan = job.plan
        self.cpu_lists = [list(placement.team) for placement in plan]
        self.reserved_cpu_list = sorted(
            min(core & plan.reserved) for core in machine.cores if core & plan.reserved
        )
        for message in plan.warnings:
            _log.warning(message)
        lists = "|".join(str(placement.cpus) for placement in plan)
        _log.info("the local ranks run on CPUs %s; reserved: %s", lists, plan.reserved or "none")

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
