"""Real libraries in the ways for which `check` has to find the right cause."""

import os
import sys
import threading
import time

import numpy


def say_ready():
    os.write(1, b"ready\n")


def boost(*unused):
    from sklearn.ensemble import HistGradientBoostingRegressor

    rows = numpy.random.default_rng(0).random((20000, 20))
    HistGradientBoostingRegressor(max_iter=300, early_stopping=False).fit(rows, rows.sum(axis=1))
    return 0


def requests():
    import torch

    def serve():
        square = torch.ones(600, 600)
        while True:
            square @ square

    for _ in range(8):
        threading.Thread(target=serve).start()
    say_ready()


def joblib_threads():
    import joblib
    import sklearn.ensemble  # noqa: F401

    threading.Timer(0.5, say_ready).start()
    joblib.Parallel(n_jobs=2, backend="threading")(joblib.delayed(boost)() for _ in range(10000))


def idle_blas():
    square = numpy.ones((200, 200))
    say_ready()
    while True:
        square @ square
        time.sleep(0.05)


def own_mask():
    import sklearn.ensemble  # noqa: F401
    import torch

    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    torch.set_num_threads(2)
    square = torch.ones(600, 600)
    square @ square
    say_ready()
    while True:
        square @ square


globals()[sys.argv[1]]()
