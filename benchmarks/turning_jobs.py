"""Two libraries take turns, by their public calls: turning_jobs.py FIRST SECOND, in the order of import.

For each size on its input, it prints the steps a second.
"""

import importlib
import itertools
import sys
import time
from collections.abc import Callable
from functools import cache

import numpy as np

ROWS = {"small": 2_000, "large": 100_000}
FEATURES = 16
Step = Callable[[], object]


def _training_set() -> tuple[np.ndarray, np.ndarray]:
    points = np.random.default_rng(0).random((2000, FEATURES), dtype=np.float32)
    return points, points.sum(axis=1)


def sklearn(batch: np.ndarray) -> Step:
    from sklearn.cluster import KMeans

    clusters = KMeans(16, n_init=1, random_state=0).fit(_training_set()[0])
    return lambda: clusters.predict(batch)


def torch(batch: np.ndarray) -> Step:
    import torch

    torch.set_grad_enabled(False)
    network = torch.nn.Sequential(torch.nn.Linear(FEATURES, 128), torch.nn.ReLU(), torch.nn.Linear(128, 16))
    return lambda: network(torch.from_numpy(batch))


def xgboost(batch: np.ndarray) -> Step:
    import xgboost

    trees = xgboost.train({"max_depth": 4}, xgboost.DMatrix(*_training_set()), 10)
    return lambda: trees.inplace_predict(batch)


def lightgbm(batch: np.ndarray) -> Step:
    import lightgbm

    trees = lightgbm.train({"num_leaves": 15, "verbose": -1}, lightgbm.Dataset(*_training_set()), 10)
    return lambda: trees.predict(batch)


def faiss(batch: np.ndarray) -> Step:
    import faiss

    index = faiss.IndexFlatL2(FEATURES)
    index.add(batch)
    return lambda: index.search(batch[:8], 4)


@cache
def steps_for(size: str) -> list[Step]:
    batch = np.random.default_rng(1).random((ROWS[size], FEATURES), dtype=np.float32)
    return [globals()[name](batch) for name in sys.argv[1:]]


def rate(steps: list[Step], seconds: float) -> float:
    begun = time.perf_counter()
    for turns in itertools.count(1):
        for step in steps:
            step()
        if (elapsed := time.perf_counter() - begun) >= seconds:
            return turns / elapsed


if __name__ == "__main__":
    for name in sys.argv[1:]:
        importlib.import_module({"sklearn": "sklearn.cluster"}.get(name, name))  # which loads its libgomp
    print(flush=True)
    for line in sys.stdin:
        rate(steps_for(line.strip()), 0.05)
        print(rate(steps_for(line.strip()), 0.15), flush=True)
