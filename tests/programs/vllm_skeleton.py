"""Runs vLLM's own code for plugins, engine starts, binding and worker memory, without a model or torch.

vLLM's source is on the path. The modules in REAL are imported from it, and all else is an empty stand-in.
Each process of the tree prints where it is, as a line of JSON.
"""

import argparse
import ctypes
import enum
import importlib.abc
import importlib.machinery
import importlib.util
import logging
import multiprocessing
import os
import re
import sys
from types import SimpleNamespace

from family import memory_policy, say, team

SOURCE = os.environ["TEST_VLLM_SOURCE"]
REAL = {
    *("vllm.envs", "vllm.plugins", "vllm.utils.ompmultiprocessing", "vllm.utils.cpu_resource_utils"),
    *("vllm.v1.engine.utils", "vllm.v1.executor.multiproc_executor", "vllm.v1.worker.cpu_worker"),
}
SPAWN = multiprocessing.get_context("spawn")
SET_MEMPOLICY = {"x86_64": 238, "aarch64": 237}[os.uname().machine]


class Lenient(type):
    def __getattr__(cls, name):
        return stand_in(name)


class Anything(metaclass=Lenient):
    def __init__(self, *arguments, **keywords):
        pass

    def __getattr__(self, name):
        return stand_in(name)

    def __call__(self, *arguments, **keywords):
        return Anything()

    def __class_getitem__(cls, item):
        return cls

    def __enter__(self):
        pass

    def __exit__(self, *exception):
        pass


def stand_in(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return Lenient(name, (Anything,), {})


def bind_memory(nodes):
    mask = ctypes.c_ulong(1 << nodes[0])
    ctypes.CDLL(None).syscall(SET_MEMPOLICY, 2, ctypes.byref(mask), 65)


def node_of_device(number):
    named = os.environ.get("CPU_VISIBLE_MEMORY_NODES")
    return int(named.split(",")[number]) if named else number


Architecture = enum.Enum("Architecture", "X86 ARM POWERPC S390X RISCV")
PLATFORM = SimpleNamespace(
    is_cpu=lambda: os.environ.get("VLLM_TARGET_DEVICE") == "cpu",
    is_cuda_alike=bool,
    is_xpu=bool,
    get_cpu_architecture=lambda: Architecture.X86,
    device_control_env_var="CPU_VISIBLE_MEMORY_NODES",
    device_id_to_physical_device_id=node_of_device,
)
FILLED = {
    "regex": vars(re),
    "torch": {"ops": SimpleNamespace(_C=SimpleNamespace(init_cpu_memory_env=bind_memory))},
    "vllm.logger": {"init_logger": logging.getLogger},
    "vllm.platforms": {"current_platform": PLATFORM, "CpuArchEnum": Architecture},
    "vllm.utils.system_utils": {"get_mp_context": lambda: SPAWN},
    "vllm.v1.engine.core": {"EngineCoreProc": SimpleNamespace()},
}


class Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        stem = f"{SOURCE}/{name.replace('.', '/')}"
        if name == os.environ.get("TEST_MISSING"):
            raise ModuleNotFoundError(name)
        if name in REAL:
            file = f"{stem}/__init__.py" if os.path.isdir(stem) else f"{stem}.py"
            return importlib.util.spec_from_file_location(name, file)
        if name.partition(".")[0] in ("vllm", "torch", "regex", "psutil", "zmq", "msgspec", "cloudpickle"):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module):
        def attribute(name):
            whole = f"{module.__name__}.{name}"
            return importlib.import_module(whole) if whole in REAL else stand_in(name)

        vars(module).update(FILLED.get(module.__name__, {}), __getattr__=attribute)


sys.meta_path.insert(0, Importer())
logging.basicConfig(level=logging.INFO, format="%(levelname)s %(message)s")


def load_plugins():
    importlib.import_module("vllm.plugins").load_general_plugins()


def report(kind, **more):
    masks = {tuple(sorted(os.sched_getaffinity(int(thread)))) for thread in os.listdir("/proc/self/task")}
    say({"kind": kind, "masks": sorted(masks), "count": os.environ.get("OMP_NUM_THREADS"), **more})


def worker(config, engine_rank, rank):
    load_plugins()
    from vllm.v1.worker.cpu_worker import CPUWorker

    memory = CPUWorker(config, rank, rank, "").requested_cpu_memory
    preloads = [os.path.basename(path) for path in os.environ.get("LD_PRELOAD", "").split(":")]
    facts = {"team": team(), "policy": memory_policy(), "preloads": preloads, "memory": memory}
    report("worker", rank=[engine_rank, rank], **facts)


def engine(vllm_config, local_dp_rank, **unused):
    from vllm.v1.executor import multiproc_executor

    load_plugins()
    parallel = vllm_config.parallel_config
    parallel.data_parallel_rank_local = local_dp_rank
    parallel.data_parallel_size = parallel.data_parallel_size_local = 1  # as for any model without experts
    manager, workers = multiproc_executor.OMPProcessManager(vllm_config), []
    for rank in range(parallel.local_world_size):
        with manager.configure_omp_envs(rank=rank, local_rank=rank):
            workers.append(SPAWN.Process(target=worker, args=(vllm_config, local_dp_rank, rank)))
            workers[-1].start()
    report("engine")
    sys.exit(failures(workers))


def failures(processes):
    for process in processes:
        process.join()
    return sum(process.exitcode != 0 for process in processes)


class Cache(SimpleNamespace):
    @property
    def resolved_gpu_memory_utilization(self):
        return self.gpu_memory_utilization or 0.92


def main(offline_rank=None):
    parser = argparse.ArgumentParser()
    for flag in ("-tp", "-dp", "--api-server-count"):
        parser.add_argument(flag, type=int, default=1)
    parser.add_argument("--distributed-executor-backend", default="mp")
    parser.add_argument("--gpu-memory-utilization", type=float)
    parser.add_argument("--kv-cache-memory-bytes", type=int, default=None)
    arguments = parser.parse_known_args()[0]
    load_plugins()
    preload = os.environ.get("LD_PRELOAD", "")
    if PLATFORM.is_cpu() and not re.search("libomp|libgomp|libiomp", preload):
        os.environ["LD_PRELOAD"] = f"{preload}:{os.environ['TEST_TORCHS_RUNTIME']}".lstrip(":")
    parallel = SimpleNamespace(
        **dict.fromkeys(["world_size", "local_world_size"], arguments.tp),
        **dict.fromkeys(["data_parallel_size", "data_parallel_size_local"], arguments.dp),
        **dict.fromkeys(["assigned_physical_gpu_ids", "data_parallel_rank_local", "use_ray"]),
        distributed_executor_backend=arguments.distributed_executor_backend,
        data_parallel_master_ip=os.environ.get("VLLM_DP_MASTER_IP", "127.0.0.1"),
        _api_process_count=arguments.api_server_count,
    )
    cache = Cache(**vars(arguments))
    config = SimpleNamespace(
        parallel_config=parallel, cache_config=cache, kv_transfer_config=None, shutdown_timeout=0
    )
    FILLED["vllm.v1.engine.core"]["EngineCoreProc"].run_engine_core = engine
    from vllm.v1.engine.utils import CoreEngineProcManager

    engines = []
    count, first = (arguments.dp, 0) if offline_rank is None else (1, offline_rank)
    if PLATFORM.is_cpu():
        starter = CoreEngineProcManager(count, first, first, config, True, "", Anything, False)
        engines = starter.processes
    report("front", policy=memory_policy())
    sys.exit(failures(engines))


def offline(rank):
    os.environ["VLLM_DP_RANK_LOCAL"] = str(rank)
    main(rank)


def start_offline(count):
    """As vLLM's example for data parallelism does on each host."""
    scripts = [SPAWN.Process(target=offline, args=(rank,)) for rank in range(count)]
    for script in scripts:
        script.start()
    sys.exit(failures(scripts))
