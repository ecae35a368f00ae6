"""A replacement for vLLM's `OMPProcessManager`. It does not need vLLM installed."""

from ompplace._vllm.engine import EngineManager

__all__ = ["OMPProcessManager"]


class OMPProcessManager(EngineManager):
    """Reads vLLM's configuration and variables, and places each worker started in `configure_omp_envs`.

    `cpu_lists` has each local rank's CPUs, and `reserved_cpu_list` one CPU of each reserved core. They
    are empty, and `plan` is None, under `nobind` and on a platform other than CPU.
    """
