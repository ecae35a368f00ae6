"""With each library, the parent computes and then a forked pool does. Prints whether the results agree."""

import multiprocessing

import lightgbm
import numpy
import torch
import xgboost
from sklearn.cluster import KMeans
from sklearn.ensemble import HistGradientBoostingRegressor

x = numpy.random.default_rng(0).integers(0, 9, (2000, 20)).astype("f8")
y = x[:, 0] * x[:, 1]
JOBS = {
    "torch": lambda: torch.from_numpy(x @ x.T / 1000).exp() @ torch.from_numpy(x),
    "KMeans": lambda: KMeans(3, n_init=1, random_state=0).fit(x).inertia_,
    "boosting": lambda: HistGradientBoostingRegressor(max_iter=3).fit(x, y).predict(x),
    "LightGBM": lambda: lightgbm.LGBMRegressor(n_estimators=3, verbose=-1).fit(x, y).predict(x),
    "XGBoost": lambda: xgboost.XGBRegressor(n_estimators=3).fit(x, y).predict(x),
}


def compute(name):
    return float(numpy.asarray(JOBS[name]()).sum())


for name in JOBS:
    expected = compute(name)
    for workers in (1, 2):
        with multiprocessing.get_context("fork").Pool(workers) as pool:
            results = pool.map_async(compute, [name] * workers).get(60)
        print(name, numpy.allclose(results, expected, rtol=1e-6))
