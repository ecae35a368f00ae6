"""The work of the `parents` suite: a model for gunicorn to serve, and as a script a job with a pool."""

import functools
import multiprocessing
import sys
import time

import numpy
import torch
from sklearn.ensemble import HistGradientBoostingRegressor


@functools.cache  # in each worker, since without ompplace a fork hangs once its parent has computed
def network() -> torch.nn.Module:
    layer = torch.nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    return torch.nn.TransformerEncoder(layer, 4).eval()


def infer(_: object = None) -> float:
    model = network()
    with torch.inference_mode():
        return float(model(torch.ones(1, 128, 256)).sum())


def boost(_: object = None) -> None:
    x = numpy.random.default_rng(0).integers(0, 200, (20_000, 20)).astype("f8")
    HistGradientBoostingRegressor(max_iter=10, early_stopping=False).fit(x, x[:, 0] * x[:, 1] + x[:, 2])


def app(environ: dict[str, str], start_response: object) -> list[bytes]:
    start_response("200 OK", [])
    return [str(infer()).encode()]


JOBS = {"transformer": (infer, 10), "boosting": (boost, 2)}  # with the tasks for each worker

if __name__ == "__main__":
    method, workers = sys.argv[1], int(sys.argv[2])
    with multiprocessing.get_context(method).Pool(workers) as pool:
        for line in sys.stdin:
            job, tasks = JOBS[line.strip()]
            begun = time.perf_counter()
            pool.map(job, range(tasks * workers), 1)
            print(time.perf_counter() - begun, flush=True)
