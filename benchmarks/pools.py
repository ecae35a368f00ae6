"""A worker of the `children` suite: reads a pool's name, runs a job in it, and prints the seconds."""

import multiprocessing
import os
import sys
import time

import numpy
import torch
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.model_selection import cross_val_score

WORKERS = int(sys.argv[1])
FORK = multiprocessing.get_context("fork")
x = numpy.random.default_rng(0).integers(0, 200, (20_000, 20)).astype("f8")
y = x[:, 0] * x[:, 1] + x[:, 2]
model = HistGradientBoostingRegressor(max_iter=10, early_stopping=False)


def small_operations(_: int) -> None:
    small = torch.rand(100_000)
    for _ in range(2000):
        small.mul_(1.0)


def products(_: int) -> None:
    square = torch.rand(256, 256)
    for _ in range(200):
        square @ square


def boosting(_: int) -> None:
    model.fit(x, y)


def in_a_pool(job: object, workers: int = WORKERS) -> None:
    with FORK.Pool(workers) as pool:
        pool.map(job, range(workers), 1)


def started_at_once() -> None:
    forks = [FORK.Process(target=small_operations, args=(0,)) for _ in range(WORKERS)]
    for fork in forks:
        fork.start()
    for fork in forks:
        fork.join()


POOLS = {
    "fork pool, small ops": lambda: in_a_pool(small_operations),
    "fork pool, matmul": lambda: in_a_pool(products),
    "fork pool, boosting": lambda: in_a_pool(boosting),
    "forks that start at once": started_at_once,
    "a lone fork, matmul": lambda: in_a_pool(products, 1),
    "joblib pool": lambda: cross_val_score(model, x, y, cv=WORKERS, n_jobs=WORKERS),
}

os.write(1, "|".join(POOLS).encode() + b"\n")
for line in sys.stdin:
    begun = time.perf_counter()
    POOLS[line.strip()]()
    print(time.perf_counter() - begun, flush=True)
