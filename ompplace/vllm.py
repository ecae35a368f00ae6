"""A replacement for vLLM's `OMPProcessManager`. It does not need vLLM installed."""

from ompplace._vllm.engine import EngineManager

__all__ = ["OMPProcessManager"]


class OMPProcessManager(EngineManager):
    """Reads vLLM's configuration and variables, and places each worker started in `configure_omp_envs`.

    Args:
        config: The VllmConfig.
        topology: A Topology, or a folder or archive to read one from. By default this machine.

    Attributes:
        cpu_lists: Each local rank's CPUs.
        reserved_cpu_list: One CPU of each reserved core.
        plan: The Plan. It is None, and the lists are empty, under `nobind` and on a platform other than CPU.

    Raises:
        PlanError: vLLM's variables are wrong, or cannot be met on this machine.

    For example:

        with OMPProcessManager(vllm_config).configure_omp_envs(rank, local_rank):
            worker.start()
    """
