"""scikit-learn and LightGBM take turns. Each has its own OpenMP runtime, whose idle threads slow the other.

python examples/two_libraries.py
python -m ompplace run -- python examples/two_libraries.py
"""

import time

import lightgbm
import numpy as np
from sklearn.cluster import KMeans

rows = np.random.default_rng(0).random((2000, 16))
clusters = KMeans(16, n_init=1, random_state=0).fit(rows)
trees = lightgbm.train({"num_leaves": 15, "verbose": -1}, lightgbm.Dataset(rows, rows.sum(axis=1)), 10)

steps, begun = 0, time.perf_counter()
while (elapsed := time.perf_counter() - begun) < 2:
    result = clusters.predict(rows).sum() + trees.predict(rows).sum()
    steps += 1
print(f"{steps / elapsed:,.0f} steps a second, with the result {result:.1f}")
