"""Prints the thread count of each pool in this process, once the named modules are imported."""

import importlib
import os
import sys


def counts(*modules):
    for name in modules:
        importlib.import_module(name)
    import threadpoolctl

    # A preload changes which copies of OpenMP are loaded, and all but one are then unused.
    pools = [each for each in threadpoolctl.threadpool_info() if each["user_api"] == "blas"]
    found = {"blas": sorted(each["num_threads"] for each in pools)}
    if "torch" in sys.modules:
        found["torch"] = sys.modules["torch"].get_num_threads()
    if "sklearn" in sys.modules:
        from sklearn.utils._openmp_helpers import _openmp_effective_n_threads

        found["sklearn"] = _openmp_effective_n_threads()
    found["variables"] = {
        name: os.environ[name] for name in sorted(os.environ) if name.endswith("NUM_THREADS")
    }
    return found


if __name__ == "__main__":
    os.write(1, f"{counts(*sys.argv[1:])}\n".encode())
