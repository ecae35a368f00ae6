import json
import sys
from importlib.util import find_spec

import pytest
from support.running import CORES, free_cores, need_cores, run

import ompplace.ray
from ompplace import PlanError, parse_mask

CLUSTER = """
import json, os, ray, ompplace.ray
ray.init(num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1", object_store_memory=100 << 20)

@ray.remote
class Model:
    def where(self):
        loaded = open("/proc/self/maps").read()
        return sorted(os.sched_getaffinity(0)), os.environ["OMP_NUM_THREADS"], "ompplace-worker" in loaded

def start():
    return Model.options(**ompplace.ray.options(cores=1)).remote()

actors = [start(), start()]
places = ray.get([actor.where.remote() for actor in actors], timeout=120)
ray.kill(actors[0])
places.append(ray.get(start().where.remote(), timeout=120))
ray.shutdown()
print(json.dumps(places))
"""


def test_mistakes_show_in_the_driver():
    with pytest.raises(PlanError, match="bind='cores'"):
        ompplace.ray.options(2, bind="cores")
    with pytest.raises(TypeError, match="workers"):
        ompplace.ray.options(2, workers=2)


@pytest.mark.skipif(not find_spec("ray"), reason="needs ray")
@pytest.mark.slow
def test_actors_on_a_local_cluster():
    free_cores(2)
    need_cores(2)
    env = {
        "RAY_USAGE_STATS_ENABLED": 0,
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0,
    }  # the second keeps it on loopback
    first, second, successor = json.loads(run(sys.executable, "-c", CLUSTER, env=env).stdout.splitlines()[-1])
    assert first[1:] == second[1:] == ["1", True]
    cores = [
        [core for core in CORES if core & parse_mask(str(place[0]))] for place in (first, second, successor)
    ]
    assert all(len(own) == 1 for own in cores) and cores[0] != cores[1] != cores[2]


@pytest.mark.parametrize("key", ["pip", "uv", "conda"])
def test_the_actors_own_environment_chooses_the_python(key):
    assert ompplace.ray.options(1, runtime_env={key: ["six"]})["runtime_env"]["py_executable"].endswith(
        " -- python"
    )


IN_A_VENV = """
import ray, ompplace.ray
wanted = {"pip": {"packages": ["pip"], "pip_install_options": ["--no-index"]}}
ray.init(num_cpus=1, include_dashboard=False, _node_ip_address="127.0.0.1", object_store_memory=100 << 20,
         runtime_env=wanted)

@ray.remote
class Model:
    def where(self):
        import os, sys
        return sys.prefix, os.environ["OMPPLACE_RANK"]

print(*ray.get(Model.options(**ompplace.ray.options(1)).remote().where.remote()))
"""


@pytest.mark.skipif(not (find_spec("ray") and find_spec("virtualenv")), reason="needs ray and virtualenv")
@pytest.mark.slow
def test_an_actor_runs_its_environments_python():
    free_cores(1)
    env = {"RAY_USAGE_STATS_ENABLED": 0, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0}
    prefix, rank = run(sys.executable, "-c", IN_A_VENV, env=env).stdout.splitlines()[-1].split()
    assert "runtime_resources/pip" in prefix and rank == "0"
