"""Prints real libraries' results and thread counts as JSON. The first argument is imported first."""

import importlib
import json
import os
import sys
import threading

importlib.import_module(sys.argv[1])


def masks_of_helpers():
    import torch

    masks = []
    thread = threading.Thread(target=lambda: masks.append(sorted(os.sched_getaffinity(0))))
    thread.start()
    thread.join()
    loader = torch.utils.data.DataLoader(
        [0], num_workers=1, collate_fn=lambda _: sorted(os.sched_getaffinity(0))
    )
    return [*masks, *loader]


def counts():
    import torch
    from sklearn.utils._openmp_helpers import _openmp_effective_n_threads
    from threadpoolctl import threadpool_info

    blas = [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]
    return {"torch": torch.get_num_threads(), "sklearn": _openmp_effective_n_threads(), "blas": blas}


def results():
    import lightgbm
    import numpy
    import torch
    import xgboost
    from sklearn.cluster import KMeans
    from sklearn.ensemble import HistGradientBoostingRegressor

    x = numpy.random.default_rng(0).integers(0, 9, (3000, 20)).astype("f8")
    y, tensor = x[:, 0] * x[:, 1], torch.from_numpy(x)
    models = [
        HistGradientBoostingRegressor(max_iter=5, random_state=0),
        xgboost.XGBRegressor(n_estimators=5),
        lightgbm.LGBMRegressor(n_estimators=5, verbose=-1),
    ]
    compiled = torch.compile(lambda t: (t * t + 1).sum(0))
    values = [model.fit(x, y).predict(x) for model in models]
    values += [
        KMeans(3, n_init=1, random_state=0).fit(x).inertia_,
        x @ x.T,
        tensor @ tensor.T,
        compiled(tensor),
    ]
    return [float(numpy.asarray(value).sum()) for value in values]


report = {"counts": counts(), "helpers": masks_of_helpers()}
if "results" in sys.argv:
    report["results"] = results()
print(json.dumps(report))
