"""Holds what the plugin and the skeleton assume to the source of vLLM's newest release."""

import ast
import re
from pathlib import Path

import pytest

import ompplace
from ompplace._engines import vllm_command
from ompplace._engines.commands import COMMANDS, VLLM
from ompplace._vllm import plugin


@pytest.fixture
def code(source):
    """The text of a module, or of a class or function in it."""

    def code(module, *names):
        tree = ast.parse((source / f"{module.replace('.', '/')}.py").read_text())
        for name in names:
            [tree] = [node for node in tree.body if getattr(node, "name", None) == name]
        return ast.unparse(tree)

    return code


def test_the_executor_starts_each_worker_inside_the_manager(code):
    assert f"from {plugin.MANAGER_MODULE} import {plugin.MANAGER}" in code(plugin.EXECUTOR_MODULE)
    start = code(plugin.EXECUTOR_MODULE, "MultiprocExecutor", "_init_executor")
    [name] = re.findall(rf"(\w+) = {plugin.MANAGER}\(self.vllm_config\)", start)
    assert set(re.findall(rf"{name}\.(\w+)", start)) == {"configure_omp_envs"}
    inside = r"configure_omp_envs\(rank=\w+, local_rank=local_rank\):\s+return WorkerProc.make_worker_process"
    assert re.search(inside, start)
    # Ours moves the engine after the last rank, and changes os.environ for one at a time.
    assert "for local_rank in range(self.local_world_size)" in start
    concurrently = code(plugin.EXECUTOR_MODULE, "MultiprocExecutor", "_can_start_workers_concurrently")
    assert "not current_platform.is_cpu()" in concurrently


def test_nothing_else_uses_the_manager(source):
    users = {
        path.name for path in source.glob("vllm/**/*.py") if plugin.MANAGER.encode() in path.read_bytes()
    }
    assert users == {"ompmultiprocessing.py", "multiproc_executor.py"}


@pytest.mark.parametrize(
    ("where", "later"),
    [
        (("vllm.v1.engine.core", "EngineCore", "__init__"), "executor_class(vllm_config"),
        (("vllm.v1.worker.worker_base", "WorkerWrapperBase", "init_worker"), "worker_class(**kwargs)"),
        (("vllm.engine.arg_utils", "EngineArgs", "__post_init__"), ""),
    ],
)
def test_plugins_are_loaded_in_time(code, where, later):
    _, found, after = code(*where).partition("load_general_plugins()")
    assert found and later in after


def test_each_field_that_is_read_exists(code):
    ours = "".join(path.read_text() for path in Path(ompplace.__file__).parent.glob("_[ve]*/*.py"))
    fields = set(re.findall(r"""\bparallel(?:_config)?(?:\.|, ")(\w+)""", ours))
    assert len(fields) >= 7
    parallel = code("vllm.config.parallel", "ParallelConfig")
    assert [name for name in fields if not re.search(rf"^    (def )?{name}[:(]", parallel, re.M)] == []
    cache = code("vllm.config.cache", "CacheConfig")
    assert "\n    kv_cache_memory_bytes:" in cache and "\n    gpu_memory_utilization:" in cache
    assert re.search(r"DEFAULT_GPU_MEMORY_UTILIZATION\b.* = 0.92\n", cache)
    assert "\n    kv_transfer_config:" in code("vllm.config.vllm", "VllmConfig")
    assert "data_parallel_rank_local = local_dp_rank" in code("vllm.v1.engine.core", "EngineCoreProc")


def test_the_platform_spawns_and_preloads_as_the_skeleton_does(code):
    update = code("vllm.platforms.cpu", "CpuPlatform", "check_and_update_config")
    assert "os.environ['VLLM_WORKER_MULTIPROC_METHOD'] = 'spawn'" in update
    assert "distributed_executor_backend = 'mp'" in update
    assert re.findall(r"'(lib\w*omp)' in ld_preload_str", update) == ["libomp", "libgomp", "libiomp"]
    assert "'torch.libs'" in update and "torch_pkg, 'lib'" in update


def test_the_commands_and_flags_are_vllms(source, code):
    arguments = code("vllm.engine.arg_utils")
    for short, long in vllm_command._SHORT.items():
        assert f"'{long}', '{short}'" in arguments
    for module in COMMANDS[VLLM][1:]:
        assert "__main__" in code(module)
